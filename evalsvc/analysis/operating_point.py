"""Precision, recall and F1 at a score threshold, the optimal threshold, and the NMS sweep."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from evalsvc.analysis.context import OTHER_CLASSES, AnalysisContext
from evalsvc.engine.nms import apply_nms
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.summary import compute_metrics
from evalsvc.errors import InputError
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, Int64Array
from evalsvc.schemas.analyses import ClassPoint, NmsSweep, NmsTrial, OperatingPoint, Point
from evalsvc.schemas.options import AnalysisOptions

ThresholdObjective = Literal["f1", "precision_floor", "recall_floor"]

_DEFAULT_NMS_IOUS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_OBJECTIVE_METRICS = {"f1": "f1", "precision_floor": "recall", "recall_floor": "precision"}


class CumulativeCounts:
    """Cumulative true and false positive counts over predictions sorted by descending score."""

    def __init__(self, outcomes: Outcomes, ranked_rows: IndexArray, annotation_count: int) -> None:
        self.annotation_count = annotation_count
        score = outcomes.predictions.score.take(ranked_rows)
        self._negated_scores = -score  # ascending, for searchsorted
        self._true_positive_scores = score[outcomes.is_true_positive.take(ranked_rows)]
        is_false_positive = outcomes.is_false_positive.take(ranked_rows)
        self._cumulative_fp = np.append(0, is_false_positive.cumsum(dtype=np.int32))

    @classmethod
    def from_all_classes(cls, outcomes: Outcomes) -> CumulativeCounts:
        """Build the counts over the predictions of all classes."""
        return cls(outcomes, outcomes.score_order, int(outcomes.gt_counts.sum()))

    def compute_point(self, threshold: float | None) -> Point:
        """Return the metrics at `threshold`. None excludes every prediction."""
        if threshold is None:
            return make_point(None, tp=0, fp=0, annotation_count=self.annotation_count)
        return self.compute_curve(np.array([threshold]))[0]

    def compute_curve(self, thresholds: Float64Array) -> list[Point]:
        """Return the metrics at each of `thresholds`."""
        true_positives, false_positives = self._count_outcomes(thresholds)
        counts = zip(thresholds, true_positives.tolist(), false_positives.tolist(), strict=True)
        return [
            make_point(each, tp=tp, fp=fp, annotation_count=self.annotation_count)
            for each, tp, fp in counts
        ]

    def find_optimal_threshold(self, options: AnalysisOptions) -> float | None:
        """Return the threshold that maximizes the objective, or None if none qualifies.

        Only the scores of true positives are tried, because lowering the threshold helps only when
        it adds one.
        """
        tp, fp = self._count_outcomes(self._true_positive_scores)
        precision = tp / (tp + fp)
        recall = tp / max(self.annotation_count, 1)
        match get_objective(options):
            case "precision_floor":
                objective_values = np.where(precision >= (options.precision_floor or 0), recall, 0)
            case "recall_floor":
                objective_values = np.where(recall >= (options.recall_floor or 0), precision, 0)
            case "f1":
                objective_values = tp / (tp + fp + self.annotation_count)
        return (
            float(self._true_positive_scores[objective_values.argmax()])
            if objective_values.any()
            else None
        )

    def _count_outcomes(self, thresholds: Float64Array) -> tuple[Int64Array, Int64Array]:
        true_positives = np.searchsorted(-self._true_positive_scores, -thresholds, side="right")
        kept_counts = np.searchsorted(self._negated_scores, -thresholds, side="right")
        return true_positives, self._cumulative_fp[kept_counts]


class ThresholdMask(NamedTuple):
    """The mask of predictions at or above the score threshold, and that threshold."""

    is_kept: BoolArray
    threshold: float | None  # None if the thresholds are per class


def get_objective(options: AnalysisOptions) -> ThresholdObjective:
    """Return the objective that `options` select. Raises `InputError` if they set both floors."""
    if options.precision_floor is not None and options.recall_floor is not None:
        raise InputError(
            "invalid_option",
            f"precision_floor={options.precision_floor:g} and "
            f"recall_floor={options.recall_floor:g} are mutually exclusive. Set only one.",
        )
    if options.precision_floor is not None:
        return "precision_floor"
    return "f1" if options.recall_floor is None else "recall_floor"


def make_point(threshold: float | None, *, tp: int, fp: int, annotation_count: int) -> Point:
    """Compute precision, recall and F1 from the counts. Undefined values are None."""
    return Point(
        threshold=threshold,
        tp=tp,
        fp=fp,
        fn=annotation_count - tp,
        precision=tp / (tp + fp) if tp + fp else None,
        recall=tp / annotation_count if annotation_count else None,
        f1=2 * tp / (tp + fp + annotation_count) if fp + annotation_count else None,
    )


def apply_score_threshold(context: AnalysisContext) -> ThresholdMask:
    """Select predictions by `score_threshold`, or by default by the optimal overall threshold."""
    predictions = context.outcomes.predictions
    if context.class_thresholds is not None:
        requested = context.options.score_threshold
        is_kept = predictions.score >= context.class_thresholds.take(predictions.label)
        return ThresholdMask(is_kept, None if isinstance(requested, dict) else requested)
    optimal_threshold = CumulativeCounts.from_all_classes(context.outcomes).find_optimal_threshold(
        context.options
    )
    if optimal_threshold is None:
        optimal_threshold = float(predictions.score.min(initial=0))
    return ThresholdMask(predictions.score >= optimal_threshold, optimal_threshold)


def compute_operating_point(context: AnalysisContext) -> OperatingPoint:
    """Compute overall and per-class metrics at `score_threshold`, or at the optimal thresholds."""
    options = context.options
    objective = get_objective(options)
    classes = list(_compute_class_points(context))
    cumulative_counts = CumulativeCounts.from_all_classes(context.outcomes)
    requested = options.score_threshold
    if isinstance(requested, dict):
        tp = sum(each.tp for each in classes)
        fp = sum(each.fp for each in classes)
        overall = make_point(
            None, tp=tp, fp=fp, annotation_count=cumulative_counts.annotation_count
        )
    else:
        overall = cumulative_counts.compute_point(
            cumulative_counts.find_optimal_threshold(options) if requested is None else requested
        )

    thresholds = {each.name: each.threshold for each in classes if each.threshold is not None}
    default_threshold = (
        context.threshold_above_max_score if overall.threshold is None else overall.threshold
    )
    return OperatingPoint(
        iou=context.outcomes.iou,
        goal=objective if requested is None else "given",
        overall=overall,
        classes=classes,
        thresholds=thresholds | {OTHER_CLASSES: default_threshold},
        curve=cumulative_counts.compute_curve(context.make_threshold_grid(100)),
    )


def _compute_class_points(context: AnalysisContext) -> Iterator[ClassPoint]:
    outcomes = context.outcomes
    requested = context.class_thresholds
    for label, annotation_count in enumerate(outcomes.gt_counts.tolist()):
        ranked_rows = outcomes.get_ranked_rows(label)
        if annotation_count or len(ranked_rows):
            cumulative_counts = CumulativeCounts(outcomes, ranked_rows, annotation_count)
            threshold = (
                cumulative_counts.find_optimal_threshold(context.options)
                if requested is None
                else requested[label]
            )
            scored_class = context.run.classes[label]
            yield ClassPoint(
                id=scored_class.id,
                name=scored_class.name,
                **vars(cumulative_counts.compute_point(threshold)),
            )


def run_nms_sweep(context: AnalysisContext) -> NmsSweep:
    """Compute the optimal operating point without NMS and at each IoU in `nms_values`."""
    values = context.options.nms_values or _DEFAULT_NMS_IOUS
    trials = [_run_nms_trial(context, nms_iou) for nms_iou in (None, *values)]
    metric_name = _OBJECTIVE_METRICS[get_objective(context.options)]
    return NmsSweep(
        recommended=max(trials, key=lambda each: getattr(each, metric_name) or 0), trials=trials
    )


def _run_nms_trial(context: AnalysisContext, nms_iou: float | None) -> NmsTrial:
    """Apply NMS to the predictions as loaded, as the `nms_iou` option does, and evaluate them."""
    run = context.run
    options = context.options
    if nms_iou is not None:
        across_classes = options.get_declared_values().get(
            "nms_class_agnostic", run.scoring.class_agnostic
        )
        kept_rows = apply_nms(
            run.detections, nms_iou, class_agnostic=across_classes, iou_type=run.scoring.iou_type
        )
        run = run.rematch_detections(run.detections.take(kept_rows))
    cumulative_counts = CumulativeCounts.from_all_classes(
        Outcomes.from_match_result(run.match_result, options.analysis_iou)
    )
    metric = run.match_result.protocol.get_summary_metrics()["map"]
    mean_ap = compute_metrics(run.match_result, [metric]).compute_mean(metric)
    return NmsTrial(
        nms_iou=nms_iou,
        map=mean_ap,
        **vars(cumulative_counts.compute_point(cumulative_counts.find_optimal_threshold(options))),
    )
