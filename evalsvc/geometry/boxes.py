"""Axis-aligned boxes, and their IoU with pycocotools' floating-point arithmetic."""

from typing import NamedTuple

import numpy as np

from evalsvc.geometry import svg
from evalsvc.geometry.frames import FrameTransform
from evalsvc.geometry.pairs import (
    Pairs,
    PairSearches,
    SweepIndex,
    collect_pairs,
    compute_iou_from_areas,
    narrow_slot_range,
)
from evalsvc.geometry.shapes import CocoFields, SearchTargets, StoredColumns
from evalsvc.limits import OVERLAPPING_PAIRS
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, Int64Array, compile_kernel
from evalsvc.schemas.options import Scoring

BoxEdges = tuple[float, float, float, float]  # left, top, right, bottom


class Boxes(NamedTuple):
    """N axis-aligned boxes. Implements `Shapes`."""

    xywh: Float64Array  # (N, 4); stores the size, since x2 - x1 would round differently

    @classmethod
    def from_corners(cls, low: Float64Array, high: Float64Array) -> Boxes:
        """Create boxes from (N, 2) top-left corners `low` and bottom-right corners `high`."""
        return cls(np.hstack([low, high - low]))

    @property
    def size(self) -> Float64Array:
        """The (N, 2) widths and heights."""
        return self.xywh[:, 2:]

    @property
    def center(self) -> Float64Array:
        """The (N, 2) center coordinates."""
        return self.xywh[:, :2] + self.size / 2

    @property
    def edges(self) -> Float64Array:
        """The (4, N) left, top, right and bottom coordinates."""
        edges = self.xywh.T.copy()
        edges[2:] += edges[:2]
        return edges

    @property
    def has_negative_size(self) -> BoolArray:
        """An (N,) mask of the boxes with a negative width or height."""
        return (self.xywh[:, 2] < 0) | (self.xywh[:, 3] < 0)

    @property
    def bounds(self) -> Boxes:
        return self

    @property
    def area(self) -> Float64Array:
        return self.xywh[:, 2] * self.xywh[:, 3]

    def take(self, rows: IndexArray | Int64Array) -> Boxes:
        return Boxes(self.xywh.take(rows, axis=0))

    def to_image_coordinates(self, transform: FrameTransform, image: IndexArray) -> Boxes:
        return Boxes(_to_image_coordinates(self.xywh, transform, image))

    def clip_to_image(self, image_sizes: Float64Array) -> Boxes:
        """Clip each box to its row of the (N, 2) `image_sizes`.

        An axis that is inside the image, or has a negative size, stays bit-identical.
        """
        low = self.xywh[:, :2]
        high = low + self.size
        is_clipped = ((low < 0) | (high > image_sizes)) & (self.size >= 0)
        inner_low = np.clip(low, 0, image_sizes)
        inner_size = np.clip(high, 0, image_sizes) - inner_low
        return Boxes(
            np.where(np.tile(is_clipped, 2), np.hstack([inner_low, inner_size]), self.xywh)
        )

    def apply_scoring_options(self, scoring: Scoring, role: str) -> Boxes:
        """With `scoring.pixel_inclusive`, add 1 to width and height, as the VOC devkit does."""
        return Boxes(self.xywh + np.array([0, 0, 1, 1])) if scoring.pixel_inclusive else self

    def find_pairs(
        self, annotations: SearchTargets[Boxes], searches: PairSearches, min_iou: float
    ) -> Pairs:
        return collect_pairs(
            searches,
            lambda pairs: _search_pairs(annotations.sweep, self.xywh, searches, min_iou, pairs),
        )

    def to_coco(self, image_sizes: Float64Array) -> CocoFields:
        # The garbage collector untracks tuples of numbers, but not lists.
        return {"bbox": list(zip(*self.xywh.T.tolist(), strict=True))}

    def to_svg(self, image_sizes: Float64Array) -> list[str]:
        return [
            svg.format_polygon([(left, top), (right, top), (right, bottom), (left, bottom)])
            for left, top, right, bottom in self.edges.T.tolist()
        ]

    def to_columns(self) -> StoredColumns:
        return {"xywh": self.xywh}

    @classmethod
    def from_columns(cls, columns: StoredColumns) -> Boxes:
        return cls(np.ascontiguousarray(columns["xywh"]))


def compute_paired_iou(a: Boxes, b: Boxes) -> Float64Array:
    """Return the (N,) IoU of each row of `a` with the same row of `b`."""
    sides = np.minimum(a.edges[2:], b.edges[2:]) - np.maximum(a.edges[:2], b.edges[:2])
    intersection = np.maximum(sides, 0).prod(axis=0)
    union = a.area + b.area - intersection
    return np.asarray(np.divide(intersection, union, np.zeros_like(intersection), where=union > 0))


def compute_iou_matrix(a: Boxes, b: Boxes, *, generalized: bool = False) -> Float64Array:
    """Return the (A, B) IoU of every box of `a` with every box of `b`.

    With `generalized`, return GIoU: IoU minus the fraction of the enclosing box that is outside the
    union.
    """
    matrix = np.nan_to_num(_compute_iou_matrix(a.xywh, a.area, b.xywh, b.area))
    if not generalized:
        return matrix
    a_edges = a.edges.T[:, None]  # (A, 1, 4)
    b_edges = b.edges.T[None]  # (1, B, 4)
    low = np.minimum(a_edges[..., :2], b_edges[..., :2])
    high = np.maximum(a_edges[..., 2:], b_edges[..., 2:])
    hull = (high - low).prod(axis=2)
    union = (a.area[:, None] + b.area) / (1 + matrix)
    return np.asarray(matrix - np.divide(hull - union, hull, np.zeros_like(hull), where=hull > 0))


@compile_kernel
def compute_iou(
    box: BoxEdges, area: float, other: BoxEdges, other_area: float, is_crowd: bool
) -> float:
    """Return the IoU of `box` and `other`, or NaN if both are empty."""
    width = min(box[2], other[2]) - max(box[0], other[0])
    height = min(box[3], other[3]) - max(box[1], other[1])
    intersection = max(width, 0.0) * max(height, 0.0)
    return compute_iou_from_areas(intersection, area, other_area, is_crowd)


@compile_kernel
def _get_box_edges(xywh: Float64Array, row: int) -> BoxEdges:
    return xywh[row, 0], xywh[row, 1], xywh[row, 0] + xywh[row, 2], xywh[row, 1] + xywh[row, 3]


@compile_kernel
def _compute_iou_matrix(
    a: Float64Array, a_area: Float64Array, b: Float64Array, b_area: Float64Array
) -> Float64Array:
    matrix = np.empty((len(a), len(b)))
    for row in range(len(a)):
        for column in range(len(b)):
            matrix[row, column] = compute_iou(
                _get_box_edges(a, row),
                a_area[row],
                _get_box_edges(b, column),
                b_area[column],
                is_crowd=False,
            )
    return matrix


@compile_kernel
def _search_pairs(
    index: SweepIndex, xywh: Float64Array, searches: PairSearches, min_iou: float, pairs: Pairs
) -> int:
    pair_count = 0
    ious = np.empty(len(index.row))
    for search, row in enumerate(searches.row):
        box = _get_box_edges(xywh, row)
        area = xywh[row, 2] * xywh[row, 3]
        first, stop = narrow_slot_range(
            index, searches.first[search], searches.stop[search], box[0], box[2]
        )
        # Unsigned indices need no check for negative ones, which lets this loop be vectorised.
        slots = range(np.uint64(first), np.uint64(stop))
        for slot in slots:
            other = index.left[slot], index.top[slot], index.right[slot], index.bottom[slot]
            ious[slot] = compute_iou(box, area, other, index.area[slot], index.crowd[slot])
        for slot in slots:
            if ious[slot] >= min_iou:
                # append_pair is inlined by hand: the call costs 3% on crowded images.
                if pair_count < len(pairs.search):
                    pairs.search[pair_count] = search
                    pairs.gt_index[pair_count] = index.row[slot]
                    pairs.iou[pair_count] = ious[slot]
                pair_count += 1
        if pair_count > OVERLAPPING_PAIRS:
            break  # collect_pairs raises LimitError
    return pair_count


@compile_kernel
def _to_image_coordinates(
    xywh: Float64Array, transform: FrameTransform, image: IndexArray
) -> Float64Array:
    transformed = np.empty_like(xywh)
    for row in range(len(xywh)):
        for axis in range(2):
            gain = transform.gain[image[row], axis]
            transformed[row, axis] = (xywh[row, axis] - transform.padding[image[row], axis]) / gain
            transformed[row, axis + 2] = xywh[row, axis + 2] / gain
    return transformed
