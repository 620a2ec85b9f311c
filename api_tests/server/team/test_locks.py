"""Concurrent writes to one dataset, interleaved deterministically at a chosen SQL statement."""

import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import sqlalchemy as sa
from PIL import Image

from api_tests.support.scenes import load_example
from api_tests.support.service import to_bytes, wait_until
from evalsvc.errors import NotFoundError, UnavailableError
from evalsvc.schemas.runs import PushOptions, RunOptions
from evalsvc.server.services import datasets, image_files, runs
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.storage import database

GROUND_TRUTH, PREDICTIONS = (memoryview(to_bytes(each)) for each in load_example())
IMAGE_FILE_NAME = "street_001.jpg"


@pytest.fixture
def stores(postgres, tmp_path):
    """Two Store instances on one database, as in two replicas."""
    settings = Settings(data_dir=tmp_path, database_url=postgres.create_database())
    opened = [Store(settings) for _ in range(2)]
    yield opened
    for store in opened:
        store.database.engine.dispose()


def push_and_submit_run(store):
    datasets.push_dataset_version(store, "val", GROUND_TRUTH, PushOptions())
    return runs.record_run(store, "val", PREDICTIONS, RunOptions(), None)


def make_png(gray_level):
    Image.new("L", (4, 4), gray_level).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def upload_image(store, gray_level):
    image_files.add_image_file(store, "val", IMAGE_FILE_NAME, memoryview(make_png(gray_level)))


def has_blocked_session(store):
    query = "SELECT wait_event_type FROM pg_stat_activity WHERE datname = current_database()"
    return any(
        row["wait_event_type"] == "Lock" for row in store.database.fetch_rows(sa.text(query))
    )


@contextmanager
def interleave_writes(paused_store, other_store, concurrent_write, first_step):
    """From `first_step` on, run `concurrent_write` before each statement of `paused_store`.

    Each call runs until it completes or blocks on a lock. Yields the list of their futures.
    """
    steps, futures = itertools.count(), []

    def run_concurrent_write(*_):
        if next(steps) >= first_step and all(each.done() for each in futures):
            futures.append(pool.submit(concurrent_write, other_store))
            wait_until(lambda: futures[-1].done() or has_blocked_session(other_store))

    with ThreadPoolExecutor(1) as pool:
        sa.event.listen(paused_store.database.engine, "before_cursor_execute", run_concurrent_write)
        try:
            yield futures
        finally:
            sa.event.remove(
                paused_store.database.engine, "before_cursor_execute", run_concurrent_write
            )


@pytest.mark.parametrize("is_already_deleted", [False, True])
def test_push_and_submit_are_serialized_with_delete(stores, is_already_deleted):
    paused_store, other_store = stores
    for step in itertools.count():
        push_and_submit_run(other_store)
        if is_already_deleted:  # a concurrent delete ran first, so there is no row to lock
            datasets.delete_dataset(other_store, "val", with_runs=True)
        with interleave_writes(paused_store, other_store, push_and_submit_run, step) as futures:
            paused_store.catalog.delete_dataset("val", with_runs=True)
        if not futures:
            break
        remaining_ids = [
            row["id"] for row in other_store.database.fetch_rows(sa.text("SELECT id FROM runs"))
        ]
        assert remaining_ids == [futures[-1].result().id]
    assert step > 3


def test_last_concurrent_image_upload_wins(stores):
    paused_store, other_store = stores
    datasets.push_dataset_version(other_store, "val", GROUND_TRUTH, PushOptions())
    for step in itertools.count():
        with interleave_writes(
            paused_store, other_store, partial(upload_image, gray_level=step), step
        ) as futures:
            upload_image(paused_store, gray_level=255)
        if not futures:
            break
        assert [future.exception() for future in futures] == [None] * len(futures)
        assert image_files.read_image_file(other_store, "val", IMAGE_FILE_NAME)[0] == make_png(step)
    assert step > 3


def test_image_upload_fails_if_dataset_is_deleted_concurrently(stores, monkeypatch):
    paused_store, other_store = stores
    datasets.push_dataset_version(other_store, "val", GROUND_TRUTH, PushOptions())
    monkeypatch.setattr(
        paused_store.blobs,
        "write_blobs",
        lambda *_: datasets.delete_dataset(other_store, "val", with_runs=True),
    )
    with pytest.raises(NotFoundError, match="just been deleted"):
        upload_image(paused_store, gray_level=0)


def test_write_lock_does_not_block_other_datasets(stores):
    paused_store, other_store = stores
    with paused_store.database.lock_dataset("test") as connection:
        assert other_store.runs.get_run(push_and_submit_run(other_store).id)
        assert connection.scalar(sa.select(1))  # the lock has not timed out


def test_lock_of_hung_replica_times_out(stores, monkeypatch):
    hanging, other_store = stores
    with ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(database, "_LOCK_TIMEOUT", "100ms")
            stack.enter_context(hanging.database.lock_dataset("val"))
        assert other_store.runs.get_run(push_and_submit_run(other_store).id)
        with pytest.raises(UnavailableError):
            stack.close()
