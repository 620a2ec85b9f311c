"""Error codes for invalid options, analyses and gate rules."""

import shutil
import sys
from functools import partial

import evalsvc
from api_tests.support.codes import (
    GROUND_TRUTH,
    TRUE_POSITIVE,
    assert_rejected,
    make_case,
    parametrize_cases,
)
from api_tests.support.scenes import load_example


@parametrize_cases(
    make_case("unknown_option", "Did you mean box_format?", boxformat="xyxy"),
    make_case("invalid_option", "iou_thresholds", iou_thresholds=[2]),
    make_case(
        "invalid_option", 'ground truth: "dog"', include="images", score_threshold={"dog": 0.5}
    ),
    make_case(
        "not_applicable",
        "scores in [0, 1]",
        predictions=[TRUE_POSITIVE | {"score": 7}],
        include="calibration",
    ),
    make_case("unknown_attribute", 'no attribute "light"', include="slices", slice_by="light"),
    make_case(
        "too_many_slices", "limit of 0", include="slices", slice_by="width", limits={"SLICES": 0}
    ),
    make_case("too_many_curve_points", "2,020 curve points", limits={"CURVE_POINTS": 2_000}),
    make_case(
        "too_many_overlaps",
        "Increase min_score",
        predictions=[TRUE_POSITIVE] * 3,
        nms_iou=0.5,
        limits={"NMS_COMPARISONS": 1},
    ),
    make_case(
        "too_large_to_cross_check",
        "pycocotools would need too much memory",
        cross_check=True,
        limits={"CROSS_CHECK_CELLS": 1},
        fix={"cross_check": False},
    ),
)
def test_invalid_input_raises_error_code(evaluate, code, words, fix):
    assert_rejected(evaluate, code, words, fix)


def test_cross_check_reports_subprocess_failure(monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    evaluate = partial(evalsvc.evaluate, GROUND_TRUTH, [TRUE_POSITIVE], cross_check=True)
    assert_rejected(evaluate, "cross_check_failed", "pycocotools did not finish")


def test_rule_with_unknown_metric_is_rejected():
    compare = partial(
        evalsvc.compare,
        GROUND_TRUTH,
        [TRUE_POSITIVE],
        [TRUE_POSITIVE],
        [{"metric": "speed", "min": 0.5}],
    )
    assert_rejected(compare, "invalid_rule", 'Unknown metric "speed"')


def test_resample_limit_is_enforced(monkeypatch):
    monkeypatch.setattr("evalsvc.limits.RESAMPLED_VALUES", 100)
    compare = partial(evalsvc.compare, *load_example(), [], resamples=500)
    assert_rejected(compare, "too_many_resamples", "500 resamples")


def test_nms_enforces_box_limit(monkeypatch):
    monkeypatch.setattr("evalsvc.limits.REQUEST_BOXES", 1)
    run_nms = partial(evalsvc.nms, [[0, 0, 1, 1]] * 2, [1, 1], iou_threshold=0.5)
    assert_rejected(run_nms, "too_many_boxes", "has 2 boxes")
