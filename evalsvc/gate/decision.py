"""The gate's decision on a stored run: its baseline, its reference run and its acceptance.

`decide_gate` is a pure function of the history and of how the runs' predictions compare.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from evalsvc.errors import InputError
from evalsvc.gate.baselines import BaselineChoice, BaselineFinder
from evalsvc.gate.history import ALL_RULES, AcceptedGate, BaselineRequest, HistoryRun
from evalsvc.schemas.gate import (
    CONFIDENCE,
    Acceptance,
    Check,
    Criteria,
    Gate,
    GateRequest,
    Rule,
    Verdict,
    are_checks_covered,
    find_worst_verdict,
)

# Every commit is tested against the same reference, which may have been a lucky run.
_REFERENCE_CONFIDENCE = 0.99
_MAX_ACCEPTANCES_TRIED = 3  # each costs a comparison
_JITTER = 0.001  # what inference that is not reproducible to the bit may change in a value


class AssessmentResult(Protocol):
    """What the decision needs of a `verdict.Assessment`."""

    @property
    def violations(self) -> Sequence[Check]: ...
    @property
    def is_large_gain(self) -> bool: ...
    def build_gate(self) -> Gate: ...


class AssessmentCallback(Protocol):
    def __call__(
        self,
        run_id: str,
        baseline_id: str | None,
        criteria: Criteria,
        *,
        confidence: float = ...,
        skip_untestable: bool = ...,
    ) -> AssessmentResult:
        """Compare two runs' predictions. Raises `InputError` if they cannot be compared."""


class Decision(NamedTuple):
    """The result of `decide_gate`, and what to record of it."""

    baseline: HistoryRun | None  # the run against which the verdict is worst
    outcome: AssessmentResult  # of that comparison
    reason: str
    reference: HistoryRun | None
    verdict: Verdict  # before any acceptance. Under `strict`, inconclusive has become fail
    violations: Sequence[Check]  # against both the previous run and the reference
    acceptance: Acceptance | None
    tested_rules: Mapping[str, frozenset[str]]  # by run id, to add to its `tested_rules`
    new_references: Sequence[str]  # the ids of runs to mark as references


def choose_baseline(finder: BaselineFinder, request: GateRequest) -> BaselineChoice:
    """Raises `InputError` if the rules need a baseline and there is none."""
    if request.baseline is not None:
        return finder.find_baseline(request.baseline, request.baseline_model)
    if request.needs_baseline or request.baseline_model is not None:
        detail = "A max_drop rule needs a baseline: a branch, a tag, a commit or a run."
        raise InputError("missing_baseline", detail)
    return BaselineChoice(None, "None was requested.")


def decide_gate(
    finder: BaselineFinder,
    request: GateRequest,
    assess_run: AssessmentCallback,
    accepted_gates: Sequence[AcceptedGate],
    own_acceptance: Acceptance | None,
) -> Decision:
    """Gate `finder.run`.

    Args:
        finder: The run and its dataset's history.
        request: The rules and the name of the baseline.
        assess_run: Compares two runs' predictions.
        accepted_gates: The accepted gates of the run's series, on any branch, the oldest first.
        own_acceptance: The run's current acceptance, if it has one.
    """
    run = finder.run
    choice = choose_baseline(finder, request)
    tracker = _ReferenceTracker(request, assess_run, choice.likely_baseline)
    if choice.is_own_branch and request.needs_baseline:
        tracker.replay_unverified_runs(choice, finder.rules)
        tracker.tested_rules[run.id] = finder.rules
    previous, reference = tracker.previous, tracker.reference

    outcome = assess_run(run.id, None if previous is None else previous.id, request)
    violations = list(outcome.violations)
    baseline, reason = previous, choice.reason
    against_reference = outcome if reference == previous else tracker.assess_reference(run)
    if against_reference is not None and against_reference is not outcome:
        drift = _select_drops(against_reference.violations)
        if find_worst_verdict(violations + drift) != find_worst_verdict(violations):
            baseline, outcome = reference, against_reference
            reason = "It is the series' reference run, which stops small drops from adding up."
        violations += drift
    if reference is not None and not request.select_blocking_checks(_select_drops(violations)):
        tracker.move_reference(run, against_reference)

    acceptance = None
    if violations:
        baseline_id = None if baseline is None else baseline.id
        requested = BaselineRequest(request.baseline, request.baseline_model, baseline_id)
        search = _AcceptanceSearch(finder, request, assess_run, requested, previous, violations)
        acceptance = search.find_acceptance(accepted_gates, own_acceptance)
    return Decision(
        baseline=baseline,
        outcome=outcome,
        reason=reason,
        reference=reference,
        verdict="fail"
        if request.select_blocking_checks(violations)
        else find_worst_verdict(violations),
        violations=violations,
        acceptance=acceptance,
        tested_rules=tracker.tested_rules,
        new_references=[each.id for each in tracker.references if not each.is_reference],
    )


@dataclass
class _ReferenceTracker:
    """The last passing run and the successive references, as a branch's runs are gated in order."""

    request: GateRequest
    assess_run: AssessmentCallback
    previous: HistoryRun | None
    references: list[HistoryRun] = field(default_factory=list)
    tested_rules: dict[str, frozenset[str]] = field(default_factory=dict)

    @property
    def reference(self) -> HistoryRun | None:
        return self.references[-1] if self.references else None

    def replay_unverified_runs(self, choice: BaselineChoice, rules: frozenset[str]) -> None:
        """Gate the runs that have no verdict under `rules`, as their own jobs would have."""
        previous = choice.baseline
        assert previous is not None
        if reference := choice.reference:
            self.references.append(reference)
            if not reference.is_verified(rules):  # a first run has nothing to drop from
                self.tested_rules[reference.id] = frozenset([ALL_RULES])
        if (
            choice.late
            and (outcome := self.assess_reference(choice.late))
            and self._is_passing(outcome)
        ):
            self.tested_rules[choice.late.id] = rules
            self.move_reference(choice.late, outcome)

        for run in choice.unverified:
            outcome = _try_assess_run(self.assess_run, run, previous, self.request)
            # A baseline's commit is submitted again when the ground truth has been replaced.
            passes = run.commit == previous.commit if outcome is None else self._is_passing(outcome)
            if passes and self.reference != previous:
                outcome = self.assess_reference(run)
            if passes and (outcome is None or self._is_passing(outcome)):
                previous = run
                self.tested_rules[run.id] = rules
                self.move_reference(run, outcome)
        self.previous = previous

    def assess_reference(self, run: HistoryRun) -> AssessmentResult | None:
        if self.reference is None:
            return None
        return _try_assess_run(
            self.assess_run, run, self.reference, self.request, _REFERENCE_CONFIDENCE
        )

    def move_reference(self, run: HistoryRun, outcome: AssessmentResult | None) -> None:
        """Make a passing run the reference if it is far better, or shares no data with the old."""
        if self.references and (outcome is None or outcome.is_large_gain):
            self.references.append(run)

    def _is_passing(self, outcome: AssessmentResult) -> bool:
        return not self.request.select_blocking_checks(_select_drops(outcome.violations))


def _try_assess_run(
    assess_run: AssessmentCallback,
    run: HistoryRun,
    baseline: HistoryRun,
    criteria: Criteria,
    confidence: float = CONFIDENCE,
) -> AssessmentResult | None:
    """Test the rules that the two runs' data allows. Return None if they have none in common."""
    try:
        return assess_run(
            run.id, baseline.id, criteria, confidence=confidence, skip_untestable=True
        )
    except InputError as error:
        if error.code not in ("different_versions", "different_images"):
            raise
        return None


def _select_drops(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.rule == "max_drop"]


@dataclass(frozen=True)
class _AcceptanceSearch:
    """Looks for an acceptance that covers a gate's violations."""

    finder: BaselineFinder
    request: GateRequest
    assess_run: AssessmentCallback
    baseline: BaselineRequest
    previous: HistoryRun | None
    violations: Sequence[Check]

    def find_acceptance(
        self, gates: Sequence[AcceptedGate], own: Acceptance | None
    ) -> Acceptance | None:
        run = self.finder.run
        own_gates = [gate for gate in gates if gate.run.id == run.id]
        if own is not None and not own_gates:
            return own  # it was accepted in advance
        for gate in own_gates:
            if self._covers_checks(gate):
                return gate.acceptance
        if not self.request.select_blocking_checks(self.violations):
            return None

        # An inherited acceptance keeps the level of the first run that had it.
        candidates: dict[str, AcceptedGate] = {}
        for gate in gates:
            if self._covers_checks(gate) and self._is_in_scope(gate.run):
                candidates.setdefault(gate.acceptance.run, gate)
        unspent = (gate for gate in candidates.values() if not self._is_expired(gate, gates))
        nearest_first = sorted(unspent, key=lambda gate: abs((gate.run.map or 0) - (run.map or 0)))
        for gate in nearest_first[:_MAX_ACCEPTANCES_TRIED]:
            is_successor = gate.run.branch == run.branch or self._is_merge_of(gate.run)
            if is_successor and self._has_no_larger_drop(gate) and self._is_at_accepted_level(gate):
                return gate.acceptance
        return None

    @property
    def _blocking_checks(self) -> Sequence[Check]:
        return self.request.select_blocking_checks(self.violations) or self.violations

    def _covers_checks(self, gate: AcceptedGate) -> bool:
        """A drop from main that was accepted says nothing of a drop from a release."""
        if _select_drops(self._blocking_checks) and not gate.baseline.is_same_baseline(
            self.baseline
        ):
            return False
        return are_checks_covered(self._blocking_checks, gate.violations)

    def _is_in_scope(self, accepted: HistoryRun) -> bool:
        """Whether the run is a later one of the accepted run's branch, or could be its merge."""
        run = self.finder.run
        if accepted.branch == run.branch:
            if run.branch is None:
                return run.commit is not None and run.commit == accepted.commit
            return accepted.commit_seen_at <= run.commit_seen_at
        return self._is_merge_target(run.branch) and not self._is_merge_target(accepted.branch)

    def _is_merge_of(self, accepted: HistoryRun) -> bool:
        if merged := self._list_merged_branches():
            return accepted.branch in merged
        return self._is_same_model(accepted)  # a squash merge has no ancestry to show

    def _is_merge_target(self, branch: str | None) -> bool:
        is_baseline_branch = branch is not None and branch == self.request.baseline
        return is_baseline_branch or self.finder.history.is_protected(branch)

    def _list_merged_branches(self) -> set[str | None]:
        """Return the other branches with runs of the commits that are new to the run's branch."""
        run, history = self.finder.run, self.finder.history
        known: set[str] = set()
        if self.previous is not None and self.previous.commit not in (None, run.commit):
            commit = self.previous.commit or ""
            recorded = history.find_ancestors([self.previous.branch or ""], [commit])
            known = {commit, *recorded.get(commit, ())}
        branches = history.find_branches(
            [each for each in self.finder.lineage if each not in known]
        )
        return {branch for branch in branches if not self._is_merge_target(branch)}

    def _is_same_model(self, accepted: HistoryRun) -> bool:
        """Whether neither run is clearly better than the other, overall or in any class."""
        run = self.finder.run
        rules = [Rule(metric=name, max_drop=0) for name in ("map", "class_ap")]
        criteria = self.request.model_copy(update={"rules": rules})
        outcomes = (
            _try_assess_run(self.assess_run, *pair, criteria)
            for pair in ((run, accepted), (accepted, run))
        )
        return all(
            outcome is not None and find_worst_verdict(outcome.violations) != "fail"
            for outcome in outcomes
        )

    def _has_no_larger_drop(self, gate: AcceptedGate) -> bool:
        """If the baseline has improved since, the accepted level is a further drop."""
        previous_id = None if self.previous is None else self.previous.id
        accepted_losses: dict[object, float] = defaultdict(float)
        for check in _select_drops(gate.violations):
            accepted_losses[check.subject] = max(accepted_losses[check.subject], check.loss)
        for check in _select_drops(
            self.assess_run(self.finder.run.id, previous_id, self.request).violations
        ):
            margin = 0.0 if check.interval is None else (check.interval[1] - check.interval[0]) / 2
            allowed = accepted_losses.get(check.subject, math.inf) + max(margin, check.limit)
            if check.loss > allowed + _JITTER:
                return False
        return True

    def _is_expired(self, gate: AcceptedGate, gates: Sequence[AcceptedGate]) -> bool:
        """Once the baseline includes an accepted drop, another such drop is a new one."""
        previous = self.previous
        if previous is None:
            return False
        holders = [
            each.run
            for each in gates
            if each.acceptance == gate.acceptance and each.run.branch == previous.branch
        ]
        if all(holder.order > previous.order for holder in holders):
            return False
        return bool(_select_drops(self._blocking_checks)) or previous.verdict in (
            "pass",
            "inconclusive",
        )

    def _is_at_accepted_level(self, gate: AcceptedGate) -> bool:
        """Whether the run passes the same rules against the accepted run."""
        run, request = self.finder.run, self.request
        outcome = _try_assess_run(self.assess_run, run, gate.run, request)
        if outcome is None or request.select_blocking_checks(_select_drops(outcome.violations)):
            return False
        bounds = {check.subject for check in self._blocking_checks if check.rule != "max_drop"}
        if not bounds:
            return True
        # The accepted value takes the place of a minimum, so any real drop from it fails.
        rules = [
            Rule.model_validate(
                rule.model_dump(include={"metric", "class_", "slice"}) | {"max_drop": 0}
            )
            for rule in request.rules
        ]
        outcome = _try_assess_run(
            self.assess_run, run, gate.run, request.model_copy(update={"rules": rules})
        )
        return outcome is not None and not any(
            check.verdict == "fail" and check.subject in bounds
            for check in _select_drops(outcome.violations)
        )
