"""A real PostgreSQL, PgBouncer and a real S3 server, on free loopback ports."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import httpx
import psycopg
import pytest
from obstore.store import S3Store

from api_tests.support.service import find_free_ports, wait_until

SEAWEEDFS_COMPONENTS = ("master", "volume", "filer", "s3")
S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": "tests-secret"}

on_both_stores = pytest.mark.parametrize("store", ["embedded", "team"], indirect=True)


def find_program(name):
    """Return the path of `name`, also searching Debian's server directories, or skip."""
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    found = shutil.which(name, path=os.pathsep.join([*debian, os.environ["PATH"], "/usr/sbin"]))
    return found or pytest.skip(f"{name} is not on the PATH; .ci/run shows how to install it")


class Postgres:
    def __enter__(self):
        self.pg_ctl, [self.port] = find_program("pg_ctl"), find_free_ports(1)
        self.directory = tempfile.mkdtemp(prefix="evalsvc-postgres-")
        self.user = "postgres" if os.geteuid() == 0 else None  # it will not run as root
        if self.user:
            shutil.chown(self.directory, self.user)
        self._run_pg_ctl(
            "init", "--options", "--username=tests --auth=trust --encoding=UTF8 --no-sync"
        )
        self.start_server()
        return self

    def __exit__(self, *_):
        self.stop_immediately()
        shutil.rmtree(self.directory)

    def start_server(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.directory}"
        self._run_pg_ctl("start", "--wait", "--log", f"{self.directory}/log", "--options", options)

    def stop_immediately(self):
        self._run_pg_ctl("stop", "--mode", "immediate")

    def create_database(self):
        name, server = f"db_{uuid.uuid4().hex}", f"postgresql://tests@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run_pg_ctl(self, *arguments):
        command = [self.pg_ctl, "--pgdata", self.directory, "--silent", *arguments]
        subprocess.run(command, user=self.user, cwd=self.directory, check=True)


class PgBouncer:
    """PgBouncer in transaction mode, with a small round-robin pool so that connections change."""

    def __init__(self, postgres):
        self.postgres = postgres
        [self.port] = find_free_ports(1)

    def __enter__(self):
        directory = Path(self.postgres.directory)
        (directory / "users").write_text('"tests" ""')
        (directory / "pgbouncer.ini").write_text(f"""
[databases]
* = host=127.0.0.1 port={self.postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = trust
auth_file = users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
""")
        command = [find_program("pgbouncer"), "--quiet", "pgbouncer.ini"]
        self.process = subprocess.Popen(command, user=self.postgres.user, cwd=directory)
        wait_until(self._is_listening)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def create_database(self):
        return self.postgres.create_database().replace(f":{self.postgres.port}/", f":{self.port}/")

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class S3:
    """A SeaweedFS server. Clients always get its endpoint and keys, so they never query a cloud."""

    def __init__(self, directory):
        self.directory = directory
        names = [
            f"{component}.port{kind}"
            for component in SEAWEEDFS_COMPONENTS
            for kind in ("", ".grpc")
        ]
        self.ports = dict(zip(names, find_free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.variables = S3_CREDENTIALS | {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        command = [find_program("weed"), "server", "-s3", f"-dir={self.directory}"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=40"]
        command += [f"-{name}={port}" for name, port in self.ports.items()]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(command, env=S3_CREDENTIALS, stdout=log, stderr=log)
        wait_until(self._has_bucket)
        self._warm_up()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def create_blob_location(self):
        return {"blob_url": f"s3://tests/{uuid.uuid4().hex}"} | self.variables

    def _has_bucket(self):
        """Create the bucket by writing a file in its directory, and return whether S3 responds."""
        filer = f"http://127.0.0.1:{self.ports['filer.port']}"
        try:
            written = httpx.post(f"{filer}/buckets/tests/first", files={"file": b"x"}, timeout=60)
            return written.is_success and httpx.get(self.endpoint, timeout=60).status_code == 403
        except httpx.TransportError:
            time.sleep(0.2)
            return False

    def _warm_up(self):
        """Make the first S3 write, which takes several seconds on a new server."""
        access_key_id, secret_access_key = S3_CREDENTIALS.values()
        S3Store(
            "tests",
            endpoint=self.endpoint,
            access_key_id=access_key_id,
            secret_access_key=secret_access_key,
            client_options={"allow_http": True, "timeout": "60s"},
        ).put("second", bytes(1 << 16))
