"""Detection of a CSV table's separator and header line, or its column order if it has no header."""

import _csv
import csv
import re
from contextlib import suppress
from importlib.util import module_from_spec
from typing import Any, NamedTuple

import numpy as np

from evalsvc.formats.tabular.headers import TableHeader
from evalsvc.io.image_paths import IMAGE_SUFFIXES
from evalsvc.io.source import Content, Member, Source

_BOX_COLUMNS = "x1 y1 x2 y2"
_COLUMN_ORDERS = (
    f"file_name {_BOX_COLUMNS} class",  # RetinaNet's
    f"file_name class {_BOX_COLUMNS}",
    f"file_name {_BOX_COLUMNS}",
    f"file_name {_BOX_COLUMNS} class image_width image_height",  # SKU-110K's
    f"file_name image_width image_height class {_BOX_COLUMNS}",  # TensorFlow's
    f"file_name {_BOX_COLUMNS} score",
    f"file_name {_BOX_COLUMNS} class score",
    f"file_name {_BOX_COLUMNS} score class",
    f"file_name class score {_BOX_COLUMNS}",
    f"file_name class {_BOX_COLUMNS} score",
)
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 30
_HEAD_BYTES = 1 << 16


def _load_unlimited_csv() -> Any:
    """Load a private instance of the `csv` parser, with no limit on the size of a field.

    A field may hold a whole mask, and the shared instance's limit belongs to the host program.
    """
    spec = _csv.__spec__
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


unlimited_csv = _load_unlimited_csv()


class CsvLayout(NamedTuple):
    """The separator, column names and header position of a CSV table."""

    header_line: int  # zero-based index of the header line; -1 if there is none
    separator: str
    names: list[str]
    header: TableHeader
    titles: tuple[tuple[int, str], ...] = ()  # index and text of non-empty lines above the header


def find_header_layout(content: Content) -> CsvLayout | None:
    """Return the line and separator that yield the most known column names, if at least two."""
    layouts = []
    titles: list[tuple[int, str]] = []
    for line_index, line in enumerate(bytes(content[:_HEAD_BYTES]).splitlines()[:_MAX_TITLE_LINES]):
        text = line.decode(errors="replace")
        for separator in filter(text.__contains__, _SEPARATORS):
            with suppress(csv.Error):
                names = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
                header = TableHeader.from_names(names)
                layouts.append(CsvLayout(line_index, separator, names, header, tuple(titles)))
        if text.strip(f"{_SEPARATORS} "):
            titles.append((line_index, text))
    best = max(layouts, key=lambda layout: len(layout.header.used_columns), default=None)
    return best if best and len(best.header.used_columns) >= 2 else None


def find_csv_layout(content: Content) -> CsvLayout | None:
    """Return the layout of the CSV `content`, with or without a header, or None."""
    return find_header_layout(content) or _find_headerless_layout(content)


def _find_headerless_layout(content: Content) -> CsvLayout | None:
    lines = bytes(content[:_HEAD_BYTES]).decode(errors="replace").splitlines()
    if len(content) > _HEAD_BYTES:
        del lines[-1:]  # the last line may be truncated
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
            if names := _infer_column_names(rows):
                return CsvLayout(-1, separator, names, TableHeader.from_names(names))
    return None


def _infer_column_names(rows: list[list[str]]) -> list[str] | None:
    """Return the entry of `_COLUMN_ORDERS` that matches `rows`, or None unless exactly one does."""
    rows = [row for row in rows if any(row[1:])]  # the others are images without boxes
    if len(set(map(len, rows))) != 1:
        return None
    normalized_rows = ([cell.replace(",", ".") for cell in row] for row in rows)
    columns = list(zip(*normalized_rows, strict=True))
    orders = (order.split() for order in _COLUMN_ORDERS)
    matches = [
        names
        for names in orders
        if len(names) == len(columns)
        and _is_column_order_valid(dict(zip(names, columns, strict=True)))
    ]
    return matches[0] if len(matches) == 1 else None


def _is_column_order_valid(columns: dict[str, tuple[str, ...]]) -> bool:
    files = columns.pop("file_name")
    labels = columns.pop("class", ())
    has_names = any(re.match(r"[^\W\d]", label) for label in labels)
    if not has_names and not all(name.lower().endswith(IMAGE_SUFFIXES) for name in files):
        return False  # these may be one image's label rows, which start with the class
    if any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", label) for label in labels):
        return False
    try:
        numbers = {name: np.array(cells, np.float64) for name, cells in columns.items()}
    except ValueError:
        return False
    if (score := numbers.get("score")) is not None:
        is_fraction = (score > 0) & (score < 1)
        if not is_fraction.any() or score.max() > 1:
            return False
    is_valid_xyxy = (numbers["x2"] >= numbers["x1"]) & (numbers["y2"] >= numbers["y1"])
    return bool(is_valid_xyxy.mean() > 0.95)


def has_size_columns(content: Content) -> bool:
    """Return whether the CSV `content` has image, width and height columns but no box."""
    layout = find_header_layout(content)
    return bool(
        layout
        and layout.header.image_column
        and not layout.header.box_columns
        and layout.header.column.keys() >= {"width", "height"}
    )


def is_size_table(member: Member) -> bool:
    """Return whether `member` is a CSV or TSV file of image sizes."""
    return member.suffix in ("csv", "tsv") and has_size_columns(member.read_text().encode())


def has_box_table_header(source: Source) -> bool:
    """Return whether `source` has image and box headers, which rule out a benchmark format."""
    layout = find_header_layout(source.text)
    return bool(layout and layout.header.image_column and layout.header.box_columns)
