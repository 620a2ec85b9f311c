"""Detect whether coordinates are normalized to the image size or are in pixels."""

from typing import Literal

import numpy as np

from evalsvc.runtime.compute import BoolArray, Float64Array

MAX_NORMALIZED_CORNER = 2  # exceeds 1 because a corner may lie outside the image
_MAX_NORMALIZED_VALUE = 1.01
_MAX_NORMALIZED_MEAN = 1.5
_MIN_YOLO_FRACTION = 0.9

NormalizationCriterion = Literal["maximum", "mean", "majority", "corners"]


def are_normalized(coordinates: Float64Array, criterion: NormalizationCriterion) -> bool:
    """Return whether `coordinates`, with one row for each shape, appear to be normalized.

    The criteria tolerate different outliers.

    - "maximum": no value exceeds 1. For suggesting a box format.
    - "mean": the mean magnitude is small. For predictions, which may extend beyond the image.
    - "majority": most values are in [0, 1]. For YOLO files, which may have some invalid rows.
    - "corners": all magnitudes are below 2, and some value is not an integer. For oriented
      boxes, whose corners may be outside the image.
    """
    match criterion:
        case "maximum":
            return bool(coordinates.max(initial=0) <= _MAX_NORMALIZED_VALUE)
        case "mean":
            return bool(np.abs(coordinates).mean() < _MAX_NORMALIZED_MEAN)
        case "majority":
            return not len(coordinates) or bool(
                is_fraction(coordinates).mean() > _MIN_YOLO_FRACTION
            )
        case "corners":
            if not coordinates.size or np.abs(coordinates[0]).max() >= MAX_NORMALIZED_CORNER:
                return False
            return bool(
                np.abs(coordinates).max() < MAX_NORMALIZED_CORNER and (coordinates % 1).any()
            )


def is_fraction(values: Float64Array) -> BoolArray:
    """Return a mask of the `values` that are in [0, 1] within a tolerance of 0.01, or are NaN."""
    return np.asarray(~(np.abs(values - 0.5) > 0.51))  # NaN is reported later, with its line
