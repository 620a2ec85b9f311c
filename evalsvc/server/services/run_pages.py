"""Builds the data of the run page and the comparison page."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from evalsvc.analysis.cases.table import count_overlap_drops
from evalsvc.analysis.scoring import ScoredClass
from evalsvc.errors import InputError
from evalsvc.evaluation.report import add_report_panels, compute_pr_curves
from evalsvc.schemas.cases import CaseQuery
from evalsvc.schemas.gate import Gate, GateRequest, RecordedGate
from evalsvc.schemas.report import PrCurves
from evalsvc.schemas.runs import Run, RunFilter, RunInfo
from evalsvc.server.services import runs
from evalsvc.server.services.gating.check_cases import build_check_queries
from evalsvc.server.services.gating.pairs import load_pair, make_finder
from evalsvc.server.services.gating.verdicts import find_or_evaluate_gate, list_gates
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import DatabaseRow


class ComparisonPage(NamedTuple):
    """The template variables of the page that compares a run with its baseline."""

    gate: Gate
    run: RunInfo
    curves: list[PrCurves]  # the baseline's, then the run's
    class_names: dict[int | str | None, str]
    classes: list[ScoredClass]
    loosened: int
    check_cases: list[CaseQuery]  # for each check, the most urgent first


def load_run_with_panels(store: Store, run_id: str, panels: Collection[str]) -> Run:
    """Return a stored run with the analyses that `panels` names added to its report."""
    row = store.runs.get_run(run_id)
    return add_report_panels(runs.read_run(store, row), runs.load_scored_run(store, row), panels)


def build_comparison_page(store: Store, run_id: str, request: GateRequest) -> ComparisonPage:
    """Compare a run with `request.baseline`. Raises `InputError` if there is no baseline run."""
    gate = find_or_evaluate_gate(store, run_id, request)
    if gate.baseline is None:
        raise InputError(
            "missing_baseline",
            f"There is no earlier run to compare with run {run_id}. "
            "Set baseline to another branch, tag, commit or run id.",
        )
    row = store.runs.get_run(run_id)
    pair = load_pair(store, run_id, gate.baseline)
    baseline_run, candidate_run = pair.baseline.scored, pair.candidate.scored
    return ComparisonPage(
        gate=gate,
        run=runs.describe_run(store, run_id),
        curves=[
            compute_pr_curves(baseline_run, "first"),
            compute_pr_curves(candidate_run, "first"),
        ],
        class_names=dict(candidate_run.classes),
        classes=candidate_run.classes,
        loosened=count_overlap_drops(baseline_run, candidate_run),
        check_cases=build_check_queries(gate, request, runs.load_scored_run(store, row), pair),
    )


class BaselineLink(NamedTuple):
    """The baseline that a run's page links to, and the reason it was selected."""

    run: RunInfo
    reason: str
    criteria: str | None = None  # the criteria of the gate that selected it, as JSON


class RunPage(NamedTuple):
    """The template variables of a run's page."""

    run: Run
    gates: list[Gate]  # failures first
    baseline: BaselineLink | None


def build_run_page(store: Store, run_id: str) -> RunPage:
    """Load a run with its recorded gates and the baseline to compare it with."""
    row = store.runs.get_run(run_id)
    failures_first = sorted(list_gates(store, run_id), key=lambda each: bool(each.gate))
    compared = filter(None, (_find_recorded_baseline(store, each) for each in failures_first))
    baseline = next(compared, None) or _find_likely_baseline(store, row)
    gates = {each.gate.message: each.gate for each in failures_first}
    return RunPage(runs.read_run(store, row), list(gates.values()), baseline)


def _find_recorded_baseline(store: Store, recorded: RecordedGate) -> BaselineLink | None:
    """Return the baseline of `recorded`, or None if it had none or that run was deleted."""
    gate = recorded.gate
    if gate.baseline is None or gate.pair is None or not store.runs.find_run(id=gate.baseline):
        return None
    criteria = GateRequest.parse(recorded.request).dump_criteria_json()
    return BaselineLink(runs.describe_run(store, gate.baseline), gate.pair.reason, criteria)


def _find_likely_baseline(store: Store, run: DatabaseRow) -> BaselineLink | None:
    """Return the baseline on a protected branch, or else on the run's own."""
    branches = store.runs.count_runs(run["dataset"], RunFilter(), by="branch")
    protected = filter(store.is_protected, [run["branch"], *branches])
    for branch in filter(None, dict.fromkeys([*protected, run["branch"]])):
        with suppress(InputError):  # the branch has no run of this series
            choice = make_finder(store, run, branch).find_baseline(branch)
            if choice.likely_baseline is not None:
                return BaselineLink(
                    runs.describe_run(store, choice.likely_baseline.id), choice.reason
                )
    return None
