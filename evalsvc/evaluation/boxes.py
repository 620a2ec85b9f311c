"""Standalone IoU, NMS and box conversion, with the same arithmetic as the engine."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Field

from evalsvc import limits
from evalsvc.engine.columns import Detections
from evalsvc.engine.nms import apply_nms
from evalsvc.errors import InputError, LimitError
from evalsvc.geometry.box_formats import decode_boxes, encode_boxes, is_normalized
from evalsvc.geometry.boxes import Boxes, compute_iou_matrix
from evalsvc.geometry.frames import Frame
from evalsvc.runtime.compute import Float64Array, IndexArray
from evalsvc.schemas.option_types import BoxFormat, FrameName, Score, UnitInterval
from evalsvc.schemas.options import OptionsModel
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.validation import raise_if_any

_ArrayToList = BeforeValidator(lambda value: value.tolist() if hasattr(value, "tolist") else value)
_Coordinate = Annotated[float, Field(ge=-limits.COORDINATE, le=limits.COORDINATE)]
_ImageDimension = Annotated[float, Field(ge=1e-3, le=limits.COORDINATE)]
BoxList = Annotated[list[tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]], _ArrayToList]


class _BoxRequest(OptionsModel):
    box_format: BoxFormat = "xyxy"

    def _parse_boxes(
        self, name: str, frame: str = "original", size: Float64Array | None = None
    ) -> Boxes:
        """Parse the field `name`, whose boxes are all in one image of `size` (1, 2)."""
        coordinates = np.array(getattr(self, name), np.float64).reshape(-1, 4)
        if len(coordinates) > limits.REQUEST_BOXES:
            detail = (
                f"{name} has {len(coordinates):,} boxes, and the limit is "
                f"{limits.REQUEST_BOXES:,}. Split it into smaller batches."
            )
            raise LimitError("too_many_boxes", detail)
        image = np.zeros(len(coordinates), np.int32)
        sizes = np.ones((1, 2)) if size is None else size
        boxes = decode_boxes(coordinates, self.box_format, Frame.from_string(frame), image, sizes)
        problem = f"has a negative width or height with box_format={self.box_format}"
        raise_if_any(
            boxes.has_negative_size,
            "negative_size",
            lambda row: f"{name}[{row}] {problem}",
            advice="Check box_format.",
        )
        return boxes


class IouRequest(_BoxRequest):
    """Two lists of boxes whose pairwise IoU is requested."""

    a: BoxList = Field(examples=[[[0, 0, 4, 4]]])
    b: BoxList = Field(examples=[[[1, 1, 5, 5]]])
    kind: Literal["iou", "giou"] = "iou"

    def run(self) -> Float64Array:
        """Return the (A, B) matrix of IoU or generalized IoU."""
        cell_count = len(self.a) * len(self.b)
        if cell_count > limits.MATRIX_CELLS:
            detail = (
                f"The IoU matrix of a and b would have {cell_count:,} cells, and the limit is "
                f"{limits.MATRIX_CELLS:,}. Split a or b into smaller batches."
            )
            raise LimitError("too_many_boxes", detail)
        return compute_iou_matrix(
            self._parse_boxes("a"), self._parse_boxes("b"), generalized=self.kind == "giou"
        )


class NmsRequest(_BoxRequest):
    """Boxes and scores for non-maximum suppression."""

    boxes: BoxList = Field(examples=[[[0, 0, 4, 4], [0.5, 0.5, 4.5, 4.5], [6, 0, 10, 4]]])
    scores: Annotated[list[Score], _ArrayToList] = Field(examples=[[0.9, 0.8, 0.7]])
    labels: Annotated[list[int | str], _ArrayToList] | None = Field(
        default=None, examples=[[1, 1, 2]]
    )
    """With labels, a box is suppressed only by a box of the same class."""
    iou_threshold: UnitInterval = 0.5

    def run(self) -> IndexArray:
        """Return the indices of the kept boxes, by descending score."""
        boxes = self._parse_boxes("boxes")
        score = np.array(self.scores, np.float64)
        label = Categorical.from_values(
            [0] * len(score) if self.labels is None else self.labels
        ).codes
        if not len(self.boxes) == len(score) == len(label):
            detail = (
                "boxes, scores and labels must have the same length, but have "
                f"{len(self.boxes)}, {len(score)} and {len(label)} items."
            )
            raise InputError("invalid_record", detail)
        image = np.zeros_like(label)
        detections = Detections.from_boxes(boxes, image, label, score)
        kept_indices = apply_nms(detections, self.iou_threshold, class_agnostic=False)
        return kept_indices[np.argsort(-score[kept_indices], kind="stable")]


class ConvertRequest(_BoxRequest):
    """Boxes to convert to another format or frame."""

    boxes: BoxList = Field(examples=[[[10, 20, 50, 80]]])
    to_format: BoxFormat = Field(examples=["cxcywh"])
    frame: FrameName = "original"
    to_frame: FrameName = "original"
    image_size: Annotated[tuple[_ImageDimension, _ImageDimension], _ArrayToList] | None = Field(
        default=None, examples=[[640, 480]]
    )
    """The original image's width and height, if the conversion requires them."""

    def run(self) -> Float64Array:
        """Return the (N, 4) boxes in `to_format` and `to_frame`."""
        changes_units = is_normalized(self.box_format) != is_normalized(self.to_format)
        needs_size = changes_units or self.frame != self.to_frame
        if needs_size and self.image_size is None:
            detail = (
                f"Converting {self.box_format} in frame={self.frame} to {self.to_format} in "
                f"to_frame={self.to_frame} requires image_size=[width, height]."
            )
            raise InputError("missing_image_size", detail)
        size = np.array([self.image_size or (1, 1)], np.float64)
        frame = self.frame if needs_size else "original"
        to_frame = self.to_frame if needs_size else "original"
        boxes = self._parse_boxes("boxes", frame, size)
        image = np.zeros(len(self.boxes), np.int32)
        return encode_boxes(boxes, self.to_format, Frame.from_string(to_frame), image, size)


def box_iou(a: ArrayLike, b: ArrayLike, **options: Any) -> Float64Array:
    """Compute the pairwise IoU of two sets of boxes.

    Args:
        a: Boxes of shape (A, 4).
        b: Boxes of shape (B, 4).
        **options: `box_format`, by default "xyxy"; and `kind`, which is "iou" (the default) or
            "giou" for generalized IoU.

    Returns:
        A float64 array of shape (A, B).

    Raises:
        InputError: A box is malformed or has a negative size, or an option is invalid.
        LimitError: There are too many boxes or matrix cells.
    """
    return IouRequest.parse(options | {"a": a, "b": b}).run()


def nms(boxes: ArrayLike, scores: ArrayLike, **options: Any) -> IndexArray:
    """Apply greedy non-maximum suppression.

    Args:
        boxes: Boxes of shape (N, 4).
        scores: Confidence scores of shape (N,).
        **options: `iou_threshold`, above which the lower-scoring box is suppressed, by default
            0.5; `labels` of shape (N,), to suppress only within each class; and `box_format`, by
            default "xyxy".

    Returns:
        The indices of the kept boxes, by descending score. Ties keep their input order.

    Raises:
        InputError: The lengths differ, or a box, score or option is invalid.
        LimitError: There are too many boxes.
    """
    return NmsRequest.parse(options | {"boxes": boxes, "scores": scores}).run()


def convert_boxes(
    boxes: ArrayLike, box_format: str, to_format: str, **options: Any
) -> Float64Array:
    """Convert boxes to another format or coordinate frame.

    Args:
        boxes: Boxes of shape (N, 4).
        box_format: The format of `boxes`, such as "xyxy", "xywh" or "cxcywh_normalized".
        to_format: The format of the result.
        **options: `frame` and `to_frame`, such as "letterbox:640x640", by default "original"; and
            `image_size`, the original image's (width, height), which is required to change the
            frame or to convert between pixels and normalized coordinates.

    Returns:
        A float64 array of shape (N, 4).

    Raises:
        InputError: A box or option is invalid, or a required `image_size` is missing.
        LimitError: There are too many boxes.
    """
    formats = {"box_format": box_format, "to_format": to_format}
    return ConvertRequest.parse(options | formats | {"boxes": boxes}).run()
