"""Serialize in-memory data as a request body.

A table or image records are written as `MAGIC`, a one-line JSON header, and then the raw buffer of
each array that the header lists. `deserialization` reads this format.

The bytes must stay stable: the server stores a ground truth as uploaded and derives its version
from their hash. Unlike an .npz, the format is read without copying and is compressed in transit.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

lazy import numpy as np

from evalsvc.formats.in_memory.layouts import (
    ColumnTable,
    ImageBatch,
    ImageRecords,
    InMemory,
    JsonDocument,
    detect_layout,
    remove_derived_boxes,
    to_json_value,
    translate_conversion_errors,
)
from evalsvc.formats.tabular.headers import TableHeader
lazy from evalsvc.formats.in_memory.arrays import Array, to_array
lazy from evalsvc.formats.in_memory.batches import read_batch

MAGIC = b"\x89evalsvc columns 1\n"

LayoutName = Literal["table", "records", "batch"]


def serialize_upload(data: InMemory, role: str) -> bytes:
    """Serialize `data`, or raise `InputError` naming `role` if it is invalid.

    Plain lists and dicts do not import NumPy, which the client distribution does not install.
    """
    with translate_conversion_errors(role):
        layout = detect_layout(data if role == "ground_truth" else remove_derived_boxes(data))
        if isinstance(layout, JsonDocument):
            return json.dumps(layout.content, default=to_json_value).encode()
        try:
            if isinstance(layout, ColumnTable):
                return _build_body("table", dict(layout.columns))
            if isinstance(layout, ImageRecords):
                return _build_body("records", {"records": layout.records, "ids": layout.ids})
        except TypeError:
            pass  # The data contains an array, which is not JSON serializable.

        if isinstance(layout, ColumnTable):
            return _serialize_table(layout)
        return _serialize_batch(
            read_batch(layout, role) if isinstance(layout, ImageRecords) else layout
        )


def _serialize_table(table: ColumnTable) -> bytes:
    used = TableHeader.from_names(table.columns).used_columns
    # The names of unused columns are included so that an error message can list them.
    unused = {name: None for name in table.columns if name not in used}
    columns = {name: _convert_column(table.columns[name]) for name in used}
    return _serialize_columns("table", unused, columns)


def _serialize_batch(batch: ImageBatch) -> bytes:
    images = {
        "ids": batch.ids,
        "counts": batch.counts,
        "sizes": batch.sizes,
        "class_names": list(batch.class_names.items()),
        "box_format": batch.box_format,
    }
    return _serialize_columns("batch", {"images": images}, batch.columns)


def _serialize_columns(
    layout: LayoutName, values: Mapping[str, object], columns: Mapping[str, Array]
) -> bytes:
    """Write numeric `columns` as buffers, and the others in the header beside `values`."""
    values = dict(values)
    arrays = []
    buffers = []
    for name, column in columns.items():
        if column.dtype.kind in "biuf":
            arrays.append({"name": name, "dtype": column.dtype.str, "shape": column.shape})
            buffers.append(column.ravel().data)
        else:
            values[name] = list(map(_convert_cell, column.tolist()))
    return _build_body(layout, values, arrays, buffers)


def _build_body(
    layout: LayoutName,
    values: Mapping[str, object],
    arrays: Sequence[Mapping[str, object]] = (),
    buffers: Sequence[memoryview] = (),
) -> bytes:
    """Join the header and `buffers`. `arrays` has the name, dtype and shape of each buffer."""
    header = json.dumps({"layout": layout, "values": values, "arrays": arrays})
    return b"".join([MAGIC, header.encode(), b"\n", *buffers])


def _convert_column(values: Any) -> Array:
    """Convert `values` to an array. A data frame column of (4,) arrays is stacked to (N, 4)."""
    column = to_array(values)
    if column.dtype != object or not len(column):
        return column
    shapes = {cell.shape if isinstance(cell, np.ndarray) else None for cell in column}
    return np.stack(list(column)) if shapes == {(4,)} else column


def _convert_cell(value: object) -> object:
    if value is None or isinstance(value, str | int | float | list | dict):
        return value
    return None if str(value) == "<NA>" else to_json_value(value)  # pandas.NA
