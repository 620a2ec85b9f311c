"""Lay out evaluation results under torchmetrics' keys."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from evalsvc.engine.matching import MatchResult
from evalsvc.engine.summary import MetricCurves
from evalsvc.evaluation.coco_arrays import UNDEFINED, compute_coco_arrays
from evalsvc.geometry.pairs import PairSearches
from evalsvc.runtime.compute import Float64Array
from evalsvc.structures.categorical import Key

_TORCHMETRICS_KEYS = {
    "map": "map",
    "ap50": "map_50",
    "ap75": "map_75",
    "ar50": "mar_iou50",
    "ar75": "mar_iou75",
}
_MIN_POSITIVE_IOU = float(np.finfo(np.float64).tiny)


def build_summary_values(scores: MetricCurves) -> dict[str, np.float64]:
    """Return the summary metrics, with -1 for undefined values."""
    values = {}
    for name, metric in scores.protocol.get_summary_metrics().items():
        key = _TORCHMETRICS_KEYS.get(name, f"m{name}")
        value = scores.compute_mean(metric)
        values[key] = np.float64(UNDEFINED if value is None else value)
    return values


def build_class_values(scores: MetricCurves, *, is_enabled: bool) -> dict[str, Float64Array]:
    """Return the per-class AP and AR, each of shape (K,), or -1 unless `is_enabled`."""
    metrics = scores.protocol.get_class_metrics()
    keys = {
        "map_per_class": metrics["ap"],
        f"mar_{metrics['ar'].max_detections}_per_class": metrics["ar"],
    }
    if not is_enabled:
        return {key: np.array([UNDEFINED]) for key in keys}
    return {
        key: np.nan_to_num(scores.compute_per_class(each), nan=UNDEFINED)
        for key, each in keys.items()
    }


def build_extended_values(
    record: MatchResult, image_ids: Sequence[Key], class_ids: Sequence[Key]
) -> dict[str, Any]:
    """Return pycocotools' arrays, and its IoU matrices by image id and class id."""
    matrices = _compute_iou_matrices(record)
    keys = product(image_ids, class_ids)
    ious: dict[object, object] = {key: matrices.get(group, []) for group, key in enumerate(keys)}
    return {"ious": ious, **compute_coco_arrays(record)._asdict()}


def _compute_iou_matrices(record: MatchResult) -> dict[int, Float64Array]:
    """Return a (detections, annotations) matrix for each `image * class_count + class`.

    Detections are sorted by descending score.
    """
    annotations = record.annotations
    detections = record.detections
    rows = record.ranking.row[record.ranking.rank_in_image < record.protocol.max_detections[-1]]
    groups = (
        detections.image[rows].astype(np.int64) * annotations.class_count + detections.label[rows]
    )
    detection_order = np.argsort(groups, kind="stable")
    rows = rows[detection_order]
    groups = groups[detection_order]

    annotation_groups = (
        annotations.image.astype(np.int64) * annotations.class_count + annotations.label
    )
    annotation_order = np.argsort(annotation_groups, kind="stable")
    sorted_groups = annotation_groups[annotation_order]
    start_indices = np.searchsorted(sorted_groups, groups).astype(np.int32)
    stop_indices = np.searchsorted(sorted_groups, groups, side="right").astype(np.int32)
    pairs = annotations.find_pairs(
        detections, PairSearches(rows, start_indices, stop_indices), _MIN_POSITIVE_IOU
    )

    # The matrices are concatenated in one flat array, with one row for each detection.
    widths = stop_indices - start_indices
    row_starts = np.cumsum(widths) - widths
    columns = np.argsort(annotation_order)[pairs.gt_index] - start_indices[pairs.search]
    flat_ious = np.zeros(widths.sum())
    flat_ious[row_starts[pairs.search] + columns] = pairs.iou

    matrices = {}
    unique_groups = np.unique(groups, return_index=True, return_counts=True)
    for group, first_row, height in zip(*unique_groups, strict=True):
        if width := widths[first_row]:
            start = row_starts[first_row]
            matrices[int(group)] = flat_ious[start : start + height * width].reshape(height, width)
    return matrices
