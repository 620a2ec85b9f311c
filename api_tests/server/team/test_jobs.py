import gzip
import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import psycopg
import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.paths import EXAMPLES
from api_tests.support.scenes import convert_box_format, load_example
from api_tests.support.service import Service, Worker, parse_problem, to_bytes, wait_until
from api_tests.support.stores import assert_no_orphaned_blobs

GROUND_TRUTH, PREDICTIONS = load_example()
AS_XYXY = convert_box_format("xyxy", PREDICTIONS, GROUND_TRUTH["images"])[0]


@pytest.fixture
def service(team_settings, tmp_path):
    with Service(tmp_path, max_jobs=3, **team_settings) as running:
        httpx.put(
            f"{running.url}/v1/datasets/val", content=to_bytes(GROUND_TRUTH), timeout=60
        ).raise_for_status()
        yield running


@pytest.fixture
def worker(team_settings, tmp_path):
    return Worker(tmp_path / "worker", **team_settings)


@pytest.fixture
def recovery_worker(team_settings, tmp_path):
    """A worker with a 1 s heartbeat timeout. Under load, it may retry even its own jobs."""
    return Worker(tmp_path / "recovery", worker_timeout=1, **team_settings)


def enqueue_job(http, predictions=PREDICTIONS, key="", **options):
    headers = {"Prefer": "wait=1, Respond-Async", "Idempotency-Key": key}
    body = to_bytes(predictions)
    return http.post("/v1/datasets/val/runs", content=body, headers=headers, params=options)


def wait_for_job(http, response):
    def get_finished_job():
        job = http.get(response.headers["location"]).json()
        return job["status"] in ("done", "failed") and job

    return wait_until(get_finished_job)


@contextmanager
def block_workers(team):
    """Lock the runs table, and yield a function that waits until `count` workers are blocked."""
    with psycopg.connect(team["database_url"]) as connection:
        connection.execute("LOCK TABLE runs IN SHARE MODE")
        # The first waits for the table, and any others for the dataset lock that it holds.
        query = (
            "SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database"
            " WHERE datname = current_database() AND NOT granted"
        )
        yield lambda count=1: wait_until(lambda: connection.execute(query).fetchone()[0] >= count)


def test_queued_run_equals_synchronous_run(http, client, service, worker, monkeypatch):
    options = {"branch": "main", "commit": "a", "box_format": "xyxy", "iou_thresholds": [0.5, 0.6]}
    predictions = AS_XYXY
    direct = client.submit("val", predictions, **options).model_dump(mode="json")
    response = enqueue_job(http, predictions, **options)
    assert (response.status_code, response.headers["preference-applied"]) == (202, "respond-async")
    assert http.get(response.json()["status_url"]).json()["status"] == "queued"
    assert "evalsvc_jobs_unfinished 1.0" in http.get("/metrics").text
    # The queued job keeps the version that was current at submission.
    client.push("val", GROUND_TRUTH | {"annotations": GROUND_TRUTH["annotations"][5:]})
    with worker:
        run = http.get(f"/v1/runs/{wait_for_job(http, response)['run']}").json()
    assert run | {"id": 0, "created_at": 0} == direct | {"id": 0, "created_at": 0}
    assert_no_orphaned_blobs(service, monkeypatch)


def test_client_polls_until_run_or_error(client, service, worker, monkeypatch):
    with monkeypatch.context() as patch:
        clock = SimpleNamespace(monotonic=itertools.count(step=250).__next__, sleep=lambda _: None)
        patch.setattr("evalsvc.client.api.time", clock)
        with pytest.raises(evalsvc.EvalsvcError, match="Check that a worker is running"):
            client.submit("val", PREDICTIONS, queued=True)
    with worker:
        arguments = ["--dataset", "val", "--url", service.url, "--queued", "--json"]
        run = json.loads(run_cli("submit", EXAMPLES / "predictions.json", *arguments).stdout)
        assert run["summary"] == evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).summary
        with pytest.raises(evalsvc.InputError) as raised:
            client.submit("val", AS_XYXY, queued=True)
    assert raised.value.fix == {"box_format": "xyxy"}
    assert worker.log.read_text().count("job_started") == 3


def test_job_url_includes_public_path_prefix(team_settings, worker, tmp_path):
    service = Service(tmp_path, public_url="https://evals.test/tools", **team_settings)
    with service, httpx.Client(base_url=service.url, timeout=60) as http:
        http.put("/v1/datasets/val", json=GROUND_TRUTH)
        response = enqueue_job(http)
        status_url = f"/tools/v1/jobs/{response.json()['id']}"
        assert response.headers["location"] == response.json()["status_url"] == status_url
        assert http.get(status_url).json()["status_url"] == status_url
        with worker, evalsvc.Client(f"{service.url}/tools") as client:
            assert client.submit("val", PREDICTIONS, queued=True).dataset == "val"


def test_idempotency_key_creates_one_job_and_one_run(http, client, worker):
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda key: enqueue_job(http, key=key), ["build"] * 6))
    assert len({response.json()["id"] for response in responses}) == 1
    assert (
        parse_problem(enqueue_job(http, PREDICTIONS[1:], "build"))["code"]
        == "idempotency_key_reused"
    )
    with worker:
        run = wait_for_job(http, responses[0])["run"]
    assert enqueue_job(http, key="build").json()["run"] == run
    assert [each.id for each in client.runs("val")] == [run]
    client.delete_run(run)
    assert enqueue_job(http, key="build").json()["status"] == "queued"


def test_the_queue_is_bounded_and_waiting_jobs_count_as_runs(http, service, monkeypatch):
    assert [enqueue_job(http).status_code for _ in range(4)] == [202, 202, 202, 503]
    parse_problem(http.delete("/v1/datasets/val"), 409)
    assert http.delete("/v1/datasets/val?with_runs=true").status_code == 204
    assert_no_orphaned_blobs(service, monkeypatch)


def test_job_of_crashed_worker_is_retried(http, client, team_settings, recovery_worker):
    with block_workers(team_settings) as wait_until_blocked, recovery_worker:
        response = enqueue_job(http)
        wait_until_blocked()
    with recovery_worker:
        run = wait_for_job(http, response)["run"]
    assert [each.id for each in client.runs("val")] == [run]


def test_a_job_that_keeps_killing_workers_fails(http, client, team_settings, recovery_worker):
    response = enqueue_job(http)
    with block_workers(team_settings) as wait_until_blocked:
        for crash_count in (1, 2, 3):
            with recovery_worker:
                wait_until_blocked(crash_count)
    with recovery_worker:
        assert wait_for_job(http, response)["problem"]["code"] == "worker_died"
        assert wait_for_job(http, enqueue_job(http))["status"] == "done"
    assert len(list(client.runs("val"))) == 1


def test_sigterm_lets_a_worker_finish_its_job(http, team_settings, worker):
    with worker:
        with block_workers(team_settings) as wait_until_blocked:
            response = enqueue_job(http)
            wait_until_blocked()
            worker.process.terminate()
        assert worker.process.wait(60) == 0
    assert http.get(response.headers["location"]).json()["status"] == "done"


def test_job_is_retried_after_worker_with_wrong_blob_store(
    http, team_settings, recovery_worker, tmp_path
):
    response = enqueue_job(http)
    with Worker(
        tmp_path / "misconfigured", database_url=team_settings["database_url"]
    ) as misconfigured:
        wait_until(lambda: "EVALSVC_BLOB_URL" in misconfigured.log.read_text())
    with recovery_worker:
        assert wait_for_job(http, response)["status"] == "done"


def test_worker_respects_memory_limit_and_accepts_escaped_password(http, team_settings, tmp_path):
    url = team_settings["database_url"].replace("@", ":top%20secret@") + "?options=-c%20jit%3Doff"
    response = enqueue_job(http, gzip.compress(to_bytes(PREDICTIONS) + b" " * 250_000_000))
    with Worker(
        tmp_path / "small", memory_bytes=100_000_000, **team_settings | {"database_url": url}
    ):
        assert wait_for_job(http, response)["problem"]["code"] == "too_large_for_memory"


def test_without_a_queue_the_preference_is_ignored(embedded_service, tmp_path):
    with evalsvc.Client(embedded_service.url) as client:
        client.push("no-queue", GROUND_TRUTH)
        assert client.submit("no-queue", PREDICTIONS, queued=True).dataset == "no-queue"
    result = run_cli("worker", env={"EVALSVC_DATA_DIR": str(tmp_path)})
    assert (result.exit_code, "EVALSVC_DATABASE_URL" in result.stderr) == (2, True)


@pytest.mark.parametrize(("kill_count", "status"), [(1, "done"), (3, "failed")])
def test_job_is_retried_after_its_process_is_killed(
    http, team_settings, worker, kill_count, status
):
    with worker:
        with block_workers(team_settings) as wait_until_blocked:
            response = enqueue_job(http)
            for attempt in range(1, kill_count + 1):
                wait_until_blocked(attempt)
                [pid] = worker.list_workers()
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda pid=pid: pid not in worker.list_workers())
        job = wait_for_job(http, response)
    assert job["status"] == status
    assert status == "done" or job["problem"]["code"] == "worker_died"
    assert "signal 9" in worker.log.read_text()
