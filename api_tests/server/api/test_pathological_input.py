"""Concurrent pathological inputs against a service with a 4 GB memory limit."""

import gzip
import sys
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest

from api_tests.support.scenes import EXPLICIT_OPTIONS, load_example, make_crowded_image
from api_tests.support.service import (
    MEMORY_LIMITED_SETTINGS,
    Service,
    parse_problem,
    post_files,
    to_bytes,
)
from api_tests.support.writers import zip_files

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc"),
]
GROUND_TRUTH, PREDICTIONS = load_example()


@pytest.fixture(scope="module")
def memory_limited_service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("capped"), **MEMORY_LIMITED_SETTINGS) as service:
        yield service


@pytest.fixture
def service(memory_limited_service):
    return memory_limited_service


def post_concurrently(http, count, ground_truth, predictions):
    files = to_bytes(ground_truth), to_bytes(predictions)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: post_files(http, *files, **EXPLICIT_OPTIONS), range(count)))


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_decompression_bombs(http, compress):
    for response in post_concurrently(http, 8, GROUND_TRUTH, compress(b" " * 10_000_000) * 1000):
        parse_problem(response, 413)


def test_files_exceeding_memory_together_are_queued(http):
    padded = zstd.compress(to_bytes(PREDICTIONS) + b" " * 250_000_000)
    responses = post_concurrently(http, 20, GROUND_TRUTH, padded)
    assert [response.status_code for response in responses] == [200] * 20


def test_body_exceeding_memory_is_rejected_before_upload(service):
    with closing(HTTPConnection("127.0.0.1", service.port)) as connection:
        connection.request("POST", "/v1/evaluate", headers={"Content-Length": str(10**9)})
        assert b"too_large_for_memory" in connection.getresponse().read()


def test_deep_nesting(http):
    deep = b'[{"image_id":1,"extra":' + b"[" * 1_000_000
    assert parse_problem(post_files(http, GROUND_TRUTH, deep), 413)["code"] == "nested_too_deeply"


def test_a_million_classes(http):
    ground_truth = GROUND_TRUTH | {"categories": [{"id": key} for key in range(1_000_000)]}
    assert (
        parse_problem(post_files(http, ground_truth, PREDICTIONS), 413)["code"]
        == "too_many_classes"
    )


@pytest.mark.parametrize("spread", [1, 5000])
def test_one_image_with_100_000_boxes_on_each_side(http, spread):
    for response in post_concurrently(http, 3, *make_crowded_image(spread)):
        assert response.json()["classes"][0]["objects"] == 100_000


def test_no_memory_leak_over_2000_mixed_requests(tmp_path):
    ground_truth, body = to_bytes(GROUND_TRUTH), to_bytes(PREDICTIONS)
    archive = zip_files({"predictions.json": body})

    def send_ten_requests(http):
        http.put("/v1/datasets/val", content=ground_truth)
        run = http.post("/v1/datasets/val/runs", content=body).json()["id"]
        gate = {"baseline": run, "resamples": 100}
        return [
            post_files(http, ground_truth, archive).status_code,
            post_files(http, ground_truth, body[:-9]).status_code,
            http.post(f"/v1/runs/{run}/gate", json=gate).status_code,
            http.get(f"/v1/runs/{run}/errors").status_code,
            http.get(f"/runs/{run}").status_code,
            http.get(f"/nowhere/{run}").status_code,
            http.get("/metrics").status_code,
            http.delete(f"/v1/runs/{run}").status_code,
        ]

    with Service(tmp_path) as service, httpx.Client(base_url=service.url, timeout=60) as http:
        sizes = []
        for _ in range(220):
            assert send_ten_requests(http) == [200, 422, 200, 200, 200, 404, 200, 204]
            # Exclude shared library pages, whose PSS changes as other processes start and exit.
            sizes.append(
                service.get_memory_bytes("Pss_Anon") + service.get_memory_bytes("Pss_Shmem")
            )
    assert sizes[19] > 0
    assert sizes[-1] - sizes[19] < 10_000_000
