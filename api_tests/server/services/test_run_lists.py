"""Metadata, series, ranking and the badge."""

import json

import lxml.html
import numpy as np
import pytest

from api_tests.support.command import run_cli
from api_tests.support.histories import BAD, GOOD, MID, capture_error
from api_tests.support.servers import on_both_stores
from api_tests.support.service import parse_problem

pytestmark = on_both_stores


def test_metadata_round_trips(history, client, http, service, tmp_path):
    metadata = {"latency_ms": 12.5, "layers": [2, {"wide": True}], "note": "a=b, \0 é"}
    run = history.submit_run(GOOD, "main", "a", metadata=metadata | {"lr": np.float64(0.25)})
    assert client.run(run.id).metadata == run.metadata == metadata | {"lr": 0.25}

    (tmp_path / "good.json").write_text(json.dumps(GOOD))
    flags = ["--dataset", history.dataset, "--url", service.url]
    pairs = ["--metadata", "epochs=30", "--metadata", "gpu=A100", "--metadata", '{"amp": true}']
    assert run_cli("submit", tmp_path / "good.json", *flags, *pairs).exit_code == 0
    assert next(client.runs(history.dataset)).metadata == {"epochs": 30, "gpu": "A100", "amp": True}
    assert 'epochs=30 gpu="A100"' in run_cli("runs", *flags).stdout


@pytest.mark.parametrize(
    "text",
    ["[1]", "7", '{"a": NaN}', '{"a": 1e999}', '{"a":' * 30 + "1" + "}" * 30, "a=" + "b" * 20_000],
)
def test_invalid_metadata_is_rejected(http, dataset, text):
    response = http.post(f"/v1/datasets/{dataset}/runs", json=GOOD, params={"metadata": text})
    assert "metadata" in parse_problem(response)["detail"]


def test_ranking_uses_one_scoring_and_groups_by_series(history, client, http):
    voc = history.submit_run(BAD, "main", "a", model="large", protocol="voc")
    small = history.submit_run(MID, "main", "a", model="small")
    worst = history.submit_run(BAD, "main", "a", model="large")
    best = history.submit_run(GOOD, "main", "b", model="large", max_detections=[100, 10, 1])
    assert voc.summary.map > best.summary.map

    def list_run_ids(**filters):
        return [run.id for run in client.runs(history.dataset, limit=2, **filters)]

    assert list_run_ids(sort="map") == list_run_ids(sort="ar_100") == [best.id, worst.id, small.id]
    assert list_run_ids(sort="map", protocol="voc") == list_run_ids(series=voc.series) == [voc.id]
    assert list_run_ids(sort="ap50", model="small") == [small.id]
    assert "ar_100" in capture_error(list_run_ids, sort="mAP").detail
    assert [(each.model, each.scoring, each.runs) for each in client.series(history.dataset)] == [
        ("large", "VOC boxes", 1),
        ("small", "COCO boxes", 1),
        ("large", "COCO boxes", 2),
    ]
    page = http.get(f"/datasets/{history.dataset}?series={best.series}&sort=map").text
    listed = lxml.html.fromstring(page).xpath("//input[@type='radio'][@name='run']/@value")
    assert listed == [best.id, worst.id]


def test_badge_shows_newest_commit_of_one_series(history, http):
    def get_badge(query=""):
        return http.get(f"/datasets/{history.dataset}/badge.svg?{query}").text

    history.submit_run(BAD, "main", "a", model="large")
    newest = history.submit_run(GOOD, "main", "b", model="large")
    history.submit_run(BAD, "main", "a", model="large")
    small = history.submit_run(MID, "main", "c", model="small<")
    voc = history.submit_run(MID, "main", "d", model="large", protocol="voc")
    assert f'"large mAP {newest.summary.map:.3f}"' in get_badge("cache=7")
    assert f'"small&lt; mAP {small.summary.map:.3f}"' in get_badge(f"series={small.series}")
    assert f'"large VOC boxes mAP {voc.summary.map:.3f}"' in get_badge("protocol=voc")
