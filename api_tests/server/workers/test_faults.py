"""What callers and the log see when a worker, the fork server or the service is killed."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

import evalsvc
from api_tests.support.load import make_perfect_dataset
from api_tests.support.scenes import load_example
from api_tests.support.service import (
    Service,
    StartingService,
    is_alive,
    parse_problem,
    post_files,
    read_stat_fields,
    wait_until,
)

pytestmark = pytest.mark.slow

GROUND_TRUTH, PREDICTIONS = load_example()
SUMMARY = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).summary
SLOW_SCENE = make_perfect_dataset(classes=1000, images=20_000)  # for pycocotools


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("faults"), processes=1) as running:
        yield running


def wait_for_cross_check(service):
    """Return the pids of the worker and of its pycocotools process."""
    [worker] = wait_until(lambda: list(filter(service.list_children, service.list_workers())))
    return worker, service.list_children(worker)[0]


def assert_evaluates(http):
    assert post_files(http, GROUND_TRUTH, PREDICTIONS).json()["summary"] == SUMMARY


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGUSR1])
def test_killed_worker_is_a_logged_503(service, http, signal_number):
    with ThreadPoolExecutor() as threads:
        future = threads.submit(post_files, http, *SLOW_SCENE, cross_check="true")
        worker, subprocess_pid = wait_for_cross_check(service)
        os.kill(worker, signal_number)
        problem = parse_problem(future.result(), 503)
    assert problem["code"] == "worker_died"
    assert f"signal {signal_number:d}" in problem["detail"]
    assert f"terminated by signal {signal_number:d}" in service.log.read_text()
    wait_until(lambda: not is_alive(subprocess_pid), timeout=10)
    assert_evaluates(http)


def test_killed_idle_worker_fails_no_request(service, http):
    assert_evaluates(http)
    [worker] = service.list_workers()
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not read_stat_fields(worker))
    wait_until(lambda: not service.list_running_descendants())  # the exit has been reported
    assert_evaluates(http)
    assert "idle worker process was terminated by signal 9" in service.log.read_text()


def test_readiness_waits_for_a_new_fork_server(service, http):
    assert_evaluates(http)
    [worker] = service.list_workers()
    fork_server = int(read_stat_fields(worker)[1])
    os.kill(fork_server, signal.SIGKILL)
    wait_until(lambda: not is_alive(fork_server))
    wait_until(lambda: service.is_ready() and service.list_workers())  # only /readyz starts one
    wait_until(lambda: not is_alive(worker), timeout=10)
    assert_evaluates(http)


def test_no_process_outlives_a_service_killed_while_compiling(tmp_path):
    cache_directory = tmp_path / "kernels"
    with StartingService(tmp_path, NUMBA_CACHE_DIR=cache_directory) as service:
        wait_until(cache_directory.exists)
        pids = service.list_process_tree()
        assert len(pids) == 3  # the server, its resource tracker and the fork server
        service.kill()
        wait_until(lambda: not any(map(is_alive, pids)), timeout=10)


def test_requests_cancelled_during_start_leave_no_worker(tmp_path):
    with StartingService(tmp_path, processes=1) as service:
        for _ in range(5):
            with suppress(httpx.TimeoutException):
                httpx.get(f"{service.url}/v1/runs/absent", verify=False, timeout=0.05)
        wait_until(service.is_ready)
        assert len(service.list_workers()) <= 2  # the regular and the reserved one
        service.process.send_signal(signal.SIGINT)
        service.process.wait(30)


def test_shutdown_timeout_returns_503(tmp_path):
    with (
        Service(tmp_path, shutdown_seconds=1) as service,
        httpx.Client(base_url=service.url, timeout=60) as http,
        ThreadPoolExecutor() as threads,
    ):
        future = threads.submit(post_files, http, *SLOW_SCENE, cross_check="true")
        wait_for_cross_check(service)
        pids = service.list_process_tree()
        service.process.terminate()
        assert parse_problem(future.result(), 503)["code"] == "not_ready"
        wait_until(lambda: not any(map(is_alive, pids)), timeout=20)
