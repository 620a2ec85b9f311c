import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import evalsvc
from api_tests.support.load import begin_request, make_perfect_dataset
from api_tests.support.scenes import load_example
from api_tests.support.service import Service, parse_problem, post_files, wait_for_metric

GROUND_TRUTH, PREDICTIONS = load_example()


def test_multipart_json_and_python_agree(http):
    options = {"iou_thresholds": [0.5, 0.7], "max_detections": [2, 5, 100], "curves": "all"}
    expected = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, **options).model_dump(mode="json")
    body = {"ground_truth": GROUND_TRUTH, "predictions": PREDICTIONS}
    assert post_files(http, GROUND_TRUTH, PREDICTIONS, **options).json() == expected
    assert http.post("/v1/evaluate", json=body | options).json() == expected
    assert http.post("/v1/evaluate", json=body, params=options).json() == expected


def test_a_body_of_unknown_length(http):
    body = json.dumps({"ground_truth": GROUND_TRUTH, "predictions": PREDICTIONS}).encode()
    response = http.post("/v1/evaluate", content=iter([body[:-1], b" " * 3_000_000, b"}"]))
    assert response.json()["summary"] == evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).summary


@pytest.mark.parametrize(
    ("accept", "media_type", "prefix"),
    [
        ("text/plain", "text/plain", " Average Precision"),
        ("text/markdown", "text/markdown", "## mAP 0.558"),
        ("application/json, text/plain, */*", "application/json", '{"summary":{"map"'),
        ("application/json;q=0.2, text/markdown", "text/markdown", "## mAP"),
        ("text/plain;q=high, image/png", "application/json", '{"summary"'),
    ],
)
def test_accept_header_selects_media_type(http, accept, media_type, prefix):
    response = post_files(http, GROUND_TRUTH, PREDICTIONS, {"Accept": accept})
    assert response.headers["content-type"].startswith(media_type)
    assert response.text.startswith(prefix)


def test_the_example_in_the_openapi_document_succeeds(http):
    document = http.get("/openapi.json").json()
    content_types = document["paths"]["/v1/evaluate"]["post"]["requestBody"]["content"]
    response = http.post("/v1/evaluate", json=next(iter(content_types.values()))["example"])
    assert response.json()["summary"]["ap50"] > 0.9
    assert response.json()["findings"] == []
    fields = content_types["multipart/form-data"]["schema"]["properties"]
    assert fields["predictions"]["format"] == "binary"
    assert fields.keys() > evalsvc.Options.model_fields.keys()


def test_swagger_ui_references_no_external_host(http):
    page = http.get("/docs").text
    assert "swagger-ui-bundle.js" in page
    assert "://" not in page


@pytest.mark.parametrize(
    ("request_", "status", "code"),
    [
        ({}, 422, "missing_file"),
        ({"json": {"ground_truth": GROUND_TRUTH}}, 422, "missing_file"),
        ({"files": {"gt": b"{}", "predictions": b"[]"}}, 422, "missing_file"),
        ({"files": [("predictions", b"[]")] * 2}, 422, "invalid_form"),
        (
            {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}},
            422,
            "invalid_form",
        ),
        ({"content": b'{"ground_truth": {'}, 422, "invalid_json"),
        ({"json": [1]}, 422, "invalid_record"),
        ({"content": b'{"predictions":' + b"[" * 200_000}, 413, "nested_too_deeply"),
        ({"files": {"frame": b"x" * 17_000_000}}, 413, "options_too_large"),
        ({"files": [("frame", b"")] * 10_001}, 413, "form_too_large"),
    ],
)
def test_bad_requests(http, request_, status, code):
    assert parse_problem(http.post("/v1/evaluate", **request_), status)["code"] == code


def test_a_request_cannot_name_a_path(http, tmp_path):
    path = tmp_path / "gt.json"
    path.write_text(json.dumps(GROUND_TRUTH))
    parse_problem(http.post("/v1/evaluate", json={"ground_truth": str(path), "predictions": []}))
    parse_problem(post_files(http, str(path).encode(), []))


def test_unknown_routes_return_problem_details(http):
    assert parse_problem(http.get("/v1/nothing"), 404)["code"] == "not_found"
    assert parse_problem(http.get("/v1/evaluate"), 405)["code"] == "method_not_allowed"


def test_oversized_body_is_rejected_before_upload(service):
    with socket.create_connection(("127.0.0.1", service.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/evaluate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n"
        )
        head = connection.recv(4096)
    assert head.startswith(b"HTTP/1.1 413")
    assert b"application/problem+json" in head


@pytest.mark.slow
def test_size_limit_applies_without_content_length(tmp_path):
    with Service(tmp_path, max_body_bytes=1000) as small:
        response = httpx.post(
            f"{small.url}/v1/evaluate", content=iter([b" " * 600] * 2), timeout=60
        )
    assert parse_problem(response, 413)["code"] == "body_too_large"


@pytest.mark.slow
def test_concurrent_cross_checks(http):
    with ThreadPoolExecutor(4) as pool:
        checks = [
            pool.submit(post_files, http, GROUND_TRUTH, PREDICTIONS, cross_check=True)
            for _ in range(4)
        ]
    assert {check.result().json()["cross_check"]["max_abs_difference"] for check in checks} == {0}


def test_cross_check_does_not_block_other_requests(service, http):
    ground_truth, predictions = make_perfect_dataset(
        classes=1000, images=5000
    )  # slow in pycocotools
    body = {"ground_truth": ground_truth, "predictions": predictions, "cross_check": True}
    with begin_request(service, "POST", "/v1/evaluate", body) as check:
        wait_for_metric(http, "evalsvc_requests_in_progress 2.0")
        assert post_files(http, GROUND_TRUTH, PREDICTIONS).status_code == 200
        assert not select.select([check], [], [], 0)[0]
