"""The engine's columnar inputs, and the spatial index over the annotations.

`image` and `label` columns hold row indices into image and class tables that are sorted by id.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evalsvc.engine.sorting import argsort_by_group, compute_group_starts, sort_rows
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.pairs import Pairs, PairSearches, SweepIndex
from evalsvc.geometry.shapes import SearchTargets, Shapes
from evalsvc.runtime.compute import (
    BoolArray,
    Float64Array,
    IndexArray,
    compile_kernel,
    find_true_indices,
)


class AnnotationIndex(NamedTuple):
    """The annotations, ordered so that those of one image and class are contiguous."""

    sweep: SweepIndex  # slots are sorted by image, class and left edge
    image_start: IndexArray  # (images + 1,) the first slot of each image
    label: IndexArray  # (G,) the class in each slot


def build_annotation_index(
    boxes: Boxes,
    image: IndexArray,
    label: IndexArray,
    crowd: BoolArray,
    image_count: int,
    class_count: int,
) -> AnnotationIndex:
    """Index `boxes` by image, class and left edge. `image`, `label` and `crowd` are (G,)."""
    rows = np.arange(len(image), dtype=np.int32)
    rows = sort_rows(rows, label, class_count, boxes.xywh[:, 0].copy(), descending=False)
    image_start = compute_group_starts(image, image_count)
    rows = argsort_by_group(image, image_start, rows)
    left, top, right, bottom = boxes.take(rows).edges
    label = label.take(rows)
    max_right = _compute_running_max_right(right, image.take(rows), label)
    return AnnotationIndex(
        SweepIndex(
            rows, left, top, right, bottom, boxes.area.take(rows), crowd.take(rows), max_right
        ),
        image_start,
        label,
    )


@compile_kernel
def _compute_running_max_right(
    right: Float64Array, image: IndexArray, label: IndexArray
) -> Float64Array:
    max_right = right.copy()
    for slot in range(1, len(right)):
        if image[slot] == image[slot - 1] and label[slot] == label[slot - 1]:
            max_right[slot] = max(max_right[slot], max_right[slot - 1])
    return max_right


class Subset(NamedTuple):
    """Boolean masks that select images and classes."""

    images: BoolArray
    classes: BoolArray

    @property
    def is_complete(self) -> bool:
        """Whether every image and every class is selected."""
        return bool(self.images.all() and self.classes.all())

    def intersection(self, other: Subset) -> Subset:
        """Return the images and classes that are also in `other`."""
        return Subset(self.images & other.images, self.classes & other.classes)

    def find_rows(self, table: Annotations | Detections) -> IndexArray:
        """Return the indices of the rows of `table` whose image and class are both selected."""
        return find_true_indices(self.images[table.image] & self.classes[table.label])

    def filter_table[Table: (Annotations, Detections)](self, table: Table) -> Table:
        """Return the selected rows of `table`, with images and classes renumbered."""
        kept = table.take(self.find_rows(table))
        image = (np.cumsum(self.images, dtype=np.int32) - 1).take(kept.image)
        label = (np.cumsum(self.classes, dtype=np.int32) - 1).take(kept.label)
        return replace(kept, image=image, label=label)


@dataclass(frozen=True)
class Annotations:
    """The ground truth: one row per annotation, in file order, which breaks IoU ties."""

    boxes: Boxes  # as in the input; no protocol modifies them
    shapes: Shapes  # IoU is computed on these
    image: IndexArray
    label: IndexArray
    area: Float64Array  # determines the area range; may differ from the box area
    crowd: BoolArray
    ignored: BoolArray  # never a true positive or false negative, like VOC's "difficult"
    image_count: int
    class_count: int

    def __len__(self) -> int:
        return len(self.image)

    @cached_property
    def index(self) -> AnnotationIndex:
        """The spatial index over the bounding boxes of `shapes`."""
        bounds = self.shapes.bounds
        return build_annotation_index(
            bounds, self.image, self.label, self.crowd, self.image_count, self.class_count
        )

    @cached_property
    def pooled(self) -> Self:
        """The annotations as one class, in pycocotools' order for `useCats=0`."""
        return self.take(_argsort_by_class(self.label, self.class_count)).class_agnostic

    @cached_property
    def class_agnostic(self) -> Self:
        """The annotations as one class, in unchanged row order."""
        return replace(self, label=np.zeros_like(self.label), class_count=1)

    def find_pairs(self, detections: Detections, searches: PairSearches, min_iou: float) -> Pairs:
        """Return the pairs within `searches` whose IoU is at least `min_iou`."""
        targets = SearchTargets(self.index.sweep, self.shapes, self.boxes, self.area)
        return detections.shapes.find_pairs(targets, searches, min_iou)

    def take(self, rows: IndexArray) -> Self:
        """Return the annotations at the indices `rows`."""
        boxes, shapes = _take_boxes_and_shapes(self.boxes, self.shapes, rows)
        return replace(
            self,
            boxes=boxes,
            shapes=shapes,
            image=self.image.take(rows),
            label=self.label.take(rows),
            area=self.area.take(rows),
            crowd=self.crowd.take(rows),
            ignored=self.ignored.take(rows),
        )


@dataclass(frozen=True, slots=True)
class Detections:
    """The predictions: one row each, in file order, which breaks score ties within an image."""

    boxes: Boxes
    shapes: Shapes
    image: IndexArray
    label: IndexArray
    area: Float64Array
    score: Float64Array

    @classmethod
    def from_boxes(
        cls, boxes: Boxes, image: IndexArray, label: IndexArray, score: Float64Array
    ) -> Detections:
        """Create detections whose shapes and areas are those of `boxes`."""
        return cls(boxes, boxes, image, label, boxes.area, score)

    @classmethod
    def make_empty(cls, annotations: Annotations) -> Detections:
        """Return zero detections with the shape type of `annotations`."""
        empty = annotations.take(np.empty(0, np.int32))
        return cls(
            empty.boxes, empty.shapes, empty.image, empty.label, empty.area, score=np.empty(0)
        )

    def __len__(self) -> int:
        return len(self.image)

    @property
    def class_agnostic(self) -> Detections:
        """The detections as one class, in unchanged row order."""
        return replace(self, label=np.zeros_like(self.label))

    def pool_classes(self, class_count: int) -> Detections:
        """Return the detections as one class, in pycocotools' order for `useCats=0`."""
        return self.take(_argsort_by_class(self.label, class_count)).class_agnostic

    def take(self, rows: IndexArray) -> Detections:
        """Return the detections at the indices `rows`."""
        boxes, shapes = _take_boxes_and_shapes(self.boxes, self.shapes, rows)
        return Detections(
            boxes,
            shapes,
            self.image.take(rows),
            self.label.take(rows),
            self.area.take(rows),
            self.score.take(rows),
        )


def _take_boxes_and_shapes(boxes: Boxes, shapes: Shapes, rows: IndexArray) -> tuple[Boxes, Shapes]:
    """Select `rows` of both. If `shapes is boxes`, the two results are one object too."""
    selected = boxes.take(rows)
    return selected, selected if shapes is boxes else shapes.take(rows)


def _argsort_by_class(label: IndexArray, class_count: int) -> IndexArray:
    return argsort_by_group(label, compute_group_starts(label, class_count))


def view_rows_as_bytes(columns: list[IndexArray | Float64Array]) -> NDArray[np.void]:
    """Return one opaque value per row of `columns`, for NumPy's set operations on rows."""
    table = np.column_stack(columns)
    return table.view(f"V{table.itemsize * table.shape[1]}").ravel()
