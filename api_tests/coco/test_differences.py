"""Inputs for which `COCOeval` warns, raises or corrects a defect of pycocotools."""

import warnings
from copy import deepcopy

import numpy as np
import pytest
from pycocotools import cocoeval
from pycocotools.coco import COCO

from api_tests.support.coco_objects import (
    assert_matches_pycocotools,
    assert_same_arrays,
    make_coco,
    make_coco_pair,
    run_cocoeval,
)
from api_tests.support.codes import assert_rejected
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import convert_box_format, make_power_law_ground_truth, simulate_model
from evalsvc.coco import COCOeval

GROUND_TRUTH = make_power_law_ground_truth(0, images=30, classes=4, objects=200)
PREDICTIONS = simulate_model(GROUND_TRUTH, 0)
INTERNALS = [
    "evalImgs",
    "ious",
    "_gts",
    "_dts",
    "_paramsEval",
    "_prepare",
    "computeIoU",
    "computeOks",
    "evaluateImg",
]


def make_evaluation(ground_truth=GROUND_TRUTH, predictions=PREDICTIONS):
    return COCOeval(*make_coco_pair(ground_truth, predictions), "bbox")


def run_with_one_warning(pattern, evaluation, **params):
    with pytest.warns(UserWarning, match=pattern) as caught:
        run_cocoeval(evaluation, **params)
    assert [each.filename.endswith("coco_objects.py") for each in caught] == [True]
    return evaluation


def test_valid_input_is_unmodified_and_emits_no_warning():
    evaluation = make_evaluation()
    before = deepcopy([evaluation.cocoGt.dataset, evaluation.cocoDt.dataset])
    with warnings.catch_warnings(action="error"):
        printed = run_cocoeval(evaluation)
    assert [evaluation.cocoGt.dataset, evaluation.cocoDt.dataset] == before
    assert f"{evaluation}\n" == printed


@pytest.mark.parametrize(
    ("new_id", "pattern"), [(lambda n: n - 1, "annotation id 0"), (lambda n: n // 2 + 1, "repeats")]
)
def test_annotation_ids_do_not_affect_result(new_id, pattern):
    annotations = [each | {"id": new_id(each["id"])} for each in GROUND_TRUTH["annotations"]]
    actual = run_with_one_warning(
        pattern, make_evaluation(GROUND_TRUTH | {"annotations": annotations})
    )
    assert_same_arrays(actual, run_pycocotools(GROUND_TRUTH, PREDICTIONS))


def test_non_finite_box_is_empty_and_nan_score_ranks_last():
    def prepend_box(box):
        first = PREDICTIONS[0]
        return [first | {"bbox": box, "score": 1}, first | {"score": np.nan}, *PREDICTIONS]

    actual = run_with_one_warning(
        "diverged", make_evaluation(GROUND_TRUTH, prepend_box([1, 1, np.inf, np.nan]))
    )
    assert_same_arrays(actual, run_pycocotools(GROUND_TRUTH, prepend_box([0, 0, 0, 0])))


def test_negative_width_box_is_false_positive():
    def prepend_box(box):
        return [PREDICTIONS[0] | {"bbox": box, "score": 1}, *PREDICTIONS]

    actual = run_with_one_warning(
        "negative width", make_evaluation(GROUND_TRUTH, prepend_box([5, 5, -3, 9]))
    )
    assert_same_arrays(actual, run_pycocotools(GROUND_TRUTH, prepend_box([5, 5, 0, 9])))


@pytest.mark.parametrize(
    ("predictions", "pattern"),
    [
        (convert_box_format("xyxy", PREDICTIONS, GROUND_TRUTH["images"])[0], "interpreted as xyxy"),
        ([each | {"category_id": each["category_id"] - 1} for each in PREDICTIONS], "classes"),
        (PREDICTIONS * 2, "duplicated"),
        ([each | {"bbox": [0, 0, 1, 1]} for each in PREDICTIONS], "as it is for an untrained"),
    ],
)
def test_likely_mistake_is_evaluated_with_warning(predictions, pattern):
    actual = run_with_one_warning(pattern, make_evaluation(GROUND_TRUTH, predictions))
    assert_same_arrays(actual, run_pycocotools(GROUND_TRUTH, predictions))


def test_no_detections_score_zero():
    actual = COCOeval(make_coco(GROUND_TRUTH), COCO(), "bbox")
    run_cocoeval(actual)
    assert actual.stats.tolist() == [0] * 12


def test_single_max_detections_value_is_summarized():
    actual = run_with_one_warning("lacks 100.*fewer than three", make_evaluation(), maxDets=[500])
    expected = run_pycocotools(GROUND_TRUTH, PREDICTIONS).stats
    assert actual.stats.tolist() == [*expected[:6], expected[8], expected[8], *expected[8:]]


def test_accumulate_applies_changed_params():
    actual = make_evaluation()
    actual.evaluate()
    params = deepcopy(actual.params)
    params.catIds = [3]
    with pytest.warns(UserWarning, match="matched again"):
        actual.accumulate(params)
    assert_same_arrays(actual, run_pycocotools(GROUND_TRUTH, PREDICTIONS, catIds=[3]))


def test_pooled_classes_can_be_scored_twice():
    actual = assert_matches_pycocotools(*make_coco_pair(GROUND_TRUTH, PREDICTIONS), useCats=0)
    run_cocoeval(actual)
    assert_same_arrays(actual, run_pycocotools(GROUND_TRUTH, PREDICTIONS, useCats=0))


def test_calls_out_of_order_raise():
    evaluation = make_evaluation()
    assert "COCOeval" in str(evaluation)
    with pytest.raises(RuntimeError, match=r"run evaluate\(\) first"):
        evaluation.accumulate()
    run_cocoeval(evaluation)
    evaluation.evaluate()
    with pytest.raises(RuntimeError, match=r"run accumulate\(\) first"):
        evaluation.summarize()
    assert_rejected(COCOeval().evaluate, "invalid_option", "Set cocoGt and cocoDt")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("iouThrs", [0, 0.5]),
        ("iouThrs", None),
        ("maxDets", [0, 10, 100]),
        ("areaRng", [0, 1e10]),
        ("recThrs", ["high"]),
        ("iouType", "boxes"),
    ],
)
def test_error_names_invalid_param(name, value):
    assert_rejected(
        lambda: run_cocoeval(make_evaluation(), **{name: value}), "invalid_option", name
    )


def test_unsupported_iou_type_is_rejected():
    assert_rejected(lambda: COCOeval(iouType="obb"), "invalid_option", "bbox, segm or keypoints")


def test_swapped_arguments_are_rejected():
    ground_truth, results = make_coco_pair(GROUND_TRUTH, PREDICTIONS)
    swapped = COCOeval(results, ground_truth, "bbox")
    assert_rejected(swapped.evaluate, "invalid_record", "cocoDt.annotations[0].score is missing")


def test_every_pycocotools_attribute_is_supported_or_raises():
    names = {name for name in dir(cocoeval.COCOeval()) if not name.startswith("__")}
    assert {name for name in names if not hasattr(COCOeval(), name)} == set(INTERNALS)


@pytest.mark.parametrize("name", INTERNALS)
def test_using_internals_raises(name):
    with pytest.raises(AttributeError, match=f"{name} cannot be read"):
        getattr(COCOeval(), name)
    with pytest.raises(AttributeError, match=f"{name} cannot be set"):
        setattr(COCOeval(), name, print)
    with pytest.raises(TypeError, match=f"{name} cannot be overridden"):
        type("Subclass", (COCOeval,), {name: print})
    with pytest.raises(TypeError, match=f"{name} cannot be overridden"):
        type("Mixed", (type("Mixin", (), {name: print}), COCOeval), {})

    class Patched(COCOeval):
        pass

    setattr(Patched, name, print)
    with pytest.raises(TypeError, match=f"{name} cannot be overridden"):
        Patched().evaluate()


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"attributes": {"occluded": False, "rotation": 30}}, "rotated"),
        (
            {
                "attributes": {"occluded": False},
                "iscrowd": 1,
                "segmentation": {"size": [480, 640], "counts": [0, 480 * 640]},
            },
            "CVAT sets iscrowd",
        ),
    ],
)
def test_cvat_annotations_that_pycocotools_reads_differently_warn(fields, pattern):
    annotations = [each | fields for each in GROUND_TRUTH["annotations"]]
    run_with_one_warning(pattern, make_evaluation(GROUND_TRUTH | {"annotations": annotations}))
