"""Checking the rules on one run and its baseline. `compare` and the service both end here."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from evalsvc.engine.outcomes import Outcomes
from evalsvc.errors import InputError, format_count
from evalsvc.gate.bootstrap import MIN_IMAGES, compute_joint_margins, compute_metric_values
from evalsvc.gate.changes import explain_changes
from evalsvc.gate.comparison import Comparison
from evalsvc.gate.pairing import GateRun, RunPair, list_pair_findings
from evalsvc.gate.rules import (
    ResolvedRule,
    RuleResolver,
    add_default_rules,
    require_defined_metrics,
)
from evalsvc.schemas.gate import (
    CONFIDENCE,
    Changes,
    Check,
    CheckVerdict,
    Criteria,
    Gate,
    Rule,
    find_worst_verdict,
    sort_by_severity,
    to_improvement,
)
from evalsvc.schemas.report import Finding

_EPSILON = 1e-12  # a perfect AP is 0.9999999999999998, and must meet a minimum of 1
_RESAMPLING_EPSILON = 1e-6  # resampled values have single precision
# With these two, equally good models rarely fail: see benchmarks/gate_simulation.py.
_LARGE_GAIN_STANDARD_ERRORS = 3.5
MIN_TRUE_POSITIVES_FOR_LOST_CLASS = 3
_MAX_CHECKS_IN_MESSAGE = 3
_NO_PREDICTIONS = Check(
    metric="predictions",
    rule="min",
    limit=1,
    verdict="fail",
    value=0,
    message="There are no predictions",
)


class Assessment:
    """The checks of `criteria` on a run, and on its `pair` with a baseline if it has one.

    `min` and `max` rules test the whole run, of which the pair may cover only a part.
    Raises `InputError` if a rule cannot be tested, unless `skip_untestable` is set.
    """

    def __init__(
        self,
        run: GateRun,
        pair: RunPair | None,
        criteria: Criteria,
        *,
        confidence: float = CONFIDENCE,
        skip_untestable: bool = False,
    ) -> None:
        if pair is not None and pair.candidate.analysis_options != run.analysis_options:
            run = replace(run, analysis_options=pair.candidate.analysis_options)
        self._run = run
        self._pair = pair
        self._criteria = criteria
        self._confidence = confidence
        self._rules = add_default_rules(criteria.rules, run.analysis_options)
        self._resolver = RuleResolver(run if pair is None else pair.candidate, criteria.min_objects)
        self._skip_untestable = skip_untestable
        self._drop_rules = [self._resolve_drop_rule(rule) for rule in self._rules]

    @cached_property
    def checks(self) -> list[Check]:
        """In the order of the rules, and within a rule the most urgent first."""
        checks = [] if len(self._run.scored.match_result.detections) else [_NO_PREDICTIONS]
        for drop_rules, bound_checks in zip(self._drop_rules, self._bound_checks, strict=True):
            checks += sort_by_severity(self._check_drops(drop_rules)) + sort_by_severity(
                bound_checks
            )
        return checks

    @cached_property
    def violations(self) -> list[Check]:
        """The checks that failed or are inconclusive."""
        may_violate = (
            not len(self._run.scored.match_result.detections)
            or any(check.is_violation for checks in self._bound_checks for check in checks)
            or any(self._exceeds_limit(rule) for rules in self._drop_rules for rule in rules)
        )
        return [check for check in self.checks if check.is_violation] if may_violate else []

    @cached_property
    def is_large_gain(self) -> bool:
        """Whether mAP increased by far more than noise."""
        quantity = self._comparison.summary["map"]
        difference = self._comparison.get_difference(quantity)
        if not difference > _RESAMPLING_EPSILON or self._image_count < MIN_IMAGES:
            return False
        standard_error = np.nanstd(self._comparison.samples[quantity])
        return bool(difference > _LARGE_GAIN_STANDARD_ERRORS * standard_error)

    def build_gate(self) -> Gate:
        """Return the verdict with its checks, changes and findings."""
        verdict = find_worst_verdict(self.checks)
        findings = [*self._run.findings]
        if self._pair is not None:
            findings += list_pair_findings(self._pair) + self._list_threshold_findings()
        return Gate(
            verdict=verdict,
            strict=self._criteria.strict,
            message=f"{verdict.upper()}: {self._format_message()}",
            checks=self.checks,
            changes=None if self._pair is None else self._explain_changes(self._pair),
            findings=findings,
            left_out=None if self._pair is None else self._pair.left_out,
            confidence=self._confidence,
            resamples=self._criteria.resamples,
            seed=self._criteria.seed,
        )

    def _resolve_drop_rule(self, rule: Rule) -> list[ResolvedRule]:
        is_rescored = self._pair is not None and self._pair.left_out is not None
        try:
            resolved = self._resolver.resolve_rule(rule, "max_drop")
            if is_rescored and self._pair is not None:
                _measure_rules(self._pair.candidate, resolved)
        except InputError as error:
            if self._skip_untestable:
                return []
            if not is_rescored:
                raise
            # A mistake in the rule itself is reported as that.
            RuleResolver(self._run, self._criteria.min_objects).resolve_rule(rule, "max_drop")
            detail = f"A rule cannot be tested on the data that both runs cover. {error.detail}"
            raise InputError(error.code, detail) from None
        return resolved

    @property
    def _image_count(self) -> int:
        return self._comparison.new.annotations.image_count

    @cached_property
    def _comparison(self) -> Comparison:
        assert self._pair is not None
        rules = [rule for rules in self._drop_rules for rule in rules]
        comparison = Comparison(self._pair, [rule.quantity for rule in rules], self._criteria)
        require_defined_metrics(rules, comparison.after, "the data that both runs cover")
        return comparison

    @cached_property
    def _bound_checks(self) -> list[list[Check]]:
        run = self._run
        if self._pair is not None and self._pair.missing_image_count:
            run = self._pair.candidate  # leaving out the hard images must not reach a minimum
        if all(rule.min is None and rule.max is None for rule in self._rules):
            return [[] for _ in self._rules]
        resolver = RuleResolver(run, self._criteria.min_objects)
        checks = []
        for rule in self._rules:
            try:
                resolved = resolver.resolve_rule(rule, "min") + resolver.resolve_rule(rule, "max")
                checks.append(
                    list(map(_check_bound, resolved, _measure_rules(run, resolved), strict=True))
                )
            except InputError:
                if not self._skip_untestable:
                    raise
                checks.append([])
        return checks

    def _exceeds_limit(self, rule: ResolvedRule) -> bool:
        if self._pair is None:
            return False
        loss = -to_improvement(rule.metric, self._comparison.get_difference(rule.quantity))
        return loss > rule.limit + _EPSILON

    def _check_drops(self, rules: list[ResolvedRule]) -> list[Check]:
        """`rules` come from one rule. Intervals are joint over them, and over nothing else."""
        if self._pair is None:
            values = _measure_rules(self._run, rules)
            return [
                _make_check(rule, "skipped", value, "There is no baseline yet")
                for rule, value in zip(rules, values, strict=True)
            ]
        tested = [rule for rule in rules if not rule.has_too_few_objects]
        margins = {}
        if tested:
            samples = np.array([self._comparison.samples[rule.quantity] for rule in tested]).T
            observed = np.array([self._comparison.get_difference(rule.quantity) for rule in tested])
            image_counts = np.array([rule.image_count for rule in tested])
            widths = compute_joint_margins(samples, observed, image_counts, self._confidence)
            margins = dict(zip(tested, widths.tolist(), strict=True))
        return [self._check_drop(rule, margins.get(rule)) for rule in rules]

    def _check_drop(self, rule: ResolvedRule, margin: float | None) -> Check:
        before = self._comparison.before[rule.quantity]
        after = self._comparison.after[rule.quantity]
        difference = after - before
        size = _format_size(abs(difference))
        verb = "decreased" if difference < 0 else "increased"
        change = f"{verb} by {size} ({before:.3f} to {after:.3f})" if difference else "is unchanged"
        message = f"{rule.title} {change}, limit {rule.limit:g}"

        verdict: CheckVerdict
        if self._exceeds_limit(rule) and rule.quantity.label in self._unpredicted_classes:
            verdict, message = "fail", f"{message}, and the class is no longer predicted"
        elif rule.has_too_few_objects and rule.is_optional:
            verdict, message = "too_few_objects", f"{rule.title} has too few objects to test"
        elif not self._exceeds_limit(rule):
            verdict = "pass"
        elif margin is None:
            verdict, message = "inconclusive", f"{message}, on too little data for an interval"
        elif abs(difference) > margin:
            verdict = "fail"
        else:
            verdict, message = "inconclusive", f"{message}, within the noise of {margin:.3f}"

        check = _make_check(rule, verdict, after, message)
        check.baseline = before
        check.difference = difference
        # If every image changed alike, the resamples have no spread to report.
        if margin is not None and (margin > _RESAMPLING_EPSILON or not difference):
            check.interval = difference - margin, difference + margin
        return check

    @cached_property
    def _unpredicted_classes(self) -> set[int | None]:
        """The classes that the baseline detects and the candidate never predicts."""
        is_unpredicted = Outcomes.from_match_result(self._comparison.new).prediction_counts == 0
        if not is_unpredicted.any():
            return set()
        baseline = Outcomes.from_match_result(self._comparison.old)
        labels = baseline.annotations.label[baseline.is_matched]
        true_positives = np.bincount(labels, minlength=len(is_unpredicted))
        is_detected = true_positives >= MIN_TRUE_POSITIVES_FOR_LOST_CLASS
        return set(np.flatnonzero(is_unpredicted & is_detected).tolist())

    def _explain_changes(self, pair: RunPair) -> Changes:
        ranked_by = "map", self._comparison.summary["map"]
        drops = sort_by_severity(check for check in self.violations if check.rule == "max_drop")
        if drops:
            rules = (rule for rules in self._drop_rules for rule in rules)
            worst = next(rule for rule in rules if rule.key == drops[0].key)
            ranked_by = drops[0].title, worst.quantity
        return explain_changes(pair, self._comparison, self._resolver, ranked_by)

    def _list_threshold_findings(self) -> list[Finding]:
        threshold = self._run.analysis_options.score_threshold
        if threshold is None or any(rule.needs_threshold for rule in self._rules):
            return []
        message = (
            f"No rule tests score_threshold={threshold}. Add a rule on precision, recall or f1."
        )
        return [Finding(code="threshold_not_gated", message=message)]

    def _format_message(self) -> str:
        verdict = find_worst_verdict(self.checks)
        decisive = [check for check in sort_by_severity(self.checks) if check.verdict == verdict]
        if verdict != "pass":
            parts = [check.message for check in decisive[:_MAX_CHECKS_IN_MESSAGE]]
            if hidden_count := len(decisive) - len(parts):
                parts.append(f"and {format_count(hidden_count, 'more check')}")
            return f"{'; '.join(parts)}."
        sentences = [f"{format_count(len(decisive), 'check')} passed."] if decisive else []
        if any(check.verdict == "skipped" for check in self.checks):
            sentences.append("There is no baseline yet, so the max_drop rules were skipped.")
        if small := {check.class_ for check in self.checks if check.verdict == "too_few_objects"}:
            sentences.append(f"Too few objects to test {format_count(len(small), 'class')}.")
        return " ".join(sentences)


def _measure_rules(run: GateRun, rules: list[ResolvedRule]) -> list[float]:
    quantities = [rule.quantity for rule in rules]
    values: list[float] = compute_metric_values(run.bootstrap_input, quantities).tolist()
    require_defined_metrics(rules, dict(zip(quantities, values, strict=True)), "this data")
    return values


def _check_bound(rule: ResolvedRule, value: float) -> Check:
    if rule.has_too_few_objects and rule.is_optional:
        message = f"{rule.title} has too few objects to test"
        return _make_check(rule, "too_few_objects", value, message)
    bound = "maximum" if rule.kind == "max" else "minimum"
    message = f"{rule.title} is {value:.3f}, {bound} {rule.limit:g}"
    passes = to_improvement(rule.metric, value - rule.limit) >= -_EPSILON
    return _make_check(rule, "pass" if passes else "fail", value, message)


def _make_check(rule: ResolvedRule, verdict: CheckVerdict, value: float, message: str) -> Check:
    return Check(
        metric=rule.metric,
        class_=rule.class_name,
        class_id=rule.class_id,
        slice=rule.slice,
        rule=rule.kind,
        limit=rule.limit,
        verdict=verdict,
        value=value,
        message=message,
    )


def _format_size(size: float) -> str:
    return f"{size:.3f}" if size >= 0.001 else f"{size:.1g}"
