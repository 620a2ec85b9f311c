"""Reader for Parquet files with COCO result fields or any columns that CSV tables may have."""

from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from evalsvc import limits
from evalsvc.errors import InputError, LimitError, quote_value
from evalsvc.formats.tabular import hugging_face
from evalsvc.formats.tabular.cells import TableCells
from evalsvc.formats.tabular.headers import TableHeader, parse_box_header
from evalsvc.formats.tabular.tables import BoxTable
from evalsvc.io.archives import compute_decompression_limit
from evalsvc.io.source import Source
from evalsvc.runtime.compute import CORES, map_in_parallel

_ROW_BYTES = 56  # seven float64 values


def read_parquet(source: Source) -> BoxTable:
    """Parse `source` as a Parquet table of boxes, flat or with a Hugging Face `objects` column.

    Raises `InputError` if it is corrupt, and `LimitError` if it is too large when decompressed.
    """
    try:
        file = ParquetFile(pa.BufferReader(pa.py_buffer(source.content)))
        _check_size(file.metadata, source)
        # Dictionary encoding keeps a single copy of a long string that every row repeats.
        string_columns = [
            entry.path for entry in file.schema if entry.physical_type == "BYTE_ARRAY"
        ]
        names = file.schema_arrow.names
        if "objects" in names and not TableHeader.from_names(names).box_columns:
            return _read_nested_table(file, string_columns, source)
        header = parse_box_header(names, source.role)

        def read_groups(groups: list[int]) -> Any:
            content = pa.BufferReader(pa.py_buffer(source.content))
            thread_file = ParquetFile(
                content, metadata=file.metadata, read_dictionary=string_columns
            )
            return thread_file.read_row_groups(groups, header.used_columns)

        # Arrow gives each column one thread, and the boxes are most of the file.
        chunks = [entry.tolist() for entry in np.array_split(range(file.num_row_groups), CORES)]
        columns = pa.concat_tables(map_in_parallel(read_groups, [*filter(None, chunks)] or [[]]))
        columns.validate(full=True)
        cells = TableCells(columns, lambda row: f"{source.role} row {row}")
        return BoxTable.from_cells(cells, header, "parquet", source.role)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        detail = f"{source.role} cannot be read as Parquet: {quote_value(str(error))}."
        raise InputError("invalid_parquet", detail) from None


def _read_nested_table(file: Any, string_columns: list[str], source: Source) -> BoxTable:
    # An image column also contains the encoded image bytes, which are not needed.
    names = [entry.path for entry in file.schema if entry.path != "image.bytes"]
    selected_columns = [*TableHeader.from_names(names).used_columns, "objects"]
    file = ParquetFile(
        pa.BufferReader(pa.py_buffer(source.content)), read_dictionary=string_columns
    )
    metadata = file.metadata
    groups = range(file.num_row_groups)
    columns = range(metadata.num_columns)
    value_count = sum(metadata.row_group(g).column(c).num_values for g in groups for c in columns)
    size = 8 * value_count
    _check_limits(size // _ROW_BYTES, size=size, source=source)
    parts = [file.read_row_group(group, selected_columns) for group in groups] or [
        file.read(selected_columns)
    ]
    for part in parts:
        part.validate(full=True)
    return hugging_face.read_row_groups(parts, source, "parquet")


def _check_size(metadata: Any, source: Source) -> None:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_count = sum(group.num_rows for group in groups)
    size = max(_ROW_BYTES * row_count, sum(group.total_byte_size for group in groups))
    _check_limits(row_count, size=size, source=source)


def _check_limits(row_count: int, *, size: int, source: Source) -> None:
    limit = compute_decompression_limit(len(source.content))
    if row_count > limits.TABLE_ROWS or size > limit:
        raise LimitError(
            "too_many_rows",
            f"{source.role} has {row_count:,} rows and {size:,} bytes uncompressed. The limits are "
            f"{limits.TABLE_ROWS:,} rows and, for a file of its size, {limit:,} bytes. "
            "Remove unused columns or low-score rows.",
        )
