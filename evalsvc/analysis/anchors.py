"""Measures how well the anchors and grids of a YOLO head match a dataset."""

from typing import NamedTuple

import numpy as np

from evalsvc.engine.columns import Annotations
from evalsvc.errors import InputError
from evalsvc.geometry.box_formats import encode_boxes
from evalsvc.geometry.boxes import Boxes, compute_iou_matrix
from evalsvc.geometry.frames import Frame
from evalsvc.loading.coordinates import get_scaling_sizes
from evalsvc.runtime.compute import Float64Array, Int64Array, find_true_indices
from evalsvc.schemas.analyses import AnchorFit, AnchorOptions, Collision
from evalsvc.structures.ground_truth import GroundTruth

_MAX_COLLISIONS = 100


class AnchorAssignment(NamedTuple):
    """The anchor and grid cell assigned to each of N annotations."""

    anchor: Int64Array
    cell: Int64Array  # (N, 2) column and row
    iou: Float64Array  # between the box and its anchor, both at the origin


def transform_annotations_to_frame(
    ground_truth: GroundTruth, frame: Frame
) -> tuple[Annotations, Float64Array]:
    """Return the non-crowd, non-ignored annotations and their (N, 4) cxcywh boxes in `frame`.

    Raises `InputError` if `frame` needs an image size that is unknown.
    """
    annotations = ground_truth.annotations.take(
        find_true_indices(~(ground_truth.annotations.crowd | ground_truth.annotations.ignored))
    )
    sizes = get_scaling_sizes(
        ground_truth.images.sizes, "xywh", frame, has_no_image_sizes=ground_truth.has_no_image_sizes
    )
    if not sizes[annotations.image].all():
        raise InputError(
            "missing_image_size",
            f"frame={frame} requires the size of every image. Add width and height to the "
            "ground truth images.",
        )
    return annotations, encode_boxes(annotations.boxes, "cxcywh", frame, annotations.image, sizes)


def assign_anchors(
    cxcywh: Float64Array, anchors: Float64Array, strides: Float64Array
) -> AnchorAssignment:
    """Assign each box to the anchor with the highest IoU and the cell containing its centre.

    `cxcywh` is (N, 4), `anchors` is (A, 2) widths and heights, and `strides` is (A, 1) or (A, 2).
    """
    ious = compute_iou_matrix(
        _make_boxes_at_origin(cxcywh[:, 2:]), _make_boxes_at_origin(anchors)
    )  # (objects, anchors)
    anchor = ious.argmax(axis=1)
    cell = (cxcywh[:, :2] // strides[anchor]).astype(np.int64)
    return AnchorAssignment(anchor, cell, ious.max(axis=1))


def compute_anchor_fit(ground_truth: GroundTruth, options: AnchorOptions) -> AnchorFit:
    """Compute the best possible recall, mean IoU and slot collisions of `options.anchors`.

    Raises `InputError` if the anchor count is not a multiple of the stride count.
    """
    anchors = np.array(options.anchors)
    if len(anchors) % len(options.strides):
        detail = (
            f"anchors has {len(anchors)} entries, which is not a multiple of the "
            f"{len(options.strides)} entries in strides. Set the same number of anchors per stride."
        )
        raise InputError("invalid_option", detail)
    annotations, cxcywh = transform_annotations_to_frame(
        ground_truth, Frame.from_string(options.frame)
    )
    strides = np.repeat(options.strides, len(anchors) // len(options.strides))
    anchor, cell, iou = assign_anchors(cxcywh, anchors, strides[:, None].astype(np.float64))

    # A slot is one anchor in one cell of one image. It can predict only one object.
    assigned_slots = np.column_stack([annotations.image, anchor, cell])
    slots, slot_indices, slot_counts = np.unique(
        assigned_slots, axis=0, return_inverse=True, return_counts=True
    )
    has_collision = slot_counts > 1
    collisions = []
    for slot in np.flatnonzero(has_collision)[:_MAX_COLLISIONS]:
        image, slot_anchor, *slot_cell = slots[slot].tolist()
        boxes = annotations.boxes.xywh[slot_indices == slot]
        collisions.append(
            Collision(
                image_id=ground_truth.images.ids[image],
                anchor=slot_anchor,
                cell=slot_cell,
                boxes=boxes.tolist(),
            )
        )
    return AnchorFit(
        objects=len(annotations),
        best_possible_recall=len(slots) / len(annotations) if len(annotations) else None,
        mean_iou=iou.mean() if len(annotations) else None,
        objects_by_anchor=np.bincount(anchor, minlength=len(anchors)).tolist(),
        colliding_objects=int(slot_counts[has_collision].sum()),
        collisions=collisions,
    )


def _make_boxes_at_origin(sizes: Float64Array) -> Boxes:
    """Return boxes with the (N, 2) `sizes` at the origin, so that IoU compares only shapes."""
    return Boxes(np.hstack([np.zeros_like(sizes), sizes]))
