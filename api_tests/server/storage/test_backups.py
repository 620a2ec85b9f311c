"""Runs the backup and restore commands of the operations page verbatim."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import evalsvc
from api_tests.support.command import require_program
from api_tests.support.paths import ROOT
from api_tests.support.scenes import load_example
from api_tests.support.service import Service
from api_tests.support.stores import list_blob_prefixes, open_service_store

pytestmark = pytest.mark.slow

GROUND_TRUTH, PREDICTIONS = load_example()
PAGE = (ROOT / "docs" / "operations.md").read_text()


def extract_script(title):
    [script] = re.findall(rf"^# {title}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    return script


def run_script(script, service, directory):
    env = service.env | {"PATH": f"{Path(sys.executable).parent}:{service.env['PATH']}"}
    subprocess.run(["bash", "-ec", script], env=env, cwd=directory, check=True)


@require_program("rclone")
@pytest.mark.parametrize(
    ("store", "name"),
    [
        pytest.param("embedded", "the data directory", marks=require_program("sqlite3")),
        ("team", "a team's store"),
    ],
    indirect=["store"],
)
@pytest.mark.parametrize("has_hold", [True, False])
def test_backup_restores_all_runs(store, name, has_hold, store_settings, request, tmp_path):
    script = extract_script(f"Back up {name}")
    if not has_hold:
        script = script.replace("evalsvc store hold", "true")
    with (
        Service(tmp_path / "old", **store_settings) as source,
        evalsvc.Client(source.url) as client,
    ):
        client.push("val", GROUND_TRUTH)
        runs = [client.submit("val", PREDICTIONS[n:], branch="main", commit=str(n)) for n in (0, 9)]
        database_steps, rclone, blob_steps = script.partition("rclone")
        run_script(database_steps, source, tmp_path)
        client.delete_run(runs[0].id)  # between the database and blob backups
        client.delete_dataset("val", with_runs=True)
        run_script(rclone + blob_steps, source, tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        assert list_blob_prefixes(open_service_store(source, patch)) == set()

    if store == "team":
        database, s3 = map(request.getfixturevalue, ["postgres", "s3"])
        store_settings |= {"database_url": database.create_database()}
        if has_hold:  # the other case restores to the original's blob location
            store_settings |= s3.create_blob_location()
    restored = Service(tmp_path / "new", **store_settings)
    run_script(extract_script(f"Restore {name}"), restored, tmp_path)
    with restored, evalsvc.Client(restored.url) as client:
        assert [client.run(run.id) for run in runs] == runs
        assert json.loads(client.export(runs[1].id)) == PREDICTIONS[9:]
        later = client.submit("val", PREDICTIONS, branch="main", commit="later")
        assert client.gate(later.id, "main").baseline == runs[1].id
