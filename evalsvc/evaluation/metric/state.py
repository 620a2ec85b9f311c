"""The predictions and targets that the training metric has accumulated."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from evalsvc.formats.in_memory.arrays import Array
from evalsvc.formats.in_memory.batches import UNKNOWN_SIZE, concatenate_batches, select_images
from evalsvc.formats.in_memory.layouts import ImageBatch
from evalsvc.loading.sanitize import WarningMessages, sanitize_predictions, sanitize_targets
from evalsvc.structures.categorical import Categorical, Key

_PREDICTION_RELATIVE_TOLERANCE = 1e-3  # between two forward passes of one image
_SCORE_TOLERANCE = 0.05  # for batches that are padded to other sizes or run in half precision


class MetricState:
    """Immutable predictions and targets of the same images, in the same order.

    Methods identify an image by its index in that order.
    """

    def __init__(self, predictions: ImageBatch, targets: ImageBatch) -> None:
        self.predictions = predictions
        self.targets = targets

    @classmethod
    def from_parts(cls, parts: Sequence[MetricState]) -> MetricState:
        """Concatenate one or more states."""
        predictions = concatenate_batches([part.predictions for part in parts])
        return cls(predictions, concatenate_batches([part.targets for part in parts]))

    @property
    def image_ids(self) -> list[Key | None]:
        """The `image_id` of each image, or None if its target has none."""
        return self.targets.ids

    def select_images(self, indices: Sequence[int]) -> MetricState:
        """Return the images at `indices`, in that order."""
        if list(indices) == list(range(len(self.image_ids))):
            return self
        return MetricState(
            select_images(self.predictions, indices), select_images(self.targets, indices)
        )

    def renumber_images(self) -> MetricState:
        """Return a state in which each image's id is its index."""
        ids: list[Key | None] = list(range(len(self.image_ids)))
        return MetricState(replace(self.predictions, ids=ids), replace(self.targets, ids=ids))

    def sanitize_values(self, warnings: WarningMessages) -> MetricState:
        """Return a state without invalid values, and add a message to `warnings` for each kind.

        An image has the size of its target masks or, without any, of its predicted masks.
        """
        predictions = self.predictions
        targets = self.targets
        sizes = []
        if "masks" in predictions.columns:
            sizes = [
                target_size if target_count or predicted_size == UNKNOWN_SIZE else predicted_size
                for target_size, target_count, predicted_size in zip(
                    targets.sizes, targets.counts, predictions.sizes, strict=True
                )
            ]
            predictions = replace(predictions, sizes=sizes)
            targets = replace(targets, sizes=sizes)
        predictions = sanitize_predictions(predictions, np.reshape(sizes, (-1, 2)), warnings)
        return MetricState(predictions, sanitize_targets(targets, warnings))

    def build_targets_with_all_classes(self) -> ImageBatch:
        """Return the targets with every label of either side as a class, as in torchmetrics."""
        names = self.predictions.class_names | self.targets.class_names
        labels = [
            *Categorical.from_values(self.targets.columns["labels"]).values,
            *Categorical.from_values(self.predictions.columns["labels"]).values,
        ]
        class_names = {label: names.get(label, str(label)) for label in labels}
        return replace(self.targets, class_names=class_names)

    def build_unnamed_predictions(self) -> ImageBatch:
        """Return the predictions without class names, so that classes are joined by label."""
        return replace(self.predictions, class_names={})

    def get_input_options(self) -> dict[str, object]:
        """Return every input option explicitly, so that a mismatch is a finding, not an error."""
        predictions = self.predictions
        return {
            "box_format": predictions.box_format if predictions.has_axis_aligned_boxes else None,
            "frame": "original",
            "class_map": "identity",
            "join_images": "id",
            "duplicates": "keep",
        }

    def has_equal_targets(self, first: int, second: int) -> bool:
        """Return whether two images have identical targets."""
        return _has_equal_rows(self.targets, self._target_offsets, first, second, rtol=0)

    def has_equal_predictions(self, first: int, second: int) -> bool:
        """Return whether two images have the same predictions, up to numerical noise."""
        offsets = self._prediction_offsets
        rtol = _PREDICTION_RELATIVE_TOLERANCE
        return _has_equal_rows(self.predictions, offsets, first, second, rtol=rtol)

    def has_similar_scores(self, first: int, second: int) -> bool:
        """Return whether the highest scores of two images are close.

        Numerical noise can reorder an image's predictions, and add or remove low-scoring ones.
        """
        a = self._sort_scores_descending(first)
        b = self._sort_scores_descending(second)
        count = min(len(a), len(b))
        return np.allclose(a[:count], b[:count], rtol=0, atol=_SCORE_TOLERANCE, equal_nan=True)

    def _sort_scores_descending(self, index: int) -> Array:
        start, stop = self._prediction_offsets[index : index + 2]
        return np.sort(self.predictions.columns["scores"][start:stop])[::-1]

    @cached_property
    def _target_offsets(self) -> list[int]:
        return [0, *accumulate(self.targets.counts)]

    @cached_property
    def _prediction_offsets(self) -> list[int]:
        return [0, *accumulate(self.predictions.counts)]


def _has_equal_rows(
    batch: ImageBatch, offsets: list[int], first: int, second: int, *, rtol: float
) -> bool:
    if batch.counts[first] != batch.counts[second]:
        return False
    for column in batch.columns.values():
        a = column[offsets[first] : offsets[first + 1]]
        b = column[offsets[second] : offsets[second + 1]]
        if column.dtype.kind == "f":
            is_equal = np.allclose(a, b, rtol=rtol, atol=0, equal_nan=True)
        else:
            is_equal = np.array_equal(a, b)
        if not is_equal:
            return False
    return True
