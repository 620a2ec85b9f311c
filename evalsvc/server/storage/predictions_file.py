"""Serializes a run's predictions as an .npz file, in its dataset's pixels and classes."""

import io
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evalsvc.engine.columns import Detections, Subset
from evalsvc.errors import UnavailableError
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.registry import SHAPE_KINDS
from evalsvc.geometry.shapes import StoredColumns
from evalsvc.runtime.compute import IndexArray, make_index_mask
from evalsvc.schemas.option_types import IouType
from evalsvc.structures.categorical import Key
from evalsvc.structures.ground_truth import GroundTruth

FORMAT_VERSION = 1


class StoredPredictions(NamedTuple):
    """A run's detections, and the images and classes that it was evaluated on."""

    detections: Detections
    subset: Subset


def serialize_predictions(detections: Detections, ground_truth: GroundTruth) -> bytes:
    """Return `detections` as the bytes of an .npz file.

    The image and class ids of `ground_truth` are included, so that the indices stay valid if a
    later release orders them differently.
    """
    header = {
        "format_version": FORMAT_VERSION,
        "image_ids": ground_truth.images.ids,
        "class_ids": ground_truth.classes.ids,
    }
    columns: StoredColumns = {
        "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
        "image": detections.image,
        "label": detections.label,
        "score": detections.score,
        **detections.boxes.to_columns(),
        **detections.shapes.to_columns(),
    }
    if not np.array_equal(detections.area, detections.boxes.area):
        columns = {**columns, "pixel_area": detections.area}
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **columns)
    return file.getvalue()  # a view from getbuffer() raises BufferError if a cycle holds it


def deserialize_predictions(
    content: memoryview, ground_truth: GroundTruth, iou_type: IouType
) -> StoredPredictions:
    """Read the output of `serialize_predictions`, and map its indices to `ground_truth`.

    Raises `UnavailableError` if the file has a newer format version.
    """
    columns = dict(np.load(io.BytesIO(content), allow_pickle=False))
    header = json.loads(columns["header"].tobytes())
    if header["format_version"] > FORMAT_VERSION:
        raise UnavailableError(
            "newer_store",
            f"This run was stored by a newer evalsvc (format_version={header['format_version']}). "
            "Upgrade to read it.",
        )
    boxes = Boxes.from_columns(columns)
    shape_type = SHAPE_KINDS[iou_type].shapes
    image_indices = _map_ids_to_indices(header["image_ids"], ground_truth.images.ids)
    class_indices = _map_ids_to_indices(header["class_ids"], ground_truth.classes.ids)
    detections = Detections(
        boxes=boxes,
        shapes=boxes if isinstance(boxes, shape_type) else shape_type.from_columns(columns),
        image=image_indices.take(columns["image"]),
        label=class_indices.take(columns["label"]),
        area=columns.get("pixel_area", boxes.area),
        score=columns["score"],
    )
    images = make_index_mask(image_indices, len(ground_truth.images))
    return StoredPredictions(
        detections, Subset(images, make_index_mask(class_indices, len(ground_truth.classes)))
    )


def _map_ids_to_indices(stored_ids: Sequence[Key], ids: Sequence[Key]) -> IndexArray:
    index_by_id = {key: index for index, key in enumerate(ids)}
    return np.array([index_by_id[key] for key in stored_ids], np.int32)
