"""Build the parts of a report: the summary, per-class results, curves and analyses."""

import math
from collections.abc import Collection
from typing import Literal

import numpy as np

from evalsvc.analysis.context import AnalysisContext
from evalsvc.analysis.registry import ANALYSES
from evalsvc.analysis.scoring import ScoredRun
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.protocols.base import ALL_AREAS_INDEX, UNLIMITED_DETECTIONS
from evalsvc.engine.summary import MetricCurves, compute_metrics
from evalsvc.errors import InputError
from evalsvc.schemas.analyses import Analyses
from evalsvc.schemas.options import AnalysisOptions, Options
from evalsvc.schemas.report import ClassCurves, ClassResult, PrCurves, Report, Summary
from evalsvc.structures.predictions import Predictions

_WORST_IMAGE_COUNT = 30
_PAGINATION_OPTIONS = {"sort", "offset", "rows"}


def build_summary(scores: MetricCurves) -> Summary:
    """Return the protocol's summary metrics by name, with None for undefined values."""
    metrics = scores.protocol.get_summary_metrics()
    return Summary({name: scores.compute_mean(metric) for name, metric in metrics.items()})


def get_summary_max_detections(scores: MetricCurves) -> dict[str, int | None]:
    """Return the `max_detections` value of each summary metric, or None if it has no limit."""
    metrics = scores.protocol.get_summary_metrics()
    return {
        name: None if each.max_detections == UNLIMITED_DETECTIONS else each.max_detections
        for name, each in metrics.items()
    }


def build_class_results(run: ScoredRun, scores: MetricCurves) -> list[ClassResult]:
    """Return the counts and metrics of each class of `run`, with None for undefined values."""
    outcomes = Outcomes.from_match_result(run.match_result)
    annotation_counts = outcomes.gt_counts.tolist()
    prediction_counts = outcomes.prediction_counts.tolist()
    values = {
        name: [
            None if math.isnan(each) else each for each in scores.compute_per_class(metric).tolist()
        ]
        for name, metric in scores.protocol.get_class_metrics().items()
    }
    return [
        ClassResult(
            id=each.id,
            name=each.name,
            objects=annotation_counts[label],
            predictions=prediction_counts[label],
            **{name: column[label] for name, column in values.items()},
        )
        for label, each in enumerate(run.classes)
    ]


def build_pr_curves(
    run: ScoredRun, scores: MetricCurves, selection: Literal["first", "all"]
) -> PrCurves:
    """Return the precision-recall curves at the first IoU threshold or at all of them.

    `scores` must have been computed with `include_scores=True`.
    """
    protocol = scores.protocol
    main_curves = scores.curves[ALL_AREAS_INDEX, protocol.main_max_detections]
    thresholds = slice(1) if selection == "first" else slice(None)
    precision = main_curves.precision[thresholds]  # (T, R, K)
    class_precisions = np.moveaxis(precision, 2, 0).tolist()
    class_scores = np.moveaxis(main_curves.scores[thresholds], 2, 0).tolist()
    return PrCurves(
        recall=protocol.recalls.tolist(),
        iou_thresholds=list(protocol.thresholds[thresholds]),
        mean_precision=precision.mean(axis=2).tolist() if len(main_curves.labels) else [],
        classes=[
            # Validation would copy every list again.
            ClassCurves.model_construct(
                id=run.classes[label].id,
                precision=class_precisions[column],
                score=class_scores[column],
            )
            for column, label in enumerate(main_curves.labels)
        ],
    )


def merge_applied_options(declared: Options, run: ScoredRun, predictions: Predictions) -> Options:
    """Return `declared` with the values that loading and scoring resolved for `run`."""
    applied = vars(run.ground_truth.options) | vars(predictions.options) | vars(run.scoring)
    # `image_sizes` is a table of all images, which is too large to return.
    return declared.model_copy(update=applied | {"image_sizes": None})


def compute_pr_curves(run: ScoredRun, selection: Literal["first", "all"]) -> PrCurves:
    """Accumulate the precision-recall curves of `run` at the first or at all IoU thresholds."""
    metric = run.match_result.protocol.get_summary_metrics()["ap50"]
    return build_pr_curves(
        run, compute_metrics(run.match_result, [metric], include_scores=True), selection
    )


def get_analysis_options(report: Report) -> dict[str, object]:
    """Return the non-default analysis options of `report`, without the pagination options."""
    names = AnalysisOptions.model_fields.keys() - _PAGINATION_OPTIONS
    return report.options.model_dump(include=names, exclude_defaults=True)


def add_report_panels[AnyReport: Report](
    report: AnyReport, run: ScoredRun, names: Collection[str]
) -> AnyReport:
    """Return a copy of `report` with the curves and analyses in `names`.

    Skips analyses that do not apply to `run`. Raises `InputError` for an invalid option.
    """
    options = AnalysisOptions.parse(get_analysis_options(report) | {"rows": _WORST_IMAGE_COUNT})
    context = AnalysisContext(run, options)
    analyses = {}
    for name in ANALYSES.keys() & names:
        try:
            analyses[name] = ANALYSES[name](context)
        except InputError as error:
            if error.code == "invalid_option":
                raise
    return report.model_copy(
        update={
            "curves": compute_pr_curves(run, "all") if "curves" in names else None,
            "analyses": Analyses.model_validate(analyses),
        }
    )
