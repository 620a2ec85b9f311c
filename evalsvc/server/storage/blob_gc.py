"""Garbage collection of blobs.

A blob prefix is an orphan until the row that references it is inserted, and after that row is
deleted. Its `since` column is the Unix time when writing started, or the negated time when the row
was deleted. Blobs outlive their row by a grace period, and while a backup holds a GC lock.
"""

import time
from collections.abc import Callable, Iterable

import sqlalchemy as sa

from evalsvc.errors import UnavailableError
from evalsvc.server.storage.database import Database
from evalsvc.server.storage.schema import gc_locks, orphans

_MARKED_FOR_DELETION = 0  # a sentinel in the `since` column


class ExpiredPrefixError(UnavailableError):
    """Garbage collection claimed a blob prefix while its blobs were being written."""


def register_orphan(database: Database, blob_prefix: str) -> None:
    """Record `blob_prefix` as an orphan, before its blobs are written."""
    database.execute_statement(orphans.insert().values(folder=blob_prefix, since=time.time()))


def list_orphans(database: Database, *, written_before: float, deleted_before: float) -> list[str]:
    """Return the prefixes of unfinished writes and deleted rows from before these Unix times."""
    query = sa.select(orphans).where(orphans.c.since.between(-deleted_before, written_before))
    return [row["folder"] for row in database.fetch_rows(query)]


def mark_for_deletion(database: Database, blob_prefix: str) -> bool:
    """Mark an orphaned `blob_prefix` for deletion, so that `attach_blobs` can no longer claim it.

    Returns False if a row references `blob_prefix`. Its blobs must then be kept.
    """
    return (
        database.execute_statement(
            orphans.update().filter_by(folder=blob_prefix).values(since=_MARKED_FOR_DELETION)
        )
        > 0
    )


def delete_orphan_row(database: Database, blob_prefix: str) -> None:
    """Remove `blob_prefix` from the orphans, after its blobs are deleted."""
    database.execute_statement(orphans.delete().filter_by(folder=blob_prefix))


def attach_blobs(
    database: Database,
    dataset: str,
    blob_prefix: str,
    *inserts: sa.Executable,
    before_commit: Callable[[sa.Connection], object] | None = None,
) -> bool:
    """Execute `inserts`, which add the rows that reference the orphaned `blob_prefix`.

    `before_commit` runs in the same transaction. Returns False if a constraint is violated. Raises
    `ExpiredPrefixError` if `blob_prefix` is already marked for deletion.
    """
    delete_orphan = (
        orphans.delete().filter_by(folder=blob_prefix).where(orphans.c.since > _MARKED_FOR_DELETION)
    )
    try:
        with database.lock_dataset(dataset) as connection:
            if not connection.execute(delete_orphan).rowcount:
                raise ExpiredPrefixError(
                    "store_unavailable",
                    f"Writing the blobs of {blob_prefix} timed out. Retry the request.",
                )
            for insert in inserts:
                connection.execute(insert)
            if before_commit is not None:
                before_commit(connection)
    except sa.exc.IntegrityError:
        return False
    return True


def mark_orphaned(connection: sa.Connection, blob_prefixes: Iterable[str | None]) -> list[str]:
    """Start the grace period of `blob_prefixes`, skipping None, and return the others."""
    orphaned = [blob_prefix for blob_prefix in blob_prefixes if blob_prefix]
    if orphaned:
        connection.execute(
            orphans.insert(), [{"folder": each, "since": -time.time()} for each in orphaned]
        )
    return orphaned


def delete_owner_rows(connection: sa.Connection, table: sa.Table, **columns: str) -> list[str]:
    """Delete the rows of `table` that match `columns`, and return their orphaned blob prefixes."""
    deletion = table.delete().filter_by(**columns).returning(table.c.folder)
    return mark_orphaned(connection, connection.scalars(deletion))


def acquire_gc_lock(database: Database, seconds: float) -> None:
    """Add a GC lock that expires after `seconds`."""
    database.execute_statement(gc_locks.insert().values(until=time.time() + seconds))


def release_gc_lock(database: Database) -> None:
    """Remove the GC lock that expires first, so that a concurrent backup stays protected."""
    database.execute_statement(gc_locks.delete().where(gc_locks.c.until <= time.time()))
    first = sa.select(gc_locks.c.number).order_by(gc_locks.c.until).limit(1).scalar_subquery()
    database.execute_statement(gc_locks.delete().where(gc_locks.c.number == first))


def has_gc_lock(database: Database) -> bool:
    """Return whether an unexpired GC lock exists."""
    return (
        database.fetch_first_row(sa.select(gc_locks).where(gc_locks.c.until > time.time()))
        is not None
    )
