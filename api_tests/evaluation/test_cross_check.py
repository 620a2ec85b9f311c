import pytest

import evalsvc
from api_tests.support.scenes import load_example, make_edge_case_dataset
from evalsvc.evaluation.cross_check import run_cross_check
from evalsvc.evaluation.pipeline import run_evaluation


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_agnostic": True, "max_detections": [3]},
        {"honor_ignore": True, "iou_thresholds": [0.3, 0.5], "area_ranges": ["tiny:0:300"]},
    ],
)
def test_cross_check_matches_on_input_that_pycocotools_mishandles(options):
    ground_truth, predictions = make_edge_case_dataset(3)
    for index, annotation in enumerate(ground_truth["annotations"]):
        annotation |= {"id": 0, "ignore": index % 3 == 0}
    predictions[0]["bbox"][2] = -5
    check = evalsvc.evaluate(ground_truth, predictions, cross_check=True, **options).cross_check
    assert check.reference.startswith("pycocotools 2.")
    assert check.max_abs_difference == 0


def test_cross_check_accepts_empty_predictions():
    assert (
        evalsvc.evaluate(load_example()[0], [], cross_check=True).cross_check.max_abs_difference
        == 0
    )


def test_cross_check_detects_wrong_match():
    run, report = run_evaluation(*load_example(), evalsvc.Options())
    run.match_result.matches.true_positive_bits[0, 0] = 0
    check = run_cross_check(run, report.summary)
    assert check.max_abs_difference > 0.01
