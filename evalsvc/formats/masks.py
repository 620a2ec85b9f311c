"""Validation of polygons and RLE masks from any format, and conversion to compressed RLE."""

from collections.abc import Callable, Sequence, Sized
from typing import NamedTuple

import msgspec
import numpy as np

from evalsvc import limits
from evalsvc.errors import InputError, LimitError, format_count
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.masks import Masks, build_masks
from evalsvc.geometry.polygons import (
    MIN_POLYGON_COORDINATES,
    PolygonSets,
    measure_perimeters,
    rasterize_polygons,
)
from evalsvc.geometry.rle import UInt8Array, compute_max_encoded_length, encode_rle
from evalsvc.runtime.compute import BoolArray, Float64Array, Int64Array, map_in_parallel
from evalsvc.schemas.report import Finding
from evalsvc.structures.raw import DecodedShapes
from evalsvc.structures.validation import raise_if_any, warn_if_any

Polygons = list[list[float]]  # each as x1, y1, x2, y2 and so on, in pixels
MaskLocator = Callable[[int], str]  # formats a mask index as its location in the file

_CHUNK_MASK_COUNT = 4096


class Rle(msgspec.Struct, gc=False):
    """A mask in COCO's run-length encoding. `counts` is a string if it is compressed."""

    size: tuple[int, int]  # height, width
    counts: str | list[int]


RawMask = Polygons | list[Float64Array] | Rle | None


class CompressedMasks(NamedTuple):
    """Compressed RLE strings in one buffer. Mask n is `text[start[n]:stop[n]]`."""

    text: UInt8Array
    start: Int64Array
    stop: Int64Array
    declared_size: Float64Array  # (N, 2) height and width


def rasterize_masks(
    raw_masks: Sequence[RawMask],
    image_sizes: Float64Array,
    fallback: Boxes | None,
    locate: MaskLocator,
) -> DecodedShapes:
    """Validate `raw_masks` and convert them to compressed RLE.

    `image_sizes` is the (N, 2) width and height of the image of each mask. A missing mask is
    replaced by its box in `fallback`, if any. `locate` formats a mask index for messages. Raises
    InputError for an invalid mask, and LimitError if a size limit is exceeded.
    """
    sizes = _validate_image_sizes(image_sizes, locate)
    raw_masks, findings = _fill_missing_masks(raw_masks, fallback, locate)
    encoded = {index: each for index, each in enumerate(raw_masks) if isinstance(each, Rle)}
    _check_run_lengths(encoded, sizes, locate)
    is_polygon = np.ones(len(raw_masks), np.bool_)
    is_polygon[list(encoded)] = False
    polygon_rows = np.flatnonzero(is_polygon)
    outlines = _concatenate_polygons([mask for mask in raw_masks if isinstance(mask, list)])
    findings += _check_polygons(outlines, lambda index: locate(int(polygon_rows[index])))

    texts, lengths = _rasterize_polygons(outlines, sizes[polygon_rows])
    compressed = list(map(_compress_rle, encoded.values()))
    texts.append(np.frombuffer(b"".join(compressed), np.uint8))
    lengths.append(np.fromiter(map(len, compressed), np.int64, len(compressed)))
    buffer_order = np.argsort(~is_polygon, kind="stable").argsort()
    length = np.concatenate(lengths)
    stop = np.cumsum(length)[buffer_order]
    start = stop - length[buffer_order]
    return DecodedShapes(_measure_rle(np.concatenate(texts), start, stop, sizes, locate), findings)


def measure_masks(
    masks: CompressedMasks, image_sizes: Float64Array, locate: MaskLocator
) -> DecodedShapes:
    """Validate and measure compressed `masks`. See `rasterize_masks` for arguments and errors."""
    sizes = _validate_image_sizes(image_sizes, locate)
    _reject_size_mismatches((masks.declared_size != sizes[:, ::-1]).any(axis=1), locate)
    return DecodedShapes(_measure_rle(masks.text, masks.start, masks.stop, sizes, locate))


def _reject_invalid_masks(
    is_invalid: BoolArray | np.bool_ | list[bool],
    locate: MaskLocator,
    reason: str,
    error: type[InputError] = InputError,
) -> None:
    flags = np.asarray(is_invalid, np.bool_)
    raise_if_any(flags, "invalid_mask", lambda index: f"{locate(index)} {reason}", error=error)


def _reject_size_mismatches(
    is_invalid: BoolArray | np.bool_ | list[bool], locate: MaskLocator
) -> None:
    _reject_invalid_masks(
        is_invalid, locate, "has a size that differs from its image's [height, width]"
    )


def _validate_image_sizes(image_sizes: Float64Array, locate: MaskLocator) -> Int64Array:
    sizes = image_sizes.astype(np.int64)
    width, height = sizes.T
    _reject_invalid_masks(
        (width == 0) | (height == 0),
        locate,
        "is on an image with no width and height, which iou_type=segm requires",
    )
    is_too_large = (np.maximum(width, height) > limits.MASK_SIDE) | (
        width * height > limits.MASK_PIXELS
    )
    reason = (
        f"is on an image that exceeds the limit of {limits.MASK_SIDE:,} pixels per side or "
        f"{limits.MASK_PIXELS:,} pixels in total"
    )
    _reject_invalid_masks(is_too_large, locate, reason, LimitError)
    return sizes


def _measure_rle(
    text: UInt8Array, start: Int64Array, stop: Int64Array, sizes: Int64Array, locate: MaskLocator
) -> Masks:
    masks, is_corrupt = build_masks(text, start, stop, sizes)
    if is_corrupt.any():
        first = is_corrupt.argmax()
        reason = "is not valid RLE for its size"
        if text[start[first] : stop[first]].tobytes().startswith(b"b'"):
            reason = "has counts that start with b', from str(counts). Use counts.decode()"
        _reject_invalid_masks(is_corrupt, locate, reason)
    return masks


def _fill_missing_masks(
    raw_masks: Sequence[RawMask], boxes: Boxes | None, locate: MaskLocator
) -> tuple[Sequence[RawMask], list[Finding]]:
    is_missing = [not mask for mask in raw_masks]
    if boxes is None or not any(is_missing):
        _reject_invalid_masks(is_missing, locate, "is missing or empty")
        return raw_masks, []
    filled = list(raw_masks)
    missing = np.flatnonzero(is_missing)
    for index, (x1, y1, x2, y2) in zip(missing, boxes.take(missing).edges.T.tolist(), strict=True):
        filled[index] = [[x1, y1, x1, y2, x2, y2, x2, y1]]
    message = (
        f"segmentation is missing on {format_count(len(missing), 'prediction')}, so bbox is "
        "evaluated as a filled mask. Add a segmentation to each prediction."
    )
    return filled, [Finding(code="boxes_as_masks", message=message)]


def _check_run_lengths(encoded: dict[int, Rle], sizes: Int64Array, locate: MaskLocator) -> None:
    indices = list(encoded)
    masks = encoded.values()

    def locate_rle(index: int) -> str:
        return locate(indices[index])

    masks_and_sizes = zip(masks, sizes[indices].tolist(), strict=True)
    is_size_mismatch = [each.size != (height, width) for each, (width, height) in masks_and_sizes]
    _reject_size_mismatches(is_size_mismatch, locate_rle)
    has_invalid_total = [not _has_valid_run_total(mask) for mask in masks]
    _reject_invalid_masks(
        has_invalid_total,
        locate_rle,
        "has RLE counts that are negative or do not add up to height * width",
    )


def _has_valid_run_total(rle: Rle) -> bool:
    if isinstance(rle.counts, str):
        return True  # checked as it is decoded
    return min(rle.counts, default=-1) >= 0 and sum(rle.counts) == rle.size[0] * rle.size[1]


def _concatenate_polygons(outlines: list[Polygons | list[Float64Array]]) -> PolygonSets:
    def compute_offsets(lists: Sequence[Sized]) -> Int64Array:
        return np.append(0, np.fromiter(map(len, lists), np.int64, len(lists)).cumsum())

    polygons = [polygon for outline in outlines for polygon in outline]
    numbers = np.concatenate([np.empty(0), *polygons])
    return PolygonSets(numbers, compute_offsets(polygons), compute_offsets(outlines))


def _check_polygons(outlines: PolygonSets, locate: MaskLocator) -> list[Finding]:
    polygon_counts = np.diff(outlines.polygon_start)
    number_counts = np.diff(outlines.coordinate_start)
    mask_index = np.arange(len(polygon_counts)).repeat(polygon_counts)

    def sum_by_mask(values: BoolArray | Int64Array) -> Int64Array:
        return np.bincount(mask_index, values, len(polygon_counts)).astype(np.int64)

    _reject_invalid_masks(
        sum_by_mask(number_counts % 2) > 0,
        locate,
        "has an odd count of coordinates, expected x, y pairs",
    )
    has_too_many = polygon_counts > limits.POLYGONS
    _reject_invalid_masks(
        has_too_many, locate, f"exceeds the limit of {limits.POLYGONS:,} polygons", LimitError
    )
    lengths = measure_perimeters(outlines, 2.0 * limits.MASK_SIDE)
    is_valid = lengths <= limits.PERIMETER_PIXELS  # false for NaN
    _reject_invalid_masks(~is_valid, locate, "has a coordinate that is out of range or not finite")
    if lengths.sum() > limits.TOTAL_PERIMETER_PIXELS:
        detail = (
            f"The total perimeter of the polygons, starting at {locate(0)}, exceeds the limit of "
            f"{limits.TOTAL_PERIMETER_PIXELS:,} pixels. Evaluate fewer masks at a time."
        )
        raise LimitError("invalid_mask", detail)
    return warn_if_any(
        sum_by_mask(number_counts < MIN_POLYGON_COORDINATES) > 0,
        "short_polygons",
        lambda index: (
            f"{locate(index)} has a polygon of fewer than three points, which has zero area"
        ),
        advice="Remove it, because pycocotools may crash on it.",
    )


def _rasterize_polygons(
    outlines: PolygonSets, sizes: Int64Array
) -> tuple[list[UInt8Array], list[Int64Array]]:
    """Return the RLE buffers and the string lengths of `outlines`, one array per chunk."""

    def rasterize_chunk(first: int) -> tuple[UInt8Array, Int64Array]:
        return rasterize_polygons(
            outlines, first, min(first + _CHUNK_MASK_COUNT, len(sizes)), sizes
        )

    chunks = map_in_parallel(rasterize_chunk, range(0, len(sizes), _CHUNK_MASK_COUNT))
    return [text for text, _ in chunks], [lengths for _, lengths in chunks]


def _compress_rle(rle: Rle) -> bytes:
    if isinstance(rle.counts, str):
        return rle.counts.encode()
    ends = np.cumsum(rle.counts, dtype=np.int64)
    text = np.empty(compute_max_encoded_length(ends), np.uint8)
    return text[: encode_rle(ends, text)].tobytes()
