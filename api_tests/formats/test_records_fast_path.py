"""A list of dicts bypasses JSON serialization, and must give the same result as its JSON file."""

import json

import pytest

from api_tests.support.scenes import make_edge_case_dataset
from evalsvc import InputError, evaluate
from evalsvc.formats.coco import records_fast_path

SQUARE = [[0, 0, 9, 0, 9, 9, 0, 9]]


def get_report_or_error(ground_truth, predictions, **options):
    try:
        return evaluate(ground_truth, predictions, **options).model_dump()
    except InputError as error:
        return error.code, error.detail


@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints", "obb"])
@pytest.mark.parametrize(
    "last_record_fields",
    [
        {},
        {"id": 7, "area": 1.5, "iscrowd": 0},
        {"segmentation": SQUARE},
        {"score": "0.5"},
        {"score": True},
        {"score": float("nan")},
        {"image_id": "elsewhere"},
        {"category_id": 2**70},
        {"bbox": [1, 2, 3]},
        {"bbox": (1, 2, 3, 4)},
    ],
    ids=str,
)
def test_list_of_dicts_matches_json_file(monkeypatch, last_record_fields, iou_type):
    monkeypatch.setattr(records_fast_path, "_CHUNK_RECORD_COUNT", 7)
    ground_truth, predictions = make_edge_case_dataset(3, 10)
    for annotation in ground_truth["annotations"]:
        annotation |= {"segmentation": SQUARE, "keypoints": [1, 1, 2] * 17}
    assert records_fast_path.read_box_records(predictions, "predictions") is not None
    predictions[-1] |= last_record_fields
    json_bytes = json.dumps(predictions).encode()
    assert get_report_or_error(ground_truth, predictions, iou_type=iou_type) == get_report_or_error(
        ground_truth, json_bytes, iou_type=iou_type
    )
