"""Federated datasets, in which each image is verified for only some of the classes."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.sorting import argsort_by_group, compute_group_starts
from evalsvc.runtime.compute import BoolArray, IndexArray, compile_kernel, find_true_indices

_UNVERIFIED, _VERIFIED, _NOT_EXHAUSTIVE = range(3)


class RaggedArray(NamedTuple):
    """Variable-length lists of integers. List n is `values[start[n]:start[n + 1]]`."""

    start: IndexArray
    values: IndexArray

    @classmethod
    def from_groups(cls, list_index: IndexArray, values: IndexArray, count: int) -> RaggedArray:
        """Create `count` lists, with `values[i]` in list `list_index[i]`."""
        start = compute_group_starts(list_index, count)
        return cls(start, values.take(argsort_by_group(list_index, start)))

    @classmethod
    def make_empty(cls, count: int) -> RaggedArray:
        """Return `count` empty lists."""
        return cls(np.zeros(count + 1, np.int32), np.empty(0, np.int32))

    def gather_lists(self, list_indices: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Concatenate lists. Returns each value's position in `list_indices`, and the values."""
        counts = np.diff(self.start)[list_indices]
        position = np.arange(len(list_indices), dtype=np.int32).repeat(counts)
        offset = np.arange(len(position)) - (np.cumsum(counts) - counts)[position]
        return position, self.values[self.start[list_indices][position] + offset]

    def invert_mapping(self, count: int) -> RaggedArray:
        """Return, for each value in `range(count)`, the indices of the lists that contain it."""
        list_index = np.arange(len(self.start) - 1, dtype=np.int32).repeat(np.diff(self.start))
        return RaggedArray.from_groups(self.values, list_index, count)


class Federation(NamedTuple):
    """Image-level labels and class metadata. An image is verified for its annotated classes."""

    verified: RaggedArray | None = None  # per image, further verified classes; None for all
    not_exhaustive: RaggedArray | None = None  # per image, partially annotated classes
    ancestors: RaggedArray | None = None  # per class, all its superclasses
    class_groups: Mapping[str, tuple[int, ...]] = MappingProxyType({})
    # Superclass copies follow all rows, and omit those that equal a row. Only stored versions
    # that were parsed with this meaning set it.
    appends_new_copies: bool = False


def filter_verified_detections(
    annotations: Annotations,
    detections: Detections,
    federation: Federation,
    is_eligible: BoolArray | None = None,
) -> Detections:
    """Keep the detections whose image is verified for their class, and that are `is_eligible`."""
    if federation.verified is None:
        return detections
    rows = np.arange(len(detections), dtype=np.int32)
    status = _compute_verification_status(
        predictions=RaggedArray.from_groups(detections.image, rows, annotations.image_count),
        label=detections.label,
        present=RaggedArray(annotations.index.image_start, annotations.index.label),
        checked=federation.verified,
        not_exhaustive=federation.not_exhaustive or RaggedArray.make_empty(annotations.image_count),
        class_count=annotations.class_count,
    )
    is_verified = status != _UNVERIFIED
    rows = find_true_indices(is_verified if is_eligible is None else is_verified & is_eligible)
    kept = detections.take(rows)
    # Outside every area range, a detection can be a true positive but not a false positive.
    return replace(kept, area=np.where(status[rows] == _NOT_EXHAUSTIVE, -1.0, kept.area))


@compile_kernel
def _compute_verification_status(
    predictions: RaggedArray,
    label: IndexArray,
    present: RaggedArray,
    checked: RaggedArray,
    not_exhaustive: RaggedArray,
    class_count: int,
) -> NDArray[np.int8]:
    status = np.empty(len(label), np.int8)
    class_status = np.empty(class_count, np.int8)
    for image in range(len(predictions.start) - 1):
        class_status[:] = _UNVERIFIED
        for verified_classes in (present, checked):
            for class_index in _get_image_list(verified_classes, image):
                class_status[class_index] = _VERIFIED
        for class_index in _get_image_list(not_exhaustive, image):
            if class_status[class_index] == _VERIFIED:
                class_status[class_index] = _NOT_EXHAUSTIVE
        for row in _get_image_list(predictions, image):
            status[row] = class_status[label[row]]
    return status


@compile_kernel
def _get_image_list(lists: RaggedArray, image: int) -> IndexArray:
    return lists.values[lists.start[image] : lists.start[image + 1]]
