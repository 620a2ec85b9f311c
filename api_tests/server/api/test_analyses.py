import csv
import json

import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.scenes import drop_half_of_class, load_example
from api_tests.support.service import post_files
from evalsvc.schemas.option_types import RUN_ANALYSES

GROUND_TRUTH, PREDICTIONS = load_example()
ANALYSIS_NAMES = RUN_ANALYSES


def test_every_analysis_through_every_interface(http, client, service, dataset):
    expected = evalsvc.evaluate(
        GROUND_TRUTH, PREDICTIONS, include=ANALYSIS_NAMES, analysis_iou=0.6
    ).analyses
    response = post_files(
        http, GROUND_TRUTH, PREDICTIONS, include=list(ANALYSIS_NAMES), analysis_iou=0.6
    )
    assert response.json()["analyses"] == expected.model_dump(mode="json")
    markdown = post_files(
        http, GROUND_TRUTH, PREDICTIONS, {"Accept": "text/markdown"}, include=list(ANALYSIS_NAMES)
    )
    assert markdown.text.count("\n### ") == len(ANALYSIS_NAMES)
    run = client.submit(dataset, PREDICTIONS).id
    for name in ANALYSIS_NAMES:
        assert client.analyse(run, name, analysis_iou=0.6) == getattr(expected, name)
    arguments = ["analyse", run, "errors", "--analysis-iou", 0.6, "--url", service.url, "--json"]
    assert json.loads(run_cli(*arguments).stdout) == expected.errors.model_dump()


@pytest.mark.parametrize(
    "options",
    [
        {"analysis_iou": 0.8, "score_threshold": {"car": 0.7, "*": 0.2}, "calibration_bins": 4},
        {"precision_floor": 0.95, "nms_values": [0.4], "class_agnostic": True},
    ],
)
def test_analysis_defaults_to_submitted_options(client, dataset, options):
    run = client.submit(dataset, PREDICTIONS, include=ANALYSIS_NAMES, **options)
    for name in ANALYSIS_NAMES:
        assert client.analyse(run.id, name) == getattr(run.analyses, name)


def test_a_request_overrides_the_runs_options(client, dataset):
    def analyse_locally(**options):
        report = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, include="operating_point", **options)
        return report.analyses.operating_point

    def analyse_remotely(**options):
        return client.analyse(run, "operating_point", **options)

    run = client.submit(dataset, PREDICTIONS, analysis_iou=0.8, score_threshold=0.9, rows=1).id
    assert analyse_remotely(analysis_iou=0.6) == analyse_locally(
        analysis_iou=0.6, score_threshold=0.9
    )
    assert analyse_remotely(recall_floor=0.3) == analyse_locally(analysis_iou=0.8, recall_floor=0.3)
    assert len(client.analyse(run, "images").rows) == len(GROUND_TRUTH["images"])

    other = client.submit(dataset, PREDICTIONS, precision_floor=0.95).id
    chosen = analyse_locally(precision_floor=0.95).thresholds
    assert analyse_remotely(thresholds_from=other) == analyse_locally(
        analysis_iou=0.8, score_threshold=chosen
    )


@pytest.mark.parametrize("options", [{}, {"class_agnostic": True}, {"protocol": "voc"}])
def test_analyses_of_empty_inputs(options):
    analyses = evalsvc.evaluate(GROUND_TRUTH, [], include=ANALYSIS_NAMES, **options).analyses
    assert (
        analyses.errors.kinds["missed"].count
        == analyses.operating_point.overall.fn
        == len(GROUND_TRUTH["annotations"])
    )
    analyses = evalsvc.evaluate(
        GROUND_TRUTH | {"annotations": []}, PREDICTIONS, include=ANALYSIS_NAMES, **options
    ).analyses
    assert analyses.errors.kinds["background"].count == len(PREDICTIONS)


def test_thresholds_chosen_on_one_run_are_reported_on_another(client, dataset):
    validation, test = (
        client.submit(dataset, p).id for p in (PREDICTIONS, drop_half_of_class(PREDICTIONS, 1))
    )
    chosen = client.analyse(validation, "counting").thresholds
    assert client.analyse(test, "counting", thresholds_from=validation).thresholds == chosen
    assert client.analyse(test, "counting").thresholds != chosen


def test_csv_lists_every_image_and_escapes_formulas(http, client, dataset):
    images = [{"id": n, "file_name": f"=cmd({n}),\n"} for n in range(1, 151)]
    client.push(dataset, GROUND_TRUTH | {"images": images})
    response = http.get(
        f"/v1/runs/{client.submit(dataset, PREDICTIONS).id}/images", headers={"Accept": "text/csv"}
    )
    rows = list(csv.DictReader(response.text.splitlines(keepends=True)))
    assert {row["file_name"] for row in rows} == {f"'{image['file_name']}" for image in images}
