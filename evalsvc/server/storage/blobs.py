"""Stores files that are too large for the database in a directory or an object store."""

import os
import posixpath
import shutil
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, from_url

from evalsvc.errors import InputError, StorageError, UnavailableError

if sys.platform == "darwin":
    import fcntl

# A longer request timeout than obstore's default, and a shorter retry timeout: callers retry too.
_REQUEST_TIMEOUT = timedelta(minutes=5)
_RETRY_TIMEOUT = timedelta(seconds=5)
# The maximum time without response data. It includes sending the request, so a large blob is
# uploaded in parts of 5 MiB, few at a time.
_READ_TIMEOUT = timedelta(seconds=15)
_CONCURRENT_PART_COUNT = 2
_MIN_FREE_BYTES = 2 * 1024**3  # the default size limit of a request


class BlobStore:
    """Blobs grouped by prefix. Each prefix is written once and deleted as a unit."""

    def __init__(self, location: Path | str) -> None:
        self._store: ObjectStore
        if isinstance(location, str):
            self._store = _open_object_store(location)
        else:
            self._store = LocalStore(location, mkdir=True)
        self._root = self._store.prefix if isinstance(self._store, LocalStore) else None
        # The name depends on the location, so a copy of the blobs elsewhere has no owner.
        address = self._root.resolve() if self._root else str(location).rstrip("/")
        self.owner_marker_name = f"owner-{zlib.crc32(os.fsencode(address)):08x}"

    def write_blobs(self, blob_prefix: str, files: Mapping[str, bytes | memoryview]) -> None:
        """Write `files`, by name, under `blob_prefix`, and return once they are durable.

        Raises `StorageError` if a local write fails, and `UnavailableError` for an object store.
        """
        try:
            for name, content in files.items():
                self._store.put(
                    posixpath.join(blob_prefix, name),
                    content,
                    use_multipart=None if self._root is None else False,
                    max_concurrency=_CONCURRENT_PART_COUNT,
                )
            if self._root is not None:  # obstore renames atomically, but never syncs
                path = self._root / blob_prefix
                for each in (*(path / name for name in files), path, path.parent, self._root):
                    _fsync_path(each)
        except (BaseError, OSError) as error:
            if self._root is None:
                raise _make_unavailable_error() from error
            raise StorageError(
                "storage_failed",
                f"Nothing was stored, because writing {blob_prefix} to the blob directory failed. "
                "Check whether its disk is full or read-only.",
            ) from error

    def read_blob(self, blob_prefix: str, name: str) -> memoryview:
        """Return the blob `name`. Raises `UnavailableError` if it is missing or unreadable."""
        try:
            response = self._store.get(f"{blob_prefix}/{name}")
            return memoryview(response.bytes())
        except FileNotFoundError as error:
            raise UnavailableError(
                "missing_blob",
                f"{blob_prefix}/{name} is not in the blob store. Unless it has just been deleted, "
                "check that every replica and worker has the same EVALSVC_BLOB_URL.",
            ) from error
        except (BaseError, OSError) as error:
            raise _make_unavailable_error() from error

    def read_owner_marker(self) -> str:
        """Return the id of the database that owns this location, or "" if there is none."""
        try:
            return bytes(self._store.get(self.owner_marker_name).bytes()).decode(errors="replace")
        except FileNotFoundError:
            return ""
        except (BaseError, OSError) as error:
            raise _make_unavailable_error() from error

    def list_prefixes(self, kind: str) -> set[str]:
        """Return the blob prefixes that start with `kind`."""
        try:
            return set(self._store.list_with_delimiter(kind)["common_prefixes"])
        except (BaseError, OSError) as error:
            raise _make_unavailable_error() from error

    def check_access(self) -> None:
        """Raise `UnavailableError` if the store is unreachable or denies access."""
        try:
            if self._root is None:
                self._store.list("nothing").collect()
            else:
                self._root.stat()
        except (BaseError, OSError) as error:
            raise _make_unavailable_error() from error

    def is_read_only(self) -> bool:
        """Return whether a local store is read-only. An object store cannot be queried for this."""
        if self._root is None:
            return False
        return not all(os.access(path, os.W_OK) for path in (self._root, *self._root.glob("*/")))

    def is_disk_full(self) -> bool:
        """Return whether a local store is low on space. An object store cannot be queried."""
        with suppress(OSError):
            return self._root is not None and shutil.disk_usage(self._root).free < _MIN_FREE_BYTES
        return False

    def delete_blobs(self, blob_prefix: str) -> None:
        """Delete all blobs under `blob_prefix`."""
        if self._root is None:
            self._store.delete([each["path"] for each in self._store.list(blob_prefix).collect()])
        elif (self._root / blob_prefix).exists():
            shutil.rmtree(self._root / blob_prefix)  # includes partial files, which obstore hides


def _open_object_store(url: str) -> ObjectStore:
    try:
        if url.startswith("file://"):
            return LocalStore.from_url(url, mkdir=True)
        if url.startswith("s3://"):
            return from_url(
                url,
                # Plain HTTP is used only where AWS_ENDPOINT_URL asks for it.
                client_options={
                    "timeout": _REQUEST_TIMEOUT,
                    "read_timeout": _READ_TIMEOUT,
                    "allow_http": True,
                },
                retry_config={"max_retries": 3, "retry_timeout": _RETRY_TIMEOUT},
            )
    except (BaseError, ValueError) as error:
        raise InputError("invalid_setting", f"EVALSVC_BLOB_URL: {error}".split("\n")[0]) from None
    detail = "EVALSVC_BLOB_URL must have the form s3://bucket/prefix or file:///directory."
    raise InputError("invalid_setting", detail)


def _make_unavailable_error() -> UnavailableError:
    return UnavailableError(
        "store_unavailable",
        "The blob store is unreachable or denied access. "
        "Check EVALSVC_BLOB_URL and its credentials.",
    )


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # its fsync does not flush the drive's cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
