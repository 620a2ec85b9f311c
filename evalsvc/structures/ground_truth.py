"""Validated ground truth, joined to its image and class tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from evalsvc.engine.columns import Annotations, Subset
from evalsvc.engine.protocols.federation import Federation
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray
from evalsvc.runtime.encoding import format_field_value
from evalsvc.schemas.option_types import IouType, ProtocolName
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Key
from evalsvc.structures.federation import restrict_federation
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.raw import (
    DecodedShapes,
    NativeProtocol,
    RawShapes,
    ShapeFinder,
    convert_boxes_to_shapes,
)
from evalsvc.structures.tables import ClassTable, ImageInfoTable


class ShapeAnnotations(NamedTuple):
    """Annotations with the shapes of one IoU type, and the findings from decoding them."""

    annotations: Annotations
    findings: Sequence[Finding] = ()


@dataclass(frozen=True, repr=False, kw_only=True)
class GroundTruth:
    """Validated annotations, reusable for evaluating any number of prediction sets."""

    annotations: Annotations  # for iou_type=bbox
    images: ImageInfoTable  # sorted by id, which breaks score ties
    classes: ClassTable
    unlabelled_images: frozenset[Key]  # ids; evaluated only if explicitly selected
    has_no_image_sizes: bool  # coordinates are normalized, so areas in pixels are unknown
    has_ignore_flag: BoolArray  # (G,) COCO's `ignore` field
    raw_shapes: Mapping[IouType, RawShapes]
    find_shapes: ShapeFinder
    raw_area: Float64Array | None  # as declared in the file, or NaN
    raw_rows: IndexArray  # (G,) each annotation's index in raw_shapes and raw_area
    available_iou_types: tuple[IouType, ...]
    native_protocol: NativeProtocol | None
    options: GroundTruthOptions  # as applied
    findings: tuple[Finding, ...]
    _shape_cache: dict[IouType, ShapeAnnotations] = field(default_factory=dict)
    _origin: tuple[GroundTruth, Subset] | None = None  # set by `select_subset`

    def __repr__(self) -> str:
        return (
            f"<GroundTruth: {len(self.images):,} images, {len(self.classes):,} classes, "
            f"{len(self.annotations):,} objects>"
        )

    def load_shapes(self, iou_type: IouType) -> ShapeAnnotations:
        """Return the annotations with the shapes of `iou_type`, decoded on first use and cached.

        Raises `InputError` if those shapes are invalid or unavailable in this format.
        """
        if iou_type == "bbox":
            return ShapeAnnotations(self.annotations)
        if iou_type not in self._shape_cache:
            decoded = self.decode_shapes(iou_type) or convert_boxes_to_shapes(
                iou_type, self.annotations.boxes, "ground_truth"
            )
            annotations = self.attach_shapes(decoded)
            self._shape_cache[iou_type] = ShapeAnnotations(annotations, decoded.findings)
        return self._shape_cache[iou_type]

    def decode_shapes(self, iou_type: IouType) -> DecodedShapes | None:
        """Decode the file's own shapes of `iou_type`, if it has any, without caching them."""
        shapes = self.raw_shapes.get(iou_type) or self.find_shapes(iou_type, self.options.gt_angle)
        if shapes is None:
            return None
        sizes = self.images.sizes[self.annotations.image]
        return shapes.read_shapes(self.raw_rows, sizes, fallback=None)

    def attach_shapes(self, decoded: DecodedShapes) -> Annotations:
        """Return the annotations with the shapes, areas and ignored rows of `decoded`."""
        objects = replace(self.annotations, shapes=decoded.shapes)
        if decoded.area is not None:
            objects = replace(objects, area=self._resolve_area(decoded.area))
        if decoded.is_unlabelled is not None:
            objects = replace(objects, ignored=objects.ignored | decoded.is_unlabelled)
        return objects

    def _resolve_area(self, area: Float64Array) -> Float64Array:
        if self.raw_area is None:
            return area
        declared_area = self.raw_area[self.raw_rows]
        return np.where(np.isnan(declared_area), area, declared_area)

    @property
    def full_subset(self) -> Subset:
        """The subset that selects all images and classes."""
        return Subset(np.ones(len(self.images), np.bool_), np.ones(len(self.classes), np.bool_))

    def select_subset(self, subset: Subset) -> GroundTruth:
        """Return a copy with only the images and classes in `subset`."""
        images = self.images.take(np.flatnonzero(subset.images).tolist())
        classes = self.classes.take(np.flatnonzero(subset.classes).tolist())

        def restrict_annotations(objects: Annotations) -> Annotations:
            selected = subset.filter_table(objects)
            return replace(selected, image_count=len(images), class_count=len(classes))

        rows = subset.find_rows(self.annotations)
        return replace(
            self,
            annotations=restrict_annotations(self.annotations),
            images=images,
            classes=classes,
            has_ignore_flag=self.has_ignore_flag[rows],
            raw_rows=self.raw_rows[rows],
            _origin=(self, subset) if self.native_protocol else None,
            _shape_cache={
                iou_type: cached._replace(annotations=restrict_annotations(cached.annotations))
                for iou_type, cached in list(self._shape_cache.items())
            },
        )

    def get_federation(self, protocol: ProtocolName) -> Federation | None:
        """Return the federated labels, or None unless `protocol` is native and has them."""
        is_native = self.native_protocol is not None and self.native_protocol.name == protocol
        return self._federation if is_native else None

    @cached_property
    def _federation(self) -> Federation | None:
        if self.native_protocol is None or self.native_protocol.build_federation is None:
            return None
        if self._origin is None:
            return self.native_protocol.build_federation(self.images, self.classes)
        # A label on a class outside the subset may verify one inside it.
        whole, subset = self._origin
        federation = whole.get_federation(self.native_protocol.name)
        label = whole.annotations.label
        return federation and restrict_federation(federation, subset, whole.classes, label)

    @cached_property
    def joinable_classes(self) -> ClassTable:
        """The class table, without the name of an unused class that duplicates a used one's.

        Roboflow adds a parent class without annotations, often with the name of another class.
        """
        counts = np.bincount(self.annotations.label, minlength=len(self.classes))
        in_use = set(compress(self.classes.names, counts))
        names = [
            None if name in in_use and count == 0 else name
            for name, count in zip(self.classes.names, counts, strict=True)
        ]
        return replace(self.classes, names=names)

    @cached_property
    def image_attributes(self) -> dict[str, dict[int, str]]:
        """The scalar image fields and `attributes`, as {name: {image index: text}}."""
        records = msgspec.json.decode(self.images.records, type=list[dict[str, Any]])
        rows = find_indices_by_id([record["id"] for record in records], self.images.ids).tolist()
        attributes: dict[str, dict[int, str]] = defaultdict(dict)
        for row, record in zip(rows, records, strict=True):
            if row == UNKNOWN:  # not in the subset or split
                continue
            nested = record.get("attributes")
            fields = record | nested if isinstance(nested, dict) else record
            for name, value in fields.items():
                if isinstance(value, str | int | float):
                    attributes[name][row] = format_field_value(value)
        return dict(attributes)
