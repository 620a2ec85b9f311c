"""Oriented boxes in COCO records: `poly`, `rbox`, `obb`, `bbox` or `segmentation`."""

import re
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from evalsvc.errors import InputError
from evalsvc.formats.json.columns import read_columns
from evalsvc.formats.json.records import Box, Columns, read_records
from evalsvc.formats.normalization import are_normalized
from evalsvc.formats.oriented_boxes import (
    RawCorners,
    attach_corners,
    compute_enclosing_boxes,
    compute_pixel_corners,
)
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.rotation import compute_box_corners
from evalsvc.io.source import Content
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, Int64Array
from evalsvc.schemas.option_types import Angle, IouType
from evalsvc.structures.raw import (
    DecodedShapes,
    FieldKind,
    RawAnnotations,
    RawBoxes,
    RawOrientedBoxes,
    RawPredictions,
    make_record_locator,
)
from evalsvc.structures.validation import raise_if_any

_CxcywhAngle = tuple[float, float, float, float, float]
_CornerCoordinates = tuple[float, float, float, float, float, float, float, float]


class OrientedField(NamedTuple):
    """A field that stores an oriented box as 5 numbers (cx, cy, w, h, angle) or 8 (corners)."""

    name: str
    length: int
    convention: Angle | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> OrientedField | None:
        """Return the first known oriented box field in `record`, or None."""
        return next(
            (
                candidate
                for candidate in _FIELDS
                if _count_numbers(record.get(candidate.name)) == candidate.length
            ),
            None,
        )

    def make_record_type(
        self, base: type[msgspec.Struct], sample_record: dict[str, Any]
    ) -> type[msgspec.Struct]:
        """Subclass `base` with this field, and with `bbox` if `sample_record` has one."""
        return _make_record_type(
            self, base, has_axis_aligned_box=_count_numbers(sample_record.get("bbox")) == 4
        )

    def get_boxes(self, columns: Columns) -> RawBoxes:
        """Return the axis-aligned boxes in `columns`, or derive them from this field."""
        if self._has_axis_aligned_box(columns):
            return RawBoxes(columns["bbox"], "xywh")
        numbers = columns[self.name]
        if self.length == 8:
            return compute_enclosing_boxes(numbers.reshape(-1, 4, 2))
        return RawBoxes(numbers[:, :4], "cxcywh")  # until the angle's convention is known

    def attach_geometry[Raw: (RawAnnotations, RawPredictions)](
        self, raw: Raw, columns: Columns
    ) -> Raw:
        """Return `raw` with the corners or angles in this field's entry of `columns`."""
        gives_boxes = not self._has_axis_aligned_box(columns)
        locate_original = raw.locate

        def locate_field(row: int, part: FieldKind) -> str:
            location = locate_original(row, part)
            return location.removesuffix("bbox") + self.name if part == "box" else location

        located = replace(raw, locate=locate_field) if gives_boxes else raw
        numbers = columns[self.name]
        if self.length == 8:
            return attach_corners(located, numbers.reshape(-1, 4, 2))
        is_axis_aligned = columns.get("is_axis_aligned")
        angles = RawOrientedBoxes(
            numbers, self.convention, gives_boxes, is_axis_aligned=is_axis_aligned
        )
        return replace(located, angles=angles)

    def encode_axis_aligned(self, xywh: Float64Array) -> Float64Array:
        """Convert (N, 4) axis-aligned `xywh` boxes to (N, `length`) values of this field."""
        corner = xywh[:, :2]
        size = xywh[:, 2:]
        if self.length == 8:
            return compute_box_corners(np.hstack([corner, corner + size])).reshape(-1, 8)
        return np.column_stack([corner + size / 2, size, np.zeros(len(xywh))])

    def _has_axis_aligned_box(self, columns: Columns) -> bool:
        return self.name != "bbox" and "bbox" in columns


_DEDICATED_FIELDS = (
    OrientedField("poly", 8),  # Ultralytics
    OrientedField("rbox", 5, "radians_clockwise"),  # Ultralytics
    OrientedField("obb", 5, "radians_clockwise"),  # hotcoco
)
_FIELDS = (
    *_DEDICATED_FIELDS,
    OrientedField("bbox", 5),  # detectron2, and others with other conventions
    OrientedField("bbox", 8),
)
_DEDICATED_FIELD_PATTERN = re.compile(rb'"(poly|rbox|obb)"\s*:\s*\[\s*"?[-\d]')


def _count_numbers(value: object) -> int:
    """Return the length of `value` if it is a list of numbers, else 0."""
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        return len(value)
    return 0


@cache
def _make_record_type(
    field: OrientedField, base: type[msgspec.Struct], *, has_axis_aligned_box: bool
) -> type[msgspec.Struct]:
    fields: list[Any] = [(field.name, _CxcywhAngle if field.length == 5 else _CornerCoordinates)]
    if has_axis_aligned_box:
        fields.append(("bbox", Box))
    return msgspec.defstruct("Oriented", fields, bases=(base,), kw_only=True, gc=False)


class _AnyBoxRecord(msgspec.Struct, gc=False):
    bbox: list[float] | None = None
    poly: list[float] | None = None
    rbox: list[float] | None = None
    obb: list[float] | None = None


def read_box_columns(
    content: Content,
    record_type: type[msgspec.Struct],
    root: str,
    field: OrientedField | None,
    base_type: type[msgspec.Struct],
) -> tuple[OrientedField | None, Columns]:
    """Read the JSON array in `content`, and return its oriented field and its columns.

    `record_type` and `field` describe the first record. If others have only an axis-aligned or only
    an oriented box, the boxes are read separately from the fields of `base_type`. Raises
    InputError, with a path that starts at `root`, for an invalid record.
    """
    try:
        return field, read_columns(content, record_type, root)
    except InputError as error:
        mixed = _read_mixed_boxes(content, root) if error.code == "invalid_record" else None
        if mixed is None:
            raise
    field, boxes = mixed
    return field, read_columns(content, base_type, root) | boxes


def _read_mixed_boxes(content: Content, root: str) -> tuple[OrientedField, Columns] | None:
    """Read records with only a `bbox` as axis-aligned. Returns None if no box is oriented."""
    if not _DEDICATED_FIELD_PATTERN.search(content):
        return None
    records = read_records(content, _AnyBoxRecord, root)

    def get_lengths(name: str) -> Int64Array:
        return np.array([len(getattr(record, name) or ()) for record in records], np.int64)

    def read_column(name: str, length: int, rows: BoolArray) -> Float64Array:
        raise_if_any(
            rows & (get_lengths(name) != length),
            "invalid_record",
            lambda row: f"{root}[{row}].{name} must have {length} numbers",
        )
        values = [getattr(record, name) for record in compress(records, rows)]
        return np.array(values, np.float64).reshape(-1, length)

    field = next(
        (
            candidate
            for candidate in _DEDICATED_FIELDS
            if candidate.length in get_lengths(candidate.name)
        ),
        None,
    )
    if field is None:
        return None
    is_axis_aligned = np.all(
        [get_lengths(candidate.name) == 0 for candidate in _DEDICATED_FIELDS], axis=0
    )
    numbers = np.empty((len(records), field.length))
    numbers[~is_axis_aligned] = read_column(field.name, field.length, ~is_axis_aligned)
    numbers[is_axis_aligned] = field.encode_axis_aligned(read_column("bbox", 4, is_axis_aligned))
    columns: Columns = {field.name: numbers, "is_axis_aligned": is_axis_aligned}
    if (has_box := get_lengths("bbox") > 0).all():
        columns["bbox"] = read_column("bbox", 4, has_box)
    return field, columns


def _read_deferred_corners(
    content: Content, root: str, iou_type: IouType, angle: Angle | None, *, is_ground_truth: bool
) -> RawCorners | None:
    mixed = _read_mixed_boxes(content, root) if iou_type == "obb" else None
    if mixed is None:
        return None
    field, columns = mixed
    numbers = columns[field.name]
    if field.convention is None:
        corners = numbers.reshape(-1, 4, 2)
    else:
        angles = RawOrientedBoxes(
            numbers, field.convention, is_axis_aligned=columns["is_axis_aligned"]
        )
        corners = compute_pixel_corners(angles, angle or field.convention)
    locate_field = make_record_locator(root, {"box": field.name})
    return RawCorners(
        corners, locate_field, is_ground_truth, is_normalized=are_normalized(corners, "corners")
    )


class _PolygonCornersRecord(msgspec.Struct, gc=False):
    segmentation: Any = None


def attach_fallback_corners[Raw: (RawAnnotations, RawPredictions)](
    raw: Raw, sample_record: dict[str, Any], content: Content, root: str
) -> Raw:
    """Return `raw` with a lazy oriented box reader, for a `sample_record` with no such field.

    The corners come from four-point `segmentation` polygons, or else from the oriented fields of
    later records in `content`.
    """
    is_ground_truth = "score" not in sample_record
    if _parse_quadrilateral(sample_record.get("segmentation")) is None:
        return replace(
            raw,
            find_shapes=partial(
                _read_deferred_corners, content, root, is_ground_truth=is_ground_truth
            ),
        )
    # DOTA's converters write each oriented box as a `segmentation` of four points.
    return replace(
        raw, shapes={**raw.shapes, "obb": _SegmentationCorners(content, root, is_ground_truth)}
    )


@dataclass(frozen=True)
class _SegmentationCorners:
    content: Content
    root: str
    is_ground_truth: bool

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        def get_location(index: int) -> str:
            return f"{self.root}[{rows[index]}].segmentation"

        records = read_records(self.content, _PolygonCornersRecord, self.root)
        polygons = [_parse_quadrilateral(records[row].segmentation) for row in rows.tolist()]
        raise_if_any(
            np.array([polygon is None for polygon in polygons], np.bool_),
            "invalid_corners",
            lambda index: (
                f"{get_location(index)} must be one polygon of four corners for iou_type=obb"
            ),
        )
        points = np.array(polygons, np.float64).reshape(-1, 4, 2)
        corners = RawCorners(
            points,
            lambda index, _: get_location(index),
            self.is_ground_truth,
            is_normalized=are_normalized(points, "corners"),
        )
        return corners.read_shapes(np.arange(len(rows), dtype=np.int32), image_sizes, fallback)


def _parse_quadrilateral(segmentation: object) -> list[float] | None:
    """Return the 8 coordinates of one quadrilateral, or None. It may repeat its first point."""
    if not isinstance(segmentation, list) or len(segmentation) != 1:
        return None
    [points] = segmentation
    is_closed = _count_numbers(points) == 10 and points[:2] == points[8:]
    return list(points[:8]) if is_closed or _count_numbers(points) == 8 else None
