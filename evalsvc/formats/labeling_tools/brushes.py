"""Label Studio's brush masks: a whole RGBA canvas, row by row, packed into a stream of bits.

The header has the count of values (32 bits), a value's width less 1 (5 bits), and four widths
for lengths, each less 1 (4 bits). Each run then has a flag for "one value, repeated", a choice
among those four widths (2 bits), its length less 1, and its value or values.
"""

from collections.abc import Iterator

import numpy as np

from evalsvc import limits
from evalsvc.formats.labeling_tools.shapes import Bitmap
from evalsvc.runtime.compute import BoolArray, Int64Array

_CHANNELS = 4  # the last is alpha


class _BitReader:
    def __init__(self, content: bytes) -> None:
        self._digits = f"{int.from_bytes(content):0{8 * len(content)}b}"
        self._position = 0

    def read_bits(self, count: int) -> int:
        start = self._position
        self._position += count
        if self._position > len(self._digits):
            raise ValueError("rle is truncated")
        return int(self._digits[start : self._position], 2)


def decode_brush_mask(packed: bytes, image_width: float, image_height: float) -> Bitmap | None:
    """Decode `packed` to a bitmap cropped to its foreground, or None if there is no foreground.

    Raises ValueError if `packed` is corrupt or does not match `image_width` and `image_height`.
    """
    if not all(1 <= side <= limits.MASK_SIDE for side in (image_width, image_height)):
        raise ValueError(
            f"original_width and original_height must be from 1 to {limits.MASK_SIDE:,}"
        )
    width = int(image_width)
    boundaries = _decode_run_boundaries(_BitReader(packed), width * int(image_height))
    if not len(boundaries):
        return None
    first_row, first_column = np.divmod(boundaries[::2], width)
    last_row, last_column = np.divmod(boundaries[1::2] - 1, width)
    wraps = first_row != last_row
    left = int(np.where(wraps, 0, first_column).min())
    right = int(np.where(wraps, width - 1, last_column).max()) + 1
    top = int(first_row[0])
    row_count = int(last_row[-1]) + 1 - top
    box_width = right - left

    def decode_pixels() -> BoolArray:
        starts = (first_row - top) * box_width + first_column - left
        stops = (
            starts + boundaries[1::2] - boundaries[::2]
        )  # a run that wraps makes the box full width
        ends = np.append(np.column_stack([starts, stops]), box_width * row_count)
        is_foreground = np.arange(len(ends)) % 2 == 1
        return np.repeat(is_foreground, np.diff(ends, prepend=0)).reshape(row_count, box_width)

    return Bitmap(left, top, box_width, row_count, decode_pixels)


def _decode_run_boundaries(bits: _BitReader, pixel_count: int) -> Int64Array:
    """Return alternating start and stop pixel indices of the runs with alpha above 0."""
    value_count = bits.read_bits(32)
    if value_count != _CHANNELS * pixel_count:
        raise ValueError(
            f"rle has {value_count} values, but its image has {_CHANNELS * pixel_count}"
        )
    boundaries: list[int] = []
    position = 0
    for value, length in _iter_runs(bits, value_count):
        pixel = position // _CHANNELS
        position += length
        contains_alpha = position // _CHANNELS > pixel
        is_foreground_run = len(boundaries) % 2 == 1
        if contains_alpha and (value > 0) != is_foreground_run:
            boundaries.append(pixel)
    if len(boundaries) % 2:
        boundaries.append(pixel_count)
    return np.array(boundaries, np.int64)


def _iter_runs(bits: _BitReader, value_count: int) -> Iterator[tuple[int, int]]:
    """Yield (value, run length) pairs for `value_count` values."""
    value_width = bits.read_bits(5) + 1
    length_widths = [bits.read_bits(4) + 1 for _ in range(4)]
    remaining = value_count
    while remaining > 0:
        is_repeated = bits.read_bits(1)
        length = bits.read_bits(length_widths[bits.read_bits(2)]) + 1
        length = min(length, remaining)
        remaining -= length
        if is_repeated:
            yield bits.read_bits(value_width), length
        else:
            yield from ((bits.read_bits(value_width), 1) for _ in range(length))
