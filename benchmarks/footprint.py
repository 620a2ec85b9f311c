"""Measure memory per request, its scaling with input size, and startup time. Linux only."""

import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import httpx

from api_tests.support.service import build_environment
from benchmarks.harness import (
    LARGE_SHAPES,
    get_workload,
    sample_memory,
    start_service,
    start_table,
    time_tasks,
)
from benchmarks.make_workload import SHAPES
from benchmarks.run import prepare_post

_CURVE_BYTES = 10 * 101 * 5 * 8  # Per class: precision in four area ranges, and the scores.


def measure_request(shape):
    """Return the input bytes, added memory in bytes and median seconds of evaluating `shape`.

    Memory is sampled during the process's first evaluation, as later ones reuse freed memory.
    """
    workload = get_workload(shape)
    with start_service() as service:
        prepare_post(workload, service.url)
        service.kill()
        with service:  # Restart, to release the memory used to store the ground truth.
            # This request loads the ground truth.
            httpx.get(f"{service.url}/datasets/{workload.name}", timeout=60)
            post = prepare_post(workload, service.url, is_stored=True)
            with sample_memory(service) as samples:
                post()
            added_bytes = max(samples) - samples[0]
            return (
                workload.predictions.stat().st_size,
                added_bytes,
                time_tasks({"post": post}, 5)["post"],
            )


def format_elapsed_seconds(task):
    """Call `task` and return its duration in seconds, formatted with two decimals."""
    start = time.perf_counter()
    task()
    return f"{time.perf_counter() - start:.2f}"


def main():
    """Print the request memory table and the startup time table."""
    add_row = start_table("CI step", "Input, MB", "Added, MB", "Allowed, MB", "ms")
    measurements = {
        shape: measure_request(shape) for shape in (*LARGE_SHAPES, "coco-segm", "coco-x10")
    }
    for shape, (input_bytes, added_bytes, seconds) in measurements.items():
        result_bytes = SHAPES[shape].classes * _CURVE_BYTES
        values = (
            input_bytes / 1e6,
            added_bytes / 1e6,
            (2 * input_bytes + result_bytes) / 1e6 + 50,
            seconds * 1e3,
        )
        add_row(shape, *(f"{value:,.0f}" for value in values))
    growth = (
        f"{x10 / x1:.1f}x"
        for x10, x1 in zip(measurements["coco-x10"], measurements["coco"], strict=True)
    )
    add_row("coco-x10 over coco", next(growth), next(growth), "", next(growth))

    def run_serve_command(cache_directory):
        with start_service(NUMBA_CACHE_DIR=cache_directory):
            pass

    def run_evaluate_command(cache_directory):
        arguments = [sys.executable, "-m", "evalsvc", "evaluate", *get_workload("tiny")[1:3]]
        env = build_environment(NUMBA_CACHE_DIR=cache_directory)
        subprocess.run(arguments, env=env, check=True, capture_output=True)

    add_row = start_table("Startup", "After an install, s", "Later, s")
    for name, start in {
        "`serve`, until ready": run_serve_command,
        "`evaluate` on `tiny`": run_evaluate_command,
    }.items():
        with TemporaryDirectory() as cache_directory:
            add_row(
                name,
                *(
                    format_elapsed_seconds(lambda start=start: start(cache_directory))
                    for _ in range(2)
                ),
            )


if __name__ == "__main__":
    main()
