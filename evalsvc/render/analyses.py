"""Format analyses as plain-text tables for the terminal and Markdown."""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pydantic import BaseModel

from evalsvc.render.text import format_number, format_threshold
from evalsvc.schemas.analyses import Analyses, AnchorFit, ImageRow, ImageTable

_POINT_FIELDS = "threshold tp fp fn precision recall f1"
_MAX_CONFUSION_ROWS = 25


class AnalysisTable(NamedTuple):
    """Holds the title, column names and formatted rows of one table."""

    title: str
    header: list[str]
    rows: list[list[str]]


def format_cell(value: object) -> str:
    """Format a float or None with `format_number`, and any other `value` with `str`."""
    return format_number(value) if isinstance(value, float | None) else str(value)


def _format_fields(item: BaseModel, fields: str) -> list[str]:
    values = {name: getattr(item, name) for name in fields.split()}
    return [
        format_threshold(value) if name == "threshold" else format_cell(value)
        for name, value in values.items()
    ]


def _make_table(title: str, fields: str, items: Iterable[BaseModel]) -> AnalysisTable:
    """Build a table with one row per item and the space-separated `fields` as columns."""
    header = [name.upper() if name in ("tp", "fp", "fn") else name for name in fields.split()]
    return AnalysisTable(title, header, [_format_fields(item, fields) for item in items])


def make_analysis_tables(analyses: Analyses | None) -> Iterator[AnalysisTable]:
    """Yield the tables of each analysis that is present in `analyses`."""
    if analyses is None:
        return
    if point := analyses.operating_point:
        table = _make_table(
            f"Operating point at IoU {point.iou:g}", f"name {_POINT_FIELDS}", point.classes
        )
        table.rows.insert(0, ["overall", *_format_fields(point.overall, _POINT_FIELDS)])
        yield table
    if counting := analyses.counting:
        yield _make_table("Count error per image", "name threshold mae rmse bias", counting.classes)
    if sweep := analyses.nms_sweep:
        best = sweep.recommended
        nms = "no further NMS" if best.nms_iou is None else f"nms_iou={best.nms_iou:g}"
        score_threshold = format_threshold(best.threshold)
        title = f"NMS sweep: the best setting is {nms} with score threshold {score_threshold}"
        yield _make_table(title, f"nms_iou {_POINT_FIELDS} map", sweep.trials)
    if errors := analyses.errors:
        rows = [
            [name, str(kind.count), format_number(kind.ap_cost)]
            for name, kind in errors.kinds.items()
        ]
        yield AnalysisTable(
            f"Errors at IoU {errors.iou:g}", ["error type", "count", "AP cost"], rows
        )
    if confusion := analyses.confusion:
        names = [each.name for each in confusion.classes]
        rows = [
            [names[each.actual], names[each.predicted], str(each.count)]
            for each in confusion.cells
            if each.actual != each.predicted
        ]
        yield AnalysisTable(
            "Most frequent confusions",
            ["ground truth", "predicted as", "count"],
            rows[:_MAX_CONFUSION_ROWS],
        )
    if calibration := analyses.calibration:
        title = f"Calibration: ECE {format_number(calibration.ece)}"
        yield _make_table(title, "low high predictions mean_score precision", calibration.bins)
    if images := analyses.images:
        yield _make_table("Images", " ".join(ImageRow.model_fields), images.rows)
    if slices := analyses.slices:
        rows = [
            [
                f"{each.attribute}={format_cell(each.value)}",
                str(each.images),
                str(each.objects),
                format_number(each.summary["map"]),
            ]
            for each in slices.slices
        ]
        title = "Slices" if rows else "Slices: none, as no image attribute has 2 to 20 values"
        yield AnalysisTable(title, ["slice", "images", "objects", "map"], rows)
    if label_errors := analyses.label_errors:
        yield _make_table(
            "Likely label errors", "image_id kind predicted labelled score", label_errors.rows
        )
    if miss_rate := analyses.miss_rate:
        title = (
            f"Log-average miss rate at IoU {miss_rate.iou:g}: "
            f"{format_number(miss_rate.log_average)}"
        )
        yield _make_table(title, "name objects log_average", miss_rate.classes)
    if loss := analyses.yolo_loss:
        loss_fields = "objects centre size confidence no_object classification total"
        heads = {f"head {index}": head for index, head in enumerate(loss.heads)}
        rows = [
            [name, *_format_fields(each, loss_fields)]
            for name, each in ({"all": loss.overall} | heads).items()
        ]
        yield AnalysisTable("YOLO loss", ["head", *loss_fields.split()], rows)
        loss_fields = "name objects centre size confidence classification total"
        yield _make_table("YOLO loss by class", loss_fields, loss.classes)


def format_images_csv(table: ImageTable) -> str:
    """Return the per-image rows of `table` as CSV with a header row."""

    def escape_formula(value: object) -> object:
        """Prefix an apostrophe to text that a spreadsheet would execute as a formula."""
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    rows = ([escape_formula(value) for value in vars(row).values()] for row in table.rows)
    csv.writer(text).writerows([list(ImageRow.model_fields), *rows])
    return text.getvalue()


def format_anchor_fit(fit: AnchorFit) -> str:
    """Format the anchor statistics in `fit`, one per line."""
    return (
        f"Best possible recall: {format_number(fit.best_possible_recall)}\n"
        f"Objects that share a grid cell and anchor: {fit.colliding_objects:,} of {fit.objects:,}\n"
        f"Mean IoU with the best anchor: {format_number(fit.mean_iou)}\n"
        f"Objects per anchor: {', '.join(map(str, fit.objects_by_anchor))}"
    )
