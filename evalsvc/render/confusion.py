"""Reduce a confusion matrix to a table of readable size that preserves each row's total."""

import math
from collections import Counter
from typing import NamedTuple

from evalsvc.schemas.analyses import Confusion
from evalsvc.schemas.cases import make_class_keys

_MAX_CLASSES = 16
_MIN_ROW_TOTAL = 10  # lower bound on the denominator, so that 1 of 1 does not rank first
_INTENSITY_LEVELS = 5
_OTHER_CLASSES = -1  # label of the column that sums the omitted classes


class ConfusionTableCell(NamedTuple):
    """Holds the count of one (ground truth, predicted) pair and how to display it."""

    case_count: int
    intensity: int  # 0 to _INTENSITY_LEVELS, by the cell's fraction of its row
    is_diagonal: bool
    filters: dict[str, object]  # gallery filters that select this cell's cases


class ConfusionTableRow(NamedTuple):
    """Holds the cells of one ground truth class."""

    name: str
    cells: list[ConfusionTableCell]


class ConfusionTable(NamedTuple):
    """Holds the displayed part of a confusion matrix."""

    columns: list[str]
    rows: list[ConfusionTableRow]
    has_all_classes: bool


def make_confusion_table(confusion: Confusion) -> ConfusionTable:
    """Build a table of the `_MAX_CLASSES` most confused classes in `confusion`, plus background.

    Predictions of the remaining classes are summed in an "other classes" column.
    """
    background = len(confusion.classes) - 1
    row_totals: Counter[int] = Counter()
    for cell in confusion.cells:
        row_totals[cell.actual] += cell.count
    ranked_labels = _rank_classes(confusion, row_totals)
    shown_labels = sorted(ranked_labels[:_MAX_CLASSES])
    has_all_classes = len(shown_labels) == len(ranked_labels)
    columns = (
        [*shown_labels, background]
        if has_all_classes
        else [*shown_labels, _OTHER_CLASSES, background]
    )

    counts: Counter[tuple[int, int]] = Counter()
    for cell in confusion.cells:
        counts[cell.actual, cell.predicted if cell.predicted in columns else _OTHER_CLASSES] += (
            cell.count
        )
    names = dict(enumerate(each.name for each in confusion.classes)) | {
        _OTHER_CLASSES: "other classes"
    }
    keys = list(make_class_keys(confusion.classes[:background]).values())

    def make_filters(actual: int, predicted: int) -> dict[str, object]:
        exclusion_filter = {"not_taken_for": [keys[label] for label in shown_labels]}
        if actual == background:
            class_filter = (
                exclusion_filter if predicted == _OTHER_CLASSES else {"class": keys[predicted]}
            )
            return {**class_filter, "outcome": "fp", "across_classes": "true"}
        if predicted == background:
            return {"class": keys[actual], "outcome": "fn", "across_classes": "true"}
        if predicted == _OTHER_CLASSES:
            return {"class": keys[actual], "outcome": "confused", **exclusion_filter}
        return {"class": keys[actual], "taken_for": keys[predicted]}

    def make_cell(actual: int, predicted: int) -> ConfusionTableCell:
        count = counts[actual, predicted]
        if not count:
            return ConfusionTableCell(0, intensity=0, is_diagonal=False, filters={})
        intensity = math.ceil(_INTENSITY_LEVELS * count / row_totals[actual])
        return ConfusionTableCell(
            count,
            intensity,
            is_diagonal=actual == predicted,
            filters=make_filters(actual, predicted),
        )

    rows = [
        ConfusionTableRow(names[actual], [make_cell(actual, predicted) for predicted in columns])
        for actual in [*shown_labels, background]
    ]
    return ConfusionTable([names[label] for label in columns], rows, has_all_classes)


def _rank_classes(confusion: Confusion, row_totals: Counter[int]) -> list[int]:
    """Return class indices: those in the worst confusions first, then the rest by frequency.

    A confusion's weight is its count times its fraction of the class, so a rare class can rank
    first.
    """
    background = len(confusion.classes) - 1
    off_diagonal = [
        cell
        for cell in confusion.cells
        if cell.actual != cell.predicted and background not in (cell.actual, cell.predicted)
    ]
    off_diagonal.sort(
        key=lambda cell: -(cell.count**2) / max(row_totals[cell.actual], _MIN_ROW_TOTAL)
    )
    cells = [*off_diagonal, *confusion.cells]
    labels = dict.fromkeys(label for cell in cells for label in (cell.actual, cell.predicted))
    return [label for label in labels if label != background]
