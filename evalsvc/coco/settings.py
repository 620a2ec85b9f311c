"""Validate pycocotools' `params`, and convert them to built-in types."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pycocotools.cocoeval import Params

from evalsvc.engine.protocols.base import UNLIMITED_DETECTIONS
from evalsvc.errors import InputError, quote_value
from evalsvc.evaluation.coco_arrays import COCO_IOU_TYPES
from evalsvc.runtime.compute import Float64Array
from evalsvc.schemas.option_types import IouType
from evalsvc.structures.categorical import Key


class MatchParams(NamedTuple):
    """The `params` that matching depends on. Each list is in the order of its axis in `eval`."""

    iou_type: IouType
    image_ids: list[Key]
    class_ids: list[Key]
    class_agnostic: bool
    iou_thresholds: list[float]
    max_detections: list[int]
    area_ranges: list[tuple[float, float]]
    keypoint_sigmas: list[float] | None

    @classmethod
    def from_params(cls, params: Params) -> MatchParams:
        """Convert `params`. Raises `InputError` if a field is invalid."""
        thresholds = read_float_array(params, "iouThrs")
        if not ((thresholds > 0) & (thresholds <= 1)).all():
            raise _make_param_error(params, "iouThrs", "values above 0 and at most 1")
        max_detections = read_float_array(params, "maxDets")
        if (max_detections < 1).any():
            raise _make_param_error(params, "maxDets", "values of at least 1")
        area_bounds = read_float_array(params, "areaRng")
        if len(area_bounds) != 2 * len(params.areaRng):
            raise _make_param_error(params, "areaRng", "a list of [min_area, max_area] pairs")
        sigmas = None
        if params.iouType == "keypoints" and hasattr(params, "kpt_oks_sigmas"):
            sigmas = read_float_array(params, "kpt_oks_sigmas").tolist()
        return cls(
            iou_type=validate_iou_type(params.iouType),
            image_ids=normalize_ids(params.imgIds),
            class_ids=normalize_ids(params.catIds),
            class_agnostic=not params.useCats,
            iou_thresholds=thresholds.tolist(),
            max_detections=[int(min(limit, UNLIMITED_DETECTIONS)) for limit in max_detections],
            area_ranges=[(low, high) for low, high in area_bounds.reshape(-1, 2).tolist()],
            keypoint_sigmas=sigmas,
        )


def validate_iou_type(iou_type: IouType) -> IouType:
    """Return `iou_type`. Raises `InputError` if pycocotools does not support it."""
    if iou_type not in COCO_IOU_TYPES:
        detail = f"Invalid iouType={quote_value(iou_type)}: expected bbox, segm or keypoints."
        raise InputError("invalid_option", detail)
    return iou_type


def normalize_params(params: Params) -> None:
    """Sort `params` in place as pycocotools' `evaluate` does, since callers index `eval` by it."""
    if params.useSegm is not None:
        params.iouType = "segm" if params.useSegm == 1 else "bbox"
    params.imgIds = np.unique(normalize_ids(params.imgIds)).tolist()
    if params.useCats:
        params.catIds = np.unique(normalize_ids(params.catIds)).tolist()
    params.maxDets = sorted(params.maxDets)


def normalize_ids(ids: Iterable[Key] | Key) -> list[Key]:
    """Convert one or more ids, which may be NumPy scalars, tensors or floats, to int or str."""
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        ids = [ids]
    return [_normalize_id(key) for key in ids]


def read_float_array(params: Params, name: str) -> Float64Array:
    """Return the field `name` as a flat array. Raises `InputError` unless it has only numbers."""
    try:
        values = np.array(getattr(params, name), np.float64).ravel()
    except TypeError, ValueError:
        raise _make_param_error(params, name, "an array of numbers") from None
    if not len(values) or np.isnan(values).any():
        raise _make_param_error(params, name, "one or more numbers, none of them NaN")
    return values


def _normalize_id(key: Key) -> Key:
    if isinstance(key, str):
        return str(key)
    try:
        return int(key)
    except TypeError, ValueError, OverflowError:
        detail = (
            f"Invalid image or category id {quote_value(key)}: expected an integer or a string."
        )
        raise InputError("invalid_record", detail) from None


def _make_param_error(params: Params, name: str, expected: str) -> InputError:
    detail = f"Invalid params.{name}={quote_value(getattr(params, name))}: expected {expected}."
    return InputError("invalid_option", detail)
