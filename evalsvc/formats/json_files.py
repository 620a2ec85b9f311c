"""Reader for one JSON file per image, with a list of records or with parallel lists."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from evalsvc.errors import InputError, quote_value
from evalsvc.formats.json.records import DOCUMENT_FIELDS, decode_json, translate_decode_errors
from evalsvc.formats.tabular.headers import TableHeader
from evalsvc.io.source import Member, Source, to_utf8
lazy from evalsvc.formats.tabular import hugging_face
lazy from evalsvc.formats.tabular.tables import BoxTable

_JsonObject = dict[str, Any]

_MAX_SNIFFED_FILES = 50
_MAX_SNIFFED_BYTES = 1 << 23
# The names that MMDetection, detectron2 and others use. Their boxes are xyxy.
_FIELD_ALIASES = dict.fromkeys(("bboxes", "box", "pred_boxes"), "boxes") | dict.fromkeys(
    ("classes", "pred_classes", "class_ids"), "labels"
)


class _ImageFile(NamedTuple):
    image_fields: _JsonObject  # the image's id or file name, if the file has one
    records: list[_JsonObject] | None  # None if the file does not have the boxes of one image


def are_per_image_files(members: Sequence[Member]) -> bool:
    """Return whether one of the first `members` is a JSON file with the boxes of one image."""
    for member in members[:_MAX_SNIFFED_FILES]:
        with suppress(InputError):
            if _parse_file(member.read_head(_MAX_SNIFFED_BYTES), member.name).records:
                return member.suffix == "json"
    return False


def read_per_image_files(source: Source) -> BoxTable:
    """Read the JSON files of `source`. Raises `InputError` if one is invalid or repeats an image.

    An image is identified by the id or name in its file, or else by the name of that file.
    """
    files = {
        member.name: _parse_file(member.read(), source.format_location(member.name))
        for member in source.find_by_suffix("json")
    }
    files = {name: file for name, file in files.items() if file.records is not None}
    column = next((key for file in files.values() for key in file.image_fields), "file_name")
    images = [
        str(file.image_fields.get(column, name.removesuffix(".json")))
        for name, file in files.items()
    ]
    for image, count in Counter(images).items():
        if count > 1:
            detail = (
                f"{source.role} has {count} files for the image {quote_value(image)}. Keep one."
            )
            raise InputError("several_files", detail)

    names = list(files)
    rows = [
        {column: image, "objects": file.records}
        for image, file in zip(images, files.values(), strict=True)
    ]
    table = hugging_face.read_image_records(
        rows, source, "json_table", lambda row: source.format_location(names[row])
    )
    return replace(table, annotations=replace(table.annotations, read_files=set(names)))


def _parse_file(content: bytes, location: str) -> _ImageFile:
    text = to_utf8(content)
    with translate_decode_errors(location, text):
        document = decode_json(text, object) if bytes(text).strip() else []
    fields = document if isinstance(document, dict) else {"objects": document}
    records = _list_records(fields, location)
    if records is None or fields.keys() >= DOCUMENT_FIELDS:
        return _ImageFile({}, None)
    header = TableHeader.from_names(records[0] if records else ())
    if header.image_column and (first_image := records[0][header.image_column]) is not None:
        is_one_image = all(record.get(header.image_column) == first_image for record in records)
        return _ImageFile({header.image_column: first_image}, records if is_one_image else None)
    scalars = {name: value for name, value in fields.items() if isinstance(value, str | int)}
    column = TableHeader.from_names(scalars).image_column
    return _ImageFile({column: scalars[column]} if column else {}, records)


def _list_records(fields: _JsonObject, location: str) -> list[_JsonObject] | None:
    """Return one flat record for each box, or None if `fields` has no list of boxes."""
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    lists = _rename_fields(lists)
    header = TableHeader.from_names(lists)
    if header.box_columns:
        try:
            rows = list(zip(*map(lists.get, header.used_columns), strict=True))
        except ValueError:
            detail = f"{location}: {', '.join(header.used_columns)} must have equal lengths."
            raise InputError("invalid_record", detail) from None
        return [dict(zip(header.used_columns, row, strict=True)) for row in rows]
    record_lists = [each for each in lists.values() if all(isinstance(x, dict) for x in each)]
    flat_lists = [list(map(_flatten_record, each)) for each in record_lists]
    box_lists = [each for each in flat_lists if not each or _has_box(each[0])]
    return list(chain.from_iterable(box_lists)) if box_lists else None


def _has_box(record: _JsonObject) -> bool:
    return bool(TableHeader.from_names(record).box_columns)


def _flatten_record(record: _JsonObject) -> _JsonObject:
    """Merge a nested box, such as {"box": {"x1": 0, ...}}, into `record`."""
    flat: _JsonObject = {}
    for name, value in record.items():
        if not isinstance(value, dict):
            flat[name] = value
        elif "box" in name.lower():
            flat |= value
    return _rename_fields(flat)


def _rename_fields(fields: _JsonObject) -> _JsonObject:
    return {_FIELD_ALIASES.get(name, name): value for name, value in fields.items()}
