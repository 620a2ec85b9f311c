"""Resolving the gate's rules into limits, each on one value."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evalsvc.analysis.slices import find_images_by_attributes
from evalsvc.engine.matching import MatchResult
from evalsvc.engine.miss_rate import LogAverageMissRate
from evalsvc.engine.threshold_metrics import ThresholdMetric
from evalsvc.errors import InputError, format_examples, quote_value
from evalsvc.gate.bootstrap import MIN_IMAGES, AnyMetric, MetricSelector
from evalsvc.gate.pairing import GateRun
from evalsvc.loading.lookup import find_indices_by_name_or_id
from evalsvc.runtime.compute import BoolArray
from evalsvc.runtime.encoding import format_field_value
from evalsvc.schemas.gate import MISS_RATE, THRESHOLD_METRICS, CheckKey, Rule, RuleKind
from evalsvc.schemas.options import AnalysisOptions
from evalsvc.structures.key_index import UNKNOWN

_METRIC_TITLES = {
    "map": "mAP",
    "ap": "AP",
    "class_ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "f1": "F1",
}


class ResolvedRule(NamedTuple):
    """One limit on one value."""

    metric: str
    class_name: str | None
    class_id: int | str | None
    slice: str | None
    quantity: MetricSelector
    kind: RuleKind
    limit: float
    image_count: int  # of the images that have its objects
    has_too_few_objects: bool
    is_optional: bool  # it is one of many classes, and may be skipped for too few objects

    @property
    def key(self) -> CheckKey:
        return CheckKey(self.metric, self.class_name, self.slice, self.kind, self.limit)

    @property
    def title(self) -> str:
        """Such as "car AP where weather=rain"."""
        title = _METRIC_TITLES.get(self.metric, self.metric)
        if self.class_name is not None:
            title = f"{self.class_name} {title}"
        return f"{title} where {self.slice}" if self.slice else title


class Support(NamedTuple):
    """The ground truth behind a value."""

    object_count: int
    image_count: int

    def is_too_small(self, min_objects: int) -> bool:
        return self.object_count < min_objects or self.image_count < MIN_IMAGES


def add_default_rules(rules: Sequence[Rule], options: AnalysisOptions) -> list[Rule]:
    """If a `score_threshold` is given and no rule tests it, hold F1 to the tightest `max_drop`."""
    limits = [rule.max_drop for rule in rules if rule.max_drop is not None]
    is_untested = options.score_threshold is not None and not any(
        rule.needs_threshold for rule in rules
    )
    return [*rules, Rule(metric="f1", max_drop=min(limits))] if is_untested and limits else [*rules]


class RuleResolver:
    """Resolves rules against one run's classes, images and metrics."""

    def __init__(self, run: GateRun, min_objects: int) -> None:
        self.min_objects = min_objects
        self._scored = run.scored
        self._has_threshold = run.analysis_options.score_threshold is not None
        self.class_support, self.overall_support = _count_support(
            run.scored.match_result, images=None
        )

    def resolve_rule(self, rule: Rule, kind: RuleKind) -> list[ResolvedRule]:
        """Return one entry for each class that `rule` covers, or none if it lacks that `kind`."""
        limit: float | None = getattr(rule, kind)
        if limit is None:
            return []
        metric = self._find_metric(rule.metric)
        images = (
            find_images_by_attributes(self._scored.ground_truth, rule.slice) if rule.slice else None
        )
        by_class, overall = self.class_support, self.overall_support
        if images is not None:
            by_class, overall = _count_support(self._scored.match_result, images)

        is_too_small: dict[int | None, bool] = {
            label: by_class[label].is_too_small(self.min_objects)
            for label in self._find_labels(rule, by_class)
        }
        if not is_too_small:  # min_objects does not apply to a whole dataset
            is_too_small[None] = overall.is_too_small(0 if images is None else self.min_objects)
        # If no class has enough objects, skipping them all would switch the rule off.
        are_optional = not all(is_too_small.values())
        slice_flags = None if images is None else images.tobytes()
        classes = self._scored.classes
        return [
            ResolvedRule(
                metric=rule.metric,
                class_name=None if label is None else classes[label].name,
                class_id=None if label is None else classes[label].id,
                slice=format_slice(rule),
                quantity=MetricSelector(metric, label, slice_flags),
                kind=kind,
                limit=limit,
                image_count=(overall if label is None else by_class[label]).image_count,
                has_too_few_objects=has_too_few_objects,
                is_optional=are_optional,
            )
            for label, has_too_few_objects in is_too_small.items()
        ]

    def _find_metric(self, name: str) -> AnyMetric:
        if name in THRESHOLD_METRICS and not self._has_threshold:
            detail = (
                f"A rule on {name} needs score_threshold. Give it to the comparison, or submit "
                "the run with it."
            )
            raise InputError("invalid_rule", detail)
        protocol = self._scored.match_result.protocol
        metrics: dict[str, AnyMetric] = {
            **protocol.get_summary_metrics(),
            **protocol.get_class_metrics(),
        }
        metrics["class_ap"] = metrics["ap"]
        metrics |= {each: ThresholdMetric(each) for each in THRESHOLD_METRICS}
        metrics[MISS_RATE] = LogAverageMissRate()
        if name not in metrics:
            detail = (
                f"Unknown metric {quote_value(name)} in a rule. Use one of: {', '.join(metrics)}."
            )
            raise InputError("invalid_rule", detail)
        return metrics[name]

    def _find_labels(self, rule: Rule, by_class: list[Support]) -> list[int]:
        """The result is empty if the rule is about all classes together."""
        if rule.class_ is not None:
            return [self._find_label(rule.class_)]
        if rule.metric == "class_ap":
            return [label for label, support in enumerate(by_class) if support.object_count]
        return []

    def _find_label(self, key: int | str) -> int:
        label = find_indices_by_name_or_id([key], self._scored.ground_truth.joinable_classes)[0]
        if label == UNKNOWN or self._scored.match_result.protocol.class_agnostic:
            known = format_examples((name for _, name in self._scored.classes), 20)
            detail = f"Unknown class {quote_value(key)} in a rule. The classes are {known}."
            raise InputError("invalid_rule", detail)
        return int(label)


def require_defined_metrics(
    rules: Sequence[ResolvedRule], values: dict[MetricSelector, float], data_description: str
) -> None:
    """Raise `InputError` if any rule's value is NaN on the data that is described."""
    for rule in rules:
        if math.isnan(values[rule.quantity]):
            of_class = f" of {quote_value(rule.class_name)}" if rule.class_name else ""
            raise InputError(
                "invalid_rule",
                f"{rule.metric}{of_class} is undefined on {data_description}, which has no "
                "matching ground truth. Remove that rule.",
            )


def list_slice_conditions(rule: Rule) -> list[str]:
    """Return the rule's slice as name=value strings."""
    return [f"{name}={format_field_value(value)}" for name, value in (rule.slice or {}).items()]


def format_slice(rule: Rule) -> str | None:
    """Return the rule's slice as text, or None if it has none."""
    return " and ".join(list_slice_conditions(rule)) or None


def _count_support(record: MatchResult, images: BoolArray | None) -> tuple[list[Support], Support]:
    """Return the support of each class, and of all classes together."""
    objects = record.annotations
    counted = record.is_counted
    if images is not None:
        counted = counted & images[objects.image]

    # The index lists the objects by image and class, so a new pair of those starts a run.
    rows = objects.index.sweep.row
    rows = rows[counted[rows]]
    image = objects.image[rows]
    label = objects.label[rows]
    starts_image = np.diff(image, prepend=-1) != 0
    starts_class = starts_image | (np.diff(label, prepend=-1) != 0)

    object_counts = np.bincount(label, minlength=objects.class_count)
    image_counts = np.bincount(label[starts_class], minlength=objects.class_count)
    by_class = list(map(Support, object_counts.tolist(), image_counts.tolist(), strict=False))
    return by_class, Support(len(rows), int(starts_image.sum()))
