"""A corrupt file is reported and never evaluated."""

import gzip
import io
import random
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

import evalsvc
from api_tests.support.codes import assert_rejected, run_cli_or_raise
from api_tests.support.command import run_cli
from api_tests.support.scenes import load_example
from api_tests.support.service import Service, parse_problem, to_bytes
from api_tests.support.stores import flip_bit
from evalsvc.errors import CorruptDataError
from evalsvc.schemas.runs import PushOptions, RunOptions
from evalsvc.server.services import datasets, jobs, runs
from evalsvc.server.services.integrity import stored_files
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings

pytestmark = pytest.mark.slow

GROUND_TRUTH, PREDICTIONS = load_example()
SUMMARY = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).summary


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("uncached"), cache_bytes=0) as started_service:
        yield started_service


@pytest.fixture
def local_store(tmp_path):
    store = Store(Settings(data_dir=tmp_path))
    datasets.push_dataset_version(store, "val", memoryview(to_bytes(GROUND_TRUTH)), PushOptions())
    return store


def record_example_run(store):
    return runs.record_run(store, "val", memoryview(to_bytes(PREDICTIONS)), RunOptions(), None)


def find_newest_blob(service, name):
    paths = service.data_dir.glob(f"blobs/*/*/{name}")
    return max(paths, key=lambda path: path.stat().st_mtime_ns)


def assert_corrupt_blob_error(response, path, *substrings):
    error = parse_problem(response, 500)
    assert error["code"] == "damaged_blob"
    for each in (f"{path.parent.name}/{path.name}", *substrings):
        assert each in error["detail"]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("corrupt", [flip_bit, truncate_file, Path.unlink])
@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_corrupt_ground_truth_is_rejected_until_pushed_again(service, http, encode, corrupt):
    name = f"{encode.__name__}-{corrupt.__name__}"
    version = http.put(f"/v1/datasets/{name}", content=encode(to_bytes(GROUND_TRUTH))).json()[
        "version"
    ]
    corrupt(path := find_newest_blob(service, "ground_truth.npz"))
    assert_corrupt_blob_error(
        http.post(f"/v1/datasets/{name}/runs", json=PREDICTIONS), path, name, version
    )
    assert (
        http.put(f"/v1/datasets/{name}", content=to_bytes(GROUND_TRUTH)).json()["version"]
        == version
    )
    assert http.post(f"/v1/datasets/{name}/runs", json=PREDICTIONS).json()["summary"] == SUMMARY


def test_push_restores_missing_ground_truth_that_is_cached(tmp_path):
    store = Store(Settings(data_dir=tmp_path), cache_bytes=10**8)
    datasets.push_dataset_version(store, "val", memoryview(to_bytes(GROUND_TRUTH)), PushOptions())
    [path] = tmp_path.glob("blobs/*/*/ground_truth")
    shutil.rmtree(path.parent)
    datasets.push_dataset_version(store, "val", memoryview(to_bytes(GROUND_TRUTH)), PushOptions())
    [path] = tmp_path.glob("blobs/*/*/ground_truth")
    assert path.read_bytes() == to_bytes(GROUND_TRUTH)


@pytest.mark.parametrize(("name", "route"), [("report.json", ""), ("predictions.npz", "/errors")])
def test_corrupt_run_is_reported_and_can_be_deleted(service, http, client, dataset, name, route):
    baseline = client.submit(dataset, PREDICTIONS).id
    flip_bit(path := find_newest_blob(service, name))
    run = client.submit(dataset, PREDICTIONS).id
    assert_corrupt_blob_error(http.get(f"/v1/runs/{baseline}{route}"), path, baseline)
    assert_corrupt_blob_error(
        http.post(f"/v1/runs/{run}/gate", json={"baseline": baseline}), path, baseline
    )
    assert http.delete(f"/v1/runs/{baseline}").status_code == 204


def test_corrupt_image_file_is_reported_and_replaceable(service, http, dataset):
    image_file = io.BytesIO()
    Image.new("L", (64, 64)).save(image_file, "BMP")
    url = f"/v1/datasets/{dataset}/photos/street_001.jpg"
    http.put(url, content=image_file.getvalue())
    flip_bit(path := find_newest_blob(service, "photo"))
    assert_corrupt_blob_error(http.get(url), path, "street_001.jpg")
    http.put(url, content=image_file.getvalue())
    assert http.get(url).content == image_file.getvalue()


def test_job_with_corrupt_upload_fails(postgres, tmp_path):
    url = postgres.create_database()
    store = Store(Settings(data_dir=tmp_path / "data", database_url=url))
    datasets.push_dataset_version(store, "val", memoryview(to_bytes(GROUND_TRUTH)), PushOptions())
    upload = memoryview(to_bytes(PREDICTIONS))
    job = jobs.enqueue_run(store, store.jobs, "val", upload, RunOptions(), None)
    [path] = tmp_path.glob("data/blobs/jobs/*/*")
    flip_bit(path)
    outcome = jobs.process_job(store, store.jobs, job.id, lambda row: jobs.evaluate_job(store, row))
    assert (outcome["status"], outcome["problem"]["code"]) == ("failed", "damaged_blob")


def read_zip_members(content):
    archive = zipfile.ZipFile(io.BytesIO(content))
    return {name: archive.read(name) for name in archive.namelist()}


def test_bit_flips_are_detected_without_checksum(local_store, tmp_path):
    row = dict(local_store.runs.get_run(record_example_run(local_store).id), checksums=None)
    [path] = tmp_path.glob("blobs/*/*/predictions.npz")
    original = path.read_bytes()
    directory = range(original.index(b"PK\x01\x02"), len(original))
    rejected_count = 0
    for offset in [*random.Random(0).sample(range(len(original)), 200), *directory]:
        path.write_bytes(
            original[:offset] + bytes([original[offset] ^ 128]) + original[offset + 1 :]
        )
        try:
            content = stored_files.read_verified_file(local_store.blobs, row, "predictions.npz")
        except CorruptDataError:
            rejected_count += 1
        else:
            assert read_zip_members(content) == read_zip_members(original)
    assert rejected_count > 200


def test_store_check_lists_corrupt_and_missing_blobs(local_store, tmp_path):
    env = {"EVALSVC_DATA_DIR": str(tmp_path)}
    run = record_example_run(local_store)
    result = run_cli("store", "check", env=env)
    assert (result.exit_code, result.stdout) == (0, "Checked 4 files: 0 corrupt or missing.\n")
    flip_bit(next(tmp_path.glob("blobs/*/*/ground_truth")))
    flip_bit(next(tmp_path.glob("blobs/*/*/ground_truth.npz")))
    next(tmp_path.glob("blobs/*/*/report.json")).unlink()
    result = run_cli("store", "check", env=env)
    ground_truth_line, columns_line, report, total = result.stdout.splitlines()
    assert "ground_truth is corrupt" in ground_truth_line
    assert "ground_truth.npz is corrupt" in columns_line
    assert f"report.json is missing. It belongs to run {run.id}" in report
    assert (result.exit_code, total) == (1, "Checked 4 files: 3 corrupt or missing.")


def test_store_check_rejects_corrupt_or_missing_database(local_store, tmp_path):
    def make_check_call(directory):
        return lambda: run_cli_or_raise("store", "check", env={"EVALSVC_DATA_DIR": str(directory)})

    assert_rejected(make_check_call(tmp_path / "mistyped"), "invalid_setting", "no store here")
    local_store.database.engine.dispose()
    file = tmp_path / "evalsvc.sqlite"
    with closing(sqlite3.connect(file)) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'runs_by_branch'"
        [page] = database.execute(query).fetchone()
    with file.open("r+b") as pages:
        pages.seek((page - 1) * 4096)
        pages.write(bytes(4096))
    assert_rejected(make_check_call(tmp_path), "damaged_database", "Restore")


def test_blobs_are_kept_until_all_gc_locks_are_released(local_store, tmp_path):
    local_store.acquire_gc_lock(seconds=0)
    local_store.acquire_gc_lock(seconds=1000)
    local_store.acquire_gc_lock(seconds=1000)
    datasets.delete_dataset(local_store, "val", with_runs=True)
    local_store.release_gc_lock()
    assert list(tmp_path.glob("blobs/*/*"))
    local_store.release_gc_lock()
    assert not list(tmp_path.glob("blobs/*/*"))
