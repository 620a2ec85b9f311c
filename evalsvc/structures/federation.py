"""Restrict a federated dataset's image-level labels to a subset of its images and classes."""

from itertools import compress

import numpy as np

from evalsvc.engine.columns import Subset
from evalsvc.engine.protocols.federation import Federation, RaggedArray
from evalsvc.errors import InputError, format_examples
from evalsvc.runtime.compute import BoolArray, IndexArray, find_true_indices, make_index_mask
from evalsvc.structures.tables import ClassTable


def restrict_federation(
    federation: Federation, subset: Subset, classes: ClassTable, label: IndexArray
) -> Federation:
    """Return `federation` for `subset`, with its images and classes renumbered.

    `classes` and the annotations' `label` are those of the whole dataset. Raises `InputError` if
    `subset` has a class but omits one of its annotated subclasses.
    """
    if federation.ancestors is not None:
        _require_subclasses(federation.ancestors, subset.classes, classes, label)
    new_label = np.cumsum(subset.classes, dtype=np.int32) - 1

    def restrict_lists(lists: RaggedArray | None, is_selected: BoolArray) -> RaggedArray | None:
        if lists is None:
            return None
        list_indices = find_true_indices(is_selected)
        position, values = lists.gather_lists(list_indices)
        is_kept = subset.classes[values]
        return RaggedArray.from_groups(
            position[is_kept], new_label[values[is_kept]], len(list_indices)
        )

    return federation._replace(
        verified=restrict_lists(federation.verified, subset.images),
        not_exhaustive=restrict_lists(federation.not_exhaustive, subset.images),
        ancestors=restrict_lists(federation.ancestors, subset.classes),
        class_groups={
            name: tuple(int(new_label[row]) for row in rows if subset.classes[row])
            for name, rows in federation.class_groups.items()
        },
    )


def _require_subclasses(
    ancestors: RaggedArray, is_selected: BoolArray, classes: ClassTable, label: IndexArray
) -> None:
    omitted = find_true_indices(make_index_mask(label, len(classes)) & ~is_selected)
    position, ancestor = ancestors.gather_lists(omitted)
    is_required = make_index_mask(omitted[position[is_selected[ancestor]]], len(classes))
    if is_required.any():
        raise InputError(
            "invalid_option",
            "In Open Images, a class includes the annotations of its subcategories, so the option "
            f"classes must also list {format_examples(compress(classes.ids, is_required))}.",
        )
