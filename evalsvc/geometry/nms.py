"""Greedy non-maximum suppression."""

import numpy as np

from evalsvc import limits
from evalsvc.errors import LimitError
from evalsvc.geometry.boxes import Boxes, compute_iou
from evalsvc.runtime.compute import (
    BoolArray,
    Float64Array,
    IndexArray,
    batch_groups,
    compile_kernel,
    map_in_parallel,
)

_BATCH_ROWS = 32_000


def compute_keep_mask(
    boxes: Boxes, order: IndexArray, starts: IndexArray, threshold: float
) -> BoolArray:
    """Return a mask that is false where IoU with a kept, higher-scoring box exceeds `threshold`.

    `order` lists the boxes by group and descending score, and group g starts at `starts[g]`. Raises
    LimitError if that needs more than `limits.NMS_COMPARISONS` comparisons.
    """
    if (np.diff(starts).astype(np.int64) ** 2).sum() // 2 > limits.NMS_COMPARISONS:
        raise LimitError(
            "too_many_overlaps",
            f"NMS on {len(order):,} boxes exceeds the limit of {limits.NMS_COMPARISONS:,} "
            "comparisons. Increase min_score to reduce the number of boxes.",
        )
    keep = np.empty(len(order), np.bool_)

    def suppress_batch(groups: slice) -> None:
        bounds = starts[groups.start : groups.stop + 1]
        rows = order[bounds[0] : bounds[-1]]
        batch = boxes.take(rows)
        keep[rows] = _suppress_boxes(batch.edges, batch.area, bounds - bounds[0], threshold)

    map_in_parallel(suppress_batch, batch_groups(starts, _BATCH_ROWS))
    return keep


@compile_kernel
def _suppress_boxes(
    edges: Float64Array, area: Float64Array, starts: IndexArray, threshold: float
) -> BoolArray:
    left = edges[0]
    top = edges[1]
    right = edges[2]
    bottom = edges[3]
    is_suppressed = np.zeros(len(area), np.bool_)
    for group in range(len(starts) - 1):
        for best in range(starts[group], starts[group + 1]):
            if not is_suppressed[best]:
                box = (left[best], top[best], right[best], bottom[best])
                best_area = area[best]
                for row in range(np.uint64(best + 1), np.uint64(starts[group + 1])):
                    other = left[row], top[row], right[row], bottom[row]
                    is_suppressed[row] |= (
                        compute_iou(box, best_area, other, area[row], False) > threshold
                    )
    return ~is_suppressed
