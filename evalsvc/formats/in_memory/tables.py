"""Read a data frame or a mapping of columns into a `BoxTable`, as for CSV and Parquet."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from evalsvc.errors import InputError
from evalsvc.formats.in_memory.arrays import to_array
from evalsvc.formats.in_memory.layouts import to_json_value
from evalsvc.formats.tabular.cells import TableCells
from evalsvc.formats.tabular.headers import TableHeader, parse_box_header
from evalsvc.formats.tabular.tables import BoxTable
from evalsvc.structures.raw import Role


def read_table(columns: Mapping[str, Any], role: Role) -> BoxTable:
    """Detect the header from the names of `columns` and read them, or raise `InputError`."""
    return build_box_table(columns, parse_box_header(list(columns), role), role, file_format=None)


def build_box_table(
    columns: Mapping[str, Any], header: TableHeader, role: Role, file_format: str | None
) -> BoxTable:
    """Read the `columns` that `header` uses, copying the boxes, or raise `InputError`."""
    try:
        arrow = pa.table({name: _to_arrow_column(columns[name]) for name in header.used_columns})
        cells = TableCells(arrow, lambda row: f"{role} row {row}")
        table = BoxTable.from_cells(cells, header, file_format, role)
    except pa.ArrowException as error:
        raise InputError("invalid_record", f"{role} cannot be read: {error}.") from None
    # Arrow may share the caller's memory, which the caller may change.
    return replace(table, boxes=table.boxes._replace(coordinates=table.boxes.coordinates.copy()))


def _to_arrow_column(values: Any) -> Any:
    """Convert `values` to Arrow. NaN becomes null: pandas uses it even for missing strings."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):  # Polars
        return values.to_arrow()
    array = to_array(values)
    if array.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(_to_arrow_column(array.ravel()), array.shape[1])
    if array.dtype != object:
        return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False), from_pandas=True)
    cells = [to_json_value(cell) if hasattr(cell, "tolist") else cell for cell in array]
    try:
        return pa.array(cells, from_pandas=True)
    except pa.ArrowException, OverflowError:  # mixed types
        is_missing = pa.array([cell is None or str(cell) in ("nan", "<NA>") for cell in cells])
        return pa.array(list(map(str, cells)), mask=is_missing)
