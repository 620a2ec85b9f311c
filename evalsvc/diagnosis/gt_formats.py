"""Searches for a `gt_box_format` under which the ground truth matches the predictions better."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from evalsvc.diagnosis.samples import (
    COARSE_SAMPLE_SIZE,
    BoxEncoding,
    ImageSample,
    is_better_on_sample,
)
from evalsvc.engine.columns import Annotations
from evalsvc.errors import InputError
from evalsvc.geometry.box_formats import decode_boxes, encode_boxes, get_layout, is_normalized
from evalsvc.geometry.frames import Frame
from evalsvc.loading.coordinates import BoxValidity
from evalsvc.loading.predictions import JoinedPredictions
from evalsvc.runtime.compute import Float64Array
from evalsvc.schemas.option_types import BoxFormat
from evalsvc.structures.ground_truth import GroundTruth

_LAYOUTS = ("xyxy", "xywh", "cxcywh", "yxyx")
_VALIDITY_SAMPLE_SIZE = 2000


class GroundTruthFormat(NamedTuple):
    """Another `gt_box_format`, and whether the ground truth's own coordinates favor it."""

    box_format: BoxFormat
    is_favored: bool


def get_suspected_format(ground_truth: GroundTruth) -> BoxFormat | None:
    """Return the `gt_box_format` that a finding from loading suggests, if any."""
    fixes = (finding.fix or {} for finding in ground_truth.findings)
    return next((fix["gt_box_format"] for fix in fixes if "gt_box_format" in fix), None)


def find_better_gt_formats(
    joined: JoinedPredictions, current: BoxEncoding
) -> Iterator[GroundTruthFormat]:
    """Yield each plausible `gt_box_format` that improves on the `current` encoding on a sample."""
    ground_truth = joined.ground_truth
    gt_layout = get_layout(ground_truth.options.gt_box_format or "xywh")
    if suspected_format := get_suspected_format(ground_truth):
        yield GroundTruthFormat(suspected_format, is_favored=True)
    for alternative in _find_plausible_formats(ground_truth):
        sample = ImageSample.from_predictions(joined, COARSE_SAMPLE_SIZE)
        if alternative.box_format == suspected_format or not len(sample.rows):
            continue
        # Equal layouts match each other even if both are wrong, and corners read as sizes then
        # raise mAP. So only the coordinates can justify a change from corners.
        layout = get_layout(alternative.box_format)
        may_equal = alternative.is_favored or {layout, gt_layout} == {"xywh", "cxcywh"}
        encodings = [
            each
            for each in (current, *sample.find_plausible_encodings())
            if get_layout(each.box_format) != layout
            or (may_equal and each.box_format == current.box_format)
        ]
        annotations = _decode_annotations(
            ground_truth, sample.annotations, sample.image_sizes, alternative.box_format
        )
        if encodings and is_better_on_sample(
            replace(sample, annotations=annotations).evaluate_encodings(encodings).mean_aps.max(),
            sample.evaluate_encodings([current]).mean_aps[0],
        ):
            yield alternative


def decode_ground_truth(ground_truth: GroundTruth, box_format: BoxFormat) -> GroundTruth:
    """Return `ground_truth` with the boxes that `gt_box_format=box_format` would give.

    Raises `InputError` if a box then has a negative size, as loading would.
    """
    annotations = _decode_annotations(
        ground_truth, ground_truth.annotations, ground_truth.images.sizes, box_format
    )
    if annotations.boxes.has_negative_size.any():
        raise InputError("negative_size", f"gt_box_format={box_format} gives a negative size.")
    options = ground_truth.options.model_copy(update={"gt_box_format": box_format})
    return replace(ground_truth, annotations=annotations, options=options, findings=())


def _find_plausible_formats(ground_truth: GroundTruth) -> Iterator[GroundTruthFormat]:
    """Yield the other layouts, in the same unit, that the coordinates do not contradict."""
    current_format = ground_truth.options.gt_box_format or "xywh"
    step = len(ground_truth.annotations) // _VALIDITY_SAMPLE_SIZE + 1
    annotations = ground_truth.annotations.take(
        np.arange(0, len(ground_truth.annotations), step, dtype=np.int32)
    )
    image_sizes = _get_scaling_sizes(ground_truth, ground_truth.images.sizes)
    coordinates = _encode_annotations(ground_truth, annotations, image_sizes)
    sizes = image_sizes[annotations.image]
    current = BoxValidity.from_coordinates(coordinates, current_format, sizes)
    for layout in _LAYOUTS:
        has_corners = layout in ("xyxy", "yxyx")
        if layout == get_layout(current_format) or (
            has_corners and (coordinates[:, 2:] < coordinates[:, :2]).any()
        ):
            continue
        suffix = "_normalized" if is_normalized(current_format) else ""
        box_format = cast(BoxFormat, layout + suffix)
        validity = BoxValidity.from_coordinates(coordinates, box_format, sizes)
        if not current.is_more_plausible(validity):
            # Without image sizes, nothing else can confirm that ordered coordinates are sizes.
            is_favored = validity.is_more_plausible(current) or (has_corners and not sizes.any())
            yield GroundTruthFormat(box_format, is_favored)


def _get_scaling_sizes(ground_truth: GroundTruth, sizes: Float64Array) -> Float64Array:
    return np.ones_like(sizes) if ground_truth.has_no_image_sizes else sizes


def _encode_annotations(
    ground_truth: GroundTruth, annotations: Annotations, sizes: Float64Array
) -> Float64Array:
    """Return the (G, 4) coordinates of `annotations` as they are in the file."""
    box_format = ground_truth.options.gt_box_format or "xywh"
    return encode_boxes(annotations.boxes, box_format, Frame(), annotations.image, sizes)


def _decode_annotations(
    ground_truth: GroundTruth, annotations: Annotations, sizes: Float64Array, box_format: BoxFormat
) -> Annotations:
    sizes = _get_scaling_sizes(ground_truth, sizes)
    coordinates = _encode_annotations(ground_truth, annotations, sizes)
    boxes = decode_boxes(coordinates, box_format, Frame(), annotations.image, sizes)
    return replace(annotations, boxes=boxes, shapes=boxes)
