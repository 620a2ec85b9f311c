"""The gallery query that shows the cases behind each check of a gate."""

import numpy as np

from evalsvc.analysis.cases.selection import get_area_range_names
from evalsvc.analysis.cases.table import find_new_false_positives
from evalsvc.analysis.scoring import ScoredRun
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.protocols.base import Metric, make_ar_metric
from evalsvc.gate.bootstrap import MetricSelector, compute_metric_values
from evalsvc.gate.pairing import RunPair
from evalsvc.gate.rules import RuleResolver, format_slice, list_slice_conditions
from evalsvc.schemas.cases import CaseQuery, ClassId, make_class_keys
from evalsvc.schemas.gate import (
    THRESHOLD_METRICS,
    Check,
    Criteria,
    Gate,
    sort_by_severity,
    to_improvement,
)

_Filters = dict[str, object]
_Subject = tuple[str, ClassId, str | None]  # a check's metric, class and slice

_LOST: _Filters = {"change": "lost"}
_LOWER_IOU: _Filters = {"outcome": "tp", "sort": "loosest"}
_NEW_FALSE_POSITIVES: _Filters = {"change": "new"}
_ALL_FALSE_POSITIVES: _Filters = {"outcome": "fp"}


def build_check_queries(
    gate: Gate, criteria: Criteria, run: ScoredRun, pair: RunPair
) -> list[CaseQuery]:
    """Return a query for each check, the most urgent first. Only drops are measured on `pair`."""
    slices = {
        format_slice(rule): list_slice_conditions(rule) for rule in criteria.rules if rule.slice
    }
    own_keys = make_class_keys(run.classes)
    shared_keys = make_class_keys(pair.candidate.scored.classes)
    recall_drops = _compute_recall_drops(pair, criteria)
    classes_with_new_errors = _find_classes_with_new_false_positives(pair)

    queries = []
    for check in sort_by_severity(gate.checks):
        if check.metric in THRESHOLD_METRICS:
            outcome = {"precision": "fp", "recall": "fn", "f1": "fp,fn"}[check.metric]
            filters: _Filters = {"outcome": outcome}  # at the run's own threshold
            keys = own_keys
        elif check.rule == "max_drop":
            cause = _select_cause_filters(
                check, *recall_drops[check.metric, check.class_id, check.slice]
            )
            has_new = (
                classes_with_new_errors
                if check.class_ is None
                else check.class_id in classes_with_new_errors
            )
            if cause is _NEW_FALSE_POSITIVES and not has_new:
                cause = _ALL_FALSE_POSITIVES  # true positives now score below them
            filters = {**cause, "baseline": gate.baseline}
            keys = shared_keys
        else:
            filters = {"outcome": "fp,fn"}
            keys = own_keys
        area_range = check.metric.partition("_")[2]
        filters["size"] = area_range if area_range in get_area_range_names(run) else None
        filters["class"] = None if check.class_ is None else keys.get(check.class_id)
        filters["slice"] = slices.get(check.slice)
        filters["analysis_iou"] = {"ap50": 0.5, "ap75": 0.75}.get(check.metric)
        queries.append(CaseQuery.parse(filters))
    return queries


def _select_cause_filters(check: Check, at_first_iou: float, at_all_ious: float) -> _Filters:
    """A drop that recall does not explain comes from false positives that outrank true ones."""
    loss = -to_improvement(check.metric, check.difference or 0)
    if loss <= 0:
        return {}
    if at_all_ious < loss / 2:
        return _NEW_FALSE_POSITIVES
    return _LOST if at_first_iou >= at_all_ious / 2 else _LOWER_IOU


def _find_classes_with_new_false_positives(pair: RunPair) -> set[ClassId]:
    current = Outcomes.from_match_result(pair.candidate.scored.match_result)
    is_new = find_new_false_positives(
        Outcomes.from_match_result(pair.baseline.scored.match_result), current
    )
    classes = pair.candidate.scored.classes
    return {classes[label].id for label in np.unique(current.predictions.label[is_new])}


def _compute_recall_drops(pair: RunPair, criteria: Criteria) -> dict[_Subject, list[float]]:
    """For each max_drop check, return the drop in recall at its first IoU and over all IoUs."""
    resolver = RuleResolver(pair.candidate, criteria.min_objects)
    resolved_rules = [
        resolved for rule in criteria.rules for resolved in resolver.resolve_rule(rule, "max_drop")
    ]
    recalls = [
        each
        for resolved in resolved_rules
        for each in _make_recall_selectors(pair.candidate.scored, resolved.quantity)
    ]
    recall_drops = compute_metric_values(
        pair.baseline.bootstrap_input, recalls
    ) - compute_metric_values(pair.candidate.bootstrap_input, recalls)
    subjects = [(resolved.metric, resolved.class_id, resolved.slice) for resolved in resolved_rules]
    return dict(zip(subjects, recall_drops.reshape(-1, 2).tolist(), strict=True))


def _make_recall_selectors(run: ScoredRun, quantity: MetricSelector) -> list[MetricSelector]:
    protocol = run.match_result.protocol
    first_iou = protocol.thresholds[0]
    at_all = make_ar_metric(
        protocol.main_max_detections, threshold=first_iou
    )  # a miss rate has no other IoU
    if isinstance(quantity.metric, Metric):
        at_all = quantity.metric._replace(
            is_precision=False, max_detections=protocol.main_max_detections
        )
    at_first = at_all._replace(threshold=at_all.threshold or first_iou)
    return [quantity._replace(metric=each) for each in (at_first, at_all)]
