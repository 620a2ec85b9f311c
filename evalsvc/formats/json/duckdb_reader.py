"""DuckDB fast path for uniform, valid JSON records. Any ambiguity falls back to msgspec.

DuckDB is lenient: it casts true and "1e2" to numbers, and accepts trailing commas. So each
nonstandard token in the text must belong to a value that msgspec validated, or to an RLE string.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, get_args

import duckdb
import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evalsvc.formats.json.records import Columns, get_tuple_length
from evalsvc.formats.json.strictness_scan import (
    STARTS_NUMBER,
    count_nonstandard_tokens,
    has_key,
    has_numeric_string,
)
from evalsvc.runtime.compute import CORES, Float64Array, Int64Array
from evalsvc.structures.categorical import Key

_NUMBER = "DOUBLE"
_NUMBERS = [_NUMBER]
_RAW_JSON = "JSON"
_RLE = {"size": _NUMBERS, "counts": "VARCHAR"}


@cache
def get_connection() -> duckdb.DuckDBPyConnection:
    """Return the shared, empty in-memory connection, which has no disk or network access."""
    disabled_settings = (
        "enable_external_access",
        "autoinstall_known_extensions",
        "autoload_known_extensions",
    )
    settings: dict[str, Any] = {"threads": CORES}
    return duckdb.connect(config=settings | dict.fromkeys(disabled_settings, False))


if hasattr(os, "register_at_fork"):
    # DuckDB's threads do not survive a fork, and a child that tried to stop them would crash.
    os.register_at_fork(before=get_connection.cache_clear)


class DuckDbRecordReader:
    """A reader for the fields of `record_type` in records with the layout of `sample_record`.

    The shapes of predictions are parsed anyway, so they are returned too: `keypoints` as (N, 3 *
    K), and compressed masks as `mask_size` (N, 2), the concatenated `mask_text` and `mask_length`
    (N,).
    """

    def __init__(self, record_type: type[msgspec.Struct], sample_record: dict[str, Any]) -> None:
        self._fields = msgspec.structs.fields(record_type)
        self._absent_fields: list[str] = []
        self._schema: dict[str, Any] = {}
        self._keypoint_value_count = 0
        for field in self._fields:
            if field.required or field.name in sample_record:
                self._schema[field.name] = _get_duckdb_type(field, sample_record.get(field.name))
            else:
                self._absent_fields.append(field.name)
        self._add_shape_fields(sample_record)
        self._add_nonstandard_fields(sample_record)

    def _add_shape_fields(self, sample_record: dict[str, Any]) -> None:
        match sample_record:
            case {"score": _, "keypoints": [_, *remaining]}:
                self._schema["keypoints"] = _NUMBERS
                self._keypoint_value_count = 1 + len(remaining)
                if "num_keypoints" in sample_record:
                    self._schema["num_keypoints"] = _NUMBER
                else:
                    self._absent_fields.append("num_keypoints")
            case {"score": _, "segmentation": {"counts": str()}}:
                self._schema["segmentation"] = _RLE

    def _add_nonstandard_fields(self, sample_record: dict[str, Any]) -> None:
        """Add fields such as flags and dates, only to account for their nonstandard tokens."""
        # To DuckDB, names that differ only in letter case are the same.
        name_counts = Counter(map(str.lower, sample_record.keys() | self._schema.keys()))
        for name, value in sample_record.items():
            is_usable = name.isidentifier() and name_counts[name.lower()] == 1
            if (
                is_usable
                and name not in self._schema
                and count_nonstandard_tokens(json.dumps(value).encode())
            ):
                self._schema[name] = _RAW_JSON

    def read_chunks(self, chunks: list[memoryview]) -> Iterator[Columns | None]:
        """Yield the columns of each of `chunks`, or None if msgspec must decode that chunk.

        A chunk contains comma-separated records without the enclosing brackets.
        """
        texts = pa.Table.from_batches(
            pa.record_batch([_to_arrow_string(chunk)], ["chunk"]) for chunk in chunks
        )
        records = f"try(from_json_strict(concat('[', chunk, ']'), '{json.dumps([self._schema])}'))"
        with get_connection().cursor() as cursor:
            batches = cursor.from_arrow(texts).select(records).to_arrow_reader(1)
            for chunk, batch in zip(chunks, batches, strict=True):
                yield self._convert_chunk(chunk, batch.column(0))

    def _convert_chunk(self, chunk: memoryview, lists: Any) -> Columns | None:
        try:
            records = _flatten_lists(lists)
            columns = {field.name: self._convert_field(records, field) for field in self._fields}
            columns |= self._convert_shapes(records)
            if count_nonstandard_tokens(chunk) != self._count_expected_tokens(records, columns):
                return None
        except ValueError:
            return None
        if any(has_key(chunk, name) for name in self._absent_fields):
            return None
        return columns

    def _count_expected_tokens(self, records: Any, columns: Columns) -> int:
        token_count = 0
        for name, column_type in self._schema.items():
            if column_type == _RAW_JSON:
                token_count += _count_column_tokens(records.field(name))
        if "mask_text" in columns:
            starts = np.cumsum(columns["mask_length"]) - columns["mask_length"]
            token_count += int(STARTS_NUMBER[columns["mask_text"][starts]].sum())
        return token_count

    def _convert_field(self, records: Any, field: msgspec.structs.FieldInfo) -> NDArray[Any]:
        if field.name in self._absent_fields:
            fill_value: Any = None if field.type is Any else np.nan
            return np.full(len(records), fill_value)
        column = records.field(field.name)
        if width := get_tuple_length(field.type):
            return _to_matrix(column, width)
        if self._schema[field.name] == _RAW_JSON:
            return _to_string_array(column)
        if field.type in (Key, Any):
            return _to_integers(_to_finite_floats(_require_non_null(column)))
        return _to_finite_floats(_require_non_null(column) if field.required else column)

    def _convert_shapes(self, records: Any) -> Columns:
        if self._keypoint_value_count:
            if "num_keypoints" in self._schema:
                _to_finite_floats(records.field("num_keypoints"))
            return {"keypoints": _to_matrix(records.field("keypoints"), self._keypoint_value_count)}
        if self._schema.get("segmentation") == _RLE:
            return _to_mask_columns(records.field("segmentation"))
        return {}


def _get_duckdb_type(field: msgspec.structs.FieldInfo, sample_record: object) -> str | list[str]:
    if get_tuple_length(field.type):
        return _NUMBERS
    accepts_string = field.type is Any or str in get_args(field.type)
    return _RAW_JSON if accepts_string and isinstance(sample_record, str) else _NUMBER


def _to_arrow_string(chunk: memoryview) -> Any:
    """Wrap `chunk` in a one-element Arrow string array, without copying."""
    offsets = pa.py_buffer(np.array([0, len(chunk)], np.int64))
    return pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(chunk))


def _require_non_null(column: Any) -> Any:
    if column.null_count:
        raise ValueError("column contains a null value")
    return column


def _flatten_lists(lists: Any) -> Any:
    """Return the items of `lists`. Arrow's `flatten` would import all its compute functions."""
    offsets = _to_numpy_view(_require_non_null(lists).offsets)
    return _require_non_null(lists.values[offsets[0] : offsets[-1]])


def _to_numpy_view(column: Any) -> NDArray[Any]:
    """Return a view of `column`.

    `to_numpy` would import pandas if installed, which takes 0.25 s.
    """
    return np.from_dlpack(column)


def _count_column_tokens(column: Any) -> int:
    """Count the nonstandard tokens in raw JSON values. Raises if msgspec rejects a value."""
    distinct, counts = column.drop_null().value_counts().flatten()
    values = distinct.to_pylist()
    joined = ",".join(values).encode()
    msgspec.json.decode(b"[%s]" % joined, type=msgspec.Raw)
    if not count_nonstandard_tokens(joined):  # as for most names
        return 0
    token_counts = [count_nonstandard_tokens(value.encode()) for value in values]
    return int(np.dot(token_counts, _to_numpy_view(counts)))


def _to_string_array(column: Any) -> NDArray[Any]:
    """Decode a `column` of JSON strings, allocating one object per distinct string."""
    encoded = _require_non_null(column).dictionary_encode()
    texts = msgspec.json.decode(f"[{','.join(encoded.dictionary.to_pylist())}]", type=list[str])
    return np.array(texts, object).take(_to_numpy_view(encoded.indices))


def _to_finite_floats(column: Any) -> Float64Array:
    numbers: Float64Array = (
        column.to_numpy(zero_copy_only=False) if column.null_count else _to_numpy_view(column)
    )
    if np.count_nonzero(np.isfinite(numbers)) + column.null_count < len(numbers):
        raise ValueError("column contains NaN or infinity")
    return numbers


def _to_integers(numbers: Float64Array) -> Int64Array:
    if not np.abs(numbers).max() < 2**53 or (numbers != np.trunc(numbers)).any():
        raise ValueError("column contains a fraction or an integer of magnitude 2**53 or more")
    return numbers.astype(np.int64)


def _to_matrix(lists: Any, width: int) -> Float64Array:
    if (np.diff(_to_numpy_view(_require_non_null(lists).offsets)) != width).any():
        raise ValueError(f"column contains a list whose length is not {width}")
    return _to_finite_floats(_flatten_lists(lists)).reshape(-1, width)


def _to_mask_columns(column: Any) -> Columns:
    size, counts = map(_require_non_null, column.flatten())
    _, offsets, characters = counts.buffers()
    offsets = np.frombuffer(offsets, np.int32)[counts.offset :][: len(counts) + 1]
    lengths = np.diff(offsets)
    if not lengths.all():
        raise ValueError("segmentation.counts is empty")
    text = np.frombuffer(characters, np.uint8)
    is_nested = text[offsets[1:] - 1] >= ord("]")  # no RLE string ends with such a byte
    if is_nested.any() or has_numeric_string(text, offsets):
        raise ValueError("segmentation.counts may be a non-string value cast to VARCHAR")
    return {
        "mask_size": _to_integers(_to_matrix(size, 2)),
        "mask_text": text[offsets[0] : offsets[-1]],
        "mask_length": lengths,
    }
