"""COCO's compressed RLE: alternating runs of 0 and 1 pixels, in column-major order."""

import numpy as np
from numpy.typing import NDArray

from evalsvc import limits
from evalsvc.runtime.compute import (
    Float64Array,
    IndexArray,
    Int64Array,
    compile_inline_kernel,
    compile_kernel,
)

UInt8Array = NDArray[np.uint8]

_MAX_NUMBER_BITS = 35  # 5 bits per character
_CONTINUATION_BIT = 0x20  # set in every character of a number but its last
_SIGN_BIT = 0x10  # set in the last character of a negative number


@compile_kernel
def decode_rle(text: UInt8Array, start: int, stop: int, ends: IndexArray) -> int:
    """Write to `ends` the pixel index at which each run of `text[start:stop]` ends.

    Returns the number of runs, or 0 if the text is not valid RLE.
    """
    one = np.uint64(1)
    position = np.uint64(start)
    run_count = np.uint64(0)
    end = last = base = 0
    while position < np.uint64(stop):
        code = _read_code(text, position)
        position += one
        number = _extend_sign(code)
        if not 0 <= code < _CONTINUATION_BIT:  # most numbers take one character
            number = shift = 0
            while _CONTINUATION_BIT <= code < 2 * _CONTINUATION_BIT and position < np.uint64(stop):
                number |= (code - _CONTINUATION_BIT) << shift
                shift += 5
                code = _read_code(text, position)
                position += one
            if not 0 <= code < _CONTINUATION_BIT or shift >= _MAX_NUMBER_BITS:
                return 0
            number += _extend_sign(code) << shift
        length = base + number
        if not 0 <= length <= limits.MASK_PIXELS - end:
            return 0
        end += length
        ends[run_count] = end
        run_count += one
        # From the fourth run on, a number is the difference from the run two before.
        base = last if run_count > np.uint64(2) else 0
        last = length
    return np.int64(run_count).item()


@compile_inline_kernel
def _read_code(text: UInt8Array, position: np.uint64) -> int:
    return np.int64(text[position]).item() - ord("0")


@compile_inline_kernel
def _extend_sign(code: int) -> int:
    return (code ^ _SIGN_BIT) - _SIGN_BIT


@compile_kernel
def encode_rle(ends: Int64Array, text: UInt8Array) -> int:
    """Encode the runs with end indices `ends` into `text`, and return the number of bytes."""
    byte_count = end = 0
    last = before_last = 0
    for run in range(len(ends)):
        length = ends[run] - end
        number = length - before_last if run > 2 else length
        has_more = True
        while has_more:
            code = number & 0x1F
            number >>= 5
            has_more = number != (-1 if code & _SIGN_BIT else 0)
            text[byte_count] = ord("0") + code + _CONTINUATION_BIT * has_more
            byte_count += 1
        end = ends[run]
        before_last = last
        last = length
    return byte_count


@compile_kernel
def compute_max_encoded_length(ends: Int64Array) -> int:
    """Return an upper bound on the bytes that `encode_rle` writes for `ends`."""
    return len(ends) * _MAX_NUMBER_BITS // 5


@compile_kernel
def measure_rle(
    ends: IndexArray, run_count: int, height: int, bounds: Float64Array, row: int
) -> int:
    """Return the number of set pixels. If it is not 0, write their xyxy box to `bounds[row]`."""
    area = bottom = column_start = 0
    top = height
    for run in range(np.uint64(1), np.uint64(run_count), np.uint64(2)):
        begin = ends[run - np.uint64(1)]
        end = ends[run]
        # Most runs are in the column after the previous run's, which needs no division.
        column_start += height
        if not 0 <= begin - column_start < height:
            column_start = begin - begin % height
        if begin < end:
            area += end - begin
            top = min(top, begin - column_start)
            bottom = max(bottom, end - column_start)
    if area:
        first_pixel, last_pixel = _find_first_and_last_pixel(ends, run_count)
        bounds[row, 0] = first_pixel // height
        # A run that carries on into the next column touches the bottom and the top.
        bounds[row, 1] = top if bottom <= height else 0
        bounds[row, 2] = last_pixel // height + 1
        bounds[row, 3] = min(bottom, height)
    return area


@compile_inline_kernel
def _find_first_and_last_pixel(ends: IndexArray, run_count: int) -> tuple[int, int]:
    """Return the first and last set pixel of a non-empty mask, which may have empty runs."""
    first = 1
    while ends[first - 1] == ends[first]:
        first += 2
    last = run_count - 1 - run_count % 2
    while ends[last - 1] == ends[last]:
        last -= 2
    return ends[first - 1], ends[last] - 1


@compile_kernel
def count_intersection_pixels(
    a: IndexArray, a_run_count: int, b: IndexArray, b_run_count: int
) -> int:
    """Return the number of pixels that are set in both masks, given as run ends `a` and `b`.

    The merge advances the run that ends first. It is branchless and uses unsigned indices.
    """
    one = np.uint64(1)
    two = np.uint64(2)
    i = one
    j = one
    total = 0
    while i < np.uint64(a_run_count) and j < np.uint64(b_run_count):
        a_end = a[i]
        b_end = b[j]
        total += max(min(a_end, b_end) - max(a[i - one], b[j - one]), 0)
        i = i + two * np.uint64(a_end <= b_end)
        j = j + two * np.uint64(b_end <= a_end)
    return total
