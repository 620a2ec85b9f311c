"""Converts case table rows to `Case` responses, each with the reason for its outcome."""

import math

import numpy as np

from evalsvc.analysis.cases.table import (
    CHANGES,
    ERRORS,
    OUTCOMES,
    CaseTable,
    ThresholdedRun,
    compute_paired_overlaps,
    take_with_fill,
)
from evalsvc.analysis.error_types import get_background_iou
from evalsvc.engine.greedy_matcher import NO_MATCH
from evalsvc.engine.outcomes import Outcome
from evalsvc.geometry.pairs import keep_best_pairs
from evalsvc.runtime.compute import IndexArray, find_true_indices
from evalsvc.schemas.cases import (
    BaselineHit,
    Case,
    CaseObject,
    CasePrediction,
    format_rounded_down,
    get_overlap_name,
)


def describe_cases(table: CaseTable, rows: IndexArray) -> list[Case]:
    """Return a `Case` for each index in `rows`, with its paired prediction and annotation."""
    current = table.current
    images = current.run.ground_truth.images
    predictions, annotations = _find_paired_indices(table, rows)
    overlaps = compute_paired_overlaps(current.outcomes, predictions, annotations).tolist()
    cases = []
    for row, prediction, target, overlap in zip(
        rows, predictions, annotations, overlaps, strict=True
    ):
        error = table.error[row]
        change = table.change[row]
        case = Case(
            outcome=OUTCOMES[table.outcome[row]],
            error=None if error == NO_MATCH else ERRORS[error],
            class_=current.run.classes[table.label[row]].name,
            image_id=images.ids[table.image[row]],
            file_name=images.names[table.image[row]],
            prediction=None if prediction == NO_MATCH else describe_prediction(current, prediction),
            object=None if target == NO_MATCH else describe_annotation(current, target),
            overlap=None if math.isnan(overlap) else overlap,
            reason="",
            change=None if change == NO_MATCH else CHANGES[change],
            baseline=_describe_baseline_match(table.baseline, table.annotation[row]),
        )
        case.reason = _format_reason(current, case)
        cases.append(case)
    return cases


def describe_annotation(thresholded: ThresholdedRun, row: int) -> CaseObject:
    """Return the class and box of the annotation at index `row`."""
    annotations = thresholded.outcomes.annotations
    name = thresholded.run.classes[annotations.label[row]].name
    return CaseObject(class_=name, row=row, bbox=annotations.boxes.xywh[row].tolist())


def describe_prediction(thresholded: ThresholdedRun, row: int) -> CasePrediction:
    """Return the class, box and score of the prediction at index `row`."""
    predictions = thresholded.outcomes.predictions
    return CasePrediction(
        class_=thresholded.run.classes[predictions.label[row]].name,
        row=row,
        bbox=predictions.boxes.xywh[row].tolist(),
        score=predictions.score[row],
    )


def _describe_baseline_match(baseline: ThresholdedRun | None, target: int) -> BaselineHit | None:
    if (
        baseline is None
        or target == NO_MATCH
        or baseline.matched_detection_index[target] == NO_MATCH
    ):
        return None
    prediction = describe_prediction(baseline, baseline.matched_detection_index[target])
    return BaselineHit(prediction=prediction, overlap=baseline.matched_overlap[target])


def _find_paired_indices(table: CaseTable, rows: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return each case's prediction and annotation index, using the nearest for a missing one."""
    case_predictions = table.prediction[rows]
    case_annotations = table.annotation[rows]
    is_false_negative = case_predictions == NO_MATCH
    predictions = np.where(
        is_false_negative,
        take_with_fill(table.nearest_prediction, case_annotations, fill=NO_MATCH),
        case_predictions,
    )
    annotations = np.where(
        is_false_negative,
        case_annotations,
        take_with_fill(table.nearest_annotation, case_predictions, fill=NO_MATCH),
    )

    # "both" and "duplicate" errors have no target, but still overlap an annotation.
    outcomes = table.current.outcomes
    unpaired_indices = find_true_indices(
        (annotations == NO_MATCH) & (table.outcome[rows] == OUTCOMES.index("fp"))
    )
    pairs = outcomes.find_overlaps(predictions[unpaired_indices], get_background_iou(outcomes))
    pairs = pairs.take(find_true_indices(outcomes.is_counted[pairs.gt_index]))
    closest = keep_best_pairs(pairs, len(unpaired_indices))
    annotations[unpaired_indices[closest.search]] = closest.gt_index
    return predictions, annotations


def _format_reason(current: ThresholdedRun, case: Case) -> str:
    if case.prediction is None:
        return "No prediction matches this annotation."
    if case.outcome == "ignored":
        return _format_ignored_reason(current, case.prediction, case.object)
    if case.object is None or case.overlap is None:
        return "The prediction matches no ground truth annotation."

    overlap = (
        f"{get_overlap_name(current.run.scoring.iou_type)} {format_rounded_down(case.overlap)}"
    )
    gt_class = case.object.class_
    if case.outcome == "fn":
        return _format_false_negative_reason(current, case.prediction, case.object, overlap)
    if case.outcome == "tp":
        return f"Matched at {overlap}."
    if case.outcome == "confused":
        return f"Predicted as {case.prediction.class_}, at {overlap}."
    match case.error:
        case "location":
            return f"{overlap} is below the threshold of {current.outcomes.iou:g}."
        case "class":
            return f"The prediction matches an annotation of class {gt_class}, at {overlap}."
        case "both":
            return (
                f"The prediction partly overlaps an annotation of class {gt_class}, at {overlap}."
            )
        case _:
            return f"Duplicate at {overlap}: a higher-ranked prediction matched the annotation."


def _format_false_negative_reason(
    current: ThresholdedRun, nearest: CasePrediction, annotation: CaseObject, overlap: str
) -> str:
    outcomes = current.outcomes
    if not current.is_kept[nearest.row]:
        return format_below_threshold_reason(nearest.score)
    if outcomes.predictions.label[nearest.row] != outcomes.annotations.label[annotation.row]:
        return f"Predicted as {nearest.class_}, at {overlap}."
    if outcomes.matched_detection_index[annotation.row] == nearest.row:
        return "The nearest prediction was matched to an annotation of another class."
    return f"The nearest prediction has {overlap}, below the threshold of {outcomes.iou:g}."


def _format_ignored_reason(
    current: ThresholdedRun, prediction: CasePrediction, matched: CaseObject | None
) -> str:
    if current.outcomes.outcome[prediction.row] == Outcome.EXCEEDS_MAX_DETECTIONS:
        return "The prediction exceeds max_detections for its image and class."
    if matched is None:
        return "The protocol does not evaluate this prediction in this image."
    if current.outcomes.annotations.crowd[matched.row]:
        return "The prediction matches a crowd annotation."
    return "The prediction matches an ignored annotation."


def format_below_threshold_reason(score: float) -> str:
    """Explain a false negative whose prediction has a `score` below the threshold."""
    return f"The prediction's score of {format_rounded_down(score)} is below the score threshold."
