"""Which runs a gate compares with. docs/gate.md states the rules."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from evalsvc import limits
from evalsvc.engine.protocols.registry import format_scoring
from evalsvc.errors import InputError, format_count, format_examples, quote_value
from evalsvc.gate.history import ALL_RULES, History, HistoryRun
from evalsvc.gate.pairing import format_scoring_changes
from evalsvc.schemas.runs import PULL_REQUEST_PREFIX

_MAX_LISTED = 30
_RECENT_RUNS = 10  # their rules are taken to be those of the next gate


class BaselineChoice(NamedTuple):
    """The runs to compare with, and why."""

    baseline: HistoryRun | None  # None only where max_drop rules may be skipped
    reason: str
    # The rest applies only to a run that is gated against its own branch and series.
    is_own_branch: bool = False
    reference: HistoryRun | None = None
    # Later runs with no verdict on a drop, the oldest first. Each is a baseline if it would pass.
    unverified: Sequence[HistoryRun] = ()
    late: HistoryRun | None = (
        None  # the best such run that arrived after the baseline but precedes it
    )

    @property
    def likely_baseline(self) -> HistoryRun | None:
        """The baseline, supposing that every unverified run would pass."""
        return self.unverified[-1] if self.unverified else self.baseline


@dataclass(frozen=True)
class BaselineFinder:
    """Finds the baseline of `run`, whose own record of its `ancestors` has the nearest first."""

    history: History
    run: HistoryRun
    ancestors: Sequence[str]
    rules: frozenset[str] = frozenset()  # the hashes of the max_drop rules that are to be tested

    def find_baseline(self, name: str, baseline_model: str | None = None) -> BaselineChoice:
        """Resolve `name`: a run's id, a tag, a commit or a branch.

        The submit token can create a branch of any name, so tags and hashes take precedence.
        Raises `InputError` if there is no such baseline, or more than one.
        """
        history, run = self.history, self.run
        if named := next((each for each in history.runs if each.id == name), None):
            return BaselineChoice(named, "It was named by its id.")
        # An empty baseline_model means the unnamed model.
        model = run.model if baseline_model is None else baseline_model or None
        tagged_ids = {run_id for run_id, tags in history.tags.items() if name in tags}
        if tagged := [each for each in history.runs if each.id in tagged_ids]:
            in_series = self._select_series(tagged, model, f"The tag {quote_value(name)}")
            return BaselineChoice(in_series[-1], f"It has the tag {name}.")

        is_branch = name in history.run_counts or name == run.branch
        may_be_commit = (is_commit_hash(name) or not is_branch) and not history.is_protected(name)
        if may_be_commit and (at_commit := self._select_commit(name)):
            in_series = self._select_series(at_commit, model, f"The commit {quote_value(name)}")
            return BaselineChoice(_select_canonical_run(in_series), "Its commit was named.")
        if is_branch:
            return self._find_branch_baseline(name, model, may_cross_models=baseline_model is None)
        if sum(history.run_counts.values()) <= bool(run.id):
            return BaselineChoice(None, "The dataset has no other run.")
        own_count = {run.branch: bool(run.id)}
        names = (
            each for each, count in history.run_counts.items() if count > own_count.get(each, 0)
        )
        branches = format_examples(filter(None, names), _MAX_LISTED)
        tags = format_examples(
            sorted({tag for each in history.tags.values() for tag in each}), _MAX_LISTED
        )
        raise InputError(
            "missing_baseline",
            f"{quote_value(name)} is not a run, a tag, a branch or a commit of {history.dataset}. "
            f"Branches: {branches}. Tags: {tags}.",
        )

    @cached_property
    def lineage(self) -> list[str]:
        """The run's commit and the ancestors that it recorded, the nearest first."""
        return [self.run.commit, *self.ancestors] if self.run.commit else list(self.ancestors)

    def _select_commit(self, name: str) -> list[HistoryRun]:
        """Runs that only the write token could store come first, and then an exact match."""
        runs = [
            run
            for run in self.history.runs
            if run.id != self.run.id
            and (
                run.commit == name or (is_commit_hash(name) and (run.commit or "").startswith(name))
            )
        ]
        runs = [run for run in runs if self.history.is_protected(run.branch)] or runs
        runs = [run for run in runs if run.commit == name] or runs
        commits = sorted({run.commit or "" for run in runs})
        if not all(commits[-1].startswith(commit) for commit in commits):
            detail = (
                f"{quote_value(name)} is a prefix of several commits: {format_examples(commits)}."
            )
            raise InputError("ambiguous_baseline", detail)
        return runs

    def _select_series(
        self, runs: Sequence[HistoryRun], model: str | None, subject: str
    ) -> list[HistoryRun]:
        series = model, self.run.scoring_id
        if in_series := [run for run in runs if (run.model, run.scoring_id) == series]:
            return in_series
        raise self._make_missing_series_error(runs, model, subject)

    def _make_missing_series_error(
        self, runs: Sequence[HistoryRun], model: str | None, subject: str
    ) -> InputError:
        get_scoring = self.history.get_scoring
        series = dict.fromkeys((run.model, run.scoring_id) for run in reversed(runs))
        labels = [
            f"{_format_model(each)} as {format_scoring(get_scoring(scoring_id))}"
            for each, scoring_id in list(series)[:_MAX_LISTED]
        ]
        detail = (
            f"{subject} has no run of {_format_model(model)} with this run's scoring options. "
            f"It has: {'; '.join(labels) or 'no other run'}."
        )
        other_scorings = [get_scoring(scoring_id) for each, scoring_id in series if each == model]
        if not other_scorings:
            advice = "To compare with another model, give baseline_model."
            return InputError("missing_baseline", f"{detail} {advice}")
        own = get_scoring(self.run.scoring_id)
        changes = min((format_scoring_changes(own, each) for each in other_scorings), key=len)
        return InputError(
            "missing_baseline",
            f"{detail} The difference: {changes}. To keep this change, first submit the baseline's "
            "predictions with the same options, on their branch and commit. Otherwise revert it.",
        )

    def _find_branch_baseline(
        self, branch: str, model: str | None, *, may_cross_models: bool
    ) -> BaselineChoice:
        others = [
            run for run in self.history.runs if run.branch == branch and run.id != self.run.id
        ]
        same_scoring = [run for run in others if run.scoring_id == self.run.scoring_id]
        series = [run for run in same_scoring if run.model == model]
        if self.run.branch != branch:
            # A pull request answers only for its own change, so its base's verdict is irrelevant.
            if series:
                runs, description = self._find_base_commit_runs(branch, series)
                return BaselineChoice(
                    _select_last_passing_run(runs), f"It is the run of {description}"
                )
            if may_cross_models and same_scoring and all(run.model != model for run in others):
                return self._find_only_model(branch, same_scoring)
        elif model == self.run.model:
            return self.find_baseline_in_same_series(branch, series)
        elif passing := [
            run for run in self._list_earlier_runs(branch, series) if not run.is_failing
        ]:
            return BaselineChoice(passing[0], f"It is that model's last passing run on {branch}.")
        raise self._make_missing_series_error(others, model, f"The branch {quote_value(branch)}")

    def _find_base_commit_runs(
        self, branch: str, runs: Sequence[HistoryRun]
    ) -> tuple[list[HistoryRun], str]:
        """Return the runs of the commit that a pull request started from, and its description."""
        by_commit = _group_by_commit(runs)
        for commit in self.walk_ancestors(branch):
            if commit in by_commit:
                return by_commit[commit], f"the nearest ancestor on {branch}."
        cause = "no known ancestor has one there" if self.ancestors else "no ancestors were given"
        description = (
            f"the newest commit on {branch}, since {cause}. It may be newer than this run's base."
        )
        if self.ancestors:
            description += " If the job's clone is shallow, fetch more history."
        return max(by_commit.values(), key=_get_commit_order), description

    def _find_only_model(self, branch: str, runs: Sequence[HistoryRun]) -> BaselineChoice:
        base_runs, description = self._find_base_commit_runs(branch, runs)
        models = list(dict.fromkeys(run.model for run in base_runs))
        cause = f"{branch} has no run of {_format_model(self.run.model)}"
        if len(models) > 1:
            raise InputError(
                "ambiguous_baseline",
                f"{cause}, and the base commit has runs of several: "
                f"{format_examples(models, _MAX_LISTED)}. Name one as baseline_model.",
            )
        return BaselineChoice(
            _select_last_passing_run(base_runs),
            f"{cause}, so this is the only model of {description}",
        )

    def find_baseline_in_same_series(
        self, branch: str, series: Sequence[HistoryRun]
    ) -> BaselineChoice:
        """Choose the baseline and the reference among `series`, the other runs on `branch`."""
        run = self.run
        own_commit = [each for each in series if run.commit and each.commit == run.commit]
        attempts = [each for each in reversed(own_commit) if each.number < run.number]
        # New weights at a commit are compared with its earlier runs. A plain retry is not.
        earlier = [each for each in attempts if each.map != run.map]
        earlier += self._list_earlier_runs(
            branch, [each for each in series if each not in own_commit]
        )
        earlier = earlier or attempts
        if not earlier:
            return BaselineChoice(None, f"This is the series' first run on {branch}.")

        first = min(earlier, key=lambda each: each.order)
        # The first run can fail a minimum, but it has not dropped, so it can still be a baseline.
        usable_first = (
            None if first.is_failing and first.tested_rules not in ("", ALL_RULES) else first
        )
        verified = (each for each in earlier if each.is_verified(self.rules))
        baseline = next(verified, usable_first)
        if baseline is None:
            run_ids = format_examples((each.id for each in earlier if each.is_failing), _MAX_LISTED)
            raise InputError(
                "missing_baseline",
                f"The earlier runs of this series on {quote_value(branch)} failed, and their "
                f"baseline was deleted: {run_ids}. Accept one, to make it the baseline.",
            )

        references = (
            each for each in earlier if each.is_reference and each.is_verified(self.rules)
        )
        reference = next(references, None)
        # An upgraded store's reference starts late, and earlier runs have none.
        if reference is None and not any(
            each.is_reference and each.is_verified(self.rules) for each in [run, *series]
        ):
            reference = usable_first or baseline

        later = earlier[: earlier.index(baseline)]
        reason = f"It is the last run on {branch} that did not fail"
        if failed_commits := {each.commit or each.id for each in later if each.is_failing}:
            reason += f", skipping {format_count(len(failed_commits), 'commit')} that failed"
        unverified = _select_unverified_runs(
            [each for each in later if not each.is_failing], baseline
        )
        late = [
            each
            for each in takewhile(lambda each: each != reference, earlier[len(later) :])
            if each.number > baseline.number
            and not each.is_failing
            and not each.is_verified(self.rules)
        ]
        best_late = max(late, key=_get_map, default=None)
        return BaselineChoice(baseline, f"{reason}.", True, reference, unverified, best_late)

    def _list_earlier_runs(self, branch: str, runs: Sequence[HistoryRun]) -> list[HistoryRun]:
        """The ancestors' runs, the nearest first, and then the others that the branch saw first."""
        by_commit = _group_by_commit(runs)
        commits = [by_commit.pop(each) for each in self.walk_ancestors(branch) if each in by_commit]
        seen_before = (
            each for each in by_commit.values() if _get_commit_order(each) < self.run.order
        )
        commits += sorted(seen_before, key=_get_commit_order, reverse=True)
        return [run for commit_runs in commits for run in reversed(commit_runs)]

    def walk_ancestors(self, branch: str) -> Iterator[str]:
        """Yield the lineage. A shallow clone knows few ancestors, but their runs know more."""
        branches = [branch, self.run.branch or branch]
        commits = self.lineage
        seen: set[str] = set()
        while commits and len(seen) < limits.ANCESTORS:
            commits = [name for name in dict.fromkeys(commits) if name not in seen]
            yield from commits
            seen.update(commits)
            recorded = self.history.find_ancestors(branches, commits)
            commits = [ancestor for name in commits for ancestor in recorded.get(name, ())]


def list_required_runs(history: History, series: Sequence[HistoryRun]) -> set[str]:
    """Return the ids of the runs that gates on a branch still need, given one series' runs on it.

    These are the references, and whatever the next commit or an unfinished one is compared with.
    """
    ordered = sorted(series, key=lambda run: run.order)
    last = ordered[-1]
    recent_rules = (rule for run in ordered[-_RECENT_RUNS:] for rule in run.tested_rules.split())
    rules = frozenset(recent_rules) - {ALL_RULES}
    required = {run.id for run in series if run.is_reference}

    upcoming = HistoryRun("", math.inf, last.branch, None, math.inf, last.model, last.scoring_id)
    for run in [upcoming] if last.is_verified(rules) else [upcoming, last]:
        finder = BaselineFinder(history, run, [], rules)
        try:
            choice = finder.find_baseline_in_same_series(
                run.branch or "", [each for each in series if each is not run]
            )
        except InputError:
            return {each.id for each in series}  # one of them is still to be accepted
        compared = [choice.baseline, choice.reference, choice.late, *choice.unverified]
        required.update(each.id for each in compared if each is not None)

    # A run that was never gated is the baseline of whichever run follows it, if it is the best yet.
    best_map = -math.inf
    for run in reversed(list(takewhile(lambda run: not run.is_verified(rules), reversed(ordered)))):
        if not run.is_failing and _get_map(run) > best_map:
            best_map = _get_map(run)
            required.add(run.id)
    return required


def is_commit_hash(name: str) -> bool:
    """Whether `name` may be a commit's hash, or a prefix of one."""
    return re.fullmatch("[0-9a-f]{7,}", name) is not None


def _get_map(run: HistoryRun) -> float:
    return run.map or 0


def _select_unverified_runs(runs: Sequence[HistoryRun], baseline: HistoryRun) -> list[HistoryRun]:
    """Choose among `runs`, which has the nearest first, since each costs a comparison.

    The choice is a resubmission of the baseline's commit, the best run and the nearest.
    """
    if not runs:
        return []
    resubmissions = [run for run in runs if run.commit and run.commit == baseline.commit]
    return list(dict.fromkeys([*resubmissions[:1], max(runs, key=_get_map), runs[0]]))


def _group_by_commit(runs: Sequence[HistoryRun]) -> dict[str, list[HistoryRun]]:
    """A run without a commit is a group of its own."""
    by_commit = defaultdict(list)
    for run in runs:
        by_commit[run.commit or run.id].append(run)
    return by_commit


def _get_commit_order(runs: Sequence[HistoryRun]) -> tuple[float, float]:
    return runs[0].order if len(runs) == 1 else min(run.order for run in runs)


def _select_canonical_run(runs: Sequence[HistoryRun]) -> HistoryRun:
    """Other branches may try new weights at a commit. It belongs to the first that built it."""
    on_branches = [run for run in runs if not (run.branch or "").startswith(PULL_REQUEST_PREFIX)]
    runs = on_branches or runs
    return _select_last_passing_run([run for run in runs if run.branch == runs[0].branch])


def _select_last_passing_run(runs: Sequence[HistoryRun]) -> HistoryRun:
    """Return the last of a commit's runs that is not failing, or else its last."""
    return next((run for run in reversed(runs) if not run.is_failing), runs[-1])


def _format_model(model: str | None) -> str:
    return "the unnamed model" if model is None else f"the model {quote_value(model)}"
