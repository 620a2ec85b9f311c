"""Convert in-memory data to raw annotations."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import msgspec
import numpy as np

from evalsvc.errors import InputError
from evalsvc.formats.coco import records_fast_path
from evalsvc.formats.coco.shapes import make_shape_readers
from evalsvc.formats.in_memory.batches import read_batch
from evalsvc.formats.in_memory.fields import FIELDS, SHAPE_FIELDS
from evalsvc.formats.in_memory.layouts import (
    ColumnTable,
    ImageBatch,
    ImageRecords,
    InMemory,
    JsonDocument,
    detect_layout,
    remove_derived_boxes,
    to_json_value,
    translate_conversion_errors,
)
from evalsvc.formats.oriented_boxes import attach_corners, compute_enclosing_boxes
from evalsvc.formats.per_image import make_image_locator
from evalsvc.geometry.boxes import Boxes
from evalsvc.runtime.compute import Float64Array, IndexArray
from evalsvc.schemas.option_types import IouType
from evalsvc.structures.categorical import Categorical, Key
from evalsvc.structures.raw import (
    DecodedShapes,
    RawAnnotations,
    RawBoxes,
    RawOrientedBoxes,
    RawPredictions,
    RawRecords,
    RawShapes,
    Role,
)
from evalsvc.structures.tables import ClassTable, ImageInfoTable
lazy from evalsvc.formats.in_memory.tables import read_table
lazy from evalsvc.formats.tabular.tables import BoxTable


def read_ground_truth(data: InMemory) -> RawAnnotations | bytes:
    """Read `data` as ground truth. A `JsonDocument` is returned as JSON for the file readers."""
    with translate_conversion_errors("ground_truth"):
        layout = detect_layout(data)
        return (
            _encode_json(layout)
            if isinstance(layout, JsonDocument)
            else to_raw_ground_truth(layout)
        )


def read_predictions(data: InMemory) -> RawPredictions | bytes:
    """Read `data` as predictions. A `JsonDocument` may be returned as JSON for the file readers."""
    with translate_conversion_errors("predictions"):
        layout = detect_layout(remove_derived_boxes(data))
        if not isinstance(layout, JsonDocument):
            return to_raw_predictions(layout)
        if isinstance(layout.content, list) and layout.content:
            raw = records_fast_path.read_box_records(layout.content, "predictions")
            if raw is not None:
                return raw
        return _encode_json(layout)


def to_raw_ground_truth(layout: ColumnTable | ImageRecords | ImageBatch) -> RawAnnotations:
    """Convert `layout` to raw ground truth, or raise `InputError`."""
    with translate_conversion_errors("ground_truth"):
        if isinstance(layout, ColumnTable):
            return _read_box_table(layout, "ground_truth").to_ground_truth()
        return _build_ground_truth(_to_batch(layout, "ground_truth"))


def to_raw_predictions(layout: ColumnTable | ImageRecords | ImageBatch) -> RawPredictions:
    """Convert `layout` to raw predictions, or raise `InputError`."""
    with translate_conversion_errors("predictions"):
        if isinstance(layout, ColumnTable):
            raw = _read_box_table(layout, "predictions").to_predictions()
            return replace(raw, score=raw.score.copy())
        return _build_predictions(_to_batch(layout, "predictions"))


def _encode_json(document: JsonDocument) -> bytes:
    content = document.content
    if isinstance(content, Mapping) and "annotations" in content:
        content = {**content, "annotations": _decode_rle_counts(content["annotations"])}
    return msgspec.json.encode(_decode_rle_counts(content), enc_hook=to_json_value)


def _decode_rle_counts(records: object) -> object:
    """Decode pycocotools' RLE counts from bytes, which msgspec would encode as Base64."""
    if not isinstance(records, list | tuple):
        return records
    decoded = list(records)
    for index, record in enumerate(records):
        mask = record.get("segmentation") if isinstance(record, dict) else None
        if isinstance(mask, dict) and isinstance(mask.get("counts"), bytes):
            decoded[index] = record | {"segmentation": mask | {"counts": mask["counts"].decode()}}
    return decoded


def _read_box_table(table: ColumnTable, role: Role) -> BoxTable:
    return read_table(table.columns, role)


def _to_batch(layout: ImageRecords | ImageBatch, role: Role) -> ImageBatch:
    batch = read_batch(layout, role) if isinstance(layout, ImageRecords) else layout
    if any(batch.counts):
        return batch
    return replace(batch, columns={name: field.empty for name, field in FIELDS.items()})


def _build_ground_truth(batch: ImageBatch) -> RawAnnotations:
    if all(each is None for each in batch.ids):
        batch = replace(batch, ids=list(range(len(batch.ids))))
    annotations = _build_annotations(batch, "ground_truth")
    sizes = np.array(batch.sizes, np.float64).reshape(-1, 2)
    ids = cast(list[Key], batch.ids)
    images = ImageInfoTable(ids, [key if isinstance(key, str) else None for key in ids], sizes)

    boxes = _extract_boxes(batch)
    area = batch.columns.get("area", np.zeros(len(annotations)))
    area = np.where(area > 0, area.astype(np.float64), np.nan)  # as torchmetrics reads it
    shapes = dict(annotations.shapes)
    if "segm" in shapes and (boxes is None or np.isnan(area).any()):
        rows = np.arange(len(annotations), dtype=np.int32)
        masks = shapes["segm"].read_shapes(rows, sizes.repeat(batch.counts, axis=0), fallback=None)
        shapes["segm"] = _CachedShapes(masks)
        area = np.where(np.isnan(area), masks.shapes.area, area)
        boxes = boxes or RawBoxes(masks.shapes.bounds.xywh, "xywh")
    if boxes is None:
        raise _make_missing_field_error(batch, "ground_truth", "boxes")

    crowd = batch.columns.get("iscrowd")
    raw = RawAnnotations(
        **vars(replace(annotations, images=images, shapes=shapes)),
        boxes=boxes,
        area=area,
        crowd=None if crowd is None else crowd > 0,
    )
    return _attach_oriented_boxes(raw, batch)


def _build_predictions(batch: ImageBatch) -> RawPredictions:
    annotations = _build_annotations(batch, "predictions")
    boxes = _extract_boxes(batch)
    if boxes is None and not annotations.shapes:
        raise _make_missing_field_error(batch, "predictions", "boxes")
    if "scores" not in batch.columns:
        raise _make_missing_field_error(batch, "predictions", "scores")
    raw = RawPredictions(
        **vars(replace(annotations, format="per_image")),
        boxes=boxes,
        score=np.asarray(batch.columns["scores"], np.float64),
        uses_shape_area=True,
    )
    return _attach_oriented_boxes(raw, batch)


def _build_annotations(batch: ImageBatch, role: Role) -> RawRecords:
    if None in batch.ids:
        raise InputError(
            "invalid_record",
            f"{role}[{batch.ids.index(None)}].image_id is missing. "
            "Add image_id to each record, or pass a dict {image_id: record}.",
        )
    label = Categorical.from_values(batch.columns["labels"])
    classes = None
    if batch.class_names:
        ids = list(dict.fromkeys([*batch.class_names, *label.values]))
        classes = ClassTable(ids, [batch.class_names.get(key) for key in ids])
    return RawRecords(
        format=None,
        image=Categorical.from_runs(cast(list[Key], batch.ids), batch.counts),
        label=label,
        locate=make_image_locator(role, batch.counts),
        shapes=_extract_shapes(batch, role),
        classes=classes,
    )


def _extract_boxes(batch: ImageBatch) -> RawBoxes | None:
    if "boxes" not in batch.columns:
        return None
    coordinates = np.asarray(batch.columns["boxes"], np.float64)
    if batch.has_corners:
        return compute_enclosing_boxes(coordinates.reshape(-1, 4, 2))
    return RawBoxes(coordinates[:, :4], batch.box_format)


def _attach_oriented_boxes[Raw: (RawAnnotations, RawPredictions)](
    raw: Raw, batch: ImageBatch
) -> Raw:
    if not batch.has_angles and not batch.has_corners:
        return raw
    coordinates = np.asarray(batch.columns["boxes"], np.float64)
    if batch.has_angles:
        return replace(raw, angles=RawOrientedBoxes(coordinates, convention=None))
    return attach_corners(raw, coordinates.reshape(-1, 4, 2))


def _extract_shapes(batch: ImageBatch, role: Role) -> Mapping[IouType, RawShapes]:
    """Wrap the mask and keypoint columns in the COCO readers, which validate them."""
    shapes: dict[IouType, RawShapes] = {}
    for iou_type, shape in SHAPE_FIELDS.items():
        column = batch.columns.get(shape.name)
        if column is None or shape.name == "boxes":
            continue
        root = f"{role}.instances"
        if column.dtype == object:
            records = msgspec.json.encode([{shape.coco_name: each} for each in column])
            shapes[iou_type] = make_shape_readers(records, root, {})[iou_type]
        else:
            decoded = {shape.coco_name: column.astype(np.float64)}
            shapes[iou_type] = make_shape_readers(b"[]", root, decoded)[iou_type]
    return shapes


@dataclass(frozen=True)
class _CachedShapes:
    """Shapes that were already decoded for all rows."""

    decoded: DecodedShapes

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        """Return the cached shapes at `rows`."""
        return self.decoded._replace(shapes=self.decoded.shapes.take(rows))


def _make_missing_field_error(batch: ImageBatch, role: Role, name: str) -> InputError:
    image_index = np.flatnonzero(batch.counts)[0]
    return InputError("invalid_record", f"{role}[{image_index}].{name} is missing.")
