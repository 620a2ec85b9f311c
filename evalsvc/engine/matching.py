"""Matching of detections to annotations. Every metric is computed from its `MatchResult`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evalsvc.engine.columns import AnnotationIndex, Annotations, Detections
from evalsvc.engine.greedy_matcher import (
    NO_MATCH,
    LaneTables,
    MatchState,
    build_lane_tables,
    match_greedily,
)
from evalsvc.engine.protocols.base import Protocol
from evalsvc.engine.ranking import Ranking, rank_detections
from evalsvc.engine.sorting import argsort_by_group, compute_group_starts
from evalsvc.geometry.pairs import Pairs, PairSearches, keep_best_pairs
from evalsvc.runtime.compute import (
    AreaRangeBits,
    BoolArray,
    IndexArray,
    Int64Array,
    batch_groups,
    compile_inline_kernel,
    compile_kernel,
    map_in_parallel,
)

_BATCH_ROWS = 32_000  # small enough for a batch's boxes to stay in a core's cache


class Matches(NamedTuple):
    """The M detections that matched an annotation in at least one lane."""

    rank_index: IndexArray  # (M,) ascending
    matched_gt_index: IndexArray  # (M,) in the first lane, or NO_MATCH
    true_positive_bits: Int64Array  # (words, M) the lanes in which it is a true positive
    matched_bits: Int64Array  # (words, M) also includes matches to ignored annotations

    def take(self, indices: IndexArray | Int64Array) -> Matches:
        """Return the matches at `indices`."""
        true_positive_bits = self.true_positive_bits.take(indices, axis=1)
        matched_bits = self.matched_bits.take(indices, axis=1)
        return Matches(
            self.rank_index.take(indices),
            self.matched_gt_index.take(indices),
            true_positive_bits,
            matched_bits,
        )


@dataclass(frozen=True, slots=True)
class MatchResult:
    """The inputs and the result of matching, for every IoU threshold and area range."""

    protocol: Protocol
    annotations: Annotations
    detections: Detections
    image_start: IndexArray  # (images + 1,) the cumulative detection count by image
    ranking: Ranking
    matches: Matches
    gt_area_range_bits: AreaRangeBits  # (G,) 0 for an ignored annotation
    gt_matched_bits: Int64Array  # (words, G) the lanes in which each is matched

    @property
    def is_counted(self) -> BoolArray:
        """A (G,) mask of the annotations that are not ignored in the area range "all"."""
        return self.gt_area_range_bits & 1 > 0

    def count_gt_per_class(self) -> Int64Array:
        """Return the (classes,) number of annotations for which `is_counted` is true."""
        return np.bincount(
            self.annotations.label[self.is_counted], minlength=self.annotations.class_count
        )

    def find_changed_matches(self, other: MatchResult) -> BoolArray:
        """Return a (G,) mask of the annotations that `other` matches in different lanes.

        Both results must have the same annotations.
        """
        return np.asarray((self.gt_matched_bits != other.gt_matched_bits).any(axis=0))


def match_detections(
    annotations: Annotations, detections: Detections, protocol: Protocol
) -> MatchResult:
    """Rank `detections` and match them to `annotations` by the rules of `protocol`.

    Raises LimitError if a batch of images exceeds `limits.OVERLAPPING_PAIRS`.
    """
    if protocol.class_agnostic:
        detections = detections.pool_classes(annotations.class_count)
        annotations = annotations.pooled
    image_start = compute_group_starts(detections.image, annotations.image_count)
    ranking = rank_detections(detections, image_start, annotations.class_count, protocol)
    rank_indices_by_image = argsort_by_group(ranking.image, image_start)

    words = build_lane_tables(protocol.min_ious, len(protocol.area_ranges))
    gt_area_range_bits = protocol.compute_area_range_bits(annotations.area)
    gt_area_range_bits[
        annotations.ignored if protocol.counts_groups else annotations.ignored | annotations.crowd
    ] = 0
    allows_multiple_matches = (
        annotations.crowd | annotations.ignored
        if protocol.matches_best_iou_only
        else annotations.crowd
    )
    gt_matched_bits = np.zeros((len(words), len(annotations)), np.int64)
    states = [
        MatchState(gt_area_range_bits, allows_multiple_matches, word) for word in gt_matched_bits
    ]
    index = annotations.index  # build the cached index once, before the threads start

    def match_images(images: slice) -> Matches:
        rank_indices = rank_indices_by_image[image_start[images.start] : image_start[images.stop]]
        rank_indices, searches = _plan_searches(
            rank_indices,
            ranking.row,
            detections.image,
            detections.label,
            index,
            protocol.max_detections[-1],
        )
        pairs = annotations.find_pairs(detections, searches, min_iou=words[0].thresholds[0])
        if protocol.matches_best_iou_only:
            pairs = _keep_best_regular_and_crowd(pairs, annotations.crowd, len(rank_indices))
        return _match_pairs(pairs, rank_indices, words, states)

    parts = map_in_parallel(match_images, batch_groups(image_start, _BATCH_ROWS))
    matches = _merge_in_rank_order(parts, len(detections))
    return MatchResult(
        protocol,
        annotations,
        detections,
        image_start,
        ranking,
        matches,
        gt_area_range_bits,
        gt_matched_bits,
    )


def _keep_best_regular_and_crowd(pairs: Pairs, crowd: BoolArray, search_count: int) -> Pairs:
    """Keep each search's highest-IoU non-crowd annotation and its highest-IoU crowd."""
    best_pairs = keep_best_pairs(
        pairs._replace(search=2 * pairs.search + crowd[pairs.gt_index]), 2 * search_count
    )
    return best_pairs._replace(search=best_pairs.search // 2)


def _match_pairs(
    pairs: Pairs,
    rank_indices: IndexArray,
    words: Sequence[LaneTables],
    states: Sequence[MatchState],
) -> Matches:
    starts = _find_run_starts(pairs.search)
    true_positive_bits = np.empty((len(words), len(starts) - 1), np.int64)
    matched_bits = np.empty_like(true_positive_bits)
    matched_gt_indices = [
        match_greedily(
            pairs, starts, lanes, states[word], true_positive_bits[word], matched_bits[word]
        )
        for word, lanes in enumerate(words)
    ]
    rank_index = rank_indices.take(pairs.search.take(starts[:-1]))
    return Matches(rank_index, matched_gt_indices[0], true_positive_bits, matched_bits).take(
        np.flatnonzero(matched_bits.any(axis=0))
    )


@compile_kernel
def _plan_searches(
    rank_indices: IndexArray,
    ranked_row: IndexArray,
    image: IndexArray,
    label: IndexArray,
    index: AnnotationIndex,
    max_detections: int,
) -> tuple[IndexArray, PairSearches]:
    """Select the detections within `max_detections` whose image has annotations of their class.

    `rank_indices` is sorted by image, class and rank, so one scan of `index` is sufficient.
    """
    rows = ranked_row[rank_indices]  # a separate loop lets the cache misses overlap
    kept = np.empty_like(rows)
    searches = PairSearches(np.empty_like(rows), np.empty_like(rows), np.empty_like(rows))
    count = rank_in_image = first = stop = 0
    last_image = last_label = -1
    for position, row in enumerate(rows):
        if image[row] != last_image or label[row] != last_label:
            start = stop if image[row] == last_image else index.image_start[image[row]]
            first, stop = _find_class_slots(index, start, image[row], label[row])
            last_image = image[row]
            last_label = label[row]
            rank_in_image = 0
        # Branchless append: whether a detection is kept is unpredictable.
        kept[count] = rank_indices[position]
        searches.row[count] = row
        searches.first[count] = first
        searches.stop[count] = stop
        count += (first < stop) & (rank_in_image < max_detections)
        rank_in_image += 1
    return kept[:count], PairSearches(
        searches.row[:count], searches.first[:count], searches.stop[:count]
    )


@compile_inline_kernel
def _find_class_slots(
    index: AnnotationIndex, start: int, image: int, label: int
) -> tuple[int, int]:
    end = index.image_start[image + 1]
    first = start
    while first < end and index.label[first] < label:
        first += 1
    stop = first
    while stop < end and index.label[stop] == label:
        stop += 1
    return first, stop


@compile_kernel
def _find_run_starts(values: IndexArray) -> IndexArray:
    """Return the start index of each run of equal `values`, followed by `len(values)`."""
    starts = np.empty(len(values) + 1, np.int32)
    count = 0
    for position in range(len(values)):
        starts[count] = position
        count += position == 0 or values[position] != values[position - 1]
    starts[count] = len(values)
    return starts[: count + 1]


def _merge_in_rank_order(parts: list[Matches], detection_count: int) -> Matches:
    matches = Matches(*(np.concatenate(column, axis=-1) for column in zip(*parts, strict=True)))
    match_index_by_rank = np.full(detection_count, NO_MATCH, np.int32)
    match_index_by_rank[matches.rank_index] = np.arange(len(matches.rank_index), dtype=np.int32)
    return matches.take(match_index_by_rank.take(np.flatnonzero(match_index_by_rank != NO_MATCH)))
