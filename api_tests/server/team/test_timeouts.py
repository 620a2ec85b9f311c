"""An unresponsive PostgreSQL or S3 server causes 503, and a slow operation does not."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import httpx
import psycopg
import pytest
import sqlalchemy as sa

from api_tests.support.scenes import load_example
from api_tests.support.servers import PgBouncer
from api_tests.support.service import Service, Worker, parse_problem, to_bytes, wait_until
from evalsvc.errors import UnavailableError
from evalsvc.server.storage import blobs, postgres_connection
from evalsvc.server.storage.database import Database

GROUND_TRUTH, PREDICTIONS = map(to_bytes, load_example())
SUBMISSION = {"url": "/v1/datasets/val/runs", "content": PREDICTIONS}


@contextmanager
def suspend_processes(pids):
    def send_signal(number):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        send_signal(signal.SIGCONT)


@contextmanager
def suspend_postgres(postgres):
    postmaster = int(Path(postgres.directory, "postmaster.pid").read_text().split()[0])
    with psycopg.connect(f"postgresql://tests@127.0.0.1:{postgres.port}/postgres") as connection:
        backends = [pid for [pid] in connection.execute("SELECT pid FROM pg_stat_activity")]
    with suspend_processes([postmaster, *backends]):
        yield


@contextmanager
def run_throttling_proxy(port, bytes_per_second):
    """Yield the port of a proxy to `port` that limits the rate of each connection."""

    def forward_bytes(source, target):
        with suppress(OSError):
            while chunk := source.recv(1 << 18):
                target.sendall(chunk)
                time.sleep(len(chunk) / bytes_per_second)

    def accept_connections():
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for each in pair:
                    stack.callback(close_socket, each)
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=forward_bytes, args=ends, daemon=True).start()

    def close_socket(connection):
        with connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    with ExitStack() as stack:
        listener = socket.create_server(("127.0.0.1", 0))
        stack.callback(close_socket, listener)
        threading.Thread(target=accept_connections, daemon=True).start()
        yield listener.getsockname()[1]


def assert_requests_get_503(http):
    with ThreadPoolExecutor() as pool:
        readiness = pool.submit(http.get, "/readyz", timeout=14)
        for response in (http.post(**SUBMISSION), readiness.result()):
            assert parse_problem(response, 503)["code"] == "store_unavailable"


@pytest.fixture
def http(team_settings, tmp_path):
    with (
        Service(tmp_path / "service", **team_settings) as service,
        httpx.Client(base_url=service.url, timeout=90) as client,
    ):
        client.put("/v1/datasets/val", content=GROUND_TRUTH).raise_for_status()
        yield client


def test_unresponsive_s3_fails_requests_and_postpones_jobs(http, s3, team_settings, tmp_path):
    job = http.post(**SUBMISSION, headers={"Prefer": "respond-async"}).json()
    worker = Worker(tmp_path / "worker", **team_settings)
    with ExitStack() as stack:
        with suspend_processes([s3.process.pid]):
            stack.enter_context(worker)
            assert_requests_get_503(http)
            wait_until(lambda: "is postponed" in worker.log.read_text(), timeout=120)
        wait_until(lambda: http.get(job["status_url"]).json()["status"] in ("done", "failed"))
    assert http.get(job["status_url"]).json()["status"] == "done"
    assert http.get("/readyz").is_success


def test_unresponsive_postgres_fails_requests(http, postgres):
    with suspend_postgres(postgres):
        assert_requests_get_503(http)
    assert http.post(**SUBMISSION).status_code == 201
    assert http.get("/readyz").is_success


def test_unresponsive_postgres_is_detected_in_a_transaction_behind_pgbouncer(postgres, monkeypatch):
    with PgBouncer(postgres) as bouncer:
        database = Database(bouncer.create_database())
        monkeypatch.setattr(postgres_connection, "_PROBE_INTERVAL_SECONDS", 0.5)
        with ThreadPoolExecutor() as pool, ExitStack() as transaction:
            transaction.enter_context(database.lock_dataset("val"))
            with suspend_postgres(postgres), pytest.raises(UnavailableError):
                pool.submit(transaction.close).result(timeout=60)


def test_lock_wait_outlasts_the_probe_interval(postgres, monkeypatch):
    database = Database(postgres.create_database())
    monkeypatch.setattr(postgres_connection, "_PROBE_INTERVAL_SECONDS", 1)
    with ThreadPoolExecutor() as pool:
        with database.begin_transaction() as connection:
            connection.exec_driver_sql("LOCK TABLE runs")
            query = pool.submit(database.fetch_rows, sa.text("SELECT id FROM runs"))
            connection.exec_driver_sql("SELECT pg_sleep(3)")
            assert not query.done()
        assert query.result() == []
    database.engine.dispose()


def test_large_transfer_outlasts_the_read_timeout(s3, monkeypatch):
    monkeypatch.setattr(blobs, "_READ_TIMEOUT", timedelta(seconds=5))
    content = os.urandom(60_000_000)  # at least 6 s on one connection
    with run_throttling_proxy(s3.ports["s3.port"], bytes_per_second=10_000_000) as port:
        for name, value in (
            s3.variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        ).items():
            monkeypatch.setenv(name, value)
        store = blobs.BlobStore(s3.create_blob_location()["blob_url"])
        store.write_blobs("runs/large", {"content": memoryview(content)})
        is_equal = store.read_blob("runs/large", "content") == content
    assert is_equal
