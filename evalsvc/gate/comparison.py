"""The differences between two runs on one ground truth, and their uncertainty."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from evalsvc.gate.bootstrap import (
    MetricSelector,
    compute_metric_values,
    compute_percentile_intervals,
    list_class_selectors,
    replace_nan_with_none,
    resample_metric_values,
)
from evalsvc.gate.pairing import GateRun, RunPair
from evalsvc.runtime.compute import Float64Array
from evalsvc.schemas.gate import Bounds, Change, Resampling


class Comparison:
    """The paired bootstrap of mAP, AP50, each class's AP and `extra_quantities`.

    Nothing is resampled until an interval is needed.
    """

    def __init__(
        self, pair: RunPair, extra_quantities: Iterable[MetricSelector], settings: Resampling
    ) -> None:
        self._runs = pair.baseline, pair.candidate
        self._settings = settings
        self.old = pair.baseline.scored.match_result
        self.new = pair.candidate.scored.match_result
        metrics = self.new.protocol.get_summary_metrics()
        self.summary = {name: MetricSelector(metric) for name, metric in metrics.items()}
        self.classes = list(list_class_selectors(self.new, metrics["map"]))
        quantities = [self.summary["map"], self.summary["ap50"], *self.classes, *extra_quantities]
        self._resampled = tuple(dict.fromkeys(quantities))
        measured = [*self._resampled, *self.summary.values()]
        self.before, self.after = (_measure_run(run, measured) for run in self._runs)

    @cached_property
    def samples(self) -> dict[MetricSelector, Float64Array]:
        """The difference in each resample."""
        return dict(zip(self._resampled, self._differences, strict=True))

    def get_difference(self, quantity: MetricSelector) -> float:
        """Return the candidate's exact value less the baseline's."""
        return float(self.after[quantity] - self.before[quantity])

    def get_change(self, quantity: MetricSelector, *, has_interval: bool) -> Change:
        """Return both values and their difference, with its interval if `has_interval`."""
        return Change(
            baseline=replace_nan_with_none(self.before[quantity]),
            value=replace_nan_with_none(self.after[quantity]),
            difference=replace_nan_with_none(self.get_difference(quantity)),
            interval=self._intervals.get(quantity) if has_interval else None,
        )

    @cached_property
    def _differences(self) -> Float64Array:
        quantities = self._resampled
        if pending := [run for run in self._runs if quantities not in run.resampled]:
            values = resample_metric_values(
                [run.bootstrap_input for run in pending], quantities, self._settings
            )
            for run, run_values in zip(pending, values, strict=True):
                run.resampled[quantities] = run_values
        before, after = (run.resampled[quantities] for run in self._runs)
        return np.asarray(after - before)

    @cached_property
    def _intervals(self) -> dict[MetricSelector, Bounds | None]:
        return dict(
            zip(self._resampled, compute_percentile_intervals(self._differences), strict=True)
        )


def _measure_run(run: GateRun, quantities: list[MetricSelector]) -> dict[MetricSelector, float]:
    return dict(
        zip(
            quantities, compute_metric_values(run.bootstrap_input, quantities).tolist(), strict=True
        )
    )
