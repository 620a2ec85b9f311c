"""A dataset's stored history, as plain values. The gate's decision reads nothing else."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evalsvc.schemas.gate import Acceptance, Check, Rule, Verdict
from evalsvc.schemas.options import Scoring

ALL_RULES = "*"  # in `tested_rules`: a first run, or one from before rules were tracked


def hash_drop_rules(rules: Iterable[Rule]) -> frozenset[str]:
    """Return a short hash of the value that each max_drop rule tests, whatever its limit."""
    subjects = (
        rule.model_dump_json(include={"metric", "class_", "slice"})
        for rule in rules
        if rule.max_drop is not None
    )
    return frozenset(hashlib.sha256(each.encode()).hexdigest()[:8] for each in subjects)


class HistoryRun(NamedTuple):
    """A stored run. One that is about to be submitted has an empty `id`."""

    id: str
    number: float  # the order of arrival
    branch: str | None
    commit: str | None
    commit_seen_at: float
    model: str | None
    scoring_id: str
    map: float | None = None
    verdict: Verdict | None = None  # the worst of its recorded gates
    is_accepted: bool = False  # every failure that it has is accepted
    # The max_drop rules that were tested against its own branch: their hashes, space-separated.
    tested_rules: str = ""
    is_reference: bool = False  # it is, or once was, its series' reference run on its branch

    @property
    def order(self) -> tuple[float, float]:
        """Sorts a branch's runs by commit, and a commit's runs by arrival."""
        return self.commit_seen_at, self.number

    @property
    def is_failing(self) -> bool:
        return self.verdict == "fail" and not self.is_accepted

    def is_verified(self, rules: frozenset[str]) -> bool:
        """Whether it is known not to have dropped under `rules`, or its drop was accepted."""
        if self.is_failing or not self.tested_rules:
            return False
        tested = self.tested_rules.split()
        return ALL_RULES in tested or rules.issubset(tested)


class BaselineRequest(NamedTuple):
    """The baseline that a gate asked for, and the run that it got."""

    name: str | None
    model: str | None
    run_id: str | None

    def is_same_baseline(self, other: BaselineRequest) -> bool:
        """Whether both asked for the same baseline, or got the same run."""
        is_same_run = self.run_id is not None and self.run_id == other.run_id
        return is_same_run or (self.name, self.model) == (other.name, other.model)


class AcceptedGate(NamedTuple):
    """A recorded gate whose violations were accepted, directly or by inheritance."""

    run: HistoryRun
    acceptance: Acceptance
    baseline: BaselineRequest
    violations: Sequence[Check]


@dataclass(frozen=True)
class History:
    """The part of a dataset's history that a baseline's name may refer to.

    `runs` holds, in order of arrival, at least every run with that id, tag, commit prefix or
    branch. The functions supply what is too large to load for every run.
    """

    dataset: str
    runs: Sequence[HistoryRun]
    tags: Mapping[str, Sequence[str]]  # by run id
    run_counts: Mapping[str | None, int]  # by branch, the busiest first
    is_protected: Callable[[str | None], bool]
    # Given branches and commits, returns the ancestors that those branches' runs recorded.
    find_ancestors: Callable[[Sequence[str], Sequence[str]], Mapping[str, Sequence[str]]]
    find_branches: Callable[[Sequence[str]], set[str | None]]  # those with runs of these commits
    get_scoring: Callable[[str], Scoring]  # by scoring id


def summarize_gates(
    gates: Iterable[tuple[Verdict, Acceptance | None]], current: Acceptance | None
) -> tuple[Verdict | None, Acceptance | None]:
    """Return a run's verdict and acceptance from those of its recorded gates, the oldest first.

    The verdict is the worst. A run has no acceptance while any failure lacks one. `current` is its
    acceptance so far, which may have been given before any gate.
    """
    gates = list(gates)
    verdicts = {verdict for verdict, _ in gates}
    severity: list[Verdict] = ["fail", "inconclusive", "pass"]
    worst = next((verdict for verdict in severity if verdict in verdicts), None)
    if ("fail", None) in gates:
        return worst, None
    return worst, next((each for _, each in reversed(gates) if each is not None), current)
