"""Read compressed files, archives and directories in memory, without extracting to disk."""

import io
import os
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from compression import zstd
from contextlib import contextmanager
from functools import partial
from itertools import islice
from lzma import LZMAError
from pathlib import Path
from typing import IO

from isal import igzip, isal_zlib  # twice as fast as gzip

from evalsvc import limits
from evalsvc.errors import InputError, LimitError
from evalsvc.io.image_paths import IMAGE_SUFFIXES
from evalsvc.io.source import Content, Member
from evalsvc.runtime.encoding import GZIP_MAGIC, ZSTD_MAGIC, decode_text

_MAX_LINK_DEPTH = 8
_ARCHIVE_ERRORS = (
    *(OSError, EOFError, NotImplementedError, UnicodeError),
    *(zlib.error, isal_zlib.error, LZMAError, zstd.ZstdError, zipfile.BadZipFile, tarfile.TarError),
)


@contextmanager
def translate_archive_errors(role: str) -> Iterator[None]:
    """Convert I/O, archive and decompression errors to an `InputError` that names `role`."""
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        raise InputError("unreadable_file", f"{role} cannot be read: {error}.") from None


def compute_decompression_limit(compressed_bytes: int) -> int:
    """Return the maximum decompressed size in bytes for an input of `compressed_bytes`."""
    ratio_limit = limits.UNPACKED_RATIO * compressed_bytes
    return min(max(ratio_limit, limits.MIN_UNPACKED_BYTES), limits.MAX_UNPACKED_BYTES)


def decompress_content(content: Content, limit: int, role: str) -> Content:
    """Decompress `content` if it is gzip or zstd. Raises `LimitError` above `limit` bytes."""
    magic = bytes(content[:4])
    is_gzip = magic.startswith(GZIP_MAGIC)
    if not is_gzip and magic != ZSTD_MAGIC:
        return content
    compressed = io.BytesIO(content)
    decompressed = io.BytesIO()
    with igzip.open(compressed) if is_gzip else zstd.open(compressed) as file:
        while block := file.read(1 << 22):
            _check_size(decompressed.tell() + len(block), limit, role)
            decompressed.write(block)
    return decompressed.getvalue()


def list_archive_members(content: Content, limit: int, role: str) -> tuple[Member, ...] | None:
    """Return the files in a zip or tar archive, or None if `content` is neither.

    Raises `LimitError` for too many files, or a zip that expands to more than `limit` bytes.
    """
    if bytes(content[:4]) in (b"PK\x03\x04", b"PK\x05\x06"):
        return _filter_members(_iter_zip_members(content, limit, role), role)
    if bytes(content[257:262]) == b"ustar":
        return _filter_members(_iter_tar_members(content, role), role)
    return None


def list_local_members(files: Mapping[str, Path], role: str) -> tuple[Member, ...]:
    """Return lazily opened members for `files`, which maps member names to local paths."""
    return _filter_members(
        (Member(name, partial(io.FileIO, path)) for name, path in files.items()), role
    )


def _iter_zip_members(content: Content, limit: int, role: str) -> Iterator[Member]:
    # zipfile builds an object for every entry before it reports their count.
    content = bytes(content)
    _check_count(content.count(b"PK\x01\x02"), role)
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except ValueError as error:
        raise zipfile.BadZipFile(error) from None
    size = 0
    for entry in archive.infolist():
        if entry.flag_bits & 1:
            raise zipfile.BadZipFile(f"{entry.filename} is encrypted")
        # Only these methods decompress incrementally and stop at the entry's declared size.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile(f"{entry.filename} is not compressed with deflate")
        if entry.header_offset < 0:
            raise zipfile.BadZipFile(f"{entry.filename} has a negative header offset")
        member = Member(entry.filename.replace("\\", "/"), partial(_open_entry, archive, entry))
        size += entry.file_size
        _check_size(size, limit, role)
        if not member.name.endswith("/"):
            yield member


def _open_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    file = archive.open(entry)
    if entry.filename.lower().endswith(IMAGE_SUFFIXES):
        return file  # only its header will be read
    with file:
        return io.BytesIO(file.read(entry.file_size + 1))


def _iter_tar_members(content: Content, role: str) -> Iterator[Member]:
    archive = tarfile.TarFile(fileobj=io.BytesIO(content))
    entries = {}
    for count, entry in enumerate(archive, start=1):
        _check_count(count, role)
        entries[posixpath.normpath(entry.name)] = entry  # as on extraction, the last one wins
    for entry in entries.values():
        if not entry.isdir():
            name = decode_text(os.fsencode(entry.name)).removeprefix("./")
            yield Member(name, partial(_open_tar_entry, content, entries, entry))


def _open_tar_entry(
    content: Content, entries: Mapping[str, tarfile.TarInfo], entry: tarfile.TarInfo
) -> IO[bytes]:
    """Follow links within `entries`. `tarfile` would search the whole archive for each link."""
    target = entry
    for _ in range(_MAX_LINK_DEPTH):
        if target.isfile() and not target.issparse():
            return io.BytesIO(memoryview(content)[target.offset_data :][: target.size])
        base = posixpath.dirname(target.name) if target.issym() else ""
        target = entries.get(posixpath.normpath(posixpath.join(base, target.linkname)), target)
    raise tarfile.TarError(
        f"{entry.name} is sparse, or links to a file outside the archive. "
        "Create the archive with tar --dereference, and without --sparse"
    )


def _filter_members(members: Iterable[Member], role: str) -> tuple[Member, ...]:
    """Sort `members` by name, skipping hidden files and macOS resource forks."""
    all_members = list(islice(members, limits.ARCHIVE_MEMBERS + 1))
    _check_count(len(all_members), role)
    hidden = re.compile(r"(^|/)(\.[^./]|__MACOSX/)")
    visible = (member for member in all_members if not hidden.search(member.name))
    return tuple(sorted(visible, key=lambda member: member.name))


def _check_size(size: int, limit: int, role: str) -> None:
    if size > limit:
        raise LimitError(
            "unpacks_too_large",
            f"{role} decompresses to more than {limit:,} bytes, the limit for its compressed "
            "size. Provide it uncompressed.",
        )


def _check_count(count: int, role: str) -> None:
    if count > limits.ARCHIVE_MEMBERS:
        raise LimitError(
            "too_many_members",
            f"{role} contains more than {limits.ARCHIVE_MEMBERS:,} files, which is the limit. "
            "Remove unneeded files, or use a single-file format such as COCO JSON.",
        )
