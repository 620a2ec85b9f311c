"""GET /v1/runs/{id}/cases. The outcomes themselves are checked in analysis/test_cases.py."""

import pytest

from api_tests.support.paths import EXAMPLES
from api_tests.support.scenes import EXPLICIT_OPTIONS, load_example
from api_tests.support.service import parse_problem

PREDICTIONS = EXAMPLES / "predictions.json"


def test_totals_match_operating_point(client, http, dataset):
    run = client.submit(dataset, PREDICTIONS).id
    for each in client.analyse(run, "operating_point", score_threshold=0.6).classes:
        for outcome in ("tp", "fp", "fn"):
            query = {"outcome": outcome, "class": each.name, "score_threshold": 0.6}
            response = http.get(f"/v1/runs/{run}/cases", params=query | {"limit": 1000}).json()
            assert response["total"] == len(response["items"]) == getattr(each, outcome)
            assert all(item["class"] == each.name for item in response["items"])


def test_pagination_returns_every_case_once(client, dataset):
    run = client.submit(dataset, PREDICTIONS).id
    all_cases = client.cases(run, class_=2, limit=1000)
    pages = (client.cases(run, class_="car", offset=first, limit=25) for first in (0, 25, 50, 75))
    assert [case for page in pages for case in page.items] == all_cases.items
    assert len(all_cases.items) == all_cases.total > 50


def test_defaults_come_from_run_options(client, dataset):
    default_run = client.submit(dataset, PREDICTIONS).id
    best = client.analyse(default_run, "operating_point").overall
    false_negatives = client.cases(default_run, outcome="fn")
    assert (false_negatives.score_threshold, false_negatives.total) == (best.threshold, best.fn)

    options = {"score_threshold": {"car": 0.7, "*": 0.2}, "analysis_iou": 0.8}
    run = client.submit(dataset, PREDICTIONS, **options).id
    false_negatives = client.cases(run, outcome="fn")
    assert (false_negatives.score_threshold, false_negatives.iou) == tuple(options.values())
    assert false_negatives.total == client.analyse(run, "operating_point").overall.fn
    assert client.cases(default_run, outcome="fn", **options) == false_negatives


def test_changes_match_gate_after_ground_truth_update(client, dataset):
    baseline = client.submit(dataset, PREDICTIONS, branch="main", commit="a").id
    ground_truth, _ = load_example()
    client.push(dataset, ground_truth | {"annotations": ground_truth["annotations"][::2]})
    run = client.submit(dataset, EXAMPLES / "worse.json", branch="b", commit="b").id
    lost = client.cases(run, baseline="main", change="lost")
    assert lost.total == client.gate(run, "main").changes.objects_lost > 0
    assert lost.baseline == baseline
    assert client.cases(baseline, baseline=run, change="gained").total == lost.total


def test_new_false_positives(client, dataset):
    def make_false_positive(x, score, *, image=1, label=1, size=10):
        box = [x, 9000, size, size]  # far from every object
        return {"image_id": image, "category_id": label, "bbox": box, "score": score}

    before = [make_false_positive(x, 0.5) for x in (0, 100, 200, 300, 400, 500)] + [
        make_false_positive(600, 0.5, size=0)
    ]
    old = [
        make_false_positive(1, 0.55),
        make_false_positive(100, 0.2),
        make_false_positive(600, 0.5, size=0),
    ]
    new = [
        make_false_positive(200, 0.6),  # higher score
        make_false_positive(306, 0.5),  # different location
        make_false_positive(400, 0.4, label=2),
        make_false_positive(500, 0.3, image=2),
        make_false_positive(2, 0.2),  # duplicate
    ]
    baseline, run = (
        client.submit(dataset, each, **EXPLICIT_OPTIONS).id for each in (before, old + new)
    )
    cases = client.cases(run, baseline=baseline, change="new").items
    assert [case.prediction.bbox for case in cases] == [each["bbox"] for each in new]


@pytest.mark.parametrize(
    ("query", "code"),
    [
        ("class=cow", "invalid_option"),
        ("class=car&class=person", "invalid_option"),
        ("outcome=good", "invalid_option"),
        ("size=huge", "invalid_option"),
        ("score_threshold=nan", "invalid_option"),
        ("klass=car", "unknown_option"),
        ("slice=weather=rain", "unknown_attribute"),
        ("change=lost", "missing_baseline"),
        ("baseline=main", "missing_baseline"),
    ],
)
def test_invalid_queries_are_rejected(client, http, dataset, query, code):
    run = client.submit(dataset, PREDICTIONS).id
    assert parse_problem(http.get(f"/v1/runs/{run}/cases?{query}"))["code"] == code


def test_a_run_without_predictions(client, http, dataset):
    run = client.submit(dataset, []).id
    assert client.cases(run, outcome="fn").total == len(load_example()[0]["annotations"])
    for path in ("", "/panels/operating_point", "/cases?taken_for=car", "/image?image=1&case=0"):
        assert http.get(f"/runs/{run}{path}").status_code == 200
