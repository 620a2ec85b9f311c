"""Reader for one text file per image and one line per box: YOLO, or with the score second."""

import re
from dataclasses import replace

from evalsvc.errors import InputError
from evalsvc.formats.normalization import are_normalized, is_fraction
from evalsvc.formats.text import yolo_rows
from evalsvc.formats.text.files import (
    SWAPPED_INPUTS_ADVICE,
    FileRows,
    find_first_row,
    is_all_integers,
    read_named_rows,
    read_numeric_rows,
)
from evalsvc.io.image_paths import get_path_tail
from evalsvc.io.label_detection import HEAD_LENGTH, is_label_text
from evalsvc.io.sidecars import attach_class_names
from evalsvc.io.source import Member, Source
from evalsvc.io.split_names import IMAGE_LIST_SPLITS
from evalsvc.runtime.compute import Float64Array
from evalsvc.schemas.options import GroundTruthOptions, PredictionOptions
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.raw import RawAnnotations, RawBoxes, RawPredictions, RawRecords

# Non-label files that exporters write next to the labels. An image may also have such a name.
_NON_LABEL_FILES = re.compile(
    rf"(classes|labels|names|{'|'.join(IMAGE_LIST_SPLITS)}|readme.*|licen[cs]e|requirements)\.txt",
    re.IGNORECASE,
)
_YOLO_FORMATS = ("yolo", "yolo_segment", "yolo_pose")
FORMATS = (*_YOLO_FORMATS, "text")


def is_text(source: Source) -> bool:
    """Return whether `source` is a text label file or contains any."""
    if not source.content:
        return bool(find_label_files(source))
    return is_label_text(str(source.text[:HEAD_LENGTH], "utf-8", "replace"))


def find_label_files(source: Source) -> list[Member]:
    """Return the .txt files of `source`, except class lists, image lists and documentation."""
    return [
        member
        for member in source.list_annotation_files("txt")
        if not _NON_LABEL_FILES.fullmatch(get_path_tail(member.name))
        or is_label_text(member.read_text())
    ]


def lacks_scores(files: list[Member]) -> bool:
    """Return whether the first row of `files` has only a class and coordinate pairs."""
    row = find_first_row(files)
    return row is not None and not row.name and len(row.numbers) % 2 == 1


def read_ground_truth(source: Source, options: GroundTruthOptions) -> RawAnnotations:
    """Read the label files of `source` as ground truth. Raise `InputError` for a malformed row."""
    return build_ground_truth(_read_rows(source, width=4), options)


def build_ground_truth(rows: FileRows, options: GroundTruthOptions) -> RawAnnotations:
    """Convert `rows`, whose names are the classes. Raise `InputError` for an invalid row."""
    annotations = rows.to_per_image_annotations()
    if (rows.width != 4).any():
        raw = yolo_rows.read_ground_truth(rows, annotations, options)
        return _add_class_names(raw, rows)

    numbers = rows.get_columns(0, 4)
    raw = RawAnnotations(
        **vars(annotations), boxes=RawBoxes(numbers, None), difficult=rows.difficult
    )
    is_yolo = _is_yolo_layout(raw.label, numbers)
    if options.gt_format in _YOLO_FORMATS or (options.gt_format is None and is_yolo):
        raw = replace(raw, format="yolo", boxes=RawBoxes(numbers, "cxcywh_normalized"))
    return _add_class_names(raw, rows)


def read_predictions(source: Source, options: PredictionOptions) -> list[RawPredictions]:
    """Read the label files of `source` as predictions, once per possible column order.

    Raises `InputError` for a malformed row or a missing score.
    """
    rows = _read_rows(source, width=5)
    annotations = rows.to_per_image_annotations()
    if (rows.width != 5).any():
        return [yolo_rows.read_predictions(rows, annotations, options)]
    return _read_six_columns(rows, annotations, options)


def _read_six_columns(
    rows: FileRows, annotations: RawRecords, options: PredictionOptions
) -> list[RawPredictions]:
    """Return the rows with the score last, with the score second, or both if ambiguous."""
    numbers = rows.get_columns(0, 5)
    score_second = RawPredictions(
        **vars(annotations), boxes=RawBoxes(numbers[:, 1:].copy(), None), score=numbers[:, 0]
    )
    if options.format == "text":
        return [score_second]

    is_declared = options.format in _YOLO_FORMATS
    is_normalized = is_declared or _is_yolo_layout(annotations.label, numbers[:, :4])
    boxes = RawBoxes(numbers[:, :4].copy(), "cxcywh_normalized" if is_normalized else None)
    score_last = replace(score_second, format="yolo", boxes=boxes, score=numbers[:, 4])
    if is_declared or not len(numbers):
        return [yolo_rows.add_track_id_finding(score_last)]
    if is_normalized:
        yolo_rows.reject_track_ids(score_last)
    # Scores are in [0, 1], which identifies the column unless both or neither are in that range.
    candidates = [score_last, score_second]
    return [raw for raw in candidates if is_fraction(raw.score).all()] or candidates


def _add_class_names(raw: RawAnnotations, rows: FileRows) -> RawAnnotations:
    raw = attach_class_names(raw, rows.source, rows.files)
    if raw.classes is not None:
        is_unnamed = find_indices_by_id(raw.label.values, raw.classes.ids) == UNKNOWN
        message = f"is not among the {len(raw.classes)} class names"
        raw.raise_if_any(is_unnamed[raw.label.codes], "unlisted_category", "label", message)
    return raw


def _has_integer_labels(label: Categorical) -> bool:
    return all(isinstance(value, int) for value in label.values)


def _is_yolo_layout(label: Categorical, boxes: Float64Array) -> bool:
    return _has_integer_labels(label) and are_normalized(boxes, "majority")


def _read_rows(source: Source, width: int) -> FileRows:
    """Read rows of a class and `width` numbers, or of a class index and any count of numbers."""
    files = find_label_files(source)
    if not files:
        raise InputError("no_annotations", f"{source.role} contains no .txt file with boxes.")

    sample_row = find_first_row(files)
    if sample_row and not sample_row.name:
        rows = read_numeric_rows(source, files)
        if is_all_integers(rows.get_column(0)):
            rows = rows.move_first_column_to_name()
            # Among box rows, an unparsed line may still have a class name or end in "difficult".
            if not len(rows.malformed_lines) or (rows.width > width).any():
                rows.reject_malformed_lines("a class index followed by numbers")
                return rows

    rows = read_named_rows(source, files, width)
    if source.role == "ground_truth":
        advice = SWAPPED_INPUTS_ADVICE if sample_row and len(sample_row.numbers) == 5 else ""
        if advice and sample_row and sample_row.name:
            advice += " If a class name ends in a number, use a CSV table."
        rows.reject_malformed_lines("a class and 4 box numbers", advice)
    else:
        advice = (
            yolo_rows.MISSING_SCORES_ADVICE if sample_row and len(sample_row.numbers) == 4 else ""
        )
        rows.reject_malformed_lines("a class and 4 box numbers with a score", advice)
    return rows._replace(name=rows.name.parse_integer_values())
