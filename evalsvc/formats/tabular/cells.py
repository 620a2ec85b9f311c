"""Typed access to the cells of an Arrow table, with errors that name the row and the column."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalsvc.errors import quote_value
from evalsvc.runtime.compute import BoolArray, Float64Array, Int64Array
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.validation import raise_if_any

ArrowColumn = Any  # an Arrow array, chunked or not

_NUMBER_PATTERN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_MAX_NUMERIC_CELL_LENGTH = 200  # characters in a cell that holds a number or a box
# Open Images writes -1 for "unknown".
_BOOLEAN_VALUES = {"0": 0, "-1": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}


@dataclass(frozen=True, slots=True)
class TableCells:
    """An Arrow `table`, and `locate_row`, which formats a row index as a location for errors.

    The `parse_` methods raise `InputError` for the first invalid cell.
    """

    table: Any
    locate_row: Callable[[int], str]

    def take_rows(self, rows: Int64Array) -> TableCells:
        """Return the rows at the indices `rows`, which keep their original locations."""
        return TableCells(self.table.take(rows), lambda row: self.locate_row(int(rows[row])))

    def is_empty(self, name: str) -> BoolArray:
        """Return an (N,) mask of the null cells in the column `name`."""
        return to_bool_array(self.table[name].is_null())

    def has_empty_cells(self, name: str) -> bool:
        """Return whether the column `name` has a null cell."""
        return bool(self.table[name].null_count)

    def reject_rows(self, is_invalid: BoolArray, name: str, expected: str) -> None:
        """Raise `InputError` if any row `is_invalid`, quoting its cell in the column `name`."""

        def describe_row(row: int) -> str:
            value = self.table[name][row].as_py()
            received = "empty" if value is None else quote_value(value)
            return f"{self.locate_row(row)}: {name} is {received}; expected {expected}"

        raise_if_any(is_invalid, "invalid_record", describe_row)

    def parse_numbers(self, name: str, *, required: bool = True) -> Float64Array:
        """Return the column `name` as (N,) floats. Empty cells are NaN unless `required`."""
        numbers = to_float_column(self.table[name])
        if numbers.null_count:
            is_required = ~self.is_empty(name) | required
            self.reject_rows(to_bool_array(numbers.is_null()) & is_required, name, "a number")
        return np.asarray(numbers)

    def parse_boxes(self, names: list[str]) -> Float64Array:
        """Return (N, 4) coordinates from `names`: four numeric columns, or one column of lists."""
        if len(names) == 4:
            return np.column_stack([self.parse_numbers(name) for name in names])
        lists = _decode_dictionary(self.table[names[0]])
        if _is_string(lists):
            spaced = pc.replace_substring_regex(lists, r"[\s,;\[\]()]+", " ")
            lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(spaced))
        is_list = hasattr(lists.type, "value_field")
        lengths = pc.list_value_length(lists).fill_null(0) if is_list else np.zeros(len(lists))
        self.reject_rows(np.asarray(lengths) != 4, names[0], "a list of 4 numbers")
        numbers = to_float_column(pc.list_flatten(lists)) if len(lists) else np.empty(0)
        return np.asarray(numbers).reshape(-1, 4)

    def parse_keys(self, name: str) -> Categorical:
        """Return the column `name` as categorical ids. Floats must have integer values."""
        if self.has_empty_cells(name):
            self.reject_rows(self.is_empty(name), name, "an integer or a string")
        if pa.types.is_nested(data_type := self.table[name].type):
            self.reject_rows(~self.is_empty(name), name, "an integer or a string")
        if not pa.types.is_floating(data_type):
            return to_categorical(self.table[name])
        numbers = self.parse_numbers(name)
        self.reject_rows(
            ~((numbers == np.floor(numbers)) & (abs(numbers) < 2**53)),
            name,
            "an integer or a string",
        )
        return Categorical.from_values(numbers.astype(np.int64))

    def parse_names(self, name: str) -> Categorical:
        """Return the column `name` as categorical strings. Empty cells are ""."""
        if pa.types.is_nested(self.table[name].type):
            return Categorical.from_runs([""], [len(self.table)])
        if self.has_empty_cells(name):
            return to_categorical(_decode_dictionary(self.table[name]).cast("string").fill_null(""))
        return to_categorical(self.table[name])

    def parse_flags(self, name: str) -> BoolArray:
        """Return the column `name` as (N,) booleans. Empty cells are False."""
        codes, tokens = to_categorical(
            _decode_dictionary(self.table[name]).cast(pa.string()).fill_null("0")
        )
        token_values = [
            _BOOLEAN_VALUES.get(str(token).lower().removesuffix(".0"), -1) for token in tokens
        ]
        flags = np.array(token_values, np.int8)[codes]
        self.reject_rows(flags < 0, name, "0 or 1")
        return flags > 0


def to_bool_array(column: ArrowColumn) -> BoolArray:
    """Convert a boolean Arrow `column` to a NumPy array, in which null is False."""
    return np.asarray(column.fill_null(False), np.bool_)


def to_float_column(column: ArrowColumn) -> ArrowColumn:
    """Cast `column` to float64, with null for each cell that is not a number."""
    column = _decode_dictionary(column)
    if _is_numeric(column):
        return column.cast("float64", safe=False)
    if not _is_string(column):
        return pa.nulls(len(column), "float64")
    with suppress(pa.ArrowInvalid):
        return column.cast("float64")
    return pc.if_else(pc.match_substring_regex(column, _NUMBER_PATTERN), column, None).cast(
        "float64"
    )


def to_categorical(column: ArrowColumn) -> Categorical:
    """Encode `column`, which has no nulls, as categorical integers or strings."""
    if not len(column):
        return Categorical.from_values([])
    if pa.types.is_integer(column.type):
        with suppress(pa.ArrowInvalid):  # out of the int64 range
            return Categorical.from_values(np.asarray(column.cast("int64")))
    encoded = pa.chunked_array(pc.dictionary_encode(column)).combine_chunks()
    codes, dictionary_indices = Categorical.from_values(np.asarray(encoded.indices, np.int64))
    values = encoded.dictionary.take(np.array(dictionary_indices, np.int64)).cast("large_string")
    return Categorical(codes, dictionary_indices).rename_values(values.to_pylist())


def _is_numeric(column: ArrowColumn) -> bool:
    predicates = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(is_type(column.type) for is_type in predicates)


def _is_string(column: ArrowColumn) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _decode_dictionary(column: ArrowColumn) -> ArrowColumn:
    """Decode a dictionary array, dropping long strings, which every row could reference."""
    if not pa.types.is_dictionary(column.type):
        return column
    encoded = pa.chunked_array(column).combine_chunks()
    texts = encoded.dictionary.cast("large_string")
    is_short = pc.less_equal(pc.binary_length(texts), _MAX_NUMERIC_CELL_LENGTH)
    return pc.if_else(is_short, texts, "too long").take(encoded.indices)
