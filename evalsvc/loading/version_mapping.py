"""Map a run's predictions to another version of its ground truth."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalsvc.engine.columns import Annotations, Detections, Subset
from evalsvc.io.path_index import find_indices_by_file_name
from evalsvc.loading.lookup import find_indices_by_class_name
from evalsvc.runtime.compute import IndexArray, find_true_indices, make_index_mask
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.key_index import UNKNOWN, find_indices, find_indices_by_id
from evalsvc.structures.tables import IdTable


class VersionMapping(NamedTuple):
    """For each image and class of the old version, its row in the new one, or UNKNOWN."""

    image_rows: IndexArray
    class_rows: IndexArray
    shared: Subset  # of the new version

    def map_detections(self, detections: Detections) -> Detections:
        """Reindex `detections` for the new version, dropping unmapped images and classes."""
        image = self.image_rows[detections.image]
        label = self.class_rows[detections.label]
        mapped_rows = find_true_indices((image != UNKNOWN) & (label != UNKNOWN))
        return replace(detections, image=image, label=label).take(mapped_rows)

    def map_subset(self, subset: Subset) -> Subset:
        """Convert a `subset` of the old version to a subset of the new version."""
        images = make_index_mask(self.image_rows[subset.images], len(self.shared.images))
        classes = make_index_mask(self.class_rows[subset.classes], len(self.shared.classes))
        return Subset(images, self.shared.classes if subset.classes.all() else classes)


def map_between_versions(
    old: GroundTruth, new: GroundTruth, *, class_agnostic: bool
) -> VersionMapping:
    """Match the images and classes of `old` to `new` by name, then by boxes, then by id.

    Ids come last because labelling tools renumber them on every export. With `class_agnostic`,
    no class is excluded.
    """
    image_rows = _match_images(old, new)
    class_rows = _match_classes(old, new)
    if class_agnostic:  # the class index is irrelevant, so no class is excluded
        class_rows = np.maximum(class_rows, 0)
        shared_classes = np.ones(len(new.classes), np.bool_)
    else:
        shared_classes = make_index_mask(class_rows, len(new.classes))
    return VersionMapping(
        image_rows, class_rows, Subset(make_index_mask(image_rows, len(new.images)), shared_classes)
    )


def _match_classes(old: GroundTruth, new: GroundTruth) -> IndexArray:
    rows = find_indices_by_class_name(old.joinable_classes.names, new.joinable_classes)
    rows = _match_remaining_by_boxes(
        rows, old.annotations, new.annotations, lambda annotations: annotations.label
    )
    return _remove_collisions(
        _match_remaining_by_id(rows, old.joinable_classes, new.joinable_classes)
    )


def _match_images(old: GroundTruth, new: GroundTruth) -> IndexArray:
    # Stored boxes are in the old image's pixels, so they are invalid if its size has changed.
    if old.has_no_image_sizes != new.has_no_image_sizes:
        return np.full(len(old.images), UNKNOWN, np.int32)
    rows = find_indices(old.images.names, new.images.names, str)
    if (rows == UNKNOWN).all():  # the files have moved, or the format has changed
        rows = find_indices_by_file_name(old.images.names, new.images)
    rows = _match_remaining_by_boxes(
        rows, old.annotations, new.annotations, lambda annotations: annotations.image
    )
    rows = _remove_collisions(_match_remaining_by_id(rows, old.images, new.images))

    paired = np.flatnonzero(rows != UNKNOWN)
    old_sizes = old.images.sizes[paired]
    new_sizes = new.images.sizes[rows[paired]]
    are_known = old_sizes.all(axis=1) & new_sizes.all(axis=1)
    rows[paired[are_known & (old_sizes != new_sizes).any(axis=1)]] = UNKNOWN
    return rows


def _match_remaining_by_boxes(
    rows: IndexArray,
    old: Annotations,
    new: Annotations,
    get_group: Callable[[Annotations], IndexArray],
) -> IndexArray:
    """Match a renamed image or class to the one that has more than half of its exact boxes."""
    old_rows = np.flatnonzero(rows[get_group(old)] == UNKNOWN)
    new_rows = np.flatnonzero(~np.isin(get_group(new), rows))
    old_boxes = [box.tobytes() for box in old.boxes.xywh[old_rows]]
    new_boxes = [box.tobytes() for box in new.boxes.xywh[new_rows]]
    new_group_by_box = dict(zip(new_boxes, get_group(new)[new_rows].tolist(), strict=True))

    old_groups = get_group(old)[old_rows].tolist()
    pair_counts = Counter(zip(old_groups, map(new_group_by_box.get, old_boxes), strict=True))
    box_counts = Counter(old_groups)
    rows = rows.copy()
    for (old_group, new_group), count in pair_counts.items():
        if new_group is not None and count > box_counts[old_group] / 2:
            rows[old_group] = new_group
    return rows


def _match_remaining_by_id(rows: IndexArray, old: IdTable, new: IdTable) -> IndexArray:
    """Match the remaining `rows` by id, unless the names conflict."""
    id_rows = find_indices_by_id(old.ids, new.ids)
    is_matched = make_index_mask(rows, len(new))
    rows = rows.copy()
    for row in np.flatnonzero((rows == UNKNOWN) & (id_rows != UNKNOWN)).tolist():
        other = id_rows[row]
        names = {old.names[row], new.names[other]} - {None}
        if len(names) <= 1 and not is_matched[other]:
            rows[row] = other
    return rows


def _remove_collisions(rows: IndexArray) -> IndexArray:
    """Unmap `rows` that share a target, which would receive the predictions of both."""
    targets, counts = np.unique(rows, return_counts=True)
    return np.where(np.isin(rows, targets[counts > 1]), UNKNOWN, rows).astype(np.int32)
