"""Oriented boxes as arbitrary quadrilaterals, with exact polygon IoU."""

from typing import NamedTuple

import numpy as np

from evalsvc.geometry import svg
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import FrameTransform
from evalsvc.geometry.pairs import (
    Pairs,
    PairSearches,
    SweepIndex,
    append_pair,
    collect_pairs,
    compute_iou_from_areas,
    narrow_slot_range,
)
from evalsvc.geometry.rotation import compute_box_corners, compute_enclosing_box
from evalsvc.geometry.shapes import CocoFields, SearchTargets, StoredColumns
from evalsvc.runtime.compute import (
    BoolArray,
    Float64Array,
    IndexArray,
    compile_inline_kernel,
    compile_kernel,
)
from evalsvc.schemas.options import Scoring

_MAX_CLIPPED_VERTICES = 64  # each of 4 clipping steps at most doubles the 4 vertices
_IOU_TOLERANCE = 1e-9
_RELATIVE_AREA_TOLERANCE = 1e-12


class OrientedBoxes(NamedTuple):
    """N quadrilaterals in canonical corner order.

    Implements `Shapes`. The canonical order makes results bit-identical for every input order. Its
    signed area is positive. The first corner is the reflex one if there is one, and otherwise the
    leftmost, so the diagonal from it is always inside the polygon.
    """

    corners: Float64Array  # (N, 4, 2)

    @classmethod
    def from_corners(cls, corners: Float64Array) -> OrientedBoxes:
        """Create boxes from (N, 4, 2) `corners` of simple polygons, in either winding order."""
        return cls(_to_canonical_order(np.require(corners, np.float64, ["C", "W"])))

    @classmethod
    def from_boxes(cls, boxes: Boxes) -> OrientedBoxes:
        """Convert axis-aligned `boxes` to oriented boxes with angle 0."""
        return cls.from_corners(compute_box_corners(boxes.edges.T))

    @property
    def bounds(self) -> Boxes:
        xyxy = compute_enclosing_box(self.corners)
        return Boxes.from_corners(xyxy[:, :2], xyxy[:, 2:])

    @property
    def area(self) -> Float64Array:
        return _compute_areas(self.corners)

    def take(self, rows: IndexArray) -> OrientedBoxes:
        return OrientedBoxes(self.corners.take(rows, axis=0))

    def to_image_coordinates(self, transform: FrameTransform, image: IndexArray) -> OrientedBoxes:
        """Invert `transform`. The boxes are not clipped, which would change their shape."""
        return OrientedBoxes(
            (self.corners - transform.padding[image, None]) / transform.gain[image, None]
        )

    def apply_scoring_options(self, scoring: Scoring, role: str) -> OrientedBoxes:
        return self

    def find_pairs(
        self, annotations: SearchTargets[OrientedBoxes], searches: PairSearches, min_iou: float
    ) -> Pairs:
        gt_corners = annotations.shapes.corners
        return collect_pairs(
            searches,
            lambda pairs: _search_pairs(
                annotations.sweep, gt_corners, self.corners, searches, min_iou, pairs
            ),
        )

    def to_coco(self, image_sizes: Float64Array) -> CocoFields:
        return {"poly": self.corners.reshape(-1, 8).tolist()}

    def to_svg(self, image_sizes: Float64Array) -> list[str]:
        return [svg.format_polygon(corners) for corners in self.corners.tolist()]

    def to_columns(self) -> StoredColumns:
        return {"corners": self.corners}

    @classmethod
    def from_columns(cls, columns: StoredColumns) -> OrientedBoxes:
        return cls(columns["corners"])


@compile_kernel
def is_self_intersecting(corners: Float64Array) -> BoolArray:
    """Return an (N,) mask of the (N, 4, 2) `corners` that turn left twice and right twice."""
    is_crossing = np.zeros(len(corners), np.bool_)
    for row in range(len(corners)):
        tolerance = _compute_area_tolerance(corners, row)
        left_turns = right_turns = 0
        for corner in range(4):
            turn = _compute_cross_product(corners, row, corner)
            left_turns += turn > tolerance
            right_turns += turn < -tolerance
        is_crossing[row] = left_turns == 2 and right_turns == 2
    return is_crossing


@compile_kernel
def is_degenerate(corners: Float64Array) -> BoolArray:
    """Return an (N,) mask of the (N, 4, 2) `corners` whose area is zero within rounding error."""
    has_zero_area = np.empty(len(corners), np.bool_)
    for row in range(len(corners)):
        has_zero_area[row] = abs(_compute_signed_area(corners, row)) <= _compute_area_tolerance(
            corners, row
        )
    return has_zero_area


@compile_inline_kernel
def _compute_area_tolerance(corners: Float64Array, row: int) -> float:
    """Return the largest area that rounding error could give to collinear corners."""
    left, right = _compute_extent(corners, row, 0)
    top, bottom = _compute_extent(corners, row, 1)
    return _RELATIVE_AREA_TOLERANCE * ((right - left) ** 2 + (bottom - top) ** 2)


@compile_inline_kernel
def _compute_cross_product(corners: Float64Array, row: int, corner: int) -> float:
    """Return the cross product of the edges at `corner`: positive if convex, in canonical order."""
    previous_corner = (corner + 3) % 4
    next_corner = (corner + 1) % 4
    in_x = corners[row, corner, 0] - corners[row, previous_corner, 0]
    in_y = corners[row, corner, 1] - corners[row, previous_corner, 1]
    out_x = corners[row, next_corner, 0] - corners[row, corner, 0]
    out_y = corners[row, next_corner, 1] - corners[row, corner, 1]
    return float(in_x * out_y - in_y * out_x)


@compile_inline_kernel
def _compute_signed_area(corners: Float64Array, row: int) -> float:
    """Return half the cross product of the diagonals. It is negative for reversed winding."""
    first_x = corners[row, 2, 0] - corners[row, 0, 0]
    first_y = corners[row, 2, 1] - corners[row, 0, 1]
    second_x = corners[row, 3, 0] - corners[row, 1, 0]
    second_y = corners[row, 3, 1] - corners[row, 1, 1]
    return float(first_x * second_y - first_y * second_x) / 2


@compile_kernel
def _compute_areas(corners: Float64Array) -> Float64Array:
    areas = np.empty(len(corners))
    for row in range(len(corners)):
        areas[row] = _compute_signed_area(corners, row)
    return areas


@compile_inline_kernel
def _compute_extent(corners: Float64Array, row: int, axis: int) -> tuple[float, float]:
    values = (
        corners[row, 0, axis],
        corners[row, 1, axis],
        corners[row, 2, axis],
        corners[row, 3, axis],
    )
    return min(values), max(values)


@compile_kernel
def _to_canonical_order(corners: Float64Array) -> Float64Array:
    ordered = np.empty_like(corners)
    for row in range(len(corners)):
        direction = -1 if _compute_signed_area(corners, row) < 0 else 1
        first = _find_first_corner(corners, row, direction)
        for corner in range(4):
            for axis in range(2):
                ordered[row, corner, axis] = corners[row, (first + direction * corner) % 4, axis]
    return ordered


@compile_inline_kernel
def _find_first_corner(corners: Float64Array, row: int, direction: int) -> int:
    first = 0
    for corner in range(4):
        if direction * _compute_cross_product(corners, row, corner) < 0:
            return corner
        position = corners[row, corner, 0], corners[row, corner, 1]
        if position < (corners[row, first, 0], corners[row, first, 1]):
            first = corner
    return first


@compile_kernel
def _search_pairs(
    index: SweepIndex,
    annotations: Float64Array,
    corners: Float64Array,
    searches: PairSearches,
    min_iou: float,
    pairs: Pairs,
) -> int:
    pair_count = 0
    buffer = np.empty((2, _MAX_CLIPPED_VERTICES, 2))
    for search, row in enumerate(searches.row):
        area = _compute_signed_area(corners, row)
        left, right = _compute_extent(corners, row, 0)
        top, bottom = _compute_extent(corners, row, 1)
        first, stop = narrow_slot_range(
            index, searches.first[search], searches.stop[search], left, right
        )
        for slot in range(first, stop):
            height = min(bottom, index.bottom[slot]) - max(top, index.top[slot])
            width = min(right, index.right[slot]) - max(left, index.left[slot])
            if height <= 0 or width <= 0:
                continue
            other = index.row[slot]
            other_area = _compute_signed_area(annotations, other)
            max_intersection = min(width * height, area, other_area)
            if (
                max_intersection <= 0
                or compute_iou_from_areas(max_intersection, area, other_area, index.crowd[slot])
                < min_iou - _IOU_TOLERANCE
            ):
                continue
            intersection = min(
                _compute_intersection_area(corners, row, annotations, other, buffer),
                area,
                other_area,
            )
            iou = compute_iou_from_areas(intersection, area, other_area, index.crowd[slot])
            if iou >= min_iou:
                pair_count = append_pair(pairs, pair_count, search, other, iou)
    return pair_count


@compile_inline_kernel
def _compute_intersection_area(
    corners: Float64Array, row: int, others: Float64Array, other: int, buffer: Float64Array
) -> float:
    """Return the intersection area.

    The clip polygon must be convex, so a concave one is split into two triangles.
    """
    if _compute_cross_product(others, other, 0) >= 0:
        return _compute_clipped_area(corners, row, others, other, (0, 1, 2, 3), buffer)
    first_triangle_area = _compute_clipped_area(corners, row, others, other, (0, 1, 2, 2), buffer)
    return first_triangle_area + _compute_clipped_area(
        corners, row, others, other, (0, 2, 3, 3), buffer
    )


@compile_inline_kernel
def _compute_clipped_area(
    corners: Float64Array,
    row: int,
    others: Float64Array,
    other: int,
    clip_corners: tuple[int, int, int, int],
    buffer: Float64Array,
) -> float:
    """Clip with Sutherland-Hodgman by the other polygon's `clip_corners`, and return the area."""
    # Translate to the origin: products of large coordinates would lose precision.
    origin_x = others[other, 0, 0]
    origin_y = others[other, 0, 1]
    for corner in range(4):
        buffer[0, corner, 0] = corners[row, corner, 0] - origin_x
        buffer[0, corner, 1] = corners[row, corner, 1] - origin_y
    count = 4
    for edge in range(4):
        start = clip_corners[edge]
        end = clip_corners[(edge + 1) % 4]
        line = _Line(
            others[other, start, 0] - origin_x,
            others[other, start, 1] - origin_y,
            others[other, end, 0] - others[other, start, 0],
            others[other, end, 1] - others[other, start, 1],
        )
        count = _clip_by_line(buffer, edge % 2, count, line)

    twice_area = 0.0
    for point in range(count):
        next_point = point + 1 if point + 1 < count else 0
        twice_area += (
            buffer[0, point, 0] * buffer[0, next_point, 1]
            - buffer[0, next_point, 0] * buffer[0, point, 1]
        )
    return twice_area / 2


class _Line(NamedTuple):
    x: float
    y: float
    dx: float
    dy: float


@compile_inline_kernel
def _clip_by_line(buffer: Float64Array, source: int, count: int, line: _Line) -> int:
    """Write the part inside `line` to the other half of `buffer`, and return its vertex count."""
    target = 1 - source
    output_count = 0
    for point in range(count):
        next_point = point + 1 if point + 1 < count else 0
        side = _compute_line_side(buffer, source, point, line)
        next_side = _compute_line_side(buffer, source, next_point, line)
        if side >= 0:
            buffer[target, output_count, 0] = buffer[source, point, 0]
            buffer[target, output_count, 1] = buffer[source, point, 1]
            output_count += 1
        if side * next_side < 0:
            fraction = side / (side - next_side)
            for axis in range(2):
                step = buffer[source, next_point, axis] - buffer[source, point, axis]
                buffer[target, output_count, axis] = buffer[source, point, axis] + fraction * step
            output_count += 1
    return output_count


@compile_inline_kernel
def _compute_line_side(buffer: Float64Array, source: int, point: int, line: _Line) -> float:
    """Return a value that is positive inside `line`, and 0 on it."""
    from_x = buffer[source, point, 0] - line.x
    from_y = buffer[source, point, 1] - line.y
    return float(line.dx * from_y - line.dy * from_x)
