"""Validate and copy the arguments of `MeanAveragePrecision.update`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evalsvc.errors import InputError
from evalsvc.evaluation.metric.state import MetricState
from evalsvc.formats.in_memory.batches import read_batch
from evalsvc.formats.in_memory.fields import SHAPE_FIELDS
from evalsvc.formats.in_memory.layouts import ImageBatch, ImageRecords, translate_conversion_errors
from evalsvc.geometry.rotation import convert_angles_to_corners
from evalsvc.schemas.option_types import Angle, BoxFormat, IouType


class InputValidator:
    """Reads the fields that a metric's IoU types require."""

    def __init__(
        self, box_format: BoxFormat, iou_types: Sequence[IouType], keypoint_count: int
    ) -> None:
        self._box_format = box_format
        self._keypoint_count = keypoint_count  # 0 unless keypoints are evaluated
        shapes = [SHAPE_FIELDS[each] for each in iou_types]
        self._prediction_fields = ["labels", "scores", *(shape.name for shape in shapes)]
        self._target_fields = ["labels", *(shape.name for shape in shapes)]
        if any(shape.needs_target_boxes for shape in shapes):
            self._target_fields.append("boxes")

    def read_records(
        self, preds: Sequence[Any], target: Sequence[Any], angle: Angle | None
    ) -> MetricState:
        """Return a copy of one batch. Raises `InputError` for a missing field or a wrong shape."""
        if not isinstance(preds, Sequence) or not isinstance(target, Sequence):
            detail = (
                "preds and target must be lists with one record for each image, but have types "
                f"{type(preds).__name__} and {type(target).__name__}."
            )
            raise InputError("invalid_record", detail)
        if len(preds) != len(target):
            detail = (
                "preds and target must be lists of equal length, with one record for each image, "
                f"but have {len(preds)} and {len(target)} records."
            )
            raise InputError("invalid_record", detail)
        with translate_conversion_errors("target"):
            required = self._target_fields
            names = [*required, "iscrowd", "area"]
            targets = read_batch(
                ImageRecords(target), "target", names, required, validate_ids=False
            )
        with translate_conversion_errors("preds"):
            names = self._prediction_fields
            predictions = read_batch(
                ImageRecords(preds, targets.ids), "preds", names, required=names
            )
        if self._keypoint_count:
            self._check_keypoints(targets, "target")
            self._check_keypoints(predictions, "preds")
        targets.box_format = predictions.box_format = self._box_format
        return MetricState(
            _convert_angles_to_corners(predictions, angle),
            _convert_angles_to_corners(targets, angle),
        )

    def _check_keypoints(self, batch: ImageBatch, role: str) -> None:
        """Check the keypoint count at the first batch, rather than at the end of the epoch."""
        keypoints = batch.columns["keypoints"]
        count = keypoints.shape[1] // 3
        if len(keypoints) and count != self._keypoint_count:
            detail = (
                f"{role} has {count} keypoints for each instance, but the metric has "
                f"{self._keypoint_count} keypoint_sigmas. Pass one sigma for each keypoint."
            )
            raise InputError("invalid_keypoints", detail)


def _convert_angles_to_corners(batch: ImageBatch, angle: Angle | None) -> ImageBatch:
    if not batch.has_angles:
        return batch
    if angle is None:
        detail = (
            "boxes has shape (N, 5), which requires an angle convention. Pass one to "
            'MeanAveragePrecision(), such as angle="radians_clockwise".'
        )
        raise InputError("invalid_option", detail)
    corners = convert_angles_to_corners(np.asarray(batch.columns["boxes"], np.float64), angle)
    return batch.with_column("boxes", corners.reshape(-1, 8))
