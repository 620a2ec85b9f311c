"""Incremental construction of ground truth columns from images and their annotations."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evalsvc.errors import InputError, format_count, format_examples
from evalsvc.formats.labeling_tools.shapes import AnnotationGeometry, AnnotationMasks
from evalsvc.formats.oriented_boxes import attach_corners, make_rotation_findings
from evalsvc.io.image_paths import make_file_ids
from evalsvc.io.row_splits import group_images_by_split
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical, Key
from evalsvc.structures.raw import FieldKind, RawAnnotations, RawBoxes
from evalsvc.structures.tables import ClassTable, ImageInfoTable


class _PendingAnnotation(NamedTuple):
    image: int
    label: str
    geometry: AnnotationGeometry
    location: str
    is_difficult: bool


@dataclass
class AnnotationBuilder:
    """An accumulator of images, each followed by its annotations."""

    classes: dict[Key, None] = field(default_factory=dict)  # in the order of first mention
    skipped_counts: Counter[str] = field(default_factory=Counter)  # skipped shapes, by type
    _paths: list[str] = field(default_factory=list)
    _names: list[str | None] = field(default_factory=list)
    _splits: list[str | None] = field(default_factory=list)
    _sizes: list[Sequence[float]] = field(default_factory=list)
    _annotations: list[_PendingAnnotation] = field(default_factory=list)
    _row_by_group: dict[Hashable, int] = field(default_factory=dict)  # in the latest image

    def add_image(
        self, path: str, size: Sequence[float], *, name: str | None = None, split: str | None = None
    ) -> None:
        """Start an image of `size` (width, height). Its id derives from `path`."""
        self._paths.append(path)
        self._names.append(name or path)
        self._sizes.append(size)
        self._splits.append(split)
        self._row_by_group.clear()

    def add_annotation(
        self,
        label: str | None,
        geometry: AnnotationGeometry,
        location: str,
        *,
        group: Key | None = None,
        is_difficult: bool = False,
    ) -> None:
        """Add an annotation to the latest image, merged with any of equal `label` and `group`.

        Raises InputError that names `location` if `label` is empty.
        """
        if not label:
            raise InputError("invalid_record", f"{location}: the class name is missing.")
        self.classes[label] = None
        if group is not None:
            row = self._row_by_group.setdefault((label, group), len(self._annotations))
            if row < len(self._annotations) and (
                merged := self._annotations[row].geometry.merge_geometry(geometry)
            ):
                self._annotations[row] = self._annotations[row]._replace(geometry=merged)
                return
        self._annotations.append(
            _PendingAnnotation(len(self._paths) - 1, label, geometry, location, is_difficult)
        )

    def build_annotations(
        self, file_format: str, findings: Sequence[Finding] = ()
    ) -> RawAnnotations:
        """Return all annotations as columns, with `file_format` and `findings` attached."""
        objects = self._annotations
        ids = make_file_ids(self._get_unique_paths())
        geometries = [annotation.geometry for annotation in objects]
        boxes = np.array([geometry.box for geometry in geometries], np.float64).reshape(-1, 4)
        has_masks = any(geometry.mask is not None for geometry in geometries)
        rotated_count = sum(geometry.corners is not None for geometry in geometries)

        def locate_field(row: int, part: FieldKind) -> str:
            return f"{objects[row].location}: the {part}"

        raw = RawAnnotations(
            format=file_format,
            image=Categorical(
                np.array([annotation.image for annotation in objects], np.int32), ids
            ),
            label=Categorical.from_values([annotation.label for annotation in objects]),
            locate=locate_field,
            boxes=RawBoxes(boxes, "xyxy"),
            shapes={"segm": AnnotationMasks(geometries, locate_field)} if has_masks else {},
            difficult=np.array([annotation.is_difficult for annotation in objects], np.bool_),
            images=ImageInfoTable(
                ids, self._names, np.array(self._sizes, np.float64).reshape(-1, 2)
            ),
            classes=ClassTable(list(self.classes), [str(name) for name in self.classes]),
            findings=(
                *findings,
                *make_rotation_findings(rotated_count),
                *self._make_skipped_findings(),
            ),
            splits=group_images_by_split(ids, self._splits),
        )
        if not rotated_count and not any(geometry.has_four_points for geometry in geometries):
            return raw
        return attach_corners(raw, np.array([geometry.oriented_corners for geometry in geometries]))

    def _get_unique_paths(self) -> list[str]:
        """Prefix the paths with their split if they repeat, as they may across CVAT subsets."""
        if len(set(self._paths)) == len(self._paths) or not all(self._splits):
            return self._paths
        return [f"{split}/{path}" for split, path in zip(self._splits, self._paths, strict=True)]

    def _make_skipped_findings(self) -> list[Finding]:
        if not self.skipped_counts:
            return []
        message = (
            f"Skipped {format_count(self.skipped_counts.total(), 'shape')} of unsupported types in "
            f"ground_truth ({format_examples(self.skipped_counts)}). Only shapes with an area are "
            "evaluated."
        )
        return [Finding(code="shapes_skipped", message=message)]
