"""Every result is computed from the unmodified input and options."""

import io

import numpy as np
import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.paths import EXAMPLES
from api_tests.support.scenes import EXPLICIT_OPTIONS


def make_ground_truth(boxes, classes=1):
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 640, "height": 640}],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(classes)],
        "annotations": [
            {"image_id": 1, "category_id": index % classes, "bbox": box}
            for index, box in enumerate(boxes)
        ],
    }


def make_perfect_predictions(ground_truth):
    return [
        each | {"score": 1 - index / 1000} for index, each in enumerate(ground_truth["annotations"])
    ]


def test_voc_nms_sweep_matches_nms_iou():
    # The IoU is 0.46, but 0.52 if pixels count inclusively.
    ground_truth = make_ground_truth([[0, 0, 6, 6], [2.2, 0, 6, 6]])
    options = EXPLICIT_OPTIONS | {"protocol": "voc"}
    direct = evalsvc.evaluate(
        ground_truth, make_perfect_predictions(ground_truth), nms_iou=0.5, **options
    )
    swept = evalsvc.evaluate(
        ground_truth,
        make_perfect_predictions(ground_truth),
        include="nms_sweep",
        nms_values=[0.5],
        **options,
    )
    assert swept.analyses.nms_sweep.trials[-1].map == direct.summary.map == 1


def test_voc_label_errors_returns_unmodified_box():
    ground_truth = make_ground_truth([[0, 0, 50, 50]])
    false_positive = {"image_id": 1, "category_id": 0, "bbox": [100, 100, 20, 30], "score": 1}
    report = evalsvc.evaluate(
        ground_truth,
        [*make_perfect_predictions(ground_truth), false_positive],
        protocol="voc",
        include="label_errors",
        **EXPLICIT_OPTIONS,
    )
    assert [row.bbox for row in report.analyses.label_errors.rows] == [[100, 100, 20, 30]]


def test_loaded_raw_output_accepts_lower_min_score():
    ground_truth = evalsvc.load_ground_truth(
        make_ground_truth([[80, 80, 40, 40], [280, 280, 40, 40]], classes=2)
    )
    file = io.BytesIO()
    np.savez(file, a=np.array([[100, 100, 40, 40, 0.9, 0], [300, 300, 40, 40, 0, 0.3]]).T)
    loaded = evalsvc.load_predictions(file.getvalue(), ground_truth, min_score=0.5)
    assert evalsvc.evaluate(ground_truth, loaded).summary.map == pytest.approx(0.5)

    reloaded = evalsvc.evaluate(ground_truth, loaded, min_score=0.1)
    direct = evalsvc.evaluate(ground_truth, file.getvalue(), min_score=0.1)
    assert reloaded.summary.map == pytest.approx(1)
    assert reloaded.summary == direct.summary
    assert reloaded.classes == direct.classes
    assert reloaded.options == direct.options


def test_perfect_model_has_diagonal_confusion_matrix_in_crowded_image():
    boxes = [[40 * column, 40 * row, 30, 30] for column in range(15) for row in range(10)]
    ground_truth = make_ground_truth(boxes, classes=3)
    report = evalsvc.evaluate(
        ground_truth,
        make_perfect_predictions(ground_truth),
        include="confusion",
        **EXPLICIT_OPTIONS,
    )
    assert report.summary.map == pytest.approx(1)
    cells = {(each.actual, each.predicted): each.count for each in report.analyses.confusion.cells}
    assert cells == {(0, 0): 50, (1, 1): 50, (2, 2): 50}


def test_html_report_applies_analysis_options(tmp_path):
    files = EXAMPLES / "gt.json", EXAMPLES / "predictions.json"
    flags = "--analysis-iou", 0.8, "--score-threshold", 0.35
    assert run_cli("evaluate", *files, *flags, "--html", tmp_path / "a.html").exit_code == 0
    report = evalsvc.evaluate(
        *files, include="operating_point", analysis_iou=0.8, score_threshold=0.35
    )
    f1 = report.analyses.operating_point.overall.f1
    lines = (tmp_path / "a.html").read_text().splitlines()
    [f1_line] = [line for line in lines if "gives F1" in line]
    assert f"At IoU 0.8, <b>score threshold 0.35</b> gives F1 {f1:.3f}" in f1_line
