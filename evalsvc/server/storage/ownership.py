"""The marker file that binds a blob location to one database."""

from contextlib import suppress

import sqlalchemy as sa

from evalsvc.errors import StorageError, UnavailableError
from evalsvc.server.storage.blobs import BlobStore
from evalsvc.server.storage.database import Database
from evalsvc.server.storage.schema import orphans, store_identity, versions


def read_database_id(database: Database) -> str:
    """Return an id that a restored copy does not share, or "" for an earlier release's schema."""
    with database.begin_transaction() as connection:
        if not sa.inspect(connection).has_table(store_identity.name):
            return ""
        store_id = connection.scalar(sa.select(store_identity.c.id))
        if database.file:
            return f"{store_id} {database.file.resolve()}"
        oid = sa.text("SELECT oid FROM pg_database WHERE datname = current_database()")
        return f"{store_id} {connection.scalar(oid)}"


def claim_blob_location(database: Database, database_id: str, blobs: BlobStore) -> None:
    """Write `database_id` to a missing marker. Raises `UnavailableError` for another's location."""
    owner_id = blobs.read_owner_marker()
    if owner_id and owner_id == database_id:
        return
    # List before querying: a replica that is writing adds the row before the blobs.
    if owner_id or (
        (stored := blobs.list_prefixes("datasets")) and not stored & _list_known_prefixes(database)
    ):
        raise UnavailableError(
            "foreign_blobs",
            "The blob location belongs to another database. Set EVALSVC_DATABASE_URL to that "
            "database, or EVALSVC_BLOB_URL to an empty location. If this database is a restored "
            "or moved copy that replaces it, stop the original's processes and delete "
            f"{blobs.owner_marker_name} from the location.",
        )
    if database_id:
        with suppress(StorageError):  # a full or read-only disk must not prevent start-up
            blobs.write_blobs("", {blobs.owner_marker_name: database_id.encode()})


def _list_known_prefixes(database: Database) -> set[str]:
    query = sa.union(sa.select(versions.c.folder), sa.select(orphans.c.folder))
    return {row["folder"] for row in database.fetch_rows(query)}
