"""Queries on datasets and image files. Each exists once its row is committed."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from evalsvc.errors import ConflictError, NotFoundError, format_count, quote_value
from evalsvc.server.storage.blob_gc import attach_blobs, delete_owner_rows, mark_orphaned
from evalsvc.server.storage.database import Database, DatabaseRow
from evalsvc.server.storage.schema import datasets, image_files, jobs, orphans, runs, versions

_CURRENT_VERSIONS = sa.select(versions).join(
    datasets, (datasets.c.name == versions.c.name) & (datasets.c.version == versions.c.version)
)
_CURRENT_VERSION_BY_NAME = _CURRENT_VERSIONS.where(datasets.c.name == sa.bindparam("name"))


class DatasetCatalog:
    """Reads and writes the rows of datasets, versions and image files."""

    def __init__(self, database: Database) -> None:
        self._database = database

    # Datasets

    def get_version(self, name: str, version: str | None = None) -> DatabaseRow:
        """Return the row of `version`, by default the current one, or raise `NotFoundError`."""
        if version:
            row = self.find_version(name, version)
        else:
            row = self._database.fetch_first_row(_CURRENT_VERSION_BY_NAME, name=name)
        if row:
            return row
        version_text = f"version {quote_value(version)} of a " if version else ""
        raise NotFoundError(
            "unknown_dataset",
            f"There is no {version_text}dataset {quote_value(name)}. Check the name, or push it "
            "first.",
        )

    def find_version(self, name: str, version: str) -> DatabaseRow | None:
        """Return the row of `version` of the dataset `name`, or None."""
        return self._database.find_row(versions, name=name, version=version)

    def list_versions(self, name: str) -> Sequence[DatabaseRow]:
        """Return the version rows of the dataset `name`, oldest first."""
        return self._database.fetch_rows(
            sa.select(versions).filter_by(name=name).order_by(versions.c.created_at)
        )

    def list_unconverted_versions(self) -> Sequence[DatabaseRow]:
        """Return the rows of all versions that have no stored columns."""
        return self._database.fetch_rows(sa.select(versions).filter_by(labels_hash=None))

    def list_datasets(self, after: str | None, count: int) -> Sequence[DatabaseRow]:
        """Return the current version rows of up to `count` datasets whose names follow `after`."""
        query = _CURRENT_VERSIONS.where(datasets.c.name > (after or "")).order_by(datasets.c.name)
        return self._database.fetch_rows(query.limit(count))

    def set_current_version(self, name: str, version: str) -> DatabaseRow | None:
        """Make `version` current and return its row, or return None if it is not stored."""
        query = sa.select(versions).filter_by(name=name, version=version)
        with self._database.lock_dataset(name) as connection:
            if stored := connection.execute(query).mappings().first():
                connection.execute(datasets.update().filter_by(name=name).values(version=version))
        return stored

    def add_version(self, values: dict[str, Any]) -> bool:
        """Insert a version as the current one. Returns False if a concurrent request added it."""
        dialect: Any = sqlite if self._database.is_sqlite else postgresql
        current = dialect.insert(datasets).values(name=values["name"], version=values["version"])
        current = current.on_conflict_do_update(
            index_elements=["name"], set_={"version": values["version"]}
        )
        insert = versions.insert().values(values)
        return attach_blobs(self._database, values["name"], values["folder"], current, insert)

    def replace_version_blobs(self, version: DatabaseRow, values: dict[str, Any]) -> bool:
        """Update the `version` row with `values`, and orphan its previous blob prefix.

        Returns False, and orphans the prefix in `values`, if a concurrent request has deleted the
        version or replaced its blobs.
        """
        name = version["name"]
        update = versions.update().filter_by(name=name, folder=version["folder"]).values(values)
        is_replaced = False

        def swap_prefixes(connection: sa.Connection) -> None:
            nonlocal is_replaced
            is_replaced = connection.execute(update).rowcount > 0
            mark_orphaned(connection, [version["folder"] if is_replaced else values["folder"]])

        attach_blobs(self._database, name, values["folder"], before_commit=swap_prefixes)
        return is_replaced

    def delete_dataset(self, name: str, *, with_runs: bool) -> list[str]:
        """Delete the dataset `name` and return the orphaned blob prefixes.

        Raises `ConflictError` if it has runs or unfinished jobs, unless `with_runs`.
        """
        with self._database.lock_dataset(name) as connection:
            blob_prefixes = delete_owner_rows(
                connection, jobs, dataset=name
            )  # only unfinished jobs
            blob_prefixes += delete_owner_rows(connection, runs, dataset=name)
            if blob_prefixes and not with_runs:
                raise ConflictError(
                    "dataset_has_runs",
                    f"Dataset {quote_value(name)} has {format_count(len(blob_prefixes), 'run')}, "
                    "stored or queued. Set with_runs=true to delete them with the dataset.",
                    fix={"with_runs": True},
                )
            blob_prefixes += delete_owner_rows(connection, versions, name=name)
            blob_prefixes += delete_owner_rows(connection, image_files, dataset=name)
            connection.execute(datasets.delete().filter_by(name=name))
        return blob_prefixes

    # Image files

    def find_image_file(self, dataset: str, display_name: str) -> DatabaseRow | None:
        """Return the row of the image file `display_name`, or None."""
        return self._database.find_row(image_files, dataset=dataset, title=display_name)

    def list_image_files(self, dataset: str, display_names: Sequence[str]) -> Sequence[DatabaseRow]:
        """Return the rows of the stored image files among `display_names`."""
        storable = [display_name for display_name in display_names if "\0" not in display_name]
        query = sa.select(image_files).where(
            image_files.c.dataset == dataset, image_files.c.title.in_(storable)
        )
        return self._database.fetch_rows(query)

    def add_image_file(self, values: dict[str, Any]) -> bool:
        """Insert an image file row, and orphan the blob of any row that it replaces.

        Returns False if its dataset was deleted concurrently.
        """
        is_same_image = (image_files.c.dataset == values["dataset"]) & (
            image_files.c.title == values["title"]
        )
        replaced = sa.select(image_files.c.folder, sa.literal(0)).where(is_same_image)
        orphan_replaced = orphans.insert().from_select(["folder", "since"], replaced)
        return attach_blobs(
            self._database,
            values["dataset"],
            values["folder"],
            orphan_replaced,
            image_files.delete().where(is_same_image),
            image_files.insert().values(values),
        )
