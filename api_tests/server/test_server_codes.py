"""The service's error and finding codes."""

import asyncio
import gc
import logging
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import httpx
import psycopg
import pytest
import uvicorn

import evalsvc
from api_tests.support.codes import (
    GROUND_TRUTH,
    TRUE_POSITIVE,
    assert_has_finding,
    assert_rejected,
    run_cli_or_raise,
)
from api_tests.support.histories import GOOD
from api_tests.support.service import (
    Service,
    StartingService,
    Worker,
    parse_problem,
    to_bytes,
    wait_until,
)

TOKENS = {"write_token": "writer", "submit_token": "submitter", "read_token": "reader"}


def assert_problem(response, status, code, substring):
    details = parse_problem(response, status)
    assert details["code"] == code
    assert substring in details["detail"]


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Get the application from `evalsvc serve` in this process, so that it listens nowhere."""
    apps = []
    monkeypatch.setattr(uvicorn, "run", lambda app, **_: apps.append(app))

    def start_server(*flags, **settings):
        settings = {"data_dir": tmp_path} | settings
        env = {f"EVALSVC_{name.upper()}": str(value) for name, value in settings.items()}
        run_cli_or_raise("serve", *flags, env=env)
        return apps[-1]

    gc_threshold = gc.get_threshold()
    log_level = logging.getLogger("evalsvc").level
    yield start_server
    for app in apps:
        app.state.pool.close()
    gc.set_threshold(*gc_threshold)
    logging.getLogger("evalsvc").setLevel(log_level)


def send_request(app, method, path, **request):
    async def send_async():
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            return await http.request(method, path, **request)

    return asyncio.run(send_async())


@pytest.mark.parametrize(
    ("route", "request_options", "status", "code", "substring"),
    [
        ("GET /v1/nothing", {}, 404, "not_found", "Not Found"),
        ("GET /v1/datasets/absent", {}, 404, "unknown_dataset", '"absent"'),
        ("GET /v1/runs/absent", {}, 404, "unknown_run", 'no run "absent"'),
        ("GET /v1/jobs/absent", {}, 404, "unknown_job", 'no job "absent"'),
        (
            "POST /v1/datasets/a/runs",
            {"headers": {"Idempotency-Key": "k" * 501}},
            422,
            "invalid_request",
            "at most 500 characters",
        ),
        (
            "PUT /v1/datasets/-a",
            {"json": GROUND_TRUTH},
            422,
            "invalid_name",
            "Invalid dataset name",
        ),
        (
            "POST /v1/evaluate",
            {"json": {"ground_truth": GROUND_TRUTH}},
            422,
            "missing_file",
            "predictions",
        ),
        (
            "POST /v1/evaluate",
            {"files": [("predictions", b"[]")] * 2},
            422,
            "invalid_form",
            "twice",
        ),
        ("GET /docs", {"headers": {"Host": "a.test"}}, 403, "foreign_host", '"a.test"'),
        ("POST /v1/evaluate", {"headers": {"Origin": "null"}}, 403, "foreign_origin", '"null"'),
    ],
)
def test_bad_requests(http, route, request_options, status, code, substring):
    assert_problem(http.request(*route.split(), **request_options), status, code, substring)


@pytest.mark.parametrize(
    ("path", "methods"),
    [
        ("/v1/datasets/a", {"GET", "PUT", "DELETE"}),
        ("/v1/datasets/a/runs", {"GET", "POST"}),
        ("/v1/runs/a/tags/b", {"PUT", "DELETE"}),
        ("/v1/evaluate", {"POST"}),
        ("/static/style.css", {"GET", "HEAD"}),
    ],
)
def test_a_405_allows_every_method_of_the_path(http, path, methods):
    response = http.patch(path)
    assert_problem(response, 405, "method_not_allowed", "Not Allowed")
    assert set(response.headers["allow"].split(", ")) == methods


def test_histogram_buckets_exceed_request_timeout(http):
    assert 'evalsvc_request_seconds_bucket{le="600.0"' in http.get("/metrics").text


def test_stored_run_errors(client, http, dataset, history):
    run = history.submit_run(GOOD, "main", "a")
    other = history.submit_run(GOOD, "pr:1", "b", protocol="voc")
    other_dataset = client.push(f"{dataset}-other", GROUND_TRUTH).name
    other_dataset_run = client.submit(other_dataset, [TRUE_POSITIVE], branch="main", commit="a")
    for call, code, substring in [
        (partial(client.delete_tag, run.id, "best"), "unknown_tag", 'no tag "best"'),
        (partial(client.gate, run.id, "mian"), "missing_baseline", '"mian" is not a run'),
        (partial(client.gate, other.id, run.id), "different_options", '"voc" in this run'),
        (partial(client.gate, run.id, other_dataset_run.id), "different_versions", other_dataset),
        (
            partial(client.push_photo, other_dataset, "a.jpg", b"text"),
            "invalid_photo",
            '"a.jpg" is not',
        ),
    ]:
        assert_rejected(call, code, substring)
    delete = partial(client.delete_dataset, dataset)
    assert_rejected(delete, "dataset_has_runs", "has 2 runs", {"with_runs": True})
    badge = http.get(f"/datasets/{dataset}/badge.svg?series=absent")
    assert_problem(badge, 404, "unknown_series", 'no series "absent"')


def test_idempotency_key_reused_with_other_predictions(http, dataset):
    submit = partial(http.post, f"/v1/datasets/{dataset}/runs", headers={"Idempotency-Key": "a"})
    first = submit(json=GOOD).json()["id"]
    assert_problem(submit(json=[]), 422, "idempotency_key_reused", f"already created run {first}")


def test_gate_findings(client, http, dataset, history):
    history.submit_run(GOOD, "main", "a")
    labels = {"branch": "main", "min_score": 0.1}
    run = http.post(f"/v1/datasets/{dataset}/runs", params=labels, json=GOOD).json()
    gate = client.gate(run["id"], "main")
    assert_has_finding(gate, "no_commit", "has no commit")
    assert_has_finding(gate, "different_filters", "min_score is 0.1 here, and null in the baseline")


def test_tokens(serve):
    app = serve(**TOKENS)
    for token, route, status, code, substring in [
        ("wrong", "GET /v1/datasets", 401, "invalid_token", "EVALSVC_TOKEN"),
        ("reader", "PUT /v1/datasets/a", 403, "read_only_token", "cannot store or delete"),
        ("submitter", "PUT /v1/datasets/a", 403, "submit_only_token", "use the write token"),
        ("submitter", "POST /v1/datasets/a/runs?branch=main", 403, "protected_branch", '"main"'),
    ]:
        response = send_request(app, *route.split(), headers={"Authorization": f"Bearer {token}"})
        assert_problem(response, status, code, substring)


def test_requests_exceeding_limits(serve, monkeypatch):
    monkeypatch.setattr("evalsvc.limits.FORM_FIELDS", 2)
    monkeypatch.setattr("evalsvc.limits.OPTION_BYTES", 10)
    app = serve(max_body_bytes=2_000_000, memory_bytes=6_000_000)
    for request, code, substring in [
        ({"content": b" " * 2_000_001}, "body_too_large", "2,000,000 bytes"),
        ({"files": [("frame", b"")] * 3}, "form_too_large", "exceeds a limit"),
        ({"files": {"frame": b"x" * 11}}, "options_too_large", '"frame", the options exceed'),
        ({"content": b" " * 1_500_000}, "too_large_for_memory", "EVALSVC_MEMORY_BYTES"),
    ]:
        assert_problem(send_request(app, "POST", "/v1/evaluate", **request), 413, code, substring)


def test_a_system_without_fork(serve, monkeypatch):
    monkeypatch.delattr("os.fork")
    assert_rejected(serve, "unsupported_system", "WSL or Docker")


def test_an_upload_that_stalls(serve):
    async def iter_stalled_body():
        yield b"{"
        await asyncio.Event().wait()

    app = serve(upload_timeout=0.01)
    response = send_request(app, "POST", "/v1/evaluate", content=iter_stalled_body())
    assert_problem(response, 408, "upload_stalled", "0.01 seconds")


def test_disconnect_during_upload(serve):
    async def receive_disconnect():
        return {"type": "http.disconnect"}

    app = serve()
    response = send_request(
        lambda scope, _, asgi_send: app(scope, receive_disconnect, asgi_send),
        "POST",
        "/v1/evaluate",
        json={},
    )
    assert_problem(response, 400, "incomplete_body", "disconnected during the upload")


def test_internal_error_hides_exception_details(serve, monkeypatch):
    monkeypatch.setattr("evalsvc.server.api.routes.evaluate._evaluate_and_render", int)
    app = serve()
    body = {"ground_truth": GROUND_TRUTH, "predictions": [TRUE_POSITIVE]}
    response = send_request(app, "POST", "/v1/evaluate", json=body)
    assert_problem(response, 500, "internal_error", "See the service's log")
    assert "TypeError" not in response.text


@pytest.mark.slow
def test_corrupt_blob_store(tmp_path):
    with Service(tmp_path) as service, httpx.Client(base_url=service.url, timeout=60) as http:
        directory = service.data_dir / "blobs" / "runs"
        http.put("/v1/datasets/a", json=GROUND_TRUTH)
        run = http.post("/v1/datasets/a/runs", json=[TRUE_POSITIVE]).json()
        shutil.rmtree(directory)
        lost = http.get(f"/v1/runs/{run['id']}/predictions")
        assert_problem(lost, 503, "missing_blob", "EVALSVC_BLOB_URL")
        directory.write_text("a file instead of the directory")
        unwritten = http.post("/v1/datasets/a/runs", json=[TRUE_POSITIVE])
        assert_problem(unwritten, 507, "storage_failed", "Nothing was stored")


def test_startup_errors(serve, tmp_path):
    serve()
    with closing(sqlite3.connect(tmp_path / "evalsvc.sqlite")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '999'")
    for start, code, substring in [
        (partial(serve, "--host", "evalsvc.invalid"), "open_without_token", "EVALSVC_WRITE_TOKEN"),
        (partial(serve, queue_length=0), "invalid_setting", "EVALSVC_QUEUE_LENGTH"),
        (partial(serve, data_dir=tmp_path / "evalsvc.sqlite"), "store_unavailable", "did not open"),
        (serve, "newer_store", "Upgrade to open it"),
    ]:
        assert_rejected(start, code, substring)


@pytest.mark.slow
def test_not_ready_while_compiling(tmp_path):
    with StartingService(tmp_path, NUMBA_CACHE_DIR=tmp_path / "empty") as service:
        response = httpx.get(f"{service.url}/readyz", verify=False, timeout=60)
    assert_problem(response, 503, "not_ready", "being compiled")


def test_not_ready_if_no_worker_could_start(serve, monkeypatch):
    def fail_to_connect(descriptors):
        raise ConnectionRefusedError

    app = serve()
    monkeypatch.setattr("multiprocessing.forkserver.connect_to_new_process", fail_to_connect)
    assert_problem(send_request(app, "GET", "/readyz"), 503, "not_ready", "could start")


def test_jobs_that_cannot_finish(postgres, tmp_path):
    url = postgres.create_database()
    with (
        Service(tmp_path, database_url=url, max_jobs=2) as service,
        evalsvc.Client(service.url, retries=0) as client,
        httpx.Client(base_url=service.url, verify=False, timeout=60) as http,
        psycopg.connect(url, autocommit=True) as database,
    ):
        client.push("a", GROUND_TRUTH)
        queue = partial(http.post, "/v1/datasets/a/runs", headers={"Prefer": "respond-async"})
        lost, fatal = (queue(content=to_bytes([TRUE_POSITIVE])).json() for _ in range(2))
        assert_problem(queue(json=[TRUE_POSITIVE]), 503, "busy", "EVALSVC_MAX_JOBS=2")
        shutil.rmtree(service.data_dir / "blobs" / "jobs")
        database.execute("UPDATE jobs SET attempts = 3 WHERE id = %s", [fatal["id"]])
        with Worker(tmp_path, database_url=url):
            for job, code, substring in [
                (lost, "upload_lost", "Submit it again"),
                (fatal, "worker_died", "each of 3 attempts"),
            ]:
                details = wait_until(lambda job=job: http.get(job["status_url"]).json()["problem"])
                assert details["code"] == code
                assert substring in details["detail"]
