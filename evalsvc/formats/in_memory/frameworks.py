"""Convert supervision and Ultralytics outputs to records, by duck typing and without imports."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from evalsvc.formats.in_memory.arrays import Array, to_array
from evalsvc.geometry.frames import Frame


def to_record(output: Any) -> Mapping[str, Any]:
    """Convert one image's mapping, `Results` or `Detections` to a record, or raise `TypeError`."""
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "orig_shape") and hasattr(output, "boxes"):
        return _from_ultralytics(output)
    if hasattr(output, "xyxy") and hasattr(output, "class_id"):
        return _from_supervision(output)
    raise TypeError(
        f"expected a dict, Results or Detections per image, got {type(output).__name__}"
    )


def _from_supervision(detections: Any) -> dict[str, Any]:
    record = {
        "boxes": detections.data.get("xyxyxyxy", detections.xyxy),
        "labels": detections.class_id,
        "scores": detections.confidence,
        "masks": detections.mask,
    }
    names = detections.data.get("class_name")
    if names is not None and detections.class_id is None:
        record["labels"] = names
    elif names is not None:
        record["class_names"] = dict(zip(detections.class_id.tolist(), names, strict=True))
    return record


def _from_ultralytics(results: Any) -> dict[str, Any]:
    is_oriented = getattr(results, "obb", None) is not None
    boxes = results.obb if is_oriented else results.boxes
    if boxes is None:
        raise ValueError("Results.boxes is None; use a detection, segmentation or pose model")
    record = {
        "image_id": str(results.path),
        "boxes": boxes.xyxyxyxy if is_oriented else boxes.xyxy,
        "labels": boxes.cls,
        "scores": boxes.conf,
        "class_names": results.names,
    }
    if results.masks is not None:
        record["masks"] = _remove_letterbox(to_array(results.masks.data), *results.orig_shape)
    if results.keypoints is not None and len(results.boxes):
        record["keypoints"] = results.keypoints.data
    return record


def _remove_letterbox(masks: Array, height: int, width: int) -> Array:
    """Resize (N, H, W) `masks` from the letterboxed network input to (N, `height`, `width`).

    Ultralytics rescales boxes to the original image, but not masks.
    """
    _, input_height, input_width = masks.shape
    frame = Frame("letterbox", input_width, input_height)
    [gain], [padding] = frame.compute_transform(np.array([[width, height]], np.float64))

    def compute_source_indices(side: int, axis: int) -> Array:
        centers = (np.arange(side) + 0.5) * round(side * gain[axis]) / side
        return np.asarray(int(padding[axis]) + centers.astype(np.int64))

    rows = masks.take(compute_source_indices(height, axis=1), axis=1)
    return rows.take(compute_source_indices(width, axis=0), axis=2)
