"""Dictionary-encoded columns of ids and names."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalsvc.runtime.compute import IndexArray, Int64Array

Key = int | str


def parse_integer_key(key: Key) -> Key:
    """Return `key` as an int if it is an integer string ("12", "012", "12.0"), else unchanged."""
    if not isinstance(key, str):
        return key
    match = re.fullmatch(r"\s*(-?\d{1,30})(\.0*)?\s*", key)
    return int(match[1]) if match else key


def make_id_column(ids: Sequence[Key]) -> NDArray[Any]:
    """Return `ids` as an int64 array if all of them fit, and otherwise as an object array."""
    if set(map(type, ids)) <= {int}:
        with suppress(OverflowError):
            return np.array(ids, np.int64)
    return np.fromiter(ids, object, len(ids))


class Categorical(NamedTuple):
    """A dictionary-encoded column: the value of row n is `values[codes[n]]`."""

    codes: IndexArray
    values: Sequence[Key]

    @classmethod
    def from_values(cls, column: NDArray[Any] | Sequence[Key]) -> Categorical:
        """Dictionary-encode the one-dimensional `column`."""
        if not isinstance(column, np.ndarray):
            return _encode_objects(column)
        if not len(column):
            return _encode_objects([])
        if column.dtype.kind != "i":
            run_values, lengths = _find_runs(column)
            return cls.from_runs(run_values.tolist(), lengths)
        # A lookup table is fastest, but memory use must not grow with the largest id.
        if column.min() >= 0 and (max_value := int(column.max())) < 4 * len(column) + 100_000:
            return _encode_small_integers(column, max_value)
        return _encode_large_integers(column)

    @classmethod
    def from_runs(
        cls, keys: NDArray[Any] | Sequence[Key], counts: Sequence[int] | Int64Array
    ) -> Categorical:
        """Repeat `keys[n]` `counts[n]` times. A key with count 0 is still in `values`."""
        codes, values = cls.from_values(keys)
        return cls(codes.repeat(np.asarray(counts, np.int64)), values)

    @classmethod
    def concatenate(cls, parts: Sequence[Categorical]) -> Categorical:
        """Concatenate the rows of `parts`, merging equal values."""
        codes = []
        values: list[Key] = []
        for part in parts:
            codes.append(part.codes + len(values))
            values += part.values
        return cls(np.concatenate(codes), values).rename_values(values)

    def take(self, rows: IndexArray | Int64Array) -> Categorical:
        """Select `rows`, keeping all `values`."""
        return Categorical(self.codes.take(rows), self.values)

    def parse_integer_values(self) -> Categorical:
        """Convert `values` to ints if all are integer strings: in untyped text, those are ids."""
        numbers = [parse_integer_key(value) for value in self.values]
        if not all(isinstance(number, int) for number in numbers):
            return self
        return self.rename_values(numbers)

    def rename_values(self, names: Sequence[Key]) -> Categorical:
        """Replace `values[n]` with `names[n]`, merging values that become equal."""
        codes, values = Categorical.from_values(names)
        return Categorical(codes.take(self.codes), values)

    def find_value_names(self, other: Categorical) -> list[str | None] | None:
        """Return the entry of `other` for each value, or None if it varies within a value."""
        other_codes = other.codes[self.find_representative_rows()]
        if not np.array_equal(other_codes.take(self.codes), other.codes):
            return None
        return [str(other.values[code]) or None for code in other_codes.tolist()]

    def find_representative_rows(self) -> Int64Array:
        """Return, for each value, the index of one row that contains it."""
        rows = np.zeros(len(self.values), np.int64)
        rows[self.codes] = np.arange(len(self.codes))
        return rows


def _encode_objects(items: Sequence[Key]) -> Categorical:
    code_by_value = {value: code for code, value in enumerate(dict.fromkeys(items))}
    return Categorical(
        np.fromiter(map(code_by_value.__getitem__, items), np.int32, len(items)),
        list(code_by_value),
    )


def _encode_small_integers(column: Int64Array, max_value: int) -> Categorical:
    is_present = np.zeros(max_value + 1, np.bool_)
    is_present[column] = True
    values = np.flatnonzero(is_present)
    code_by_value = np.empty(max_value + 1, np.int32)
    code_by_value[values] = np.arange(len(values))
    return Categorical(code_by_value.take(column), values.tolist())


def _encode_large_integers(column: Int64Array) -> Categorical:
    run_values, lengths = _find_runs(column)
    values, codes = np.unique(run_values, return_inverse=True)
    return Categorical(codes.astype(np.int32).repeat(lengths), values.tolist())


def _find_runs(column: NDArray[Any]) -> tuple[NDArray[Any], Int64Array]:
    """Run-length encode `column`. An image's rows are usually adjacent, so this saves lookups."""
    starts = np.flatnonzero(np.append(True, column[1:] != column[:-1]))
    return column[starts], np.diff(starts, append=len(column))
