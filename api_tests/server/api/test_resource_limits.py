"""Requests respect the memory and time limits, and are cancelled when the client disconnects."""

import gzip
import io
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from PIL import Image

import evalsvc
from api_tests.support.codes import ANNOTATION, IMAGE, TRUE_POSITIVE, make_ground_truth
from api_tests.support.load import BOX, begin_request, make_perfect_dataset
from api_tests.support.scenes import load_example
from api_tests.support.service import (
    Service,
    is_alive,
    parse_problem,
    post_files,
    to_bytes,
    wait_for_metric,
    wait_until,
)
from api_tests.support.writers import zip_files
from evalsvc import limits

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory"),
]
GROUND_TRUTH, PREDICTIONS = load_example()
SUMMARY = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).summary
LOW_MEMORY_SETTINGS = {"memory_bytes": 600_000_000, "processes": 2, "NUMBA_NUM_THREADS": 2}
THRESHOLDS = [step / 129 for step in range(1, limits.IOU_THRESHOLDS + 1)]


@pytest.fixture(scope="module")
def small_service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("small"), **LOW_MEMORY_SETTINGS) as running:
        yield running


@pytest.fixture
def service(small_service):
    return small_service


def store_run(http, name, ground_truth, predictions):
    http.put(f"/v1/datasets/{name}", content=to_bytes(ground_truth)).raise_for_status()
    response = http.post(f"/v1/datasets/{name}/runs", content=to_bytes(predictions))
    return response.raise_for_status().json()["id"]


def create_expensive_request_path(http):
    """Return a request path that needs billions of random samples but little memory."""
    run = store_run(http, "wide", *make_perfect_dataset(classes=1, images=100_000))
    return f"/v1/runs/{run}/interval?resamples={limits.RESAMPLES}"


def assert_out_of_memory(http, response):
    assert parse_problem(response, 413)["code"] == "too_large_for_memory"
    assert post_files(http, GROUND_TRUTH, PREDICTIONS).json()["summary"] == SUMMARY


def test_push_stores_the_boxes_if_masks_exceed_the_memory_limit(http):
    """Each mask is a stripe whose RLE takes 130 kB."""
    stripe = {"segmentation": [[0, 10, 65_000, 10, 65_000, 20, 0, 20]]}
    ground_truth = make_ground_truth(
        *(ANNOTATION | stripe | {"id": number + 1} for number in range(3000)),
        images=[IMAGE | {"width": 65_000}],
    )
    pushed = http.put("/v1/datasets/stripes", json=ground_truth).raise_for_status().json()
    assert "too_large_for_memory" in [finding["code"] for finding in pushed["findings"]]
    request = {"url": "/v1/datasets/stripes/evaluate", "json": [TRUE_POSITIVE]}
    assert http.post(**request).json()["classes"][0]["objects"] == 3000
    assert_out_of_memory(http, http.post(**request, params={"iou_type": "segm"}))


def test_cheap_requests_bypass_expensive_ones_and_disconnect_cancels(service, http):
    path = create_expensive_request_path(http)
    with ExitStack() as stack:
        connections = [stack.enter_context(begin_request(service, "GET", path)) for _ in range(16)]
        wait_for_metric(http, "evalsvc_requests_in_progress 17.0")
        wait_until(lambda: len(service.list_running_descendants()) >= 2)
        run = store_run(http, "tiny", GROUND_TRUTH, PREDICTIONS)
        assert [each["id"] for each in http.get("/v1/datasets/tiny/runs").json()["items"]] == [run]
        assert http.get(f"/runs/{run}").status_code == 200
        for connection in connections:  # none has received a response
            connection.setblocking(False)
            with pytest.raises(BlockingIOError):
                connection.recv(1)
    wait_until(lambda: "evalsvc_requests_in_progress 1.0" in http.get("/metrics").text, timeout=10)
    wait_until(lambda: not service.list_running_descendants(), timeout=10)


def test_submissions_repeated_after_memory_errors_are_stored_once(service, http):
    path = create_expensive_request_path(http)
    ground_truth, predictions = make_perfect_dataset(classes=20, images=20)
    http.put("/v1/datasets/burst", content=to_bytes(ground_truth))
    bodies = [to_bytes(predictions) + b" " * 10**power for power in range(3, 9)]

    def submit(body):
        return http.post("/v1/datasets/burst/runs", content=gzip.compress(body, 1))

    with begin_request(service, "GET", path), ThreadPoolExecutor(len(bodies)) as pool:
        ids = [response.json()["id"] for response in pool.map(submit, bodies)]
    stored = http.get("/v1/datasets/burst/runs").json()["items"]
    assert sorted(each["id"] for each in stored) == sorted(ids)


def test_request_timeout_and_queue_limit(tmp_path):
    with (
        Service(tmp_path, request_seconds=3, processes=1, queue_length=1) as service,
        httpx.Client(base_url=service.url, timeout=60) as http,
        ThreadPoolExecutor(4) as pool,
    ):
        ground_truth, predictions = make_perfect_dataset(classes=1000, images=10_000)
        responses = pool.map(
            lambda _: post_files(http, ground_truth, predictions, cross_check="true"), range(4)
        )
        assert {response.json()["code"] for response in responses} == {"takes_too_long", "busy"}
        wait_until(lambda: not service.list_running_descendants(), timeout=10)
        assert post_files(http, GROUND_TRUTH, PREDICTIONS).json()["summary"] == SUMMARY


def test_cross_check_is_killed_on_disconnect_and_server_exit(tmp_path):
    ground_truth, predictions = make_perfect_dataset(classes=1000, images=20_000)
    body = {"ground_truth": ground_truth, "predictions": predictions, "cross_check": True}

    def wait_for_process_tree(service):
        """Wait for the server, its resource tracker, the fork server, a worker and pycocotools."""
        return wait_until(
            lambda: len(process_ids := service.list_process_tree()) == 5 and process_ids
        )

    with Service(tmp_path, processes=1) as service:
        with begin_request(service, "POST", "/v1/evaluate", body):
            process_ids = wait_for_process_tree(service)
        wait_until(lambda: not any(map(is_alive, process_ids[3:])), timeout=10)
        with begin_request(service, "POST", "/v1/evaluate", body):
            process_ids = wait_for_process_tree(service)
            service.kill()
            wait_until(lambda: not any(map(is_alive, process_ids)), timeout=10)


def test_cross_check_respects_memory_limit(http):
    scene = make_perfect_dataset(classes=1000, images=20_000)
    assert_out_of_memory(http, post_files(http, *scene, cross_check="true"))


def test_sliced_rules_on_many_classes(http):
    run = store_run(http, "many", *make_perfect_dataset(classes=4000, images=200))
    rules = [{"metric": "class_ap", "max_drop": 0, "slice": {"group": n}} for n in range(200)]
    url = f"/v1/runs/{run}/gate"
    gate = {"baseline": run, "rules": rules, "resamples": limits.RESAMPLES}
    assert parse_problem(http.post(url, json=gate), 413)["code"] == "too_many_resamples"
    allowed = gate | {"rules": [{"metric": "class_ap", "max_drop": 0}]}  # 80,000,000 values
    assert_out_of_memory(http, http.post(url, json=allowed))


def test_all_curves_of_many_classes(http):
    scene = make_perfect_dataset(classes=3800, images=1)
    response = post_files(http, *scene, curves="all", iou_thresholds=json.dumps(THRESHOLDS))
    assert_out_of_memory(http, response)


def test_millions_of_unannotated_images(http):
    images = b",".join(b'{"id":%d}' % key for key in range(3_000_000))
    ground_truth = b'{"categories":[{"id":1}],"annotations":[],"images":[%b]}' % images
    assert_out_of_memory(http, post_files(http, gzip.compress(ground_truth, 1), []))


def test_memory_limit_is_independent_of_cache_state(tmp_path):
    padded_ground_truth = gzip.compress(to_bytes(GROUND_TRUTH) + b" " * 60_000_000, 1)
    padded = to_bytes(PREDICTIONS) + b" " * 60_000_000
    service = Service(tmp_path, **LOW_MEMORY_SETTINGS)
    with service, evalsvc.Client(service.url) as client:
        client.push("padded", padded_ground_truth)
        assert client.submit("padded", padded).summary == SUMMARY
    with service, evalsvc.Client(service.url) as client:
        assert client.submit("padded", padded).summary == SUMMARY


def test_gate_is_routed_to_worker_that_cached_the_run(service, http):
    path = create_expensive_request_path(http)
    with begin_request(service, "GET", path):  # occupies one worker; the other evaluates the run
        wait_for_metric(http, "evalsvc_requests_in_progress 2.0")
        run = store_run(http, "cached", GROUND_TRUTH, PREDICTIONS)
        blobs = service.data_dir.glob("blobs/runs/*/predictions.npz")
        max(blobs, key=lambda blob: blob.stat().st_mtime_ns).unlink()
    wait_for_metric(http, "evalsvc_requests_in_progress 1.0")
    assert http.post(f"/v1/runs/{run}/gate", json={"baseline": run}).status_code == 200
    assert http.get(f"/v1/runs/{run}/errors").status_code == 200
    assert http.get(f"/runs/{run}/panels/confusion").status_code == 200


def test_a_later_upload_does_not_change_what_is_cached(http):
    """Large uploads reuse the same shared memory buffer."""
    ground_truth, predictions = make_perfect_dataset(classes=2, images=60_000)
    run = store_run(http, "first", ground_truth, predictions)
    http.post("/v1/evaluate", content=b"x" * 3_000_000)
    slices = http.get(f"/v1/runs/{run}/slices?slice_by=group").json()["slices"]
    assert [each["images"] for each in slices] == [300] * 200


def sample_extreme_options(choose):
    ranges = {f"up_to_{size}": [0, 100 + size] for size in range(limits.AREA_RANGES)}
    max_detections = list(
        range(limits.MAX_DETECTIONS - limits.MAX_DETECTIONS_VALUES + 1, limits.MAX_DETECTIONS + 1)
    )
    extremes = {
        "iou_thresholds": THRESHOLDS,
        "area_ranges": ranges,
        "max_detections": max_detections,
        "curves": "all",
        "class_agnostic": True,
        "include": ["confusion", "errors", "slices", "nms_sweep", "images"],
    }
    return {name: value for name, value in extremes.items() if choose([True, False])}


@pytest.mark.parametrize("seed", range(8))
def test_option_limit_boundaries(http, seed):
    choose = random.Random(seed).choice
    ground_truth, predictions = make_perfect_dataset(choose([1, limits.CLASSES]), choose([1, 200]))
    body = {"ground_truth": ground_truth, "predictions": predictions} | sample_extreme_options(
        choose
    )
    response = http.post("/v1/evaluate", json=body)
    assert response.status_code in (200, 413), response.text
    assert post_files(http, GROUND_TRUTH, PREDICTIONS).json()["summary"] == SUMMARY


@pytest.mark.parametrize("seed", range(6))
def test_gate_limit_boundaries(client, http, seed):
    choose = random.Random(seed).choice
    ground_truth, predictions = make_perfect_dataset(choose([2, 200]), images=choose([1, 2]))
    scoring = sample_extreme_options(choose)
    scoring = {name: scoring[name] for name in scoring.keys() - {"curves", "include"}}
    client.push("corner", ground_truth)
    run = client.submit("corner", predictions, **scoring).id
    rule = {"metric": choose(["map", "class_ap"]), "slice": choose([None, {"group": 0}])}
    rules = [rule | {"max_drop": n / 1000} for n in range(choose([1, limits.GATE_RULES]))]
    gate = {"baseline": run, "rules": rules, "resamples": choose([100, limits.RESAMPLES])}
    response = http.post(f"/v1/runs/{run}/gate", json=gate | {"min_objects": 1})
    assert response.status_code == 413 or response.json()["verdict"] == "pass", response.text
    assert post_files(http, GROUND_TRUTH, PREDICTIONS).json()["summary"] == SUMMARY


def test_nms_sweep_memory_is_independent_of_threshold_count(http):
    ground_truth, predictions = make_perfect_dataset(classes=1000, images=1000)
    boxes = [[20 * n, 0, 9, 9] for n in range(1, 100)]
    predictions += [each | {"bbox": box, "score": 0.1} for each in predictions for box in boxes]
    run = store_run(http, "sweep", ground_truth, predictions)
    values = ",".join(str(step / 20) for step in range(1, 21))
    trials = http.get(f"/v1/runs/{run}/nms_sweep?nms_values={values}").json()["trials"]
    assert [trial["map"] for trial in trials] == pytest.approx([1] * 21)


def test_an_archive_of_many_members(http):
    ground_truth, predictions = make_perfect_dataset(classes=1, images=1)
    members = {f"notes/{number}.md": b"" for number in range(50_000)}
    archive = zip_files(members | {"gt.json": to_bytes(ground_truth)})
    assert post_files(http, archive, predictions).json()["summary"]["ap50"] == pytest.approx(1)


def test_image_file_lookup_in_large_dataset(http):
    images = [{"id": key, "file_name": f"clip{key % 3}/{key // 3}.png"} for key in range(60_000)]
    ground_truth = {"images": images, "categories": [{"id": 1}], "annotations": []}
    ground_truth["annotations"].append({"id": 1, "image_id": 0, "category_id": 1, "bbox": BOX})
    http.put("/v1/datasets/clips", content=to_bytes(ground_truth))
    image_file = io.BytesIO()
    Image.new("L", (1, 1)).save(image_file, "PNG")
    for name, status in {"clip2/77.png": 204, "Clip1/77.png": 204, "77.png": 404}.items():
        response = http.put(f"/v1/datasets/clips/photos/{name}", content=image_file.getvalue())
        assert response.status_code == status
    assert http.get("/v1/datasets/clips/photos/clip1/77.png").content == image_file.getvalue()
