"""Precision, recall and F1 at a score threshold, under weightings of the images."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.weighted_accumulation import Weights
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, Int64Array, compile_kernel


@dataclass(frozen=True)
class ThresholdMetric:
    """Selects "precision", "recall" or "f1", as a `Metric` selects an AP or an AR."""

    name: str


class _LabelsAndImages(NamedTuple):
    label: IndexArray
    image: IndexArray


class ThresholdCounts(NamedTuple):
    """Weighted counts, each of shape (classes, weightings)."""

    true_positives: Int64Array
    false_positives: Int64Array
    ground_truth: Int64Array

    def compute_metric(self, metric: ThresholdMetric, label: int | None) -> Float64Array:
        """Return the metric in each weighting, for one class or micro-averaged over all.

        With no detections, precision is 0, so that a model which detects nothing cannot pass a
        rule on it. With no ground truth, recall and F1 are NaN.
        """
        tp, fp, gt_count = (
            counts.sum(axis=0) if label is None else counts[label] for counts in self
        )
        if metric.name == "precision":
            return np.asarray(tp / np.maximum(tp + fp, 1))
        gt_count = np.where(gt_count > 0, gt_count, np.nan)
        return np.asarray(
            tp / gt_count if metric.name == "recall" else 2 * tp / (tp + fp + gt_count)
        )


class ThresholdOutcomes(NamedTuple):
    """The class and image of each annotation, and of each TP and FP with score >= threshold."""

    true_positives: _LabelsAndImages
    false_positives: _LabelsAndImages
    ground_truth: _LabelsAndImages
    class_count: int

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes, thresholds: Float64Array) -> ThresholdOutcomes:
        """Filter `outcomes` by `thresholds`, the (classes,) minimum score of each class."""
        detections, annotations = outcomes.predictions, outcomes.annotations
        is_kept = detections.score >= thresholds.take(detections.label)

        def select_detections(mask: BoolArray) -> _LabelsAndImages:
            return _LabelsAndImages(
                detections.label[mask & is_kept], detections.image[mask & is_kept]
            )

        return cls(
            select_detections(outcomes.is_true_positive),
            select_detections(outcomes.is_false_positive),
            _LabelsAndImages(
                annotations.label[outcomes.is_counted], annotations.image[outcomes.is_counted]
            ),
            annotations.class_count,
        )

    def compute_weighted_counts(self, weights: Weights) -> ThresholdCounts:
        """Count under `weights` of shape (blocks, images, weightings in a block)."""
        groups = self.true_positives, self.false_positives, self.ground_truth
        return ThresholdCounts(
            *(_sum_weights(*group, self.class_count, weights) for group in groups)
        )


@compile_kernel
def _sum_weights(
    label: IndexArray, image: IndexArray, class_count: int, weights: Weights
) -> Int64Array:
    block_count, _, block_size = weights.shape
    totals = np.zeros((class_count, block_count * block_size), np.int64)
    for block in range(block_count):
        for row in range(len(label)):
            class_totals = totals[label[row], block * block_size :]
            image_weights = weights[block, image[row]]
            for index in range(block_size):
                class_totals[index] += image_weights[index]
    return totals
