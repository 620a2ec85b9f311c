"""Rotation of points, and conversion of rotated boxes to corners."""

import numpy as np

from evalsvc.runtime.compute import Float64Array, compile_kernel
from evalsvc.schemas.option_types import Angle


def _compute_cos_sin(degrees: Float64Array | float) -> tuple[Float64Array, Float64Array]:
    """Return cosine and sine, rounded so that multiples of 90 degrees are exact."""
    with np.errstate(invalid="ignore"):  # non-finite values are rejected later
        radians = np.radians(np.ravel(degrees).astype(np.float64))
        return np.cos(radians).round(15), np.sin(radians).round(15)


def rotate_points(
    points: Float64Array, pivot: Float64Array, degrees: Float64Array | float
) -> Float64Array:
    """Rotate (..., K, 2) `points` about (..., 2) `pivot`, clockwise in image coordinates."""
    result = np.array(points, np.float64, order="C")
    pivots = np.array(pivot, np.float64).reshape(-1, 2)
    _rotate_in_place(
        result.reshape(len(pivots), points.shape[-2], 2), pivots, *_compute_cos_sin(degrees)
    )
    return result


@compile_kernel
def _rotate_in_place(
    points: Float64Array, pivots: Float64Array, cos: Float64Array, sin: Float64Array
) -> None:
    for row in range(len(points)):
        for point in range(points.shape[1]):
            x = points[row, point, 0] - pivots[row, 0]
            y = points[row, point, 1] - pivots[row, 1]
            points[row, point, 0] = x * cos[row] - y * sin[row] + pivots[row, 0]
            points[row, point, 1] = x * sin[row] + y * cos[row] + pivots[row, 1]


def compute_box_corners(xyxy: Float64Array) -> Float64Array:
    """Return the (..., 4, 2) corners of (..., 4) `xyxy`, clockwise from the top left."""
    return xyxy[..., [[0, 1], [2, 1], [2, 3], [0, 3]]]


def compute_rotated_corners(xyxy: Float64Array, degrees: Float64Array | float) -> Float64Array:
    """Return the (..., 4, 2) corners of `xyxy`, rotated by `degrees` about each box's center."""
    centers = (xyxy[..., :2] + xyxy[..., 2:]) / 2
    return rotate_points(compute_box_corners(xyxy), centers, degrees)


def convert_angles_to_corners(boxes: Float64Array, convention: Angle) -> Float64Array:
    """Convert (N, 5) cx, cy, w, h, angle to (N, 4, 2) corners. A negative size is treated as 0."""
    unit, direction, *swapped = convention.split("_")
    degrees = boxes[:, 4] if unit == "degrees" else np.degrees(boxes[:, 4])
    if direction == "anticlockwise":
        degrees = -degrees
    corners = _compute_axis_aligned_corners(
        np.require(boxes, np.float64, ["C", "W"]), bool(swapped)
    )
    _rotate_in_place(corners, boxes[:, :2].astype(np.float64), *_compute_cos_sin(degrees))
    return corners


@compile_kernel
def _compute_axis_aligned_corners(boxes: Float64Array, is_swapped: bool) -> Float64Array:
    corners = np.empty((len(boxes), 4, 2))
    for row in range(len(boxes)):
        half_width = np.maximum(boxes[row, 3 if is_swapped else 2], 0) / 2
        half_height = np.maximum(boxes[row, 2 if is_swapped else 3], 0) / 2
        for corner, (dx, dy) in enumerate(((-1, -1), (1, -1), (1, 1), (-1, 1))):
            corners[row, corner, 0] = boxes[row, 0] + dx * half_width
            corners[row, corner, 1] = boxes[row, 1] + dy * half_height
    return corners


def compute_enclosing_box(points: Float64Array) -> Float64Array:
    """Return the (..., 4) xyxy bounding boxes of (..., K, 2) `points`."""
    shapes = np.require(points, np.float64, ["C", "W"]).reshape(-1, *points.shape[-2:])
    return _compute_enclosing_boxes(shapes).reshape(*points.shape[:-2], 4)


@compile_kernel
def _compute_enclosing_boxes(points: Float64Array) -> Float64Array:
    boxes = np.empty((len(points), 4))
    for row in range(len(points)):
        for axis in range(2):
            low = np.inf
            high = -np.inf
            for point in range(points.shape[1]):
                low = np.minimum(low, points[row, point, axis])
                high = np.maximum(high, points[row, point, axis])
            boxes[row, axis] = low
            boxes[row, axis + 2] = high
    return boxes
