"""The confusion matrix."""

import numpy as np

from evalsvc.analysis.context import AnalysisContext
from evalsvc.analysis.operating_point import apply_score_threshold
from evalsvc.engine.outcomes import Outcome, Outcomes
from evalsvc.runtime.compute import BoolArray, IndexArray, find_true_indices
from evalsvc.schemas.analyses import Confusion, ConfusionCell, OfClass


def match_across_classes(outcomes: Outcomes, is_kept: BoolArray) -> tuple[IndexArray, Outcomes]:
    """Rematch the `is_kept` predictions within `max_detections`, ignoring their classes.

    Returns their row indices and the outcomes of the class-agnostic matching.
    """
    rows = find_true_indices(is_kept & (outcomes.outcome != Outcome.EXCEEDS_MAX_DETECTIONS))
    return rows, outcomes.match_class_agnostic(rows)


def compute_confusion_matrix(context: AnalysisContext) -> Confusion:
    """Compute the nonzero cells of the confusion matrix, in descending order of count."""
    outcomes = context.outcomes
    thresholded = apply_score_threshold(context)
    rows, rematched = match_across_classes(outcomes, thresholded.is_kept)
    predicted_label = outcomes.predictions.label[rows]
    gt_label = outcomes.annotations.label
    background = outcomes.annotations.class_count

    def encode_cell_ids(actual: np.ndarray | int, predicted: np.ndarray | int) -> np.ndarray:
        return np.asarray(actual, np.int64) * (background + 1) + predicted

    is_matched = rematched.is_true_positive
    matched_cells = encode_cell_ids(
        gt_label[rematched.matched_gt_index[is_matched]], predicted_label[is_matched]
    )
    false_positive_cells = encode_cell_ids(background, predicted_label[rematched.is_false_positive])
    false_negative_cells = encode_cell_ids(gt_label[rematched.is_false_negative], background)
    ids, counts = np.unique(
        np.concatenate([matched_cells, false_positive_cells, false_negative_cells]),
        return_counts=True,
    )
    actual, predicted = np.divmod(ids, background + 1)

    classes = [OfClass(id=each.id, name=each.name) for each in context.run.classes]
    return Confusion(
        iou=outcomes.iou,
        threshold=thresholded.threshold,
        classes=[*classes, OfClass(id=None, name="background")],
        cells=[
            ConfusionCell(actual=actual[cell], predicted=predicted[cell], count=counts[cell])
            for cell in np.argsort(-counts, kind="stable")
        ],
    )
