"""Finds the classes and the image sizes in which the predictions match far worse than in others."""

import numpy as np

from evalsvc.engine.matching import MatchResult
from evalsvc.engine.outcomes import Outcomes
from evalsvc.runtime.compute import BoolArray, Float64Array, Int64Array

_ASPECT_BINS_PER_OCTAVE = 3  # separates 1:1, 4:3 and 3:2
_SCALE_BINS_PER_OCTAVE = 2
_STANDARD_ERRORS = 2
_WEAK_RATIO = 0.5  # of the best group's mean


def group_by_image_size(sizes: Float64Array) -> Int64Array:
    """Return a group index for each of the (N, 2) `sizes`, by aspect ratio and longer side."""
    log_width, log_height = np.log2(np.maximum(sizes, 1)).T
    aspect_bin = np.round(_ASPECT_BINS_PER_OCTAVE * (log_width - log_height))
    scale_bin = np.round(_SCALE_BINS_PER_OCTAVE * np.maximum(log_width, log_height))
    return np.unique(1000 * aspect_bin + scale_bin, return_inverse=True)[1]


def find_weak_groups(values: Float64Array, groups: Int64Array) -> Int64Array:
    """Return the `groups` whose mean of `values` is significantly below half of the best mean."""
    names, index, counts = np.unique(groups, return_inverse=True, return_counts=True)
    if len(values) < 2 * len(names):  # too few to estimate the variance within a group
        return names[:0]
    means = np.bincount(index, values) / counts
    variance = np.square(values - means[index]).sum() / max(len(values) - len(names), 1)
    margins = _STANDARD_ERRORS * np.sqrt(variance / counts)
    is_weak: BoolArray = means + margins < _WEAK_RATIO * (means - margins).max(initial=0)
    return names[is_weak]


def find_weak_images(match_result: MatchResult, sizes: Float64Array) -> BoolArray:
    """Return the mask of the images of the `sizes` in which few boxes match, compared with others.

    Each image is one observation, because the errors within an image are correlated.
    """
    outcomes = Outcomes.from_match_result(match_result)
    image = outcomes.annotations.image
    match_counts = np.bincount(image[outcomes.is_matched], minlength=len(sizes))
    gt_counts = np.bincount(image[outcomes.is_counted], minlength=len(sizes))
    max_match_counts = np.minimum(gt_counts, np.diff(match_result.image_start))
    is_usable = max_match_counts > 0
    match_rates = match_counts[is_usable] / max_match_counts[is_usable]
    groups = group_by_image_size(sizes)
    return is_usable & np.isin(groups, find_weak_groups(match_rates, groups[is_usable]))
