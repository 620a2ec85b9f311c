"""The rows of many text files as one table that records each row's file and line."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from evalsvc.errors import InputError, quote_value
from evalsvc.io.image_paths import make_file_ids
from evalsvc.io.source import Member, Source
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, Int64Array, map_in_parallel
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.raw import FieldKind, RawRecords
from evalsvc.structures.tables import ImageInfoTable
from evalsvc.structures.validation import (
    format_with_count,
    make_skipped_lines_finding,
    raise_if_any,
)
lazy from evalsvc.formats.text.rows import (
    Rewrites,
    TextRows,
    parse_first_row,
    parse_named_rows,
    parse_numeric_rows,
)

SWAPPED_INPUTS_ADVICE = "Check whether ground_truth and predictions are swapped."
_FILES_PER_BATCH = 400
_HEAD_BYTES = 1 << 16


class ParsedLine(NamedTuple):
    """The name and numbers of one line."""

    name: str  # empty if the row starts with a number
    numbers: list[float]


class FileRows(NamedTuple):
    """The N parsed rows of `files`. Line indices start at 0 and continue across files."""

    source: Source
    files: list[Member]
    first_line: Int64Array  # one per file
    line: Int64Array
    name: Categorical  # the text before the numbers, if any
    numbers: Float64Array  # row n is `numbers[start[n] : start[n] + width[n]]`
    start: Int64Array
    width: Int64Array
    difficult: BoolArray
    skipped_lines: Int64Array  # comments, titles and headers
    malformed_lines: Int64Array  # the other non-empty lines that are not rows

    @property
    def file_index(self) -> Int64Array:
        """The (N,) index in `files` of each row."""
        return np.searchsorted(self.first_line, self.line, side="right") - 1

    def get_column(self, index: int | Int64Array) -> Float64Array:
        """Return the number at `index` in each row. `index` is a scalar or has shape (N,)."""
        return self.numbers.take(self.start + index)

    def get_columns(self, first: int, count: int) -> Float64Array:
        """Return `count` numbers of each row, starting at index `first`, as (N, count)."""
        return np.asarray(self.numbers[self.start[:, None] + np.arange(first, first + count)])

    def parse_ignore_flags(self, column: int) -> BoolArray:
        """Return which rows have the flag 0 in `column`, where predictions have the score.

        Raises `InputError` if a value is not a flag.
        """
        flag = self.get_column(column)
        is_flag = is_integer_valued(flag) & (flag <= 1)
        self.reject_rows(~is_flag, "a row with a flag of 0 or 1", SWAPPED_INPUTS_ADVICE)
        return np.asarray(flag == 0)

    def move_first_column_to_name(self) -> FileRows:
        """Return the rows with their first number, which must be an integer, as the name."""
        name = Categorical.from_values(self.get_column(0).astype(np.int64))
        return self._replace(name=name, start=self.start + 1, width=self.width - 1)

    def locate_field(self, row: int, part: FieldKind) -> str:
        """Format the location of the field `part` in `row`, for error messages."""
        return f"{self.locate_row(row)}: the {part}"

    def locate_row(self, row: int) -> str:
        """Format the file name and line number of `row`, for error messages."""
        file, line = self._find_file_and_line(self.line[row])
        return self.source.format_location(file.name, line + 1)

    def index_images_by_file(self) -> tuple[Categorical, ImageInfoTable]:
        """Return each row's image key and the image table, with one image per file.

        Raises `InputError` if the source is a single unnamed file.
        """
        if self.source.content and not self.source.name:
            raise InputError(
                "no_image_names",
                f"{self.source.role} is a single label file, which names no image. Use a "
                "directory or zip archive with one file per image, or a CSV table with a header.",
            )
        names = [member.name for member in self.files]
        image = Categorical.from_values(make_file_ids(names)).take(self.file_index)
        return image, ImageInfoTable.from_ids(image.values, names)

    def to_per_image_annotations(self) -> RawRecords:
        """Return annotations in which each file is an image and each row's name is its class."""
        image, images = self.index_images_by_file()
        return RawRecords(
            format="text",
            image=image,
            label=self.name,
            locate=self.locate_field,
            images=images,
            read_files={member.name for member in self.files},
            findings=self.report_skipped_lines(),
        )

    def report_skipped_lines(self) -> tuple[Finding, ...]:
        """Return a finding if any line was skipped as a comment or a title."""
        if not len(self.skipped_lines):
            return ()
        first_line = self._quote_line(self.skipped_lines[0])
        return (make_skipped_lines_finding(first_line, len(self.skipped_lines)),)

    def require_sizes(self, rows: IndexArray, image_sizes: Float64Array) -> None:
        """Raise `InputError` if any of `image_sizes`, (len(rows), 2), is unknown."""
        raise_if_any(
            (image_sizes == 0).any(axis=1),
            "missing_image_size",
            lambda index: (
                f"{self.locate_row(rows[index])} is normalized, but the image size is unknown"
            ),
            advice="Add the image files to the ground truth, or set image_sizes.",
        )

    def reject_malformed_lines(self, expected: str, advice: str = "") -> None:
        """Raise `InputError` if a line could not be parsed. `expected` describes a valid row."""
        self._reject_lines(self.malformed_lines, expected, advice)

    def reject_rows(self, is_invalid: BoolArray, expected: str, advice: str = "") -> None:
        """Raise `InputError` if any row `is_invalid`. `expected` describes a valid row."""
        self._reject_lines(self.line[is_invalid], expected, advice)

    def _reject_lines(self, lines: Int64Array, expected: str, advice: str) -> None:
        if len(lines):
            message = f"{self._quote_line(lines[0])}; expected {expected}"
            raise InputError("invalid_record", format_with_count(message, len(lines), advice))

    def _quote_line(self, global_line: int) -> str:
        file, line = self._find_file_and_line(global_line)
        text = file.read_text()
        raw_line = text.split("\n" if "\n" in text else "\r")[line].strip()
        return f"{self.source.format_location(file.name, line + 1)} is {quote_value(raw_line)}"

    def _find_file_and_line(self, line: int) -> tuple[Member, int]:
        """Return the file that contains the global index `line`, and the line index within it."""
        file = int(np.searchsorted(self.first_line, line, side="right")) - 1
        return self.files[file], int(line - self.first_line[file])


def find_first_row(files: Iterable[Member], rewrites: Rewrites = ()) -> ParsedLine | None:
    """Return the first row with a box in the head of any of `files`, or None."""
    for member in files:
        start = member.read_head(_HEAD_BYTES)
        if start and (found := parse_first_row(start, rewrites)):
            return ParsedLine(*found)
    return None


def read_named_rows(
    source: Source, files: list[Member], width: int, rewrites: Rewrites = ()
) -> FileRows:
    """Read `files` as rows of a name and `width` numbers, after applying `rewrites`."""
    return _read_in_batches(
        source, files, lambda contents: parse_named_rows(contents, width, rewrites)
    )


def read_numeric_rows(source: Source, files: list[Member]) -> FileRows:
    """Read `files` as rows of any count of numbers."""
    return _read_in_batches(source, files, parse_numeric_rows)


def is_integer_valued(values: Float64Array) -> BoolArray:
    """Return a mask of the `values` that are integers below 2**53 in magnitude."""
    return np.asarray((values == np.floor(values)) & (np.abs(values) < 2**53))


def is_all_integers(values: Float64Array) -> bool:
    """Return whether all `values` are integers."""
    return bool(is_integer_valued(values).all())


def _read_in_batches(
    source: Source, files: list[Member], parse: Callable[[list[bytes]], TextRows]
) -> FileRows:
    parts = map_in_parallel(
        lambda batch: parse([member.read() for member in batch]),
        [
            files[first : first + _FILES_PER_BATCH]
            for first in range(0, len(files), _FILES_PER_BATCH)
        ],
    )
    line_counts = np.concatenate([part.line_counts for part in parts])
    first_line = np.cumsum(line_counts) - line_counts
    offsets = list(zip(parts, first_line[::_FILES_PER_BATCH], strict=True))
    width = np.concatenate([part.width for part in parts])
    return FileRows(
        source=source,
        files=files,
        first_line=first_line,
        line=np.concatenate([offset + part.line for part, offset in offsets]),
        name=Categorical.concatenate([part.name for part in parts]),
        numbers=np.concatenate([part.numbers for part in parts]),
        start=np.cumsum(width) - width,
        width=width,
        difficult=np.concatenate([part.difficult for part in parts]),
        skipped_lines=np.concatenate([offset + part.skipped_lines for part, offset in offsets]),
        malformed_lines=np.concatenate([offset + part.malformed_lines for part, offset in offsets]),
    )
