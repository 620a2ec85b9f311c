"""Join predicted classes to the classes of the ground truth."""

import re
from collections.abc import Sequence
from itertools import compress

import numpy as np

from evalsvc.errors import InputError, format_examples, quote_value
from evalsvc.loading.lookup import (
    find_indices_by_class_name,
    find_indices_by_name_or_id,
    format_encoding_advice,
)
from evalsvc.runtime.compute import IndexArray
from evalsvc.schemas.option_types import ClassMap
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Key, parse_integer_key
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.raw import RawPredictions
from evalsvc.structures.tables import UNNAMED_CLASS, ClassTable

# COCO's 80 classes in the order of their ids, which skip the numbers in _COCO_GAPS.
_COCO_NAMES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,"
    "backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,"
    "baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,"
    "banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,"
    "oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
_COCO_GAPS = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
_COCO91 = dict(zip(sorted(set(range(1, 91)) - _COCO_GAPS), _COCO_NAMES.split(","), strict=True))


def join_classes(raw: RawPredictions, classes: ClassTable, class_map: ClassMap) -> IndexArray:
    """Return the index in `classes` of each of `raw.label.values`, or UNKNOWN.

    Raises `InputError` if `class_map` does not apply, a required class column is missing, or the
    names have different encodings.
    """
    keys = raw.label.values
    if class_map == "identity":
        if [UNNAMED_CLASS] in (list(keys), classes.ids):
            return _join_single_class(raw, classes)
        rows = _join_by_identity(raw, classes)
        _check_name_encoding(get_class_display_names(raw), rows, classes)
        return rows
    if isinstance(class_map, dict):
        return _join_by_mapping(raw, classes, class_map)

    numbers = [number for key in keys if isinstance(number := parse_integer_key(key), int)]
    if len(numbers) < len(keys):
        name = next(key for key in keys if isinstance(parse_integer_key(key), str))
        raise InputError(
            "invalid_class_map",
            f"class_map={class_map if isinstance(class_map, str) else quote_value(class_map)} "
            f"requires integer class ids, but predictions contains {quote_value(name)}. Omit "
            "class_map to join by name, or set it to a mapping.",
        )
    if isinstance(class_map, list):
        is_out_of_range = np.array(
            [number not in range(len(class_map)) for number in numbers], np.bool_
        )
        problem = f"is not an index into the {len(class_map)} names of class_map"
        raw.raise_if_any(is_out_of_range[raw.label.codes], "invalid_class_map", "label", problem)
        names = [class_map[number] for number in numbers]
        rows = find_indices_by_name_or_id(names, classes)
        _check_name_encoding(names, rows, classes)
        return rows
    if class_map == "coco91":
        return find_indices_by_class_name([_COCO91.get(number) for number in numbers], classes)
    if class_map in ("plus_one", "minus_one"):
        offset = 1 if class_map == "plus_one" else -1
        return find_indices_by_id([number + offset for number in numbers], classes.ids)
    first_index = 1 if class_map == "position_from_one" else 0
    positions = (number - first_index for number in numbers)
    return np.array(
        [index if index in range(len(classes)) else UNKNOWN for index in positions], np.int32
    )


def check_unmatched_names(raw: RawPredictions, classes: ClassTable) -> list[Finding]:
    """Return a finding if both sides name their classes, but only the ids could be joined."""
    # A name with a digit, such as LABEL_3, is usually a placeholder.
    names = [name for name in get_class_display_names(raw) if not re.search(r"\d", str(name))]
    if not raw.classes or not names or not any(classes.names):
        return []
    if (find_indices_by_class_name(get_class_display_names(raw), classes) != UNKNOWN).any():
        return []
    message = (
        f"No predicted class name ({format_examples(names)}) is in the ground truth "
        f"({format_class_list(classes)}), so the classes were joined by id. If the ids differ "
        "too, set class_map to a mapping."
    )
    return [Finding(code="classes_joined_by_id", message=message)]


def get_class_display_names(raw: RawPredictions) -> list[Key]:
    """Return the name of each predicted class, or its key if the file has no name for it."""
    keys = raw.label.values
    names = raw.classes.get_names(keys) if raw.classes else [None] * len(keys)
    return [name or key for name, key in zip(names, keys, strict=True)]


def format_class_list(classes: ClassTable) -> str:
    """Format the first entries of `classes` as "id: name", for a message."""
    pairs = zip(classes.ids, classes.names, strict=True)
    return format_examples(key if name in (None, key) else f"{key}: {name}" for key, name in pairs)


def _check_name_encoding(
    names: Sequence[Key | None], rows: IndexArray, classes: ClassTable
) -> None:
    unknown = [name for name in compress(names, rows == UNKNOWN) if not str(name).isascii()]
    if unknown and (advice := format_encoding_advice(names, classes.names)):
        raise InputError(
            "not_utf8",
            f"The predicted classes {format_examples(unknown)} are not in the ground truth "
            f"({format_class_list(classes)}). {advice}",
        )


def _join_single_class(raw: RawPredictions, classes: ClassTable) -> IndexArray:
    """Join inputs of which one has no class column. The other must have exactly one class."""
    if len(raw.label.values) > 1 or len(classes) != 1:
        raise InputError(
            "missing_column",
            f"ground_truth or predictions has no class column. The predictions have "
            f"{format_examples(get_class_display_names(raw))}; the ground truth has "
            f"{format_class_list(classes)}. Add the column, or set class_map to a mapping.",
        )
    return np.zeros(len(raw.label.values), np.int32)


def _join_by_identity(raw: RawPredictions, classes: ClassTable) -> IndexArray:
    if raw.classes and any(raw.classes.names) and any(classes.names):
        rows = find_indices_by_class_name(get_class_display_names(raw), classes)
        if raw.has_local_ids or (rows != UNKNOWN).any():
            return rows
    keys = raw.label.values
    rows = find_indices_by_id(keys, classes.ids)
    if (rows != UNKNOWN).all():
        return rows
    # Among names such as "ace", the key "2" is a name too.
    if any(isinstance(parse_integer_key(key), str) for key in keys):
        return find_indices_by_name_or_id(keys, classes)
    names = [key if isinstance(key, str) else None for key in keys]
    return np.where(rows == UNKNOWN, find_indices_by_class_name(names, classes), rows)


def _join_by_mapping(
    raw: RawPredictions, classes: ClassTable, mapping: dict[str, Key | None]
) -> IndexArray:
    rows = _join_by_identity(raw, classes)
    targets = {
        code: mapping[alias]
        for code, aliases in enumerate(
            zip(raw.label.values, get_class_display_names(raw), strict=True)
        )
        for alias in map(str, aliases)
        if alias in mapping
    }
    rows[list(targets)] = find_indices_by_name_or_id(list(targets.values()), classes)
    return rows
