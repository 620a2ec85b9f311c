"""Replace invalid values in a training loop's data, so that a bad epoch does not stop training.

`evaluate` rejects these values. The training metric, `COCOeval` and `CocoEvaluator` sanitize them
with the rules in this module. Each function adds a message to `warnings` if it replaces a value,
and none modifies its input.
"""

import numpy as np

from evalsvc import limits
from evalsvc.errors import format_count
from evalsvc.formats.in_memory.arrays import Array
from evalsvc.formats.in_memory.fields import SHAPE_FIELDS
from evalsvc.formats.in_memory.layouts import ImageBatch
from evalsvc.geometry.box_formats import decode_boxes
from evalsvc.geometry.frames import Frame
from evalsvc.geometry.oriented import is_degenerate, is_self_intersecting
from evalsvc.loading.coordinates import infer_box_format
from evalsvc.runtime.compute import Float64Array
from evalsvc.structures.raw import are_valid_coordinates

WarningMessages = dict[str, str]  # one message for each kind of problem

_MIN_BOXES_TO_INFER_FORMAT = 20  # with fewer, every width and height may exceed x and y by chance
_UNMATCHABLE_POLYGON = np.array([0, 0, 1, 0, 1, 1, 0, 1]) - 1e6  # one pixel, outside any image
_DIVERGENCE_ADVICE = "Check whether training has diverged or overflowed in half precision."
_CORNER_ORDER_ADVICE = "List the four corners clockwise or counterclockwise."


def sanitize_predictions(
    batch: ImageBatch, image_sizes: Array, warnings: WarningMessages
) -> ImageBatch:
    """Return `batch` with valid coordinates, scores and masks.

    `image_sizes` (images, 2) has the width and height that the masks of each image must have. It
    is read only if `batch` has masks. Negative box sizes are clamped later, during loading.
    """
    batch = _sanitize_shape_columns(batch, "prediction", warnings)
    batch = batch.with_column("scores", sanitize_scores(batch.columns["scores"], warnings))
    if batch.has_corners:
        batch = _zero_self_intersecting_polygons(batch, warnings)
    if "masks" in batch.columns:
        batch = _clear_mismatched_masks(batch, image_sizes, warnings)
    return batch


def sanitize_targets(batch: ImageBatch, warnings: WarningMessages) -> ImageBatch:
    """Return `batch` with each invalid box made unmatchable and each infinite area unset."""
    batch = _sanitize_shape_columns(batch, "target", warnings)
    if batch.has_corners:
        batch = _replace_invalid_target_polygons(batch, warnings)
    elif "boxes" in batch.columns:
        batch = _zero_negative_size_targets(batch, warnings)
    if "area" in batch.columns:
        area = batch.columns["area"]
        batch = batch.with_column("area", np.where(np.isinf(area), np.nan, area))
    return batch


def sanitize_scores(values: Array, warnings: WarningMessages) -> Float64Array:
    """Return (N,) finite scores that rank as `values` do in pycocotools, with NaN last."""
    scores = np.asarray(values, np.float64)
    is_finite = np.isfinite(scores)
    if is_finite.all():
        return scores
    warnings["scores"] = (
        "The score is NaN or infinite in "
        f"{format_count(np.count_nonzero(~is_finite), 'prediction')}. NaN ranks last. "
        f"{_DIVERGENCE_ADVICE}"
    )
    lowest = np.nextafter(scores[is_finite].min(initial=0), -np.inf)
    highest = np.nextafter(scores[is_finite].max(initial=1), np.inf)
    return np.nan_to_num(scores, nan=lowest, neginf=lowest, posinf=highest)


def sanitize_coordinates(
    values: Array, field: str, role: str, warnings: WarningMessages
) -> Float64Array:
    """Return `values` (N, D) with each non-finite or out-of-range coordinate set to 0.

    `field` is "boxes" or "keypoints", and `role` is "prediction" or "target". A box with an invalid
    coordinate becomes empty, whereas pycocotools would match it with any annotation. A pose keeps
    its other coordinates.
    """
    coordinates = np.asarray(values, np.float64)
    if are_valid_coordinates(coordinates):
        return coordinates
    is_valid = np.abs(coordinates) <= limits.COORDINATE
    is_invalid_row = ~is_valid.all(axis=1)
    effect = "Those coordinates are set to 0."
    if field == "boxes":
        is_valid[is_invalid_row] = False
        effect = "Those boxes are evaluated as empty."
    warnings[f"{role}_{field}"] = (
        f"The {field} of {format_count(int(is_invalid_row.sum()), role)} have NaN, infinite or "
        f"out-of-range coordinates. {effect} {_DIVERGENCE_ADVICE}"
    )
    return np.where(is_valid, coordinates, 0.0)


def _sanitize_shape_columns(batch: ImageBatch, role: str, warnings: WarningMessages) -> ImageBatch:
    for field in dict.fromkeys(shape.name for shape in SHAPE_FIELDS.values()):
        column = batch.columns.get(field)
        if column is not None and column.dtype != object:
            batch = batch.with_column(field, sanitize_coordinates(column, field, role, warnings))
    return batch


def _zero_negative_size_targets(targets: ImageBatch, warnings: WarningMessages) -> ImageBatch:
    """Make boxes with a negative size empty, and warn if `box_format` appears to be wrong."""
    coordinates = targets.columns["boxes"]
    box_format = targets.box_format
    box_count = len(coordinates)
    image_indices = np.zeros(box_count, np.int32)
    boxes = decode_boxes(coordinates, box_format, Frame(), image_indices, np.ones((1, 2)))
    is_negative = boxes.has_negative_size
    if is_negative.any():
        warnings["target_sizes"] = (
            f"With box_format={box_format}, {is_negative.sum():,} of {box_count:,} target boxes "
            "have a negative width or height and count as false negatives. Check box_format."
        )
        return targets.with_column("boxes", np.where(is_negative[:, None], 0.0, coordinates))

    is_likely_xyxy = (
        box_count >= _MIN_BOXES_TO_INFER_FORMAT and infer_box_format(coordinates) == "xyxy"
    )
    if is_likely_xyxy and not box_format.startswith("xyxy"):
        warnings["corners"] = (
            f"box_format={box_format}, but all {box_count:,} target boxes are also valid as "
            "(x1, y1, x2, y2). If that is their format, set box_format=xyxy."
        )
    return targets


def _zero_self_intersecting_polygons(
    predictions: ImageBatch, warnings: WarningMessages
) -> ImageBatch:
    coordinates = predictions.columns["boxes"]  # (N, 8)
    is_invalid = is_self_intersecting(coordinates.reshape(-1, 4, 2))
    if invalid_count := int(is_invalid.sum()):
        warnings["prediction_corners"] = (
            f'preds["boxes"] has {format_count(invalid_count, "self-intersecting polygon")}, '
            "counted "
            f"as false positives. {_CORNER_ORDER_ADVICE}"
        )
    return predictions.with_column("boxes", np.where(is_invalid[:, None], 0.0, coordinates))


def _replace_invalid_target_polygons(targets: ImageBatch, warnings: WarningMessages) -> ImageBatch:
    """Replace each self-intersecting or zero-area oriented box with one that cannot be matched."""
    coordinates = targets.columns["boxes"]  # (N, 8)
    corners = coordinates.reshape(-1, 4, 2)
    is_invalid = is_self_intersecting(corners) | is_degenerate(corners)
    if invalid_count := int(is_invalid.sum()):
        polygons = format_count(invalid_count, "self-intersecting or zero-area polygon")
        warnings["target_corners"] = (
            f'target["boxes"] has {polygons}, counted as false negatives. {_CORNER_ORDER_ADVICE}'
        )
    replaced = np.where(is_invalid[:, None], _UNMATCHABLE_POLYGON, coordinates)
    return targets.with_column("boxes", replaced)


def _clear_mismatched_masks(
    predictions: ImageBatch, image_sizes: Array, warnings: WarningMessages
) -> ImageBatch:
    """Replace each RLE mask whose size differs from its image's with an empty mask."""
    masks = predictions.columns["masks"].copy()
    row_sizes = image_sizes.astype(np.int64).repeat(predictions.counts, axis=0)
    mismatches = []
    for row, (width, height) in enumerate(row_sizes.tolist()):
        if masks[row]["size"] != [height, width]:
            mismatches.append((masks[row]["size"], [height, width]))
            masks[row] = {"size": [height, width], "counts": [height * width]}
    if mismatches:
        actual, expected = mismatches[0]
        warnings["mask_size"] = (
            f"The mask size differs from the ground truth's image size in "
            f"{format_count(len(mismatches), 'prediction')}, for example {actual} instead of "
            f"{expected}. Those masks are evaluated as empty. Resize them to the image."
        )
    return predictions.with_column("masks", masks)
