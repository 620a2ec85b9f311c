"""Deserialize and validate the format that `serialization` writes. The input is untrusted."""

import json
import math
import re
from typing import Annotated, Any

import msgspec
import numpy as np

from evalsvc.errors import quote_value
from evalsvc.formats.in_memory.fields import FIELDS
from evalsvc.formats.in_memory.layouts import (
    ColumnTable,
    ImageBatch,
    ImageRecords,
    translate_conversion_errors,
)
from evalsvc.formats.in_memory.serialization import MAGIC, LayoutName
from evalsvc.io.source import Content, Source
from evalsvc.schemas.option_types import BoxFormat
from evalsvc.structures.categorical import Key

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _ArraySpec(msgspec.Struct):
    name: str
    dtype: Annotated[str, msgspec.Meta(pattern=r"^[<>|][biuf][1248]$")]
    shape: Annotated[list[Count], msgspec.Meta(min_length=1, max_length=2)]


class _UploadHeader(msgspec.Struct):
    layout: LayoutName
    values: dict[str, Any]
    arrays: list[_ArraySpec]


class _SerializedRecords(msgspec.Struct):
    records: list[dict[str, Any]]
    ids: list[Any] | None


class _SerializedImages(msgspec.Struct):
    ids: list[Key | None]
    counts: list[Count]
    sizes: list[tuple[Count, Count]]
    class_names: list[tuple[Key, str]]
    box_format: BoxFormat


def is_serialized(source: Source) -> bool:
    """Return whether `source` starts with `MAGIC`."""
    return source.content[: len(MAGIC)] == MAGIC


def deserialize_upload(source: Source) -> ColumnTable | ImageRecords | ImageBatch:
    """Deserialize `source`, or raise `InputError`. Arrays may be views of its content."""
    with translate_conversion_errors(source.role):
        try:
            return _parse_body(memoryview(source.content)[len(MAGIC) :])
        except msgspec.DecodeError as error:
            raise ValueError(error) from None


def _parse_body(content: Content) -> ColumnTable | ImageRecords | ImageBatch:
    newline = re.search(b"\n", content)
    if newline is None:
        raise ValueError("the header is truncated")
    offset = newline.end()
    header = msgspec.convert(json.loads(bytes(content[:offset])), _UploadHeader)  # may contain NaN

    values = header.values
    for each in header.arrays:
        if 0 in each.shape[1:]:
            raise ValueError(
                f"array {quote_value(each.name)} has shape {each.shape}, with no columns"
            )
        array = np.frombuffer(content, each.dtype, math.prod(each.shape), offset)
        values[each.name] = array.reshape(each.shape)
        offset += array.nbytes

    if header.layout == "table":
        return ColumnTable(values)
    if header.layout == "records":
        parsed = msgspec.convert(values, _SerializedRecords)
        if parsed.ids is not None and len(parsed.ids) != len(parsed.records):
            raise ValueError(
                f"expected {len(parsed.records)} ids, one per record, got {len(parsed.ids)}"
            )
        return ImageRecords(parsed.records, parsed.ids)
    return _build_batch(msgspec.convert(values.get("images"), _SerializedImages), values)


def _build_batch(images: _SerializedImages, values: dict[str, Any]) -> ImageBatch:
    row_count = sum(images.counts)
    columns = {}
    for name, field in FIELDS.items():
        if row_count and name in values:
            columns[name] = field.read([values[name]])
    if not len(images.ids) == len(images.counts) == len(images.sizes):
        raise ValueError(f"expected {len(images.ids)} counts and sizes, one per image id")
    if (row_count and "labels" not in columns) or any(
        len(each) != row_count for each in columns.values()
    ):
        raise ValueError(f"expected {row_count} rows in labels and in every other column")
    class_names = dict(images.class_names)
    return ImageBatch(
        images.ids, images.counts, images.sizes, columns, class_names, images.box_format
    )
