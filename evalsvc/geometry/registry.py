"""The shape types, by `iou_type`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.keypoints import COCO_SIGMAS, Keypoints
from evalsvc.geometry.masks import Masks
from evalsvc.geometry.oriented import OrientedBoxes
from evalsvc.geometry.shapes import Shapes
from evalsvc.schemas.option_types import IouType, ShapeName


class ShapeKind(NamedTuple):
    """A `Shapes` implementation, and how the evaluation treats it."""

    shapes: type[Shapes]
    name: ShapeName
    options: Mapping[str, object]  # the scoring options specific to this type, with defaults
    replaces_boxes: bool = False  # areas and NMS use the shape instead of the box
    from_boxes: Callable[[Boxes], Shapes] | None = None  # for a file that has only boxes


SHAPE_KINDS: dict[IouType, ShapeKind] = {
    "bbox": ShapeKind(Boxes, "box", {"pixel_inclusive": False}),
    "segm": ShapeKind(Masks, "mask", {}),
    "keypoints": ShapeKind(Keypoints, "keypoints", {"keypoint_sigmas": list(COCO_SIGMAS)}),
    "obb": ShapeKind(
        OrientedBoxes, "oriented_box", {}, replaces_boxes=True, from_boxes=OrientedBoxes.from_boxes
    ),
}
