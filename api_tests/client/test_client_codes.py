"""Errors that the client and the command raise without the service."""

import socket
from functools import partial

import httpx
import pytest

import evalsvc
from api_tests.support.codes import TRUE_POSITIVE, assert_rejected, run_cli_or_raise
from api_tests.support.histories import GOOD
from api_tests.support.paths import EXAMPLES


@pytest.fixture
def closed_port():
    """The URL of a bound port that does not accept connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


def mock_response(monkeypatch, status, body):
    monkeypatch.setattr(httpx.Client, "send", lambda *_, **__: httpx.Response(status, json=body))


def test_invalid_client_settings_are_rejected(closed_port, monkeypatch, tmp_path):
    assert_rejected(partial(evalsvc.Client, "evalsvc.invalid"), "invalid_url", "http(s)://")
    assert_rejected(partial(evalsvc.Client, closed_port, "a\nb"), "invalid_token", "control")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    assert_rejected(partial(evalsvc.Client, closed_port), "client_setup", "SSL_CERT_FILE")


def test_unreachable_or_foreign_service_raises(closed_port, monkeypatch):
    with evalsvc.Client(closed_port, retries=0) as client:
        assert_rejected(
            partial(client.run, "a"), "unreachable", closed_port.removeprefix("http://")
        )
        mock_response(monkeypatch, 200, {"hello": "world"})
        assert_rejected(partial(client.run, "a"), "unexpected_reply", "Check the URL")


def test_queued_job_times_out_without_a_worker(closed_port, monkeypatch):
    job = {"id": "j", "dataset": "a", "version": "v", "status": "queued", "created_at": 0}
    mock_response(monkeypatch, 202, job | {"status_url": "/v1/jobs/j"})
    with evalsvc.Client(closed_port, timeout=0.01) as client:
        submit = partial(
            client.submit, "a", [TRUE_POSITIVE], queued=True, branch="main", commit="a"
        )
        assert_rejected(submit, "job_timeout", "Job j is still queued")


def test_prune_rejects_unknown_branch(service, dataset, history):
    history.submit_run(GOOD, "main", "a")
    flags = "--dataset", dataset, "--older-than", 0, "--keep-branch", "mian", "--url", service.url
    assert_rejected(partial(run_cli_or_raise, "prune", *flags), "unknown_branch", '"mian"')


def test_unwritable_report_path_raises(tmp_path):
    files = EXAMPLES / "gt.json", EXAMPLES / "predictions.json"
    evaluate = partial(
        run_cli_or_raise, "evaluate", *files, "--html", tmp_path / "absent" / "a.html"
    )
    assert_rejected(evaluate, "unwritable_file", "a.html: No such file")
