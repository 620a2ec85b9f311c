"""Time request bursts and worst-case inputs on a service limited to 4 GB. Linux only."""

import asyncio
import gzip
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
from anyio.from_thread import start_blocking_portal

import evalsvc
from api_tests.support.load import make_perfect_dataset
from api_tests.support.scenes import EXPLICIT_OPTIONS, make_crowded_image
from api_tests.support.service import MEMORY_LIMITED_SETTINGS, post_files, to_bytes
from benchmarks.harness import get_workload, sample_memory, start_service, start_table
from evalsvc import limits


def measure_burst(client_count, ground_truth, predictions, expected=None, **options):
    """Post the same evaluation from `client_count` threads, checking the `expected` summary.

    Returns table cells: status counts, seconds, peak MB and the maximum `/healthz` latency.
    """
    with (
        start_service(**MEMORY_LIMITED_SETTINGS) as service,
        httpx.Client(base_url=service.url, timeout=600) as http,
        ThreadPoolExecutor(client_count) as pool,
        sample_memory(service) as samples,
    ):
        files, health_latencies, start = (
            (to_bytes(ground_truth), to_bytes(predictions)),
            [0],
            time.perf_counter(),
        )
        futures = [pool.submit(post_files, http, *files, **options) for _ in range(client_count)]
        while not all(future.done() for future in futures):
            health_latencies.append(http.get("/healthz").elapsed.total_seconds())
            time.sleep(0.02)
        seconds, responses = time.perf_counter() - start, [future.result() for future in futures]
        assert not expected or all(response.json()["summary"] == expected for response in responses)
        statuses = Counter(response.status_code for response in responses)
        status_summary = ", ".join(f"{count} x {status}" for status, count in statuses.items())
    return (
        status_summary,
        f"{seconds:.1f}",
        f"{max(samples) / 1e6:,.0f}",
        f"{max(health_latencies):.2f}",
    )


def build_expensive_requests(client):
    """Return the method, path and body of small but CPU-intensive requests, by name."""
    large = get_workload("many-classes")
    client.push("large", large.ground_truth)
    run_path = f"/v1/runs/{client.submit('large', large.predictions).id}"
    baseline_id = client.submit("large", large.get_degraded_predictions()).id
    rule = {"metric": "class_ap", "max_drop": 0}
    gate = {"baseline": baseline_id, "resamples": limits.RESAMPLES, "rules": [rule]}
    ground_truth, predictions = make_perfect_dataset(classes=1000, images=20_000)
    cross_check = {"ground_truth": ground_truth, "predictions": predictions, "cross_check": True}
    ground_truth, predictions = make_perfect_dataset(classes=3800, images=1)
    curves = {"ground_truth": ground_truth, "predictions": predictions, "curves": "all"}
    curves["iou_thresholds"] = [step / 129 for step in range(1, limits.IOU_THRESHOLDS + 1)]
    images = b",".join(b'{"id":%d}' % record_id for record_id in range(13_000_000))
    id_only_dataset = b'{"categories":[{"id":1}],"annotations":[],"images":[%b]}' % images
    return {
        "Interval, 20,000 resamples": (
            "GET",
            f"{run_path}/interval?resamples={limits.RESAMPLES}",
            b"",
        ),
        "Gate, 20,000 resamples": ("POST", f"{run_path}/gate", to_bytes(gate)),
        "NMS sweep": ("GET", f"{run_path}/nms_sweep", b""),
        "Cross-check": ("POST", "/v1/evaluate", to_bytes(cross_check)),
        "All curves of 3,800 classes": ("POST", "/v1/evaluate", to_bytes(curves)),
        "13 million ID-only images": (
            "PUT",
            "/v1/datasets/bare",
            gzip.compress(id_only_dataset, 1),
        ),
    }


@contextmanager
def run_concurrent_clients(service, method, path, body):
    """Repeat a request back to back from 16 clients, which all disconnect on exit."""

    async def repeat_request(http):
        while True:
            await http.request(method, path, content=body)

    async def run_clients():
        async with httpx.AsyncClient(base_url=service.url, timeout=None, verify=False) as http:
            await asyncio.gather(*(repeat_request(http) for _ in range(16)))

    with start_blocking_portal() as portal:
        future = portal.start_task_soon(run_clients)
        yield
        assert future.cancel(), future.exception()


def measure_seconds(task):
    """Call `task` and return its duration in seconds."""
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def measure_latency_under_load():
    """Print the maximum latency of 20 cheap requests during each expensive request.

    Also prints the service's CPU time in the third second after the clients disconnect.
    """
    add_row = start_table(
        "16 concurrent clients",
        "Listing, s",
        "Submitting `tiny`, s",
        "CPU after disconnect, s",
        "Peak MB",
    )
    tiny = get_workload("tiny")
    with (
        start_service(**MEMORY_LIMITED_SETTINGS) as service,
        evalsvc.Client(service.url, retries=0) as client,
    ):
        client.push("tiny", tiny.ground_truth)
        for name, request in build_expensive_requests(client).items():
            list_latencies = []
            submit_latencies = []
            with sample_memory(service, 0.2) as samples, run_concurrent_clients(service, *request):
                for _ in range(20):
                    time.sleep(0.3)
                    list_latencies.append(measure_seconds(lambda: list(client.datasets())))
                    submit_latencies.append(
                        measure_seconds(lambda: client.submit("tiny", tiny.predictions))
                    )
            time.sleep(2)
            initial_cpu_seconds = service.get_cpu_seconds()
            time.sleep(1)
            seconds = (
                max(list_latencies),
                max(submit_latencies),
                service.get_cpu_seconds() - initial_cpu_seconds,
            )
            add_row(name, *(f"{each:.2f}" for each in seconds), f"{max(samples) / 1e6:,.0f}")


def main():
    """Print the latency table and the burst table."""
    measure_latency_under_load()

    add_row = start_table("Input", "Responses", "Seconds", "Peak MB", "Slowest `/healthz`, s")
    _, ground_truth, predictions = get_workload("coco")
    summary = evalsvc.evaluate(ground_truth, predictions).summary
    add_row("32 clients, `coco`", *measure_burst(32, ground_truth, predictions, summary))
    compressed = [gzip.compress(path.read_bytes(), 1) for path in (ground_truth, predictions)]
    add_row("32 clients, `coco` in gzip", *measure_burst(32, *compressed, summary))
    ground_truth, boxes = make_crowded_image(spread=1)
    add_row(
        "One image, 100,000 overlapping boxes per input",
        *measure_burst(1, ground_truth, boxes, **EXPLICIT_OPTIONS),
    )
    add_row(
        "10 GB of spaces in gzip",
        *measure_burst(1, ground_truth, gzip.compress(b" " * 10**7) * 1000),
    )
    add_row(
        "A million opening brackets", *measure_burst(1, ground_truth, b'[{"extra":' + b"[" * 10**6)
    )
    classes = [{"id": record_id} for record_id in range(10**6)]
    add_row("A million classes", *measure_burst(1, ground_truth | {"categories": classes}, []))


if __name__ == "__main__":
    main()
