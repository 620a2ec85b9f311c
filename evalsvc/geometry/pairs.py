"""The search for overlapping pairs of a detection and an annotation, for any shape type."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from evalsvc import limits
from evalsvc.errors import LimitError
from evalsvc.runtime.compute import (
    BoolArray,
    Float64Array,
    IndexArray,
    Int64Array,
    compile_inline_kernel,
    compile_kernel,
)

_LINEAR_SCAN_MAX_SLOTS = 8


class SweepIndex(NamedTuple):
    """The annotations' bounding boxes, one per slot, sorted by image, class and left edge."""

    row: IndexArray  # (G,) the annotation index in each slot
    left: Float64Array  # (G,)
    top: Float64Array
    right: Float64Array
    bottom: Float64Array
    area: Float64Array  # (G,) of the bounds
    crowd: BoolArray  # (G,)
    max_right: Float64Array  # (G,) the running maximum of `right` within an image and class


class PairSearches(NamedTuple):
    """One search per detection `row`, over the annotations in slots `first` to `stop`."""

    row: IndexArray
    first: IndexArray
    stop: IndexArray


class Pairs(NamedTuple):
    """The overlapping pairs that were found, in ascending order of `search`."""

    search: IndexArray
    gt_index: IndexArray
    iou: Float64Array

    def take(self, indices: IndexArray | Int64Array) -> Pairs:
        """Return the pairs at `indices`."""
        return Pairs(self.search.take(indices), self.gt_index.take(indices), self.iou.take(indices))


def collect_pairs(searches: PairSearches, search: Callable[[Pairs], int]) -> Pairs:
    """Call `search` with a buffer, and again with a larger one if the pairs do not fit.

    `search` fills the buffer up to its capacity and returns the total pair count. Raises LimitError
    if that exceeds `limits.OVERLAPPING_PAIRS`.
    """
    capacity = 2 * len(searches.row)
    while capacity <= limits.OVERLAPPING_PAIRS:
        pairs = Pairs(
            np.empty(capacity, np.int32), np.empty(capacity, np.int32), np.empty(capacity)
        )
        pair_count = search(pairs)
        if pair_count <= capacity:
            return Pairs(
                pairs.search[:pair_count], pairs.gt_index[:pair_count], pairs.iou[:pair_count]
            )
        capacity = pair_count
    raise LimitError(
        "too_many_overlaps",
        "Too many boxes of one class overlap within an image: the limit is "
        f"{limits.OVERLAPPING_PAIRS:,} overlapping pairs. Decrease max_detections.",
    )


@compile_kernel
def append_pair(pairs: Pairs, pair_count: int, search: int, row: int, iou: float) -> int:
    """Store a pair at index `pair_count` if it fits, and return `pair_count + 1` in any case."""
    if pair_count < len(pairs.search):
        pairs.search[pair_count] = search
        pairs.gt_index[pair_count] = row
        pairs.iou[pair_count] = iou
    return pair_count + 1


@compile_inline_kernel
def narrow_slot_range(
    index: SweepIndex, first: int, stop: int, left: float, right: float
) -> tuple[int, int]:
    """Narrow the slots `first` to `stop` to those that may overlap [`left`, `right`]."""
    if stop - first <= _LINEAR_SCAN_MAX_SLOTS:
        return first, stop
    return _bisect_edges(index.max_right, first, stop, left), _bisect_edges(
        index.left, first, stop, right
    )


@compile_kernel
def _bisect_edges(edges: Float64Array, first: int, stop: int, edge: float) -> int:
    """Return the first slot whose edge is not below `edge`, without branching on the data."""
    slot = first
    count = stop - first
    while count > 1:
        half = count // 2
        slot += half * (edges[slot + half] < edge)
        count -= half
    return int(slot + (edges[slot] < edge))


def keep_best_pairs(pairs: Pairs, search_count: int) -> Pairs:
    """Keep each search's pair of highest IoU. On a tie, keep the earlier annotation."""
    kept = _find_best_pair_indices(pairs, search_count)
    return pairs.take(kept[kept >= 0])


@compile_kernel
def _find_best_pair_indices(pairs: Pairs, search_count: int) -> IndexArray:
    best = np.full(search_count, -1, np.int32)
    for pair, search in enumerate(pairs.search):
        if best[search] < 0 or _is_better_pair(pairs, pair, best[search]):
            best[search] = pair
    return best


@compile_kernel
def _is_better_pair(pairs: Pairs, pair: int, other: int) -> bool:
    if pairs.iou[pair] == pairs.iou[other]:
        return bool(pairs.gt_index[pair] < pairs.gt_index[other])
    return bool(pairs.iou[pair] > pairs.iou[other])


@compile_kernel
def compute_iou_from_areas(
    intersection: float, area: float, other_area: float, is_crowd: bool
) -> float:
    """Return the IoU, or for a crowd the intersection over the detection's `area`."""
    return intersection / (area if is_crowd else area + other_area - intersection)
