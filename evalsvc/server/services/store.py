"""The service layer's interface to the database, the blob store and the cache."""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from evalsvc.errors import UnavailableError
from evalsvc.runtime.logs import log
from evalsvc.server.services.cache import SizeBoundedCache
from evalsvc.server.settings import Settings
from evalsvc.server.storage import blob_gc, ownership
from evalsvc.server.storage.blobs import BlobStore
from evalsvc.server.storage.catalog import DatasetCatalog
from evalsvc.server.storage.database import Database
from evalsvc.server.storage.gates import GateCatalog
from evalsvc.server.storage.runs import RunCatalog
lazy from evalsvc.server.storage.jobs import JobQueue  # needs the postgresql extra

_ORPHAN_GRACE_SECONDS = 3600  # another replica may still be writing a newer blob prefix
_DELETION_GRACE_SECONDS = 24 * 3600  # a backup in progress may still reference a deleted row
_JOB_RETENTION_SECONDS = 7 * 24 * 3600
_HEALTH_TIMEOUT_SECONDS = 5


class Store:
    """The database, blob store and cache that `settings` configures."""

    def __init__(self, settings: Settings, *, cache_bytes: int = 0, migrate: bool = True) -> None:
        """Open the store, or raise `UnavailableError`. Connects only if `migrate` is true."""
        data_directory = settings.data_dir
        database = settings.database_url
        blobs = settings.blob_url
        sqlite = sa.URL.create("sqlite", database=str(settings.sqlite_file))
        try:
            if database is None or blobs is None:
                with suppress(OSError):
                    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                if migrate:
                    _check_writable(data_directory)
            url = database.get_secret_value() if database else sqlite
            self.database = Database(url, migrate=migrate)
            self.blobs = BlobStore(blobs.get_secret_value() if blobs else data_directory / "blobs")
        except (OSError, sa.exc.DBAPIError) as error:
            detail = f"The store did not open: {getattr(error, 'orig', error)}"
            raise UnavailableError("store_unavailable", detail) from None
        self.catalog = DatasetCatalog(self.database)
        self.runs = RunCatalog(self.database)
        self.gates = GateCatalog(self.database)
        self.is_protected = settings.is_protected_branch
        self.cache = SizeBoundedCache(cache_bytes)
        self._health_executor = ThreadPoolExecutor(4)
        self.jobs: JobQueue | None = None
        if not self.database.is_sqlite:
            self.jobs = JobQueue(self.database, settings.max_jobs)
        if migrate:
            try:
                self._claim_blob_location()
            except UnavailableError as error:
                # After an outage, the health check and garbage collection repeat the claim.
                if error.code != "store_unavailable":
                    raise

    @cached_property
    def _database_id(self) -> str:
        return ownership.read_database_id(self.database)

    def _claim_blob_location(self) -> None:
        ownership.claim_blob_location(self.database, self._database_id, self.blobs)

    def check_health(self) -> None:
        """Raise `UnavailableError` if the database or blob store is unreachable or read-only.

        Returns or raises within `_HEALTH_TIMEOUT_SECONDS`. A full disk passes the check.
        """
        check = self._health_executor.submit(self._check_components)
        try:
            check.result(_HEALTH_TIMEOUT_SECONDS)
        except TimeoutError:
            check.cancel()
            raise UnavailableError(
                "store_unavailable",
                f"The database or the blob store did not respond in {_HEALTH_TIMEOUT_SECONDS} s.",
            ) from None

    def _check_components(self) -> None:
        self.catalog.list_datasets(after=None, count=1)
        self.blobs.check_access()
        self._claim_blob_location()
        if self.database.is_read_only():
            raise _make_read_only_error("database")
        if self.blobs.is_read_only():
            raise _make_read_only_error("blob directory")

    def save_blobs_and_row(
        self,
        kind: str,
        files: Mapping[str, bytes | memoryview],
        row: dict[str, Any],
        add_row: Callable[[dict[str, Any]], bool],
    ) -> str | None:
        """Write `files` and then call `add_row` with `row`, so that no row lacks its blobs.

        Returns the new blob prefix, which starts with `kind`, or None if `add_row` returned False.
        """
        if self.blobs.is_disk_full():
            self.collect_garbage()
        blob_prefix = f"{kind}/{secrets.token_hex(16)}"
        blob_gc.register_orphan(self.database, blob_prefix)
        try:
            self.blobs.write_blobs(blob_prefix, files)
            if add_row(row | {"folder": blob_prefix}):
                return blob_prefix
        except blob_gc.ExpiredPrefixError:
            self.blobs.delete_blobs(blob_prefix)  # its orphan row may be gone already
            raise
        except UnavailableError:
            raise  # deleting would time out too, so garbage collection does it
        except BaseException:
            self._delete_blobs([blob_prefix])
            raise
        self._delete_blobs([blob_prefix])
        return None

    def delete_rows_and_blobs(self, delete_rows: Callable[[], list[str]]) -> None:
        """Call `delete_rows`, and pass the blob prefixes that it returns to `delete_orphans`."""
        with self.database.use_disk_reserve():
            self.delete_orphans(delete_rows())

    def delete_orphans(self, blob_prefixes: list[str]) -> None:
        """Delete `blob_prefixes` if the disk is full. Otherwise garbage collection does, later."""
        if self.blobs.is_disk_full():
            with suppress(UnavailableError):  # garbage collection will retry
                self._claim_blob_location()
                self._delete_blobs(blob_prefixes)

    def _delete_blobs(self, blob_prefixes: list[str]) -> None:
        """Delete the blobs under each orphaned prefix, unless a GC lock is held. Logs failures."""
        for blob_prefix in blob_prefixes:
            try:
                # A commit can succeed and still report an error. Its blobs must be kept.
                if blob_gc.mark_for_deletion(
                    self.database, blob_prefix
                ) and not blob_gc.has_gc_lock(self.database):
                    self.blobs.delete_blobs(blob_prefix)
                    blob_gc.delete_orphan_row(self.database, blob_prefix)
            except Exception:
                log.exception(
                    "Could not delete blob prefix %s. Garbage collection will retry.", blob_prefix
                )

    def collect_garbage(self, *, skip_grace_period: bool = False) -> None:
        """Delete expired jobs, and the blobs of crashed writes and of deleted rows.

        The blobs of a deleted row have a grace period, unless `skip_grace_period` is set or the
        disk is full. Raises `UnavailableError` unless the blobs belong to this database.
        """
        self._claim_blob_location()
        now = time.time()
        is_immediate = skip_grace_period or self.blobs.is_disk_full()
        blob_prefixes = blob_gc.list_orphans(
            self.database,
            written_before=now - _ORPHAN_GRACE_SECONDS,
            deleted_before=now if is_immediate else now - _DELETION_GRACE_SECONDS,
        )
        with self.database.use_disk_reserve():
            self._delete_blobs(blob_prefixes)
        if self.jobs:
            self.jobs.delete_finished_jobs(now - _JOB_RETENTION_SECONDS)

    def acquire_gc_lock(self, seconds: float) -> None:
        """Suspend blob deletion for `seconds`, so that a backup is consistent."""
        with self.database.use_disk_reserve():
            blob_gc.acquire_gc_lock(self.database, seconds)

    def release_gc_lock(self) -> None:
        """Release one GC lock. If it was the last, delete the blobs of all deleted rows."""
        with self.database.use_disk_reserve():
            blob_gc.release_gc_lock(self.database)
        self.collect_garbage(skip_grace_period=not blob_gc.has_gc_lock(self.database))


def _make_read_only_error(component: str) -> UnavailableError:
    detail = f"The {component} is read-only. Check its mount and its permissions."
    return UnavailableError("read_only_store", detail)


def _check_writable(data_directory: Path) -> None:
    if not (os.access(data_directory, os.W_OK) and data_directory.is_dir()):
        raise OSError(
            f"cannot write in {data_directory}. Set EVALSVC_DATA_DIR to a writable directory."
        )
