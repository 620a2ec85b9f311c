"""The fields of an image record. Each is read for many images at once into one column."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalsvc.formats.in_memory.arrays import (
    Array,
    concatenate_arrays,
    concatenate_numeric_arrays,
    to_keys,
)
from evalsvc.formats.in_memory.dense_masks import encode_masks
from evalsvc.formats.in_memory.layouts import to_json_value
from evalsvc.schemas.option_types import IouType


class RecordField(NamedTuple):
    """The reader, empty column and default value of one record field."""

    # Copies the values of non-empty images into one column. Raises ValueError if they are invalid.
    read: Callable[[Sequence[Any]], Array]
    empty: Array
    default: float | None = None  # for the rows of an image that lacks the field


class ShapeField(NamedTuple):
    """The record field that an IoU type evaluates, and its name in COCO JSON."""

    name: str
    coco_name: str
    field: RecordField
    needs_target_boxes: bool = False


def _flatten_column(column: Array) -> Array:
    if column.size != len(column):
        raise ValueError(f"has shape {column.shape}, expected (N,)")
    return column.ravel()


def _read_labels(parts: Sequence[Any]) -> Array:
    return to_keys(_flatten_column(concatenate_arrays(parts)))


def _read_scalars(parts: Sequence[Any]) -> Array:
    return _flatten_column(concatenate_numeric_arrays(parts))


def _read_boxes(parts: Sequence[Any]) -> Array:
    column = concatenate_numeric_arrays(parts)
    if column.shape[1:] not in ((4,), (5,), (8,), (4, 2)):
        raise ValueError(
            f"has shape {column.shape}, expected (N, 4), or (N, 5) or (N, 4, 2) if oriented"
        )
    return column.reshape(len(column), -1)


def _read_keypoints(parts: Sequence[Any]) -> Array:
    """Return keypoints as (N, 3K), as in COCO. Those with only x and y are marked visible."""
    column = concatenate_numeric_arrays(parts)
    if column.ndim == 3 and column.shape[2] == 2:
        column = np.dstack([column, np.ones(column.shape[:2])])
    is_flat = column.ndim == 2 and column.shape[1] % 3 == 0
    if not column.size or not (is_flat or column.shape[2:] == (3,)):
        raise ValueError(f"has shape {column.shape}, expected (N, K, 3)")
    return column.reshape(len(column), -1)


def _read_masks(parts: Sequence[Any]) -> Array:
    """Return an (N,) object array of COCO RLE dicts."""
    masks: list[object] = []
    for part in parts:
        masks += map(_copy_rle, part) if is_rle_list(part) else encode_masks(part)
    return np.fromiter(masks, object, len(masks))


def is_rle_list(masks: Any) -> bool:
    """Return whether `masks` is a list of RLE dicts rather than dense masks."""
    return isinstance(masks, list | tuple) and bool(masks) and isinstance(masks[0], Mapping)


def _copy_rle(rle: object) -> dict[str, object]:
    if not isinstance(rle, Mapping) or not rle.keys() >= {"size", "counts"}:
        raise ValueError('must contain RLE dicts with the keys "size" and "counts"')
    height, width = rle["size"]
    counts = rle["counts"]
    if not isinstance(counts, str):
        counts = (
            list(map(int, counts)) if isinstance(counts, list | tuple) else to_json_value(counts)
        )
    return {"size": [int(height), int(width)], "counts": counts}


_BOXES = ShapeField("boxes", "bbox", RecordField(_read_boxes, np.empty((0, 4))))
SHAPE_FIELDS: dict[IouType, ShapeField] = {
    "bbox": _BOXES,
    "obb": _BOXES,
    "segm": ShapeField("masks", "segmentation", RecordField(_read_masks, np.empty(0, object))),
    "keypoints": ShapeField(
        "keypoints",
        "keypoints",
        RecordField(_read_keypoints, np.empty((0, 3))),
        needs_target_boxes=True,
    ),
}
FIELDS = {
    "labels": RecordField(_read_labels, np.empty(0, np.int64)),
    "scores": RecordField(_read_scalars, np.empty(0)),
    "iscrowd": RecordField(_read_scalars, np.empty(0), default=0),
    "area": RecordField(_read_scalars, np.empty(0), default=np.nan),
    **{shape.name: shape.field for shape in SHAPE_FIELDS.values()},
}
