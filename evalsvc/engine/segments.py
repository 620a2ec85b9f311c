"""Splits a class's ranking into segments for resampling, independently of the image weights.

Precision is computed only at the end of a segment. Near the top of the ranking each segment has one
match, which is exact. Later segments are longer, but short enough for the change in precision
within one to be negligible.
"""

from typing import NamedTuple

import numpy as np

from evalsvc.engine.accumulation import (
    ClassMatches,
    CurveSpec,
    collect_class_matches,
    get_lane_index,
    get_match_outcome,
    is_fp_candidate,
)
from evalsvc.engine.matching import Matches
from evalsvc.engine.ranking import Ranking
from evalsvc.runtime.compute import BoolArray, IndexArray, compile_inline_kernel, compile_kernel

_MAX_SEGMENT_FRACTION = 7e-4  # of the detections ranked before the segment

# The columns of an entry, which adds MULTIPLIER * (the weight of IMAGE) to the counts in ROW.
IMAGE, ROW, MULTIPLIER = range(3)


class RankSegments(NamedTuple):
    """S segments, as increments to 2T rows of counts for T IoU thresholds.

    The first T rows count true positives. The others count the correction that turns the candidate
    count into TP + FP. Each row stores the difference from the next threshold's count, so a
    detection that is a true positive up to some threshold, as most are, needs only one entry.
    """

    candidate_image: IndexArray  # in rank order
    candidate_start: IndexArray  # (S + 1,)
    entries: IndexArray  # (E, 3)
    entry_start: IndexArray  # (S + 1,)
    is_peak: BoolArray  # (S, T) precision at its end may exceed all later values


@compile_kernel
def plan_segments(
    ranking: Ranking, matches: Matches, label: int, spec: CurveSpec, threshold_count: int
) -> RankSegments:
    """Split the ranking of class `label` under `spec` into segments."""
    class_matches = collect_class_matches(ranking, matches, label, spec)
    first_lane = get_lane_index(spec, 0, threshold_count)
    segment_start = _find_segment_starts(class_matches, matches, first_lane)
    count = len(segment_start) - 1
    candidate_start = np.zeros(count + 1, np.int32)
    candidate_start[1:] = class_matches.candidate_counts[segment_start[1:] - 1]
    entries = np.empty((2 * len(class_matches.match_index) + 2 * threshold_count, 3), np.int32)
    entry_start = np.zeros(count + 1, np.int32)
    has_true_positive = np.zeros((count, threshold_count), np.bool_)
    false_positives = np.empty((count, threshold_count), np.int32)
    matched_candidates = np.zeros(threshold_count, np.int32)

    entry_count = 0
    for segment in range(count):
        for position in range(segment_start[segment], segment_start[segment + 1]):
            if entry_count + 2 * threshold_count > len(entries):
                entries = np.concatenate((entries, entries))
            image = ranking.image[matches.rank_index[class_matches.match_index[position]]]
            next_true_positive = next_correction = 0
            for threshold in range(threshold_count - 1, -1, -1):
                is_true_positive, is_matched_candidate = get_match_outcome(
                    class_matches, position, matches, first_lane + threshold
                )
                correction = is_true_positive - is_matched_candidate
                has_true_positive[segment, threshold] |= is_true_positive
                matched_candidates[threshold] += is_matched_candidate
                entry_count = _append_entry(
                    entries, entry_count, image, threshold, is_true_positive - next_true_positive
                )
                if correction != next_correction:
                    row = threshold_count + threshold
                    entry_count = _append_entry(
                        entries, entry_count, image, row, correction - next_correction
                    )
                next_true_positive = is_true_positive
                next_correction = correction
        entry_start[segment + 1] = entry_count
        for threshold in range(threshold_count):
            candidates = candidate_start[segment + 1]
            false_positives[segment, threshold] = candidates - matched_candidates[threshold]
    return RankSegments(
        _collect_candidate_images(ranking, label, spec, candidate_start[-1]),
        candidate_start,
        entries[:entry_count],
        entry_start,
        _find_precision_peaks(has_true_positive, false_positives),
    )


@compile_kernel
def _find_segment_starts(class_matches: ClassMatches, matches: Matches, lane: int) -> IndexArray:
    """Return the first position of each segment, followed by the number of matches."""
    starts = np.empty(len(class_matches.match_index) + 1, np.int32)
    count = first = corrections = 0
    max_length = -1.0
    for position in range(len(class_matches.match_index)):
        is_true_positive, is_matched_candidate = get_match_outcome(
            class_matches, position, matches, lane
        )
        corrections += is_true_positive - is_matched_candidate
        if (
            max(
                class_matches.candidate_counts[position] - class_matches.candidate_counts[first],
                position - first,
            )
            > max_length
        ):
            first = position
            max_length = _MAX_SEGMENT_FRACTION * (
                class_matches.candidate_counts[position] + corrections
            )
            starts[count] = position
            count += 1
    starts[count] = len(class_matches.match_index)
    return starts[: count + 1]


@compile_inline_kernel
def _append_entry(
    entries: IndexArray, entry_count: int, image: int, row: int, multiplier: int
) -> int:
    """Append an entry unless `multiplier` is 0. Branchless, since that is unpredictable."""
    entry = np.uint32(entry_count)
    entries[entry, IMAGE] = image
    entries[entry, ROW] = row
    entries[entry, MULTIPLIER] = multiplier
    return entry_count + (multiplier != 0)


@compile_kernel
def _find_precision_peaks(has_true_positive: BoolArray, false_positives: IndexArray) -> BoolArray:
    """Mark the segments with a true positive that a false positive separates from the next peak."""
    is_peak = np.zeros_like(has_true_positive)
    next_peak_fp_count = np.full(has_true_positive.shape[1], -1)
    for segment in range(len(has_true_positive) - 1, -1, -1):
        for threshold in range(has_true_positive.shape[1]):
            fp_count = false_positives[segment, threshold]
            if has_true_positive[segment, threshold] and fp_count != next_peak_fp_count[threshold]:
                is_peak[segment, threshold] = True
                next_peak_fp_count[threshold] = fp_count
    return is_peak


@compile_kernel
def _collect_candidate_images(
    ranking: Ranking, label: int, spec: CurveSpec, candidate_count: int
) -> IndexArray:
    images = np.empty(candidate_count, np.int32)
    rank_index = ranking.class_start[label]
    count = 0
    while count < candidate_count:
        images[count] = ranking.image[rank_index]
        count += is_fp_candidate(ranking, np.uint32(rank_index), spec)
        rank_index += 1
    return images
