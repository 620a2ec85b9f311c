"""The case table: one row per retained prediction and one per false negative.

With a baseline, each row also records how the case changed.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.confusion import match_across_classes
from evalsvc.analysis.error_types import (
    FalsePositiveErrors,
    FalsePositiveKind,
    classify_errors,
    get_background_iou,
)
from evalsvc.analysis.scoring import ScoredRun
from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.greedy_matcher import NO_MATCH
from evalsvc.engine.matching import match_detections
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.protocols.base import UNBOUNDED_AREA_RANGES, UNLIMITED_DETECTIONS
from evalsvc.engine.protocols.coco import CocoProtocol
from evalsvc.geometry.boxes import Boxes
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, find_true_indices
from evalsvc.schemas.cases import CaseOutcome, ChangeName, ErrorName

CodeArray = NDArray[np.int8]  # indices into one of the next three, or NONE
OUTCOMES: tuple[CaseOutcome, ...] = get_args(CaseOutcome)
ERRORS: tuple[ErrorName, ...] = get_args(ErrorName)
CHANGES: tuple[ChangeName, ...] = get_args(ChangeName)

_MIN_OVERLAP_DROP = 0.05  # one step of COCO's thresholds
_ERROR_CODES_BY_KIND = np.array(
    [ERRORS.index(kind.name.lower()) for kind in FalsePositiveKind], np.int8
)
_FALSE_POSITIVE_PROTOCOL = CocoProtocol(
    thresholds=(0.5,), max_detections=(UNLIMITED_DETECTIONS,), area_ranges=UNBOUNDED_AREA_RANGES
)
_MIN_SCORE_INCREASE = 0.1
_SIZE_EPSILON = np.array([0, 0, 1e-6, 1e-6])  # so that a zero-area box overlaps itself


@dataclass(frozen=True)
class ThresholdedRun:
    """A run and its outcomes, restricted to the predictions in the mask `is_kept`."""

    run: ScoredRun
    outcomes: Outcomes
    is_kept: BoolArray

    @classmethod
    def from_all_predictions(cls, run: ScoredRun, outcomes: Outcomes) -> ThresholdedRun:
        """Build a run that retains every prediction."""
        return cls(run, outcomes, np.ones(len(outcomes.predictions), np.bool_))

    @cached_property
    def matched_detection_index(self) -> IndexArray:
        """The index of the retained true positive of each annotation, or NONE."""
        detection_index = self.outcomes.matched_detection_index
        return np.where(
            take_with_fill(self.is_kept, detection_index, fill=False), detection_index, NO_MATCH
        )

    @cached_property
    def matched_overlap(self) -> Float64Array:
        """The IoU or OKS of each annotation with its true positive, or NaN if it has none."""
        annotations = np.arange(len(self.matched_detection_index), dtype=np.int32)
        return compute_paired_overlaps(self.outcomes, self.matched_detection_index, annotations)


@dataclass(frozen=True)
class CaseTable:
    """The cases of a run as parallel arrays, with one entry per case unless noted.

    `image`, `label` and `area` are the annotation's if the case has one, else the prediction's.
    """

    current: ThresholdedRun
    baseline: ThresholdedRun | None  # evaluated on the same annotations
    outcome: CodeArray
    error: CodeArray
    prediction: IndexArray  # NONE for a false negative
    annotation: IndexArray  # the match or the false negative; NONE if absent or ignored
    nearest_annotation: IndexArray  # per prediction: its match or error target, or NONE
    nearest_prediction: IndexArray  # per annotation: its match or top-scoring error, or NONE

    @cached_property
    def image(self) -> IndexArray:
        outcomes = self.current.outcomes
        return self._coalesce_columns(outcomes.annotations.image, outcomes.predictions.image)

    @cached_property
    def label(self) -> IndexArray:
        outcomes = self.current.outcomes
        return self._coalesce_columns(outcomes.annotations.label, outcomes.predictions.label)

    @cached_property
    def area(self) -> Float64Array:
        predictions = self.current.outcomes.predictions
        # LVIS marks with a negative area the predictions that cannot be false positives.
        area = np.where(predictions.area < 0, predictions.boxes.area, predictions.area)
        return self._coalesce_columns(self.current.outcomes.annotations.area, area)

    @cached_property
    def predicted_label(self) -> IndexArray:
        return take_with_fill(
            self.current.outcomes.predictions.label, self.prediction, fill=NO_MATCH
        )

    @cached_property
    def score(self) -> Float64Array:
        return take_with_fill(self.current.outcomes.predictions.score, self.prediction, fill=np.nan)

    @cached_property
    def overlap(self) -> Float64Array:
        """The IoU or OKS of each matched pair, or NaN if the case is unmatched."""
        return compute_paired_overlaps(self.current.outcomes, self.prediction, self.annotation)

    @cached_property
    def change(self) -> CodeArray:
        """The index into `CHANGES` of each case's change from the baseline, or NONE."""
        if self.baseline is None:
            return np.full_like(self.outcome, NO_MATCH)
        change = take_with_fill(
            classify_annotation_changes(self.baseline, self.current), self.annotation, fill=NO_MATCH
        )
        is_new = find_new_false_positives(self.baseline.outcomes, self.current.outcomes)
        is_false_positive = self.outcome == OUTCOMES.index("fp")
        change[is_false_positive & take_with_fill(is_new, self.prediction, fill=False)] = (
            CHANGES.index("new")
        )
        return change

    def _coalesce_columns[Value: np.generic](
        self, annotation_column: NDArray[Value], prediction_column: NDArray[Value]
    ) -> NDArray[Value]:
        column = take_with_fill(prediction_column, self.prediction, fill=0)
        has_annotation = self.annotation != NO_MATCH
        column[has_annotation] = annotation_column[self.annotation[has_annotation]]
        return column


class _CaseMatching(NamedTuple):
    rows: IndexArray  # prediction indices; the next three fields are parallel to this one
    is_true_positive: BoolArray
    is_false_positive: BoolArray
    matched_gt_index: IndexArray
    is_unmatched: BoolArray  # per annotation


def classify_annotation_changes(baseline: ThresholdedRun, current: ThresholdedRun) -> CodeArray:
    """Return the index into `CHANGES` (lost, gained, loosened) of each annotation, or NONE."""
    was_matched = baseline.matched_detection_index != NO_MATCH
    is_matched = current.matched_detection_index != NO_MATCH
    overlap_drop = baseline.matched_overlap - current.matched_overlap
    change = np.full(len(is_matched), NO_MATCH, np.int8)
    change[was_matched & ~is_matched] = CHANGES.index("lost")
    change[is_matched & ~was_matched] = CHANGES.index("gained")
    change[overlap_drop.round(12) >= _MIN_OVERLAP_DROP] = CHANGES.index("loosened")
    return change


def count_overlap_drops(baseline_run: ScoredRun, current_run: ScoredRun) -> int:
    """Count the annotations whose match has an overlap at least 0.05 lower than in `baseline_run`.

    Like the gate's count of lost annotations, this uses the first IoU threshold and all scores.
    """
    baseline, current = (
        ThresholdedRun.from_all_predictions(run, Outcomes.from_match_result(run.match_result))
        for run in (baseline_run, current_run)
    )
    return int(
        np.count_nonzero(
            classify_annotation_changes(baseline, current) == CHANGES.index("loosened")
        )
    )


def build_case_table(
    current: ThresholdedRun, baseline: ThresholdedRun | None, *, across_classes: bool
) -> CaseTable:
    """Build the case table of `current`, with changes from `baseline` if it is not None.

    With `across_classes`, a prediction may match an annotation of any class.
    """
    outcomes = current.outcomes
    matching = (
        _build_class_agnostic_matching(current)
        if across_classes
        else _build_class_aware_matching(current)
    )
    errors = classify_errors(outcomes, current.is_kept & outcomes.is_false_positive)
    top_error_index = _find_top_error_per_annotation(outcomes, errors)

    matched_gt_index = np.where(matching.is_true_positive, matching.matched_gt_index, NO_MATCH)
    matched_gt_label = take_with_fill(outcomes.annotations.label, matched_gt_index, fill=NO_MATCH)
    outcome = np.full(len(matching.rows), OUTCOMES.index("ignored"), np.int8)
    outcome[matching.is_false_positive] = OUTCOMES.index("fp")
    outcome[matching.is_true_positive] = OUTCOMES.index("confused")
    outcome[matched_gt_label == outcomes.predictions.label[matching.rows]] = OUTCOMES.index("tp")
    error = take_with_fill(_ERROR_CODES_BY_KIND, errors.kind[matching.rows], fill=NO_MATCH)
    nearest_annotation = errors.target.copy()
    has_match = matching.matched_gt_index != NO_MATCH
    nearest_annotation[matching.rows[has_match]] = matching.matched_gt_index[has_match]

    false_negatives = find_true_indices(matching.is_unmatched)
    false_negative_error = np.where(
        top_error_index[false_negatives] == NO_MATCH, ERRORS.index("missed"), NO_MATCH
    )
    return CaseTable(
        current=current,
        baseline=baseline,
        outcome=np.append(outcome, np.full(len(false_negatives), OUTCOMES.index("fn"), np.int8)),
        error=np.append(error, false_negative_error.astype(np.int8)),
        prediction=np.append(matching.rows, np.full_like(false_negatives, NO_MATCH)),
        annotation=np.append(matched_gt_index, false_negatives),
        nearest_annotation=nearest_annotation,
        nearest_prediction=np.where(
            outcomes.matched_detection_index == NO_MATCH,
            top_error_index,
            outcomes.matched_detection_index,
        ),
    )


def _build_class_aware_matching(current: ThresholdedRun) -> _CaseMatching:
    outcomes = current.outcomes
    rows = find_true_indices(current.is_kept)
    return _CaseMatching(
        rows=rows,
        is_true_positive=outcomes.is_true_positive[rows],
        is_false_positive=outcomes.is_false_positive[rows],
        matched_gt_index=outcomes.matched_gt_index[rows],
        is_unmatched=outcomes.is_counted & (current.matched_detection_index == NO_MATCH),
    )


def _build_class_agnostic_matching(current: ThresholdedRun) -> _CaseMatching:
    rows, rematched = match_across_classes(current.outcomes, current.is_kept)
    return _CaseMatching(
        rows=rows,
        is_true_positive=rematched.is_true_positive,
        is_false_positive=rematched.is_false_positive,
        matched_gt_index=rematched.matched_gt_index,
        is_unmatched=rematched.is_false_negative,
    )


def _find_top_error_per_annotation(outcomes: Outcomes, errors: FalsePositiveErrors) -> IndexArray:
    """Return the top-scoring class or location error that targets each annotation, or NONE."""
    rows = find_true_indices(errors.target != NO_MATCH)
    rows = rows[np.argsort(-outcomes.predictions.score[rows], kind="stable")]
    targets, best = np.unique(errors.target[rows], return_index=True)
    top_error_index = np.full(len(outcomes.annotations), NO_MATCH, np.int32)
    top_error_index[targets] = rows[best]
    return top_error_index


def take_with_fill[Value: np.generic](
    column: NDArray[Value], rows: IndexArray | CodeArray, *, fill: float
) -> NDArray[Value]:
    """Return `column[rows]`, with `fill` wherever the index is NONE."""
    return np.append(column, np.array(fill, column.dtype)).take(rows)  # NONE is -1


def compute_paired_overlaps(
    outcomes: Outcomes, predictions: IndexArray, annotations: IndexArray
) -> Float64Array:
    """Return the overlap of `predictions[i]` with `annotations[i]`, or NaN where either is NONE."""
    valid_indices = find_true_indices((predictions != NO_MATCH) & (annotations != NO_MATCH))
    pairs = outcomes.find_overlaps(predictions[valid_indices], get_background_iou(outcomes))
    pair_indices = valid_indices[pairs.search]
    is_requested = pairs.gt_index == annotations[pair_indices]
    overlaps = np.full(len(predictions), np.nan)
    overlaps[pair_indices[is_requested]] = pairs.iou[is_requested]
    return overlaps


def find_new_false_positives(baseline: Outcomes, current: Outcomes) -> BoolArray:
    """Return the mask of predictions in `current` that are false positives not in `baseline`.

    The baseline's false positives are matched as if they were ground truth. A matched one is also
    new if its score increased by at least 0.1, because it may now outrank true positives.
    """
    rows = find_true_indices(current.is_false_positive)
    current_boxes = _to_box_detections(current.predictions, rows)
    baseline_boxes = _to_box_detections(
        baseline.predictions, find_true_indices(baseline.is_false_positive)
    )
    matched = Outcomes(
        match_detections(
            _to_annotations(baseline_boxes, template=current.annotations),
            current_boxes,
            _FALSE_POSITIVE_PROTOCOL,
        )
    )

    has_match = matched.is_true_positive
    score_increase = (
        current_boxes.score[has_match] - baseline_boxes.score[matched.matched_gt_index[has_match]]
    )
    is_new = current.is_false_positive.copy()
    is_new[rows[has_match]] = score_increase.round(12) >= _MIN_SCORE_INCREASE
    return is_new


def _to_box_detections(predictions: Detections, rows: IndexArray) -> Detections:
    boxes = Boxes(predictions.boxes.xywh[rows] + _SIZE_EPSILON)
    return Detections.from_boxes(
        boxes, predictions.image[rows], predictions.label[rows], predictions.score[rows]
    )


def _to_annotations(predictions: Detections, template: Annotations) -> Annotations:
    all_false = np.zeros(len(predictions), np.bool_)
    return Annotations(
        boxes=predictions.boxes,
        shapes=predictions.shapes,
        image=predictions.image,
        label=predictions.label,
        area=predictions.area,
        crowd=all_false,
        ignored=all_false,
        image_count=template.image_count,
        class_count=template.class_count,
    )
