"""Detect exactly duplicated predictions. Each duplicate would count as a false positive."""

import numpy as np

from evalsvc.engine.columns import Detections, view_rows_as_bytes
from evalsvc.runtime.compute import (
    BoolArray,
    Float64Array,
    IndexArray,
    Int64Array,
    find_true_indices,
)

_MAX_IMAGE_COPY_COUNT = 8  # more identical rows come from a model's degenerate output


def drop_duplicates(detections: Detections) -> Detections:
    """Return the first occurrence of each row of `detections`."""
    is_first, _ = find_duplicates(detections)
    return detections.take(find_true_indices(is_first))


def find_repeated_images(detections: Detections) -> IndexArray:
    """Return the images whose predictions all occur a few times, as if they were added again."""
    _, copy_counts = find_duplicates(detections)
    is_copy = (copy_counts > 1) & (copy_counts <= _MAX_IMAGE_COPY_COUNT)
    # Fixed-length outputs are padded with identical empty boxes, which are not duplicates.
    is_nonempty = detections.boxes.area > 0
    return np.setdiff1d(detections.image[is_nonempty], detections.image[is_nonempty & ~is_copy])


def find_duplicates(detections: Detections) -> tuple[BoolArray, Int64Array]:
    """Return whether each row is the first of its copies, and the number of those copies."""
    # Only rows with equal checksums are compared, because sorting whole rows is slow.
    checksums = detections.boxes.xywh[:, 0] + detections.boxes.area * detections.score
    _, inverse, counts = np.unique(checksums, return_inverse=True, return_counts=True)
    rows = find_true_indices(counts[inverse] > 1)
    candidates = detections.take(rows)
    columns: list[IndexArray | Float64Array] = [
        candidates.image,
        candidates.label,
        candidates.score,
        candidates.boxes.xywh,
    ]
    if candidates.shapes is not candidates.boxes:
        columns += [candidates.shapes.bounds.xywh, candidates.shapes.area]
    _, first_indices, inverse, counts = np.unique(
        view_rows_as_bytes(columns), return_index=True, return_inverse=True, return_counts=True
    )
    copy_counts = np.ones(len(detections), np.int64)
    copy_counts[rows] = counts[inverse]
    is_first = copy_counts == 1
    is_first[rows[first_indices]] = True
    return is_first, copy_counts
