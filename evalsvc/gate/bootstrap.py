"""The bootstrap over images. Nothing is matched again: a resample only weights the images."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evalsvc import limits
from evalsvc.analysis.scoring import ScoredRun
from evalsvc.engine.accumulation import restrict_to_images
from evalsvc.engine.matching import MatchResult
from evalsvc.engine.miss_rate import (
    LogAverageMissRate,
    average_over_classes,
    compute_log_average_miss_rates,
)
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.protocols.base import Metric
from evalsvc.engine.summary import compute_metrics, compute_weighted_metrics
from evalsvc.engine.threshold_metrics import ThresholdMetric, ThresholdOutcomes
from evalsvc.engine.weighted_accumulation import (
    BLOCK_SIZE,
    Weights,
    allocate_weights,
    estimate_block_bytes,
)
from evalsvc.errors import LimitError
from evalsvc.runtime.compute import CORES, Float64Array, Int64Array, compile_kernel, map_in_parallel
from evalsvc.schemas.gate import CONFIDENCE, Bounds, ClassEstimate, Estimate, Intervals, Resampling

_RARE_CLASS_IMAGES = 16
MIN_IMAGES = 5  # resamples of fewer images give no usable interval
_TASK_BYTES = 64 * 1024**2  # a task's blocks share one plan of each class, but each takes memory
_EPSILON = 1e-6  # of a resampled value, which has single precision


type AnyMetric = Metric | LogAverageMissRate | ThresholdMetric


class BootstrapInput(NamedTuple):
    """A run's matches, and its outcomes at its score threshold if it has one."""

    record: MatchResult
    at_threshold: ThresholdOutcomes | None = None


class MetricSelector(NamedTuple):
    """A metric over all classes or of one class, on all images or on a slice."""

    metric: AnyMetric
    label: int | None = None
    images: bytes | None = None  # a slice, as a byte for each image: 1 if it is in


@dataclass
class _MetricIndices:
    """The indices, in a list of quantities, of one metric on one slice."""

    overall: list[int] = field(default_factory=list)
    by_class: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # the class at each position in `by_class`


class _ResamplingTask(NamedTuple):
    record: int
    blocks: range
    weights: Weights  # of those blocks


def compute_metric_values(
    subject: BootstrapInput, quantities: Sequence[MetricSelector]
) -> Float64Array:
    """Return the exact value of each quantity, or NaN where it is undefined."""
    record = subject.record
    values = np.empty(len(quantities))
    for sliced, metrics in _group_by_slice(record, quantities):
        scores = compute_metrics(sliced, metrics)
        for metric, positions in metrics.items():
            overall = scores.compute_mean(metric)
            values[positions.overall] = math.nan if overall is None else overall
            if positions.labels:
                values[positions.by_class] = scores.compute_per_class(metric)[positions.labels]
    unit_weights = np.ones((1, record.annotations.image_count), np.uint8)
    _fill_miss_rates(values[:, None], record, quantities, unit_weights)
    _fill_threshold_metrics(values[:, None], subject, quantities, unit_weights[..., None].copy())
    return values


def compute_weighted_metric_values(
    subject: BootstrapInput, quantities: Sequence[MetricSelector], weights: Weights
) -> Float64Array:
    """Return the values as (quantities, weightings), with NaN where one is undefined."""
    record = subject.record
    values = np.empty((len(quantities), len(weights) * BLOCK_SIZE))
    for sliced, metrics in _group_by_slice(record, quantities):
        for metric, weighted in compute_weighted_metrics(sliced, metrics, weights):
            positions = metrics[metric]
            values[positions.overall] = weighted.overall
            values[positions.by_class] = weighted.by_class[positions.labels]
    if any(isinstance(quantity.metric, LogAverageMissRate) for quantity in quantities):
        by_weighting = weights.transpose(0, 2, 1).reshape(len(weights) * BLOCK_SIZE, -1)
        _fill_miss_rates(values, record, quantities, by_weighting)
    _fill_threshold_metrics(values, subject, quantities, weights)
    return values


def _fill_threshold_metrics(
    values: Float64Array,
    subject: BootstrapInput,
    quantities: Sequence[MetricSelector],
    weights: Weights,
) -> None:
    counts_by_slice = {}
    for position, (metric, label, images) in enumerate(quantities):
        if not isinstance(metric, ThresholdMetric):
            continue
        assert subject.at_threshold is not None
        if images not in counts_by_slice:
            sliced = (
                weights if images is None else weights * np.frombuffer(images, np.uint8)[:, None]
            )
            counts_by_slice[images] = subject.at_threshold.compute_weighted_counts(sliced)
        values[position] = counts_by_slice[images].compute_metric(metric, label)


def _fill_miss_rates(
    values: Float64Array,
    record: MatchResult,
    quantities: Sequence[MetricSelector],
    weights: Weights,
) -> None:
    """Write the miss rates into `values`. `weights` is (weightings, images)."""
    by_slice: dict[bytes | None, Float64Array] = {}
    for position, (metric, label, images) in enumerate(quantities):
        if not isinstance(metric, LogAverageMissRate):
            continue
        if images not in by_slice:
            sliced = weights if images is None else weights * np.frombuffer(images, np.uint8)
            by_slice[images] = compute_log_average_miss_rates(
                Outcomes.from_match_result(record), sliced
            )
        by_class = by_slice[images]
        values[position] = average_over_classes(by_class) if label is None else by_class[label]


def _group_by_slice(
    record: MatchResult, quantities: Sequence[MetricSelector]
) -> Iterator[tuple[MatchResult, dict[Metric, _MetricIndices]]]:
    slices: dict[bytes | None, dict[Metric, _MetricIndices]] = defaultdict(
        lambda: defaultdict(_MetricIndices)
    )
    for position, (metric, label, images) in enumerate(quantities):
        if not isinstance(metric, Metric):
            continue
        positions = slices[images][metric]
        if label is None:
            positions.overall.append(position)
        else:
            positions.by_class.append(position)
            positions.labels.append(label)
    for images, metrics in slices.items():
        sliced = (
            record
            if images is None
            else restrict_to_images(record, np.frombuffer(images, np.bool_))
        )
        yield sliced, metrics


def resample_metric_values(
    subjects: Sequence[BootstrapInput], quantities: Sequence[MetricSelector], settings: Resampling
) -> Float64Array:
    """Return the values as (subjects, quantities, resamples), with the same draws for all.

    Raises `LimitError` if that is more than `limits.RESAMPLED_VALUES` for one subject.
    """
    records = [subject.record for subject in subjects]
    if settings.resamples * len(quantities) > limits.RESAMPLED_VALUES:
        raise LimitError(
            "too_many_resamples",
            f"{settings.resamples:,} resamples of {len(quantities):,} values exceed the limit of "
            f"{limits.RESAMPLED_VALUES:,} in total. Lower resamples, or use fewer rules.",
        )
    block_count = math.ceil(settings.resamples / BLOCK_SIZE)
    block_bytes = estimate_block_bytes(records[0]) + 8 * BLOCK_SIZE * len(quantities)
    # A task plans each class once for all its blocks, so the work is split by record first.
    tasks_per_record = math.ceil(CORES / len(records))
    max_blocks = max(_TASK_BYTES // max(block_bytes, 1), 1) * tasks_per_record
    values = np.empty((len(records), len(quantities), block_count * BLOCK_SIZE))

    def measure_blocks(task: _ResamplingTask) -> None:
        columns = slice(task.blocks.start * BLOCK_SIZE, task.blocks.stop * BLOCK_SIZE)
        measured = compute_weighted_metric_values(subjects[task.record], quantities, task.weights)
        values[task.record, :, columns] = measured

    for blocks in _split_range(range(block_count), math.ceil(block_count / max_blocks)):
        weights = draw_weights(records[0].annotations.image_count, settings.seed, blocks)
        tasks = [
            _ResamplingTask(record, blocks[part.start : part.stop], weights[part.start : part.stop])
            for part in _split_range(range(len(blocks)), tasks_per_record)
            for record in range(len(records))
        ]
        map_in_parallel(measure_blocks, tasks, row_count=len(blocks) * len(records[0].detections))
    return values[..., : settings.resamples]


def _split_range(blocks: range, max_parts: int) -> list[range]:
    size = math.ceil(len(blocks) / max_parts)
    return [blocks[first : first + size] for first in range(0, len(blocks), size)]


def draw_weights(images: int, seed: int, blocks: range) -> Weights:
    """Return how often each image is drawn. A block depends only on `seed` and its number."""
    weights = allocate_weights(len(blocks), images)

    def draw_block_weights(index: int) -> None:
        weights[index] = _draw_block(np.random.default_rng([seed, blocks[index]]), images).T

    map_in_parallel(draw_block_weights, range(len(blocks)), row_count=len(blocks) * images)
    return weights


@compile_kernel
def _draw_block(generator: np.random.Generator, images: int) -> Weights:
    # A byte is enough: the chance that an image is drawn 256 times is below 1 / 256!, or 1e-506.
    draw_counts = np.zeros((BLOCK_SIZE, images), np.uint8)
    for each in range(BLOCK_SIZE):
        for _ in range(images):
            draw_counts[each, np.uint32(generator.random() * images)] += 1
    return draw_counts


def replace_nan_with_none(value: float) -> float | None:
    """Return `value` as a float, or None if it is NaN."""
    return None if math.isnan(value) else float(value)


def compute_percentile_intervals(samples: Float64Array) -> list[Bounds | None]:
    """Return an interval for each row of (N, resamples), ignoring the NaN of absent classes."""
    ordered = np.sort(samples)  # NaN goes last
    counts = np.count_nonzero(~np.isnan(ordered), axis=1)
    # np.nanquantile gives the same, but loops over the rows in Python.
    ranks = np.outer(np.maximum(counts - 1, 0), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    below = np.take_along_axis(ordered, np.floor(ranks).astype(int), axis=1)
    above = np.take_along_axis(ordered, np.ceil(ranks).astype(int), axis=1)
    bounds = below + (above - below) * (ranks % 1)
    return [None if math.isnan(low) else (low, high) for low, high in bounds.tolist()]


def compute_joint_margins(
    samples: Float64Array,
    observed: Float64Array,
    image_counts: Int64Array,
    confidence: float = CONFIDENCE,
) -> Float64Array:
    """Return half-widths of intervals that hold for all N columns of `samples` at once.

    Each column is scaled by its own spread, and the largest deviation in each resample sets the
    common factor. Unlike Bonferroni's, this percentile is one that 1,000 resamples can resolve.

    Args:
        samples: (resamples, N) differences.
        observed: (N,) differences on the original images.
        image_counts: (N,) the number of images that have each column's objects.
        confidence: The joint confidence level.
    """
    deviations = np.abs(samples - observed)
    is_missing = np.isnan(deviations)
    deviations[is_missing] = 0
    counts = np.maximum(len(samples) - is_missing.sum(axis=0), 1)
    spread = np.sqrt(np.square(deviations).sum(axis=0) / counts)
    # The spread of a rare class is itself uncertain, so it gets less of the shared error rate.
    spread *= 1 + _RARE_CLASS_IMAGES / image_counts
    # Rounding alone must not count as noise, or it would be scaled up to the size of the rest.
    deviations /= np.where(spread > _EPSILON, spread, np.inf)
    factor = np.quantile(deviations.max(axis=1, initial=0), confidence)
    # The bootstrap understates the spread in a finite sample, by about 5% at a few hundred images.
    return np.asarray(spread * factor * (1 + image_counts.max() ** -0.5))


def list_class_selectors(record: MatchResult, metric: Metric) -> Iterable[MetricSelector]:
    """Return `metric` for each class that has ground truth."""
    return (
        MetricSelector(metric, label)
        for label in np.flatnonzero(record.count_gt_per_class()).tolist()
    )


def compute_intervals(run: ScoredRun, settings: Resampling) -> Intervals:
    """Return 95% percentile intervals for a run's mAP, AP50, AP75 and class APs."""
    record = run.match_result
    metrics = record.protocol.get_summary_metrics()
    headline = {name: MetricSelector(metrics[name]) for name in ("map", "ap50", "ap75")}
    quantities = [*headline.values(), *list_class_selectors(record, metrics["map"])]
    [samples] = resample_metric_values([BootstrapInput(record)], quantities, settings)
    values = compute_metric_values(BootstrapInput(record), quantities)
    bounds = compute_percentile_intervals(samples)
    if record.annotations.image_count < MIN_IMAGES:
        bounds = [None] * len(bounds)

    estimates = {}
    classes = []
    for quantity, value, interval in zip(quantities, values, bounds, strict=True):
        estimate = Estimate(value=replace_nan_with_none(value), interval=interval)
        estimates[quantity] = estimate
        if quantity.label is not None:
            scored_class = run.classes[quantity.label]
            classes.append(
                ClassEstimate(id=scored_class.id, name=scored_class.name, **vars(estimate))
            )
    return Intervals(
        summary={name: estimates[quantity] for name, quantity in headline.items()},
        classes=classes,
        resamples=settings.resamples,
        seed=settings.seed,
    )
