"""Map keys to row indices in a table, with UNKNOWN for a key that has no unique row."""

import unicodedata
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from evalsvc.runtime.compute import IndexArray
from evalsvc.runtime.encoding import has_escaped_bytes
from evalsvc.structures.categorical import Key, parse_integer_key

UNKNOWN = -1
KeyNormalizer = Callable[[Any], Hashable]


def casefold_name(name: Key) -> str:
    """Casefold and NFKC-normalize `name`, since macOS and Windows encode accents differently."""
    if has_escaped_bytes(name):  # an ASCII letter may be part of a multibyte character
        return str(name)
    return unicodedata.normalize("NFKC", str(name)).casefold()


def find_indices(
    keys: Sequence[Key | None], table: Sequence[Key | None], normalizer: KeyNormalizer
) -> IndexArray:
    """Return each key's index in `table` under `normalizer`; UNKNOWN if absent or ambiguous."""
    row_by_key: dict[Hashable, int] = {}
    for row, entry in enumerate(table):
        if entry is not None:
            normalized = normalizer(entry)
            row_by_key[normalized] = UNKNOWN if normalized in row_by_key else row
    rows = [UNKNOWN if key is None else row_by_key.get(normalizer(key), UNKNOWN) for key in keys]
    return np.array(rows, np.int32)


def find_indices_by_id(keys: Sequence[Key | None], ids: Sequence[Key]) -> IndexArray:
    """Return each key's index in `ids`, or UNKNOWN. Without an exact match, "1" equals 1."""
    row_by_key: dict[Key | None, int] = dict(zip(ids, range(len(ids)), strict=True))
    rows = np.array([row_by_key.get(key, UNKNOWN) for key in keys], np.int32)
    if (rows == UNKNOWN).any():
        return np.where(rows == UNKNOWN, find_indices(keys, ids, parse_integer_key), rows)
    return rows


def find_first_indices(
    keys: Sequence[Key | None], searches: list[tuple[Sequence[Key | None], KeyNormalizer]]
) -> IndexArray:
    """Return each key's index from the first (table, normalizer) in `searches` that has it."""
    rows = np.full(len(keys), UNKNOWN, np.int32)
    for table, normalizer in searches:
        if (missing := np.flatnonzero(rows == UNKNOWN).tolist()) and any(table):
            rows[missing] = find_indices([keys[index] for index in missing], table, normalizer)
    return rows
