"""Non-maximum suppression (NMS) over the detections of a whole dataset."""

import numpy as np

from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.sorting import argsort_by_group, compute_group_starts, sort_rows
from evalsvc.geometry.nms import compute_keep_mask
from evalsvc.geometry.pairs import Pairs, PairSearches
from evalsvc.geometry.registry import SHAPE_KINDS
from evalsvc.runtime.compute import BoolArray, IndexArray, compile_kernel, find_true_indices
from evalsvc.schemas.option_types import IouType

_BATCH_ROWS = 4096


def apply_nms(
    detections: Detections,
    iou_threshold: float,
    *,
    class_agnostic: bool,
    iou_type: IouType = "bbox",
) -> IndexArray:
    """Return the indices of the detections that NMS keeps, in file order.

    NMS runs per image, and per class unless `class_agnostic`. On equal scores, the earlier row is
    kept. Raises LimitError if there are too many boxes to compare.
    """
    image = detections.image
    label = np.zeros_like(image) if class_agnostic else detections.label
    image_count = int(image.max(initial=0)) + 1
    class_count = int(label.max(initial=0)) + 1
    rows = np.arange(len(image), dtype=np.int32)
    by_class = sort_rows(rows, label, class_count, detections.score, descending=True)
    order = argsort_by_group(image, compute_group_starts(image, image_count), by_class)
    if SHAPE_KINDS[iou_type].replaces_boxes:
        annotations = _to_annotations(detections, label, image_count, class_count)
        return rows[_compute_shape_keep_mask(annotations, detections, order, iou_threshold)]

    starts_image = np.diff(image.take(order), prepend=-1) != 0
    starts_class = np.diff(label.take(order), prepend=-1) != 0
    starts = find_true_indices(np.append(starts_image | starts_class, True))
    return rows[compute_keep_mask(detections.boxes, order, starts, float(iou_threshold))]


def _to_annotations(
    detections: Detections, label: IndexArray, image_count: int, class_count: int
) -> Annotations:
    all_false = np.zeros(len(detections), np.bool_)
    return Annotations(
        boxes=detections.boxes,
        shapes=detections.shapes,
        image=detections.image,
        label=label,
        area=detections.area,
        crowd=all_false,
        ignored=all_false,
        image_count=image_count,
        class_count=class_count,
    )


def _compute_shape_keep_mask(
    annotations: Annotations, detections: Detections, order: IndexArray, iou_threshold: float
) -> BoolArray:
    """Run NMS with the pair search. `annotations` holds the same shapes as `detections`."""
    group = annotations.image.astype(np.int64) * annotations.class_count + annotations.label
    slot_groups = group[annotations.index.sweep.row]
    min_iou = float(np.nextafter(iou_threshold, np.inf))
    is_kept = np.ones(len(order), np.bool_)
    for start in range(0, len(order), _BATCH_ROWS):
        rows = order[start : start + _BATCH_ROWS]
        rows = rows[is_kept[rows]]
        first = np.searchsorted(slot_groups, group[rows], side="left").astype(np.int32)
        stop = np.searchsorted(slot_groups, group[rows], side="right").astype(np.int32)
        _suppress_pairs(
            rows,
            annotations.find_pairs(detections, PairSearches(rows, first, stop), min_iou),
            is_kept,
        )
    return is_kept


@compile_kernel
def _suppress_pairs(rows: IndexArray, pairs: Pairs, is_kept: BoolArray) -> None:
    """Clear `is_kept` for each detection that overlaps a kept one.

    `rows` is in descending score order and IoU is symmetric, so a kept detection overlaps no kept
    detection with a higher score.
    """
    for pair, search in enumerate(pairs.search):
        if is_kept[rows[search]] and pairs.gt_index[pair] != rows[search]:
            is_kept[pairs.gt_index[pair]] = False
