"""Resolve the `images` and `classes` options to a subset of the ground truth."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from evalsvc.engine.columns import Subset
from evalsvc.errors import InputError, format_examples
from evalsvc.io.path_index import find_indices_by_file_name
from evalsvc.loading.lookup import find_indices_by_name_or_id
from evalsvc.runtime.compute import BoolArray, IndexArray, make_index_mask
from evalsvc.schemas.options import ScoringOptions
from evalsvc.structures.categorical import Key
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.tables import IdTable


def resolve_subset(
    ground_truth: GroundTruth, options: ScoringOptions, covered_images: BoolArray
) -> Subset:
    """Return the subset that `options` selects. `covered_images` is used for images=predicted.

    Raises `InputError` if `options` has an image or class that is not in `ground_truth`.
    """
    images, classes = ground_truth.full_subset
    if unlabelled := ground_truth.unlabelled_images:
        is_labelled = np.array([key not in unlabelled for key in ground_truth.images.ids])
        images = is_labelled if is_labelled.any() else images
    if options.images == "predicted":
        predicted = images & covered_images
        # Empty predictions cover no image, and must still score 0.
        images = predicted if predicted.any() else images
    elif options.images is not None:
        rows = find_indices_by_id(options.images, ground_truth.images.ids)
        rows = np.where(
            rows == UNKNOWN, find_indices_by_file_name(options.images, ground_truth.images), rows
        )
        images = _make_selection_mask("images", options.images, rows, ground_truth.images)
    if options.classes is not None:
        rows = find_indices_by_name_or_id(options.classes, ground_truth.joinable_classes)
        classes = _make_selection_mask("classes", options.classes, rows, ground_truth.classes)
    return Subset(images, classes)


def _make_selection_mask(
    option: str, keys: Sequence[Key], rows: IndexArray, table: IdTable
) -> BoolArray:
    if unknown := list(compress(keys, rows == UNKNOWN)):
        known = format_examples(map(table.get_display_name, range(len(table))), 20)
        detail = (
            f"Invalid {option} value {format_examples(unknown)}: not in the ground truth. "
            f"Available {option}: {known}."
        )
        raise InputError("invalid_option", detail)
    return make_index_mask(rows, len(table))
