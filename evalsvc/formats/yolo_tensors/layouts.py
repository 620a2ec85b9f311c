"""Decode one image's YOLO tensors into candidate boxes, for each supported layout.

In an anchor-based head, a slot is one anchor in one grid cell.
"""

from typing import NamedTuple

import numpy as np

from evalsvc import limits
from evalsvc.errors import InputError
from evalsvc.formats.yolo_tensors.npz import Tensor
from evalsvc.geometry.frames import Frame
from evalsvc.runtime.compute import Float64Array, Int64Array
from evalsvc.schemas.option_types import YoloLayout
from evalsvc.schemas.options import PredictionOptions
from evalsvc.structures.yolo_heads import DecodedHead, compute_sigmoid

HEAD_LAYOUTS: tuple[YoloLayout, ...] = ("v3_heads", "v5_heads")


def are_heads(tensors: list[Tensor]) -> bool:
    """Return whether all `tensors` are non-empty and 4-D, with the same last dimension 5 + C."""
    shapes = [each.shape for each in tensors]
    return all(len(each) == 4 and each[3] == shapes[0][3] > 5 and min(each) > 0 for each in shapes)


def to_grid_major(heads: list[Tensor], anchor_count: int) -> list[Tensor] | None:
    """Return `heads` as (S, S, A, 5 + C), or None if their anchors do not total `anchor_count`."""
    if sum(head.shape[2] for head in heads) == anchor_count:
        return heads
    if sum(head.shape[0] for head in heads) == anchor_count:  # PyTorch's order
        return [np.moveaxis(head, 0, 2) for head in heads]
    return None


def decode_heads(
    heads: list[Tensor], anchors: Float64Array, input_size: Float64Array, layout: YoloLayout
) -> list[DecodedHead]:
    """Decode (S, S, A, 5 + C) `heads`, finest grid first, which takes the first `anchors`.

    `anchors` (total A, 2) and `input_size` (2,) are widths and heights in pixels.
    """
    decoded = []
    for head in sorted(heads, key=lambda head: -head.shape[0]):
        head_anchors, anchors = np.split(anchors, [head.shape[2]])
        decoded.append(_decode_head(head, head_anchors, input_size, layout))
    return decoded


def _decode_head(
    logits: Tensor, anchors: Float64Array, input_size: Float64Array, layout: YoloLayout
) -> DecodedHead:
    rows, columns = logits.shape[:2]
    if layout == "v3_heads":
        cell_offset = compute_sigmoid(logits[..., :2])
        with np.errstate(over="ignore"):
            size = anchors * np.exp(logits[..., 2:4].astype(np.float64))
    else:
        cell_offset = 2 * compute_sigmoid(logits[..., :2]) - 0.5
        size = anchors * (2 * compute_sigmoid(logits[..., 2:4])) ** 2
    cell = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1)[:, :, None]
    stride = input_size / (columns, rows)
    return DecodedHead(
        (cell_offset + cell) * stride,
        size,
        compute_sigmoid(logits[..., 4]),
        logits[..., 5:],
        stride,
    )


class CandidateBoxes(NamedTuple):
    """Boxes before NMS whose score is at least `min_score`."""

    boxes: Float64Array  # xyxy for end_to_end, and otherwise cxcywh
    label: Int64Array
    score: Float64Array


def extract_head_candidates(
    tensors: list[Tensor],
    layout: YoloLayout,
    min_score: float,
    options: PredictionOptions,
    location: str,
) -> CandidateBoxes:
    """Decode head `tensors` into the candidates whose score is at least `min_score`."""
    return concatenate_candidates(
        [
            _extract_slot_candidates(each, min_score)
            for each in decode_slots(tensors, layout, options, location)
        ]
    )


def decode_slots(
    tensors: list[Tensor], layout: YoloLayout, options: PredictionOptions, location: str
) -> list[DecodedHead]:
    """Decode head `tensors` with the anchors and input size in `options`.

    Raises `InputError`, naming `location`, if those are missing or do not match the shapes.
    """
    heads = to_grid_major(tensors, len(options.anchors or ()))
    frame_kind, _, frame_size = (options.frame or "").partition(":")
    size = options.input_size or (frame_kind != "shorter_side" and frame_size)  # not an input size
    if heads is None or not size:
        shapes = [each.shape for each in tensors]
        anchor_count = min(sum(shape[axis] for shape in shapes) for axis in (0, 2))
        raise InputError(
            "invalid_option",
            f"{location} has heads of shapes {shapes}, which require {anchor_count} anchors and "
            f"an input size. Set anchors to {anchor_count} pairs, and set input_size or frame.",
        )
    input_size = np.array(size.split("x"), float)
    if Frame.from_string(options.frame or "original").kind == "letterbox_rect":
        # The input size varies by image: the longer side is full size, and cells are square.
        grid = np.array(heads[0].shape[1::-1])
        input_size = grid * (input_size / grid).min()
    return decode_heads(heads, np.array(options.anchors), input_size, layout)


def to_export_rows(output: Tensor, layout: YoloLayout) -> Tensor:
    """Return an export's 2-D `output` with one row for each box."""
    return output.T if layout == "v8_columns" else output


def count_classes(output: Tensor, layout: YoloLayout) -> int | None:
    """Return the number of class scores in `output`, or None if `layout` has class ids instead."""
    if layout == "end_to_end":
        return None
    has_objectness = layout in (*HEAD_LAYOUTS, "v5_rows")
    return int(to_export_rows(output, layout).shape[-1]) - (5 if has_objectness else 4)


def extract_export_candidates(
    output: Tensor, layout: YoloLayout, min_score: float
) -> CandidateBoxes | None:
    """Return the candidates in an export's 2-D `output`, or None if it does not match `layout`."""
    rows = to_export_rows(output, layout)
    boxes = rows[:, :4]
    score_columns = rows[:, 4:]
    if layout == "end_to_end":
        return _decode_end_to_end(rows, min_score) if score_columns.shape[1] == 2 else None
    if not score_columns.shape[1] or not _are_probabilities(score_columns):
        return None
    if layout != "v5_rows":
        return _filter_by_score(min_score, boxes, score_columns)
    if score_columns.shape[1] == 1:
        return None
    return _filter_by_score(
        min_score, boxes, score_columns[:, :1].astype(np.float64) * score_columns[:, 1:]
    )


def concatenate_candidates(parts: list[CandidateBoxes]) -> CandidateBoxes:
    """Concatenate `parts`, which may be empty."""
    empty = CandidateBoxes(np.empty((0, 4)), np.empty(0, np.int64), np.empty(0))
    return CandidateBoxes(*map(np.concatenate, zip(empty, *parts, strict=True)))


def _extract_slot_candidates(slots: DecodedHead, min_score: float) -> CandidateBoxes:
    keep = slots.objectness >= min_score  # no score is above its slot's objectness
    boxes = np.hstack([slots.centre[keep], slots.size[keep]])
    scores = slots.objectness[keep, None] * slots.compute_class_probabilities(keep)
    return _filter_by_score(min_score, boxes, scores)


def _decode_end_to_end(rows: Tensor, min_score: float) -> CandidateBoxes | None:
    """Decode (N, 6) `rows` of xyxy, score and class. All-zero rows are padding."""
    rows = rows[rows.any(axis=1)].astype(np.float64)
    score, label = rows[:, 4:].T
    is_valid_label = (label == np.round(label)) & (label >= 0) & (label < limits.CLASSES)
    if not _are_probabilities(score) or not is_valid_label.all():
        return None
    keep = score >= min_score
    return CandidateBoxes(rows[keep, :4], label[keep].astype(np.int64), score[keep])


def _filter_by_score(min_score: float, boxes: Tensor, scores: Tensor) -> CandidateBoxes:
    row, label = np.nonzero(scores >= min_score)
    return CandidateBoxes(
        boxes[row].astype(np.float64), label, scores[row, label].astype(np.float64)
    )


def _are_probabilities(values: Tensor) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1)
