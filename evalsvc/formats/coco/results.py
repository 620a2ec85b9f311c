"""Reader for COCO results: a JSON array with one record per prediction."""

import re
from dataclasses import replace
from operator import attrgetter
from typing import Any

import msgspec

from evalsvc.formats.coco.oriented import OrientedField, attach_fallback_corners, read_box_columns
from evalsvc.formats.coco.shapes import make_shape_readers
from evalsvc.formats.json.records import Box, map_records, peek_first_record
from evalsvc.io.source import Content
from evalsvc.schemas.option_types import IouType
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical, Key
from evalsvc.structures.raw import FieldKind, RawBoxes, RawPredictions, make_record_locator
from evalsvc.structures.tables import build_image_table

COCO_FIELDS: dict[FieldKind, str] = {"image": "image_id", "label": "category_id", "box": "bbox"}
_SHAPE_FIELDS: dict[IouType, str] = {
    "bbox": "bbox",
    "segm": "segmentation",
    "keypoints": "keypoints",
}
_CLASS_NAME_PATTERN = re.compile(rb'"((?:category|class|label)(?:_name)?)"\s*:\s*"')
_BOX_PATTERN = re.compile(rb'"bbox"\s*:\s*\[\s*[-\d]')
_HEAD_BYTES = 1 << 18


class CocoResultBase(msgspec.Struct, gc=False):
    """A result without geometry fields."""

    image_id: Key
    category_id: Key
    score: float


class CocoBoxResult(CocoResultBase, gc=False):
    """A result with an axis-aligned `bbox` in xywh format."""

    bbox: Box


class NamedBoxResult(CocoBoxResult, gc=False):
    """A box result with `file_name`, which joins more reliably than the ids of Ultralytics.

    Ultralytics derives `image_id` from the file name.
    """

    file_name: Key = ""


class NamedResultBase(CocoResultBase, gc=False):
    """A result with `file_name` and without geometry fields."""

    file_name: Key = ""


def read_results(content: Content, root: str) -> RawPredictions:
    """Read the COCO results in `content`.

    Raises InputError, with a path that starts at `root`, for invalid JSON or an invalid record.
    """
    sample_record = peek_first_record(content)
    oriented = OrientedField.from_record(sample_record)
    box_source = "bbox" if oriented else _detect_box_source(sample_record)
    has_names = isinstance(sample_record.get("file_name"), str)
    record_type: type[msgspec.Struct] = NamedBoxResult if has_names else CocoBoxResult
    base_type = NamedResultBase if has_names else CocoResultBase
    if oriented:
        record_type = oriented.make_record_type(base_type, sample_record)
    elif box_source != "bbox":
        record_type = CocoResultBase
    oriented, columns = read_box_columns(content, record_type, root, oriented, base_type)

    image = Categorical.from_values(columns["image_id"])
    images = None
    if "file_name" in columns:
        image, images = build_image_table(image, Categorical.from_values(columns["file_name"]))
    extras = {name: column for name, column in columns.items() if not hasattr(record_type, name)}
    shapes = make_shape_readers(content, root, extras)
    if box_source != "bbox":
        shapes = {box_source: shapes[box_source]} | shapes
    boxes = RawBoxes(columns["bbox"], "xywh") if "bbox" in columns else None
    raw = RawPredictions(
        format="coco",
        image=image,
        label=Categorical.from_values(columns["category_id"]),
        locate=make_record_locator(root, COCO_FIELDS),
        boxes=oriented.get_boxes(columns) if oriented else boxes,
        shapes=shapes,
        absent_iou_types=find_absent_iou_types(sample_record),
        score=columns["score"],
        images=images,
    )
    if field := _CLASS_NAME_PATTERN.search(content, endpos=_HEAD_BYTES):
        raw = _add_class_names(raw, content, root, bytes(field[1]).decode())
    if box_source != "bbox" and _BOX_PATTERN.search(content, endpos=_HEAD_BYTES):
        message = (
            f"{root}[0] has no bbox, so every box is derived from its {_SHAPE_FIELDS[box_source]}, "
            "and the bbox of other records is not used. Give every record a bbox to use them."
        )
        raw = raw.add_findings([Finding(code="columns_assumed", message=message)])
    if oriented:
        return oriented.attach_geometry(raw, columns)
    return attach_fallback_corners(raw, sample_record, content, root)


def _add_class_names(
    raw: RawPredictions, content: Content, root: str, field: str
) -> RawPredictions:
    """Name the classes of `raw` by `field`. SAHI's names are right, and its ids are the model's."""
    record_type = msgspec.defstruct("ClassName", [(field, Any, "")], gc=False)
    values = map_records(content, record_type, root, transform=attrgetter(field))
    names = Categorical.from_values([value if isinstance(value, str) else "" for value in values])
    are_ids_distinct = raw.label.find_value_names(names) is not None
    if not are_ids_distinct and field.endswith("_name") and "" not in names.values:
        return replace(raw, label=names)
    return raw.add_class_names(names)


def find_absent_iou_types(record: dict[str, Any]) -> frozenset[IouType]:
    """Return the IoU types whose field is missing or empty in `record`."""
    return frozenset(iou_type for iou_type, field in _SHAPE_FIELDS.items() if not record.get(field))


def _detect_box_source(sample_record: dict[str, Any]) -> IouType:
    """Return the IoU type to derive boxes from. As in pycocotools, the first record decides."""
    return next(
        (iou_type for iou_type, field in _SHAPE_FIELDS.items() if sample_record.get(field)), "bbox"
    )
