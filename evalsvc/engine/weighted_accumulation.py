"""AP and recall under many weightings of the images at once.

An image of weight w counts as w copies of each of its annotations and detections. A forward pass
sums a class's detections, and a backward pass subtracts them while it tracks the maximum precision.
Every inner loop runs over one block of weightings, so the compiler vectorizes it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalsvc.engine.accumulation import (
    CurveSpec,
    count_ground_truth,
    count_recall_points,
    is_in_area_range,
)
from evalsvc.engine.matching import Matches, MatchResult
from evalsvc.engine.ranking import Ranking
from evalsvc.engine.segments import IMAGE, MULTIPLIER, ROW, RankSegments, plan_segments
from evalsvc.errors import LimitError
from evalsvc.runtime.compute import (
    AreaRangeBits,
    Float32Array,
    Float64Array,
    IndexArray,
    compile_inline_kernel,
    compile_kernel,
)

BLOCK_SIZE = 128  # weightings per vectorized loop
Weights = NDArray[np.uint8]  # (blocks, images, BLOCK_SIZE), or a single block

_CACHE_LINE_BYTES = 64


class WeightedCurves(NamedTuple):
    """One `CurveSpec`'s values per weighting; NaN where a class has zero ground truth weight."""

    labels: IndexArray  # (K,)
    recall: Float32Array  # (T, K, weightings)
    average_precision: Float32Array  # (T, K, weightings); T is 0 unless requested


class _RecallAxis(NamedTuple):
    points: int
    all_points: bool


class _WeightedTotals(NamedTuple):
    """Cumulative weighted counts. They are integers, so subtracting a segment is exact."""

    candidates: IndexArray  # (1, BLOCK_SIZE)
    rows: IndexArray  # (2T, BLOCK_SIZE) see `RankSegments`
    subtotal: NDArray[np.uint8]  # (1, BLOCK_SIZE) of candidates; uint8 addition is faster
    subtotal_capacity: int  # the number of weights whose sum always fits in uint8


class _PrecisionEnvelope(NamedTuple):
    """The interpolated curve, from the end of the ranking back to the current segment."""

    max_precision: Float32Array  # (T, BLOCK_SIZE)
    area: Float64Array  # (T, BLOCK_SIZE)
    true_positives: IndexArray  # (BLOCK_SIZE,) at one threshold
    predictions: IndexArray  # (BLOCK_SIZE,) TP + FP at one threshold
    increase: Float32Array  # (BLOCK_SIZE,) of max_precision at one threshold


def accumulate_weighted_curves(
    match_result: MatchResult, spec: CurveSpec, weights: Weights
) -> WeightedCurves:
    """Compute recall and AP for `spec` under `weights` of shape (blocks, images, BLOCK_SIZE).

    Raises LimitError if the weighted counts could overflow int32.
    """
    max_weight = int(weights.max(initial=1))
    _check_count_overflow(match_result, max_weight)
    protocol = match_result.protocol
    annotations = match_result.annotations
    labels = np.flatnonzero(count_ground_truth(match_result, spec.area_range_index)).astype(
        np.int32
    )
    threshold_count = len(protocol.thresholds)
    shape = len(labels), len(weights) * BLOCK_SIZE
    curves = WeightedCurves(
        labels,
        recall=np.empty((threshold_count, *shape), np.float32),
        average_precision=np.empty(
            (threshold_count if spec.include_precision else 0, *shape), np.float32
        ),
    )
    counts = np.zeros((len(weights), annotations.class_count, BLOCK_SIZE), np.int32)
    _count_weighted_ground_truth(
        annotations.label, annotations.image, match_result.gt_area_range_bits, spec, weights, counts
    )
    axis = _RecallAxis(protocol.recall_points, protocol.all_points)
    _fill_class_curves(
        match_result.ranking, match_result.matches, spec, axis, weights, max_weight, counts, curves
    )
    return curves


def allocate_weights(block_count: int, image_count: int) -> Weights:
    """Return zero weights, aligned so that an image's weights span two cache lines, not three."""
    size = block_count * image_count * BLOCK_SIZE
    padded = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
    start = -padded.ctypes.data % _CACHE_LINE_BYTES
    return padded[start : start + size].reshape(block_count, image_count, BLOCK_SIZE)


def estimate_block_bytes(match_result: MatchResult) -> int:
    """Return the bytes that one block needs for weights, ground truth counts, recall and AP."""
    bytes_per_class = 4 + 2 * 4 * len(match_result.protocol.thresholds)
    return BLOCK_SIZE * (
        match_result.annotations.image_count
        + bytes_per_class * match_result.annotations.class_count
    )


def _check_count_overflow(match_result: MatchResult, max_weight: int) -> None:
    box_count = max(len(match_result.annotations), len(match_result.detections))
    if box_count * max_weight > np.iinfo(np.int32).max:
        raise LimitError(
            "too_many_resamples",
            f"Cannot resample {box_count:,} boxes: with weights up to {max_weight}, the counts "
            "overflow int32. Evaluate fewer images or predictions.",
        )


@compile_kernel
def _count_weighted_ground_truth(
    label: IndexArray,
    image: IndexArray,
    area_range_bits: AreaRangeBits,
    spec: CurveSpec,
    weights: Weights,
    counts: IndexArray,
) -> None:
    first = 0
    for row in range(len(label)):
        # Consecutive annotations often share an image and class, so add them in one step.
        next_row = row + 1
        if (
            next_row < len(label)
            and image[next_row] == image[row]
            and label[next_row] == label[row]
        ):
            continue
        multiplier = 0
        for index in range(first, next_row):
            multiplier += is_in_area_range(area_range_bits[index], spec.area_range_index)
        for block in range(len(weights) if multiplier else 0):
            _add_scaled_row(counts[block], label[row], weights[block], image[row], multiplier)
        first = next_row


@compile_kernel
def _fill_class_curves(
    ranking: Ranking,
    matches: Matches,
    spec: CurveSpec,
    axis: _RecallAxis,
    weights: Weights,
    max_weight: int,
    counts: IndexArray,
    curves: WeightedCurves,
) -> None:
    threshold_count = len(curves.recall)
    plans = [
        plan_segments(ranking, matches, label, spec, threshold_count) for label in curves.labels
    ]
    for block in range(len(weights)):  # outermost, so that its weights stay in the cache
        for column, plan in enumerate(plans):
            gt_counts = counts[block, curves.labels[column]].astype(np.float64)
            totals = _run_forward_pass(plan, weights[block], max_weight)
            _store_ratios(curves.recall, column, block, _count_true_positives(totals), gt_counts)
            if spec.include_precision:
                area = _run_backward_pass(plan, weights[block], totals, gt_counts, axis)
                axis_length = np.where(gt_counts > 0, _measure_recall_axis(1.0, axis), 0.0)
                _store_ratios(curves.average_precision, column, block, area, axis_length)


@compile_kernel
def _store_ratios(
    results: Float32Array,
    column: int,
    block: int,
    numerators: IndexArray | Float64Array,
    denominators: Float64Array,
) -> None:
    for threshold in range(len(results)):
        ratios = results[threshold, column, block * BLOCK_SIZE :]
        for index in range(BLOCK_SIZE):
            ratios[index] = (
                numerators[threshold, index] / denominators[index]
                if denominators[index]
                else np.nan
            )


@compile_kernel
def _run_forward_pass(plan: RankSegments, weights: Weights, max_weight: int) -> _WeightedTotals:
    segment_count, threshold_count = plan.is_peak.shape
    totals = _WeightedTotals(
        candidates=np.zeros((1, BLOCK_SIZE), np.int32),
        rows=np.zeros((2 * threshold_count, BLOCK_SIZE), np.int32),
        subtotal=np.empty((1, BLOCK_SIZE), np.uint8),
        subtotal_capacity=255 // max_weight,
    )
    _update_totals(totals, plan, 0, segment_count, weights, 1)
    return totals


@compile_kernel
def _count_true_positives(totals: _WeightedTotals) -> IndexArray:
    true_positives = totals.rows[: len(totals.rows) // 2].copy()
    for threshold in range(len(true_positives) - 2, -1, -1):
        _add_scaled_row(true_positives, threshold, true_positives, threshold + 1, 1)
    return true_positives


@compile_kernel
def _run_backward_pass(
    plan: RankSegments,
    weights: Weights,
    totals: _WeightedTotals,
    gt_counts: Float64Array,
    axis: _RecallAxis,
) -> Float64Array:
    """Subtract every segment from `totals`, and return the area under each threshold's curve."""
    segment_count, threshold_count = plan.is_peak.shape
    envelope = _PrecisionEnvelope(
        max_precision=np.zeros((threshold_count, BLOCK_SIZE), np.float32),
        increase=np.empty(BLOCK_SIZE, np.float32),
        true_positives=np.empty(BLOCK_SIZE, np.int32),
        predictions=np.empty(BLOCK_SIZE, np.int32),
        area=np.zeros((threshold_count, BLOCK_SIZE)),
    )
    for segment in range(segment_count - 1, -1, -1):
        _update_precision_envelope(envelope, plan, segment, totals, gt_counts, axis)
        _update_totals(totals, plan, segment, segment + 1, weights, -1)
    return envelope.area


@compile_inline_kernel
def _update_totals(
    totals: _WeightedTotals, plan: RankSegments, first: int, stop: int, weights: Weights, sign: int
) -> None:
    """Add (`sign` 1) or subtract (`sign` -1) the segments from `first` to `stop`."""
    capacity = totals.subtotal_capacity
    last = plan.candidate_start[stop]
    for start in range(plan.candidate_start[first], last, capacity):
        for index in range(BLOCK_SIZE):
            totals.subtotal[0, index] = 0
        for candidate in range(start, min(start + capacity, last)):
            _add_scaled_row(totals.subtotal, 0, weights, plan.candidate_image[candidate], 1)
        _add_scaled_row(totals.candidates, 0, totals.subtotal, 0, sign)

    entries = plan.entries
    for entry in range(np.uint32(plan.entry_start[first]), np.uint32(plan.entry_start[stop])):
        multiplier = sign * entries[entry, MULTIPLIER]
        _add_scaled_row(
            totals.rows, entries[entry, ROW], weights, entries[entry, IMAGE], multiplier
        )


@compile_inline_kernel
def _add_scaled_row(
    counts: IndexArray | Weights,
    row: int,
    weights: IndexArray | Weights,
    image: int,
    multiplier: int,
) -> None:
    for index in range(BLOCK_SIZE):
        counts[np.uint32(row), index] += multiplier * weights[np.uint32(image), index]


@compile_inline_kernel
def _update_precision_envelope(
    envelope: _PrecisionEnvelope,
    plan: RankSegments,
    segment: int,
    totals: _WeightedTotals,
    gt_counts: Float64Array,
    axis: _RecallAxis,
) -> None:
    """Compute precision at the end of `segment`, for each threshold that may peak there."""
    max_precision, area, true_positives, predictions, increase = envelope
    threshold_count = len(max_precision)
    for index in range(BLOCK_SIZE):
        true_positives[index] = 0
        predictions[index] = totals.candidates[0, index]
    for threshold in range(threshold_count - 1, -1, -1):
        row = np.uint32(threshold)
        correction_row = np.uint32(threshold_count + threshold)
        for index in range(BLOCK_SIZE):
            true_positives[index] += totals.rows[row, index]
        for index in range(BLOCK_SIZE):
            predictions[index] += totals.rows[correction_row, index]
        if not plan.is_peak[segment, row]:
            continue
        for index in range(BLOCK_SIZE):
            precision = np.float32(true_positives[index]) / max(
                np.float32(predictions[index]), np.float32(1)
            )
            increase[index] = max(precision - max_precision[row, index], np.float32(0))
            # Storing a maximum instead would compile to a masked store, which is slow on AMD.
            max_precision[row, index] += increase[index]
        # The increase applies to the whole recall interval up to this point.
        for index in range(BLOCK_SIZE):
            area[row, index] += increase[index] * _measure_recall_axis(
                true_positives[index] / gt_counts[index], axis
            )


@compile_kernel
def _measure_recall_axis(recall: float, axis: _RecallAxis) -> float:
    return recall if axis.all_points else count_recall_points(recall, axis.points)
