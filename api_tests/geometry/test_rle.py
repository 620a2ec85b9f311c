import re

import numpy as np
import pytest
from pycocotools import mask

from evalsvc import limits
from evalsvc.geometry.masks import build_masks
from evalsvc.geometry.rle import count_intersection_pixels, decode_rle

HEIGHT, WIDTH = 37, 41


def sample_run_lengths(rng):
    """Include empty and multi-column runs, which encoding a bitmap rarely produces."""
    cuts = rng.integers(0, HEIGHT * WIDTH + 1, rng.integers(0, 12))
    ends = np.sort([*cuts, *cuts[: rng.integers(0, 3)], HEIGHT * WIDTH])
    return np.diff(ends, prepend=0)


@pytest.mark.parametrize("seed", range(5))
def test_areas_bounds_and_overlaps_equal_those_of_the_pixels(seed):
    rng = np.random.default_rng(seed)
    runs = [sample_run_lengths(rng) for _ in range(40)]
    pixels = [np.repeat(np.arange(len(each)) % 2, each).reshape(WIDTH, HEIGHT) for each in runs]
    uncompressed = [{"size": [HEIGHT, WIDTH], "counts": each.tolist()} for each in runs]
    texts = [each["counts"] for each in mask.frPyObjects(uncompressed, HEIGHT, WIDTH)]
    edges = np.cumsum([0, *map(len, texts)])
    text, sizes = (
        np.frombuffer(bytearray().join(texts), np.uint8),
        np.tile([WIDTH, HEIGHT], (40, 1)),
    )

    masks, is_corrupt = build_masks(text, edges[:-1], edges[1:], sizes)

    def decode_row(row):
        ends = np.empty(masks.stop[row] - masks.start[row], np.int32)
        return ends, decode_rle(text, edges[row], edges[row + 1], ends)

    assert not is_corrupt.any()
    for row, row_pixels in enumerate(pixels):
        x, y = np.nonzero(row_pixels)
        bounds = [x.min(), y.min(), x.max() + 1, y.max() + 1] if row_pixels.any() else [0] * 4
        assert (masks.area[row], masks.corners[row].tolist()) == (row_pixels.sum(), bounds)
        assert (
            count_intersection_pixels(*decode_row(row), *decode_row(row // 2))
            == (row_pixels & pixels[row // 2]).sum()
        )


def decode_with_reference(text):
    """Return the run ends of `text`, or [] if invalid. Parses all numbers before validating."""
    numbers = re.findall(rb"[P-o]{0,6}[0-O]", text)
    if b"".join(numbers) != text:
        return []
    lengths = []
    for number in numbers:
        bits = "".join(f"{(byte - 48) % 32:05b}" for byte in reversed(number))
        value = int(bits, 2) - int(bits[0]) * 2 ** len(bits)
        lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
    is_valid = min(lengths, default=0) >= 0 and sum(lengths) <= limits.MASK_PIXELS
    return np.cumsum(lengths).tolist() if is_valid else []


def test_decoding_equals_reference_on_random_text():
    rng = np.random.default_rng(0)
    alphabet = np.frombuffer(b"0123?" * 4 + b"PPPQo" * 3 + b"@O/p", np.uint8)
    valid_count = 0
    for _ in range(5000):
        text = rng.choice(alphabet, rng.integers(12))
        ends = np.empty(len(text), np.int32)
        runs = decode_rle(text, 0, len(text), ends)
        assert ends[:runs].tolist() == decode_with_reference(text.tobytes()), text.tobytes()
        valid_count += runs > 0
    assert 500 < valid_count < 4500
