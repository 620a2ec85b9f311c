"""Shared benchmark helpers: workload files, service and peer processes, timing and tables."""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from api_tests.support.paths import ROOT
from api_tests.support.service import Service

DATA_DIRECTORY = Path(__file__).parent / "data"
PEER_COMMAND = [ROOT / ".venv" / "peers" / "bin" / "python", Path(__file__).with_name("peers.py")]
PROJECT_NAME = "evalsvc"
SEED = int(os.environ.get("SEED", 23))


LARGE_SHAPES = ["coco", "coco-rounded", "shelves", "many-classes"]
_OPTIONS_BY_SHAPE = {
    "aerial": {"iou_type": "obb", "max_detections": [1, 10, 3000]},
    "coco-segm": {"iou_type": "segm"},
    "coco-keypoints": {"iou_type": "keypoints"},
    "coco-lvis": {"protocol": "lvis"},
    "30-thresholds": {"iou_thresholds": [step / 40 for step in range(10, 40)]},
}


class Workload(NamedTuple):
    """Holds the shape name and the file paths of a generated workload."""

    shape: str
    ground_truth: Path
    predictions: Path

    @property
    def options(self):
        """Return the evaluation options that `shape` requires."""
        return _OPTIONS_BY_SHAPE.get(self.shape.rpartition("+")[2], {})

    @property
    def name(self):
        """Return `shape` as a valid dataset name."""
        return self.shape.replace("+", ".")

    def get_degraded_predictions(self):
        """Return the path of a copy of `predictions` without every ninth record."""
        if not (path := self.predictions.with_name("worse.json")).exists():
            records = json.loads(self.predictions.read_bytes())
            path.write_text(
                json.dumps([record for index, record in enumerate(records) if index % 9])
            )
        return path


def get_workload(shape):
    """Return the workload for `shape` and `SEED`, generating its files if they are missing."""
    directory = DATA_DIRECTORY / f"{shape}-{SEED}"
    if not (directory / "predictions.json").exists():
        script = Path(__file__).with_name("make_workload.py")
        command = [sys.executable, script, shape, directory, "--seed", str(SEED)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return Workload(shape, directory / "gt.json", directory / "predictions.json")


@contextmanager
def start_service(**settings):
    """Yield a service that runs with `settings` in a temporary directory."""
    DATA_DIRECTORY.mkdir(exist_ok=True)
    with (
        TemporaryDirectory(dir=DATA_DIRECTORY) as directory,
        Service(Path(directory), **settings) as service,
    ):
        yield service


@contextmanager
def sample_memory(service, interval_seconds=0.02):
    """Yield a list to which the memory of `service` and its workers is periodically appended."""
    samples = [service.get_memory_bytes()]
    stop_event = threading.Event()

    def collect_samples():
        while not stop_event.wait(interval_seconds):
            samples.append(service.get_memory_bytes())

    thread = threading.Thread(target=collect_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


@cache
def start_peer_process():
    """Return the process that runs the peers, starting it on the first call."""
    return subprocess.Popen(PEER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def stop_peer_process():
    """Stop the peer process, which frees the inputs of its prepared tasks."""
    start_peer_process().communicate()
    start_peer_process.cache_clear()


def call_peer_process(**request):
    """Send `request` to the peer process and return its decoded JSON response."""
    process = start_peer_process()
    print(json.dumps(request, default=str), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def get_peer_versions():
    """Return the installed version of each peer, by name."""
    return call_peer_process(index=0)


def prepare_peer_task(task, name, *paths, **options):
    """Return a function that runs `peers.prepare_<task>`'s result in the peers' process.

    The round trip adds about 0.05 ms to a peer's time.
    """
    index = call_peer_process(task=task, name=name, paths=paths, options=options)
    return partial(call_peer_process, index=index)


def run_json_command(*command):
    """Run `command` and return its standard output, decoded as JSON."""
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def run_curl(*arguments):
    """Run curl with `arguments` and return the decoded JSON response."""
    return run_json_command("curl", "--silent", "--fail", *arguments)


def to_coco_stats(summary):
    """Convert `summary` to a list like `COCOeval.stats`, with -1 for undefined values."""
    return [-1.0 if value is None else value for value in summary.values()]


def start_table(*header):
    """Print the `header` of a Markdown table, and return a function that prints one row."""

    def add_row(*cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    print()
    add_row(*header)
    print("|---" * len(header) + "|")
    return add_row


def time_tasks(tasks, repeats, *, check_results=True):
    """Call `tasks` round-robin `repeats` times, and return the median seconds by task name.

    Each task first runs once untimed. With `check_results`, exits if those results differ.
    """
    results = {name: task() for name, task in tasks.items()}
    expected = next(iter(results.values()))
    for name, result in results.items() if check_results else ():
        # Some peers sum in another order, which changes the least significant bits.
        if max(abs(a - b) for a, b in zip(result, expected, strict=True)) > 1e-12:
            raise SystemExit(
                f"Task {name} returned {result}, but the first task returned {expected}."
            )
    seconds = {name: [] for name in tasks}
    for _ in range(repeats):
        for name, task in tasks.items():
            start = time.perf_counter()
            task()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}
