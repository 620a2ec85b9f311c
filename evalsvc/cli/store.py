"""`evalsvc store`: commands that open the store itself, with the service's settings."""

from typing import Annotated

import typer

from evalsvc.cli.exit_codes import CheckFailedError
from evalsvc.errors import InputError, format_count
lazy from evalsvc.server.services.integrity.store_check import check_blobs
lazy from evalsvc.server.services.store import Store
lazy from evalsvc.server.services.version_files import convert_versions
lazy from evalsvc.server.settings import read_settings

commands = typer.Typer(
    no_args_is_help=True,
    help="Maintain the store. Requires the service's settings, but no running service.",
)


@commands.command("check")
def check_store() -> None:
    """List the stored files that are corrupt or missing, and exit with 1 if there are any."""
    store = _open_store()
    store.database.check_integrity()
    file_count = 0
    problem_count = 0
    for blob, problem in check_blobs(store):
        file_count += 1
        if problem:
            problem_count += 1
            typer.echo(f"{blob} {problem}")
    typer.echo(f"Checked {format_count(file_count, 'file')}: {problem_count:,} corrupt or missing.")
    if problem_count:
        raise CheckFailedError


@commands.command("convert")
def convert_store() -> None:
    """Store the parsed columns of all versions from 0.2.0 or earlier. Exit with 1 if any fails."""
    store = _open_store()
    if "labels_hash" not in store.database.reflect_tables()["versions"].c:
        detail = "The store has the schema of an earlier release. Start `evalsvc serve` first."
        raise InputError("older_store", detail)
    results = list(convert_versions(store))
    problems = list(filter(None, results))
    for problem in problems:
        typer.echo(problem)
    converted = format_count(len(results) - len(problems), "version")
    typer.echo(f"Converted {converted}; {len(problems):,} failed.")
    if problems:
        raise CheckFailedError


@commands.command("hold")
def acquire_gc_lock(
    hours: Annotated[float, typer.Option(min=0, help="Hours until the hold expires.")] = 24,
) -> None:
    """Suspend the deletion of blobs, even on a full disk. Run this before a backup."""
    _open_store_with_gc_locks().acquire_gc_lock(seconds=hours * 3600)


@commands.command("release")
def release_gc_lock() -> None:
    """End a hold and delete the blobs of all deleted data. Run this after a backup."""
    _open_store_with_gc_locks().release_gc_lock()


def _open_store() -> Store:
    """Open the store without migrating it, since an older release may still be serving it."""
    settings = read_settings()
    detail = "There is no store here. Set EVALSVC_DATA_DIR or EVALSVC_DATABASE_URL as for `serve`."
    if settings.database_url is None and not settings.sqlite_file.exists():
        raise InputError("invalid_setting", detail)
    store = Store(settings, migrate=False)
    if "versions" not in store.database.reflect_tables():
        raise InputError("invalid_setting", detail)
    return store


def _open_store_with_gc_locks() -> Store:
    store = _open_store()
    if "holds" not in store.database.reflect_tables():
        detail = (
            "The store has the schema of evalsvc 0.1.0, which has no holds. "
            "Back it up while no deletions are running."
        )
        raise InputError("older_store", detail)
    return store
