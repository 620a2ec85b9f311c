"""The evaluation pipeline: load, match, summarize and diagnose.

`evaluate`, the training metric and `COCOeval` all call `load_inputs`, `match_and_summarize` and
`ScoredPredictions.diagnose_options`. `run_evaluation` lays the result out as a `Report`.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import NamedTuple

from evalsvc.analysis.registry import run_analyses
from evalsvc.analysis.scoring import ScoredRun, drop_empty_detections, score_run
from evalsvc.diagnosis.ambiguous_options import resolve_ambiguous_options
from evalsvc.diagnosis.findings import check_unevaluated_shapes, collect_run_findings
from evalsvc.diagnosis.interpretation import Interpretation
from evalsvc.diagnosis.option_mismatch import diagnose_predictions
from evalsvc.engine.columns import Subset
from evalsvc.engine.protocols.registry import format_scoring, resolve_scoring
from evalsvc.engine.summary import MetricCurves, compute_metrics
from evalsvc.evaluation.cross_check import run_cross_check, validate_cross_check_options
from evalsvc.evaluation.inputs import (
    GroundTruthInput,
    LoadedPredictions,
    PredictionsInput,
    is_fast_to_read,
    to_ground_truth,
)
from evalsvc.evaluation.report import (
    build_class_results,
    build_pr_curves,
    build_summary,
    get_summary_max_detections,
    merge_applied_options,
)
from evalsvc.evaluation.split_fix import add_split_fix
from evalsvc.formats.in_memory.batches import pair_by_index
from evalsvc.formats.registry import PredictionInterpretations, open_predictions, read_predictions
from evalsvc.io.split_names import SeveralSplitsError
from evalsvc.loading.predictions import join_heads
from evalsvc.loading.subsets import resolve_subset
from evalsvc.schemas.options import GroundTruthOptions, Options, PredictionOptions, Scoring
from evalsvc.schemas.report import Finding, Report, Summary
from evalsvc.structures.raw import RawPredictions

ProgressCallback = Callable[[str], object]  # receives the name of each step as it starts


class ScoredPredictions(NamedTuple):
    """Loaded predictions with their matches, curves and summary metrics."""

    interpretation: Interpretation
    run: ScoredRun
    scores: MetricCurves
    summary: Summary
    findings: list[Finding]  # about predictions that the protocol drops

    def diagnose_options(self) -> list[Finding]:
        """Return findings about mismatched input options.

        Raises `InputError` if an option that the caller did not set clearly matches better.
        """
        class_aps = self.scores.compute_per_class(self.scores.protocol.get_summary_metrics()["map"])
        return diagnose_predictions(self.interpretation, self.run, self.summary, class_aps)


class Evaluation(NamedTuple):
    """A report, and the scored run from which further analyses can be computed."""

    run: ScoredRun
    report: Report


def ignore_progress(step: str) -> None:
    """Ignore `step`. This is the default progress callback."""


def load_inputs(
    ground_truth: GroundTruthInput, predictions: PredictionsInput | RawPredictions, options: Options
) -> Interpretation:
    """Read and validate both inputs under `options`, and join them. Raises `InputError`."""
    gt_options = options.select_options(GroundTruthOptions)
    declared = options.select_options(PredictionOptions)
    if isinstance(predictions, LoadedPredictions):
        loaded_gt = to_ground_truth(ground_truth, gt_options)
        return predictions.reload_if_changed(loaded_gt, declared, options.iou_type).interpretation

    source = pair_by_index(ground_truth, predictions)

    def read_layouts() -> PredictionInterpretations:
        opened = source if isinstance(source, RawPredictions) else open_predictions(source)
        return read_predictions(opened, declared)

    if is_fast_to_read(ground_truth) or is_fast_to_read(source):
        loaded_gt = to_ground_truth(ground_truth, gt_options)
        return resolve_ambiguous_options(read_layouts(), loaded_gt, declared, options.iou_type)
    # Ground truth is mostly read under the GIL and predictions without it, so the two overlap.
    with ThreadPoolExecutor(1) as pool:
        layouts = pool.submit(copy_context().run, read_layouts)
        loaded_gt = to_ground_truth(ground_truth, gt_options)
        loaded_gt.load_shapes(options.iou_type)
        return resolve_ambiguous_options(layouts.result(), loaded_gt, declared, options.iou_type)


def match_and_summarize(
    interpretation: Interpretation,
    scoring: Scoring,
    subset: Subset | None = None,
    *,
    recall_thresholds: tuple[float, ...] | None = None,
    include_scores: bool = False,
) -> ScoredPredictions:
    """Match predictions to the ground truth, and compute the protocol's summary metrics.

    Args:
        interpretation: The result of `load_inputs`.
        scoring: The resolved scoring options.
        subset: The images and classes to evaluate, or None for all.
        recall_thresholds: Ascending recall points that replace the protocol's in `scores` and
            `summary`.
        include_scores: Whether to keep the confidence score at each point of the main curves.
    """
    detections, findings = drop_empty_detections(interpretation.predictions.detections, scoring)
    run = score_run(interpretation.ground_truth, detections, scoring, subset)
    record = run.match_result
    if recall_thresholds is not None:
        protocol = replace(record.protocol, recall_thresholds=recall_thresholds)
        record = replace(record, protocol=protocol)
    scores = compute_metrics(
        record, record.protocol.get_summary_metrics().values(), include_scores=include_scores
    )
    return ScoredPredictions(interpretation, run, scores, build_summary(scores), findings)


def run_evaluation(
    ground_truth: GroundTruthInput,
    predictions: PredictionsInput,
    options: Options,
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Run the pipeline and the analyses in `options.include`, and build the report.

    Calls `progress` as each step starts. Raises `InputError` for invalid input or options.
    """
    scoring = resolve_scoring(options)
    if options.cross_check:
        validate_cross_check_options(scoring)
    progress("Reading")
    try:
        interpretation = load_inputs(ground_truth, predictions, options)
    except SeveralSplitsError as error:

        def evaluate_split(split_options: Options) -> Report:
            return run_evaluation(ground_truth, predictions, split_options).report

        raise add_split_fix(error, ground_truth, predictions, options, evaluate_split) from None

    progress("Scoring")
    loaded = interpretation.predictions
    subset = resolve_subset(interpretation.ground_truth, scoring, loaded.covered_images)
    scored = match_and_summarize(
        interpretation, scoring, subset, include_scores=options.curves != "none"
    )
    run = scored.run
    findings = [*scored.diagnose_options(), *collect_run_findings(run, loaded, subset)]
    findings += scored.findings
    if any(each.code == "single_class_model" for each in findings):  # it explains the other classes
        findings = [each for each in findings if each.code != "classes_without_predictions"]
    if "iou_type" not in options.get_declared_values():
        findings += check_unevaluated_shapes(interpretation, scoring)

    analyses = None
    if options.include:
        progress("Analysing")
        heads = join_heads(interpretation.joined, loaded.options)
        analyses = run_analyses(run, options.include, options, heads)
    cross_check = None
    if options.cross_check:
        progress("Running pycocotools")
        cross_check = run_cross_check(run, scored.summary)
    curves = None
    if options.curves != "none":
        curves = build_pr_curves(run, scored.scores, options.curves)
    report = Report(
        summary=scored.summary,
        summary_caps=get_summary_max_detections(scored.scores),
        scoring=format_scoring(scoring),
        image_count=len(run.ground_truth.images),
        prediction_area=loaded.area_from,
        classes=build_class_results(run, scored.scores),
        curves=curves,
        findings=findings,
        cross_check=cross_check,
        analyses=analyses,
        options=merge_applied_options(options, run, loaded),
    )
    return Evaluation(run, report)
