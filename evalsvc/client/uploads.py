"""Streamed, optionally compressed request bodies from a file, a directory or in-memory data."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from evalsvc.errors import InputError
from evalsvc.formats.in_memory.layouts import InMemory
from evalsvc.formats.in_memory.serialization import serialize_upload
from evalsvc.io.local_paths import list_local_files
from evalsvc.runtime.encoding import GZIP_MAGIC, ZSTD_MAGIC

ProgressCallback = Callable[[int, int], object]  # (bytes sent, total bytes)
# A path, a file's bytes, or data in memory.
Uploadable = str | os.PathLike[str] | bytes | memoryview | InMemory

_ZIP_SYSTEM_UNIX = 3
_BLOCK_BYTES = 1 << 20
_MIN_COMPRESSION_BYTES = 1 << 16
_COMPRESSED_MAGIC_NUMBERS = (GZIP_MAGIC, ZSTD_MAGIC, b"PK", b"PAR1")


class UploadBody:
    """A request body. Each iteration restarts at offset 0, so that a request can be retried."""

    def __init__(
        self, file: IO[bytes], progress: ProgressCallback | None, *, is_remote: bool
    ) -> None:
        self._file = file
        self._progress = progress
        self._size = file.seek(0, os.SEEK_END)
        file.seek(0)
        # Over loopback, compression costs more time than it saves.
        may_compress = is_remote and self._size >= _MIN_COMPRESSION_BYTES
        self._should_compress = may_compress and not file.read(4).startswith(
            _COMPRESSED_MAGIC_NUMBERS
        )
        self.headers = {} if self._should_compress else {"Content-Length": str(self._size)}

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        compressor = zstd.ZstdCompressor(level=1) if self._should_compress else None
        while block := self._file.read(_BLOCK_BYTES):
            yield compressor.compress(block) if compressor else block
            if self._progress:
                self._progress(self._file.tell(), self._size)
        if compressor:
            yield compressor.flush()


@contextmanager
def open_upload(data: Uploadable, role: str) -> Iterator[IO[bytes]]:
    """Yield `data` as a seekable binary file. A directory is zipped.

    `role` is "ground_truth" or "predictions". Raises `InputError` if a file cannot be read.
    """
    try:
        file = _open_data(data, role)
    except OSError as error:
        raise InputError(
            "unreadable_file", f"Cannot read {error.filename}: {error.strerror}."
        ) from None
    with file:
        yield file


def _open_data(data: Uploadable, role: str) -> IO[bytes]:
    if isinstance(data, bytes | memoryview):
        return io.BytesIO(data)
    if not isinstance(data, str | os.PathLike):
        return io.BytesIO(serialize_upload(data, role))
    path = Path(data)
    if (files := list_local_files(path)) is not None:
        return _create_zip(files)
    return path.open("rb") if path.is_file() else io.BytesIO(path.read_bytes())  # a pipe


def _create_zip(files: Mapping[str, Path]) -> IO[bytes]:
    """Zip `files` in sorted order without timestamps, so that equal files give equal versions."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    with zipfile.ZipFile(file, "w") as archive:
        for name in sorted(files):
            if "/." in f"/{name}":  # Hidden files, such as .env, are never uploaded.
                continue
            entry = zipfile.ZipInfo(name)
            entry.compress_type = zipfile.ZIP_DEFLATED
            entry.create_system = _ZIP_SYSTEM_UNIX
            with files[name].open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)
    return file
