"""Coordinate frames, such as a network's resized or letterboxed input."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from evalsvc.schemas.option_types import SQUARE_FRAMES

if TYPE_CHECKING:  # the client uses this module without Numba
    from evalsvc.runtime.compute import Float64Array

LETTERBOX_STRIDE = 32  # letterbox_rect pads to a multiple of this


class FrameTransform(NamedTuple):
    """The mapping of each image into a frame: `frame_point = gain * original + padding`."""

    gain: Float64Array  # (images, 2)
    padding: Float64Array  # (images, 2)


class Frame(NamedTuple):
    """A coordinate frame: the original image, or a resized or padded one.

    `width` and `height` are the frame's size. For "shorter_side" they are the shorter side and the
    maximum longer side. `SQUARE_FRAMES` take their size from each image.
    """

    kind: str = "original"
    width: float = 1.0
    height: float = 1.0

    @classmethod
    def from_string(cls, text: str) -> Frame:
        """Parse a validated `frame` option, such as "original" or "letterbox:640x640"."""
        kind, _, size = text.partition(":")
        return cls(kind, *map(float, size.split("x"))) if size else cls(kind)

    def __str__(self) -> str:
        if self.is_original or self.kind in SQUARE_FRAMES:
            return self.kind
        return f"{self.kind}:{self.width:g}x{self.height:g}"

    @property
    def is_original(self) -> bool:
        return self.kind == "original"

    def compute_extents(self, image_sizes: Float64Array) -> Float64Array:
        """Return the (images, 2) width and height that normalized coordinates are relative to."""
        if self.is_original or self.kind.endswith("_stretched"):
            return image_sizes
        if self.kind == "square":
            return _compute_square_sizes(image_sizes)
        frame_sizes = np.full(image_sizes.shape, (self.width, self.height))
        if self.kind not in ("letterbox_rect", "shorter_side"):
            return frame_sizes
        with np.errstate(divide="ignore", invalid="ignore"):
            scaled = image_sizes * self._compute_gain(image_sizes)
            if self.kind == "shorter_side":
                return scaled
            return np.asarray(scaled.round() + (frame_sizes - scaled.round()) % LETTERBOX_STRIDE)

    def compute_transform(self, image_sizes: Float64Array) -> FrameTransform:
        """Return the transform for (images, 2) `image_sizes`. An unknown size gives NaN or inf."""
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = self._compute_gain(image_sizes)
            if self.kind == "square_stretched":
                return FrameTransform(gain, image_sizes * (1 - gain) / 2)
            if self.kind not in ("letterbox", "letterbox_rect", "square"):
                return FrameTransform(gain, np.zeros_like(image_sizes))
            total_padding = self.compute_extents(image_sizes) - np.round(image_sizes * gain)
            return FrameTransform(gain, total_padding // 2)  # an odd pixel is added right or below

    def _compute_gain(self, image_sizes: Float64Array) -> Float64Array:
        if self.kind in ("original", "square"):
            return np.ones_like(image_sizes)
        if self.kind.endswith("_stretched"):
            return image_sizes / _compute_square_sizes(image_sizes)
        sides = np.sort(image_sizes, axis=1) if self.kind == "shorter_side" else image_sizes
        gain: Float64Array = (self.width, self.height) / sides
        return gain if self.kind == "resize" else np.minimum(gain, gain[:, ::-1])


def _compute_square_sizes(image_sizes: Float64Array) -> Float64Array:
    return np.maximum(image_sizes, image_sizes[:, ::-1])
