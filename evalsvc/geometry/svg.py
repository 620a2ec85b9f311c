"""Shapes as SVG path data."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from evalsvc.runtime.compute import BoolArray

Point = Sequence[float]
_Corner = tuple[int, int]  # of a grid's cells: column and row

# A cell's sides, clockwise from the top: the neighbour beyond each, and its first and last corner.
_SIDES = (
    ((0, -1), (0, 0), (1, 0)),
    ((1, 0), (1, 0), (1, 1)),
    ((0, 1), (1, 1), (0, 1)),
    ((-1, 0), (0, 1), (0, 0)),
)


def format_polyline(points: Iterable[Point]) -> str:
    """Return the path data of an open line through `points`."""
    return "M" + " ".join(f"{x:.6g},{y:.6g}" for x, y in points)


def format_polygon(corners: Iterable[Point]) -> str:
    """Return the path data of a closed polygon with `corners`."""
    return format_polyline(corners) + "Z"


def format_circle(center: Point, radius: float) -> str:
    """Return the path data of a circle with `center` and `radius`."""
    x, y = center
    arc = f"a{radius:.3g},{radius:.3g} 0 1 0"
    return f"{format_polyline([(x - radius, y)])}{arc} {2 * radius:.3g},0{arc} {-2 * radius:.3g},0Z"


def trace_contours(cells: BoolArray) -> Iterator[list[_Corner]]:
    """Yield the vertices of each contour of the 2-D mask `cells`. Holes run counterclockwise."""
    successors = _find_boundary_edges(cells)
    for start, ends in successors.items():
        while ends:
            contour = [start, ends.pop()]
            while contour[-1] != start:
                corner = successors[contour[-1]].pop()
                is_collinear = corner[0] == contour[-2][0] or corner[1] == contour[-2][1]
                if is_collinear:
                    contour.pop()
                contour.append(corner)
            yield contour[:-1]


def _find_boundary_edges(cells: BoolArray) -> dict[_Corner, list[_Corner]]:
    """Map each grid corner to its successors along edges between a set and an unset cell."""
    padded = np.pad(cells, 1)
    successors = defaultdict(list)
    for (dx, dy), first, last in _SIDES:
        neighbors = np.roll(padded, (-dy, -dx), axis=(0, 1))[1:-1, 1:-1]
        for row, column in np.argwhere(cells & ~neighbors).tolist():
            successors[column + first[0], row + first[1]].append((column + last[0], row + last[1]))
    return dict(successors)
