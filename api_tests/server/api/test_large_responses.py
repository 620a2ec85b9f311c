"""Unread responses are limited in total size and in time."""

from contextlib import ExitStack

import httpx
import pytest

from api_tests.support.load import begin_request, make_perfect_dataset
from api_tests.support.service import Service, parse_problem, to_bytes, wait_for_metric

pytestmark = pytest.mark.slow

GROUND_TRUTH, [PREDICTION] = make_perfect_dataset(classes=1, images=1)
PREDICTION_COUNT = 400_000  # the export has about 27 MB, more than the socket buffers hold
MEMORY_BYTES = 16 * 60_000_000  # the budget holds two exports


def create_export_path(http):
    predictions = [PREDICTION | {"bbox": [n, 1, 9, 9]} for n in range(PREDICTION_COUNT)]
    http.put("/v1/datasets/a", json=GROUND_TRUTH).raise_for_status()
    run = http.post("/v1/datasets/a/runs", content=to_bytes(predictions)).raise_for_status().json()
    return f"/v1/runs/{run['id']}/predictions"


def begin_unread_export(service, path, stack):
    connection = stack.enter_context(begin_request(service, "GET", path))
    assert connection.recv(12) == b"HTTP/1.1 200"


def test_unread_exports_are_limited_and_do_not_block_shutdown(tmp_path):
    with (
        Service(tmp_path, memory_bytes=MEMORY_BYTES, shutdown_seconds=1) as service,
        httpx.Client(base_url=service.url, timeout=60) as http,
        ExitStack() as stack,
    ):
        path = create_export_path(http)
        begin_unread_export(service, path, stack)
        assert len(http.get(path).json()) == PREDICTION_COUNT
        wait_for_metric(http, "evalsvc_requests_in_progress 2.0")
        begin_unread_export(service, path, stack)
        assert parse_problem(http.get(path), 503)["code"] == "busy"
        assert http.get("/v1/datasets").status_code == 200
        assert "BufferError" not in service.log.read_text()
        service.process.terminate()
        service.process.wait(30)  # the readers would time out after 60 seconds


def test_stalled_reader_is_disconnected(tmp_path):
    with (
        Service(tmp_path, memory_bytes=MEMORY_BYTES, upload_timeout=3) as service,
        httpx.Client(base_url=service.url, timeout=60) as http,
        ExitStack() as stack,
    ):
        path = create_export_path(http)
        for _ in range(2):
            begin_unread_export(service, path, stack)
        wait_for_metric(http, "evalsvc_requests_in_progress 1.0")
        assert len(http.get(path).json()) == PREDICTION_COUNT
