"""Join class names to a class table, and report keys that differ in type or encoding."""

import re
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from evalsvc.errors import format_examples
from evalsvc.runtime.compute import IndexArray, make_index_mask
from evalsvc.runtime.encoding import has_escaped_bytes
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Key, parse_integer_key
from evalsvc.structures.key_index import (
    UNKNOWN,
    casefold_name,
    find_first_indices,
    find_indices_by_id,
)
from evalsvc.structures.tables import ClassTable

# Darknet's coco.names uses the VOC names for these classes.
_VOC_ALIASES = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_ID_TYPE_CODES = {"image": "image_id_type", "category": "category_id_type"}


def find_indices_by_class_name(names: Sequence[Key | None], classes: ClassTable) -> IndexArray:
    """Return each name's index in `classes`, or UNKNOWN.

    Without an exact match, ignores case and separators, and accepts VOC aliases.
    """
    return find_first_indices(names, [(classes.names, str), (classes.names, _normalize_class_name)])


def find_indices_by_name_or_id(keys: Sequence[Key | None], classes: ClassTable) -> IndexArray:
    """Return each key's index in `classes`, by name and then by id, or UNKNOWN."""
    rows = find_indices_by_class_name(
        [key if isinstance(key, str) else None for key in keys], classes
    )
    return np.where(rows == UNKNOWN, find_indices_by_id(keys, classes.ids), rows)


def _normalize_class_name(name: Key) -> str:
    normalized = re.sub(r"[\s_-]", "", casefold_name(name))
    return _VOC_ALIASES.get(normalized, normalized)


def check_class_names(classes: ClassTable, rows: IndexArray) -> list[Finding]:
    """Return a finding if names of the classes in `rows` differ only in letter case."""
    is_used = make_index_mask(rows, len(classes))
    spellings: dict[str, set[str]] = {}
    for name in compress(classes.names, is_used):
        if name and len(name) > 1:  # single letters are distinct classes in OCR
            spellings.setdefault(casefold_name(name), set()).add(name)
    variants = [name for names in spellings.values() if len(names) > 1 for name in sorted(names)]
    if not variants:
        return []
    message = (
        f"ground_truth has class names that differ only in letter case ({format_examples(variants)}"
        "). They are evaluated as separate classes. If they are one class, use one spelling."
    )
    return [Finding(code="class_names_differ_in_case", message=message)]


def format_encoding_advice(predicted: Iterable[object], labelled: Iterable[object]) -> str:
    """Return advice if only one of `predicted` and `labelled` has invalid UTF-8."""
    in_predictions = any(map(has_escaped_bytes, predicted))
    if in_predictions == any(map(has_escaped_bytes, labelled)):
        return ""
    role = "predictions" if in_predictions else "ground_truth"
    return f"{role} is not UTF-8. Save it as UTF-8."


def check_id_types(
    entity: str, keys: Sequence[Key], rows: IndexArray, ids: Sequence[Key], location: str
) -> list[Finding]:
    """Return a finding if one of `keys` matched `ids[row]` only after str/int conversion.

    `entity` is "image" or "category", and `location` names the origin of `keys`.
    """
    if len({*map(type, keys), *map(type, ids)}) < 2:
        return []
    for key, row in zip(keys, rows.tolist(), strict=True):
        if (
            row != UNKNOWN
            and key != ids[row]
            and parse_integer_key(key) == parse_integer_key(ids[row])
        ):
            key_type = "strings" if isinstance(key, str) else "integers"
            id_type = "integers" if isinstance(key, str) else "strings"
            message = (
                f"{entity.capitalize()} ids are {key_type} in {location} and {id_type} in the "
                "ground truth's table. They were joined by value; pycocotools would not join them."
            )
            return [Finding(code=_ID_TYPE_CODES[entity], message=message)]
    return []
