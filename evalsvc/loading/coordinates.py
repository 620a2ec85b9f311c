"""Convert raw box coordinates to pixels of the original images."""

from typing import NamedTuple

import numpy as np

from evalsvc.errors import InputError, quote_value
from evalsvc.formats.normalization import are_normalized
from evalsvc.geometry.box_formats import decode_boxes, is_normalized
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import Frame
from evalsvc.runtime.compute import Float64Array, IndexArray
from evalsvc.schemas.option_types import BoxFormat
from evalsvc.structures.raw import RawBoxes, RawRecords, Role
from evalsvc.structures.tables import ImageInfoTable
from evalsvc.structures.validation import raise_if_any

EDGE_TOLERANCE = 1.02  # times the image size: boxes are often drawn slightly beyond the edge
_MIN_EVIDENCE_COUNT = 5  # boxes


def get_scaling_sizes(
    image_sizes: Float64Array, box_format: BoxFormat, frame: Frame, *, has_no_image_sizes: bool
) -> Float64Array:
    """Return the (image count, 2) sizes to scale by; 0 where a required size is unknown.

    With `has_no_image_sizes`, the ground truth is normalized and its images count as 1x1. Boxes
    are then comparable only if they are normalized too, or in a `resize` frame.
    """
    if has_no_image_sizes:
        can_join = frame.kind == "resize" or (frame.is_original and is_normalized(box_format))
        return np.full_like(image_sizes, 1 if can_join else 0)
    if frame.is_original and not is_normalized(box_format):
        return np.ones_like(image_sizes)
    return image_sizes


def to_image_coordinates(
    raw: RawRecords,
    raw_coordinates: Float64Array,
    box_format: BoxFormat,
    frame: Frame,
    image: IndexArray,
    images: ImageInfoTable,
    *,
    has_no_image_sizes: bool,
) -> Boxes:
    """Convert `raw_coordinates` (N, 4) from `box_format` and `frame` to image coordinates.

    `image` (N,) has each box's index in `images`. Raises `InputError`, with the location from
    `raw`, if a required image size is unknown.
    """
    sizes = get_scaling_sizes(
        images.sizes, box_format, frame, has_no_image_sizes=has_no_image_sizes
    )
    if not sizes.all():
        encoding = box_format if frame.is_original else f"{box_format} in {frame}"
        raise_if_any(
            (sizes[:, 0] == 0)[image],
            "missing_image_size",
            lambda row: (
                f"{raw.locate(row, 'box')} is {encoding}, but the ground truth has no width and "
                f"height for image {quote_value(images.ids[image[row]])}"
            ),
            advice="Add the sizes to the ground truth, or set image_sizes.",
        )
    return convert_and_clip_boxes(raw_coordinates, box_format, frame, image, sizes)


def convert_and_clip_boxes(
    raw_coordinates: Float64Array,
    box_format: BoxFormat,
    frame: Frame,
    image: IndexArray,
    image_sizes: Float64Array,
) -> Boxes:
    """Convert (N, 4) boxes to image coordinates. Boxes from a frame are clipped to the image.

    Detection frameworks clip in the same way. `image` (N,) indexes `image_sizes`.
    """
    boxes = decode_boxes(raw_coordinates, box_format, frame, image, image_sizes)
    return boxes if frame.is_original else boxes.clip_to_image(image_sizes[image])


def resolve_box_format(
    declared: BoxFormat | None, boxes: RawBoxes, file_format: str | None, role: Role
) -> BoxFormat:
    """Return `declared`, or else the format of `boxes`.

    Raises `InputError` if neither is set, or if `declared` conflicts with derived boxes.
    """
    if boxes.encloses_corners and declared not in (None, boxes.format):
        option = "gt_box_format" if role == "ground_truth" else "box_format"
        detail = (
            f"{option}={declared} is set, but {role} contains polygons or oriented boxes, "
            f"so {declared} cannot apply. Omit {option}."
        )
        raise InputError("not_applicable", detail)
    box_format = declared or boxes.format
    if box_format is None:
        raise make_box_format_error(role, file_format, infer_box_format(boxes.coordinates))
    return box_format


def infer_box_format(raw_coordinates: Float64Array) -> BoxFormat:
    """Infer the box format from the value ranges of `raw_coordinates` (N, 4)."""
    has_corners = (raw_coordinates[:, 2:] >= raw_coordinates[:, :2]).all()
    if are_normalized(raw_coordinates, "maximum"):
        return "xyxy_normalized" if has_corners else "cxcywh_normalized"
    return "xyxy" if has_corners else "xywh"


class BoxValidity(NamedTuple):
    """The numbers of boxes that have a negative size or exceed their image, in one box format."""

    invalid_count: int
    # With the last two coordinates of each box taken from another box. A format whose constraints
    # hold for the actual boxes, and fail for these, does not hold by chance.
    shuffled_invalid_count: int

    @classmethod
    def from_coordinates(
        cls, raw_coordinates: Float64Array, box_format: BoxFormat, sizes: Float64Array
    ) -> BoxValidity:
        """Decode (N, 4) `raw_coordinates` on images of (N, 2) `sizes`, which are 0 if unknown."""
        image = np.arange(len(sizes), dtype=np.int32)
        limits = np.where(sizes > 0, EDGE_TOLERANCE * sizes, np.inf)
        shuffled = raw_coordinates.copy()
        shuffled[:, 2:] = np.random.default_rng(0).permutation(raw_coordinates[:, 2:])
        counts = []
        for coordinates in (raw_coordinates, shuffled):
            boxes = decode_boxes(coordinates, box_format, Frame(), image, sizes)
            low = boxes.xywh[:, :2]
            is_outside = (low < (1 - EDGE_TOLERANCE) * boxes.size) | (low + boxes.size > limits)
            counts.append(int((is_outside.any(axis=1) | boxes.has_negative_size).sum()))
        return cls(*counts)

    def is_more_plausible(self, other: BoxValidity) -> bool:
        """Return whether the coordinates alone favor this box format over `other`."""
        if other.invalid_count >= _MIN_EVIDENCE_COUNT * max(self.invalid_count, 1):
            return True
        excess_count = self.shuffled_invalid_count - other.shuffled_invalid_count
        return self.invalid_count == 0 and excess_count >= _MIN_EVIDENCE_COUNT


def make_box_format_error(
    role: Role, file_format: str | None, inferred_format: BoxFormat
) -> InputError:
    """Create the error for a `file_format` without a box format, suggesting `inferred_format`."""
    option = "gt_box_format" if role == "ground_truth" else "box_format"
    return InputError(
        "box_format_required",
        f"{role} is {file_format}, which does not define a box format. The coordinates "
        f"are consistent with {inferred_format}. "
        f"If so, set {option}={inferred_format}.",
        fix={option: inferred_format},
    )


def compute_max_edges(
    bottom_right: Float64Array, image: IndexArray, image_count: int
) -> Float64Array:
    """Return each image's largest right and bottom box edges, as (image_count, 2), at least 0.

    `bottom_right` is (N, 2), and `image` has the image index of each of the N boxes.
    """
    max_edges = np.zeros((image_count, 2))
    np.maximum.at(max_edges, image, bottom_right)
    return max_edges
