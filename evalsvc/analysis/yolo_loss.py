"""The terms of the YOLO loss (Redmon et al., 2016), computed from raw heads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evalsvc.analysis.anchors import (
    AnchorAssignment,
    assign_anchors,
    transform_annotations_to_frame,
)
from evalsvc.analysis.context import AnalysisContext
from evalsvc.engine.protocols.federation import RaggedArray
from evalsvc.errors import InputError
from evalsvc.geometry.boxes import Boxes, compute_paired_iou
from evalsvc.geometry.frames import Frame
from evalsvc.runtime.compute import Float64Array, IndexArray, Int64Array
from evalsvc.schemas.analyses import ClassLoss, HeadLoss, YoloLoss
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.yolo_heads import DecodedHead, JoinedHeads

_OBJECT_TERMS = ("centre", "size", "confidence", "classification")


class _HeadTargets(NamedTuple):
    """The annotations assigned to a slot in one head of one image."""

    boxes: Float64Array  # cxcywh in the input's pixels
    label: IndexArray
    slot: tuple[Int64Array, Int64Array, Int64Array]  # row, column and anchor


class _HeadErrors(NamedTuple):
    head: int
    label: IndexArray  # (N,)
    object_errors: Float64Array  # (N, 4) squared errors, in the order of _OBJECT_TERMS
    no_object_error: float


def compute_yolo_loss(context: AnalysisContext) -> YoloLoss:
    """Compute each loss term, summed over the slots of an image and averaged over images.

    Raises `InputError` if `context.heads` is None.
    """
    if context.heads is None:
        raise InputError(
            "not_applicable",
            "yolo_loss requires raw YOLO heads, which stored runs do not retain. Set "
            "include=yolo_loss when you submit the heads.",
        )
    errors = list(_compute_head_errors(context, context.heads))
    head_count = 1 + max((each.head for each in errors), default=-1)
    image_count = max(sum(each.head == 0 for each in errors), 1)
    class_count = len(context.run.ground_truth.classes)

    terms = np.zeros((head_count, class_count, len(_OBJECT_TERMS)))
    annotations = np.zeros((head_count, class_count), np.int64)
    no_object_losses = np.zeros(head_count)
    for each in errors:
        np.add.at(terms[each.head], each.label, each.object_errors)
        np.add.at(annotations[each.head], each.label, 1)
        no_object_losses[each.head] += each.no_object_error
    terms[..., :2] *= context.options.lambda_coord
    terms /= image_count
    no_object_losses *= context.options.lambda_noobj / image_count

    def to_loss_term_dict(values: Float64Array) -> dict[str, float]:
        return dict(zip(_OBJECT_TERMS, values.tolist(), strict=True))

    def sum_head_losses(heads: int | slice) -> HeadLoss:
        values = terms[heads].reshape(-1, len(_OBJECT_TERMS)).sum(axis=0)
        return HeadLoss(
            objects=int(annotations[heads].sum()),
            no_object=no_object_losses[heads].sum(),
            total=values.sum() + no_object_losses[heads].sum(),
            **to_loss_term_dict(values),
        )

    classes = context.run.ground_truth.classes
    return YoloLoss(
        overall=sum_head_losses(slice(None)),
        heads=[sum_head_losses(head) for head in range(head_count)],
        classes=[
            ClassLoss(
                id=classes.ids[label],
                name=classes.get_display_name(label),
                objects=int(annotations[:, label].sum()),
                total=terms[:, label].sum(),
                **to_loss_term_dict(terms[:, label].sum(axis=0)),
            )
            for label in np.flatnonzero(annotations.any(axis=0)).tolist()
        ],
    )


def _compute_head_errors(context: AnalysisContext, heads: JoinedHeads) -> Iterator[_HeadErrors]:
    ground_truth = context.run.ground_truth
    annotations, boxes = transform_annotations_to_frame(
        ground_truth, Frame.from_string(heads.frame)
    )
    rows = np.arange(len(annotations), dtype=np.int32)
    by_image = RaggedArray.from_groups(annotations.image, rows, len(ground_truth.images))
    output_labels = find_indices_by_id(heads.class_ids, ground_truth.classes.ids)
    images = find_indices_by_id(heads.image_ids, ground_truth.images.ids)

    for image, slots_by_head in zip(images.tolist(), heads.decode(), strict=True):
        if image == UNKNOWN:  # not in the evaluated subset
            continue
        image_rows = by_image.values[by_image.start[image] : by_image.start[image + 1]]
        anchor_counts = [slots.objectness.shape[2] for slots in slots_by_head]
        strides = np.repeat([slots.stride for slots in slots_by_head], anchor_counts, axis=0)
        assignment = assign_anchors(boxes[image_rows], heads.anchors, strides)
        for head, slots in enumerate(slots_by_head):
            first_anchor = sum(anchor_counts[:head])
            targets = _select_head_targets(
                slots, first_anchor, assignment, boxes[image_rows], annotations.label[image_rows]
            )
            is_empty = np.ones(slots.objectness.shape, np.bool_)
            is_empty[targets.slot] = False
            yield _HeadErrors(
                head=head,
                label=targets.label,
                object_errors=_compute_object_errors(slots, targets, output_labels),
                no_object_error=float(np.square(slots.objectness[is_empty]).sum()),
            )


def _select_head_targets(
    slots: DecodedHead,
    first_anchor: int,
    assignment: AnchorAssignment,
    boxes: Float64Array,
    label: IndexArray,
) -> _HeadTargets:
    """Select the annotations of this head. If several share a slot, only the first is used."""
    rows, columns, anchors = slots.objectness.shape
    anchor = assignment.anchor - first_anchor
    column, row = np.clip(assignment.cell, 0, [columns - 1, rows - 1]).T
    in_head = np.flatnonzero((anchor >= 0) & (anchor < anchors))
    _, first_indices = np.unique(
        np.column_stack([row, column, anchor])[in_head], axis=0, return_index=True
    )
    selected = in_head[first_indices]
    return _HeadTargets(
        boxes[selected], label[selected], (row[selected], column[selected], anchor[selected])
    )


def _compute_object_errors(
    slots: DecodedHead, targets: _HeadTargets, output_labels: IndexArray
) -> Float64Array:
    """Return the (N, 4) squared errors of `targets`, as defined in the paper.

    Centres are in cell units, sizes are normalized by the input size, and the confidence target is
    the IoU.
    """
    rows, columns, _ = slots.objectness.shape
    input_size = slots.stride * (columns, rows)
    centre = slots.centre[targets.slot]
    size = slots.size[targets.slot]
    gt_centre = targets.boxes[:, :2]
    gt_size = targets.boxes[:, 2:]
    iou = compute_paired_iou(
        _make_boxes_from_centres(centre, size), _make_boxes_from_centres(gt_centre, gt_size)
    )
    is_gt_class = output_labels == targets.label[:, None]
    return np.column_stack(
        [
            np.square((centre - gt_centre) / slots.stride).sum(axis=1),
            np.square(np.sqrt(size / input_size) - np.sqrt(gt_size / input_size)).sum(axis=1),
            np.square(slots.objectness[targets.slot] - iou),
            np.square(slots.compute_class_probabilities(targets.slot) - is_gt_class).sum(axis=1),
        ]
    )


def _make_boxes_from_centres(centre: Float64Array, size: Float64Array) -> Boxes:
    return Boxes(np.hstack([centre - size / 2, size]))
