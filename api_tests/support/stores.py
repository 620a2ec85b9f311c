"""Helpers that inspect a service's store directly."""

import sqlalchemy as sa

from api_tests.support.service import to_bytes
from evalsvc.schemas.gate import GateRequest
from evalsvc.schemas.runs import PushOptions, RunOptions
from evalsvc.server.services import datasets, runs
from evalsvc.server.services import store as store_module
from evalsvc.server.services.gating import verdicts
from evalsvc.server.settings import Settings


def open_service_store(service, monkeypatch):
    for name, value in service.env.items():
        monkeypatch.setenv(name, value)
    return store_module.Store(Settings())


def push_content(store, content, name="val", **options):
    """Push through the service layer, and return the version id and whether it is new."""
    dataset, is_new = datasets.push_dataset_version(
        store, name, memoryview(to_bytes(content)), PushOptions.parse(options)
    )
    return dataset.version, is_new


def run_before_call(owner, method_name, action):
    """Run `action` just before the next call of a method, as a concurrent request might."""

    def run_action_first(*arguments):
        delattr(owner, method_name)
        action()
        return getattr(owner, method_name)(*arguments)

    setattr(owner, method_name, run_action_first)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def list_blob_prefixes(store):
    if root := store.blobs._root:  # includes empty directories, which an object store does not have
        return {f"{path.parent.name}/{path.name}" for path in root.glob("*/*")}
    paths = {each["path"] for each in store.blobs._store.list().collect()}
    return {path.rpartition("/")[0] for path in paths - {store.blobs.owner_marker_name}}


def assert_no_orphaned_blobs(service, monkeypatch):
    """Assert that after garbage collection, the blob prefixes are those that rows reference."""
    monkeypatch.setattr(store_module, "_ORPHAN_GRACE_SECONDS", 0)
    store = open_service_store(service, monkeypatch)
    store.collect_garbage(skip_grace_period=True)
    query = sa.text("SELECT folder FROM runs UNION SELECT folder FROM versions")
    assert list_blob_prefixes(store) == {row["folder"] for row in store.database.fetch_rows(query)}


class LocalHistory:
    """A dataset in a new embedded store, driven through the service layer with no server."""

    def __init__(self, directory, ground_truth):
        self.store = store_module.Store(Settings(data_dir=directory), cache_bytes=10**8)
        datasets.push_dataset_version(
            self.store, "val", memoryview(to_bytes(ground_truth)), PushOptions()
        )

    def submit_run(self, predictions, branch, commit, ancestors=()):
        options = RunOptions(branch=branch, commit=commit, ancestors=list(ancestors), curves="none")
        return runs.record_run(
            self.store, "val", memoryview(to_bytes(predictions)), options, None
        ).id

    def gate_run(self, run_id, rules, **settings):
        request = GateRequest.parse({"baseline": "main", "rules": rules, **settings})
        return verdicts.gate_run(self.store, run_id, request, may_submit_to=lambda _: True)
