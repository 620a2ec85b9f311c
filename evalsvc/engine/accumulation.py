"""Precision and recall curves from a `MatchResult`.

Interpolated precision has its maxima only at true positives, so each lane iterates over the matched
detections only, and a cumulative count represents all others.

The public kernels define which detections count. `weighted_accumulation` uses them too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalsvc.engine.matching import Matches, MatchResult
from evalsvc.engine.protocols.base import UNLIMITED_DETECTIONS, Protocol
from evalsvc.engine.ranking import Ranking
from evalsvc.runtime.compute import (
    CORES,
    AreaRangeBits,
    BoolArray,
    Float64Array,
    IndexArray,
    Int64Array,
    batch_groups,
    compile_kernel,
    map_in_parallel,
)

_BATCH_ROWS = 50_000
_EPSILON = float(np.spacing(1))  # pycocotools adds this to the denominator of precision


class CurveSpec(NamedTuple):
    """An area range, a `max_detections` value, and the arrays to compute for them."""

    area_range_index: int
    max_detections: int
    include_precision: bool = True
    include_scores: bool = False


class Curves(NamedTuple):
    """pycocotools' arrays for one `CurveSpec`, without classes that have no ground truth in it.

    T is the number of IoU thresholds, R of recall points, and K of classes.
    """

    labels: IndexArray  # (K,)
    gt_counts: Int64Array  # (K,)
    recall: Float64Array  # (T, K)
    area_under_curve: Float64Array  # (T, K); T is 0 unless the protocol sets `all_points`
    precision: Float64Array  # (T, R, K); R is 0 unless requested
    scores: Float64Array  # (T, R, K); R is 0 unless requested


class ClassMatches(NamedTuple):
    """One class's matches within `max_detections`, in rank order.

    A candidate is a detection that is a false positive under the `CurveSpec` unless matched.
    """

    match_index: IndexArray
    is_candidate: BoolArray
    candidate_counts: IndexArray  # cumulative, including this match


class TruePositives(NamedTuple):
    """The true positives of one lane, in rank order."""

    position: IndexArray
    false_positives: IndexArray  # the number ranked before each true positive


def restrict_to_images(match_result: MatchResult, images: BoolArray) -> MatchResult:
    """Return `match_result` with everything ignored that is outside the `images` mask."""
    ranking = match_result.ranking
    min_rank_in_image = np.where(images, 0, UNLIMITED_DETECTIONS).astype(np.int32)
    return replace(
        match_result,
        ranking=ranking._replace(
            rank_in_image=np.maximum(ranking.rank_in_image, min_rank_in_image.take(ranking.image))
        ),
        gt_area_range_bits=match_result.gt_area_range_bits
        * images.take(match_result.annotations.image),
    )


def accumulate_curves(match_result: MatchResult, specs: Sequence[CurveSpec]) -> list[Curves]:
    """Compute one `Curves` for each entry of `specs`."""
    ranking = match_result.ranking
    score = match_result.detections.score
    recalls = match_result.protocol.recalls
    counts = {
        area_range_index: count_ground_truth(match_result, area_range_index)
        for area_range_index in {spec.area_range_index for spec in specs}
    }
    results = [
        _allocate_curves(spec, counts[spec.area_range_index], match_result.protocol)
        for spec in specs
    ]

    def fill_curves(task: tuple[CurveSpec, Curves, slice]) -> None:
        spec, curves, labels = task
        first, stop = np.searchsorted(curves.labels, [labels.start, labels.stop])
        _fill_class_curves(ranking, match_result.matches, score, recalls, spec, first, stop, curves)

    parts = batch_groups(ranking.class_start, max(len(ranking.row) // CORES, _BATCH_ROWS))
    tasks = [(*job, labels) for job in zip(specs, results, strict=True) for labels in parts]
    map_in_parallel(fill_curves, tasks, row_count=len(ranking.row))
    return results


def count_ground_truth(match_result: MatchResult, area_range_index: int) -> Int64Array:
    """Return the (classes,) number of non-ignored annotations in an area range."""
    annotations = match_result.annotations
    return _count_ground_truth(
        annotations.label,
        match_result.gt_area_range_bits,
        area_range_index,
        annotations.class_count,
    )


def _allocate_curves(spec: CurveSpec, counts: Int64Array, protocol: Protocol) -> Curves:
    labels = np.flatnonzero(counts).astype(np.int32)
    threshold_count = len(protocol.thresholds)
    point_count = len(protocol.recalls)
    needs_area = spec.include_precision and protocol.all_points
    needs_curves = spec.include_scores or (spec.include_precision and not protocol.all_points)
    return Curves(
        labels,
        gt_counts=counts[labels],
        recall=np.zeros((threshold_count, len(labels))),
        area_under_curve=np.zeros((threshold_count if needs_area else 0, len(labels))),
        precision=np.zeros((threshold_count, point_count if needs_curves else 0, len(labels))),
        scores=np.zeros((threshold_count, point_count if spec.include_scores else 0, len(labels))),
    )


@compile_kernel
def is_in_area_range(area_range_bits: int, area_range_index: int) -> bool:
    """Return whether bit `area_range_index` is set in `area_range_bits`."""
    return area_range_bits >> area_range_index & 1 == 1


@compile_kernel
def _is_within_max_detections(ranking: Ranking, rank_index: np.uint32, spec: CurveSpec) -> bool:
    return bool(ranking.rank_in_image[rank_index] < spec.max_detections)


@compile_kernel
def is_fp_candidate(ranking: Ranking, rank_index: np.uint32, spec: CurveSpec) -> bool:
    """Return whether the detection at `rank_index` is a false positive unless it is matched."""
    return _is_within_max_detections(ranking, rank_index, spec) & is_in_area_range(
        ranking.area_range_bits[rank_index], spec.area_range_index
    )


@compile_kernel
def get_lane_index(spec: CurveSpec, threshold: int, threshold_count: int) -> int:
    """Return the lane of `spec`'s area range at the IoU threshold with index `threshold`."""
    return spec.area_range_index * threshold_count + threshold


@compile_kernel
def get_match_outcome(
    class_matches: ClassMatches, position: int, matches: Matches, lane: int
) -> tuple[int, int]:
    """Return (is true positive, is matched candidate) for the match at `position`, as 0 or 1.

    A matched candidate is not a false positive, even if its annotation is ignored.
    """
    match = np.uint32(
        class_matches.match_index[position]
    )  # unsigned indices need no check for negative ones
    word, bit = divmod(np.uint64(lane), np.uint64(64))
    is_true_positive = matches.true_positive_bits[word, match] >> bit & 1
    matched = matches.matched_bits[word, match] >> bit & 1
    return is_true_positive, matched & class_matches.is_candidate[position]


@compile_kernel
def count_recall_points(recall: float, point_count: int) -> float:
    """Return how many of `point_count` evenly spaced recall points are at most `recall`.

    The nearest point is rounded as `np.linspace` rounds it, so 7 / 10 is below point 70.
    """
    nearest: float = np.rint(recall * (point_count - 1))
    spacing = 1 / (point_count - 1)
    return nearest + 1 if nearest * spacing <= recall else nearest


@compile_kernel
def collect_class_matches(
    ranking: Ranking, matches: Matches, label: int, spec: CurveSpec
) -> ClassMatches:
    """Return the matches of class `label` that are within `spec.max_detections`."""
    first_rank = ranking.class_start[label]
    first, stop = np.searchsorted(matches.rank_index, ranking.class_start[label : label + 2])
    capacity = stop - first
    class_matches = ClassMatches(
        np.empty(capacity, np.int32), np.empty(capacity, np.bool_), np.zeros(capacity, np.int32)
    )
    # Recall needs no false positives, and precision none after the last match.
    stop_rank = (
        matches.rank_index[stop - 1] + 1 if capacity and spec.include_precision else first_rank
    )
    cumulative_counts = _count_candidates_cumulatively(ranking, first_rank, stop_rank, spec)
    count = np.uint64(0)
    for match in range(np.uint64(first), np.uint64(stop)):
        rank_index = np.uint32(matches.rank_index[match])
        class_matches.match_index[count] = match
        class_matches.is_candidate[count] = is_fp_candidate(ranking, rank_index, spec)
        if spec.include_precision:
            class_matches.candidate_counts[count] = cumulative_counts[
                np.uint32(rank_index - first_rank)
            ]
        count += np.uint64(_is_within_max_detections(ranking, rank_index, spec))
    return ClassMatches(
        class_matches.match_index[:count],
        class_matches.is_candidate[:count],
        class_matches.candidate_counts[:count],
    )


@compile_kernel
def _count_candidates_cumulatively(
    ranking: Ranking, first: int, stop: int, spec: CurveSpec
) -> IndexArray:
    cumulative_counts = np.empty(stop - first, np.int32)
    total = 0
    for offset in range(len(cumulative_counts)):
        total += is_fp_candidate(ranking, np.uint32(first + offset), spec)
        cumulative_counts[offset] = total
    return cumulative_counts


@compile_kernel
def collect_true_positives(
    class_matches: ClassMatches, matches: Matches, lane: int
) -> TruePositives:
    """Return the entries of `class_matches` that are true positives in `lane`."""
    capacity = len(class_matches.match_index)
    true_positives = TruePositives(np.empty(capacity, np.int32), np.empty(capacity, np.int32))
    count = np.uint64(0)
    matched_candidates = 0
    for position in range(capacity):
        is_true_positive, is_matched_candidate = get_match_outcome(
            class_matches, position, matches, lane
        )
        matched_candidates += is_matched_candidate
        # Branchless append: whether a match is a true positive is unpredictable.
        true_positives.position[count] = position
        true_positives.false_positives[count] = (
            class_matches.candidate_counts[position] - matched_candidates
        )
        count += np.uint64(is_true_positive)
    return TruePositives(true_positives.position[:count], true_positives.false_positives[:count])


@compile_kernel
def _count_ground_truth(
    label: IndexArray, area_range_bits: AreaRangeBits, area_range_index: int, class_count: int
) -> Int64Array:
    counts = np.zeros(class_count, np.int64)
    for row in range(len(label)):
        counts[np.uint32(label[row])] += is_in_area_range(area_range_bits[row], area_range_index)
    return counts


@compile_kernel
def _fill_class_curves(
    ranking: Ranking,
    matches: Matches,
    score: Float64Array,
    recalls: Float64Array,
    spec: CurveSpec,
    first: int,
    stop: int,
    curves: Curves,
) -> None:
    """Fill the columns of `curves` from `first` to `stop`."""
    threshold_count, point_count, _ = curves.precision.shape
    for column in range(first, stop):
        label = curves.labels[column]
        gt_count = curves.gt_counts[column]
        top_rank = ranking.class_start[label]
        if top_rank == ranking.class_start[label + 1]:
            continue
        class_matches = collect_class_matches(ranking, matches, label, spec)
        required_tp_counts = _compute_required_tp_counts(gt_count, recalls[:point_count])
        zero_recall_count = np.searchsorted(required_tp_counts, 1)  # any detection reaches recall 0
        for threshold in range(threshold_count):
            true_positives = collect_true_positives(
                class_matches, matches, get_lane_index(spec, threshold, threshold_count)
            )
            curves.recall[threshold, column] = len(true_positives.position) / gt_count
            if len(curves.area_under_curve):
                curves.area_under_curve[threshold, column] = (
                    _sum_interpolated_precision(true_positives) / gt_count
                )
            _interpolate_precision(
                true_positives, required_tp_counts, curves.precision[threshold, :, column]
            )
            if spec.include_scores:
                scores = curves.scores[threshold, :, column]
                scores[:zero_recall_count] = score[ranking.row[top_rank]]
                for point in range(
                    zero_recall_count,
                    np.searchsorted(required_tp_counts, len(true_positives.position), side="right"),
                ):
                    match = class_matches.match_index[
                        true_positives.position[required_tp_counts[point] - 1]
                    ]
                    scores[point] = score[ranking.row[matches.rank_index[match]]]


@compile_kernel
def _compute_precision(lane_positives: TruePositives, index: int) -> float:
    true_positives = index + 1
    false_positives: int = lane_positives.false_positives[np.uint32(index)]
    return true_positives / ((false_positives + true_positives) + _EPSILON)


@compile_kernel
def _interpolate_precision(
    true_positives: TruePositives, required_tp_counts: Int64Array, curve: Float64Array
) -> None:
    """Write to `curve` the maximum precision at or after each recall point that is reached."""
    max_precision = 0.0
    remaining = len(true_positives.position)
    for point in range(len(required_tp_counts) - 1, -1, -1):
        if required_tp_counts[point] > len(true_positives.position):
            continue
        while remaining >= max(required_tp_counts[point], 1):
            remaining -= 1
            max_precision = max(max_precision, _compute_precision(true_positives, remaining))
        curve[point] = max_precision


@compile_kernel
def _sum_interpolated_precision(true_positives: TruePositives) -> float:
    """Return the sum of the interpolated precision over the true positives."""
    max_precision = 0.0
    total = 0.0
    for index in range(len(true_positives.position) - 1, -1, -1):
        max_precision = max(max_precision, _compute_precision(true_positives, index))
        total += max_precision
    return total


@compile_kernel
def _compute_required_tp_counts(gt_count: int, recalls: Float64Array) -> Int64Array:
    """Return the minimum number of true positives that reaches each of `recalls`."""
    required_tp_counts = np.empty(len(recalls), np.int64)
    for point, recall in enumerate(recalls):
        estimate = int(min(max(recall, 0.0), 1.0) * gt_count)
        is_below_recall = estimate / gt_count < recall
        required_tp_counts[point] = estimate + is_below_recall
    return required_tp_counts
