"""Resolves what a predictions file does not specify: its layout and its first class id.

Only shapes, ids and value ranges select an option, so that it does not depend on the model's
accuracy. A better score can only select the `fix` of an error or a finding.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalsvc.diagnosis.angles import resolve_oriented_boxes
from evalsvc.diagnosis.candidates import CandidateEvaluator
from evalsvc.diagnosis.interpretation import Interpretation, OptionFix, format_fix
from evalsvc.diagnosis.samples import BoxEncoding, ImageSample
from evalsvc.diagnosis.search import find_complete_fix
from evalsvc.errors import InputError
from evalsvc.formats.normalization import are_normalized
from evalsvc.geometry.box_formats import decode_boxes
from evalsvc.geometry.frames import Frame
from evalsvc.io.image_paths import get_stem
from evalsvc.loading.coordinates import EDGE_TOLERANCE, infer_box_format, make_box_format_error
from evalsvc.loading.predictions import JoinedPredictions, join_predictions
from evalsvc.runtime.compute import Int64Array
from evalsvc.schemas.option_types import BoxFormat, IouType
from evalsvc.schemas.options import PredictionOptions
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import parse_integer_key
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.raw import RawPredictions

_SAMPLE_SIZE = 750
_MAX_VALIDATED_ROWS = 5000
_MAX_PERCENT_SCORE = 100
_COMMON_BOX_FORMATS: tuple[BoxFormat, ...] = ("xyxy", "xywh", "cxcywh")
# A column order is ruled out if this fraction of its boxes is invalid, and few of the other's are.
_MIN_INVALID_FRACTION = 0.25
_MAX_INVALID_RATIO = 0.2
_MIN_INVALID_COUNT = 3
_MIN_REJECTION_GAIN = 0.1  # in mAP, of another layout over the default
_MIN_MAP_MARGIN = 0.01


class _LayoutFit(NamedTuple):
    """A layout's score under the options in `fix`, which are the best for that layout."""

    fix: OptionFix
    mean_ap: float = 0


def resolve_ambiguous_options(
    layouts: Sequence[RawPredictions],
    ground_truth: GroundTruth,
    declared: PredictionOptions,
    iou_type: IouType,
) -> Interpretation:
    """Select one of a file's candidate `layouts` and load it under the `declared` options.

    `layouts` starts with the format's default. Raises `InputError` if the layout, box format or
    angle convention cannot be determined, or if another layout matches the ground truth far better.
    """
    layouts = [resolve_oriented_boxes(raw, ground_truth, declared) for raw in layouts]
    candidates = [join_predictions(raw, ground_truth, declared.join_images) for raw in layouts]
    if len(candidates) == 1:
        joined = candidates[0]
    elif layouts[0].format == "npz":
        joined = _select_tensor_layout(candidates, declared)
    else:
        joined = _select_score_column(candidates, declared)
    if declared.box_format is None and joined.boxes.format is None:
        raise _make_box_format_error(joined, declared)
    if declared.class_map is None and _has_one_based_classes(joined.raw, ground_truth):
        defaults = {**joined.raw.default_options, "class_map": "minus_one"}
        joined = joined._replace(raw=replace(joined.raw, default_options=defaults))
    return Interpretation.from_joined(joined, declared, iou_type)


def _make_box_format_error(joined: JoinedPredictions, declared: PredictionOptions) -> InputError:
    """Build the error. Its fix includes `frame` and `class_map` if they would be rejected next."""
    likely_format, _ = _find_best_box_format(joined, declared)
    default_error = make_box_format_error("predictions", joined.raw.format, likely_format)
    try:
        interpretation = Interpretation.from_joined(
            joined, declared.model_copy(update={"box_format": likely_format}), "bbox"
        )
    except InputError:
        return default_error
    candidate = find_complete_fix(CandidateEvaluator(interpretation), {"box_format": likely_format})
    if candidate is None or candidate.fix == default_error.fix:
        return default_error
    detail = (
        f"predictions has format={joined.raw.format}, which does not define a box format. "
        f"With {format_fix(candidate.fix)}, mAP is {candidate.mean_ap:.2f}. "
        f"Set {format_fix(candidate.fix)} if that is correct."
    )
    return InputError(default_error.code, detail, candidate.fix)


def _has_one_based_classes(raw: RawPredictions, ground_truth: GroundTruth) -> bool:
    """Return whether COCO results count classes from 1 although YOLO labels count from 0."""
    has_yolo_labels = str(ground_truth.options.gt_format).startswith("yolo")
    if not has_yolo_labels or raw.format != "coco" or raw.classes:
        return False
    predicted_ids = [key for key in raw.label.values if isinstance(key, int) and key > 0]
    if not predicted_ids or len(predicted_ids) < len(raw.label.values):
        return False
    last_id = max((key for key in ground_truth.classes.ids if isinstance(key, int)), default=0)
    return max(predicted_ids) == last_id + 1 or _is_ultralytics_json(raw)


def _is_ultralytics_json(raw: RawPredictions) -> bool:
    """Detect Ultralytics' `file_name` beside its stem. Every release that adds it counts from 1."""
    if not raw.images or not (file_name := raw.images.names[0]):
        return False
    return parse_integer_key(get_stem(raw.images.ids[0])) == parse_integer_key(get_stem(file_name))


def _select_score_column(
    layouts: Sequence[JoinedPredictions], declared: PredictionOptions
) -> JoinedPredictions:
    """Return the column order whose rows are valid, or else YOLO's if the rows can be YOLO's."""
    score_last, score_second = layouts
    rows = np.arange(0, len(score_last.raw), len(score_last.raw) // _MAX_VALIDATED_ROWS + 1)
    invalid_counts = [_count_invalid_rows(layout, rows, declared) for layout in layouts]
    if max(invalid_counts) >= max(_MIN_INVALID_COUNT, _MIN_INVALID_FRACTION * len(rows)) and min(
        invalid_counts
    ) <= _MAX_INVALID_RATIO * max(invalid_counts):
        return layouts[invalid_counts.index(min(invalid_counts))]
    default_fit = _fit_columns(score_last, declared)
    other_fit = _fit_columns(score_second, declared)
    if score_last.boxes.format is not None:
        _reject_worse_layout("format=yolo", default_fit, other_fit)
        return score_last
    best_fit = max(default_fit, other_fit, key=lambda fit: fit.mean_ap)
    raise InputError(
        "format_required",
        "predictions has six columns, and their values do not show which is the score. "
        "Set format=yolo if the score is last, or format=text if it is second.",
        best_fit.fix if best_fit.mean_ap > 0 else None,
    )


def _count_invalid_rows(
    layout: JoinedPredictions, rows: Int64Array, declared: PredictionOptions
) -> int:
    """Count the `rows` whose score exceeds 100, or whose box is inverted or outside the image.

    Without a box format, the count is that of the most favourable one.
    """
    coordinates = layout.boxes.coordinates[rows]
    image = layout.images.rows[rows]
    image_limits = layout.ground_truth.images.max_coordinates
    unit_sizes = np.ones_like(image_limits)
    if are_normalized(coordinates, "majority"):
        image_limits = unit_sizes
    elif declared.frame not in (None, "original"):
        image_limits = unit_sizes * np.inf
    limits = image_limits[image].T  # (2, N)
    is_invalid_score = layout.raw.score[rows] > _MAX_PERCENT_SCORE
    known_format = declared.box_format or layout.boxes.format
    counts = []
    for box_format in [known_format] if known_format else _COMMON_BOX_FORMATS:
        boxes = decode_boxes(coordinates, box_format, Frame(), image, unit_sizes)
        is_before = boxes.edges[:2] < (1 - EDGE_TOLERANCE) * limits
        is_outside = (is_before | (boxes.edges[2:] > EDGE_TOLERANCE * limits)).any(axis=0)
        is_invalid = is_outside | boxes.has_negative_size | is_invalid_score
        counts.append(int(np.count_nonzero(is_invalid)))
    return min(counts)


def _fit_columns(layout: JoinedPredictions, declared: PredictionOptions) -> _LayoutFit:
    box_format, mean_ap = _find_best_box_format(layout, declared)
    return _LayoutFit({"format": layout.raw.format, "box_format": box_format}, mean_ap)


def _find_best_box_format(
    layout: JoinedPredictions, declared: PredictionOptions
) -> tuple[BoxFormat, float]:
    """Return the declared or best-scoring box format, and its class-agnostic mAP on a sample."""
    sample = ImageSample.from_predictions(layout, _SAMPLE_SIZE)
    if len(sample.rows):
        formats = [declared.box_format] if declared.box_format else sample.find_plausible_formats()
        encodings = [BoxEncoding(each, declared.frame or "original") for each in formats]
        if encodings and (aps := sample.evaluate_encodings(encodings).mean_aps).any():
            return encodings[aps.argmax()].box_format, aps.max()
    return declared.box_format or infer_box_format(layout.boxes.coordinates), 0


def _select_tensor_layout(
    layouts: Sequence[JoinedPredictions], declared: PredictionOptions
) -> JoinedPredictions:
    """Return the first layout with a score for each class, or else the first of all.

    Adds a finding if another scores higher, or scores equally and the shapes do not rule it out.
    """
    class_names = declared.class_map
    class_count = len(
        class_names if isinstance(class_names, list) else layouts[0].ground_truth.classes
    )
    matching = [each for each in layouts if each.raw.class_count in (None, class_count)]
    selected = (matching or layouts)[0]
    name = selected.raw.default_options["yolo_layout"]
    fit = _fit_tensors(selected, declared)
    other_fits = [_fit_tensors(each, declared) for each in layouts if each is not selected]
    other_fit = max(other_fits, key=lambda each: each.mean_ap)
    _reject_worse_layout(f"yolo_layout={name}", fit, other_fit)

    gain = other_fit.mean_ap - fit.mean_ap
    is_determined = len(matching) == 1 or name == "end_to_end"
    if gain < (_MIN_MAP_MARGIN if is_determined else -_MIN_MAP_MARGIN) or not len(selected.raw):
        return selected
    message = (
        f"The arrays were decoded with yolo_layout={name} (mAP {fit.mean_ap:.2f}), but they also "
        f"match {format_fix(other_fit.fix)} (mAP {other_fit.mean_ap:.2f}). "
        "Set yolo_layout explicitly."
    )
    fix = other_fit.fix if gain >= _MIN_MAP_MARGIN else {"yolo_layout": name}
    finding = Finding(code="yolo_layout_unclear", message=message, fix=fix)
    return selected._replace(raw=replace(selected.raw, findings=(*selected.raw.findings, finding)))


def _fit_tensors(layout: JoinedPredictions, declared: PredictionOptions) -> _LayoutFit:
    fix: OptionFix = {"yolo_layout": layout.raw.default_options["yolo_layout"]}
    try:
        interpretation = Interpretation.from_joined(layout, declared, "bbox")
    except InputError:  # for example, a class index outside class_map
        return _LayoutFit(fix, -1)
    candidate = find_complete_fix(CandidateEvaluator(interpretation), {})
    return _LayoutFit(fix | candidate.fix, candidate.mean_ap) if candidate else _LayoutFit(fix, -1)


def _reject_worse_layout(default_option: str, fit: _LayoutFit, other_fit: _LayoutFit) -> None:
    """Raise `InputError` if `other_fit` is far better than `fit`, that of `default_option`."""
    mean_ap = max(fit.mean_ap, 0)
    if other_fit.mean_ap >= mean_ap + _MIN_REJECTION_GAIN:
        options = format_fix(other_fit.fix)
        raise InputError(
            "misread_predictions",
            f"The predictions do not match {default_option} (mAP {mean_ap:.2f}). With {options}, "
            f"mAP is {other_fit.mean_ap:.2f}. Set {options}.",
            other_fit.fix,
        )
