"""Vectorized parsing of text lines that contain an optional name and then numbers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalsvc.formats.tabular.cells import (
    ArrowColumn,
    to_bool_array,
    to_categorical,
    to_float_column,
)
from evalsvc.io.source import find_newlines, normalize_newlines, to_utf8
from evalsvc.runtime.compute import BoolArray, Float64Array, Int64Array
from evalsvc.runtime.encoding import decode_text
from evalsvc.structures.categorical import Categorical

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf", re.IGNORECASE)
# A corrupt row, not a title or comment: it starts with a spreadsheet error value, or its commas
# were parsed as decimal separators.
_CORRUPT_ROW_PATTERN = r"(^#[A-Z/0]+[!?]|^#N/A)( [-+.\d]+){4}|(\.-?\d+){5}"
# The fields of such a line are separated by commas, even if its class name has spaces.
COMMA_SEPARATED_BOX = r"(,[-+.\deE]+){4}"
# Patterns and their replacements, which reorder a line's fields to: name, numbers.
Rewrites = Sequence[tuple[str, str]]


class TextRows(NamedTuple):
    """The parsed rows of several files. Line indices start at 0 and continue across files."""

    line_counts: list[int]  # one per file
    line: Int64Array
    name: Categorical  # empty for rows of numbers alone
    numbers: Float64Array  # all rows, concatenated
    width: Int64Array  # count of numbers in each row
    difficult: BoolArray
    skipped_lines: Int64Array  # comments, titles and headers
    malformed_lines: Int64Array  # the other non-empty lines that are not rows


def parse_named_rows(files: list[bytes], width: int, rewrites: Rewrites = ()) -> TextRows:
    """Parse lines of a name and `width` numbers, split from the right as names may have spaces.

    `files` are the file contents, and `rewrites` are applied to each line first.
    """
    lines, line_counts = _split_lines(files, rewrites)
    difficult = to_bool_array(pc.ends_with(lines, " difficult"))
    unflagged_lines = (
        pc.replace_substring_regex(lines, " +difficult$", "") if difficult.any() else lines
    )
    fields = pc.ascii_split_whitespace(unflagged_lines, max_splits=width, reverse=True)

    starts = np.asarray(fields.offsets)
    tokens = fields.flatten()
    line = np.flatnonzero(np.diff(starts) > width)
    cells = to_float_column(tokens.take((starts[line, None] + 1 + np.arange(width)).ravel()))
    numbers = np.asarray(cells).reshape(-1, width)
    name = to_categorical(tokens.take(starts[line]))
    is_row = np.array([_is_valid_name(str(value)) for value in name.values], np.bool_)[name.codes]
    if cells.null_count:
        is_row &= ~to_bool_array(cells.is_null()).reshape(-1, width).any(axis=1)
    if not is_row.all():
        line = line[is_row]
        numbers = numbers[is_row]
        name = to_categorical(tokens.take(starts[line]))
    skipped_lines, malformed_lines = _classify_other_lines(lines, line, line_counts)
    return TextRows(
        line_counts=line_counts,
        line=line,
        name=name.rename_values([" ".join(str(value).split()) for value in name.values]),
        numbers=numbers.ravel(),
        width=np.full(len(line), width),
        difficult=difficult[line],
        skipped_lines=skipped_lines,
        malformed_lines=malformed_lines,
    )


def parse_numeric_rows(files: list[bytes]) -> TextRows:
    """Parse the lines of the file contents `files` as rows of any count of numbers."""
    lines, line_counts = _split_lines(files)
    line = np.flatnonzero(np.asarray(pc.binary_length(lines)))
    fields = pc.ascii_split_whitespace(lines.take(line))
    width: Int64Array = np.asarray(pc.list_value_length(fields), np.int64)
    cells = to_float_column(fields.flatten())
    numbers = np.asarray(cells)
    corrupt_lines = line[:0]
    if cells.null_count:
        is_row = np.ones(len(line), np.bool_)
        is_row[np.arange(len(line)).repeat(width)[to_bool_array(cells.is_null())]] = False
        numbers = numbers[is_row.repeat(width)]
        non_row_lines = line[~is_row]
        corrupt_lines = non_row_lines[
            to_bool_array(pc.match_substring_regex(lines.take(non_row_lines), _CORRUPT_ROW_PATTERN))
        ]
        line = line[is_row]
        width = width[is_row]
    skipped_lines, malformed_lines = _classify_other_lines(lines, line, line_counts)
    return TextRows(
        line_counts=line_counts,
        line=line,
        name=Categorical.from_values([]),
        numbers=numbers,
        width=width,
        difficult=np.zeros(len(line), np.bool_),
        skipped_lines=skipped_lines,
        malformed_lines=np.union1d(malformed_lines, corrupt_lines),
    )


def parse_first_row(content: bytes, rewrites: Rewrites = ()) -> tuple[str, list[float]] | None:
    """Return the name (possibly empty) and numbers of the first line with a box, or None."""
    lines, _ = _split_lines([content], rewrites)
    for line in lines.to_pylist():
        tokens = line.removesuffix(" difficult").split()
        number_start = len(tokens)
        while number_start and _NUMBER_PATTERN.fullmatch(tokens[number_start - 1]):
            number_start -= 1
        if len(tokens) - number_start >= 4 and not line.startswith("#"):
            return " ".join(tokens[:number_start]), [
                float(token) for token in tokens[number_start:]
            ]
    return None


def _split_lines(files: list[bytes], rewrites: Rewrites = ()) -> tuple[ArrowColumn, list[int]]:
    """Return the lines of all `files`, and the line count of each file."""
    texts = [normalize_newlines(bytes(to_utf8(content))) for content in files]
    joined = b"\n".join([*texts, b""])
    ends = np.searchsorted(find_newlines(joined), np.cumsum([len(text) + 1 for text in texts]))
    lines = _normalize_separators(joined[:-1])
    for pattern, replacement in rewrites:
        lines = pc.replace_substring_regex(lines, pattern, replacement)
    return lines, np.diff(ends, prepend=0).tolist()


def _normalize_separators(content: bytes) -> ArrowColumn:
    """Split `content` into lines whose fields are separated only by spaces."""
    joined = decode_text(content).replace(";", " ").replace("\t", " ")
    if " " not in joined:
        joined = joined.replace(",", " ")
    lines = pc.utf8_trim_whitespace(
        pc.split_pattern(pa.array([joined], "large_string"), "\n").values
    )
    if "," not in joined:
        return lines
    # In space-separated fields, a comma is a decimal separator.
    lines = pc.replace_substring(lines, ", ", " ")
    decimal_comma_lines = pc.replace_substring_regex(lines, r"(\d),", r"\1.")
    comma_separated_lines = pc.replace_substring(lines, ",", " ")
    is_space_separated = pc.and_not(
        pc.match_substring(lines, " "), pc.match_substring_regex(lines, COMMA_SEPARATED_BOX)
    )
    return pc.utf8_trim_whitespace(
        pc.if_else(is_space_separated, decimal_comma_lines, comma_separated_lines)
    )


def _is_valid_name(name: str) -> bool:
    """Reject comments, and names that end in a number, which may be an extra numeric field."""
    tokens = name.split()
    return not name.startswith("#") and not (
        len(tokens) > 1 and _NUMBER_PATTERN.fullmatch(tokens[-1])
    )


def _classify_other_lines(
    lines: ArrowColumn, rows: Int64Array, line_counts: list[int]
) -> tuple[Int64Array, Int64Array]:
    """Divide the non-row lines into comments, titles and lone headers, and malformed lines."""
    is_non_empty = np.asarray(pc.binary_length(lines)) > 0
    non_empty_lines = np.flatnonzero(is_non_empty)
    is_non_empty[rows] = False
    non_row_lines = np.flatnonzero(is_non_empty)

    ends = np.cumsum(line_counts)
    file = np.searchsorted(ends, non_row_lines, side="right")
    file_start = (ends - line_counts)[file]
    file_stop = ends[file]
    next_row = np.append(rows, ends[-1])[np.searchsorted(rows, file_start)]
    is_above_rows = (non_row_lines < next_row) & (next_row < file_stop)
    is_only_line = (
        np.searchsorted(non_empty_lines, file_stop) - np.searchsorted(non_empty_lines, file_start)
        == 1
    )

    is_malformed = np.ones(len(non_row_lines), np.bool_)
    for index, text in enumerate(lines.take(non_row_lines).to_pylist()):
        is_header = is_only_line[index] and text.lower().startswith("class")
        is_title = (is_header or is_above_rows[index]) and _is_mostly_non_numeric(text)
        is_malformed[index] = not (text.startswith("#") or is_title)
    return non_row_lines[~is_malformed], non_row_lines[is_malformed]


def _is_mostly_non_numeric(text: str) -> bool:
    tokens = text.split()
    return 2 * sum(bool(_NUMBER_PATTERN.fullmatch(token)) for token in tokens) < len(tokens)
