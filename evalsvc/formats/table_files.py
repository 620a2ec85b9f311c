"""Detection and dispatch of table formats. Readers load lazily, as Arrow is slow to import."""

import re
from typing import Literal

from evalsvc.formats import json_files
from evalsvc.formats.json.records import peek_first_record, peek_leading_record, to_json_array
from evalsvc.formats.tabular import open_images
from evalsvc.formats.tabular.csv_layout import find_csv_layout
from evalsvc.formats.tabular.headers import TableHeader
from evalsvc.io.source import Source
from evalsvc.structures.raw import RawAnnotations, RawPredictions
lazy from evalsvc.formats import json_table
lazy from evalsvc.formats.tabular import csv_table, hugging_face, parquet
lazy from evalsvc.formats.tabular.tables import BoxTable

TableFormat = Literal["csv", "parquet", "json_table", "hugging_face"]

_HEAD_BYTES = 1 << 14
_FLAT_RECORD = re.compile(rb"\{[^{}]*\}")


def is_parquet(source: Source) -> bool:
    """Return whether `source` starts with the Parquet magic number."""
    return bytes(source.content[:4]) == b"PAR1"


def is_csv(source: Source) -> bool:
    """Return whether `source` is a CSV table with known columns."""
    return bool(find_csv_layout(source.text))


def is_json_table(source: Source) -> bool:
    """Return whether `source` has JSON records with four box fields, or a JSON file per image."""
    if source.annotation_files:
        return source.annotation_files[0].suffix == "json"
    head = to_json_array(source.text[:_HEAD_BYTES]) if source.first_character == b"{" else None
    fields = peek_first_record(head or source.text)
    if not fields or "bbox" in fields:
        return False
    if len(TableHeader.from_names(fields).box_columns) == 4:
        return True
    # The first records may be images without boxes.
    is_flat = not any(isinstance(value, list | dict) for value in fields.values())
    flat_records = _FLAT_RECORD.findall(source.text[:_HEAD_BYTES]) if is_flat else []
    headers = (TableHeader.from_names(peek_first_record(b"[" + each)) for each in flat_records)
    return any(header.image_column and len(header.box_columns) == 4 for header in headers)


def is_hugging_face(source: Source) -> bool:
    """Return whether the JSON records of `source` have boxes nested in `objects`."""
    record = peek_leading_record(source.text, "objects")
    objects = record.get("objects")
    if objects == []:
        return "file_name" in record or "image_id" in record
    first_object = objects[0] if isinstance(objects, list) else objects
    return isinstance(first_object, dict) and not first_object.keys().isdisjoint(
        {"bbox", "bboxes", "box", "boxes"}
    )


def read_ground_truth(source: Source, file_format: TableFormat) -> RawAnnotations:
    """Read `source`, a table in `file_format`, as ground truth, with any Open Images sidecars."""
    table = read_table(source, file_format)
    return open_images.apply_conventions(table.to_ground_truth(), table.header, source)


def read_predictions(source: Source, file_format: TableFormat) -> RawPredictions:
    """Read `source`, a table in `file_format`, as predictions."""
    return read_table(source, file_format).to_predictions()


def read_table(source: Source, file_format: TableFormat) -> BoxTable:
    """Parse `source` in `file_format`. Raises `InputError` if it is invalid."""
    if file_format == "json_table" and not source.content:
        return json_files.read_per_image_files(source)
    if file_format == "parquet":
        return parquet.read_parquet(source)
    readers = {
        "csv": csv_table.read_csv,
        "json_table": json_table.read_json_table,
        "hugging_face": hugging_face.read_hugging_face_json,
    }
    return readers[file_format](source)
