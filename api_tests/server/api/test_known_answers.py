"""Synthetic cases and public data with known results, over a real socket."""

import json

import pytest

from api_tests.support.paths import CASES
from api_tests.support.reference import to_coco_stats
from api_tests.support.service import parse_problem, post_files

# The code of each case's finding or error, and substrings that its message must contain.
EXPECTED_MESSAGES = {
    "annotation-id-zero": ("annotation_id_zero", "id 0", "lower"),
    "class-ids-80-vs-91": ("misread_predictions", "boxes match", "class_map=position"),
    "letterboxed-predictions": ("misread_predictions", "do not match", "frame=letterbox:320x320"),
    "xyxy-as-xywh": ("misread_predictions", "With box_format=xyxy", "Set box_format=xyxy."),
    "class-without-ground-truth": ("classes_without_objects", '"barrel"'),
    "empty-predictions": ("no_predictions", "no predictions"),
    "ignore-flag": ("ignore_not_used", "1 annotation", "not used"),
    "image-id-string-vs-int": ("image_id_type", "strings in the predictions", "integers"),
    "missing-info-area-iscrowd": ("area_missing", "6 areas derived from boxes"),
    "nan-box": ("not_finite", "predictions[0].bbox is not finite", "6 in all"),
    "negative-size-box": ("negative_size", "predictions[3].bbox has negative width"),
    "placeholder-area": ("placeholder_area", "Every area is 1"),
    "score-ties": ("equal_scores", "All scores are equal"),
    "unknown-image-id": ("unknown_image", "predictions[7].image_id = 77", "1, 2"),
}
REQUESTS = [
    pytest.param(directory, request, id=f"{directory.name}-{number}")
    for directory in sorted(CASES.iterdir())
    for number, request in enumerate(
        json.loads((directory / "expected.json").read_text())["requests"]
    )
]


@pytest.mark.parametrize(("directory", "expected"), REQUESTS)
def test_synthetic_case(http, directory, expected):
    files = directory / "gt.json", directory / "predictions.json"
    response = post_files(http, *files, **expected["options"])
    if "refusal" in expected:
        messages = {parse_problem(response)["code"]: response.json()["detail"]}
    else:
        assert to_coco_stats(response.json()["summary"]) == expected["stats"]
        messages = {each["code"]: each["message"] for each in response.json()["findings"]}
    if "refusal" in expected or "finding" in expected:
        code, *substrings = EXPECTED_MESSAGES[directory.name]
        assert all(substring in messages[code] for substring in substrings), messages


def test_public_data(http, public_data_directory):
    rows = json.loads((public_data_directory / "expected.json").read_text())
    assert len(rows) == 14
    for row in rows:
        response = post_files(
            http,
            public_data_directory / row["ground_truth"],
            public_data_directory / row["predictions"],
            iou_type=row["iou_type"],
        )
        assert to_coco_stats(response.json()["summary"]) == row["stats"], row["predictions"]
