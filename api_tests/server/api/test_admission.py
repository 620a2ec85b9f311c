import json
import select
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import httpx
import pytest

import evalsvc
from api_tests.support.load import begin_request, make_perfect_dataset
from api_tests.support.scenes import load_example
from api_tests.support.service import (
    Service,
    parse_problem,
    post_files,
    to_bytes,
    wait_for_metric,
    wait_until,
)

pytestmark = pytest.mark.slow

GROUND_TRUTH, PREDICTIONS = load_example()
BODY = to_bytes({"ground_truth": GROUND_TRUTH, "predictions": PREDICTIONS}) + b" " * 1_200_000
SUMMARY = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).summary


def begin_upload(service, size=None):
    """Send only the headers. The server sends 100 Continue once it reads the body."""
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=60)
    connection.sendall(
        b"POST /v1/evaluate HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
        b"Content-Length: %d\r\n\r\n" % (size or len(BODY))
    )
    return connection


def is_admitted(connection):
    return connection.recv(4096).startswith(b"HTTP/1.1 100")


def finish_upload(connection):
    connection.sendall(BODY)
    return connection.recv(12)


def test_uploads_queue_and_overflow_is_rejected(tmp_path):
    ground_truth, predictions = make_perfect_dataset(classes=1000, images=20_000)
    slow = {"ground_truth": ground_truth, "predictions": predictions, "cross_check": True}
    large_body = BODY + b" " * 5_000_000
    with Service(tmp_path, work_bytes=1, queue_length=1) as service, ExitStack() as stack:
        http = stack.enter_context(httpx.Client(base_url=service.url, timeout=60))
        threads = stack.enter_context(ThreadPoolExecutor())
        with begin_request(service, "POST", "/v1/evaluate", to_bytes(slow) + b" " * 2_000_000):
            wait_until(lambda: any(map(service.list_children, service.list_workers())))
            queued = threads.submit(http.post, "/v1/evaluate", content=large_body)
            wait_for_metric(http, "evalsvc_requests_waiting 1.0")
            # Small requests are never queued.
            assert post_files(http, GROUND_TRUTH, PREDICTIONS).status_code == 200
            rejected = http.post("/v1/evaluate", content=large_body)
            assert parse_problem(rejected, 503)["code"] == "busy"
            assert rejected.headers["retry-after"] == "5"
        # The disconnect releases the memory.
        assert queued.result().json()["summary"] == SUMMARY


@pytest.mark.parametrize("sent_bytes", [1, 3_000_000])
def test_idle_uploads_do_not_block_others(tmp_path, sent_bytes):
    with (
        Service(tmp_path, work_bytes=2_000_000, memory_bytes=4_000_000_000) as service,
        httpx.Client(base_url=service.url, timeout=30) as http,
        ExitStack() as stack,
    ):
        idle = [stack.enter_context(begin_upload(service, 500_000_000)) for _ in range(3)]
        for connection in idle:
            assert is_admitted(connection)
            connection.sendall(b" " * sent_bytes)
        response = http.post("/v1/evaluate", content=BODY + b" " * 5_000_000)
        assert response.json()["summary"] == SUMMARY
        assert not select.select(idle, [], [], 0)[0]  # they have not timed out


def test_slow_upload_over_the_budget_does_not_starve_others(tmp_path):
    with (
        Service(tmp_path, work_bytes=2_000_000, memory_bytes=4_000_000_000) as service,
        httpx.Client(base_url=service.url, timeout=30) as http,
        begin_upload(service, 500_000_000) as slow,
        ThreadPoolExecutor() as threads,
    ):
        slow.sendall(b" " * 3_000_000)
        future = threads.submit(http.post, "/v1/evaluate", content=BODY + b" " * 5_000_000)
        wait_until(lambda: slow.send(b" ") and future.done())
        assert future.result().json()["summary"] == SUMMARY


def test_concurrent_uploads_return_correct_results(tmp_path):
    with (
        Service(tmp_path, work_bytes=2_500_000) as service,
        httpx.Client(base_url=service.url, timeout=60) as http,
        ThreadPoolExecutor(32) as pool,
    ):
        responses = list(
            pool.map(lambda body: http.post("/v1/evaluate", content=body), [BODY] * 32)
        )
    assert [response.json()["summary"] for response in responses] == [SUMMARY] * 32


def test_a_stalled_upload_times_out(tmp_path):
    with Service(tmp_path, upload_timeout=0.2) as service, begin_upload(service) as connection:
        assert connection.recv(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_sigterm_completes_in_flight_requests(tmp_path):
    with Service(tmp_path) as service, begin_upload(service) as connection:
        assert is_admitted(connection)
        service.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            service.process.wait(0.5)
        assert finish_upload(connection) == b"HTTP/1.1 200"
        service.process.wait(60)


def test_server_keep_alive_exceeds_client_keep_alive(service):
    """If both timeouts expired together, a request sent at that moment would be lost."""
    with socket.create_connection(("127.0.0.1", service.port), timeout=60) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        response = HTTPResponse(connection)
        response.begin()
        response.read()
        assert not select.select([connection], [], [], httpx.Limits().keepalive_expiry + 0.5)[0]


def test_logs_and_metrics(http, service):
    response = http.get("/v1/runs/a%0Ab?secret", headers={"X-Request-Id": "build-17"})
    assert response.headers["x-request-id"] == "build-17"
    wait_until(lambda: "build-17" in service.log.read_text())  # it is written after the response
    assert 'seconds_count{operation="get_run",status="404"}' in http.get("/metrics").text
    [line] = (line for line in service.log.read_text().splitlines() if "build-17" in line)
    assert json.loads(line).items() >= {"path": "/v1/runs/a\nb", "status": 404}.items()
    assert "secret" not in line
