"""The six TIDE error types (Bolya et al., 2020), and likely label errors in the ground truth."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.context import AnalysisContext
from evalsvc.analysis.operating_point import apply_score_threshold
from evalsvc.engine.greedy_matcher import NO_MATCH
from evalsvc.engine.outcomes import Outcomes
from evalsvc.geometry.pairs import Pairs, keep_best_pairs
from evalsvc.runtime.compute import (
    BoolArray,
    Float64Array,
    IndexArray,
    find_true_indices,
    map_in_parallel,
)
from evalsvc.schemas.analyses import ErrorKind, Errors, LabelError, LabelErrors

_BACKGROUND_IOU = 0.1
_BATCH_SIZE = 32_000


class FalsePositiveKind(IntEnum):
    """The TIDE error type of a false positive."""

    CLASS = 0
    LOCATION = 1
    BOTH = 2
    DUPLICATE = 3
    BACKGROUND = 4


class FalsePositiveErrors(NamedTuple):
    """The error type and the target annotation index of each prediction."""

    kind: NDArray[np.int8]  # NONE if the prediction was not selected
    target: IndexArray  # NONE unless `kind` is CLASS or LOCATION


class _FixableErrors(NamedTuple):
    predictions: BoolArray  # would become true positives
    missed: BoolArray  # false negatives that are not the target of any error


def get_background_iou(outcomes: Outcomes) -> float:
    """Return the IoU below which a prediction is unrelated to an annotation."""
    return min(_BACKGROUND_IOU, outcomes.iou)


def classify_errors(outcomes: Outcomes, is_selected: BoolArray) -> FalsePositiveErrors:
    """Assign a TIDE error type to each prediction in the boolean mask `is_selected`."""
    count = len(outcomes.predictions)
    errors = FalsePositiveErrors(
        np.full(count, NO_MATCH, np.int8), np.full(count, NO_MATCH, np.int32)
    )
    rows = find_true_indices(is_selected)
    batches = [rows[first : first + _BATCH_SIZE] for first in range(0, len(rows), _BATCH_SIZE)]
    map_in_parallel(lambda batch: _classify_batch(outcomes, batch, errors), batches)
    return errors


def _classify_batch(outcomes: Outcomes, rows: IndexArray, errors: FalsePositiveErrors) -> None:
    """Fill `errors` at `rows`. Later assignments override earlier ones, in TIDE's precedence."""
    pairs = outcomes.find_overlaps(rows, get_background_iou(outcomes))
    pairs = pairs.take(np.flatnonzero(outcomes.is_counted[pairs.gt_index]))
    pair_rows = rows[pairs.search]
    is_same_class = (
        outcomes.annotations.label[pairs.gt_index] == outcomes.predictions.label[pair_rows]
    )

    def find_closest_pairs(pair_mask: BoolArray) -> Pairs:
        return keep_best_pairs(pairs.take(np.flatnonzero(pair_mask)), len(rows))

    def assign_kind(kind: FalsePositiveKind, best: Pairs, applies: BoolArray) -> None:
        errors.kind[rows[best.search[applies]]] = kind
        errors.target[rows[best.search[applies]]] = best.gt_index[applies]

    errors.kind[rows] = FalsePositiveKind.BACKGROUND
    errors.kind[pair_rows] = FalsePositiveKind.BOTH
    overlaps_matched_gt = outcomes.is_matched[pairs.gt_index] & (pairs.iou >= outcomes.iou)
    errors.kind[pair_rows[is_same_class & overlaps_matched_gt]] = FalsePositiveKind.DUPLICATE
    other_class_pairs = find_closest_pairs(~is_same_class)
    assign_kind(FalsePositiveKind.CLASS, other_class_pairs, other_class_pairs.iou >= outcomes.iou)
    same_class_pairs = find_closest_pairs(is_same_class)
    assign_kind(FalsePositiveKind.LOCATION, same_class_pairs, same_class_pairs.iou <= outcomes.iou)


def compute_error_breakdown(context: AnalysisContext) -> Errors:
    """Count the errors of each type and compute the AP gained by fixing them."""
    outcomes = context.outcomes
    classified = classify_errors(outcomes, outcomes.is_false_positive)
    fixable = _find_fixable_errors(outcomes, classified)
    has_annotations = outcomes.gt_counts > 0

    def compute_mean_ap(class_aps: Float64Array) -> float:
        return (
            float(np.nan_to_num(class_aps)[has_annotations].mean()) if has_annotations.any() else 0
        )

    def compute_ap_without_error_kind(kind: FalsePositiveKind) -> float:
        return compute_mean_ap(
            _compute_class_aps_without_error_kind(kind, outcomes, classified, fixable.predictions)
        )

    outcome_masks = outcomes.is_true_positive, outcomes.is_false_positive
    ap = compute_mean_ap(outcomes.compute_hypothetical_aps(*outcome_masks))
    fixed_aps = map_in_parallel(
        compute_ap_without_error_kind, list(FalsePositiveKind), row_count=len(outcomes.predictions)
    )
    kinds = {
        kind.name.lower(): ErrorKind(
            count=int(np.count_nonzero(classified.kind == kind)), ap_cost=max(fixed_ap - ap, 0)
        )
        for kind, fixed_ap in zip(FalsePositiveKind, fixed_aps, strict=True)
    }
    not_missed = outcomes.is_counted & ~fixable.missed
    ap_without_missed = compute_mean_ap(
        outcomes.compute_hypothetical_aps(*outcome_masks, is_counted=not_missed)
    )
    kinds["missed"] = ErrorKind(
        count=int(fixable.missed.sum()), ap_cost=max(ap_without_missed - ap, 0)
    )
    return Errors(iou=outcomes.iou, ap=ap if has_annotations.any() else None, kinds=kinds)


def _find_fixable_errors(outcomes: Outcomes, errors: FalsePositiveErrors) -> _FixableErrors:
    """Find the errors that a fix turns into true positives: the top-scoring one per target."""
    rows = np.flatnonzero(errors.target != NO_MATCH)
    rows = rows[outcomes.is_false_negative[errors.target[rows]]]
    rows = rows[np.argsort(-outcomes.predictions.score[rows], kind="stable")]
    targets, best = np.unique(errors.target[rows], return_index=True)
    fixable = _FixableErrors(
        np.zeros(len(errors.target), np.bool_), outcomes.is_false_negative.copy()
    )
    fixable.predictions[rows[best]] = True
    fixable.missed[targets] = False
    return fixable


def _compute_class_aps_without_error_kind(
    kind: FalsePositiveKind, outcomes: Outcomes, errors: FalsePositiveErrors, is_fixable: BoolArray
) -> Float64Array:
    """Return the AP of each class after all errors of `kind` are fixed or removed."""
    is_of_kind = errors.kind == kind
    becomes_true_positive = is_of_kind & is_fixable
    label = None
    if kind == FalsePositiveKind.CLASS:
        label = outcomes.predictions.label.copy()
        label[becomes_true_positive] = outcomes.annotations.label[
            errors.target[becomes_true_positive]
        ]
    return outcomes.compute_hypothetical_aps(
        outcomes.is_true_positive | becomes_true_positive,
        outcomes.is_false_positive & ~is_of_kind,
        label=label,
    )


def find_label_errors(context: AnalysisContext) -> LabelErrors:
    """List confident false positives that suggest a missing or wrong label, by descending score."""
    outcomes = context.outcomes
    predictions = outcomes.predictions
    thresholded = apply_score_threshold(context)
    kind, target = classify_errors(outcomes, outcomes.is_false_positive & thresholded.is_kept)
    is_mislabelled = kind == FalsePositiveKind.CLASS
    # If the annotation also has a true positive, the model predicted two classes for it.
    is_mislabelled[is_mislabelled] = outcomes.is_false_negative[target[is_mislabelled]]
    rows = np.flatnonzero(is_mislabelled | (kind == FalsePositiveKind.BACKGROUND))
    rows = rows[np.argsort(-predictions.score[rows], kind="stable")]

    images = context.run.ground_truth.images
    classes = context.run.classes

    def describe_label_error(row: int) -> LabelError:
        gt_class_name = (
            classes[outcomes.annotations.label[target[row]]].name if is_mislabelled[row] else None
        )
        return LabelError(
            kind="wrong_class" if is_mislabelled[row] else "unlabelled",
            image_id=images.ids[predictions.image[row]],
            file_name=images.names[predictions.image[row]],
            score=predictions.score[row],
            predicted=classes[predictions.label[row]].name,
            labelled=gt_class_name,
            bbox=predictions.boxes.xywh[row].tolist(),
        )

    page_rows = rows[context.options.offset :][: context.options.rows].tolist()
    return LabelErrors(
        threshold=thresholded.threshold,
        total=len(rows),
        rows=list(map(describe_label_error, page_rows)),
    )
