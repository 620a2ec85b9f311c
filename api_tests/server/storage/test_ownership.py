"""A blob location belongs to one database."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import psycopg
import pytest
import sqlalchemy as sa

from api_tests.support.codes import GROUND_TRUTH, assert_rejected, run_cli_or_raise
from api_tests.support.servers import on_both_stores
from api_tests.support.stores import list_blob_prefixes, push_content
from evalsvc.errors import UnavailableError
from evalsvc.server.services import datasets
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.storage import blobs


@pytest.fixture
def open_store(store_settings, tmp_path, monkeypatch):
    """Return a function that opens a database on the one blob location of this test."""
    settings = {"blob_url": f"file://{tmp_path}/blobs"} | store_settings
    for name in filter(str.isupper, settings):
        monkeypatch.setenv(name, settings[name])
    monkeypatch.setattr(blobs, "_MIN_FREE_BYTES", 0)
    opened = []

    def open_database(url):
        result = Store(Settings(data_dir=tmp_path, database_url=url, blob_url=settings["blob_url"]))
        opened.append(result)
        return result

    yield open_database
    for each in opened:
        each.database.engine.dispose()


@pytest.fixture
def urls(store, request, tmp_path):
    """Return the URLs of two empty databases."""
    if store == "team":
        return [request.getfixturevalue("postgres").create_database() for _ in range(2)]
    return [f"sqlite:///{tmp_path}/{name}.sqlite" for name in "ab"]


def copy_database(original, target_url):
    original.database.engine.dispose()
    source, target = original.database.engine.url, sa.make_url(target_url)
    if original.database.is_sqlite:
        shutil.copy(source.database, target.database)
        return
    with psycopg.connect(str(target.set(database="postgres")), autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {target.database}")
        connection.execute(f"CREATE DATABASE {target.database} TEMPLATE {source.database}")


def delete_marker(owner):
    owner.blobs._store.delete(owner.blobs.owner_marker_name)


def assert_foreign(call):
    assert_rejected(call, "foreign_blobs", "EVALSVC_BLOB_URL to an empty location")


@pytest.mark.parametrize("has_marker", [True, False])
@on_both_stores
def test_empty_database_is_rejected_on_blobs_of_another(open_store, urls, has_marker):
    owner = open_store(urls[0])
    push_content(owner, GROUND_TRUTH)
    if not has_marker:  # as written by 0.2.0
        delete_marker(owner)
    assert_foreign(lambda: open_store(urls[1]))
    open_store(urls[0]).check_health()


@on_both_stores
def test_copy_is_rejected_until_the_marker_is_deleted(open_store, urls):
    original = open_store(urls[0])
    push_content(original, GROUND_TRUTH)
    copy_database(original, urls[1])
    assert_rejected(lambda: open_store(urls[1]), "foreign_blobs", original.blobs.owner_marker_name)
    delete_marker(original)
    open_store(urls[1]).check_health()
    assert_foreign(original.check_health)


@on_both_stores
def test_copy_that_started_during_an_outage_deletes_nothing(open_store, urls, monkeypatch):
    original = open_store(urls[0])
    push_content(original, GROUND_TRUTH)
    copy_database(original, urls[1])
    with monkeypatch.context() as patch:
        outage = Mock(side_effect=UnavailableError("store_unavailable", "S3 is down."))
        patch.setattr(blobs.BlobStore, "read_owner_marker", outage)
        copy = open_store(urls[1])
    monkeypatch.setattr(blobs, "_MIN_FREE_BYTES", 2**63)
    datasets.delete_dataset(copy, "val", with_runs=True)
    assert_foreign(lambda: copy.collect_garbage(skip_grace_period=True))
    assert_foreign(copy.check_health)
    assert list_blob_prefixes(original) == {original.catalog.get_version("val")["folder"]}


@pytest.mark.parametrize("store", ["team"], indirect=True)
def test_replicas_start_at_once_on_a_new_store(open_store, urls):
    barrier = threading.Barrier(4)

    def start_replica(index):
        barrier.wait()
        replica = open_store(urls[0])
        push_content(replica, GROUND_TRUTH, name=f"set-{index}")
        replica.check_health()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(start_replica, range(4)))
    assert_foreign(lambda: open_store(urls[1]))


def test_hold_and_release_work_on_a_store_without_an_id(tmp_path):
    data = shutil.copytree(Path(__file__).with_name("fixtures") / "0.2.0/sqlite", tmp_path / "data")
    shutil.unpack_archive(data / "blobs.tar.xz", data, filter="data")
    expected = set(data.glob("blobs/**"))
    for command in ("hold", "release"):
        run_cli_or_raise("store", command, env={"EVALSVC_DATA_DIR": str(data)})
    assert set(data.glob("blobs/**")) == expected
