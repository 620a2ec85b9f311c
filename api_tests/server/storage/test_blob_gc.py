"""No order of writes and deletions leaves a blob that garbage collection cannot find."""

import gc
import sys

import pytest

from api_tests.support.scenes import load_example
from api_tests.support.service import to_bytes
from api_tests.support.stores import flip_bit, list_blob_prefixes, push_content, run_before_call
from evalsvc.errors import UnavailableError
from evalsvc.schemas.runs import RunOptions
from evalsvc.server.services import datasets, runs
from evalsvc.server.services import store as store_module
from evalsvc.server.settings import Settings

GROUND_TRUTH = load_example()[0]
PREDICTIONS = memoryview(to_bytes(load_example()[1]))


@pytest.fixture
def local_store(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_ORPHAN_GRACE_SECONDS", 0)
    store = store_module.Store(Settings(data_dir=tmp_path))
    push_content(store, GROUND_TRUTH)
    return store


@pytest.mark.parametrize("method", ["read_blob", "write_blobs"])
def test_repair_during_deletion_leaves_no_blobs(local_store, tmp_path, method):
    flip_bit(next(tmp_path.glob("blobs/*/*/ground_truth")))
    run_before_call(
        local_store.blobs,
        method,
        lambda: datasets.delete_dataset(local_store, "val", with_runs=True),
    )
    push_content(local_store, GROUND_TRUTH)
    local_store.collect_garbage(skip_grace_period=True)
    assert list_blob_prefixes(local_store) == {local_store.catalog.get_version("val")["folder"]}


def test_write_that_outlasts_the_grace_period_leaves_no_blobs(local_store):
    expected = list_blob_prefixes(local_store)
    run_before_call(local_store.blobs, "write_blobs", local_store.collect_garbage)
    with pytest.raises(UnavailableError, match="timed out"):
        runs.record_run(local_store, "val", PREDICTIONS, RunOptions(), None)
    local_store.collect_garbage()
    assert list_blob_prefixes(local_store) == expected


def test_files_in_a_reference_cycle_are_freed_without_error(local_store, monkeypatch):
    """The traceback of a failed insert holds the files in a cycle."""
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", errors.append)

    def keep_in_cycle(_blob_prefix, files):
        cycle = [files]
        cycle.append(cycle)

    monkeypatch.setattr(local_store.blobs, "write_blobs", keep_in_cycle)
    runs.record_run(local_store, "val", PREDICTIONS, RunOptions(), None)
    gc.collect()
    assert errors == []
