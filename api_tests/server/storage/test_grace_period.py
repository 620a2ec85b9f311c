"""The blobs of deleted data are kept for a day, unless the disk is full."""

import time

import pytest

from api_tests.support.scenes import load_example
from api_tests.support.stores import list_blob_prefixes, push_content
from evalsvc.server.services import datasets
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.storage import blobs

GROUND_TRUTH = load_example()[0]


@pytest.fixture
def local_store(tmp_path, monkeypatch):
    """Return a store with the blobs of one deleted dataset."""
    monkeypatch.setattr(blobs, "_MIN_FREE_BYTES", 0)
    store = Store(Settings(data_dir=tmp_path))
    push_content(store, GROUND_TRUTH)
    datasets.delete_dataset(store, "val", with_runs=True)
    return store


@pytest.mark.parametrize(("elapsed_hours", "expected_count"), [(0, 1), (23, 1), (25, 0)])
def test_blobs_are_collected_after_a_day(local_store, monkeypatch, elapsed_hours, expected_count):
    later = time.time() + elapsed_hours * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    local_store.collect_garbage()
    assert len(list_blob_prefixes(local_store)) == expected_count


def test_write_to_full_disk_first_frees_retained_blobs(local_store, monkeypatch):
    monkeypatch.setattr(blobs, "_MIN_FREE_BYTES", 2**63)
    push_content(local_store, GROUND_TRUTH)
    assert list_blob_prefixes(local_store) == {local_store.catalog.get_version("val")["folder"]}


def test_hold_keeps_blobs_on_full_disk_until_release(local_store, monkeypatch):
    local_store.acquire_gc_lock(seconds=1000)
    monkeypatch.setattr(blobs, "_MIN_FREE_BYTES", 2**63)
    local_store.collect_garbage()
    assert len(list_blob_prefixes(local_store)) == 1
    local_store.release_gc_lock()
    assert list_blob_prefixes(local_store) == set()
