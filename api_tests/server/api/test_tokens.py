import re

import httpx
import pytest
from fastapi.routing import iter_route_contexts

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.histories import BAD, GOOD, GROUND_TRUTH, RemoteHistory, capture_error
from api_tests.support.scenes import load_example
from api_tests.support.service import Service
from evalsvc.server.api.app import create_app
from evalsvc.server.settings import Settings
from evalsvc.server.web.site import add_pages

WRITE, SUBMIT, READ = "write-secret", "submit-secret", "read-secret"
PUBLIC_PATHS = {
    "/healthz",
    "/readyz",
    "/docs",
    "/openapi.json",
    "/sign-in",
    "/sign-out",
    "/static",
    "/static/plotly.js",
    "/static-offline-docs",
}
WRITE_OPERATIONS = {"push_dataset", "delete_dataset", "submit_run", "delete_run", "put_photo"}
WRITE_OPERATIONS |= {"accept_run", "put_tag", "delete_tag"}


@pytest.fixture(scope="module")
def token_service(tmp_path_factory):
    tokens = {"write_token": WRITE, "submit_token": SUBMIT, "read_token": READ}
    directory = tmp_path_factory.mktemp("tokens")
    with Service(directory, protected_branches="main, release/*", **tokens) as service:
        yield service


def iter_routes(directory):
    """Yield (method, path, name) of every route, including those omitted from OpenAPI."""
    app = create_app(Settings(data_dir=directory))
    app.state.pool.close()
    add_pages(app)
    for route in iter_route_contexts(app.routes):
        for method in route.methods or ["GET"]:
            yield method, route.path, route.name


def test_every_route_needs_a_token_and_the_read_token_writes_nothing(token_service, tmp_path):
    routes = list(iter_routes(tmp_path))
    assert {name for _, _, name in routes} > WRITE_OPERATIONS | {
        "metrics",
        "get_job",
        "get_badge",
        "show_home",
    }
    with httpx.Client(base_url=token_service.url, timeout=60) as http:
        document = http.get("/openapi.json").json()
        assert document["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
        for method, pattern, name in routes:
            if pattern in PUBLIC_PATHS:
                continue
            path = re.sub(r"\{.+?\}", "evaluate", pattern)
            for invalid_header in ("", "Bearer wrong", f"Basic {WRITE}"):
                response = http.request(method, path, headers={"Authorization": invalid_header})
                assert response.status_code == 401, name
            response = http.request(method, path, headers={"Authorization": f"Bearer {READ}"})
            assert (response.status_code == 403) == (name in WRITE_OPERATIONS), name
            response = http.request(method, path, headers={"Authorization": f"Bearer {SUBMIT}"})
            assert (response.status_code == 403) == (name in WRITE_OPERATIONS - {"submit_run"}), (
                name
            )


def test_submit_token_cannot_write_to_protected_branch(token_service):
    with (
        evalsvc.Client(token_service.url, WRITE) as writer,
        evalsvc.Client(token_service.url, SUBMIT) as job,
    ):
        writer.push("protected", GROUND_TRUTH)
        RemoteHistory(writer, "protected").submit_run(GOOD, "main", "a")
        for branch in ("main", "release/1"):
            error = capture_error(RemoteHistory(job, "protected").submit_run, BAD, branch, "b")
            assert (error.status, error.code) == (403, "protected_branch")
        gate = RemoteHistory(job, "protected").submit_and_gate(BAD, "pr:main", "b")
        assert gate.verdict == writer.run(gate.run).verdict == "fail"


def test_recording_verdict_requires_submit_permission(token_service):
    with evalsvc.Client(token_service.url, WRITE) as writer:
        history = RemoteHistory(writer, writer.push("verdicts", GROUND_TRUTH).name)
        base, run = history.submit_run(GOOD, "main", "a"), history.submit_run(BAD, "main", "b")
        page = f"{token_service.url}/compare?run={run.id}&baseline={base.id}"
        assert (
            "FAIL: "
            in httpx.get(page, headers={"Authorization": f"Bearer {WRITE}"}, timeout=60).text
        )
        for token in (READ, SUBMIT):
            with evalsvc.Client(token_service.url, token) as other:
                assert other.gate(run.id, "main").verdict == "fail"
        assert writer.run(run.id).verdict is None
        writer.gate(run.id, "main")
        assert writer.gate(run.id, "main", [{"metric": "map", "max_drop": 1}]).verdict == "pass"
        assert writer.run(run.id).verdict == "fail"


def test_tokens_work_and_are_never_logged(token_service):
    truth, predictions = load_example()
    with (
        evalsvc.Client(token_service.url, WRITE) as writer,
        evalsvc.Client(token_service.url, READ) as reader,
    ):
        writer.push("val", truth)
        run = writer.submit("val", predictions)
        assert reader.gate(run.id, run.id).verdict == "pass"
    assert "secret" not in token_service.log.read_text()


@pytest.mark.parametrize(
    "tokens",
    [
        {"WRITE": ""},
        {"WRITE": " "},
        {"READ": READ},
        {"WRITE": WRITE, "READ": ""},
        {"SUBMIT": SUBMIT},
        {"WRITE": WRITE, "SUBMIT": WRITE},
    ],
)
def test_invalid_token_settings_prevent_startup(tokens, monkeypatch, tmp_path):
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: None)
    env = {f"EVALSVC_{name}_TOKEN": value for name, value in tokens.items()}
    result = run_cli("serve", env=env | {"EVALSVC_DATA_DIR": str(tmp_path)})
    assert (result.exit_code, "TOKEN" in result.stderr, "secret" in result.stderr) == (
        2,
        True,
        False,
    )
