"""Detects the angle convention of oriented boxes: unit, direction and reference side."""

from typing import get_args

import numpy as np

from evalsvc.diagnosis.candidates import CandidateEvaluator, classify_improvement
from evalsvc.diagnosis.interpretation import Interpretation
from evalsvc.diagnosis.samples import ImageSample
from evalsvc.diagnosis.search import SuggestedFix
from evalsvc.errors import InputError
from evalsvc.formats.normalization import MAX_NORMALIZED_CORNER
from evalsvc.formats.oriented_boxes import compute_pixel_corners
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import Frame
from evalsvc.geometry.oriented import OrientedBoxes
from evalsvc.loading.coordinates import get_scaling_sizes
from evalsvc.loading.image_join import join_images
from evalsvc.loading.orientation import (
    apply_angle_convention,
    has_normalized_oriented_boxes,
    infer_angle_convention,
    is_convention_required,
    make_angle_required_error,
    mark_as_normalized,
)
from evalsvc.loading.predictions import JoinedPredictions, join_predictions
from evalsvc.schemas.option_types import Angle, IouType
from evalsvc.schemas.options import PredictionOptions, Scoring
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.raw import RawOrientedBoxes, RawPredictions

_CONVENTIONS: tuple[Angle, ...] = get_args(Angle)
_SAMPLE_SIZE = 500
_MIN_MAP_RATIO = 1.1  # between sample mAPs


def resolve_oriented_boxes(
    raw: RawPredictions, ground_truth: GroundTruth, declared: PredictionOptions
) -> RawPredictions:
    """Return `raw` with its angles converted to corners.

    Raises `InputError` with the best-matching convention if one is required but not declared.
    """
    if has_normalized_oriented_boxes(raw) and not _has_unit_scale_coordinates(ground_truth):
        image = join_images(raw, ground_truth.images, declared.join_images).rows
        extents = Frame.from_string(declared.frame or "original").compute_extents(
            ground_truth.images.sizes
        )
        raw = mark_as_normalized(raw, extents[image])
    if raw.angles is None or declared.angle is not None or not is_convention_required(raw):
        return apply_angle_convention(raw, declared.angle)
    default_convention = infer_angle_convention(raw.angles.coordinates)
    joined = join_predictions(
        apply_angle_convention(raw, default_convention), ground_truth, declared.join_images
    )
    better_convention = _find_better_convention(
        joined, raw.angles, default_convention, declared.frame
    )
    raise make_angle_required_error(raw, better_convention or default_convention)


def _has_unit_scale_coordinates(ground_truth: GroundTruth) -> bool:
    """Return whether the ground truth's coordinates are also small, so both use the same unit."""
    return not ground_truth.has_no_image_sizes and bool(
        ground_truth.annotations.boxes.edges.max(initial=0) < MAX_NORMALIZED_CORNER
    )


def suggest_angle_convention(
    interpretation: Interpretation, scoring: Scoring
) -> SuggestedFix | None:
    """Suggest another `angle` convention if it scores significantly higher, else return None."""
    angles = interpretation.raw.angles
    options = interpretation.predictions.options
    if angles is None or options.angle is None:
        return None
    better_convention = _find_better_convention(
        interpretation.joined, angles, options.angle, options.frame
    )
    if better_convention is None:
        return None
    iou_type = _select_iou_type(interpretation.ground_truth)
    declared = interpretation.declared.model_copy(update={"angle": better_convention})
    rotated = apply_angle_convention(interpretation.raw, better_convention)
    joined = interpretation.joined._replace(
        raw=rotated, boxes=rotated.boxes or interpretation.joined.boxes
    )
    evaluator = CandidateEvaluator(interpretation, scoring.class_agnostic, iou_type)
    try:
        if scoring.iou_type != iou_type:
            interpretation = Interpretation.from_joined(
                interpretation.joined, interpretation.declared, iou_type
            )
        alternative = Interpretation.from_joined(joined, declared, iou_type)
    except InputError:
        return None
    current_result = evaluator.evaluate_detections(interpretation.predictions.detections, {})
    candidate = evaluator.evaluate_detections(
        alternative.predictions.detections, {"angle": better_convention}
    )
    improvement = classify_improvement(current_result, candidate)
    return None if improvement is None else SuggestedFix(current_result, candidate, improvement)


def _select_iou_type(ground_truth: GroundTruth) -> IouType:
    """Return "obb", or "bbox" for axis-aligned ground truth, which cannot reveal the direction."""
    try:
        findings = ground_truth.load_shapes("obb").findings
    except InputError:
        return "bbox"
    return "bbox" if any(each.code == "upright_boxes" for each in findings) else "obb"


def _find_better_convention(
    joined: JoinedPredictions, angles: RawOrientedBoxes, current: Angle, frame_name: str | None
) -> Angle | None:
    """Return the convention that outscores `current` on a sample, or None."""
    iou_type = _select_iou_type(joined.ground_truth)
    sample = ImageSample.from_predictions(joined, _SAMPLE_SIZE, iou_type)
    if not len(sample.rows) or not np.isfinite(angles.coordinates[sample.rows]).all():
        return None
    corners = [compute_pixel_corners(angles, each, sample.rows) for each in _CONVENTIONS]
    shapes = OrientedBoxes.from_corners(np.concatenate(corners))
    frame = Frame.from_string(frame_name or "original")
    if not frame.is_original:
        is_unitless = joined.ground_truth.has_no_image_sizes
        sizes = get_scaling_sizes(sample.image_sizes, "xywh", frame, has_no_image_sizes=is_unitless)
        shapes = shapes.to_image_coordinates(
            frame.compute_transform(sizes), np.tile(sample.image, len(_CONVENTIONS))
        )

    scored: OrientedBoxes | Boxes = shapes if iou_type == "obb" else shapes.bounds
    mean_aps = sample.evaluate_shapes(scored, len(_CONVENTIONS)).mean_aps
    if mean_aps.max() <= _MIN_MAP_RATIO * mean_aps[_CONVENTIONS.index(current)]:
        return None
    return _CONVENTIONS[int(mean_aps.argmax())]
