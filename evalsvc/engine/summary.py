"""The summary metrics, each a mean over part of the curves."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evalsvc.engine.accumulation import Curves, CurveSpec, accumulate_curves
from evalsvc.engine.matching import MatchResult
from evalsvc.engine.protocols.base import ALL_AREAS_INDEX, Metric, Protocol
from evalsvc.engine.weighted_accumulation import WeightedCurves, Weights, accumulate_weighted_curves
from evalsvc.runtime.compute import BoolArray, Float32Array, Float64Array, IndexArray


@dataclass(frozen=True, slots=True)
class MetricCurves:
    """The curves for a set of metrics, keyed by (area range index, max detections)."""

    protocol: Protocol
    class_count: int
    curves: dict[tuple[int, int], Curves]

    def compute_mean(self, metric: Metric) -> float | None:
        """Return the value of `metric`, or None if it is undefined.

        The mean is taken over one flat array in pycocotools' order, so that it is bit-identical.
        """
        labels = self.curves[metric.area_range_index, metric.max_detections].labels
        entries = self._select_entries(metric)[
            ..., select_classes(metric, labels, self.protocol)
        ].ravel()
        return float(entries.mean()) if len(entries) else None

    def compute_per_class(self, metric: Metric) -> Float64Array:
        """Return the (classes,) values of `metric`, with NaN where it is undefined."""
        values = np.full(self.class_count, np.nan)
        entries = self._select_entries(metric)
        if entries.size:
            rows = np.ascontiguousarray(entries.reshape(-1, entries.shape[-1]).T)
            values[self.curves[metric.area_range_index, metric.max_detections].labels] = rows.mean(
                axis=1
            )
        return values

    def _select_entries(self, metric: Metric) -> Float64Array:
        curves = self.curves[metric.area_range_index, metric.max_detections]
        precision = curves.area_under_curve if self.protocol.all_points else curves.precision
        entries = precision if metric.is_precision else curves.recall
        return entries[select_thresholds(metric, self.protocol)]


class WeightedValues(NamedTuple):
    """One metric under each weighting, with NaN where it is undefined."""

    overall: Float64Array  # (weightings,)
    by_class: Float32Array  # (classes, weightings)


def compute_metrics(
    match_result: MatchResult, metrics: Iterable[Metric], *, include_scores: bool = False
) -> MetricCurves:
    """Accumulate only the curves that `metrics` need.

    `include_scores` adds the score at each recall point to the curves for all areas at
    `protocol.main_max_detections`.
    """
    specs = _make_curve_specs(metrics)
    main_key = ALL_AREAS_INDEX, match_result.protocol.main_max_detections
    if include_scores and main_key in specs:
        specs[main_key] = CurveSpec(*main_key, include_precision=True, include_scores=True)
    curves = accumulate_curves(match_result, list(specs.values()))
    return MetricCurves(
        match_result.protocol,
        match_result.annotations.class_count,
        dict(zip(specs, curves, strict=True)),
    )


def compute_weighted_metrics(
    match_result: MatchResult, metrics: Collection[Metric], weights: Weights
) -> Iterator[tuple[Metric, WeightedValues]]:
    """Yield each of `metrics` with its float32 values under every weighting in `weights`."""
    for key, spec in _make_curve_specs(metrics).items():
        curves = accumulate_weighted_curves(match_result, spec, weights)
        for metric in metrics:
            if (metric.area_range_index, metric.max_detections) == key:
                yield metric, _average_weighted_curves(match_result, metric, curves)


def _average_weighted_curves(
    match_result: MatchResult, metric: Metric, curves: WeightedCurves
) -> WeightedValues:
    entries = curves.average_precision if metric.is_precision else curves.recall
    entries = entries[select_thresholds(metric, match_result.protocol)]
    by_class = np.full(
        (match_result.annotations.class_count, entries.shape[-1]), np.nan, np.float32
    )
    if len(entries):
        by_class[curves.labels] = entries.mean(axis=0)
    class_values = by_class[
        select_classes(metric, np.arange(len(by_class), dtype=np.int32), match_result.protocol)
    ]
    is_defined = ~np.isnan(class_values)
    total = class_values.sum(axis=0, dtype=np.float64, where=is_defined)
    with np.errstate(invalid="ignore"):
        return WeightedValues(total / is_defined.sum(axis=0), by_class)


def _make_curve_specs(metrics: Iterable[Metric]) -> dict[tuple[int, int], CurveSpec]:
    """Return one spec per area range and max detections, with precision only where needed."""
    specs: dict[tuple[int, int], CurveSpec] = {}
    for metric in metrics:
        key = metric.area_range_index, metric.max_detections
        if metric.is_precision or key not in specs:
            specs[key] = CurveSpec(*key, include_precision=metric.is_precision)
    return specs


def select_thresholds(metric: Metric, protocol: Protocol) -> BoolArray | slice:
    """Return an indexer for the IoU thresholds of `protocol` that `metric` averages over."""
    if metric.threshold is None:
        return slice(None)
    return np.asarray(np.equal(protocol.thresholds, metric.threshold))


def select_classes(metric: Metric, labels: IndexArray, protocol: Protocol) -> BoolArray | slice:
    """Return an indexer for the entries of `labels` that `metric` averages over."""
    if metric.group is None:
        return slice(None)
    return np.isin(labels, protocol.class_groups[metric.group])
