"""A read-only scan of a store for corrupt and missing blobs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from evalsvc.errors import CorruptDataError, UnavailableError
from evalsvc.server.services.integrity import stored_files
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import Database, DatabaseRow

_FILES_BY_TABLE = {
    "versions": [stored_files.GROUND_TRUTH, stored_files.COLUMNS],
    "runs": [stored_files.REPORT, stored_files.PREDICTIONS],
    "photos": [stored_files.IMAGE_FILE],
    "jobs": [stored_files.UPLOAD],
}
_REQUIRED_COLUMNS = {
    *("folder", "checksums", "id", "name", "dataset", "title"),
    *("version", "options", "reader_revision", "summary", "fingerprint"),
}


class BlobCheckResult(NamedTuple):
    """A blob's path, and the error message if it is corrupt or missing."""

    blob: str
    error_message: str | None


def check_blobs(store: Store) -> Iterator[BlobCheckResult]:
    """Yield a result for each blob that a row references.

    The tables are reflected and not migrated, so that an older release's backup can be checked.
    """
    tables = store.database.reflect_tables()
    for table_name, names in _FILES_BY_TABLE.items():
        if (table := tables.get(table_name)) is None:
            continue
        for owner in _list_owner_rows(store.database, table):
            for name in names:
                if name == stored_files.COLUMNS and not owner.get("checksums"):
                    continue  # the version is not converted yet
                error_message = _find_blob_error(store, owner, name)
                if error_message and not store.database.find_row(table, folder=owner["folder"]):
                    continue  # deleted or replaced during the scan
                yield BlobCheckResult(f"{owner['folder']}/{name}", error_message)


def _list_owner_rows(database: Database, table: sa.Table) -> Sequence[DatabaseRow]:
    columns = [column for column in table.c if column.name in _REQUIRED_COLUMNS]
    return database.fetch_rows(sa.select(*columns).where(table.c.folder.is_not(None)))


def _find_blob_error(store: Store, owner: DatabaseRow, name: str) -> str | None:
    try:
        stored_files.read_verified_file(store.blobs, owner, name)
    except CorruptDataError:
        return f"is corrupt. {stored_files.format_recovery_hint(owner, name)}."
    except UnavailableError as error:
        if error.code != "missing_blob":
            raise
        return f"is missing. {stored_files.format_recovery_hint(owner, name)}."
    return None
