"""Confidence calibration: compares scores with the observed precision."""

import numpy as np

from evalsvc.analysis.context import AnalysisContext
from evalsvc.analysis.operating_point import apply_score_threshold
from evalsvc.errors import InputError
from evalsvc.schemas.analyses import Calibration, CalibrationBin


def compute_calibration(context: AnalysisContext) -> Calibration:
    """Compute the reliability diagram and the expected calibration error (ECE).

    Raises `InputError` if a score is outside [0, 1].
    """
    outcomes = context.outcomes
    is_evaluated = outcomes.is_true_positive | outcomes.is_false_positive
    if context.class_thresholds is not None:
        is_evaluated &= apply_score_threshold(context).is_kept
    score = outcomes.predictions.score[is_evaluated]
    if score.min(initial=0) < 0 or score.max(initial=0) > 1:
        detail = (
            f"calibration requires scores in [0, 1], but they range from {score.min():g} to "
            f"{score.max():g}. Convert the scores to probabilities."
        )
        raise InputError("not_applicable", detail)
    bin_count = context.options.calibration_bins
    bin_indices = np.minimum((score * bin_count).astype(np.int64), bin_count - 1)
    counts = np.bincount(bin_indices, minlength=bin_count)
    score_sums = np.bincount(bin_indices, weights=score, minlength=bin_count)
    true_positive_counts = np.bincount(
        bin_indices, weights=outcomes.is_true_positive[is_evaluated], minlength=bin_count
    )
    return Calibration(
        iou=outcomes.iou,
        ece=np.abs(true_positive_counts - score_sums).sum() / len(score) if len(score) else None,
        bins=[
            CalibrationBin(
                low=index / bin_count,
                high=(index + 1) / bin_count,
                predictions=count,
                mean_score=score_sums[index] / count if count else None,
                precision=true_positive_counts[index] / count if count else None,
            )
            for index, count in enumerate(counts.tolist())
        ],
    )
