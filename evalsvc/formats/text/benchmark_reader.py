"""The description of a benchmark's text format, and the reader shared by all such formats."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from evalsvc.errors import InputError
from evalsvc.formats.oriented_boxes import attach_corners, compute_enclosing_boxes
from evalsvc.formats.skipped_files import make_skipped_file_findings
from evalsvc.formats.tabular.csv_layout import has_box_table_header
from evalsvc.formats.text.files import (
    SWAPPED_INPUTS_ADVICE,
    FileRows,
    ParsedLine,
    find_first_row,
    read_named_rows,
    read_numeric_rows,
)
from evalsvc.formats.text.ignore_regions import FlaggedAnnotations, expand_ignore_regions
from evalsvc.formats.text.labels import find_label_files
from evalsvc.io.source import Member, Revision, Source
from evalsvc.runtime.compute import Float64Array
from evalsvc.schemas.option_types import BoxFormat, ProtocolName
from evalsvc.schemas.options import GroundTruthOptions, PredictionOptions
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.raw import (
    NativeProtocol,
    RawAnnotations,
    RawBoxes,
    RawPredictions,
    RawRecords,
)
from evalsvc.structures.tables import ClassTable, ImageInfoTable


class BenchmarkLayout(NamedTuple):
    """The row layout of one benchmark's text files, with hooks for its special cases."""

    format: str
    row_description: str  # describes a valid row in error messages
    has_name: bool  # whether a name precedes the numbers
    widths: tuple[int, ...]  # allowed counts of numbers in a row
    box_column: int  # index of the first box coordinate
    box_format: BoxFormat | Literal["corners"]
    score_column: int
    is_match: Callable[[ParsedLine], bool] = lambda row: (
        True
    )  # distinguishes formats of equal width
    select_files: Callable[[Source, list[Member]], list[Member]] = lambda source, files: files
    read_images: Callable[[FileRows], tuple[Categorical, ImageInfoTable | None]] = (
        FileRows.index_images_by_file
    )
    read_labels: Callable[[FileRows], Categorical] = lambda rows: rows.name.parse_integer_values()
    read_classes: Callable[[FileRows, Categorical], ClassTable | None] = lambda rows, label: None
    flag_rows: Callable[[FileRows, RawAnnotations], FlaggedAnnotations] = lambda rows, raw: (
        FlaggedAnnotations(raw)
    )
    protocol_description: str = ""  # describes the official protocol; empty for predictions only
    protocol: ProtocolName | None = None  # the protocol that reproduces the official metrics
    rewrites: tuple[tuple[str, str], ...] = ()  # see `rows.Rewrites`

    def matches_source(self, source: Source) -> bool:
        """Return whether the first row of `source` matches this layout."""
        if source.revision < Revision.SECOND:
            return False
        row = find_first_row(self.select_files(source, find_label_files(source)), self.rewrites)
        if row is None:
            return False
        is_match = self._get_row_width(row) in self.widths and self.is_match(row)
        return is_match and not has_box_table_header(source)

    def read_ground_truth(self, source: Source, options: GroundTruthOptions) -> RawAnnotations:
        """Read `source` as ground truth. Raise `InputError` for a malformed row."""
        rows = self._read_rows(source)
        raw = RawAnnotations(**vars(self._build_annotations(rows)), boxes=self._read_boxes(rows))
        raw = expand_ignore_regions(self.flag_rows(rows, self._add_oriented_boxes(raw, rows)))
        if self.protocol is None:
            finding = Finding(code="benchmark_protocol", message=self.protocol_description)
            return replace(raw, findings=(*raw.findings, finding))
        fix = {"protocol": self.protocol}
        warning = Finding(code="benchmark_protocol", message=self.protocol_description, fix=fix)
        return replace(raw, native_protocol=NativeProtocol(self.protocol, warning))

    def read_predictions(
        self, source: Source, options: PredictionOptions
    ) -> Sequence[RawPredictions]:
        """Read `source` as predictions. Raise `InputError` for a malformed row or missing score."""
        rows = self._read_rows(source)
        rows.reject_rows(
            rows.width <= self.score_column, "a row with a score", SWAPPED_INPUTS_ADVICE
        )
        annotations = vars(self._build_annotations(rows))
        raw = RawPredictions(
            **annotations, boxes=self._read_boxes(rows), score=rows.get_column(self.score_column)
        )
        return [self._add_oriented_boxes(raw, rows)]

    def _read_rows(self, source: Source) -> FileRows:
        files = self.select_files(source, find_label_files(source))
        if not files:
            detail = f"{source.role} contains no .txt file with a name that {self.format} uses."
            raise InputError("no_annotations", detail)
        if self.has_name:
            sample_row = find_first_row(files, self.rewrites)
            width = self._get_row_width(sample_row) if sample_row else 0
            width = width if width in self.widths else self.widths[0]
            rows = read_named_rows(source, files, width, self.rewrites)
        else:
            rows = read_numeric_rows(source, files)
        rows.reject_malformed_lines(self.row_description)
        rows.reject_rows(~np.isin(rows.width, self.widths), self.row_description)
        return rows

    def _get_row_width(self, row: ParsedLine) -> int:
        has_numeric_name = self.has_name and not row.name
        return len(row.numbers) - 1 if has_numeric_name else len(row.numbers)

    def _build_annotations(self, rows: FileRows) -> RawRecords:
        image, images = self.read_images(rows)
        label = self.read_labels(rows)
        all_names = {member.name for member in find_label_files(rows.source)}
        skipped_names = sorted(all_names - {member.name for member in rows.files})
        reason = f"has a path that the {self.format} format does not use for {rows.source.role}"
        return RawRecords(
            format=self.format,
            image=image,
            label=label,
            locate=rows.locate_field,
            images=images,
            classes=self.read_classes(rows, label),
            findings=tuple(make_skipped_file_findings(rows.source.role, skipped_names, reason)),
        )

    def _read_boxes(self, rows: FileRows) -> RawBoxes:
        if self.box_format == "corners":
            return compute_enclosing_boxes(self._read_corners(rows))
        return RawBoxes(rows.get_columns(self.box_column, 4), self.box_format)

    def _add_oriented_boxes[Raw: (RawAnnotations, RawPredictions)](
        self, raw: Raw, rows: FileRows
    ) -> Raw:
        return (
            attach_corners(raw, self._read_corners(rows)) if self.box_format == "corners" else raw
        )

    def _read_corners(self, rows: FileRows) -> Float64Array:
        return rows.get_columns(self.box_column, 8).reshape(-1, 4, 2)
