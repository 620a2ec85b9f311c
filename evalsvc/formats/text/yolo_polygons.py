"""YOLO polygon rows, which may be mixed with box rows."""

from typing import NamedTuple

import numpy as np

from evalsvc.formats.masks import RawMask, rasterize_masks
from evalsvc.formats.oriented_boxes import RawCorners
from evalsvc.formats.text.files import FileRows
from evalsvc.geometry.boxes import Boxes
from evalsvc.runtime.compute import Float64Array, IndexArray, Int64Array
from evalsvc.structures.raw import DecodedShapes
from evalsvc.structures.validation import warn_if_any

_BOX_CORNERS = np.array([[-0.5, -0.5], [-0.5, 0.5], [0.5, 0.5], [0.5, -0.5]])


class PolygonRows(NamedTuple):
    """Rows of normalized polygons or boxes, which are rasterized on demand."""

    rows: FileRows
    width: Int64Array  # count of shape coordinates in each row: 4 for a box

    def compute_bounds(self) -> Float64Array:
        """Return the (N, 4) bounding box of each row, as normalized cxcywh."""
        boxes = self.rows.get_columns(0, 4)
        is_polygon = self.width > 4
        point_counts = self.width[is_polygon] // 2
        first_point = np.cumsum(point_counts) - point_counts
        offsets = self.rows.start[is_polygon] - 2 * first_point
        x_index = offsets.repeat(point_counts) + 2 * np.arange(point_counts.sum())
        for axis in range(2):
            values = self.rows.numbers[x_index + axis]
            low = np.minimum.reduceat(values, first_point)
            high = np.maximum.reduceat(values, first_point)
            with np.errstate(invalid="ignore", over="ignore"):  # reported later, with the line
                boxes[is_polygon, axis] = (low + high) / 2
                boxes[is_polygon, axis + 2] = high - low
        return boxes

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        """Rasterize `rows` at `image_sizes`, (len(rows), 2). Unknown sizes raise `InputError`."""

        def locate_row(index: int) -> str:
            return self.rows.locate_row(rows[index])

        self.rows.require_sizes(rows, image_sizes)
        pixel_polygons: list[RawMask] = [
            [(self._get_points(row) * size).ravel().tolist()]
            for row, size in zip(rows.tolist(), image_sizes, strict=True)
        ]
        masks = rasterize_masks(pixel_polygons, image_sizes, None, locate_row)
        box_findings = warn_if_any(
            self.width[rows] == 4,
            "boxes_as_masks",
            lambda index: f"{locate_row(index)} has no polygon and is evaluated as a filled box",
        )
        return DecodedShapes(masks.shapes, [*masks.findings, *box_findings], area=masks.shapes.area)

    def compute_corners(self) -> Float64Array:
        """Return (N, 4, 2) corners. Every row must be a box or a polygon of 4 points."""
        boxes = self.rows.get_columns(0, 4)
        corners = np.asarray(boxes[:, None, :2] + boxes[:, None, 2:] * _BOX_CORNERS)
        has_corners = self.width == 8
        numbers = self.rows.numbers[self.rows.start[has_corners, None] + np.arange(8)]
        corners[has_corners] = numbers.reshape(-1, 4, 2)
        return corners

    def _get_points(self, row: int) -> Float64Array:
        start = self.rows.start[row]
        points = self.rows.numbers[start : start + self.width[row]].reshape(-1, 2)
        if len(points) > 2:
            return points
        center, size = points
        return np.asarray(center + size * _BOX_CORNERS)


class OrientedRows(NamedTuple):
    """YOLO oriented boxes, which are written as polygons of 4 points."""

    polygons: PolygonRows

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        """Return `rows` as oriented boxes. Raise `InputError` for any other polygon."""
        file_rows = self.polygons.rows
        file_rows.reject_rows(~np.isin(self.polygons.width, (4, 8)), "a class and 4 corners")
        is_ground_truth = file_rows.source.role == "ground_truth"
        corners = RawCorners(
            self.polygons.compute_corners(),
            file_rows.locate_field,
            is_ground_truth,
            is_normalized=True,
        )
        return corners.read_shapes(rows, image_sizes, fallback)
