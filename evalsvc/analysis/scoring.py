"""Matches predictions to ground truth under a protocol. All later stages use the result."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evalsvc import limits
from evalsvc.engine.accumulation import count_ground_truth
from evalsvc.engine.columns import Annotations, Detections, Subset
from evalsvc.engine.matching import MatchResult, match_detections
from evalsvc.engine.protocols.base import COCO_AREA_RANGES, Protocol
from evalsvc.engine.protocols.registry import make_protocol
from evalsvc.errors import InputError, LimitError, format_count
from evalsvc.runtime.compute import find_true_indices
from evalsvc.schemas.options import Scoring
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Key
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.raw import Role

_EMPTY_AREA_RANGE = (1.0, 0.0)  # min > max, so it contains no area


class ScoredClass(NamedTuple):
    """The id and display name of an evaluated class. `id` is None if classes are pooled."""

    id: Key | None
    name: str


@dataclass(frozen=True)
class ScoredRun:
    """Ground truth, detections and scoring options, with the result of matching them."""

    ground_truth: GroundTruth
    detections: Detections  # as loaded, before the protocol's own filters
    scoring: Scoring
    match_result: MatchResult

    @cached_property
    def classes(self) -> list[ScoredClass]:
        """The classes of the match result, in label order."""
        if self.scoring.class_agnostic:
            return [ScoredClass(None, "all classes")]
        table = self.ground_truth.classes
        return [ScoredClass(key, table.get_display_name(row)) for row, key in enumerate(table.ids)]

    def rematch_detections(self, detections: Detections) -> ScoredRun:
        """Return this run with `detections` matched under its protocol, without area ranges."""
        protocol = self.match_result.protocol.drop_area_ranges()
        match_result = _prepare_and_match(self.ground_truth, detections, self.scoring, protocol)
        return replace(self, detections=detections, match_result=match_result)


def score_run(
    ground_truth: GroundTruth,
    detections: Detections,
    scoring: Scoring,
    subset: Subset | None = None,
) -> ScoredRun:
    """Match `detections` to `ground_truth` under the protocol that `scoring` selects.

    If `subset` is set, both are restricted to it. Raises `InputError` if `pixel_inclusive` is set
    without image sizes, and `LimitError` if the curves exceed `limits.CURVE_POINTS`.
    """
    protocol = make_protocol(scoring)
    if subset is not None and not subset.is_complete:
        if not subset.classes.all():
            detections = protocol.limit_across_classes(detections, len(ground_truth.images))
        ground_truth.load_shapes(scoring.iou_type)  # cached for later runs on any subset
        ground_truth = ground_truth.select_subset(subset)
        detections = subset.filter_table(detections)
    protocol = protocol.bind_ground_truth(ground_truth.get_federation)
    if ground_truth.has_no_image_sizes:
        protocol = _disable_area_ranges(protocol, scoring)
    match_result = _prepare_and_match(ground_truth, detections, scoring, protocol)
    _check_curve_points(match_result)
    return ScoredRun(ground_truth, detections, scoring, match_result)


def drop_empty_detections(
    detections: Detections, scoring: Scoring
) -> tuple[Detections, list[Finding]]:
    """Drop the boxes of zero area if the protocol does, and count them in a finding.

    This is separate from `score_run` because a stored run is matched again with exactly the
    detections that its report counted.
    """
    if scoring.pixel_inclusive or not make_protocol(scoring).drops_empty_detections:
        return detections, []
    rows = find_true_indices(detections.boxes.area > 0)
    if len(rows) == len(detections):
        return detections, []
    message = (
        f"Skipped {format_count(len(detections) - len(rows), 'prediction')} of zero width or "
        f"height, as the official evaluator of protocol={scoring.protocol} does."
    )
    return detections.take(rows), [Finding(code="empty_boxes_skipped", message=message)]


def get_scored_annotations(ground_truth: GroundTruth, scoring: Scoring) -> Annotations:
    """Return the annotations with shapes for `iou_type`, applying `ignore` if it is honoured."""
    annotations = ground_truth.load_shapes(scoring.iou_type).annotations
    honors_ignore = scoring.honor_ignore or make_protocol(scoring).honors_ignore
    if honors_ignore and ground_truth.has_ignore_flag.any():
        return replace(annotations, ignored=annotations.ignored | ground_truth.has_ignore_flag)
    return annotations


def _prepare_and_match(
    ground_truth: GroundTruth, detections: Detections, scoring: Scoring, protocol: Protocol
) -> MatchResult:
    def convert_shapes[Columns: (Annotations, Detections)](columns: Columns, role: Role) -> Columns:
        shapes = columns.shapes.apply_scoring_options(scoring, role)
        return columns if shapes is columns.shapes else replace(columns, shapes=shapes)

    annotations = convert_shapes(get_scored_annotations(ground_truth, scoring), "ground_truth")
    annotations, detections = protocol.prepare_inputs(
        annotations, convert_shapes(detections, "predictions")
    )
    return match_detections(annotations, detections, protocol)


def _disable_area_ranges(protocol: Protocol, scoring: Scoring) -> Protocol:
    """Empty every area range except "all", because normalized boxes have no pixel area."""
    if scoring.pixel_inclusive:
        raise InputError(
            "missing_image_size",
            "pixel_inclusive=true requires image sizes, but the ground truth has none. Add width "
            "and height to its images, or set pixel_inclusive=false.",
            fix={"pixel_inclusive": False},
        )
    area_ranges = dict.fromkeys(protocol.area_ranges, _EMPTY_AREA_RANGE) | {
        "all": COCO_AREA_RANGES["all"]
    }
    return replace(protocol, area_ranges=area_ranges)


def _check_curve_points(match_result: MatchResult) -> None:
    """Enforce `limits.CURVE_POINTS`. A class has curves only in area ranges with annotations."""
    protocol = match_result.protocol
    class_count = match_result.annotations.class_count
    area_ranges = range(len(protocol.area_ranges))
    points_per_range = len(protocol.thresholds) * protocol.recall_points
    if class_count * len(area_ranges) * points_per_range <= limits.CURVE_POINTS:
        return
    curve_count = sum(
        np.count_nonzero(count_ground_truth(match_result, range_index))
        for range_index in area_ranges
    )
    points = curve_count * points_per_range
    if points > limits.CURVE_POINTS:
        raise LimitError(
            "too_many_curve_points",
            f"{class_count:,} classes require {points:,} curve points, which exceeds the limit of "
            f"{limits.CURVE_POINTS:,}. Use fewer iou_thresholds or area_ranges.",
        )
