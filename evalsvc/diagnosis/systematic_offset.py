"""Findings for a systematic offset between predictions and ground truth that no frame explains."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalsvc.diagnosis.candidates import CandidateEvaluator, classify_improvement
from evalsvc.diagnosis.frame_search import find_ransac_correspondences
from evalsvc.diagnosis.interpretation import Interpretation, OptionFix
from evalsvc.diagnosis.offsets import MIN_PAIR_COUNT, BoxPairs, compute_paired_z_score
from evalsvc.diagnosis.samples import FINE_SAMPLE_SIZE, ImageSample
from evalsvc.geometry.boxes import Boxes
from evalsvc.schemas.report import Finding

_EDGE_TOLERANCE = 0.35  # pixels
_MIN_ORIGIN_Z = 3.5


class _PixelOrigin(NamedTuple):
    """The edge offsets, in pixels, that result if `option` is a one-based `box_format`."""

    option: str
    box_format: str
    left_top_offset: int
    right_bottom_offset: int


_ORIGINS = (
    _PixelOrigin("gt_box_format", "xyxy", left_top_offset=-1, right_bottom_offset=0),
    _PixelOrigin("gt_box_format", "xywh", left_top_offset=-1, right_bottom_offset=-1),
    _PixelOrigin("box_format", "xyxy", left_top_offset=1, right_bottom_offset=0),
    _PixelOrigin("box_format", "xywh", left_top_offset=1, right_bottom_offset=1),
)


def check_pixel_origin(interpretation: Interpretation, pairs: BoxPairs) -> Finding | None:
    """Return a finding if `pairs` indicate that one input is one-based, as in VOC and MATLAB."""
    if len(pairs.gt_boxes.xywh) < MIN_PAIR_COUNT or interpretation.ground_truth.has_no_image_sizes:
        return None
    errors = np.median(pairs.predicted.edges - pairs.gt_boxes.edges, axis=1)
    for origin in _ORIGINS:
        expected = np.repeat([origin.left_top_offset, origin.right_bottom_offset], 2)
        if np.abs(errors - expected).max() > _EDGE_TOLERANCE:
            continue
        edges = pairs.predicted.edges.T - expected
        corrected = BoxPairs(Boxes.from_corners(edges[:, :2], edges[:, 2:]), pairs.gt_boxes)
        if compute_paired_z_score(corrected.iou - pairs.iou) < _MIN_ORIGIN_Z:
            continue
        input_name = "ground truth" if origin.option == "gt_box_format" else "predictions"
        message = (
            f"The predicted left and top edges are offset by {origin.left_top_offset:+d} pixel "
            "from the ground truth, and the right and bottom edges by "
            f"{origin.right_bottom_offset:+d}, as if pixels in the {input_name} were counted "
            "from 1. Without this offset, the mean IoU of true positives is "
            f"{corrected.iou.mean():.3f} instead of {pairs.iou.mean():.3f}."
        )
        if fix := _build_origin_fix(interpretation, origin):
            message += f" Set {origin.option}={fix[origin.option]} to correct it."
        return Finding(code="pixel_origin", message=message, fix=fix)
    return None


def _build_origin_fix(interpretation: Interpretation, origin: _PixelOrigin) -> OptionFix | None:
    box_format, frame = interpretation.encoding
    if origin.option == "gt_box_format":
        applies = interpretation.ground_truth.options.gt_box_format == origin.box_format
    else:
        applies = box_format == origin.box_format and frame == "original"
    return {origin.option: f"{origin.box_format}_one_based"} if applies else None


def check_systematic_offset(
    evaluator: CandidateEvaluator, matched: BoxPairs, min_map: float
) -> Finding | None:
    """Return a finding with the estimated offset if removing it improves AP significantly.

    The offset is fitted to `matched`, and to RANSAC correspondences in case it is too large for
    boxes to match. Its removal must reach `min_map`, which another explanation gives.
    """
    interpretation = evaluator.interpretation
    offsets = [matched.fit_offset()]
    sample = ImageSample.from_predictions(interpretation.joined, FINE_SAMPLE_SIZE)
    if len(sample.rows) and (
        correspondences := find_ransac_correspondences(
            sample, sample.to_image_boxes([interpretation.encoding])
        )
    ):
        offsets.append(correspondences.boxes.fit_offset())

    detections = interpretation.predictions.detections
    results = [
        (
            offset,
            evaluator.evaluate_detections(
                replace(detections, boxes=offset.remove_from_boxes(detections.boxes)), {}
            ),
        )
        for offset in offsets
        if offset
    ]
    if not results:
        return None
    offset, best = max(results, key=lambda each: each[1].mean_ap)
    current_result = evaluator.evaluate_current_options()
    if best.mean_ap < min_map or classify_improvement(current_result, best) is None:
        return None
    message = (
        f"Relative to the ground truth, the predicted boxes are {offset}. Without this offset, "
        f"mAP is {best.mean_ap:.2f} instead of {current_result.mean_ap:.2f}. No box_format or "
        "frame explains it. Check for cropping or padding that postprocessing does not invert, "
        "or for model bias."
    )
    return Finding(code="boxes_offset", message=message)
