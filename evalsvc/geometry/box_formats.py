"""Conversion between raw box coordinates and boxes in original image pixels."""

import numpy as np

from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import Frame
from evalsvc.runtime.compute import (
    Float64Array,
    IndexArray,
    compile_kernel,
    map_in_parallel,
    split_rows,
)
from evalsvc.schemas.option_types import BoxFormat

_XYWH, _XYXY, _CXCYWH = range(3)
_LAYOUTS = {"xywh": _XYWH, "xyxy": _XYXY, "cxcywh": _CXCYWH, "yxyx": _XYXY}
_SWAPPED_AXES = [1, 0, 3, 2]
# A one-based box includes its last pixel, so its far corner equals the zero-based one.
_ONE_BASED_OFFSET = np.array([1.0, 1, 0, 0])


def is_normalized(box_format: BoxFormat) -> bool:
    """Return whether `box_format` has coordinates that are fractions of the image size."""
    return box_format.endswith("_normalized")


def is_one_based(box_format: BoxFormat) -> bool:
    """Return whether `box_format` numbers pixels from 1, as Pascal VOC does."""
    return box_format.endswith("_one_based")


def get_layout(box_format: BoxFormat) -> str:
    """Return the meaning of the four numbers of `box_format`, such as "xyxy", without the unit."""
    return box_format.partition("_")[0]


def decode_boxes(
    coordinates: Float64Array,
    box_format: BoxFormat,
    frame: Frame,
    image: IndexArray,
    image_sizes: Float64Array,
) -> Boxes:
    """Convert (N, 4) `coordinates` from `box_format` and `frame` to original image pixels.

    Row n is on an image with width and height `image_sizes[image[n]]`. The order of operations is
    that of a typical conversion script: scale to pixels, compute corner and size, then invert the
    frame. A negative size is kept for the caller to validate.
    """
    order = get_layout(box_format)
    if order == "yxyx":
        coordinates = coordinates[:, _SWAPPED_AXES]
    if is_one_based(box_format):
        coordinates = coordinates - _ONE_BASED_OFFSET
    coordinates = np.require(coordinates, np.float64, ["C", "W"])  # compile for one array type only
    if order == "xywh" and not is_normalized(box_format):
        boxes = Boxes(coordinates)
    else:
        layout = _LAYOUTS[order]
        scale = (
            frame.compute_extents(image_sizes)
            if is_normalized(box_format)
            else np.ones_like(image_sizes)
        )
        boxes = Boxes(np.empty_like(coordinates))
        map_in_parallel(
            lambda rows: _to_xywh(coordinates[rows], layout, scale, image[rows], boxes.xywh[rows]),
            split_rows(len(coordinates)),
        )
    return (
        boxes
        if frame.is_original
        else boxes.to_image_coordinates(frame.compute_transform(image_sizes), image)
    )


def encode_boxes(
    boxes: Boxes, box_format: BoxFormat, frame: Frame, image: IndexArray, image_sizes: Float64Array
) -> Float64Array:
    """Return the (N, 4) coordinates of `boxes`. This is the inverse of `decode_boxes`."""
    # Decoding a unit box gives the offset and scale to invert.
    units = np.tile([0.0, 0, 1, 1], (len(image), 1))
    unit_format: BoxFormat = "xywh_normalized" if is_normalized(box_format) else "xywh"
    unit = decode_boxes(units, unit_format, frame, image, image_sizes)
    corner = (boxes.xywh[:, :2] - unit.xywh[:, :2]) / unit.size
    size = boxes.size / unit.size
    column_pairs = {
        "xywh": (corner, size),
        "xyxy": (corner, corner + size),
        "cxcywh": (corner + size / 2, size),
        "yxyx": (corner[:, ::-1], (corner + size)[:, ::-1]),
    }
    coordinates = np.hstack(column_pairs[get_layout(box_format)])
    return coordinates + _ONE_BASED_OFFSET if is_one_based(box_format) else coordinates


@compile_kernel
def _to_xywh(
    coordinates: Float64Array,
    layout: int,
    scale: Float64Array,
    image: IndexArray,
    xywh: Float64Array,
) -> None:
    for row in range(len(coordinates)):
        for axis in range(2):
            start = coordinates[row, axis] * scale[image[row], axis]
            length = coordinates[row, axis + 2] * scale[image[row], axis]
            if layout == _XYXY:
                length -= start
            elif layout == _CXCYWH:
                start -= length / 2
            xywh[row, axis] = start
            xywh[row, axis + 2] = length
