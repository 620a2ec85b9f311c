"""Stored runs as the gate sees them: their history, and their predictions in pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from evalsvc.errors import InputError
from evalsvc.gate.baselines import BaselineFinder, is_commit_hash, list_required_runs
from evalsvc.gate.history import History, HistoryRun, hash_drop_rules
from evalsvc.gate.pairing import (
    GateRun,
    RunPair,
    format_scoring_changes,
    pair_runs,
    select_analysis_options,
)
from evalsvc.schemas.gate import Rule
from evalsvc.schemas.options import Options, Scoring
from evalsvc.schemas.runs import RunFilter
from evalsvc.server.services import datasets, runs
from evalsvc.server.services.series import parse_run_scoring
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import DatabaseRow


def load_history(
    store: Store, dataset: str, baseline_name: str | None, known: dict[str, Scoring] | None = None
) -> History:
    """Load the runs that `baseline_name` may refer to.

    `known` has, by scoring id, the scoring of a run that is not stored yet.
    """

    def get_scoring(scoring_id: str) -> Scoring:
        if known and scoring_id in known:
            return known[scoring_id]
        run = store.runs.find_run(dataset=dataset, scoring_id=scoring_id)
        assert run is not None
        return parse_run_scoring(run)

    is_commit_prefix = is_commit_hash(baseline_name or "")
    return History(
        dataset=dataset,
        runs=store.runs.list_history(dataset, baseline_name, is_commit_prefix=is_commit_prefix),
        tags=store.runs.get_tags_by_run(dataset),
        run_counts=store.runs.count_runs(dataset, RunFilter(), by="branch"),
        is_protected=store.is_protected,
        find_ancestors=partial(store.runs.get_ancestors, dataset),
        find_branches=partial(store.gates.list_branches, dataset),
        get_scoring=get_scoring,
    )


def make_finder(
    store: Store, run: DatabaseRow, baseline_name: str | None, rules: Sequence[Rule] = ()
) -> BaselineFinder:
    """Load what it takes to resolve `baseline_name` for a stored run, under `rules`."""
    computed = {"map": run["summary"].get("map"), "is_accepted": run["acceptance"] is not None}
    history_run = HistoryRun._make({**run, **computed}[name] for name in HistoryRun._fields)
    history = load_history(store, run["dataset"], baseline_name)
    return BaselineFinder(history, history_run, run["ancestors"], hash_drop_rules(rules))


def find_required_runs(store: Store, dataset: str) -> list[str]:
    """Return the runs that gates need on each branch that is protected or has been a baseline."""
    datasets.check_dataset_exists(store, dataset)
    baseline_names = store.gates.list_baseline_names(dataset)
    required: set[str] = set()
    for branch in store.runs.count_runs(dataset, RunFilter(), by="branch"):
        if branch is None or not (store.is_protected(branch) or branch in baseline_names):
            continue
        history = load_history(store, dataset, branch)
        by_series: dict[tuple[str | None, str], list[HistoryRun]] = {}
        for run in history.runs:
            if run.branch == branch:
                by_series.setdefault((run.model, run.scoring_id), []).append(run)
        for series in by_series.values():
            required |= list_required_runs(history, series)
    return sorted(required)


@dataclass
class PairLoader:
    """Loads runs for one gate, each once. `options` are those of the run being gated."""

    store: Store
    options: Options

    def __post_init__(self) -> None:
        self._runs: dict[str, tuple[DatabaseRow, GateRun]] = {}

    def load_run(self, run_id: str) -> GateRun:
        """Return the run, scored on its own version."""
        return self._load_cached_run(run_id)[1]

    def load_pair(self, run_id: str, baseline_id: str) -> RunPair:
        """Return both runs, scored on the same objects. Raises `InputError` if they cannot be."""
        run_row, run = self._load_cached_run(run_id)
        baseline_row, baseline = self._load_cached_run(baseline_id)
        require_same_scoring(run_row["dataset"], parse_run_scoring(run_row), baseline_row)
        versions = run_row["version"], baseline_row["version"]
        return pair_runs(
            baseline, run, find_newer_version(self.store, run_row["dataset"], *versions)
        )

    def _load_cached_run(self, run_id: str) -> tuple[DatabaseRow, GateRun]:
        if run_id not in self._runs:
            row = self.store.runs.get_run(run_id)
            report = runs.read_run(self.store, row)
            run = GateRun(
                scored=runs.load_scored_run(self.store, row),
                ground_truth=runs.load_run_ground_truth(self.store, row),
                version=row["version"],
                options=report.options,
                findings=report.findings,
                declared_options=row["declared_options"],
                analysis_options=select_analysis_options(report.options, self.options),
            )
            self._runs[run_id] = row, run
        return self._runs[run_id]


def load_pair(store: Store, run_id: str, baseline_id: str) -> RunPair:
    """Load two stored runs, scored on the same objects. Raises `InputError` if they cannot be."""
    return PairLoader(store, runs.get_run(store, run_id).options).load_pair(run_id, baseline_id)


def find_newer_version(store: Store, dataset: str, *versions: str) -> str:
    """Return the newest of `versions`. Pushing an older one again makes it the newest."""
    if len(set(versions)) == 1:
        return versions[0]
    current = store.catalog.get_version(dataset)["version"]
    rows = [store.catalog.get_version(dataset, each) for each in versions]
    return str(max(rows, key=lambda row: (row["version"] == current, row["created_at"]))["version"])


def require_same_scoring(dataset: str, scoring: Scoring, baseline: DatabaseRow) -> None:
    """Raise `InputError` unless `baseline` is of `dataset` and has these scoring options."""
    if dataset != baseline["dataset"]:
        raise InputError(
            "different_versions",
            f"The run is on the dataset {dataset}, but the baseline {baseline['id']} is on "
            f"{baseline['dataset']}.",
        )
    if changes := format_scoring_changes(scoring, parse_run_scoring(baseline)):
        raise InputError(
            "different_options",
            f"The run and the baseline {baseline['id']} were scored differently: {changes}. "
            "Submit the baseline's predictions again with this run's options.",
        )
