"""The geometry of an annotation from a labeling tool, and its conversion to a mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evalsvc import limits
from evalsvc.errors import InputError, LimitError
from evalsvc.formats.masks import Polygons, RawMask, Rle, rasterize_masks
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.rotation import compute_box_corners, compute_enclosing_box, rotate_points
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray
from evalsvc.structures.raw import DecodedShapes, Locator
from evalsvc.structures.validation import raise_if_any

_MAX_TOTAL_BITMAP_PIXELS = 64 * limits.MASK_PIXELS
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 72, endpoint=False)


class Bitmap(NamedTuple):
    """A binary mask cropped to its bounding box, and decoded on demand."""

    left: int
    top: int
    width: int
    height: int
    decode_pixels: Callable[
        [], BoolArray
    ]  # (height, width); raises ValueError if the data is corrupt


class AnnotationGeometry(NamedTuple):
    """The box of an annotation in pixels, with its mask or rotated corners if it has any."""

    box: Sequence[float]  # xyxy
    mask: Polygons | Bitmap | None = None
    corners: Float64Array | None = None  # (4, 2), of a rotated box

    @classmethod
    def from_polygon(cls, points: Float64Array) -> AnnotationGeometry:
        """Create the geometry of a polygon with (N, 2) `points`."""
        return cls(compute_enclosing_box(points).tolist(), [points.ravel().tolist()])

    @classmethod
    def from_corners(cls, corners: Float64Array) -> AnnotationGeometry:
        """Create the geometry of a rotated box with (4, 2) `corners`."""
        return cls(compute_enclosing_box(corners).tolist(), corners=corners)

    @classmethod
    def from_ellipse(
        cls, center: Float64Array, radii: Float64Array, degrees: float = 0
    ) -> AnnotationGeometry:
        """Approximate an ellipse with (2,) `center` and `radii`, rotated by `degrees`."""
        circle = np.column_stack([np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)])
        polygon = rotate_points(center + radii * circle, center, degrees)
        half_axes = rotate_points(np.diag(radii), np.zeros(2), degrees)
        half_extent = np.hypot(*half_axes)
        return cls([*(center - half_extent), *(center + half_extent)], [polygon.ravel().tolist()])

    @classmethod
    def from_bitmap(cls, bitmap: Bitmap) -> AnnotationGeometry:
        """Create a geometry with the box and mask of `bitmap`."""
        right = bitmap.left + bitmap.width
        bottom = bitmap.top + bitmap.height
        return cls([bitmap.left, bitmap.top, right, bottom], bitmap)

    @property
    def has_four_points(self) -> bool:
        return isinstance(self.mask, list) and list(map(len, self.mask)) == [8]

    @property
    def oriented_corners(self) -> Float64Array:
        """The (4, 2) corners. A four-point polygon also counts as an oriented box."""
        if self.corners is not None:
            return self.corners
        if self.has_four_points:
            return np.reshape(np.array(self.mask, np.float64), (4, 2))
        return compute_box_corners(np.array(self.box, np.float64))

    def merge_geometry(self, other: AnnotationGeometry) -> AnnotationGeometry | None:
        """Merge with `other` if they are two polygons or a mask and a box, else return None."""
        box = compute_enclosing_box(np.reshape([*self.box, *other.box], (4, 2))).tolist()
        if isinstance(self.mask, list) and isinstance(other.mask, list):
            return AnnotationGeometry(box, self.mask + other.mask)
        if (self.mask is None) != (other.mask is None):
            return AnnotationGeometry(box, self.mask or other.mask)
        return None


@dataclass(frozen=True)
class AnnotationMasks:
    """A lazy reader for the masks of `geometries`."""

    geometries: Sequence[AnnotationGeometry]
    locate: Locator

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        """Rasterize the masks of `rows`. Raises InputError if one is missing or corrupt."""

        def get_location(index: int) -> str:
            return self.locate(int(rows[index]), "box").removesuffix("box") + "mask"

        masks = [self.geometries[row].mask for row in rows.tolist()]
        raise_if_any(
            np.array([mask is None for mask in masks], np.bool_),
            "invalid_mask",
            lambda index: f"{get_location(index)} is missing, but iou_type=segm requires one",
        )
        _check_bitmap_sizes([mask for mask in masks if isinstance(mask, Bitmap)])
        raw_masks: list[RawMask] = []
        for index, (mask, (width, height)) in enumerate(zip(masks, image_sizes, strict=True)):
            if not isinstance(mask, Bitmap):
                raw_masks.append(mask)
                continue
            try:
                raw_masks.append(_encode_rle(mask, int(width), int(height)))
            except ValueError as error:
                raise InputError(
                    "invalid_mask", f"{get_location(index)} is corrupt: {error}."
                ) from None
        rasterized = rasterize_masks(raw_masks, image_sizes, None, get_location)
        return rasterized._replace(area=rasterized.shapes.area)


def _check_bitmap_sizes(bitmaps: list[Bitmap]) -> None:
    pixels = [abs(bitmap.width * bitmap.height) for bitmap in bitmaps]
    if max(pixels, default=0) > limits.MASK_PIXELS or sum(pixels) > _MAX_TOTAL_BITMAP_PIXELS:
        raise LimitError(
            "invalid_mask",
            f"The bitmap masks in ground_truth cover up to {max(pixels):,} pixels each and "
            f"{sum(pixels):,} in total. The limits are {limits.MASK_PIXELS:,} and "
            f"{_MAX_TOTAL_BITMAP_PIXELS:,}.",
        )


def _encode_rle(bitmap: Bitmap, width: int, height: int) -> Rle:
    """Encode `bitmap` as column-major COCO RLE of a `width` x `height` image."""
    if not (
        -max(bitmap.width, 1) < bitmap.left < width and -max(bitmap.height, 1) < bitmap.top < height
    ):
        raise ValueError(
            f"left={bitmap.left}, top={bitmap.top} is outside the {width} x {height} image"
        )
    left = max(bitmap.left, 0)
    top = max(bitmap.top, 0)
    pixels = bitmap.decode_pixels()[top - bitmap.top :, left - bitmap.left :]
    columns = pixels[: height - top, : width - left].T
    column, row = np.nonzero(np.diff(columns, axis=1, prepend=False, append=False))
    changes = (column + left) * height + row + top
    # A run that ends at the bottom of one column and continues in the next is one run.
    changes, repeats = np.unique(changes, return_counts=True)
    ends = np.union1d(changes[repeats == 1], [width * height])
    return Rle((height, width), np.diff(ends, prepend=0).tolist())
