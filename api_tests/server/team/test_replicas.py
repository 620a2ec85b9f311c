import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.scenes import load_example
from api_tests.support.servers import S3
from api_tests.support.service import Service, Worker, parse_problem, to_bytes, wait_until
from api_tests.support.stores import assert_no_orphaned_blobs
from evalsvc.errors import NotFoundError
from evalsvc.server.storage.database import Database

GROUND_TRUTH, PREDICTIONS = load_example()


@pytest.fixture
def replicas(team_settings, tmp_path):
    """Started together, so that both try to migrate the empty database."""
    services = [Service(tmp_path / name, **team_settings) for name in "ab"]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(stack.enter_context, services))


def test_many_processes_may_migrate_at_once(team_settings):
    url, barrier = team_settings["database_url"], threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        opened = list(pool.map(lambda _: (barrier.wait(), Database(url))[1], range(6)))
    with opened[0].begin_transaction() as connection:
        assert len(connection.exec_driver_sql("SELECT * FROM alembic_version").all()) == 1


def test_no_replica_serves_a_stale_dataset(replicas):
    one, other = (evalsvc.Client(replica.url) for replica in replicas)
    for first in (0, 5, 0):
        ground_truth = GROUND_TRUTH | {"annotations": GROUND_TRUTH["annotations"][first:]}
        one.push("val", ground_truth)
        run = other.submit("val", PREDICTIONS)
        assert run.summary == evalsvc.evaluate(ground_truth, PREDICTIONS).summary
        assert one.gate(run.id, run.id).checks[0].value == run.summary.map
    one.delete_dataset("val", with_runs=True)
    with pytest.raises(NotFoundError):
        other.evaluate("val", PREDICTIONS)
    with pytest.raises(NotFoundError):
        other.analyse(run.id, "errors")
    assert not any(replica.data_dir.exists() for replica in replicas)


def test_concurrent_deletes_and_writes_cause_no_internal_error(replicas, monkeypatch):
    requests = [
        ("PUT", "", to_bytes(GROUND_TRUTH)),
        ("DELETE", "?with_runs=true", None),
        *[("POST", "/runs", to_bytes(PREDICTIONS))] * 3,
    ]

    def send_requests(seed):
        rng = random.Random(seed)
        with httpx.Client(timeout=60) as http:
            for method, path, body in rng.choices(requests, k=40):
                url = f"{rng.choice(replicas).url}/v1/datasets/val{path}"
                response = http.request(method, url, content=body)
                statuses[method].add(response.status_code)

    statuses = {method: set() for method, *_ in requests}
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(send_requests, range(6)))
    assert {201} <= statuses["PUT"] <= {200, 201}
    assert {204} <= statuses["DELETE"] <= {204, 404}
    assert {201} <= statuses["POST"] <= {201, 404, 503}  # 503: blob deleted during the read
    for message in ("deadlock", "Exception ignored"):
        assert not any(message in replica.log.read_text() for replica in replicas)
    assert_no_orphaned_blobs(replicas[0], monkeypatch)


def test_faults_lose_no_acknowledged_run_and_duplicate_none(
    replicas, team_settings, postgres, tmp_path, monkeypatch
):
    workers = [Worker(tmp_path / name, worker_timeout=2, **team_settings) for name in "cd"]
    acknowledged, stop_event = {}, threading.Event()
    metrics = f"{replicas[1].url}/metrics"

    def get_predictions(number):
        return PREDICTIONS[number % 50 :]

    def submit_until_stopped(first):
        """Send each attempt to a random replica, as a load balancer would."""
        rng, http, number = random.Random(first), httpx.Client(timeout=60), first
        while not stop_event.is_set():
            url = f"{rng.choice(replicas).url}/v1/datasets/val/runs?model={number}"
            headers = {"Idempotency-Key": str(number), "Prefer": "respond-async" * (number % 2)}
            with suppress(httpx.TransportError):
                response = http.post(
                    url, content=to_bytes(get_predictions(number)), headers=headers
                )
                assert response.status_code in (201, 202, 503), response.text
                if response.is_success:
                    acknowledged[number] = response.json()
                    number += 3
            time.sleep(0.02)
        return number  # possibly sent, but not acknowledged

    def wait_for_submissions():
        before = len(acknowledged)
        wait_until(lambda: len(acknowledged) > before + 20 or any(s.done() for s in senders))

    with workers[0], workers[1], ThreadPoolExecutor(3) as pool:
        client = evalsvc.Client(replicas[1].url)
        client.push("val", GROUND_TRUTH)
        senders = [pool.submit(submit_until_stopped, first) for first in range(3)]
        try:
            wait_for_submissions()
            wait_until(lambda: "job_started" in workers[0].log.read_text().splitlines()[-1])
            for process in (workers[0], replicas[0]):
                process.kill()
                wait_for_submissions()
                process.log.unlink()
                process.__enter__()
            postgres.stop_immediately()
            try:
                parse_problem(httpx.get(f"{replicas[1].url}/readyz", timeout=60), 503)
                assert httpx.get(f"{replicas[1].url}/healthz", timeout=60).is_success
                assert "evalsvc_jobs_unfinished NaN" in httpx.get(metrics, timeout=60).text
            finally:
                postgres.start_server()
            wait_for_submissions()
        finally:
            stop_event.set()
        unacknowledged = {sender.result() for sender in senders}
        wait_until(lambda: "evalsvc_jobs_unfinished 0.0" in httpx.get(metrics, timeout=60).text)
        assert [worker.process.poll() for worker in workers] == [None, None]

    runs = [(int(run.model), run.id) for run in client.runs("val")]
    assert len(dict(runs)) == len(runs)
    assert dict(runs).keys() - unacknowledged == acknowledged.keys()
    for number, run in runs:
        assert json.loads(client.export(run)) == get_predictions(number)
    assert_no_orphaned_blobs(replicas[1], monkeypatch)


def test_while_s3_is_down_nothing_is_acknowledged_and_no_job_fails(postgres, tmp_path):
    s3 = S3(tmp_path)
    team = {"database_url": postgres.create_database()} | s3.create_blob_location()
    with ExitStack() as stack:
        with s3:
            service = stack.enter_context(Service(tmp_path / "service", **team))
            http = stack.enter_context(httpx.Client(base_url=service.url, timeout=60))
            http.put("/v1/datasets/val", content=to_bytes(GROUND_TRUTH))
            submission = {"url": "/v1/datasets/val/runs", "content": to_bytes(PREDICTIONS)}
            job = http.post(**submission, headers={"Prefer": "respond-async"}).json()
        worker = stack.enter_context(Worker(tmp_path / "worker", **team))
        parse_problem(http.get("/readyz"), 503)
        parse_problem(http.post(**submission), 503)
        wait_until(lambda: worker.log.read_text().count("job_started") > 4)
        with s3:
            wait_until(lambda: http.get(job["status_url"]).json()["status"] in ("done", "failed"))
            assert len(http.get("/v1/datasets/val/runs").json()["items"]) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DATABASE_URL", "no url, secret"),
        ("DATABASE_URL", "mysql://a:secret@127.0.0.1/b"),
        ("DATABASE_URL", ""),
        ("BLOB_URL", ""),
        ("BLOB_URL", "memory:///secret"),
    ],
)
def test_invalid_store_setting_is_named_in_error(name, value, tmp_path):
    env = {f"EVALSVC_{name}": value, "EVALSVC_DATA_DIR": str(tmp_path)}
    result = run_cli("serve", env=env)
    assert (result.exit_code, name in result.stderr, "secret" in result.stderr) == (2, True, False)
