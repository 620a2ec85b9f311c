"""The miss rate against false positives per image, and its log average."""

import numpy as np

from evalsvc.analysis.context import AnalysisContext
from evalsvc.engine.miss_rate import (
    average_over_classes,
    compute_log_average_miss_rates,
    compute_miss_rates,
)
from evalsvc.schemas.analyses import ClassMissRate, MissRate

_CURVE_FPPI = np.logspace(-3, 1, 33)


def compute_miss_rate_curves(context: AnalysisContext) -> MissRate:
    """Compute the miss rate curve and its log average for each class with annotations."""
    outcomes = context.outcomes
    unit_weights = np.ones((1, outcomes.annotations.image_count), np.uint8)
    curves = compute_miss_rates(outcomes, unit_weights, _CURVE_FPPI)[:, 0]
    averages = compute_log_average_miss_rates(outcomes, unit_weights)[:, 0]
    classes = [
        ClassMissRate(
            id=context.run.classes[label].id,
            name=context.run.classes[label].name,
            objects=outcomes.gt_counts[label],
            log_average=averages[label],
            miss_rate=curves[label].tolist(),
        )
        for label in np.flatnonzero(outcomes.gt_counts).tolist()
    ]
    return MissRate(
        iou=outcomes.iou,
        log_average=float(average_over_classes(averages)) if classes else None,
        fppi=_CURVE_FPPI.tolist(),
        classes=classes,
    )
