"""Gating a stored run, recording the gate, and accepting a drop."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from evalsvc.analysis.scoring import score_run
from evalsvc.engine.columns import Detections
from evalsvc.engine.protocols.registry import resolve_scoring
from evalsvc.errors import InputError, format_count, format_examples
from evalsvc.gate.baselines import BaselineFinder
from evalsvc.gate.decision import Decision, choose_baseline, decide_gate
from evalsvc.gate.history import HistoryRun, hash_drop_rules
from evalsvc.gate.pairing import (
    GateRun,
    find_misinterpretation,
    find_undeclared_differences,
    format_undeclared_differences,
    require_common_data,
    select_analysis_options,
)
from evalsvc.gate.verdict import Assessment
from evalsvc.loading.subsets import resolve_subset
from evalsvc.loading.version_mapping import map_between_versions
from evalsvc.runtime.encoding import format_field_value
from evalsvc.schemas.gate import (
    Acceptance,
    Criteria,
    Gate,
    GateRequest,
    LeftOut,
    Pair,
    RecordedGate,
)
from evalsvc.schemas.options import Options
from evalsvc.schemas.report import Finding
from evalsvc.schemas.runs import RunInfo, RunOptions
from evalsvc.server.services import datasets, runs, series
from evalsvc.server.services.gating import pairs
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import DatabaseRow

type MaySubmitTo = Callable[[str | None], bool]  # takes a branch


def gate_run(store: Store, run_id: str, request: GateRequest, may_submit_to: MaySubmitTo) -> Gate:
    """Gate a run, and record that if the caller may submit to the run's branch."""
    run = store.runs.get_run(run_id)
    gate, decision = _evaluate_gate(store, run, request)
    if may_submit_to(run["branch"]):
        store.gates.record_gate(run, request, gate, decision)
    return gate.with_acceptance(decision.acceptance)


def find_or_evaluate_gate(store: Store, run_id: str, request: GateRequest) -> Gate:
    """Return the recorded gate with these rules and this baseline, or else an unrecorded one."""
    run = store.runs.get_run(run_id)
    for recorded in reversed(list_gates(store, run_id)):
        gate = recorded.gate
        has_same_rules = _select_criteria(recorded.request) == _select_criteria(
            request.model_dump()
        )
        if (
            has_same_rules
            and gate.baseline == request.baseline
            and _is_gate_up_to_date(store, run, gate)
        ):
            return gate
    return gate_run(store, run_id, request, may_submit_to=lambda _: False)


def list_gates(store: Store, run_id: str) -> list[RecordedGate]:
    """Return a run's recorded gates, the oldest first."""
    store.runs.get_run(run_id)  # raises if there is no such run
    return [
        RecordedGate(
            created_at=row["created_at"],
            request=GateRequest.model_validate_json(row["request"]).model_dump(),
            gate=Gate.model_validate_json(row["gate"]).with_acceptance(
                row["acceptance"] and Acceptance(**row["acceptance"])
            ),
        )
        for row in store.gates.list_run_gates(run_id)
    ]


def accept_run(store: Store, run_id: str, reason: str) -> RunInfo:
    """Accept the run's recorded failures for `reason`, and return its new status."""
    acceptance = Acceptance(reason=reason.strip(), accepted_at=datetime.now(UTC), run=run_id)
    store.gates.accept_run(store.runs.get_run(run_id), acceptance)
    return runs.describe_run(store, run_id)


def check_gate(store: Store, dataset: str, options: RunOptions, request: GateRequest) -> None:
    """Raise what gating a run with these options would raise, before the run is stored."""
    version = store.catalog.get_version(dataset, options.version)
    ground_truth = datasets.load_ground_truth(store, version)
    scoring = resolve_scoring(options)
    no_detections = Detections.make_empty(ground_truth.load_shapes(options.iou_type).annotations)
    subset = resolve_subset(ground_truth, scoring, ground_truth.full_subset.images)
    applied = options.select_options(Options)
    empty_run = GateRun(
        scored=score_run(ground_truth, no_detections, scoring, subset),
        ground_truth=ground_truth,
        version=version["version"],
        options=applied,
        findings=[],
        declared_options=(),
        analysis_options=select_analysis_options(applied, applied),
    )
    Assessment(empty_run, None, request).build_gate()

    run = HistoryRun(
        id="",
        number=math.inf,
        branch=options.branch,
        commit=options.commit,
        commit_seen_at=runs.compute_commit_timestamp(store, dataset, options, time.time()),
        model=options.model,
        scoring_id=series.compute_scoring_id(series.serialize_scoring(options)),
    )
    history = pairs.load_history(store, dataset, request.baseline, {run.scoring_id: scoring})
    finder = BaselineFinder(history, run, options.ancestors or [], hash_drop_rules(request.rules))
    choice = choose_baseline(finder, request)
    if choice.likely_baseline is None:
        return
    baseline = store.runs.get_run(choice.likely_baseline.id)
    pairs.require_same_scoring(dataset, scoring, baseline)
    versions = version["version"], baseline["version"]
    if len(set(versions)) > 1:
        old = runs.load_run_ground_truth(store, baseline)
        mapping = map_between_versions(old, ground_truth, class_agnostic=scoring.class_agnostic)
        require_common_data(mapping.shared, *versions)


def _evaluate_gate(store: Store, run: DatabaseRow, request: GateRequest) -> tuple[Gate, Decision]:
    loader = pairs.PairLoader(store, runs.read_run(store, run).options)
    assessments: dict[object, Assessment] = {}

    def assess_run(
        run_id: str, baseline_id: str | None, criteria: Criteria, **settings: Any
    ) -> Assessment:
        key = run_id, baseline_id, criteria.model_dump_json(), *settings.items()
        if key not in assessments:
            pair = None if baseline_id is None else loader.load_pair(run_id, baseline_id)
            assessments[key] = Assessment(loader.load_run(run_id), pair, criteria, **settings)
        return assessments[key]

    finder = pairs.make_finder(store, run, request.baseline, request.rules)
    own_acceptance = run["acceptance"] and Acceptance(**run["acceptance"])
    decision = decide_gate(
        finder, request, assess_run, store.gates.list_accepted_gates(run), own_acceptance
    )

    baseline = None if decision.baseline is None else store.runs.get_run(decision.baseline.id)
    version = run["version"]
    if baseline is not None:
        _require_same_interpretation(loader, run["id"], baseline["id"])
        version = pairs.find_newer_version(store, run["dataset"], version, baseline["version"])
    baseline_id = None if baseline is None else baseline["id"]
    gate = decision.outcome.build_gate()
    gate.run = run["id"]
    gate.baseline = baseline_id
    gate.reference = None if decision.reference is None else decision.reference.id
    gate.message += _format_comparisons(decision, gate)
    gate.pair = Pair(
        dataset=_format_dataset(run, version, gate.left_out),
        version=version,
        run=_format_run(run),
        baseline=None if baseline is None else _format_run(baseline),
        reason=decision.reason,
    )
    if baseline is not None and run["commit"] is None and run["branch"] == request.baseline:
        message = "The run has no commit, so a retry cannot be distinguished from a later change."
        gate.findings.append(Finding(code="no_commit", message=message))
    return gate, decision


def _require_same_interpretation(loader: pairs.PairLoader, run_id: str, baseline_id: str) -> None:
    run, baseline = loader.load_run(run_id), loader.load_run(baseline_id)
    if finding := find_misinterpretation(baseline, baseline.declared_options):
        fields = " and ".join(
            f"{key}={format_field_value(value)}" for key, value in (finding.fix or {}).items()
        )
        raise InputError(
            "misread_baseline",
            f"The baseline {baseline_id} was submitted with an option that does not match its "
            f"predictions, so any model would pass against it. Submit them again with {fields}, "
            f"on the same branch and commit. Its finding: {finding.message}",
        )
    if names := find_undeclared_differences(baseline, run):
        detail = format_undeclared_differences(names, baseline, run)
        fix = {name: getattr(baseline.options, name) for name in names}
        advice = f"Submit the run again with {' and '.join(names)} declared."
        raise InputError("different_interpretations", f"{detail} {advice}", fix)


def _is_gate_up_to_date(store: Store, run: DatabaseRow, gate: Gate) -> bool:
    """After a push, a recorded gate's counts may differ from the galleries that they link to."""
    if gate.baseline is None or gate.pair is None:
        return True
    versions = run["version"], store.runs.get_run(gate.baseline)["version"]
    return gate.pair.version == pairs.find_newer_version(store, run["dataset"], *versions)


def _select_criteria(request: dict[str, object]) -> dict[str, object]:
    return {name: request[name] for name in Criteria.model_fields}


def _format_comparisons(decision: Decision, gate: Gate) -> str:
    """On a run's own branch, say which comparison found the drop, and since which commit."""
    drops = {check.key for check in gate.checks if check.is_violation and check.rule == "max_drop"}
    if gate.run not in decision.tested_rules or decision.baseline is None:
        return ""
    text = ""
    if drops:
        role = "reference" if decision.baseline == decision.reference else "last passing"
        text += f" That is since {_format_commit(decision.baseline)}, the {role} run."
    further = {
        check.title
        for check in decision.violations
        if check.verdict == "fail" and check.rule == "max_drop" and check.key not in drops
    }
    if further and decision.reference is not None:
        text += (
            f" Since {_format_commit(decision.reference)}, the reference run, these fail too: "
            f"{format_examples(sorted(further))}."
        )
    return text


def _format_commit(run: HistoryRun) -> str:
    return f"commit {run.commit[:12]}" if run.commit else f"run {run.id}"


def _format_dataset(run: DatabaseRow, version: str, left_out: LeftOut | None) -> str:
    text = f"{run['dataset']}, version {version}, as {series.format_run_scoring(run)}."
    if left_out is None:
        return text
    images = format_count(left_out.images, "image")
    classes = format_count(left_out.classes, "class")
    return (
        f"{text} The runs were stored on different labels or images, so both were scored again. "
        f"Not compared: {images} and {classes}."
    )


def _format_run(run: DatabaseRow) -> str:
    model = f"model {run['model']}" if run["model"] else "unnamed model"
    branch = f"branch {run['branch']}" if run["branch"] else "no branch"
    commit = f"commit {run['commit'][:12]}" if run["commit"] else "no commit"
    return f"{model}, {branch}, {commit} (run {run['id']})"
