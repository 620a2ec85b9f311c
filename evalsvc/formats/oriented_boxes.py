"""Build the raw oriented boxes that readers return, as four corners for each box."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalsvc.errors import format_count
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.oriented import OrientedBoxes, is_degenerate, is_self_intersecting
from evalsvc.geometry.rotation import compute_enclosing_box, convert_angles_to_corners
from evalsvc.runtime.compute import Float64Array, IndexArray, Int64Array
from evalsvc.schemas.option_types import Angle
from evalsvc.schemas.report import Finding
from evalsvc.structures.raw import (
    DecodedShapes,
    Locator,
    RawAnnotations,
    RawBoxes,
    RawOrientedBoxes,
    RawPredictions,
    are_valid_coordinates,
    is_out_of_range,
)
from evalsvc.structures.validation import raise_if_any, warn_if_any


class RawCorners(NamedTuple):
    """Unvalidated oriented boxes, each as four corners."""

    corners: Float64Array  # (N, 4, 2)
    locate: Locator
    is_ground_truth: bool
    is_normalized: bool = False

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        """Return the boxes at `rows`, scaled by `image_sizes` (N, 2) if they are normalized.

        Raises `InputError` for out-of-range or self-intersecting corners. A zero-area box is an
        error in ground truth and a finding in predictions.
        """

        def format_location(index: int) -> str:
            return self.locate(int(rows[index]), "box")

        corners = self.corners.take(rows, axis=0)
        if self.is_normalized:
            # IoU is invariant to scaling, so an image of unknown size is treated as 1 x 1.
            corners *= np.where(image_sizes > 0, image_sizes, 1)[:, None]
        if not are_valid_coordinates(corners):
            problem = "has a coordinate that is out of range or not finite"
            raise_if_any(
                is_out_of_range(corners),
                "not_finite",
                lambda index: f"{format_location(index)} {problem}",
            )
        raise_if_any(
            is_self_intersecting(corners),
            "invalid_corners",
            lambda index: f"{format_location(index)} is not a simple polygon: it crosses itself",
            advice="List the four corners clockwise or counterclockwise.",
        )

        def describe_degenerate(index: int) -> str:
            return f"{format_location(index)} is flat (zero area)"

        is_degenerate_box = is_degenerate(corners)
        if self.is_ground_truth:
            raise_if_any(
                is_degenerate_box,
                "invalid_corners",
                describe_degenerate,
                advice="No prediction can match it. Correct or remove it.",
            )
        findings = warn_if_any(
            is_degenerate_box,
            "flat_boxes",
            describe_degenerate,
            advice="It counts as a false positive.",
        )
        shapes = OrientedBoxes.from_corners(corners)
        return DecodedShapes(shapes, findings, area=shapes.area)


def compute_enclosing_boxes(corners: Float64Array) -> RawBoxes:
    """Return the axis-aligned xyxy boxes that enclose `corners` (N, 4, 2)."""
    return RawBoxes(compute_enclosing_box(corners), "xyxy", encloses_corners=True)


def attach_corners[Raw: (RawAnnotations, RawPredictions)](
    raw: Raw, corners: Float64Array, *, is_normalized: bool = False
) -> Raw:
    """Return `raw` with `corners` (N, 4, 2) as oriented boxes, keeping its axis-aligned boxes."""
    is_ground_truth = isinstance(raw, RawAnnotations)
    shapes = RawCorners(corners, raw.locate, is_ground_truth, is_normalized=is_normalized)
    return replace(raw, shapes={**raw.shapes, "obb": shapes})


def compute_pixel_corners(
    angles: RawOrientedBoxes, convention: Angle, rows: Int64Array | slice = slice(None)
) -> Float64Array:
    """Return the (N, 4, 2) pixel corners of `angles` at `rows`, under the angle `convention`."""
    numbers = angles.coordinates[rows]
    is_swapped = convention.endswith("_swapped")
    if is_swapped and angles.is_axis_aligned is not None:
        numbers = np.where(angles.is_axis_aligned[rows, None], numbers[:, [0, 1, 3, 2, 4]], numbers)
    if angles.extents is not None:
        extents = angles.extents[rows]
        side_scales = extents[:, ::-1] if is_swapped else extents
        numbers = numbers * np.column_stack([extents, side_scales, np.ones(len(numbers))])
    return convert_angles_to_corners(numbers, convention)


def make_rotation_findings(count: int) -> list[Finding]:
    """Return a finding if `count` rotated ground truth boxes are evaluated as axis-aligned."""
    if not count:
        return []
    message = (
        f"The ground truth has {format_count(count, 'rotated box')}. With iou_type=bbox, each "
        "is evaluated as its enclosing axis-aligned box. Set iou_type=obb to evaluate them as "
        "oriented boxes."
    )
    return [Finding(code="rotated_boxes", message=message, fix={"iou_type": "obb"})]
