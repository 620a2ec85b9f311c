"""Findings for predictions and annotations that bias the metrics."""

import pytest

import evalsvc
from api_tests.support.scenes import (
    convert_box_format,
    get_finding_codes,
    load_example,
    make_triangle_mask_example,
)

GROUND_TRUTH, PREDICTIONS = load_example()
ANNOTATIONS = GROUND_TRUTH["annotations"]


@pytest.mark.parametrize(
    ("predictions", "code"),
    [
        ([each for each in PREDICTIONS if each["image_id"] < 30], "images_without_predictions"),
        ([each for each in PREDICTIONS if each["score"] > 0.5], "high_score_floor"),
        ([each | {"score": 1} for each in PREDICTIONS], "equal_scores"),
        (PREDICTIONS + PREDICTIONS[-1:] * 120, "predictions_past_cap"),
        ([*PREDICTIONS, PREDICTIONS[0] | {"category_id": 17}], "unknown_classes"),
    ],
)
def test_prediction_issue_produces_finding(predictions, code):
    assert get_finding_codes(evalsvc.evaluate(GROUND_TRUTH, predictions)) == [code]


@pytest.mark.parametrize(
    ("annotations", "code"),
    [
        ([*ANNOTATIONS, ANNOTATIONS[7] | {"id": 999}], "duplicate_objects"),
        ([*ANNOTATIONS, ANNOTATIONS[7] | {"id": 999, "bbox": [5, 5, 0, 9]}], "zero_area_objects"),
        ([each | {"area": 0} for each in ANNOTATIONS], "placeholder_area"),
        ([*ANNOTATIONS[1:], ANNOTATIONS[0] | {"area": -1}], "area_out_of_range"),
        ([each for each in ANNOTATIONS if each["category_id"] != 2], "classes_without_objects"),
    ],
)
def test_annotation_issue_produces_finding(annotations, code):
    assert get_finding_codes(
        evalsvc.evaluate(GROUND_TRUTH | {"annotations": annotations}, PREDICTIONS)
    ) == [code]


@pytest.mark.parametrize("box_format", ["xyxy", "xywh_normalized"])
def test_ground_truth_box_format_mismatch_suggests_fix(box_format):
    annotations, _ = convert_box_format(box_format, ANNOTATIONS, GROUND_TRUTH["images"])
    findings = evalsvc.load_ground_truth(GROUND_TRUTH | {"annotations": annotations}).findings
    assert findings[0].fix == {"gt_box_format": box_format}


def add_keypoints(record):
    x, y, width, height = record["bbox"]
    return record | {"keypoints": [x, y, 2] * 9 + [x + width, y + height, 2] * 8}


def remove_box(record):
    return {name: value for name, value in record.items() if name != "bbox"}


POSE_GROUND_TRUTH = GROUND_TRUTH | {"annotations": list(map(add_keypoints, ANNOTATIONS))}
POSES = list(map(add_keypoints, PREDICTIONS))


@pytest.mark.parametrize(
    ("ground_truth", "predictions", "iou_type"),
    [
        (*make_triangle_mask_example(), "segm"),
        (POSE_GROUND_TRUTH, POSES, "keypoints"),
        (POSE_GROUND_TRUTH, list(map(remove_box, POSES)), "keypoints"),
    ],
)
def test_default_iou_type_reports_unevaluated_shapes(ground_truth, predictions, iou_type):
    [finding] = evalsvc.evaluate(ground_truth, predictions).findings
    assert (finding.code, finding.fix) == ("scored_as_boxes", {"iou_type": iou_type})
    for declared in ("bbox", iou_type):
        assert finding.code not in get_finding_codes(
            evalsvc.evaluate(ground_truth, predictions, iou_type=declared)
        )


def test_shapes_in_only_one_input_produce_no_finding():
    assert get_finding_codes(evalsvc.evaluate(GROUND_TRUTH, POSES)) == []
    assert get_finding_codes(evalsvc.evaluate(POSE_GROUND_TRUTH, PREDICTIONS)) == []
