"""Reader for Hugging Face datasets: one row per image, with boxes nested in `objects`."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalsvc.errors import InputError
from evalsvc.formats.json.records import decode_json, to_json_array, translate_decode_errors
from evalsvc.formats.tabular.cells import TableCells, to_bool_array
from evalsvc.formats.tabular.headers import TableHeader, parse_box_header
from evalsvc.formats.tabular.tables import BoxTable, read_images
from evalsvc.io.source import Source
from evalsvc.runtime.compute import Int64Array
from evalsvc.structures.tables import ClassTable
from evalsvc.structures.validation import raise_if_any

ArrowTable = Any  # a pyarrow.Table

_FIELD_ALIASES = {"categories": "category", "classes": "class", "bboxes": "bbox", "box": "bbox"}


def read_hugging_face_json(source: Source) -> BoxTable:
    """Parse the JSON or JSON Lines `source`. Raise `InputError` if a field's type varies."""
    content = to_json_array(source.text)
    with translate_decode_errors(source.role, content):
        rows = decode_json(content, list[dict[str, Any]])
    return read_image_records(rows, source, "hugging_face")


def read_image_records(
    records: Sequence[dict[str, Any]],
    source: Source,
    file_format: str,
    locate_record: Callable[[int], str] | None = None,
) -> BoxTable:
    """Read one record per image, with its boxes in `objects`, as `read_row_groups` does."""
    all_names = dict.fromkeys(chain.from_iterable(records))
    names = [*TableHeader.from_names(all_names).used_columns, "objects"]
    try:
        table = pa.table({name: [record.get(name) for record in records] for name in names})
        return read_row_groups([table], source, file_format, locate_record)
    except (pa.ArrowException, OverflowError) as error:
        detail = f"{source.role} has a field whose type differs between rows: {error}."
        raise InputError("invalid_record", detail) from None


def read_row_groups(
    row_groups: Sequence[ArrowTable],
    source: Source,
    file_format: str,
    locate_row: Callable[[int], str] | None = None,
) -> BoxTable:
    """Flatten `row_groups` to one row per box. Images with no name or id get their row index.

    `locate_row` formats an image's location for errors, by default as its row index.
    """
    role = source.role
    locate_row = locate_row or (lambda row: f"{role} row {row}")
    image_table = pa.concat_tables(group.drop_columns("objects").flatten() for group in row_groups)
    image_table = image_table.select(
        [name for name in image_table.column_names if image_table[name].null_count == 0]
    )
    if TableHeader.from_names(image_table.column_names).image_column is None:
        image_table = pa.table(
            {"image_id": np.arange(len(image_table))} | _to_column_dict(image_table)
        )
    image, images = read_images(
        TableCells(image_table, locate_row), TableHeader.from_names(image_table.column_names)
    )

    nested = pa.concat_tables(group.select(["objects"]) for group in row_groups)["objects"]
    counts, objects = _flatten_objects(nested, role, locate_row)
    image_row = np.arange(len(counts)).repeat(counts)
    raw_names = {_FIELD_ALIASES.get(name, name): name for name in objects.column_names}
    columns = {name: objects[raw_name] for name, raw_name in raw_names.items()} | {
        "image_id": image_row
    }
    header = parse_box_header(list(columns), role)
    cells = TableCells(pa.table(columns), lambda row: f"{locate_row(image_row[row])}, in objects")
    table = BoxTable.from_cells(cells, header, file_format, role)

    label_field = raw_names.get(header.column.get("label", ""), "")
    annotations = replace(
        table.annotations,
        image=image.take(np.asarray(table.cells.table["image_id"])),
        images=images,
        classes=_read_class_names(row_groups[0].schema, label_field) or table.annotations.classes,
    )
    return replace(table, annotations=annotations)


def _to_column_dict(table: ArrowTable) -> dict[str, Any]:
    return dict(zip(table.column_names, table.columns, strict=True))


def _flatten_objects(
    objects: Any, role: str, locate_row: Callable[[int], str]
) -> tuple[Int64Array, ArrowTable]:
    """Return the object count of each image, and a table with one row per object."""
    if _is_list(objects) and pa.types.is_struct(objects.type.value_type):
        return _get_list_lengths(objects), pa.Table.from_struct_array(pc.list_flatten(objects))
    fields = {}
    if pa.types.is_struct(objects.type):
        fields = _to_column_dict(pa.Table.from_struct_array(objects))
    lists = {name: column for name, column in fields.items() if _is_list(column)}
    if not lists:
        detail = f'{role} has no lists in the column "objects": expected "bbox" and "category".'
        raise InputError("invalid_record", detail)
    used = TableHeader.from_names(_FIELD_ALIASES.get(name, name) for name in lists).used_columns
    lists = {
        name: column for name, column in lists.items() if _FIELD_ALIASES.get(name, name) in used
    } or lists
    lengths = np.array([_get_list_lengths(column) for column in lists.values()])
    counts = lengths.max(axis=0)
    is_omitted = np.array([to_bool_array(column.is_null()) for column in lists.values()])
    raise_if_any(
        ((lengths != counts) & ~is_omitted).any(axis=0),
        "invalid_record",
        lambda row: f"{locate_row(row)}: the lists in objects must have equal lengths",
    )
    columns = {}
    for (name, column), is_row_omitted in zip(lists.items(), is_omitted, strict=True):
        is_null = is_row_omitted.repeat(counts)
        columns[name] = pc.list_flatten(column)
        if is_null.any():
            columns[name] = columns[name].take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))
    return counts, pa.table(columns)


def _is_list(column: Any) -> bool:
    return hasattr(column.type, "value_field")


def _get_list_lengths(lists: Any) -> Int64Array:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _read_class_names(schema: Any, field: str) -> ClassTable | None:
    """Return the ClassLabel names that `datasets` stores in the schema metadata, or None."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
        objects = json.loads(schema.metadata[b"huggingface"])["info"]["features"]["objects"]
        names = _unwrap_list_feature(_unwrap_list_feature(objects)[field])["names"]
        return ClassTable(list(range(len(names))), [str(name) for name in names])
    return None


def _unwrap_list_feature(feature: Any) -> Any:
    """Return the item of a list feature, which is serialized as [item] or {"feature": item}."""
    return feature[0] if isinstance(feature, list) else feature.get("feature", feature)
