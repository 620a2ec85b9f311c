import pytest

import evalsvc
from api_tests.support.histories import GOOD, GROUND_TRUTH, add_box_polygons, capture_error
from api_tests.support.reference import run_pycocotools

FIRST_IMAGE = [record for record in GOOD if record["image_id"] == GOOD[0]["image_id"]]


@pytest.mark.parametrize("duplicated", [FIRST_IMAGE, GOOD, FIRST_IMAGE * 2 + GOOD])
def test_duplicated_image_is_rejected_unless_policy_is_set(duplicated):
    predictions = GOOD + duplicated
    error = capture_error(evalsvc.evaluate, GROUND_TRUTH, predictions)
    assert (error.code, error.fix) == ("duplicate_predictions", {"duplicates": "drop"})
    dropped = evalsvc.evaluate(GROUND_TRUTH, predictions, **error.fix)
    assert dropped.summary.map == run_pycocotools(GROUND_TRUTH, GOOD).stats[0]
    kept = evalsvc.evaluate(GROUND_TRUTH, predictions, duplicates="keep")
    assert kept.summary.map == run_pycocotools(GROUND_TRUTH, predictions).stats[0]


def test_single_duplicate_matches_pycocotools():
    predictions = GOOD + FIRST_IMAGE[:1]
    assert (
        evalsvc.evaluate(GROUND_TRUTH, predictions).summary.map
        == run_pycocotools(GROUND_TRUTH, predictions).stats[0]
    )


def test_empty_box_padding_is_not_duplicate():
    padding = [GOOD[0] | {"bbox": [0, 0, 0, 0], "score": 0}] * 9
    predictions = [record for record in GOOD if record not in FIRST_IMAGE] + padding
    assert (
        evalsvc.evaluate(GROUND_TRUTH, predictions).summary.map
        == run_pycocotools(GROUND_TRUTH, predictions).stats[0]
    )


def test_different_masks_with_equal_boxes_are_not_duplicates():
    ground_truth = GROUND_TRUTH | {"annotations": add_box_polygons(GROUND_TRUTH["annotations"])}
    triangles = [
        record | {"segmentation": [record["segmentation"][0][:6]]}
        for record in add_box_polygons(GOOD)
    ]
    report = evalsvc.evaluate(ground_truth, add_box_polygons(GOOD) + triangles, iou_type="segm")
    assert sum(record.predictions for record in report.classes) == 2 * len(GOOD)
