"""Conversion of a JSON array of flat records to one NumPy column per field of a Struct.

The Struct defines what is valid. DuckDB parses each chunk of a large array first, on all cores. If
it cannot prove a chunk valid, msgspec validates that chunk against the Struct.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from evalsvc.formats.json.records import (
    Columns,
    decode_json,
    get_tuple_length,
    peek_first_record,
    read_array,
    split_into_chunks,
    wrap_in_array,
)
from evalsvc.io.source import Content
from evalsvc.runtime.compute import Float64Array
from evalsvc.structures.categorical import Key, make_id_column
lazy from evalsvc.formats.json.duckdb_reader import DuckDbRecordReader

# Below this size, importing DuckDB would take longer than it saves.
_DUCKDB_MIN_BYTES = 8 * 1024**2
# DuckDB's chunks are larger than msgspec's: it allocates no objects, and checks run per chunk.
_DUCKDB_CHUNK_FACTOR = 4


def read_columns(content: Content, record_type: type[msgspec.Struct], root: str) -> Columns:
    """Read the JSON array in `content` into one column per field of `record_type`.

    Ids become int64, other numbers float64 with NaN for null, and strings objects. Raises
    InputError, with a path that starts at `root`, for invalid JSON or an invalid record.
    """
    if len(content) >= _DUCKDB_MIN_BYTES and (sample_record := peek_first_record(content)):
        with suppress(ValueError, RecursionError):  # `read_array` locates and reports the error
            chunks = split_into_chunks(content, size_factor=_DUCKDB_CHUNK_FACTOR)
            fast_results = zip(
                DuckDbRecordReader(record_type, sample_record).read_chunks(chunks),
                chunks,
                strict=True,
            )
            decoded = (
                columns or _decode_with_masks(wrap_in_array(chunk), record_type)
                for columns, chunk in fast_results
            )
            return _concatenate_columns(decoded, len(chunks))
    validated_chunks = read_array(
        content, lambda chunk: _decode_with_msgspec(chunk, record_type), record_type, root
    )
    return _concatenate_columns(iter(validated_chunks), len(validated_chunks))


def make_box_column(boxes: Sequence[Sequence[float]], width: int = 4) -> Float64Array:
    """Pack N `boxes` of `width` numbers each into an (N, `width`) float64 array."""
    packed = bytearray().join(starmap(struct.Struct(f"{width}d").pack, boxes))
    return np.frombuffer(packed).reshape(-1, width)


_get_fields = cache(msgspec.structs.fields)


def _decode_with_msgspec(chunk: bytes, record_type: Any) -> Columns:
    records = decode_json(chunk, list[record_type])
    columns = {}
    for field in _get_fields(record_type):
        values = list(map(attrgetter(field.name), records))
        if width := get_tuple_length(field.type):
            columns[field.name] = make_box_column(values, width)
        elif field.type in (Key, Any):
            columns[field.name] = make_id_column(values)
        elif (types := set(map(type, values))) == {type(None)}:
            columns[field.name] = np.full(len(values), np.nan)
        else:
            columns[field.name] = np.array(values, object if str in types else np.float64)
    return columns


class _CompressedRle(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: str


class _CompressedMaskRecord(msgspec.Struct, gc=False):
    segmentation: _CompressedRle


def _decode_with_masks(chunk: bytes, record_type: Any) -> Columns:
    """Decode `chunk` including its RLE masks, so that the other chunks' masks stay usable."""
    columns = _decode_with_msgspec(chunk, record_type)
    with suppress(msgspec.ValidationError, OverflowError):
        masks = [record.segmentation for record in decode_json(chunk, list[_CompressedMaskRecord])]
        rle_strings = [mask.counts.encode() for mask in masks]
        columns |= {
            "mask_size": np.array([mask.size for mask in masks], np.int64),
            "mask_text": np.frombuffer(b"".join(rle_strings), np.uint8),
            "mask_length": np.array(list(map(len, rle_strings)), np.int32),
        }
    return columns


def _concatenate_columns(chunks: Iterator[Columns], chunk_count: int) -> Columns:
    """Concatenate the columns that all `chunks` have, copying each chunk as it is read."""
    buffers = next(chunks)
    row_counts = {name: len(values) for name, values in buffers.items()}
    for read_count, chunk in enumerate(chunks, start=2):
        buffers = {name: column for name, column in buffers.items() if name in chunk}
        for name, column in buffers.items():
            start = row_counts[name]
            stop = start + len(chunk[name])
            dtype = np.result_type(column, chunk[name])
            if stop > len(column) or dtype != column.dtype:
                estimated_rows = stop * chunk_count // read_count
                capacity = (
                    estimated_rows + estimated_rows // 3
                )  # pages that are never written cost nothing
                buffers[name] = np.empty((capacity, *column.shape[1:]), dtype)
                buffers[name][:start] = column[:start]
            buffers[name][start:stop] = chunk[name]
            row_counts[name] = stop
    return {name: column[: row_counts[name]] for name, column in buffers.items()}
