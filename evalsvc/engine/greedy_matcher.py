"""The greedy matcher.

Its input is IoU values, so it is independent of the shape type. COCO matches once per area range
and IoU threshold. Each such matching is a *lane*, one bit of a 64-bit word, and all lanes of a word
are computed together. Lane `area_range_index * threshold_count + threshold_index` is bit `lane %
64` of word `lane // 64`. COCO's 40 lanes fit in one word.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from evalsvc.geometry.pairs import Pairs
from evalsvc.runtime.compute import (
    AreaRangeBits,
    BoolArray,
    Float64Array,
    IndexArray,
    Int64Array,
    compile_inline_kernel,
    compile_kernel,
)

NO_MATCH = -1
_ALL_LANES = -1  # all 64 bits


class LaneTables(NamedTuple):
    """Lookup tables for the lanes of one word."""

    thresholds: Float64Array  # (T,) ascending
    threshold_lanes: Int64Array  # (T + 1,) lane bits, by number of thresholds reached
    area_range_lanes: Int64Array  # (2 ** ranges,) lane bits, by area range bits


class MatchState(NamedTuple):
    """The matching state of each of the G annotations."""

    area_range_bits: AreaRangeBits  # (G,) 0 for an ignored annotation
    allows_multiple_matches: BoolArray  # (G,) true for crowds
    gt_matched_bits: Int64Array  # (G,) the lanes in which each is already matched


@lru_cache(maxsize=16)
def build_lane_tables(thresholds: tuple[float, ...], range_count: int) -> tuple[LaneTables, ...]:
    """Return the tables of each word, for the IoU `thresholds` and `range_count` area ranges."""
    min_ious = np.minimum(thresholds, 1 - 1e-10)
    ascending = np.sort(min_ious)
    lane_range = np.repeat(range(range_count), len(min_ious))
    lane_min_iou = np.tile(min_ious, range_count)
    threshold_lanes = lane_min_iou <= np.append(-np.inf, ascending)[:, None]
    area_range_lanes = (np.arange(1 << range_count)[:, None] >> lane_range) & 1

    def pack_word(table: BoolArray | Int64Array, first: int) -> Int64Array:
        bits = table[:, first : first + 64].astype(np.int64)
        return np.asarray(np.bitwise_or.reduce(bits << np.arange(bits.shape[1]), axis=1))

    return tuple(
        LaneTables(ascending, pack_word(threshold_lanes, first), pack_word(area_range_lanes, first))
        for first in range(0, len(lane_range), 64)
    )


@compile_kernel
def match_greedily(
    pairs: Pairs,
    starts: IndexArray,
    lanes: LaneTables,
    state: MatchState,
    true_positive_bits: Int64Array,
    matched_bits: Int64Array,
) -> IndexArray:
    """Match each detection, in order, to the best available annotation in every lane.

    Detection n owns `pairs[starts[n]:starts[n + 1]]`. `matched_bits[n]` is set to the lanes in
    which it matched any annotation, and `true_positive_bits[n]` to those in which that annotation
    was neither ignored nor already matched. Updates `state`.

    Returns each detection's annotation index in the word's first lane, or NO_MATCH.
    """
    matched_gt_index = np.full(len(starts) - 1, NO_MATCH, np.int32)
    for detection in range(len(starts) - 1):
        pair_range = starts[detection], starts[detection + 1]
        matched_lanes = true_positive_lanes = 0
        for is_first_pass in (True, False):
            while True:
                best, best_lanes = _find_best_match(
                    pairs, pair_range, lanes, state, ~matched_lanes, is_first_pass
                )
                if best == NO_MATCH:
                    break
                row = pairs.gt_index[best]
                true_positive_lanes |= (
                    best_lanes
                    & lanes.area_range_lanes[state.area_range_bits[row]]
                    & ~state.gt_matched_bits[row]
                )
                state.gt_matched_bits[row] |= best_lanes
                matched_lanes |= best_lanes
                if best_lanes & 1:
                    matched_gt_index[detection] = row
        true_positive_bits[detection] = true_positive_lanes
        matched_bits[detection] = matched_lanes
    return matched_gt_index


@compile_inline_kernel
def _find_best_match(
    pairs: Pairs,
    pair_range: tuple[int, int],
    lanes: LaneTables,
    state: MatchState,
    unmatched_lanes: int,
    is_first_pass: bool,
) -> tuple[int, int]:
    """Return the best pair eligible in any of `unmatched_lanes` (or NO_MATCH), and its lanes."""
    best = NO_MATCH
    best_lanes = 0
    for pair in range(pair_range[0], pair_range[1]):
        row = pairs.gt_index[pair]
        # Crowds and ignored annotations are matched only in the second pass.
        first_pass_lanes = (
            0
            if state.allows_multiple_matches[row]
            else lanes.area_range_lanes[state.area_range_bits[row]]
        )
        pass_lanes = first_pass_lanes if is_first_pass else ~first_pass_lanes
        available_lanes = (
            _ALL_LANES if state.allows_multiple_matches[row] else ~state.gt_matched_bits[row]
        )
        threshold_lanes = lanes.threshold_lanes[
            _count_thresholds_reached(lanes.thresholds, pairs.iou[pair])
        ]
        eligible_lanes = unmatched_lanes & pass_lanes & available_lanes & threshold_lanes
        if eligible_lanes and (best == NO_MATCH or _is_better_match(pairs, pair, best)):
            best = pair
            best_lanes = eligible_lanes
    return best, best_lanes


@compile_kernel
def _count_thresholds_reached(thresholds: Float64Array, iou: float) -> int:
    count = 0
    for threshold in thresholds:
        count += iou >= threshold
    return count


@compile_kernel
def _is_better_match(pairs: Pairs, pair: int, other: int) -> bool:
    if pairs.iou[pair] == pairs.iou[other]:
        # On a tie, the later annotation in the file is matched.
        return bool(pairs.gt_index[pair] > pairs.gt_index[other])
    return bool(pairs.iou[pair] > pairs.iou[other])
