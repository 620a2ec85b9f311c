"""Receiving and parsing request bodies, each buffered once and within the size limit.

A small body stays in this process. A large one goes to shared memory, which workers can map.
"""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from multipart import MultipartError, MultipartSegment, ParserLimitReached, PushMultipartParser

from evalsvc import limits
from evalsvc.errors import InputError, LimitError, StorageError, quote_value
from evalsvc.formats.json.records import decode_json, translate_decode_errors
from evalsvc.io.source import to_utf8
from evalsvc.runtime.encoding import decode_text
from evalsvc.schemas.options import OptionsModel
from evalsvc.server.api.context import get_settings, get_store, run_in_worker
from evalsvc.server.services.store import Store
from evalsvc.server.workers.shared_memory import SharedBuffer

SMALL_BODY_BYTES = 1024**2


class BufferPool:
    """A pool that retains one released buffer of at most `max_bytes` for the next upload."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffers: list[SharedBuffer] = []

    def acquire_buffer(self) -> SharedBuffer:
        """Return the retained buffer, or a new one."""
        return self._buffers.pop() if self._buffers else SharedBuffer()

    def release_buffer(self, buffer: SharedBuffer) -> None:
        """Retain `buffer` for reuse, or close it if the pool is full or it is too large."""
        with suppress(OSError):  # a failed write raises again when the buffer is flushed
            if self._buffers or buffer.capacity > self._max_bytes:
                buffer.close()
            else:
                buffer.reset_position()
                self._buffers.append(buffer)


class UploadBuffer:
    """One request's body, moved to shared memory once it exceeds SMALL_BODY_BYTES."""

    def __init__(self, buffer_pool: BufferPool) -> None:
        self.size = 0
        self.shared: SharedBuffer | None = None
        self._small_body = bytearray()
        self._buffer_pool = buffer_pool

    def append(self, chunk: bytes | bytearray) -> None:
        """Append `chunk`. Raises StorageError if shared memory cannot be written."""
        self.size += len(chunk)
        if self.size <= SMALL_BODY_BYTES:
            self._small_body += chunk
            return
        try:
            if self.shared is None:
                self.shared = self._buffer_pool.acquire_buffer()
                self.shared.append(self._small_body)
            self.shared.append(chunk)
        except OSError as error:
            detail = f"Cannot buffer the upload: {error.strerror}. Check the server's free space."
            raise StorageError("storage_failed", detail) from None

    def get_view(self) -> memoryview:
        """Return the whole body without copying it. Call it after the last `append`."""
        return memoryview(self._small_body) if self.shared is None else self.shared.get_view()

    def release_memory(self) -> None:
        """Return the shared buffer, if any, to the pool."""
        if self.shared is not None:
            self._buffer_pool.release_buffer(self.shared)


@dataclass
class MultipartForm:
    """A parsed multipart body: each file's span of `content`, and the text fields in order."""

    content: memoryview
    files: dict[str, slice] = field(default_factory=dict)
    fields: list[tuple[str, str]] = field(default_factory=list)


def _check_body_size(request: Request, size: int) -> None:
    limit = get_settings(request).max_body_bytes
    if size > limit:
        raise LimitError(
            "body_too_large",
            f"The request body exceeds the limit of {limit:,} bytes. Compress it, or increase "
            "EVALSVC_MAX_BODY_BYTES.",
        )


def _open_body_stream(request: Request) -> tuple[UploadBuffer, AsyncIterator[bytes]]:
    async def iter_chunks() -> AsyncIterator[bytes]:
        size = 0
        async for chunk in request.stream():
            size += len(chunk)
            _check_body_size(request, size)
            yield chunk

    _check_body_size(request, int(request.headers.get("content-length", 0)))
    return request.scope["evalsvc.upload"], iter_chunks()


async def receive_body(request: Request) -> memoryview:
    """Return the raw body. Raises LimitError if it is too large, and InputError for a form."""
    upload, chunks = _open_body_stream(request)
    async for chunk in chunks:
        upload.append(chunk)
    if re.match(rb"--\S+\r\ncontent-disposition", upload.get_view(), re.IGNORECASE):
        detail = "Expected a raw file body, got a multipart form. Use curl --data-binary @file."
        raise InputError("invalid_form", detail)
    return upload.get_view()


async def receive_fields[Model: OptionsModel](request: Request, model: type[Model]) -> Model:
    """Receive a small JSON object as an instance of `model`, ignoring the Content-Type."""
    body = await receive_body(request)
    if len(body) <= SMALL_BODY_BYTES:
        return await run_in_threadpool(parse_fields, get_store(request), body, model)
    return await run_in_worker(request, parse_fields, body, model)


def parse_fields[Model: OptionsModel](_: Store, body: memoryview, model: type[Model]) -> Model:
    """Parse the JSON `body` as `model`. Raises LimitError above `limits.OPTION_BYTES`."""
    if len(body) > limits.OPTION_BYTES:
        raise LimitError(
            "options_too_large",
            f"The JSON request body has {len(body):,} bytes. Reduce it to at most "
            f"{limits.OPTION_BYTES:,} bytes.",
        )
    content = to_utf8(body)
    with translate_decode_errors("The request body", content):
        return model.parse(decode_json(content, dict[str, Any]))


async def receive_form(
    request: Request, boundary: str, file_names: tuple[str, ...]
) -> MultipartForm:
    """Receive multipart/form-data. Parts named in `file_names` are files; others are options.

    Raises InputError if the form is malformed, and LimitError if it exceeds a limit.
    """
    upload, chunks = _open_body_stream(request)
    starts: list[tuple[str, int]] = []
    try:
        with PushMultipartParser(boundary, max_segment_count=limits.FORM_FIELDS) as parser:
            async for chunk in chunks:
                for event in parser.parse(chunk):
                    if isinstance(event, MultipartSegment):
                        starts.append((event.name or "", upload.size))
                    elif event:
                        upload.append(event)
    except ParserLimitReached as error:
        raise LimitError(
            "form_too_large", f"The multipart form exceeds a limit: {error}."
        ) from None
    except MultipartError as error:
        raise InputError("invalid_form", f"The multipart body is malformed: {error}.") from None

    form = MultipartForm(upload.get_view())
    stops = [start for _, start in starts[1:]] + [upload.size]
    option_bytes = 0
    for (name, start), stop in zip(starts, stops, strict=False):
        if name in form.files:
            raise InputError(
                "invalid_form", f"The form field {name} occurs twice. Include it once."
            )
        if name in file_names:
            form.files[name] = slice(start, stop)
            continue
        option_bytes += stop - start
        if option_bytes > limits.OPTION_BYTES:
            raise make_options_too_large_error(name, file_names)
        form.fields.append((name, decode_text(form.content[start:stop])))
    return form


def make_options_too_large_error(name: str, file_names: tuple[str, ...]) -> LimitError:
    """Return the error for the field `name`, with which the options exceed their size limit."""
    return LimitError(
        "options_too_large",
        f"With field {quote_value(name)}, the options exceed the limit of {limits.OPTION_BYTES:,} "
        f"bytes. Upload files in the fields {' and '.join(file_names)}.",
    )
