"""Encode dense masks as COCO compressed RLE, using only NumPy."""

from typing import Any

import numpy as np

from evalsvc.formats.in_memory.arrays import Array, is_tensor, to_array

_THRESHOLD = 0.5  # Mask R-CNN outputs probabilities
_SHIFTS = np.arange(0, 35, 5)  # each character encodes five bits
_CONTINUATION_BIT = 0x20
_SIGN_BIT = 0x10


def encode_masks(masks: Any) -> list[dict[str, object]]:
    """Return one RLE dict for each mask, thresholded at 0.5.

    `masks` is (N, H, W), (N, 1, H, W) or a list of masks. Other shapes raise `ValueError`.
    """
    if isinstance(masks, list | tuple):
        masks = np.stack([to_array(mask) for mask in masks])
    elif not is_tensor(masks):
        masks = np.asarray(masks)
    shape = tuple(masks.shape)
    if len(shape) < 3 or shape[1:-2] not in ((), (1,)):
        raise ValueError(f"has shape {shape}, expected (N, H, W)")
    height, width = shape[-2:]
    pixels = to_array(masks > _THRESHOLD).reshape(len(masks), height, width)
    return [
        {"size": [height, width], "counts": _compress_run_lengths(_compute_run_lengths(mask))}
        for mask in pixels
    ]


def _compute_run_lengths(mask: Array) -> Array:
    """Return the alternating background and foreground run lengths, in column-major order."""
    nonempty_columns = np.flatnonzero(mask.any(axis=0))
    if not len(nonempty_columns):
        return np.array([mask.size])
    pixels = mask[:, nonempty_columns[0] : nonempty_columns[-1] + 1].T.ravel()
    offset = int(nonempty_columns[0]) * len(mask)
    changes: Array = np.flatnonzero(np.diff(pixels, prepend=False, append=False)) + offset
    return np.diff(changes[changes < mask.size], prepend=0, append=mask.size)


def _compress_run_lengths(runs: Array) -> str:
    deltas = runs.copy()
    deltas[3:] -= runs[1:-2]  # runs from index 3 on are delta-encoded
    shifted = deltas[:, None] >> _SHIFTS
    bits = shifted & 0x1F
    has_more = shifted >> 5 != np.where(bits & _SIGN_BIT, -1, 0)
    characters = np.where(has_more, bits | _CONTINUATION_BIT, bits) + ord("0")
    is_emitted = np.ones_like(has_more)
    is_emitted[:, 1:] = has_more[:, :-1]
    return str(characters[is_emitted].astype(np.uint8).tobytes(), "ascii")
