"""Per-image analyses: the table of errors by image, and object counting accuracy."""

from typing import NamedTuple

import numpy as np

from evalsvc.analysis.context import OTHER_CLASSES, AnalysisContext
from evalsvc.analysis.operating_point import apply_score_threshold
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.sorting import argsort_by_group, compute_group_starts
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, Int64Array
from evalsvc.schemas.analyses import ClassCount, Counting, ImageRow, ImageTable


def compute_image_table(context: AnalysisContext) -> ImageTable:
    """Return one page of per-image counts, sorted by `options.sort` with the worst image first."""
    outcomes = context.outcomes
    options = context.options
    table = context.run.ground_truth.images
    thresholded = apply_score_threshold(context)

    def count_predictions(mask: BoolArray) -> Int64Array:
        return np.bincount(outcomes.predictions.image[mask], minlength=len(table))

    annotation_counts = np.bincount(
        outcomes.annotations.image[outcomes.is_counted], minlength=len(table)
    )
    tp = count_predictions(thresholded.is_kept & outcomes.is_true_positive)
    fp = count_predictions(thresholded.is_kept & outcomes.is_false_positive)
    fn = annotation_counts - tp
    count_error = count_predictions(thresholded.is_kept) - annotation_counts
    f1 = np.divide(
        2 * tp,
        tp + fp + annotation_counts,
        np.full(len(table), np.nan),
        where=fp + annotation_counts > 0,
    )

    columns = {
        "objects": annotation_counts,
        "tp": tp,
        "fp": fp,
        "fn": fn,
        "count_error": count_error,
    }
    sort_keys = columns | {
        "errors": fp + fn,
        "count_error": np.abs(count_error),
        "f1": -f1,
        "image": np.zeros(len(table)),
    }
    order = np.argsort(-sort_keys[options.sort], kind="stable")
    return ImageTable(
        iou=outcomes.iou,
        threshold=thresholded.threshold,
        total=len(table),
        rows=[
            ImageRow(
                image_id=table.ids[row],
                file_name=table.names[row],
                f1=None if np.isnan(f1[row]) else f1[row],
                **{name: int(column[row]) for name, column in columns.items()},
            )
            for row in order[options.offset :][: options.rows].tolist()
        ],
    )


class _CountErrors(NamedTuple):
    """Count errors of one class, summed over images. Entry n is for the top n predictions."""

    score: Float64Array  # descending
    absolute: Int64Array
    squared: Int64Array


def compute_counting_metrics(context: AnalysisContext) -> Counting:
    """Compute each class's count MAE, RMSE and bias, at `score_threshold` or the lowest MAE."""
    outcomes = context.outcomes
    label = outcomes.annotations.label[outcomes.is_counted]
    starts = compute_group_starts(label, outcomes.annotations.class_count)
    image_by_class = outcomes.annotations.image[outcomes.is_counted][
        argsort_by_group(label, starts)
    ]
    grid = context.make_threshold_grid(20)
    classes = [
        _compute_class_count_metrics(
            context, each, image_by_class[starts[each] : starts[each + 1]], grid
        )
        for each in np.flatnonzero(outcomes.gt_counts + outcomes.prediction_counts).tolist()
    ]
    thresholds = {each.name: each.threshold for each in classes}
    default_threshold = (
        np.median(list(thresholds.values())) if thresholds else context.threshold_above_max_score
    )
    thresholds[OTHER_CLASSES] = float(default_threshold)
    return Counting(classes=classes, thresholds=thresholds, grid=grid.tolist())


def _compute_class_count_metrics(
    context: AnalysisContext, label: int, gt_image_indices: IndexArray, grid: Float64Array
) -> ClassCount:
    errors = _accumulate_count_errors(context.outcomes, label, gt_image_indices)
    if context.class_thresholds is None:
        threshold = _find_min_mae_threshold(errors, context.threshold_above_max_score)
    else:
        threshold = context.class_thresholds[label]

    image_count = context.outcomes.annotations.image_count
    kept_counts = np.searchsorted(-errors.score, -np.append(threshold, grid), side="right")
    mae, *mae_curve = (errors.absolute[kept_counts] / image_count).tolist()
    rmse, *rmse_curve = np.sqrt(errors.squared[kept_counts] / image_count).tolist()
    bias, *bias_curve = ((kept_counts - len(gt_image_indices)) / image_count).tolist()
    return ClassCount(
        id=context.run.classes[label].id,
        name=context.run.classes[label].name,
        objects=len(gt_image_indices),
        threshold=threshold,
        mae=mae,
        rmse=rmse,
        bias=bias,
        mae_curve=mae_curve,
        rmse_curve=rmse_curve,
        bias_curve=bias_curve,
    )


def _accumulate_count_errors(
    outcomes: Outcomes, label: int, gt_image_indices: IndexArray
) -> _CountErrors:
    """Accumulate the errors: each prediction adds one to the signed count error of its image."""
    ranked = outcomes.get_ranked_rows(label)
    gt_counts = np.bincount(gt_image_indices, minlength=outcomes.annotations.image_count)
    image = outcomes.predictions.image.take(ranked)
    error_before = outcomes.rank_in_image.take(ranked) - gt_counts.take(image)
    return _CountErrors(
        score=outcomes.predictions.score.take(ranked),
        absolute=np.append(len(gt_image_indices), np.where(error_before < 0, -1, 1)).cumsum(),
        squared=np.append(gt_counts.take(gt_image_indices).sum(), 2 * error_before + 1).cumsum(),
    )


def _find_min_mae_threshold(errors: _CountErrors, threshold_above_max_score: float) -> float:
    """Return the threshold with the lowest MAE. A threshold cannot separate equal scores."""
    is_score_boundary = np.append(True, np.diff(errors.score, append=-np.inf) < 0)
    kept_count = np.where(is_score_boundary, errors.absolute, np.inf).argmin()
    return float(errors.score[kept_count - 1]) if kept_count else threshold_above_max_score
