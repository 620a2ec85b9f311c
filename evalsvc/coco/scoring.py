"""Matches and curves under pycocotools' `params`, with each axis in the order of `params`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalsvc.analysis.scoring import ScoredRun
from evalsvc.coco.inputs import make_id_mask
from evalsvc.coco.settings import MatchParams
from evalsvc.diagnosis.interpretation import Interpretation
from evalsvc.engine.columns import Subset
from evalsvc.engine.matching import MatchResult, match_detections
from evalsvc.engine.protocols.registry import resolve_scoring
from evalsvc.evaluation.coco_arrays import UNDEFINED, CocoArrays, compute_coco_arrays
from evalsvc.evaluation.pipeline import ScoredPredictions, match_and_summarize
from evalsvc.runtime.compute import Float64Array, IndexArray, find_true_indices
from evalsvc.schemas.options import ScoringOptions
from evalsvc.structures.key_index import find_indices_by_id

_MAX_AREA_RANGES_PER_MATCH = 8  # the matcher's tables double in size with each area range


class CocoMatches(NamedTuple):
    """The state that `COCOeval.evaluate` passes to `COCOeval.accumulate`."""

    params: MatchParams
    records: list[MatchResult]  # each covers the next few area ranges
    class_indices: IndexArray  # (K,) the index in the records of each class of the result


def score_with_params(interpretation: Interpretation, params: MatchParams) -> ScoredPredictions:
    """Run the pipeline under `params`, but with COCO's area ranges, which diagnosis requires."""
    options = ScoringOptions.model_construct(
        iou_type=params.iou_type,
        keypoint_sigmas=params.keypoint_sigmas,
        iou_thresholds=params.iou_thresholds,
        max_detections=sorted(set(params.max_detections)),
        class_agnostic=params.class_agnostic,
    )
    ground_truth = interpretation.ground_truth
    subset = Subset(
        make_id_mask(params.image_ids, ground_truth.images),
        make_id_mask(params.class_ids, ground_truth.classes),
    )
    return match_and_summarize(interpretation, resolve_scoring(options), subset)


def build_matches(run: ScoredRun, params: MatchParams) -> CocoMatches:
    """Return the matches of `run`, recomputed if `params` has another class order or areas."""
    record = run.match_result
    class_indices = find_indices_by_id(params.class_ids, run.ground_truth.classes.ids)
    if params.class_agnostic:
        record = _pool_classes_in_order(run, class_indices)
        class_indices = np.zeros(1, np.int32)
    return CocoMatches(params, list(_match_area_ranges(record, params.area_ranges)), class_indices)


def accumulate_matches(matches: CocoMatches, recall_thresholds: Float64Array) -> CocoArrays:
    """Return the arrays of `eval`. `recall_thresholds` (R,) may repeat and be in any order."""
    # pycocotools stops at the first recall point that is not reached, so each point also requires
    # all earlier ones.
    required_recall = np.maximum.accumulate(recall_thresholds)
    ascending, point_indices = np.unique(recall_thresholds, return_inverse=True)
    max_detections = matches.params.max_detections
    parts = [_accumulate_record(record, max_detections, ascending) for record in matches.records]
    precision, recall, scores = (np.concatenate(each, axis=-2) for each in zip(*parts, strict=True))

    recall = recall.take(matches.class_indices, axis=1)
    is_defined = recall[:, None] != UNDEFINED
    is_unreached = (recall[:, None] < required_recall[:, None, None, None]) & is_defined

    def reorder_curves(curves: Float64Array) -> Float64Array:
        reordered = curves.take(point_indices, axis=1).take(matches.class_indices, axis=2)
        return np.where(is_unreached, 0, reordered)

    return CocoArrays(reorder_curves(precision), recall, reorder_curves(scores))


def _pool_classes_in_order(run: ScoredRun, class_indices: IndexArray) -> MatchResult:
    """Pool the classes in the order of `catIds`, which breaks ties in pycocotools."""
    if np.array_equal(class_indices, np.arange(len(run.ground_truth.classes))):
        return run.match_result

    def order_rows(row_labels: IndexArray) -> IndexArray:
        pooled = np.sort(row_labels)
        return np.concatenate([find_true_indices(pooled == label) for label in class_indices])

    annotations = run.match_result.annotations.take(order_rows(run.ground_truth.annotations.label))
    detections = run.match_result.detections.take(order_rows(run.detections.label))
    return match_detections(annotations, detections, run.match_result.protocol)


def _match_area_ranges(
    record: MatchResult, area_ranges: list[tuple[float, float]]
) -> Iterator[MatchResult]:
    if area_ranges == list(record.protocol.area_ranges.values()):
        yield record
        return
    for start in range(0, len(area_ranges), _MAX_AREA_RANGES_PER_MATCH):
        chunk = area_ranges[start : start + _MAX_AREA_RANGES_PER_MATCH]
        named = {str(index): bounds for index, bounds in enumerate(chunk)}
        yield match_detections(
            record.annotations, record.detections, replace(record.protocol, area_ranges=named)
        )


def _accumulate_record(
    record: MatchResult, max_detections: list[int], recall_thresholds: Float64Array
) -> CocoArrays:
    protocol = replace(record.protocol, recall_thresholds=tuple(recall_thresholds.tolist()))
    return compute_coco_arrays(replace(record, protocol=protocol), max_detections)
