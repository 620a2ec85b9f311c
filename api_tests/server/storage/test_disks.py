"""Tests with a full and a read-only disk: a small tmpfs in a private mount namespace."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest

import evalsvc
from api_tests.support.command import require_program
from api_tests.support.scenes import load_example
from api_tests.support.service import Service, parse_problem

pytestmark = [pytest.mark.slow, require_program("unshare"), require_program("nsenter")]
GROUND_TRUTH, PREDICTIONS = load_example()
FIRST_SCHEMA = Path(__file__).with_name("fixtures") / "v1"


class Disk(NamedTuple):
    service: Service

    def run_script(self, script):
        command = [*self.service.prefix, "sh", "-c", script, "-", self.service.data_dir]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def fill_disk(self):
        assert "No space left" in self.run_script('cat /dev/zero >> "$1/filler"').stderr


@pytest.fixture
def disk(tmp_path):
    script = 'mkdir "$1" && mount -t tmpfs -o size=20m disk "$1" && echo mounted && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-", tmp_path / "data"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        if not owner.stdout.readline():
            pytest.skip("this system has no user namespaces")
        enter = ["nsenter", f"--target={owner.pid}", "--user", "--mount", "--preserve-credentials"]
        yield Disk(Service(tmp_path, prefix=[*enter, "--wd"]))


def test_deletion_succeeds_on_full_disk(disk):
    with disk.service as service, evalsvc.Client(service.url, retries=0) as client:
        client.push("val", GROUND_TRUTH)
        first, *others, last = (client.submit("val", PREDICTIONS).id for _ in range(6))
        client.tag(first, "v1")
        disk.fill_disk()
        error = httpx.post(f"{service.url}/v1/datasets/val/runs", json=PREDICTIONS, timeout=60)
        assert parse_problem(error, 507)["code"] == "storage_failed"
        assert service.is_ready()  # or a load balancer would not route the deletions
        httpx.delete(f"{service.url}/v1/runs/{first}/tags/v1", timeout=60).raise_for_status()
        for run in (first, *others):
            disk.fill_disk()
            client.delete_run(run)
        assert len(disk.run_script('ls "$1/blobs/runs"').stdout.split()) == 1
        service.process.terminate()
        service.process.wait()
    disk.fill_disk()
    with disk.service as service, evalsvc.Client(service.url, retries=0) as client:
        assert [run.id for run in client.runs("val")] == [last]
        disk.fill_disk()
        client.delete_dataset("val", with_runs=True)
        assert disk.run_script('ls "$1"/blobs/*/*').stdout == ""


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_unconverted_version_loads_if_nothing_can_be_written(disk, fault):
    ground_truth = json.loads(next(FIRST_SCHEMA.glob("blobs/datasets/*/*")).read_bytes())
    predictions = [each | {"score": 1} for each in ground_truth["annotations"]]
    disk.run_script(f'cp -r "{FIRST_SCHEMA}"/* "$1"').check_returncode()
    with disk.service as service, evalsvc.Client(service.url, retries=0) as client:
        if fault == "full":
            disk.fill_disk()
        else:
            disk.run_script('mount --bind -o ro "$1/blobs" "$1/blobs"').check_returncode()
        assert client.evaluate("val", predictions).summary.map == pytest.approx(1)
        assert "Could not convert" in service.log.read_text()
        assert disk.run_script('ls "$1"/blobs/datasets/*').stdout == "ground_truth\n"


def test_read_only_directory_fails_readiness_check(disk):
    with disk.service as service:
        for directory, name in {"$1": "database", "$1/blobs": "blob directory"}.items():
            disk.run_script(f'mount --bind -o ro "{directory}" "{directory}"').check_returncode()
            error = parse_problem(httpx.get(f"{service.url}/readyz", timeout=60), 503)
            assert error["code"] == "read_only_store"
            assert f"The {name} is read-only" in error["detail"]
            disk.run_script(f'umount "{directory}"').check_returncode()
            assert service.is_ready()
