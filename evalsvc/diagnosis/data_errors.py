"""Detects mistakes made while labelling or saving, and measures their effect on mAP.

Each check has a cheap test that valid input fails, and only then matches the predictions again.
"""

import re
from collections.abc import Iterator
from typing import Literal

import numpy as np

from evalsvc.analysis.scoring import ScoredRun
from evalsvc.engine.greedy_matcher import NO_MATCH
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.summary import compute_metrics
from evalsvc.errors import InputError, format_count, format_examples, quote_value
from evalsvc.loading.duplicates import drop_duplicates, find_duplicates, find_repeated_images
from evalsvc.runtime.compute import BoolArray, Int64Array, find_true_indices, make_index_mask
from evalsvc.schemas.report import Finding

MIN_MAP_EFFECT = 0.005
_MIN_TRAINED_MAP = 0.02

_MIN_COPY_SCORE = 0.999
_MIN_COPY_COUNT = 5
_COPY_TOLERANCE = 0.005  # of the box size; labels are rounded when they are saved
_MIN_COPY_FRACTION = 0.8  # of the predictions with the top score, or of the annotations
_MIN_MODEL_BOXES_PER_COPY = 0.1  # with fewer, the file is a synthetic perfect model

_MIN_RUN_LENGTH = 4
# Bounds on the confident predictions per image of an unlabelled run, relative to labelled images.
_MIN_TRUE_POSITIVE_RATIO = 0.5
_MIN_FALSE_POSITIVE_RATIO = 3


def compute_map(run: ScoredRun) -> float:
    """Return the mAP of `run` under its protocol, or 0 if it is undefined."""
    metric = run.match_result.protocol.get_summary_metrics()["map"]
    return compute_metrics(run.match_result, [metric]).compute_mean(metric) or 0


def _compute_map_without(run: ScoredRun, is_removed: BoolArray) -> float:
    return compute_map(run.rematch_detections(run.detections.take(find_true_indices(~is_removed))))


def check_duplicates(run: ScoredRun, policy: Literal["keep", "drop"] | None) -> Iterator[Finding]:
    """Yield a finding if exact duplicates lower mAP.

    If `policy` is None, raises `InputError` for images that were added twice. An untrained model
    is exempt, because it may repeat its own boxes and its mAP does not depend on them.
    """
    duplicates = _find_duplicate_ranks(run)
    if not len(duplicates):
        return
    ranking = run.match_result.ranking
    images = run.ground_truth.images
    # A false positive at rank r of its class lowers that class's precision by at most 1 / r.
    labels = run.match_result.detections.label[ranking.row[duplicates]]
    max_loss = (1 / np.maximum(duplicates - ranking.class_start[labels], 1)).sum()
    class_count = np.count_nonzero(run.match_result.count_gt_per_class())
    is_affected = make_index_mask(ranking.image[duplicates], len(images))[run.detections.image]
    repeated_images = find_repeated_images(run.detections.take(find_true_indices(is_affected)))
    if max_loss < MIN_MAP_EFFECT * class_count and not len(repeated_images):
        return

    unique = drop_duplicates(run.detections)
    unique_map = compute_map(run.rematch_detections(unique))
    if policy is None and len(repeated_images) and unique_map >= _MIN_TRAINED_MAP:
        raise InputError(
            "duplicate_predictions",
            "All predictions occur more than once in "
            f"{format_count(len(repeated_images), 'image')} "
            f"({format_examples(map(images.get_display_name, repeated_images.tolist()))}). "
            "Common causes are DistributedSampler padding and appending to an existing file. Set "
            "duplicates=drop to remove the duplicates, or "
            "duplicates=keep to count them as false positives, as pycocotools does.",
            fix={"duplicates": "drop"},
        )
    if unique_map - (mean_ap := compute_map(run)) >= MIN_MAP_EFFECT:
        yield Finding(
            code="duplicate_predictions",
            message=f"{len(run.detections) - len(unique):,} of {len(run.detections):,} predictions "
            "are exact duplicates, which count as false positives. Without them, mAP is "
            f"{unique_map:.3f} instead of {mean_ap:.3f}. A common cause is appending to existing "
            "files, as Ultralytics' save_txt does. Set duplicates=drop to remove them.",
            fix={"duplicates": "drop"},
        )


def _find_duplicate_ranks(run: ScoredRun) -> Int64Array:
    """Return the rank indices of the duplicates, which are in runs of equal image and score."""
    ranking = run.match_result.ranking
    detections = run.match_result.detections
    tied = np.flatnonzero(ranking.image[1:] == ranking.image[:-1])
    tied = tied[detections.score[ranking.row[tied]] == detections.score[ranking.row[tied + 1]]]
    tied = tied[detections.boxes.area[ranking.row[tied]] > 0]  # empty boxes are padding
    is_tied = np.zeros(len(detections), np.bool_)
    is_tied[tied] = is_tied[tied + 1] = True
    rank_indices = np.flatnonzero(is_tied)
    candidates = detections.take(ranking.row[rank_indices])
    is_first, _ = find_duplicates(candidates)
    return rank_indices[~is_first]


def check_copied_labels(run: ScoredRun) -> Iterator[Finding]:
    """Yield a finding if annotations with a score of 1 are mixed into a model's predictions."""
    outcomes = Outcomes.from_match_result(run.match_result)
    score = outcomes.predictions.score
    if (top_score := score.max()) < _MIN_COPY_SCORE:
        return
    rows = np.flatnonzero(score == top_score)
    other_count = len(score) - len(rows)
    if len(rows) < _MIN_COPY_COUNT or other_count < _MIN_MODEL_BOXES_PER_COPY * len(rows):
        return
    gt_indices = outcomes.matched_gt_index[rows]
    is_matched = gt_indices != NO_MATCH
    gt_boxes = outcomes.annotations.boxes.xywh[gt_indices[is_matched]]
    errors = np.abs(outcomes.predictions.boxes.xywh[rows[is_matched]] - gt_boxes)
    copy_count = np.count_nonzero(
        errors.max(axis=1) <= _COPY_TOLERANCE * gt_boxes[:, 2:].max(axis=1)
    )
    if copy_count < _MIN_COPY_FRACTION * min(len(rows), len(outcomes.annotations)):
        return
    model_map = _compute_map_without(run, run.detections.score == top_score)
    if (mean_ap := compute_map(run)) - model_map >= MIN_MAP_EFFECT:
        yield Finding(
            code="labels_in_predictions",
            message=f"{format_count(copy_count, 'prediction')} with score {top_score:g} are copies "
            f"of ground truth boxes. Without them, mAP is {model_map:.3f} instead of "
            f"{mean_ap:.3f}. Ultralytics' save_hybrid (--save-hybrid in YOLOv5) adds the labels to "
            "the predictions. Save the predictions again without it.",
        )


def check_unlabelled_images(run: ScoredRun) -> Iterator[Finding]:
    """Yield a finding for consecutive images that have confident predictions but no annotations."""
    images = run.ground_truth.images
    has_annotations = make_index_mask(run.ground_truth.annotations.image, len(images))
    if np.count_nonzero(~has_annotations) < _MIN_RUN_LENGTH:
        return
    names = list(map(images.get_display_name, range(len(images))))
    empty_runs = list(_iter_empty_runs(has_annotations, names))
    outcomes = Outcomes.from_match_result(run.match_result)
    if not empty_runs or not outcomes.is_matched.any():
        return

    predictions = outcomes.predictions
    is_confident = predictions.score >= np.median(predictions.score[outcomes.is_true_positive])
    false_positive_images = predictions.image[is_confident & outcomes.is_false_positive]
    false_positive_counts = np.bincount(false_positive_images, minlength=len(images))
    true_positive_count = np.count_nonzero(is_confident & outcomes.is_true_positive)
    min_count = max(
        _MIN_TRUE_POSITIVE_RATIO * true_positive_count,
        _MIN_FALSE_POSITIVE_RATIO * false_positive_counts[has_annotations].sum(),
    ) / np.count_nonzero(has_annotations)
    is_unlabelled = np.zeros(len(images), np.bool_)
    for rows in empty_runs:
        counts = false_positive_counts[rows]
        is_widespread = np.count_nonzero(counts) >= max(
            _MIN_RUN_LENGTH - 1, min(min_count, 1) * len(rows) / 2
        )
        is_unlabelled[rows] |= is_widespread and counts.mean() >= min_count
    if not is_unlabelled.any():
        return

    labelled_map = _compute_map_without(run, is_unlabelled[run.detections.image])
    if labelled_map - (mean_ap := compute_map(run)) >= MIN_MAP_EFFECT:
        unlabelled = [names[row] for row in np.flatnonzero(is_unlabelled)]
        yield Finding(
            code="unlabelled_images",
            message=f"{len(unlabelled):,} images, from {quote_value(unlabelled[0])} to "
            f"{quote_value(unlabelled[-1])}, have no annotations but about as many confident "
            "predictions as the labelled images. They may not be labelled yet. Without them, mAP "
            f"is {labelled_map:.3f} instead of {mean_ap:.3f}. Label them, or set images to the "
            "labelled images.",
            fix={"images": [images.ids[row] for row in np.flatnonzero(~is_unlabelled)]},
        )


def _iter_empty_runs(has_annotations: BoolArray, names: list[str]) -> Iterator[Int64Array]:
    """Yield the runs of images without annotations, in the order of ids and then of names."""
    # Sorting by length first puts "9.jpg" before "10.jpg".
    by_name = sorted(range(len(names)), key=lambda row: (len(names[row]), names[row]))
    for order in (np.arange(len(names)), np.array(by_name)):
        bounds = np.flatnonzero(np.concatenate([[True], has_annotations[order], [True]]))
        for index in np.flatnonzero(np.diff(bounds) > _MIN_RUN_LENGTH):
            yield order[bounds[index] : bounds[index + 1] - 1]


def find_misspelled_classes(run: ScoredRun, undetected: list[int]) -> dict[int, int]:
    """Map each misspelled label among `undetected` to the label that was meant.

    That class has a name within one edit, more annotations, and predictions on at least half of
    the misspelled class's objects.
    """
    outcomes = Outcomes.from_match_result(run.match_result)
    gt_counts = outcomes.gt_counts
    label_by_variant = {
        variant: int(label)
        for label in np.argsort(gt_counts)
        if outcomes.prediction_counts[label]
        for variant in _list_name_variants(run.classes[label].name)
    }
    misspelled = {}
    for label in undetected:
        variants = _list_name_variants(run.classes[label].name)
        for other in sorted(
            {label_by_variant[each] for each in variants & label_by_variant.keys()}
        ):
            gt_indices = outcomes.find_overlaps(
                outcomes.get_ranked_rows(other), outcomes.iou
            ).gt_index
            found_count = np.count_nonzero(
                outcomes.annotations.label[np.unique(gt_indices)] == label
            )
            if gt_counts[label] < gt_counts[other] and found_count >= gt_counts[label] / 2:
                misspelled[label] = other
    return misspelled


def _list_name_variants(name: str) -> set[str]:
    """Return the letters and digits of `name`, and each result of deleting one of its letters.

    Names that differ by one inserted, replaced or transposed letter share a variant.
    """
    text = re.sub(r"[\W_]", "", name.casefold())
    indices = [index for index, character in enumerate(text) if character.isalpha()]
    return {text, *(text[:index] + text[index + 1 :] for index in indices)} - {""}
