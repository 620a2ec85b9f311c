"""Typed decoding of JSON arrays and JSON Lines, in chunks, with errors that locate the record."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from types import GenericAlias
from typing import Any, get_args, get_origin

import msgspec
from numpy.typing import NDArray

from evalsvc.errors import InputError, LimitError, quote_value
from evalsvc.io.source import Content
from evalsvc.runtime.encoding import decode_text, has_escaped_bytes
from evalsvc.structures.validation import format_with_count

Box = tuple[float, float, float, float]
Columns = dict[str, NDArray[Any]]

DOCUMENT_FIELDS = frozenset({"images", "annotations", "categories"})  # of a COCO document
_HEAD_BYTES = 1 << 16
_CHUNK_BYTES = 128 * 1024  # a chunk and its decoded objects fit in a core's cache
_CHUNK_RECORD_COUNT = 4096
_NOT_FINITE = re.compile(rb"NaN|Inf")


def get_tuple_length(field_type: object) -> int:
    """Return the length of the tuple type `field_type`, such as `Box`, or 0 for other types."""
    return len(get_args(field_type)) if get_origin(field_type) is tuple else 0


def decode_json[Value](content: Content | msgspec.Raw, value_type: type[Value]) -> Value:
    """Decode `content` as `value_type`, accepting NaN and Infinity. Raises msgspec's errors."""
    try:
        # Not strict: "0.9" and 1.0 can only mean the number 0.9 and the id 1.
        return msgspec.json.decode(content, type=value_type, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if isinstance(error, UnicodeDecodeError) or str(error).startswith("Invalid UTF-8"):
            return msgspec.json.decode(
                decode_text(memoryview(content)), type=value_type, strict=False
            )
        offset = _parse_error_offset(error)
        if offset is None or not _NOT_FINITE.match(memoryview(content), offset):
            raise
        # Quoted, they decode as floats, and the check for finite numbers can name the record.
        quoted = msgspec.json.encode(
            json.loads(decode_text(memoryview(content)), parse_constant=str)
        )
        return msgspec.json.decode(quoted, type=value_type, strict=False)


def _parse_error_offset(error: Exception) -> int | None:
    match = re.search(r"\(byte (\d+)\)$", str(error))
    return int(match[1]) if match else None


@contextmanager
def translate_decode_errors(root: str, content: Content) -> Iterator[None]:
    """Translate errors from decoding `content` to InputError or LimitError that name `root`."""
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise LimitError(
            "nested_too_deeply", f"{root} is nested too deeply. Flatten its arrays and objects."
        ) from None
    except msgspec.ValidationError as error:
        path, reason = _parse_validation_error(error)
        raise InputError("invalid_record", f"{root}{path} {reason}.") from None
    except ValueError as error:
        reason = str(error).removeprefix("JSON is malformed: ").removeprefix("Input data was ")
        if (offset := _parse_error_offset(error)) is not None:
            line = bytes(content[:offset]).count(b"\n") + 1
            excerpt = str(content[max(offset - 20, 0) : offset + 20], "utf-8", "replace")
            reason += f" on line {line}, near {quote_value(excerpt)}"
            if has_escaped_bytes(decode_text(content)):
                reason += ". The file is not UTF-8"
        raise InputError("invalid_json", f"{root} is not valid JSON: {reason}.") from None


def _parse_validation_error(error: msgspec.ValidationError) -> tuple[str, str]:
    """Split the message of `error` into a path, such as ".bbox", and a reason."""
    message, _, path = str(error).partition(" - at `$")
    path = path.removesuffix("`")
    if missing := re.match(r"Object missing required field `(.+)`", message):
        return f"{path}.{missing[1]}", "is missing"
    if length := re.match(r"Expected `array` of length (\d+)", message):
        return path, f"must have {length[1]} numbers"
    if message.startswith("Expected `float`, got `null`"):
        return path, "is null or not finite"
    for name, json_name in {
        "float": "number",
        "int": "integer",
        "str": "string",
        " |": " or",
    }.items():
        message = message.replace(name, json_name)
    return path, f"is invalid: {message[0].lower()}{message[1:].replace('`', '')}"


def _reject_invalid_records(records: Sequence[msgspec.Raw], record_type: type, root: str) -> None:
    """Raise for the first invalid record, with the count of errors in the same field."""
    first = field = ""
    count = 0
    for row, record in enumerate(records):
        try:
            decode_json(record, record_type)
        except msgspec.ValidationError as error:
            path, reason = _parse_validation_error(error)
            if not first:
                first = f"{root}[{row}]{path} {reason}"
                field = path.partition("[")[0]
            count += path.partition("[")[0] == field
    if first:
        raise InputError("invalid_record", format_with_count(first, count))


def read_array[Value](
    content: Content, read_chunk: Callable[[bytes], Value], record_type: type, root: str
) -> list[Value]:
    """Split the JSON array in `content` into smaller arrays, and map `read_chunk` over them.

    Raises InputError, with a path that starts at `root`, for invalid JSON or a record that is not a
    valid `record_type`.
    """
    try:
        return [read_chunk(wrap_in_array(chunk)) for chunk in split_into_chunks(content)]
    except ValueError, RecursionError:
        pass  # a false chunk boundary, or an error in the file
    with translate_decode_errors(root, content):
        records = decode_json(content, list[msgspec.Raw])
        _reject_invalid_records(records, record_type, root)
        return [
            read_chunk(msgspec.json.encode(records[first : first + _CHUNK_RECORD_COUNT]))
            for first in range(0, len(records) or 1, _CHUNK_RECORD_COUNT)
        ]


def read_records[Record](content: Content, record_type: type[Record], root: str) -> list[Record]:
    """Decode the JSON array in `content` as `record_type` objects. Raises as `read_array` does."""
    return map_records(content, record_type, root, transform=lambda record: record)


def map_records[Record, Value](
    content: Content, record_type: type[Record], root: str, *, transform: Callable[[Record], Value]
) -> list[Value]:
    """Decode `content` as `read_records` does, and return `transform(record)` for each record.

    Only one chunk is decoded at a time, which bounds the number of Python objects.
    """
    array: Any = GenericAlias(list, record_type)
    chunks = read_array(
        content, lambda chunk: list(map(transform, decode_json(chunk, array))), record_type, root
    )
    return list(chain(*chunks))


def peek_first_record(content: Content) -> dict[str, Any]:
    """Return the first object of the JSON array in `content`, or {} if absent or malformed."""
    if opening := re.match(rb"\s*\[\s*(?=\{)", content):
        for size in (1 << 12, 1 << 18, 1 << 25):
            head = str(content[opening.end() : opening.end() + size], "utf-8", "replace")
            with suppress(ValueError, RecursionError):
                return dict(json.JSONDecoder().raw_decode(head)[0])
    return {}


def split_into_chunks(content: Content, *, size_factor: int = 1) -> list[memoryview]:
    """Split the JSON array in `content` into chunks of about `size_factor * _CHUNK_BYTES` bytes.

    A boundary is where one object ends and the next starts with the first key of the first record.
    A false boundary, in a string or a nested array, leaves a chunk that is invalid JSON, so the
    split is correct if all chunks decode. Raises ValueError if `content` is not an array.
    """
    view = memoryview(content)
    chunks = []
    opening = re.match(rb"\s*\[", view)
    closing = bytes(view[-100:]).rstrip(b" \t\r\n")
    if not opening or not closing.endswith(b"]"):
        raise ValueError("content is not a JSON array")
    start = opening.end()
    stop = max(len(view) - 100, 0) + len(closing) - 1
    if first_key := re.match(rb'\s*\{\s*("[^"\\]{0,100}")', view[start:]):
        boundary_pattern = re.compile(rb"\}\s*(,)\s*\{\s*" + re.escape(bytes(first_key[1])))
        while boundary := boundary_pattern.search(view, start + _CHUNK_BYTES * size_factor, stop):
            chunks.append(view[start : boundary.start(1)])
            start = boundary.end(1)
    return [*chunks, view[start:stop]]


def wrap_in_array(chunk: memoryview) -> bytes:
    """Return the comma-separated values in `chunk` enclosed in brackets."""
    return b"".join((b"[", chunk, b"]"))


def to_json_array(content: Content) -> Content:
    """Convert JSON Lines or a single object in `content` to an array. An array is unchanged."""
    if re.match(rb"\s*\[", content):
        return content
    return wrap_in_array(memoryview(re.sub(rb"\}(?=[ \t]*[\r\n]\s*\{)", b"},", content)))


def peek_leading_record(content: Content, *hint_keys: str) -> dict[str, Any]:
    """Return the first record of a JSON array, JSON Lines or object, or {} for a COCO document.

    The record may be all of `content`, so it is parsed only if one of `hint_keys` occurs as a key
    near the start.
    """
    head = bytes(content[:_HEAD_BYTES])
    if not any(re.search(rb'"%b"\s*:' % hint.encode(), head) for hint in hint_keys):
        return {}
    is_array = head.lstrip().startswith(b"[")
    record = peek_first_record(content if is_array else b"[" + content)
    return {} if record.keys() >= DOCUMENT_FIELDS else record
