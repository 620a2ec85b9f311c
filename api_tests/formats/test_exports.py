"""Unmodified exports of other tools give pycocotools' metrics."""

import json
from pathlib import Path

import pytest

import evalsvc
from api_tests.support.histories import capture_error
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import get_finding_codes

EXPORTS = Path(__file__).with_name("exports")
GROUND_TRUTH = json.loads((EXPORTS / "truth.json").read_text())
PREDICTIONS = json.loads((EXPORTS / "predictions.json").read_text())
EXPECTED_STATS = pytest.approx(run_pycocotools(GROUND_TRUTH, PREDICTIONS).stats.tolist(), abs=1e-9)
FORMATS_BY_TOOL = {
    "supervision": ["coco", "yolo", "voc"],
    "fiftyone": ["coco", "yolov4", "yolov5", "voc", "cvat"],
    "datumaro": ["coco", "coco_all", "yolo", "voc", "cvat"],
}


@pytest.mark.parametrize(
    "name", [f"{tool}/{name}" for tool in FORMATS_BY_TOOL for name in FORMATS_BY_TOOL[tool]]
)
def test_exported_ground_truth_matches_pycocotools(name):
    report = evalsvc.evaluate(EXPORTS / name, EXPORTS / "supervision/sink.csv")
    assert to_coco_stats(report.summary) == EXPECTED_STATS
    assert ("counted_from_one" in get_finding_codes(report)) == (name == "supervision/voc")


@pytest.mark.parametrize(
    "name", ["supervision/sink.json", "fiftyone/coco_predictions", "datumaro/coco_predictions"]
)
def test_exported_predictions_match_pycocotools(name):
    assert to_coco_stats(evalsvc.evaluate(GROUND_TRUTH, EXPORTS / name).summary) == EXPECTED_STATS


@pytest.mark.parametrize("tool", ["FiftyOne", "Datumaro"])
def test_unsupported_native_format_error_names_tool(tool):
    assert tool in capture_error(evalsvc.evaluate, EXPORTS / tool.lower() / "own", []).detail
