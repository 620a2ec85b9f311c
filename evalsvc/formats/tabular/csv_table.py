"""CSV reader that accepts any separator, title lines, empty rows and decimal commas."""

import io
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from evalsvc.errors import InputError, quote_value
from evalsvc.formats.tabular.cells import TableCells, to_bool_array
from evalsvc.formats.tabular.csv_layout import (
    CsvLayout,
    find_csv_layout,
    find_header_layout,
    has_size_columns,
    unlimited_csv,
)
from evalsvc.formats.tabular.headers import TableHeader, parse_box_header
from evalsvc.formats.tabular.tables import BoxTable, read_images
from evalsvc.io.source import Content, Source, find_newlines, normalize_newlines
from evalsvc.runtime.compute import Int64Array, map_in_parallel
from evalsvc.runtime.encoding import decode_text
from evalsvc.structures.tables import ImageInfoTable
from evalsvc.structures.validation import make_skipped_lines_finding

_THOUSANDS_PATTERN = r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"


def read_csv(source: Source) -> BoxTable:
    """Parse `source` as a CSV table of boxes. Raise `InputError` if it is malformed."""
    layout = find_csv_layout(source.text)
    layout = layout or CsvLayout(0, ",", names=[], header=TableHeader.from_names([]))
    header = parse_box_header(layout.names, source.role)
    if layout.header_line < 0:
        header = header._replace(
            assumption=f"has no header row. Its columns are assumed to be {','.join(layout.names)}"
        )
    location = source.format_location(source.name)
    cells = _parse_table(source.text, layout._replace(header=header), location)
    table = BoxTable.from_cells(cells, header, "csv", source.role)
    if not layout.titles:
        return table
    line_index, title = layout.titles[0]
    first_line = f"{location} line {line_index + 1} is {quote_value(title)}"
    finding = make_skipped_lines_finding(first_line, len(layout.titles))
    return replace(table, annotations=table.annotations.add_findings([finding]))


def read_image_sizes(content: Content, location: str) -> ImageInfoTable:
    """Parse the CSV `content` as image sizes. Errors name it as `location`."""
    layout = find_header_layout(content)
    if layout is None or layout.header.image_column is None or not has_size_columns(content):
        raise InputError(
            "missing_column",
            f"{location} is not an image size table: expected the header file_name,width,height.",
        )
    table = _parse_table(content, layout, location)
    return read_images(table, layout.header)[1]


def read_cells(content: Content, location: str) -> tuple[TableCells, TableHeader]:
    """Return the cells and header of the sidecar CSV `content`. Errors name it as `location`."""
    layout = find_header_layout(content)
    if layout is None:
        detail = f"{location} has no header row: expected a CSV table with column names."
        raise InputError("missing_column", detail)
    return _parse_table(content, layout, location), layout.header


def _parse_table(content: Content, layout: CsvLayout, location: str) -> TableCells:
    text = normalize_newlines(bytes(content))
    raw_columns, line_numbers = _parse_with_arrow(text, layout) or _parse_with_csv_module(
        text, layout, location
    )
    columns = map_in_parallel(_trim_whitespace, raw_columns, row_count=len(line_numbers))
    table = pa.table(columns, layout.header.used_columns)
    cells = TableCells(table, lambda row: f"{location} line {line_numbers[row]}")
    if all(column.null_count for column in columns):
        is_blank = np.all([cells.is_empty(name) for name in layout.header.used_columns], axis=0)
        cells = cells.take_rows(np.flatnonzero(~is_blank))
    if layout.separator == "," and b'"' not in text:
        return cells
    size_columns = [layout.header.column.get(name) for name in ("area", "width", "height")]
    return _convert_decimal_commas(
        cells, [*layout.header.numeric_columns, *filter(None, size_columns)]
    )


def _trim_whitespace(column: Any) -> Any:
    column = pc.utf8_trim_whitespace(column)
    is_empty = pc.equal(pc.binary_length(column), 0)
    return pc.if_else(is_empty, None, column) if pc.any(is_empty).as_py() else column


def _parse_with_arrow(text: bytes, layout: CsvLayout) -> tuple[list[Any], Int64Array] | None:
    """Fast path: return the used columns and line numbers, or None unless each line is one row."""
    if b'"' in text and f'{layout.separator} "'.encode() in text:
        return None  # Arrow would parse quotes after a space as part of the value
    used_columns = [str(layout.names.index(name)) for name in layout.header.used_columns]
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(text),
            pa.csv.ReadOptions(
                skip_rows=layout.header_line + 1, column_names=[*map(str, range(len(layout.names)))]
            ),
            pa.csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=False),
            pa.csv.ConvertOptions(
                include_columns=used_columns, column_types=dict.fromkeys(used_columns, "string")
            ),
        )
    except pa.ArrowInvalid:
        return None
    line_numbers = np.arange(
        layout.header_line + 2, len(find_newlines(text)) + 1 + (not text.endswith(b"\n"))
    )
    return (table.columns, line_numbers) if len(line_numbers) == len(table) else None


def _parse_with_csv_module(
    text: bytes, layout: CsvLayout, location: str
) -> tuple[list[Any], Int64Array]:
    """Return the used columns and line numbers, padding short rows with empty cells."""
    data_lines = islice(io.StringIO(decode_text(text), newline=""), layout.header_line + 1, None)
    reader = unlimited_csv.reader(
        data_lines, delimiter=layout.separator, skipinitialspace=True, strict=True
    )
    rows = []
    line_numbers = []

    def get_line_number() -> int:
        return layout.header_line + 1 + int(reader.line_num)

    try:
        for row in filter(None, reader):
            if len(row) > len(layout.names):
                raise InputError(
                    "invalid_csv",
                    f"{location} line {get_line_number()} has {len(row)} fields; expected at most "
                    f"{len(layout.names)}: {quote_value(layout.separator.join(row))}.",
                )
            rows.append(tuple(row))
            line_numbers.append(get_line_number())
    except unlimited_csv.Error as error:
        detail = f"{location} line {get_line_number()} is not valid CSV: {error}."
        raise InputError("invalid_csv", detail) from None
    indices = map(layout.names.index, layout.header.used_columns)
    columns = ([row[index] if index < len(row) else "" for row in rows] for index in indices)
    return [pa.array(column, "large_string") for column in columns], np.array(
        line_numbers, np.int64
    )


def _convert_decimal_commas(cells: TableCells, names: list[str]) -> TableCells:
    table = cells.table
    has_comma = {name: to_bool_array(pc.match_substring(table[name], ",")) for name in names}
    if not any(flags.any() for flags in has_comma.values()):
        return cells
    # The comma in 1,234 may be a thousands separator, unless another value rules that out.
    is_unambiguous = any(
        (flags & ~to_bool_array(pc.match_substring_regex(table[name], _THOUSANDS_PATTERN))).any()
        for name, flags in has_comma.items()
    )
    if not is_unambiguous or any(
        to_bool_array(pc.match_substring(table[n], ".")).any() for n in names
    ):
        for name, flags in has_comma.items():
            cells.reject_rows(
                flags,
                name,
                "a number without a comma, which could be a decimal or a thousands separator",
            )
    for name in names:
        converted = pc.replace_substring(table[name], ",", ".", max_replacements=1)
        table = table.set_column(table.column_names.index(name), name, converted)
    return TableCells(table, cells.locate_row)
