"""Evaluates all predictions under candidate options, and tests whether the gain is significant."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from evalsvc.diagnosis.groups import find_weak_images
from evalsvc.diagnosis.interpretation import Interpretation, OptionFix
from evalsvc.diagnosis.offsets import (
    BoxPairs,
    compute_paired_z_score,
    estimate_ap_contribution,
    sample_matched_annotations,
)
from evalsvc.diagnosis.samples import CANDIDATE_PROTOCOL, MEAN_AP
from evalsvc.engine.columns import Detections
from evalsvc.engine.matching import match_detections
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.summary import compute_metrics
from evalsvc.errors import InputError
from evalsvc.runtime.compute import BoolArray, Float64Array, Int64Array, find_true_indices
from evalsvc.schemas.option_types import IouType

Improvement = Literal["large", "significant"]

MIN_AP50_GAIN = 0.05  # a smaller gain may be chance, as many candidates are tried
_MIN_MAP_GAIN = 0.02
_LARGE_IMPROVEMENT_RATIO = 1.5  # of AP50 or mAP
_LARGE_GAIN = 0.3
_MIN_Z_LARGE_GAIN = 1.7
_MIN_Z_SMALL_GAIN = 3.5
_MIN_Z_TO_REJECT = 2.2
_TOP_PREDICTIONS_PER_ANNOTATION = 3  # within a class
_MIN_PERMUTATION_GAIN = 0.001  # of mAP; two classes out of hundreds add little more
_PROTOCOL = replace(CANDIDATE_PROTOCOL, thresholds=tuple(np.linspace(0.5, 0.95, 10).tolist()))
_AP50 = MEAN_AP._replace(threshold=0.5)


class CandidateResult(NamedTuple):
    """The metrics of a full evaluation with the options in `fix`."""

    fix: OptionFix
    mean_ap: float
    ap50: float
    is_matched: BoolArray  # per annotation
    ap_contribution: Float64Array  # per annotation
    box_pairs: BoxPairs
    paired_gt_index: Int64Array  # the annotation of each of `box_pairs`
    class_ap50: Float64Array  # per class; NaN without annotations
    weak_images: BoolArray  # see `find_weak_images`


class CandidateEvaluator(NamedTuple):
    """Evaluates `interpretation` under candidate options."""

    interpretation: Interpretation
    class_agnostic: bool = False
    iou_type: IouType = "bbox"
    images: BoolArray | None = None  # the mask of the images to evaluate; None for all

    def evaluate_current_options(self) -> CandidateResult:
        """Evaluate the predictions with their options unchanged."""
        return self.evaluate_detections(self.interpretation.predictions.detections, {})

    def evaluate_fix(self, fix: OptionFix, *, clipped: bool = False) -> CandidateResult | None:
        """Evaluate with `fix` applied, or return None if it is invalid for these inputs.

        With `clipped`, boxes are first clipped to their images.
        """
        try:
            evaluator = self._replace(interpretation=self.interpretation.apply_fix(fix))
        except InputError:
            return None
        detections = evaluator.interpretation.predictions.detections
        return evaluator.evaluate_detections(detections, fix, clipped=clipped)

    def evaluate_detections(
        self, detections: Detections, fix: OptionFix, *, clipped: bool = False
    ) -> CandidateResult:
        """Evaluate `detections`, which were loaded with `fix`, at COCO's IoU thresholds."""
        ground_truth = self.interpretation.ground_truth
        annotations = ground_truth.load_shapes(self.iou_type).annotations
        if clipped:
            sizes = ground_truth.images.max_coordinates[detections.image]
            detections = replace(detections, boxes=detections.boxes.clip_to_image(sizes))
        if self.iou_type == "bbox":
            detections = replace(detections, shapes=detections.boxes)
        if self.images is not None:
            detections = detections.take(find_true_indices(self.images[detections.image]))
            is_ignored = annotations.ignored | ~self.images[annotations.image]
            annotations = replace(annotations, ignored=is_ignored)
        if self.class_agnostic:  # unlike the protocol's option, this keeps the annotations' order
            annotations = annotations.class_agnostic
            detections = detections.class_agnostic
        match_result = match_detections(annotations, detections, _PROTOCOL)
        scores = compute_metrics(match_result, [MEAN_AP])
        outcomes = Outcomes.from_match_result(match_result)
        is_matched = _find_top_ranked_matches(outcomes)
        return CandidateResult(
            fix,
            mean_ap=scores.compute_mean(MEAN_AP) or 0,
            ap50=scores.compute_mean(_AP50) or 0,
            is_matched=is_matched,
            ap_contribution=_compute_ap_contributions(outcomes, is_matched),
            box_pairs=BoxPairs.from_true_positives(outcomes),
            paired_gt_index=sample_matched_annotations(outcomes),
            class_ap50=scores.compute_per_class(_AP50),
            weak_images=find_weak_images(match_result, ground_truth.images.sizes),
        )


def _compute_ap_contributions(outcomes: Outcomes, is_matched: BoolArray) -> Float64Array:
    """Return the approximate AP contribution of each annotation; 0 where not `is_matched`."""
    rows = np.flatnonzero(is_matched)
    detection_indices = outcomes.matched_detection_index[rows]
    pairs = outcomes.find_overlaps(detection_indices, outcomes.iou)
    is_match = pairs.gt_index == rows[pairs.search]
    contributions = np.zeros(len(is_matched))
    contributions[pairs.gt_index[is_match]] = estimate_ap_contribution(pairs.iou[is_match])
    return contributions


def _find_top_ranked_matches(outcomes: Outcomes) -> BoolArray:
    """Return the mask of annotations matched by a top-ranked prediction of their class.

    Low-ranked predictions are excluded because a long list matches some annotations by chance.
    """
    is_matched = np.zeros(len(outcomes.annotations), np.bool_)
    for label, count in enumerate(np.bincount(outcomes.annotations.label).tolist()):
        top = outcomes.get_ranked_rows(label)[: _TOP_PREDICTIONS_PER_ANNOTATION * count]
        is_matched[outcomes.matched_gt_index[top[outcomes.is_true_positive[top]]]] = True
    return is_matched


def classify_improvement(
    current_result: CandidateResult, candidate: CandidateResult
) -> Improvement | None:
    """Classify the gain of `candidate` over `current_result` by AP50 and by mAP.

    Returns "large" if it justifies rejecting the input, "significant" if it justifies a finding,
    and None if it may be noise.
    """
    match_differences = candidate.is_matched.astype(np.float64) - current_result.is_matched
    match_z = compute_paired_z_score(match_differences)
    by_ap50 = _classify_metric_gain(current_result.ap50, candidate.ap50, match_z, MIN_AP50_GAIN)
    z = compute_paired_z_score(candidate.ap_contribution - current_result.ap_contribution)
    by_map = _classify_metric_gain(current_result.mean_ap, candidate.mean_ap, z, _MIN_MAP_GAIN)
    if by_ap50 or by_map:
        return "large" if "large" in (by_ap50, by_map) else "significant"
    # A permutation changes only its own classes, and `class_maps` has tested it on their boxes.
    if candidate.fix.keys() == {"class_map"} and isinstance(candidate.fix["class_map"], dict):
        class_gains = np.nan_to_num(candidate.class_ap50 - current_result.class_ap50)
        has_map_gain = candidate.mean_ap - current_result.mean_ap >= _MIN_PERMUTATION_GAIN
        if has_map_gain and class_gains.min() > -MIN_AP50_GAIN and class_gains.max() >= _LARGE_GAIN:
            return "significant"
    return None


def _classify_metric_gain(
    current_value: float, candidate_value: float, z: float, min_gain: float
) -> Improvement | None:
    gain = candidate_value - current_value
    min_z = _MIN_Z_LARGE_GAIN if gain >= _LARGE_GAIN else _MIN_Z_SMALL_GAIN
    if gain < min_gain or z < min_z:
        return None
    if (
        gain >= MIN_AP50_GAIN
        and candidate_value >= _LARGE_IMPROVEMENT_RATIO * current_value
        and z > _MIN_Z_TO_REJECT
    ):
        return "large"
    return "significant"
