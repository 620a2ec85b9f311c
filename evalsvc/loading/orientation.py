"""Apply an angle convention and image sizes to raw oriented boxes."""

from dataclasses import replace
from typing import cast

import numpy as np

from evalsvc.errors import InputError
from evalsvc.formats.normalization import are_normalized
from evalsvc.formats.oriented_boxes import (
    RawCorners,
    attach_corners,
    compute_enclosing_boxes,
    compute_pixel_corners,
)
from evalsvc.runtime.compute import Float64Array
from evalsvc.schemas.option_types import Angle
from evalsvc.schemas.report import Finding
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.raw import RawAnnotations, RawPredictions
from evalsvc.structures.validation import raise_if_any

_MAX_RADIANS = 2 * np.pi + 0.01


def apply_angle_convention[Raw: (RawAnnotations, RawPredictions)](
    raw: Raw, declared: Angle | None
) -> Raw:
    """Convert `raw.angles`, if any, to corners under the `declared` or the format's convention.

    Raises `InputError` if there is no convention and an angle is nonzero.
    """
    if raw.angles is None:
        return raw
    convention = declared or raw.angles.convention
    if convention is None:
        if is_convention_required(raw):
            raise make_angle_required_error(raw, infer_angle_convention(raw.angles.coordinates))
        convention = "radians_clockwise"
    angles = raw.angles
    corners = compute_pixel_corners(angles, convention)
    if angles.extents is not None:
        corners /= angles.extents[:, None]
    if angles.defines_boxes:
        raw = replace(raw, boxes=compute_enclosing_boxes(corners))
    raw = attach_corners(raw, corners)
    return raw if angles.extents is None else _mark_corners_normalized(raw)


def has_normalized_oriented_boxes[Raw: (RawAnnotations, RawPredictions)](raw: Raw) -> bool:
    """Return whether oriented boxes with unspecified units appear to be normalized."""
    if raw.angles is not None:
        return are_normalized(raw.angles.coordinates[:, :4], "corners")
    shapes = raw.shapes.get("obb")
    return (
        isinstance(shapes, RawCorners)
        and not shapes.is_normalized
        and are_normalized(shapes.corners, "corners")
    )


def mark_as_normalized[Raw: (RawAnnotations, RawPredictions)](
    raw: Raw, extents: Float64Array
) -> Raw:
    """Mark the oriented boxes as normalized to `extents` (N, 2), the image or frame sizes.

    Call `apply_angle_convention` afterwards. Raises `InputError` if a required size is unknown.
    """
    if raw.angles is None:
        return _mark_corners_normalized(raw)
    raise_if_any(
        ~(extents > 0).all(axis=1),
        "missing_image_size",
        lambda row: f"{raw.locate(row, 'box')} is normalized, but its image size is unknown",
        advice="Add the sizes to the ground truth, or set image_sizes.",
    )
    return replace(raw, angles=raw.angles._replace(extents=extents))


def _mark_corners_normalized[Raw: (RawAnnotations, RawPredictions)](raw: Raw) -> Raw:
    corners = cast(RawCorners, raw.shapes["obb"])._replace(is_normalized=True)
    if raw.boxes is not None and raw.boxes.encloses_corners:
        raw = replace(raw, boxes=raw.boxes._replace(format="xyxy_normalized"))
    return replace(raw, shapes={**raw.shapes, "obb": corners})


def scale_oriented_boxes(raw: RawAnnotations, declared: Angle | None) -> RawAnnotations:
    """Scale oriented boxes that appear normalized, or add a finding if no size is known."""
    if not has_normalized_oriented_boxes(raw):
        return raw
    if raw.images is None or not raw.images.sizes.any():
        message = (
            "The ground truth's oriented boxes appear to be normalized, but it has no image "
            "sizes, so they are interpreted as pixels. If they are normalized, set image_sizes."
        )
        finding = Finding(code="gt_box_format_suspect", message=message)
        return replace(raw, findings=(*raw.findings, finding))
    rows = find_indices_by_id(raw.image.values, raw.images.ids)[raw.image.codes]
    is_unlisted = rows[:, None] == UNKNOWN  # such a row is dropped later
    sizes = np.where(is_unlisted, 1, raw.images.sizes[rows])
    return apply_angle_convention(mark_as_normalized(raw, sizes), declared)


def is_convention_required[Raw: (RawAnnotations, RawPredictions)](raw: Raw) -> bool:
    """Return whether `raw` has a nonzero angle and no angle convention."""
    angles = raw.angles
    return angles is not None and angles.convention is None and bool(angles.coordinates[:, 4].any())


def infer_angle_convention(numbers: Float64Array) -> Angle:
    """Return mmrotate's convention if `numbers` (N, 5) could be radians, else detectron2's."""
    could_be_radians = np.abs(numbers[:, 4]).max(initial=0) <= _MAX_RADIANS
    return "radians_clockwise" if could_be_radians else "degrees_anticlockwise"


def make_angle_required_error[Raw: (RawAnnotations, RawPredictions)](
    raw: Raw, suggested: Angle
) -> InputError:
    """Create the error for a missing angle convention, with `suggested` as its fix."""
    is_ground_truth = isinstance(raw, RawAnnotations)
    first_rotated_row = int(np.flatnonzero(raw.angles.coordinates[:, 4])[0]) if raw.angles else 0
    option = "gt_angle" if is_ground_truth else "angle"
    detail = (
        f"{raw.locate(first_rotated_row, 'box')} has an angle, but {option} is not set. "
        "detectron2 writes degrees_anticlockwise; mmrotate and Ultralytics write "
        f"radians_clockwise. The values suggest {suggested}. If so, "
        f"set {option}={suggested}."
    )
    return InputError("angle_required", detail, fix={option: suggested})
