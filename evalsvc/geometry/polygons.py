"""Rasterization of polygons to RLE masks, pixel-identical to pycocotools. pycocotools traces each
edge on a grid upsampled by 5.

Where an edge crosses the center of a pixel column, that column switches between outside and inside.
This module computes those crossings directly, with the same rounding.
"""

from typing import NamedTuple

import numpy as np

from evalsvc.geometry.rle import UInt8Array, compute_max_encoded_length, encode_rle
from evalsvc.runtime.compute import Float64Array, Int64Array, compile_inline_kernel, compile_kernel

_UPSAMPLING = 5
_CENTER_OFFSET = 2  # a column's center is between this upsampled step and the next
MIN_POLYGON_COORDINATES = 6  # a polygon with fewer has no area


class PolygonSets(NamedTuple):
    """One set of polygons per object. The object's mask is their union."""

    coordinates: Float64Array  # x1, y1, x2, y2 and so on, for one polygon after another
    coordinate_start: Int64Array  # (polygons + 1,)
    polygon_start: Int64Array  # (sets + 1,)


class _Edge(NamedTuple):
    """A polygon edge on the upsampled grid."""

    x: int
    y: int
    end_x: int
    end_y: int


@compile_kernel
def measure_perimeters(polygon_sets: PolygonSets, max_coordinate: float) -> Float64Array:
    """Return each set's perimeter in pixel steps, or NaN if it exceeds `max_coordinate`."""
    lengths = np.zeros(len(polygon_sets.polygon_start) - 1)
    for set_index in range(len(lengths)):
        for polygon in range(
            polygon_sets.polygon_start[set_index], polygon_sets.polygon_start[set_index + 1]
        ):
            coordinates = _get_coordinates(polygon_sets, polygon)
            for offset in range(0, len(coordinates), 2):
                if not (
                    abs(coordinates[offset]) <= max_coordinate
                    and abs(coordinates[offset + 1]) <= max_coordinate
                ):
                    lengths[set_index] = np.nan
                dx = abs(coordinates[offset] - coordinates[offset - 2])
                dy = abs(coordinates[offset + 1] - coordinates[offset - 1])
                lengths[set_index] += max(dx, dy)
    return lengths


@compile_kernel
def rasterize_polygons(
    polygon_sets: PolygonSets, first: int, stop: int, sizes: Int64Array
) -> tuple[UInt8Array, Int64Array]:
    """Return the concatenated RLE strings of sets `first` to `stop`, and the length of each.

    `sizes` is the (sets, 2) width and height of each set's image.
    """
    text = np.empty(1024 * (stop - first), np.uint8)
    lengths = np.empty(stop - first, np.int64)
    byte_count = 0
    for set_index in range(first, stop):
        ends = _compute_run_ends(polygon_sets, set_index, sizes[set_index, 0], sizes[set_index, 1])
        if byte_count + compute_max_encoded_length(ends) > len(text):
            text = np.concatenate(
                (text, np.empty(len(text) + compute_max_encoded_length(ends), np.uint8))
            )
        lengths[set_index - first] = encode_rle(ends, text[byte_count:])
        byte_count += lengths[set_index - first]
    return text[:byte_count], lengths


@compile_kernel
def _get_coordinates(polygon_sets: PolygonSets, polygon: int) -> Float64Array:
    return polygon_sets.coordinates[
        polygon_sets.coordinate_start[polygon] : polygon_sets.coordinate_start[polygon + 1]
    ]


@compile_kernel
def _compute_run_ends(
    polygon_sets: PolygonSets, set_index: int, width: int, height: int
) -> Int64Array:
    """Return the run ends of the union of the polygons in set `set_index`."""
    # Each event is 2 * pixel index, plus 1 on exit from a polygon and 0 on entry.
    events = np.empty(0, np.int64)
    polygons = range(
        polygon_sets.polygon_start[set_index], polygon_sets.polygon_start[set_index + 1]
    )
    for polygon in polygons:
        coordinates = _get_coordinates(polygon_sets, polygon)
        if len(coordinates) >= MIN_POLYGON_COORDINATES:
            crossings = _find_crossings(coordinates, width, height)
            for index in range(len(crossings)):
                crossings[index] = 2 * crossings[index] + index % 2
            events = np.concatenate((events, crossings))
    if len(polygons) > 1:
        events.sort()

    pixel_count = width * height
    ends = np.empty(len(events) + 1, np.int64)
    run_count = depth = 0
    for index, event in enumerate(events):
        position = event // 2
        depth += -1 if event % 2 else 1
        is_last_at_position = index + 1 == len(events) or events[index + 1] // 2 != position
        was_inside = run_count % 2 == 1
        if is_last_at_position and position < pixel_count and (depth > 0) != was_inside:
            ends[run_count] = position
            run_count += 1
    ends[run_count] = pixel_count
    return ends[: run_count + 1]


@compile_kernel
def _find_crossings(coordinates: Float64Array, width: int, height: int) -> Int64Array:
    """Return the sorted column-major pixel indices at which the polygon boundary is crossed."""
    upsampled = (_UPSAMPLING * coordinates + 0.5).astype(np.int64)
    first_column, stop_column = _find_column_range(
        int(upsampled[::2].min()), int(upsampled[::2].max()), width
    )
    cursors = np.zeros(max(stop_column - first_column, 0) + 1, np.int64)
    for offset in range(0, len(upsampled), 2):
        first, stop = _find_column_range(upsampled[offset - 2], upsampled[offset], width)
        for column in range(first, stop):
            cursors[column - first_column + 1] += 1
    column_start = cursors.cumsum()
    cursors[:] = column_start

    crossings = np.empty(column_start[-1], np.int64)
    for offset in range(0, len(upsampled), 2):
        edge = _Edge(
            upsampled[offset - 2], upsampled[offset - 1], upsampled[offset], upsampled[offset + 1]
        )
        first, stop = _find_column_range(edge.x, edge.end_x, width)
        for column in range(first, stop):
            upsampled_y = _compute_crossing_y(edge, _UPSAMPLING * column + _CENTER_OFFSET)
            row = min(max(upsampled_y + _CENTER_OFFSET, 0) // _UPSAMPLING, height)
            crossings[cursors[column - first_column]] = column * height + row
            cursors[column - first_column] += 1
    for column in range(len(cursors) - 1):
        first = column_start[column]
        stop = column_start[column + 1]
        if stop - first != 2:
            crossings[first:stop].sort()
        elif crossings[first] > crossings[first + 1]:  # most columns are crossed just twice
            crossings[first], crossings[first + 1] = crossings[first + 1], crossings[first]
    return crossings


@compile_inline_kernel
def _find_column_range(x: int, other_x: int, width: int) -> tuple[int, int]:
    """Return the half-open range of columns whose center is between `x` and `other_x`."""
    first = (min(x, other_x) + _CENTER_OFFSET) // _UPSAMPLING
    stop = (max(x, other_x) + _CENTER_OFFSET) // _UPSAMPLING
    return max(first, 0), min(stop, width)


@compile_inline_kernel
def _compute_crossing_y(edge: _Edge, x: int) -> int:
    """Return the smaller y of the two steps at which `edge` passes from `x` to `x + 1`."""
    dx = abs(edge.end_x - edge.x)
    dy = abs(edge.end_y - edge.y)
    is_steep = dy > dx
    if (edge.y > edge.end_y) if is_steep else (edge.x > edge.end_x):
        edge = _Edge(edge.end_x, edge.end_y, edge.x, edge.y)
    if not is_steep:
        slope = (edge.end_y - edge.y) / dx
        return min(
            _interpolate_coordinate(edge.y, slope, x - edge.x),
            _interpolate_coordinate(edge.y, slope, x + 1 - edge.x),
        )

    slope = (edge.end_x - edge.x) / dy
    goes_right = slope > 0
    step = min(max(int((x + 0.5 - edge.x) / slope), 0), dy)  # may be off by one
    while step > 0 and (_interpolate_coordinate(edge.x, slope, step) > x) == goes_right:
        step -= 1
    while step < dy and (_interpolate_coordinate(edge.x, slope, step + 1) > x) != goes_right:
        step += 1
    return edge.y + step


@compile_inline_kernel
def _interpolate_coordinate(start: int, slope: float, steps: int) -> int:
    return int(start + slope * steps + 0.5)
