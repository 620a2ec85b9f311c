"""Real `evalsvc` processes: services on free loopback ports, and workers."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import httpx

_EXCLUDED_VARIABLE_PREFIXES = ("EVALSVC_", "GITHUB_", "GITLAB_", "CI", "AWS_")
# The limit counts what is allocated, even if it is never touched, such as the threads' stacks.
MEMORY_LIMITED_SETTINGS = {
    "prefix": ["bash", "-c", 'ulimit -d 3906250; exec "$@"', "-"],
    "memory_bytes": 4_000_000_000,
    "NUMBA_NUM_THREADS": 2,
    "OMP_NUM_THREADS": 2,
}
# A script prelude that simulates a container whose user id has no passwd entry.
NO_HOME_PRELUDE = """
import os, pwd
for name in ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
"""


def _cycle_worker_ports():
    """Cycle through ports that no other process is assigned before their server starts.

    They are below the ephemeral range, and disjoint between pytest's workers.
    """
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(20_000 + worker % workers, 32_768, workers))
    random.Random().shuffle(ports)  # another pytest may be running
    return cycle(ports)


_PORTS = _cycle_worker_ports()


def find_free_ports(count):
    return list(islice(filter(_is_free, _PORTS), count))


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {condition}"
        time.sleep(0.03)
    return result


def wait_for_metric(http, line):
    wait_until(lambda: line in http.get("/metrics").text.splitlines())


def build_environment(**settings):
    """Return the environment with `settings` added. Lowercase names get the prefix EVALSVC_."""
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(_EXCLUDED_VARIABLE_PREFIXES)
    }
    return inherited | {
        name if name.isupper() else f"EVALSVC_{name.upper()}": str(value)
        for name, value in settings.items()
    }


class EvalsvcProcess:
    def __init__(self, directory, *, prefix=(), **settings):
        directory.mkdir(exist_ok=True)
        self.data_dir, self.log, self.prefix = directory / "data", directory / "log", prefix
        self.env = build_environment(data_dir=self.data_dir, **settings)

    def __enter__(self):
        command = [*self.prefix, sys.executable, "-m", "evalsvc", *self.arguments]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        try:
            wait_until(lambda: self.process.poll() is not None or self.is_ready())
            assert self.process.poll() is None, self.log.read_text()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        # pytest shows this under a failed test, where a bare status would not tell the cause.
        with self.log.open() as log:
            sys.stderr.writelines(line for line in log if "Traceback" in line)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def list_process_tree(self):
        """Return the pids of the process and all its descendants."""
        pids = [self.process.pid]
        parents = {}
        for path in Path("/proc").glob("[0-9]*"):
            if fields := read_stat_fields(path.name):
                parents[int(path.name)] = int(fields[1])
        for pid in pids:
            pids += [child for child, parent in parents.items() if parent == pid]
        return pids

    def list_running_descendants(self):
        """Return the pids of the descendants that have a runnable thread."""
        return [pid for pid in self.list_process_tree()[1:] if is_running(pid)]

    def list_workers(self):
        """Return the pids of the fork server's children."""
        children = self.list_children(self.process.pid)
        return [pid for child in children for pid in self.list_children(child)]

    def list_children(self, parent):
        pids = self.list_process_tree()
        return [pid for pid in pids if read_stat_fields(pid)[1:2] == [str(parent)]]

    def get_cpu_seconds(self):
        """Return the CPU time of the process tree, including exited processes."""
        ticks = sum(
            int(field) for pid in self.list_process_tree() for field in read_stat_fields(pid)[11:15]
        )
        return ticks / os.sysconf("SC_CLK_TCK")

    def get_memory_bytes(self, field="Pss"):
        """Return the memory of the process tree, with shared pages counted once."""
        total = 0
        for pid in self.list_process_tree():
            with suppress(OSError, IndexError):
                rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
                total += 1024 * int(rollup.split(f"{field}:")[1].split()[0])
        return total


def read_stat_fields(pid):
    """Return the fields of /proc/`pid`/stat after the name, or [] if the process has exited."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def is_running(pid):
    with suppress(OSError):
        threads = Path(f"/proc/{pid}/task").iterdir()
        return any(read_stat_fields(f"{pid}/task/{each.name}")[:1] == ["R"] for each in threads)
    return False


def is_alive(pid):
    return read_stat_fields(pid)[:1] not in ([], ["Z"])


class Service(EvalsvcProcess):
    def __init__(self, directory, **settings):
        super().__init__(directory, **settings)
        [self.port] = find_free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.arguments = ["serve", "--port", str(self.port)]

    def is_ready(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/readyz", verify=False, timeout=60).is_success


class StartingService(Service):
    """A service that counts as ready before its kernels are loaded."""

    def is_ready(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/healthz", verify=False, timeout=60).is_success


class Worker(EvalsvcProcess):
    arguments = ("worker",)

    def is_ready(self):
        return "worker_started" in self.log.read_text()


def to_bytes(value):
    if isinstance(value, Path):
        return value.read_bytes()
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def post_files(http, ground_truth, predictions, headers=None, **options):
    files = {"ground_truth": to_bytes(ground_truth), "predictions": to_bytes(predictions)}
    fields = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in options.items()}
    return http.post("/v1/evaluate", files=files, data=fields, headers=headers)


def parse_problem(response, status=422):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    return response.json()
