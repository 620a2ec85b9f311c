"""Database connections, migrations and transactions, for SQLite and PostgreSQL."""

import os
import shutil
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from evalsvc.errors import CorruptDataError, InputError, StorageError, UnavailableError
from evalsvc.server.storage.schema import metadata
lazy from evalsvc.server.storage.postgres_connection import MonitoredConnection

DatabaseRow = sa.RowMapping

_RESERVE_BYTES = 8 * 1024**2  # twice the size of SQLite's write-ahead log at a checkpoint
_DISK_FULL_CODES = ("53100", "SQLITE_FULL", "SQLITE_IOERR")
_CORRUPTION_CODES = ("XX001", "XX002", "SQLITE_CORRUPT", "SQLITE_NOTADB")
_READ_ONLY_CODES = ("25006", "SQLITE_READONLY")
_CONNECTION_ERRORS = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.InternalError,
    sa.exc.TimeoutError,
)
# The timeout releases the lock if the replica that holds it hangs or is disconnected.
_ADVISORY_LOCK = sa.text(
    "SELECT set_config('idle_in_transaction_session_timeout', :timeout, true),"
    " pg_advisory_xact_lock(:key)"
)
_LOCK_TIMEOUT = "30s"
# No prepared statements: behind PgBouncer, each transaction may get another connection.
DRIVER_OPTIONS = {"prepare_threshold": None}


class DiskReserve:
    """A file that reserves disk space, because SQLite must write before it can delete."""

    def __init__(self, database_file: Path) -> None:
        self._file = database_file.with_name(f"{database_file.name}-reserve")
        self._mutex = threading.RLock()

    @contextmanager
    def release_temporarily(self) -> Iterator[None]:
        """Delete the reserve file if the disk is full. On exit, refill it as far as possible."""
        with self._mutex:
            with suppress(OSError):
                if shutil.disk_usage(self._file.parent).free < _RESERVE_BYTES:
                    self._file.unlink()
            try:
                yield
            finally:
                with suppress(OSError), self._file.open("ab", buffering=0) as file:
                    # Random bytes, because a file system may compress.
                    file.write(os.urandom(max(_RESERVE_BYTES - file.tell(), 0)))


class Database:
    """The database at `url`. With `migrate`, it is upgraded to the latest schema on opening."""

    def __init__(self, url: str | sa.URL, *, migrate: bool = True) -> None:
        self.engine = _create_engine(url)
        self.is_sqlite = self.engine.name == "sqlite"
        self.file = Path(self.engine.url.database or "") if self.is_sqlite else None
        self._reserve = DiskReserve(self.file) if self.file else None
        if migrate:
            with self.use_disk_reserve():  # or a full disk would keep the service from starting
                self._run_migrations()

    def use_disk_reserve(self) -> AbstractContextManager[None]:
        """Return a context manager in which small writes succeed even if the disk is full."""
        return self._reserve.release_temporarily() if self._reserve else nullcontext()

    def is_read_only(self) -> bool:
        """Return whether the PostgreSQL server or the SQLite file is read-only."""
        if self.file is None:
            [row] = self.fetch_rows(sa.text("SHOW transaction_read_only"))
            return bool(row["transaction_read_only"] == "on")
        return not all(os.access(path, os.W_OK) for path in (self.file, self.file.parent))

    def check_integrity(self) -> None:
        """Raise `CorruptDataError` if SQLite is corrupt. PostgreSQL checks pages on each read."""
        if self.is_sqlite:
            [row] = self.fetch_rows(sa.text("PRAGMA integrity_check(1)"))
            if row["integrity_check"] != "ok":
                raise _make_corrupt_database_error()

    def reflect_tables(self) -> Mapping[str, sa.Table]:
        """Return evalsvc's tables by name, with the columns that the database currently has."""
        reflected = sa.MetaData()
        with self.begin_transaction() as connection:
            reflected.reflect(connection, only=lambda name, _: name in metadata.tables)
        return reflected.tables

    @contextmanager
    def begin_transaction(self) -> Iterator[sa.Connection]:
        """Yield a connection in a transaction, and translate driver errors to `EvalsvcError`."""
        try:
            with self.engine.begin() as connection:
                yield connection
        except sa.exc.DataError:
            raise InputError(
                "invalid_name",
                "A name contains a NUL character, which the database cannot store. Remove it.",
            ) from None
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            reason = getattr(error, "orig", None)
            code = getattr(reason, "sqlstate", None) or getattr(reason, "sqlite_errorname", "")
            if code.startswith(_DISK_FULL_CODES):
                detail = (
                    f"Nothing was stored, because a database write failed with {code}. "
                    "Check whether its disk is full."
                )
                raise StorageError("storage_failed", detail) from error
            if code.startswith(_READ_ONLY_CODES):
                detail = (
                    "Nothing was stored, because the database is read-only. "
                    "Check its permissions and EVALSVC_DATABASE_URL."
                )
                raise StorageError("storage_failed", detail) from error
            if code.startswith(_CORRUPTION_CODES):
                raise _make_corrupt_database_error() from error
            if not isinstance(error, _CONNECTION_ERRORS):
                raise
            raise UnavailableError(
                "store_unavailable",
                "The database is unavailable. Retry, or check EVALSVC_DATABASE_URL.",
            ) from error

    @contextmanager
    def lock_dataset(self, dataset: str) -> Iterator[sa.Connection]:
        """Yield a transaction that excludes all other writes to `dataset`, on every replica.

        It locks the name, since a row lock cannot cover concurrently inserted or deleted rows.
        """
        with self.begin_transaction() as connection:
            self._acquire_lock(connection, dataset)
            yield connection

    def fetch_rows(self, query: sa.Executable, **values: Any) -> Sequence[DatabaseRow]:
        """Return all rows of `query`, with `values` as its bound parameters."""
        with self.begin_transaction() as connection:
            return connection.execute(query, values).mappings().all()

    def fetch_first_row(self, query: sa.Executable, **values: Any) -> DatabaseRow | None:
        """Return the first row of `query`, or None."""
        return next(iter(self.fetch_rows(query, **values)), None)

    def find_row(self, table: sa.Table, **columns: str | int) -> DatabaseRow | None:
        """Return a row of `table` whose values equal `columns`, or None."""
        if any("\0" in str(value) for value in columns.values()):
            return None  # PostgreSQL rejects a NUL in a query parameter
        return self.fetch_first_row(sa.select(table).filter_by(**columns))

    def execute_statement(self, statement: sa.Executable) -> int:
        """Execute `statement` and return the number of affected rows."""
        with self.begin_transaction() as connection:
            return connection.execute(statement).rowcount

    def _acquire_lock(self, connection: sa.Connection, name: str) -> None:
        if self.is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(
                _ADVISORY_LOCK, {"key": zlib.crc32(name.encode()), "timeout": _LOCK_TIMEOUT}
            )

    def _run_migrations(self) -> None:
        config = Config()
        scripts = Path(__file__).with_name("migrations")
        config.set_main_option("script_location", str(scripts).replace("%", "%%"))
        with self.engine.begin() as connection:
            # One transaction and one process at a time, so that no migration is partially visible.
            self._acquire_lock(connection, "the tables")
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                detail = f"The store was written by a newer evalsvc ({error}). Upgrade to open it."
                raise UnavailableError("newer_store", detail) from None


def _create_engine(database_url: str | sa.URL) -> sa.Engine:
    try:
        url = sa.make_url(database_url)
    except sa.exc.ArgumentError, ValueError:
        raise _make_invalid_url_error(
            "is not a URL such as postgresql://user:password@host/name"
        ) from None
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise _make_invalid_url_error("must name a file, as in sqlite:///evalsvc.sqlite")
        engine = sa.create_engine(url, max_overflow=40, hide_parameters=True)
        sa.event.listen(engine, "connect", _configure_sqlite)
        return engine
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise _make_invalid_url_error("must start with postgresql:// or sqlite://")
    if not find_spec("procrastinate"):
        raise _make_invalid_url_error(
            'is a PostgreSQL URL, which requires: pip install ".[postgresql]"'
        )
    # Without these, an unreachable database would block requests for minutes.
    connection_timeouts = {
        "connect_timeout": "5",
        "tcp_user_timeout": "30000",
        "keepalives_idle": "10",
        "keepalives_interval": "5",
    }
    url = url.set(drivername="postgresql+psycopg", query=connection_timeouts | dict(url.query))
    # Under a stricter level, a transaction that had waited for a lock would read a stale snapshot.
    engine = sa.create_engine(
        url,
        isolation_level="READ COMMITTED",
        pool_pre_ping=True,
        hide_parameters=True,
        connect_args=DRIVER_OPTIONS,
    )
    sa.event.listen(
        engine,
        "do_connect",
        lambda _dialect, _record, args, kwargs: MonitoredConnection.connect(*args, **kwargs),
    )
    return engine


def _make_corrupt_database_error() -> CorruptDataError:
    return CorruptDataError(
        "damaged_database", "The database is corrupt. Restore it from a backup."
    )


def _make_invalid_url_error(reason: str) -> InputError:
    return InputError("invalid_setting", f"EVALSVC_DATABASE_URL {reason}.")


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    for setting in ("busy_timeout=60000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=1"):
        connection.execute(f"PRAGMA {setting}")
    connection.execute("PRAGMA fullfsync=1")  # on macOS, fsync does not flush the drive's cache
