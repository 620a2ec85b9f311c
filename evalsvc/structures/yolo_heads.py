"""The outputs of a YOLO model's anchor-based heads. A slot is one anchor in one grid cell."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalsvc.runtime.compute import BoolArray, Float64Array, Int64Array
from evalsvc.structures.categorical import Key


class DecodedHead(NamedTuple):
    """One head of one image, decoded. Each array starts with the axes row, column and anchor."""

    centre: Float64Array  # in pixels of the model input
    size: Float64Array
    objectness: Float64Array
    class_logits: NDArray[Any]  # unconverted, since most slots are empty and never read
    stride: Float64Array  # (2,) a cell's width and height

    def compute_class_probabilities(
        self, selection: BoolArray | tuple[Int64Array, Int64Array, Int64Array]
    ) -> Float64Array:
        """Return the (N, class count) probabilities of the N slots in `selection`."""
        return compute_sigmoid(self.class_logits[selection])


def compute_sigmoid(logits: NDArray[Any]) -> Float64Array:
    """Return the elementwise sigmoid of `logits` as float64."""
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-logits.astype(np.float64))))


class RawHeads(NamedTuple):
    """Lazily decoded head outputs, before they are joined to a ground truth."""

    images: list[Key]
    class_count: int
    # Yields each image's heads, finest grid first. They are too large to cache, so it re-decodes.
    decode: Callable[[], Iterator[list[DecodedHead]]]


class JoinedHeads(NamedTuple):
    """Lazily decoded head outputs, with the image and class ids of a ground truth."""

    decode: Callable[[], Iterator[list[DecodedHead]]]
    image_ids: list[Key]  # the ground truth id of each image that `decode` yields
    class_ids: list[Key | None]  # the ground truth id of each model class, or None
    anchors: Float64Array  # (A, 2)
    frame: str
