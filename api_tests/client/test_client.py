import io
import json
import subprocess
import sys

import httpx
import numpy as np

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.paths import EXAMPLES
from api_tests.support.scenes import drop_half_of_class, load_example
from api_tests.support.service import find_free_ports, to_bytes
from api_tests.support.writers import FormatWriter
from evalsvc.client.uploads import UploadBody

GROUND_TRUTH, PREDICTIONS = load_example()
SUMMARY = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).summary


def test_retry_after_lost_response_stores_one_run(client, dataset, monkeypatch):
    send, delays = httpx.Client.send, []
    failures = [httpx.ReadError("lost"), httpx.Response(503, headers={"Retry-After": "7"})]

    def send_unreliably(*arguments, **keywords):
        response = send(*arguments, **keywords)
        if failures and isinstance(response := failures.pop(0), Exception):
            raise response
        return response

    monkeypatch.setattr(httpx.Client, "send", send_unreliably)
    monkeypatch.setattr("time.sleep", delays.append)
    run = client.submit(dataset, PREDICTIONS, branch="main", commit="a")
    assert [each.id for each in client.runs(dataset)] == [run.id]
    assert delays[0] == 0.25
    assert 7 <= delays[1] <= 14


def test_remote_uploads_are_compressed(http, dataset):
    content, progress_values = to_bytes(PREDICTIONS) + b" " * 3_000_000, []
    upload = UploadBody(
        io.BytesIO(content), lambda done, _: progress_values.append(done), is_remote=True
    )
    assert len(b"".join(upload)) < len(content) / 50
    assert (
        http.post(f"/v1/datasets/{dataset}/evaluate", content=upload).json()["summary"] == SUMMARY
    )
    assert progress_values[-1] == len(content)


def test_directory_upload_has_a_deterministic_version(client, tmp_path):
    files = FormatWriter(GROUND_TRUTH, GROUND_TRUTH["annotations"]).to_voc()
    for directory in ("a", "b"):
        (tmp_path / directory / "Annotations").mkdir(parents=True)
        for name, text in sorted(files.items(), reverse=directory == "b"):
            (tmp_path / directory / name).write_text(text)
    assert client.push("voc", tmp_path / "a") == client.push("voc", tmp_path / "b")


def test_arrays_and_structured_options(client, dataset):
    outputs = {
        each.pop("image_id"): {key: np.array(value) for key, value in each.items()}
        for each in FormatWriter(GROUND_TRUTH, PREDICTIONS).to_per_image_records()
    }
    options = {
        "class_map": {1: "car", 2: "person"},
        "area_ranges": {"tiny": (0, 900)},
        "iou_thresholds": [0.5],
    }
    assert client.evaluate(dataset, outputs, **options) == evalsvc.evaluate(
        GROUND_TRUTH, outputs, **options
    )


def test_exit_codes(service, dataset, tmp_path, monkeypatch):
    for name, predictions in {
        "good": PREDICTIONS,
        "bad": drop_half_of_class(PREDICTIONS, 1),
        "noise": PREDICTIONS[1:],
    }.items():
        (tmp_path / name).write_bytes(to_bytes(predictions))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.sleep", lambda _: None)

    def run_submit(arguments, url=service.url):
        flags = ["--dataset", dataset, "--url", url, "--baseline", "main", "--max-drop", "map=0"]
        return run_cli("submit", *flags, *arguments.split()).exit_code

    assert run_submit("good --branch main --commit a") == 0
    assert run_submit("bad --branch pr --commit b --junit gate.xml --markdown gate.md") == 1
    assert "<failure" in (tmp_path / "gate.xml").read_text()
    assert (tmp_path / "gate.md").read_text().startswith("## Gate: fail")
    assert run_submit("noise --branch pr --commit c") == 0
    assert run_submit("noise --branch pr --commit c --strict") == 1
    assert run_submit("gate.md") == run_submit("absent") == run_submit("good --min map=high") == 2
    assert run_submit("good", url=f"http://127.0.0.1:{find_free_ports(1)[0]}") == 3
    assert run_cli("compare", EXAMPLES / "gt.json", "good", "bad").exit_code == 1
    listed = run_cli("runs", "--dataset", dataset, "--url", service.url, "--json").stdout
    assert [run["commit"] for run in json.loads(listed)] == list("ccba")


def test_client_does_not_import_the_engine():
    script = "import sys, evalsvc.cli.main; evalsvc.Client; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
