import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.scenes import drop_half_of_class, load_example
from api_tests.support.servers import on_both_stores
from api_tests.support.service import parse_problem

pytestmark = on_both_stores
GROUND_TRUTH, GOOD = load_example()
BAD = drop_half_of_class(GOOD, 1)


def test_incompatible_runs_are_rejected(client, dataset):
    base = client.submit(dataset, GOOD)
    with pytest.raises(evalsvc.InputError, match="class_agnostic"):
        client.gate(client.submit(dataset, GOOD, class_agnostic=True).id, base.id)
    explicit_defaults = client.submit(dataset, GOOD, max_detections=[1, 10, 100], curves="none")
    assert client.gate(explicit_defaults.id, base.id).verdict == "pass"
    with pytest.raises(evalsvc.InputError, match="needs a baseline"):
        client.gate(base.id)
    client.push(f"other-{dataset}", GROUND_TRUTH)
    with pytest.raises(evalsvc.InputError, match=f"other-{dataset}"):
        client.gate(client.submit(f"other-{dataset}", GOOD).id, base.id)


def test_the_service_and_local_files_give_the_same_gate(client, dataset):
    rules = [{"metric": "class_ap", "max_drop": 0}, {"metric": "ar_small", "max_drop": 0.01}]
    old, new = (client.submit(dataset, predictions).id for predictions in (GOOD, BAD))
    remote, local = client.gate(new, old, rules), evalsvc.compare(GROUND_TRUTH, GOOD, BAD, rules)
    assert (remote.checks, remote.changes) == (local.checks, local.changes)


def test_media_types_and_invalid_requests(http, client, dataset):
    old, new = (client.submit(dataset, predictions).id for predictions in (GOOD, BAD))
    for accept, prefix in {"text/markdown": "## Gate: fail", "application/xml": "<?xml"}.items():
        response = http.post(
            f"/v1/runs/{new}/gate", json={"baseline": old}, headers={"Accept": accept}
        )
        assert (response.status_code, response.headers["evalsvc-verdict"]) == (200, "fail")
        assert response.text.startswith(prefix)
    for body in (b"", b"[]", b'{"rules": []}', b'{"resamples": 1e9}', b'{"baselin": "a"}'):
        parse_problem(http.post(f"/v1/runs/{new}/gate", content=body))


def test_run_confidence_interval(client, dataset):
    run = client.submit(dataset, GOOD)
    result = client.interval(run.id)
    low, high = result.summary["map"].interval
    assert low < run.summary.map == result.summary["map"].value < high < low + 0.15
    assert [each.value for each in result.classes] == [each.ap for each in run.classes]


def test_every_output_format_identifies_both_runs(http, history, service):
    history.submit_run(GOOD, "main", "0123456789abcdef", model="large")
    run = history.submit_run(BAD, "pr:tuning", "fedcba9876543210", model="large")
    outputs = [
        http.post(
            f"/v1/runs/{run.id}/gate", json={"baseline": "main"}, headers={"Accept": media_type}
        ).text
        for media_type in ("application/json", "text/markdown", "application/xml")
    ]
    outputs.append(run_cli("gate", run.id, "--baseline", "main", "--url", service.url).stdout)
    for text in outputs:
        assert history.dataset in text
        assert "model large, branch main, commit 0123456789ab" in text
        assert "model large, branch pr:tuning, commit fedcba987654" in text
        assert "newest commit on main, since no ancestors were given" in text
