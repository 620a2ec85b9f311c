"""Estimates the systematic shift and scale between predictions and their matched annotations."""

import math
from typing import NamedTuple

import numpy as np

from evalsvc.engine.outcomes import Outcomes
from evalsvc.geometry.boxes import Boxes, compute_paired_iou
from evalsvc.runtime.compute import Float64Array, Int64Array

MIN_PAIR_COUNT = 8
_MAX_PAIR_COUNT = 2000
_REWEIGHTING_ITERATIONS = 3
_EPSILON = 1e-9
_MIN_Z_TO_FIT = 2.5
_MIN_OFFSET_Z = 3.0


class BoxOffset(NamedTuple):
    """A per-axis affine transform: `predicted = scale * ground_truth + shift`."""

    scale: Float64Array
    shift: Float64Array

    def remove_from_boxes(self, boxes: Boxes) -> Boxes:
        """Return `boxes` with the inverse transform applied."""
        return Boxes((boxes.xywh - [*self.shift, 0, 0]) / np.tile(self.scale, 2))

    def __str__(self) -> str:
        shift_x, shift_y = self.shift.round(2) + 0  # adding 0 converts -0 to 0
        scale_x, scale_y = self.scale
        return (
            f"shifted by {shift_x:+.3g} in x and {shift_y:+.3g} in y, "
            f"and scaled by {scale_x:.3f} in x and {scale_y:.3f} in y"
        )


class BoxPairs(NamedTuple):
    """N predicted boxes and their N matched ground truth boxes."""

    predicted: Boxes
    gt_boxes: Boxes

    @classmethod
    def from_true_positives(cls, outcomes: Outcomes) -> BoxPairs:
        """Pair the annotations of `sample_matched_annotations` with their predictions."""
        gt_indices = sample_matched_annotations(outcomes)
        predicted = outcomes.predictions.boxes.take(outcomes.matched_detection_index[gt_indices])
        return cls(predicted, outcomes.annotations.boxes.take(gt_indices))

    @property
    def iou(self) -> Float64Array:
        return compute_paired_iou(self.predicted, self.gt_boxes)

    @property
    def ap_contribution(self) -> Float64Array:
        return estimate_ap_contribution(self.iou)

    def fit_offset(self) -> BoxOffset | None:
        """Fit the offset, or return None if there are too few pairs or a scale is not positive.

        The fit uses box centres, so boxes that are only too large or too small have no offset.
        """
        if len(self.gt_boxes.xywh) < MIN_PAIR_COUNT:
            return None
        mean_centre = self.gt_boxes.center.mean(axis=0)
        position = self.gt_boxes.center - mean_centre
        error = self.predicted.center - self.gt_boxes.center
        coefficients = []
        for axis in range(2):
            terms = np.column_stack([position[:, axis], np.ones(len(position))])
            coefficients.append(
                fit_robust_regression(terms, error[:, axis], self.gt_boxes.size[:, axis]).values
            )
        slope, intercept = np.transpose(coefficients)
        return BoxOffset(1 + slope, intercept - slope * mean_centre) if (slope > -1).all() else None

    def remove_model_bias(self, boxes: Boxes) -> Boxes:
        """Shift `boxes` back by these pairs' bias: a constant, plus a fraction of the box size.

        Also remove the bias of the size, about each box's centre.
        """
        error = self.predicted.center - self.gt_boxes.center
        center = boxes.center
        for axis in range(2):
            sides = self.predicted.size[:, axis]
            terms = np.column_stack([sides, np.ones(len(sides))])
            fraction, constant = fit_robust_regression(terms, error[:, axis], sides).values
            center[:, axis] -= fraction * boxes.size[:, axis] + constant
        size = boxes.size * np.median(self.gt_boxes.size / self.predicted.size, axis=0)
        return Boxes(np.hstack([center - size / 2, size]))

    def estimate_offset_cost(self) -> float:
        """Return the mean AP contribution lost to the offset, or 0 if it is not significant."""
        if not self._has_biased_errors() or (offset := self.fit_offset()) is None:
            return 0
        gains = (
            BoxPairs(offset.remove_from_boxes(self.predicted), self.gt_boxes).ap_contribution
            - self.ap_contribution
        )
        return float(gains.mean()) if compute_paired_z_score(gains) >= _MIN_OFFSET_Z else 0

    def estimate_group_costs(self, groups: Int64Array) -> list[tuple[float, BoxPairs]]:
        """Return the pairs of each of the (N,) `groups`, with its part of the total offset cost."""
        costs = []
        for group in np.flatnonzero(np.bincount(groups) >= MIN_PAIR_COUNT):
            rows = np.flatnonzero(groups == group)
            pairs = BoxPairs(self.predicted.take(rows), self.gt_boxes.take(rows))
            costs.append((pairs.estimate_offset_cost() * len(rows) / len(groups), pairs))
        return costs

    def _has_biased_errors(self) -> bool:
        """Test whether the errors are biased or correlate with position; faster than a fit."""
        if len(self.gt_boxes.xywh) < MIN_PAIR_COUNT:
            return False
        signs = np.sign(self.predicted.center - self.gt_boxes.center)
        position = self.gt_boxes.center - self.gt_boxes.center.mean(axis=0)
        bias_statistics = np.hstack([signs, signs * position]).T
        return any(abs(compute_paired_z_score(each)) >= _MIN_Z_TO_FIT for each in bias_statistics)


def sample_matched_annotations(outcomes: Outcomes) -> Int64Array:
    """Return the indices of an evenly spaced sample of the matched annotations."""
    gt_indices = np.flatnonzero(outcomes.is_matched)
    return gt_indices[:: len(gt_indices) // _MAX_PAIR_COUNT + 1]


def estimate_ap_contribution(iou: Float64Array) -> Float64Array:
    """Approximate the fraction of COCO's IoU thresholds that each value in `iou` reaches."""
    return np.clip(2 * iou - 1, 0, 1)


class RegressionFit(NamedTuple):
    """Regression coefficients and their standard errors."""

    values: Float64Array
    standard_errors: Float64Array


def fit_robust_regression(
    terms: Float64Array, errors: Float64Array, box_sides: Float64Array
) -> RegressionFit:
    """Regress the (N,) `errors` on the (N, K) `terms` by iteratively reweighted least squares.

    Noise is assumed proportional to `box_sides`, and outliers are down-weighted.
    """
    sides = np.maximum(box_sides, _EPSILON)
    terms = terms / sides[:, None]
    errors = errors / sides
    weights = np.ones(len(errors))
    for _ in range(_REWEIGHTING_ITERATIONS + 1):
        weighted = terms.T * weights
        inverse = np.linalg.pinv(weighted @ terms, hermitian=True)
        values = inverse @ (weighted @ errors)
        residuals = np.abs(errors - terms @ values)
        residual_scale = max(2 * float(np.median(residuals)), _EPSILON)
        weights = residual_scale / np.maximum(residuals, residual_scale)
    return RegressionFit(values, residual_scale * np.sqrt(np.abs(np.diag(inverse))))


def compute_paired_z_score(gains: Float64Array) -> float:
    """Return the z-score of the sum of `gains` under random signs; McNemar's z for gains of ±1."""
    return float(gains.sum()) / math.sqrt(max(float(gains @ gains), _EPSILON))
