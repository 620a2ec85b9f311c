"""Searches for a `class_map` under which more predictions have their matched annotation's class."""

from collections import Counter
from typing import get_args

import numpy as np

from evalsvc.diagnosis.samples import FINE_SAMPLE_SIZE, BoxEncoding, ClassPairs, ImageSample
from evalsvc.errors import InputError
from evalsvc.loading.class_join import join_classes
from evalsvc.loading.predictions import JoinedPredictions
from evalsvc.runtime.compute import BoolArray, make_index_mask
from evalsvc.schemas.option_types import ClassMap, ClassRule
from evalsvc.structures.key_index import UNKNOWN

_IMAGE_BUDGET = 800  # shared by the weak classes
_MIN_IMAGES_PER_CLASS = 2
_MAX_IMAGES_PER_CLASS = 24
_HIGH_AGREEMENT_FRACTION = 0.9
# Pairs beyond the first of each reassigned class, which would fit any assignment.
_MIN_CYCLE_SUPPORT = 2
_MIN_CHAIN_IMAGE_COUNT = 8  # a weak model also mistakes one class for another, but in one direction
_MIN_REORDERED_FRACTION = 0.25  # of all pairs; above it, a full permutation is fitted

_Assignment = dict[int, int]  # from the code of a predicted class to a ground truth label


def find_better_class_maps(
    joined: JoinedPredictions, encoding: BoxEncoding, current: ClassMap, weak_classes: BoolArray
) -> list[ClassMap]:
    """Return the class rules, and any permutation, that agree with more boxes than `current`.

    The boxes are decoded as `encoding`. A wrong `class_map` ruins the AP of each class that it
    affects, so the search samples the ground truth classes in the mask `weak_classes`.
    """
    if not weak_classes.any():
        return []
    sample = _sample_classes(joined, weak_classes)
    if not len(sample.rows):
        return []
    class_pairs = sample.get_class_pairs(sample.evaluate_encodings([encoding]), 0)
    classes = joined.ground_truth.joinable_classes
    candidates: list[ClassMap] = [current, *get_args(ClassRule)]
    if alphabetical := sorted(filter(None, classes.names), key=str.casefold):
        candidates.append(alphabetical)
    agreements = [count_class_agreement(joined, class_pairs, class_map) for class_map in candidates]
    better_maps = [
        class_map
        for class_map, agreement_count in zip(candidates, agreements, strict=True)
        if agreement_count > agreements[0]
        and agreement_count >= _HIGH_AGREEMENT_FRACTION * max(agreements)
    ]
    base_labels = join_classes(joined.raw, classes, candidates[np.argmax(agreements)])
    base = dict(enumerate(base_labels.tolist()))
    for reassigned in _find_reassignments(class_pairs, base, len(classes)):
        better_maps.append(_build_class_map(joined, base | reassigned) or "identity")
    return better_maps


def _sample_classes(joined: JoinedPredictions, labels: BoolArray) -> ImageSample:
    """Sample images such that each class in the mask `labels` occurs, however rare it is."""
    annotations = joined.ground_truth.annotations
    rows = np.flatnonzero(labels[annotations.label])
    cells = annotations.label[rows].astype(np.int64) * annotations.image_count
    label, image = np.divmod(np.unique(cells + annotations.image[rows]), annotations.image_count)
    rank_in_class = np.arange(len(label)) - np.searchsorted(label, label)
    quota = np.clip(_IMAGE_BUDGET // labels.sum(), _MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS)
    extra_images = make_index_mask(image[rank_in_class < quota], annotations.image_count)
    annotation_count = int(FINE_SAMPLE_SIZE * len(rows) / max(len(annotations), 1))
    return ImageSample.from_predictions(joined, annotation_count, extra_images=extra_images)


def count_class_agreement(
    joined: JoinedPredictions, class_pairs: ClassPairs, class_map: ClassMap
) -> int:
    """Count the `class_pairs` whose predicted class equals the ground truth's under `class_map`."""
    try:
        key_labels = join_classes(joined.raw, joined.ground_truth.joinable_classes, class_map)
    except InputError:  # a rule for numeric ids, applied to class names
        return 0
    return int(np.count_nonzero(key_labels[class_pairs.key] == class_pairs.label))


def _find_reassignments(
    pairs: ClassPairs, base: _Assignment, class_count: int
) -> list[_Assignment]:
    """Return the alternative changes to `base` that `pairs` support. UNKNOWN drops a class.

    A chain may be the model's own confusion, so the cycles are also returned without the chains.
    """
    counts = Counter(zip(pairs.key.tolist(), pairs.label.tolist(), strict=True))
    key_totals = Counter(pairs.key.tolist())
    label_totals = Counter(pairs.label.tolist())
    # Each class is judged on its own boxes, so a rare class has the same weight as a common one.
    majorities = {
        key: label
        for (key, label), count in counts.items()
        if 2 * count > max(key_totals[key], label_totals[label])
        and 2 * counts[key, base[key]] <= label_totals[base[key]]
        and label != base[key]
    }
    held_out_count = sum(counts[edge] - 1 for edge in majorities.items())
    is_reordered = held_out_count > max(
        _MIN_REORDERED_FRACTION * len(pairs.key), _MIN_CYCLE_SUPPORT
    )

    key_by_label = {label: key for key, label in base.items()}
    cycles: _Assignment = {}
    chains: _Assignment = {}
    # A chain is followed from its start: a key whose label no other key claims.
    claimed_labels = set(majorities.values())
    for start in sorted(majorities, key=lambda key: base[key] in claimed_labels):
        chain: _Assignment = {}
        key = start
        while key in majorities:
            chain[key] = majorities.pop(key)
            key = key_by_label.get(chain[key], UNKNOWN)
        if not chain:
            continue
        if key == start:
            support = sum(
                counts[key, label] - counts[key, base[key]] - 1 for key, label in chain.items()
            )
            if support >= _MIN_CYCLE_SUPPORT:
                cycles |= chain
            continue
        is_in_chain = np.any(
            [(pairs.key == k) & (pairs.label == v) for k, v in chain.items()], axis=0
        )
        if key != UNKNOWN:  # the displaced class takes the vacated label
            chain[key] = base[start]
        if len(np.unique(pairs.image[is_in_chain])) >= _MIN_CHAIN_IMAGE_COUNT:
            chains |= chain
    if is_reordered:
        alternatives = [_fit_permutation(counts, base, class_count), cycles]
    elif chains:
        alternatives = [cycles, cycles | chains]
    else:
        alternatives = [cycles]
    return [assignment for assignment in alternatives if assignment]


def _fit_permutation(
    counts: Counter[tuple[int, int]], base: _Assignment, class_count: int
) -> _Assignment:
    """Greedily assign keys to labels one to one, in descending order of their pair `counts`.

    A key without pairs keeps its label in `base` if that is unused, and is otherwise dropped.
    """
    label_by_key: _Assignment = {}
    unused_labels = set(range(class_count))
    for key, label in [*(edge for edge, _ in counts.most_common()), *base.items()]:
        if key not in label_by_key and label in unused_labels:
            label_by_key[key] = label
            unused_labels.remove(label)
    unassigned_keys = base.keys() - label_by_key.keys()
    is_forced = len(unassigned_keys) == len(unused_labels) == 1
    return label_by_key | dict.fromkeys(
        unassigned_keys, unused_labels.pop() if is_forced else UNKNOWN
    )


def _build_class_map(joined: JoinedPredictions, assignment: _Assignment) -> ClassMap:
    """Return the mapping for `assignment`, without the classes that need no entry."""
    classes = joined.ground_truth.joinable_classes
    default_labels = join_classes(joined.raw, classes, {})
    return {
        str(joined.raw.label.values[key]): None if label == UNKNOWN else classes.ids[label]
        for key, label in assignment.items()
        if label != default_labels[key]
    }
