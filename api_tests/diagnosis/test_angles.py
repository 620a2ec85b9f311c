"""Every angle convention mismatch is reported, and its fix gives the expected metrics."""

import math
import random
from typing import get_args

import pytest

import evalsvc
from api_tests.support.oriented import (
    compute_enclosing_box,
    evaluate_with_shapely,
    make_oriented_dataset,
    replace_geometry,
)
from api_tests.support.reference import to_coco_stats
from api_tests.support.scenes import get_finding_codes
from evalsvc.schemas.option_types import Angle

GROUND_TRUTH, PREDICTIONS = make_oriented_dataset(4)
EXPECTED_STATS = pytest.approx(evaluate_with_shapely(GROUND_TRUTH, PREDICTIONS), abs=1e-9)
CONVENTIONS = get_args(Angle)


def encode_angles(records, convention, field="bbox"):
    def make_fields(record):
        x, y, width, height, angle = record["five"]
        angle = math.degrees(angle) if "degrees" in convention else angle
        angle = -angle if "anticlockwise" in convention else angle
        sides = [height, width] if "swapped" in convention else [width, height]
        return {field: [x, y, *sides, angle]}

    return replace_geometry(records, make_fields)


def capture_input_error(*arguments, **options):
    with pytest.raises(evalsvc.InputError) as raised:
        evalsvc.evaluate(*arguments, **options)
    return raised.value


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_missing_convention_raises_angle_required(convention):
    predictions = encode_angles(PREDICTIONS, convention)
    error = capture_input_error(GROUND_TRUTH, predictions, iou_type="obb")
    assert (error.code, error.fix) == ("angle_required", {"angle": convention})
    assert "predictions[0].bbox has an angle" in error.detail
    report = evalsvc.evaluate(GROUND_TRUTH, predictions, iou_type="obb", **error.fix)
    assert to_coco_stats(report.summary) == EXPECTED_STATS
    assert get_finding_codes(report) == []


@pytest.mark.parametrize("convention", CONVENTIONS[1:])
def test_wrong_convention_is_reported_with_fix(convention):
    error = capture_input_error(
        GROUND_TRUTH, encode_angles(PREDICTIONS, convention, "rbox"), iou_type="obb"
    )
    assert (error.code, error.fix) == ("misread_predictions", {"angle": convention})

    predictions = encode_angles(PREDICTIONS, convention)
    report = evalsvc.evaluate(GROUND_TRUTH, predictions, iou_type="obb", angle="radians_clockwise")
    assert [each.fix for each in report.findings] == [{"angle": convention}]


def test_angle_unit_is_detected_with_axis_aligned_ground_truth():
    axis_aligned = replace_geometry(
        GROUND_TRUTH["annotations"], lambda each: {"bbox": compute_enclosing_box(each["poly"])}
    )
    predictions = encode_angles(PREDICTIONS, "degrees_clockwise", "rbox")
    assert (
        capture_input_error(GROUND_TRUTH | {"annotations": axis_aligned}, predictions)
        .fix["angle"]
        .startswith("degrees")
    )


def test_missing_ground_truth_convention_is_rejected():
    ground_truth = GROUND_TRUTH | {
        "annotations": encode_angles(GROUND_TRUTH["annotations"], "degrees_anticlockwise")
    }
    error = capture_input_error(ground_truth, PREDICTIONS, iou_type="obb")
    assert error.fix == {"gt_angle": "degrees_anticlockwise"}
    assert "ground_truth.annotations[0].bbox" in error.detail


@pytest.mark.parametrize("seed", range(10))
def test_noisy_angles_are_not_reported_as_mismatch(seed):
    rng = random.Random(seed)
    noise = rng.choice([0.2, 0.5, 3])

    def add_angle_noise(record):
        return {"rbox": [*record["five"][:4], record["five"][4] + rng.gauss(0, noise)]}

    report = evalsvc.evaluate(
        GROUND_TRUTH, replace_geometry(PREDICTIONS, add_angle_noise), iou_type="obb"
    )
    assert "misread_predictions" not in get_finding_codes(report)
