"""The miss rate against false positives per image (FPPI), as pedestrian benchmarks report it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evalsvc.engine.outcomes import Outcomes
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, compile_kernel

_REFERENCE_FPPI = np.logspace(-2, 0, 9)
_MIN_MISS_RATE = 1e-10  # as in Caltech's toolbox, so that 0 has a logarithm
_TOLERANCE = 1e-12  # FPPI 0.01 on 300 images must allow 3 false positives


@dataclass(frozen=True)
class LogAverageMissRate:
    """Selects the log-average miss rate, as a `Metric` selects an AP or an AR."""


def compute_miss_rates(
    outcomes: Outcomes, weights: NDArray[np.uint8], fppi: Float64Array
) -> Float64Array:
    """Return the miss rates, of shape (classes, weightings, len(fppi)).

    `weights` is (weightings, images), and an image of weight w counts as w copies. `fppi` must be
    ascending. A class without ground truth has NaN.
    """
    annotations = outcomes.annotations
    rates = np.full((annotations.class_count, len(weights), len(fppi)), np.nan)
    max_false_positives = np.outer(weights.sum(axis=1), fppi) * (1 + _TOLERANCE)
    is_evaluated = outcomes.is_true_positive | outcomes.is_false_positive
    for label in np.flatnonzero(outcomes.gt_counts).tolist():
        ranked = outcomes.get_ranked_rows(label)
        ranked = ranked[is_evaluated[ranked]]
        image = outcomes.predictions.image[ranked]
        tp_counts = _count_true_positives(
            image, outcomes.is_true_positive[ranked], weights, max_false_positives
        )
        gt_images = annotations.image[outcomes.is_counted & (annotations.label == label)]
        with np.errstate(invalid="ignore"):
            rates[label] = 1 - tp_counts / weights[:, gt_images].sum(axis=1, keepdims=True)
    return rates


def compute_log_average_miss_rates(outcomes: Outcomes, weights: NDArray[np.uint8]) -> Float64Array:
    """Return the (classes, weightings) geometric mean miss rate at 9 FPPI values in [0.01, 1]."""
    rates = np.maximum(compute_miss_rates(outcomes, weights, _REFERENCE_FPPI), _MIN_MISS_RATE)
    return np.asarray(np.exp(np.log(rates).mean(axis=-1)))


def average_over_classes(values: Float64Array) -> Float64Array:
    """Return the mean of `values` along axis 0, ignoring NaN. It is NaN if all values are."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0))


@compile_kernel
def _count_true_positives(
    image: IndexArray,
    is_true_positive: BoolArray,
    weights: NDArray[np.uint8],
    max_false_positives: Float64Array,
) -> Float64Array:
    """Count the true positives ranked before each of `max_false_positives` is exceeded."""
    tp_counts = np.empty(max_false_positives.shape)
    for weighting in range(len(weights)):
        true_positives = 0
        false_positives = 0
        position = 0
        for point in range(max_false_positives.shape[1]):
            while position < len(image):
                weight = int(weights[weighting, image[position]])
                if is_true_positive[position]:
                    true_positives += weight
                elif false_positives + weight <= max_false_positives[weighting, point]:
                    false_positives += weight
                else:
                    break
                position += 1
            tp_counts[weighting, point] = true_positives
    return tp_counts
