"""Gating one predictions file against another, with no server."""

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from evalsvc.diagnosis.interpretation import format_fix
from evalsvc.engine.protocols.registry import format_scoring
from evalsvc.errors import InputError, format_count
from evalsvc.evaluation.inputs import (
    GroundTruthInput,
    LoadedPredictions,
    PredictionsInput,
    to_ground_truth,
)
from evalsvc.evaluation.pipeline import ProgressCallback, ignore_progress, run_evaluation
from evalsvc.gate.bootstrap import MetricSelector, compute_metric_values
from evalsvc.gate.pairing import (
    MISMATCH_CODES,
    GateRun,
    find_misinterpretation,
    find_undeclared_differences,
    format_undeclared_differences,
    pair_runs,
    select_analysis_options,
)
from evalsvc.gate.verdict import Assessment
from evalsvc.schemas.gate import Criteria, Gate, Pair
from evalsvc.schemas.options import (
    ComparisonSideOptions,
    GroundTruthOptions,
    Options,
    PredictionOptions,
)
from evalsvc.structures.ground_truth import GroundTruth

_MIN_GAIN_OF_DEFAULTS = 0.02  # of mAP


class ComparisonSide(NamedTuple):
    """The baseline or the candidate, with the options that apply to it alone."""

    role: str
    predictions: PredictionsInput
    options: ComparisonSideOptions

    def nest_fix(self, fix: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return `fix` as keywords of `compare` that leave the other side as it is."""
        fix = fix or {}
        own = {
            name: value for name, value in fix.items() if name in ComparisonSideOptions.model_fields
        }
        shared = {name: value for name, value in fix.items() if name not in own}
        return shared | (
            {f"{self.role}_options": self.options.get_declared_values() | own} if own else {}
        )


def compare_files(
    ground_truth: GroundTruthInput,
    baseline: ComparisonSide,
    candidate: ComparisonSide,
    options: Options,
    criteria: Criteria,
    progress: ProgressCallback = ignore_progress,
) -> Gate:
    """Gate `candidate` against `baseline`.

    Raises `InputError` if either cannot be scored, or if the two are not interpreted alike.
    """
    progress("Reading")
    loaded = to_ground_truth(ground_truth, options.select_options(GroundTruthOptions))
    candidate_options = options.model_copy(update=candidate.options.get_declared_values())
    runs = []
    errors = []
    for side in (baseline, candidate):
        try:
            runs.append(_evaluate_side(loaded, side, options, candidate_options, progress))
        except InputError as error:
            errors.append((side, error))
    if errors:
        raise _merge_errors(errors)
    old, new = runs
    _require_matching_baseline(old, baseline, options)
    _require_same_interpretation(old, new, candidate)

    progress("Resampling")
    pair = pair_runs(old, new)
    gate = Assessment(new, pair, criteria).build_gate()
    reason = "It was given."
    if pair.left_out and pair.left_out.images:
        reason = (
            f"Not compared: {format_count(pair.left_out.images, 'image')} that it does not cover."
        )
    gate.pair = Pair(
        dataset=f"{_get_name(ground_truth)}, as {format_scoring(new.scored.scoring)}.",
        run=_get_name(candidate.predictions),
        baseline=_get_name(baseline.predictions),
        reason=reason,
    )
    return gate


def _evaluate_side(
    ground_truth: GroundTruth,
    side: ComparisonSide,
    shared_options: Options,
    candidate_options: Options,
    progress: ProgressCallback,
) -> GateRun:
    options = shared_options.model_copy(update=side.options.get_declared_values())
    scored, report = run_evaluation(ground_truth, side.predictions, options, progress)
    declared = set(options.select_options(PredictionOptions).get_declared_values())
    if isinstance(side.predictions, LoadedPredictions):
        declared.update(side.predictions.interpretation.declared.get_declared_values())
    return GateRun(
        scored=scored,
        ground_truth=ground_truth,
        version=None,
        options=report.options,
        findings=report.findings,
        declared_options=declared,
        analysis_options=select_analysis_options(options, candidate_options),
    )


def _merge_errors(errors: list[tuple[ComparisonSide, InputError]]) -> InputError:
    """A fix is shared only if both sides need it. Otherwise it would misinterpret the other."""
    first = errors[0][1]
    if len(errors) == 2 and (first.code, first.fix) == (errors[1][1].code, errors[1][1].fix):
        detail = f"In the baseline, and likewise in the candidate: {first.detail}"
        return type(first)(first.code, detail, first.fix)
    detail = " ".join(f"In the {side.role}: {error.detail}" for side, error in errors)
    fix = {key: value for side, error in errors for key, value in side.nest_fix(error.fix).items()}
    if any(key.endswith("_options") for key in fix):
        detail += " Give each option for that side alone."
    return type(first)(first.code, detail, fix or None)


def _require_matching_baseline(
    run: GateRun, baseline: ComparisonSide, shared_options: Options
) -> None:
    """Raise if an option that was given for both sides lowers the baseline's score."""
    # An option that was given for the baseline alone is deliberate.
    shared_names = (
        shared_options.get_declared_values().keys() - baseline.options.get_declared_values().keys()
    )
    fix = None
    if finding := find_misinterpretation(run, shared_names):
        fix = finding.fix
    elif any(each.code in MISMATCH_CODES for each in run.findings):
        fix = _try_default_options(run, baseline, shared_options, shared_names)
    if fix:
        given = format_fix({name: getattr(run.options, name) for name in shared_names & fix.keys()})
        raise InputError(
            "misread_baseline",
            f"{given} applies to both files but does not match the baseline, so any model would "
            f"pass against it. Give the baseline alone {format_fix(fix)}.",
            baseline.nest_fix(fix),
        )


def _try_default_options(
    run: GateRun, baseline: ComparisonSide, shared_options: Options, shared_names: Collection[str]
) -> dict[str, Any] | None:
    """Return the default values of the shared options, if the baseline scores better with them."""
    names = [name for name in ("box_format", "frame", "class_map") if name in shared_names]
    if not names:
        return None
    declared = shared_options.get_declared_values() | baseline.options.get_declared_values()
    options = Options.model_construct(**{key: declared[key] for key in declared.keys() - names})
    try:
        report = run_evaluation(run.ground_truth, baseline.predictions, options).report
    except InputError:
        return None
    [current_map] = compute_metric_values(
        run.bootstrap_input,
        [MetricSelector(run.scored.match_result.protocol.get_summary_metrics()["map"])],
    )
    if (report.summary.map or 0) < current_map + _MIN_GAIN_OF_DEFAULTS:
        return None
    return {name: getattr(report.options, name) for name in names}


def _require_same_interpretation(old: GateRun, new: GateRun, candidate: ComparisonSide) -> None:
    if names := find_undeclared_differences(old, new):
        detail = format_undeclared_differences(names, old, new)
        fix = candidate.nest_fix({name: getattr(old.options, name) for name in names})
        advice = "Declare the candidate's: the baseline's value, unless its format has changed."
        raise InputError("different_interpretations", f"{detail} {advice}", fix)


def _get_name(given: object) -> str:
    return os.fspath(given) if isinstance(given, str | os.PathLike) else "data in memory"
