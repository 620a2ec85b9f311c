import io
import json
import os
import random
import threading

import httpx
import pytest
from PIL import Image

import evalsvc
from api_tests.support.scenes import load_example
from api_tests.support.servers import on_both_stores
from api_tests.support.service import Service, parse_problem, to_bytes
from api_tests.support.stores import assert_no_orphaned_blobs
from evalsvc.schemas.runs import PushOptions, RunOptions
from evalsvc.server.services import datasets, runs
from evalsvc.server.services import store as store_module
from evalsvc.server.settings import Settings

pytestmark = pytest.mark.slow

GROUND_TRUTH, PREDICTIONS = load_example()


@on_both_stores
def test_sigkill_loses_no_acknowledged_run_and_leaves_no_partial_run(
    tmp_path, store_settings, monkeypatch
):
    rng, service, acknowledged, kill_count = (
        random.Random(0),
        Service(tmp_path, **store_settings),
        {},
        0,
    )
    with service, evalsvc.Client(service.url) as client:
        client.push("val", GROUND_TRUTH)
    while len(acknowledged) < 100:
        with service, httpx.Client(base_url=service.url, timeout=60) as http:
            kill_index = len(acknowledged) + rng.randint(2, 25)
            try:
                for number in range(len(acknowledged), 100):
                    if number == kill_index:
                        threading.Timer(rng.uniform(0, 0.03), service.process.kill).start()
                    key, body = {"Idempotency-Key": str(number)}, to_bytes(PREDICTIONS[number:])
                    response = http.post("/v1/datasets/val/runs", content=body, headers=key)
                    acknowledged[number] = response.raise_for_status().json()
            except httpx.TransportError:
                kill_count += 1
    assert kill_count >= 3
    with service, evalsvc.Client(service.url) as client:
        assert len(list(client.runs("val"))) == 100
        for number, run in acknowledged.items():
            assert client.run(run["id"]).model_dump(mode="json") == run
            assert json.loads(client.export(run["id"])) == PREDICTIONS[number:]
    assert_no_orphaned_blobs(service, monkeypatch)


def test_write_to_full_disk_fails_without_corruption(tmp_path):
    # A limit on file size fails writes as a full disk does, and needs no privileges.
    service = Service(tmp_path, prefix=["bash", "-c", 'ulimit -f 400; exec "$@"', "-"])
    with service, evalsvc.Client(service.url) as client:
        client.push("val", GROUND_TRUTH)
        Image.new("L", (4, 4)).save(image_file := io.BytesIO(), "PNG")
        client.push_photo("val", "street_001.jpg", image_file.getvalue())
        image_url = f"{service.url}/v1/datasets/val/photos/street_001.jpg"
        parse_problem(
            httpx.put(image_url, content=image_file.getvalue() + bytes(500_000), timeout=60), 507
        )
        assert httpx.get(image_url, timeout=60).content == image_file.getvalue()
        url, run_ids = f"{service.url}/v1/datasets/val/runs", []
        response = httpx.post(url, content=to_bytes(PREDICTIONS * 40), timeout=60)
        assert "free space" in parse_problem(response, 507)["detail"]
        for _ in range(50):  # until the database's own file is at the limit
            if not (
                response := httpx.post(url, content=to_bytes(PREDICTIONS), timeout=60)
            ).is_success:
                break
            run_ids.append(response.json()["id"])
        assert parse_problem(response, 507)["code"] == "storage_failed"
    with Service(tmp_path) as service, evalsvc.Client(service.url) as client:
        assert [run.id for run in client.runs("val")] == run_ids[::-1]
        assert client.gate(client.submit("val", PREDICTIONS).id, run_ids[-1]).verdict == "pass"


@pytest.fixture
def local_store(tmp_path):
    store = store_module.Store(Settings(data_dir=tmp_path), cache_bytes=200_000)
    datasets.push_dataset_version(store, "val", memoryview(to_bytes(GROUND_TRUTH)), PushOptions())
    return store


def record_example_run(store):
    return runs.record_run(store, "val", memoryview(to_bytes(PREDICTIONS)), RunOptions(), None)


def test_blobs_and_their_directories_are_synced(local_store, tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    directory = (
        tmp_path / "blobs" / local_store.runs.get_run(record_example_run(local_store).id)["folder"]
    )
    assert synced >= {
        path.stat().st_ino for path in (*directory.iterdir(), directory, directory.parent)
    }


def test_cache_respects_size_limit_and_reloads_evicted_runs(local_store):
    first, *_ = (local_store.runs.get_run(record_example_run(local_store).id) for _ in range(12))
    assert first["id"] not in local_store.cache._values
    assert 100_000 < local_store.cache._values.currsize <= 200_000
    assert len(runs.load_scored_run(local_store, first).match_result.detections) == len(PREDICTIONS)
