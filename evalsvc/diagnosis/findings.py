"""Findings for conditions that bias the metrics without causing an error."""

from collections.abc import Iterator

import numpy as np

from evalsvc.analysis.scoring import ScoredRun
from evalsvc.diagnosis.data_errors import (
    MIN_MAP_EFFECT,
    check_copied_labels,
    check_duplicates,
    check_unlabelled_images,
    compute_map,
    find_misspelled_classes,
)
from evalsvc.diagnosis.interpretation import Interpretation
from evalsvc.engine.columns import Subset
from evalsvc.engine.matching import MatchResult
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.protocols.registry import PROTOCOLS
from evalsvc.engine.sorting import compute_group_starts
from evalsvc.errors import format_count, format_examples
from evalsvc.geometry.registry import SHAPE_KINDS
from evalsvc.runtime.compute import BoolArray, Float64Array, make_index_mask
from evalsvc.schemas.option_types import SHAPE_PLURALS
from evalsvc.schemas.options import Scoring
from evalsvc.schemas.report import Finding
from evalsvc.structures.predictions import Predictions

# Evaluation keeps scores down to 0.05 or less; deployment filters at 0.25 or more.
_HIGH_MIN_SCORE = 0.2
_MIN_SCORE_COUNT = 50  # with fewer, the minimum score may be high by chance
_MIN_IMAGE_COUNT = 5
_MIN_UNPREDICTED_FRACTION = 0.2  # of the images, or of the annotations
_MIN_BOXES_PER_IMAGE = 5
_MIN_ANNOTATION_COUNT = 10  # with fewer, a model trained on the class may detect none
_MIN_RARE_CLASS_EFFECT = 0.02  # on mAP, of classes that a model may have missed by chance
_MAX_TRUNCATED_FRACTION = 0.005


def collect_run_findings(
    run: ScoredRun, predictions: Predictions, subset: Subset
) -> Iterator[Finding]:
    """Yield the findings from loading, followed by those that require the match result.

    Raises `InputError` if images were added twice and the option `duplicates` is not set.
    """
    ground_truth = run.ground_truth
    protocol = run.match_result.protocol
    for finding in ground_truth.findings:
        is_already_applied = finding.fix == {"iou_type": run.scoring.iou_type}
        is_irrelevant = finding.code == "iscrowd_missing" and not protocol.has_crowds
        if not is_already_applied and not is_irrelevant:
            yield finding
    yield from ground_truth.load_shapes(run.scoring.iou_type).findings
    yield from predictions.findings
    yield from check_duplicates(run, predictions.options.duplicates)
    yield from _check_predictions(run, predictions.covered_images[subset.images])
    if (
        ground_truth.native_protocol
        and ground_truth.native_protocol.name != protocol.annotation_protocol
    ):
        yield ground_truth.native_protocol.warning
    yield from _check_ignore_field(run)
    yield from protocol.generate_findings()


def check_unevaluated_shapes(interpretation: Interpretation, scoring: Scoring) -> Iterator[Finding]:
    """Yield a finding for each shape type in both inputs that the default "bbox" skipped."""
    protocol = PROTOCOLS[scoring.protocol]
    for iou_type in interpretation.raw.available_iou_types:
        kind = SHAPE_KINDS[iou_type]
        if kind.replaces_boxes:  # the ground truth has its own finding for those
            continue
        if (
            iou_type in interpretation.ground_truth.available_iou_types
            and protocol.from_iou_type(iou_type) is not None
        ):
            shapes = SHAPE_PLURALS[iou_type]
            yield Finding(
                code="scored_as_boxes",
                message=f"The predictions contain {shapes}, but only their boxes were evaluated. "
                f"Set iou_type={iou_type} to evaluate the {shapes}, or iou_type=bbox to confirm "
                "box evaluation.",
                fix={"iou_type": iou_type},
            )


def _check_predictions(run: ScoredRun, covered_images: BoolArray) -> Iterator[Finding]:
    match_result = run.match_result
    if not len(match_result.detections):
        yield Finding(
            code="no_predictions",
            message="There are no predictions, so AP is 0 for every class with ground truth. "
            "pycocotools raises an exception on this input.",
        )
        return
    yield from _check_scores(match_result.detections.score)
    yield from check_copied_labels(run)
    yield from check_unlabelled_images(run)
    yield from _check_images_without_predictions(run, covered_images)
    yield from _check_classes_without_predictions(run)
    yield from _check_max_detections(match_result)
    yield from _check_classes_without_annotations(run)


def _check_scores(score: Float64Array) -> Iterator[Finding]:
    min_score = score.min()
    max_score = score.max()
    if min_score == max_score and len(score) > 1:
        yield Finding(
            code="equal_scores",
            message=f"All scores are equal ({min_score:g}), so AP depends on the order of the "
            "image ids and of the predictions. Use the model's confidence as the score.",
        )
    elif min_score >= _HIGH_MIN_SCORE and max_score <= 1 and len(score) >= _MIN_SCORE_COUNT:
        yield Finding(
            code="high_score_floor",
            message=f"No score is below {min_score:.3g}, so the predictions were probably filtered "
            "by a score threshold, which lowers AP and recall. Export them with a threshold of "
            "0.05 or less, as published results do.",
        )


def _check_images_without_predictions(
    run: ScoredRun, covered_images: BoolArray
) -> Iterator[Finding]:
    image_count = len(run.ground_truth.images)
    has_annotations = np.bincount(run.ground_truth.annotations.image, minlength=image_count) > 0
    box_counts = np.diff(compute_group_starts(run.detections.image, image_count))
    unpredicted = np.count_nonzero(has_annotations & (box_counts == 0))
    match_result = run.match_result
    lost_recall = _compute_class_weighted_fraction(
        match_result, (box_counts == 0)[match_result.annotations.image]
    )
    is_frequent = unpredicted >= _MIN_UNPREDICTED_FRACTION * has_annotations.sum()
    min_lost_recall = MIN_MAP_EFFECT if is_frequent else _MIN_UNPREDICTED_FRACTION
    exceeds_fraction = unpredicted >= _MIN_IMAGE_COUNT and lost_recall >= min_lost_recall
    is_majority = unpredicted >= max(2, has_annotations.sum() / 2)

    # If every image with predictions has many, the model was probably not run on the others.
    nonzero_counts = box_counts[box_counts > 0]
    has_dense_predictions = (
        len(nonzero_counts) >= _MIN_IMAGE_COUNT and nonzero_counts.min() >= _MIN_BOXES_PER_IMAGE
    )
    absent_count = 0
    if run.scoring.images is None:
        absent_count = int(np.count_nonzero(has_annotations & ~covered_images))
    if exceeds_fraction or is_majority or (absent_count and has_dense_predictions):
        advice = (
            " Set images=predicted to evaluate only the images in the predictions."
            if absent_count
            else ""
        )
        yield Finding(
            code="images_without_predictions",
            message=f"{unpredicted:,} of the {has_annotations.sum():,} images with annotations "
            "have no predictions, so their annotations count as false negatives. Check that the "
            "model was run on the whole dataset."
            f"{advice}",
            fix={"images": "predicted"} if absent_count else None,
        )


def _compute_class_weighted_fraction(match_result: MatchResult, is_selected: BoolArray) -> float:
    """Return the mean over classes of the fraction of annotations that are `is_selected`."""
    gt_counts = match_result.count_gt_per_class()
    labels = match_result.annotations.label[is_selected & match_result.is_counted]
    return float((1 / gt_counts[labels]).sum()) / max(int(np.count_nonzero(gt_counts)), 1)


def _check_classes_without_predictions(run: ScoredRun) -> Iterator[Finding]:
    if run.scoring.class_agnostic:
        return
    gt_counts = run.match_result.count_gt_per_class()
    is_predicted = np.diff(compute_group_starts(run.detections.label, len(run.classes))) > 0
    unpredicted = np.flatnonzero((gt_counts > 0) & ~is_predicted).tolist()
    outcomes = Outcomes.from_match_result(run.match_result)
    is_detected = make_index_mask(outcomes.annotations.label[outcomes.is_matched], len(gt_counts))
    undetected = np.flatnonzero((gt_counts > 0) & ~is_detected).tolist()
    if not undetected:
        return
    # Each such class adds an AP of 0 to the mean, however few annotations it has.
    mean_ap = compute_map(run)
    cost_per_class = mean_ap / max(int(np.count_nonzero(gt_counts)) - len(unpredicted), 1)
    misspelled = find_misspelled_classes(run, undetected)
    if cost_per_class * len(misspelled) >= MIN_MAP_EFFECT:
        yield Finding(
            code="misspelled_class",
            message="The ground truth may have misspelled class names: "
            f"{format_examples(run.classes[label].name for label in misspelled)} for "
            f"{format_examples(run.classes[label].name for label in misspelled.values())}. Their "
            "objects are detected only under the second name, so AP is 0 for each, which lowers "
            f"mAP by {cost_per_class * len(misspelled):.3f}. Correct the annotations.",
        )
        unpredicted = [label for label in unpredicted if label not in misspelled]

    counts = gt_counts[unpredicted]
    is_systematic = (
        counts.max(initial=0) >= _MIN_ANNOTATION_COUNT
        or counts.sum() > _MIN_UNPREDICTED_FRACTION * gt_counts.sum()
    )
    cost = cost_per_class * len(unpredicted)
    min_cost = MIN_MAP_EFFECT if is_systematic else _MIN_RARE_CLASS_EFFECT
    if cost < min_cost or run.scoring.classes is not None:
        return
    predicted = [run.classes[label] for label in np.flatnonzero(is_predicted)]
    are_names_distinct = len({each.name for each in run.classes}) == len(run.classes)
    keys = [each.name if are_names_distinct else each.id for each in predicted]
    names = format_examples(run.classes[label].name for label in unpredicted)
    yield Finding(
        code="classes_without_predictions",
        message="There is ground truth but no predictions for "
        f"{format_count(len(unpredicted), 'class')} ({names}), so AP is 0 for each, which lowers "
        f"mAP by {cost:.3f}. If the model was not trained on them, set classes to the classes "
        "that it predicts.",
        fix={"classes": keys} if is_systematic else None,
    )


def _check_max_detections(match_result: MatchResult) -> Iterator[Finding]:
    *lower_limits, max_detections = match_result.protocol.max_detections
    ranking = match_result.ranking
    truncated = ranking.row[ranking.rank_in_image >= max_detections]
    if not len(truncated):
        return
    if len(truncated) <= _MAX_TRUNCATED_FRACTION * len(ranking.row):
        # A few predictions still matter if they would find a rare class's false negatives.
        outcomes = Outcomes.from_match_result(match_result)
        pairs = outcomes.find_overlaps(truncated, outcomes.iou)
        labels = outcomes.predictions.label[truncated[pairs.search]]
        gt_indices = pairs.gt_index[labels == outcomes.annotations.label[pairs.gt_index]]
        is_lost = make_index_mask(gt_indices, len(outcomes.annotations)) & ~outcomes.is_matched
        if _compute_class_weighted_fraction(match_result, is_lost) < MIN_MAP_EFFECT:
            return
    suggested_limits = [*lower_limits, int(ranking.rank_in_image.max()) + 1]
    yield Finding(
        code="predictions_past_cap",
        message=f"{format_count(len(truncated), 'prediction')} exceeded "
        f"max_detections={max_detections} per image and class. Such predictions are not "
        "evaluated, which limits recall. "
        f"Set max_detections={suggested_limits} to evaluate them all.",
        fix={"max_detections": suggested_limits},
    )


def _check_classes_without_annotations(run: ScoredRun) -> Iterator[Finding]:
    outcomes = Outcomes.from_match_result(run.match_result)
    labels = np.flatnonzero((outcomes.prediction_counts > 0) & (outcomes.gt_counts == 0))
    if len(labels):
        yield Finding(
            code="classes_without_objects",
            message="There are predictions but no ground truth for "
            f"{format_count(len(labels), 'class')} "
            f"({format_examples(run.classes[label].name for label in labels)}). Such classes are "
            "excluded from every mean, so their false positives do not lower mAP.",
        )


def _check_ignore_field(run: ScoredRun) -> Iterator[Finding]:
    ignored_count = np.count_nonzero(
        run.ground_truth.has_ignore_flag & ~run.ground_truth.annotations.crowd
    )
    if not ignored_count or run.match_result.protocol.honors_ignore:
        return
    prefix = f"The ignore field is set on {format_count(ignored_count, 'annotation')}"
    native = run.ground_truth.native_protocol
    if run.scoring.honor_ignore:
        message = f"{prefix} and is honoured, unlike in pycocotools."
        message += " If they are regions, each matching many predictions, set protocol=citypersons."
        yield Finding(code="ignore_honored", message=message)
    elif native is None or native.name != "citypersons":  # its own protocol is the fix
        message = f"{prefix} and is not used, as in pycocotools. Set honor_ignore=true to apply it."
        yield Finding(code="ignore_not_used", message=message, fix={"honor_ignore": True})
