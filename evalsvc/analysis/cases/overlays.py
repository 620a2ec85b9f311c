"""Converts cases to drawable shapes: a crop around one case, or all overlays of an image."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from evalsvc.analysis.cases.description import (
    describe_annotation,
    describe_cases,
    format_below_threshold_reason,
)
from evalsvc.analysis.cases.table import ThresholdedRun, build_case_table
from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.greedy_matcher import NO_MATCH
from evalsvc.geometry.boxes import Boxes
from evalsvc.runtime.compute import find_true_indices
from evalsvc.schemas.cases import Case, CaseObject, CaseOutcome, CasePrediction

Style = Literal["tp", "fp", "fn", "gt", "ignored", "baseline", "nearest", "other"]
Size = tuple[float, float]
Box = tuple[float, float, float, float]  # xywh

MAX_OVERLAYS = 2000  # each for predictions, false negatives and ignored annotations
_MAX_NEIGHBOURS = 6
_DEFAULT_CANVAS_SIZE = 1000.0
_CROP_ASPECT = 4 / 3
_CROP_MARGIN = 1.5  # ratio of the crop size to the shapes' size
_MIN_CROP_HEIGHT = 48.0  # pixels
_PREDICTION_STYLES: dict[CaseOutcome, Style] = {
    "tp": "tp",
    "fp": "fp",
    "confused": "fp",
    "ignored": "ignored",
    "fn": "nearest",
}


class Canvas(NamedTuple):
    """The size of an image in pixels, and the scale from shape coordinates to pixels."""

    width: float
    height: float
    scale: Size  # from shape coordinates, which may be normalized

    def to_pixels(self, xywh: Sequence[float]) -> Box:
        """Convert an `xywh` box from shape coordinates to canvas pixels."""
        x, y, width, height = xywh
        scale_x, scale_y = self.scale
        return x * scale_x, y * scale_y, width * scale_x, height * scale_y


class Outline(NamedTuple):
    """An SVG path with its style and bounding box."""

    style: Style
    path: str  # in the shapes' coordinates
    box: Box  # on the canvas


class Crop(NamedTuple):
    """A viewport in canvas pixels, and the outlines to draw in it."""

    view: Box
    outlines: list[Outline]


class Overlay(NamedTuple):
    """A prediction or annotation on the image page, with the reason for its outcome."""

    key: str
    paired_key: str  # the key of the overlay that its overlap refers to, or ""
    outline: Outline
    label: str
    score: float | None  # for a matched annotation, the score of its true positive
    is_kept: bool  # whether that score reaches the threshold
    reason: str
    reason_if_unmatched: str | None = None  # for a matched annotation, if `is_kept` is false


def make_canvas(thresholded: ThresholdedRun, image: int, image_file_size: Size | None) -> Canvas:
    """Size the canvas from the ground truth, `image_file_size` or the shapes, in that order."""
    ground_truth = thresholded.run.ground_truth
    if ground_truth.has_no_image_sizes:
        size = image_file_size or (_DEFAULT_CANVAS_SIZE, _DEFAULT_CANVAS_SIZE)
        return Canvas(*size, scale=size)
    width, height = ground_truth.images.sizes[image].tolist()
    if not (width and height):
        width, height = image_file_size or _compute_shape_extent(thresholded, image)
    return Canvas(width, height, scale=(1, 1))


def _compute_shape_extent(thresholded: ThresholdedRun, image: int) -> Size:
    all_columns: list[Annotations | Detections] = [
        thresholded.outcomes.annotations,
        thresholded.outcomes.predictions,
    ]
    xywh = np.vstack([each.boxes.xywh[each.image == image] for each in all_columns])
    width, height = (xywh[:, :2] + xywh[:, 2:]).max(axis=0, initial=0).tolist()
    return width or _DEFAULT_CANVAS_SIZE, height or _DEFAULT_CANVAS_SIZE


class OutlineBuilder(NamedTuple):
    """Builds the outlines of one run's shapes in one image."""

    thresholded: ThresholdedRun
    image: int
    canvas: Canvas

    def outline_annotation(self, row: int, style: Style) -> Outline:
        """Return the outline of the annotation at index `row`."""
        return self._build_outline(self.thresholded.outcomes.annotations, row, style)

    def outline_prediction(self, row: int, style: Style) -> Outline:
        """Return the outline of the prediction at index `row`."""
        return self._build_outline(self.thresholded.outcomes.predictions, row, style)

    def _build_outline(self, columns: Annotations | Detections, row: int, style: Style) -> Outline:
        rows = np.array([row], np.int32)
        size = self.thresholded.run.ground_truth.images.sizes[[self.image]]
        box = columns.boxes.take(rows)
        [path] = columns.shapes.take(rows).to_svg(size)
        # A person without labelled keypoints, or an empty mask, still has a box.
        return Outline(
            style, path or box.to_svg(size)[0], self.canvas.to_pixels(box.xywh[0].tolist())
        )


def build_crop(
    builder: OutlineBuilder, case: Case, baseline: ThresholdedRun | None, *, has_image_file: bool
) -> Crop:
    """Return the crop around `case`, including its match in `baseline` if there is one.

    Without an image file, other annotations in the viewport are added for context.
    """
    outlines = []
    if case.object:
        style: Style = "fn" if case.outcome == "fn" else "gt"
        outlines.append(builder.outline_annotation(case.object.row, style))
    if baseline and case.baseline:
        baseline_builder = builder._replace(thresholded=baseline)
        outlines.append(
            baseline_builder.outline_prediction(case.baseline.prediction.row, "baseline")
        )
    if case.prediction:
        outlines.append(
            builder.outline_prediction(case.prediction.row, _PREDICTION_STYLES[case.outcome])
        )
    # Crop to the prediction only, because a crowd annotation can be much larger.
    cropped_outlines = outlines[-1:] if case.outcome == "ignored" else outlines
    view = _compute_viewport(
        _compute_enclosing_box([each.box for each in cropped_outlines]), builder.canvas
    )
    neighbours = [] if has_image_file else _outline_neighbours(builder, view, case.object)
    return Crop(view, neighbours + outlines)


def _compute_enclosing_box(boxes: list[Box]) -> Box:
    left, top, right, bottom = Boxes(np.array(boxes)).edges.tolist()
    return min(left), min(top), max(right) - min(left), max(bottom) - min(top)


def _compute_viewport(box: Box, canvas: Canvas) -> Box:
    x, y, width, height = box
    required_height = max(height, width / _CROP_ASPECT)
    full_view_height = max(canvas.height, canvas.width / _CROP_ASPECT)
    view_height = min(
        max(required_height * _CROP_MARGIN, _MIN_CROP_HEIGHT),
        max(full_view_height, required_height),
    )
    view_width = view_height * _CROP_ASPECT
    left = _compute_viewport_start(x, width, view_width, canvas.width)
    top = _compute_viewport_start(y, height, view_height, canvas.height)
    return left, top, view_width, view_height


def _compute_viewport_start(start: float, length: float, view: float, canvas: float) -> float:
    """Centre the viewport on one axis, then clamp it to the canvas while containing the box."""
    centred = start + (length - view) / 2
    on_canvas = (canvas - view) / 2 if view > canvas else min(max(centred, 0), canvas - view)
    return min(max(on_canvas, start + length - view), start)


def _outline_neighbours(
    builder: OutlineBuilder, view: Box, case_annotation: CaseObject | None
) -> list[Outline]:
    """Return the outlines of the non-crowd annotations in `view`, except `case_annotation`."""
    annotations = builder.thresholded.outcomes.annotations
    rows = find_true_indices((annotations.image == builder.image) & ~annotations.crowd)
    on_canvas = Boxes(annotations.boxes.xywh[rows] * np.tile(builder.canvas.scale, 2))
    left, top, right, bottom = on_canvas.edges
    x, y, width, height = view
    is_in_view = (left < x + width) & (right > x) & (top < y + height) & (bottom > y)
    is_other = rows != (case_annotation.row if case_annotation else NO_MATCH)
    return [
        builder.outline_annotation(row, "other")
        for row in rows[is_in_view & is_other][:_MAX_NEIGHBOURS]
    ]


def get_overlay_key(case: Case, *, use_annotation: bool = False) -> str:
    """Return the key of the overlay for `case`, or for its annotation if `use_annotation`.

    An annotation has the same key in the baseline's overlays.
    """
    return _format_shape_key(
        case.object if use_annotation or case.outcome == "fn" else case.prediction
    )


def _format_shape_key(shape: CaseObject | None) -> str:
    if shape is None:
        return ""
    return f"{'prediction' if isinstance(shape, CasePrediction) else 'object'}-{shape.row}"


def build_overlays(builder: OutlineBuilder) -> list[Overlay]:
    """Return the image's overlays at every score, so that the page can apply any threshold."""
    outcomes = builder.thresholded.outcomes
    in_image = ThresholdedRun(
        builder.thresholded.run, outcomes, outcomes.predictions.image == builder.image
    )
    table = build_case_table(in_image, None, across_classes=False)
    prediction_rows = find_true_indices(table.prediction != NO_MATCH)
    prediction_rows = prediction_rows[np.argsort(-table.score[prediction_rows], kind="stable")]
    false_negative_rows = find_true_indices(
        (table.prediction == NO_MATCH) & (table.image == builder.image)
    )
    cases = describe_cases(
        table, np.append(false_negative_rows[:MAX_OVERLAYS], prediction_rows[:MAX_OVERLAYS])
    )
    ignored = find_true_indices(
        (outcomes.annotations.image == builder.image) & ~outcomes.is_counted
    )
    return [
        *(overlay for case in cases for overlay in _build_case_overlays(builder, case)),
        *(_build_ignored_overlay(builder, row) for row in ignored[:MAX_OVERLAYS]),
    ]


def _build_case_overlays(builder: OutlineBuilder, case: Case) -> Iterator[Overlay]:
    prediction = case.prediction
    if prediction and case.outcome != "fn":
        overlay = Overlay(
            key=_format_shape_key(prediction),
            paired_key=_format_shape_key(case.object),
            outline=builder.outline_prediction(prediction.row, _PREDICTION_STYLES[case.outcome]),
            label=case.class_,
            score=prediction.score,
            is_kept=bool(builder.thresholded.is_kept[prediction.row]),
            reason=case.reason,
        )
        yield overlay
        if case.object and case.outcome == "tp":
            yield overlay._replace(
                key=overlay.paired_key,
                paired_key=overlay.key,
                outline=builder.outline_annotation(case.object.row, "gt"),
                reason_if_unmatched=format_below_threshold_reason(prediction.score),
            )
    elif case.object:
        yield Overlay(
            key=_format_shape_key(case.object),
            paired_key=_format_shape_key(prediction),
            outline=builder.outline_annotation(case.object.row, "fn"),
            label=case.class_,
            score=None,
            is_kept=True,
            reason=case.reason,
        )


def _build_ignored_overlay(builder: OutlineBuilder, row: int) -> Overlay:
    ignored = describe_annotation(builder.thresholded, row)
    is_crowd = builder.thresholded.outcomes.annotations.crowd[row]
    return Overlay(
        key=_format_shape_key(ignored),
        paired_key="",
        outline=builder.outline_annotation(row, "ignored"),
        label=ignored.class_,
        score=None,
        is_kept=True,
        reason=f"{'A crowd' if is_crowd else 'An ignored'} annotation is "
        " neither a true positive nor a false negative.",
    )
