"""Builds `COCO` objects, and compares evalsvc's `COCOeval` with pycocotools' on them."""

import io
from contextlib import redirect_stdout
from copy import deepcopy

import numpy as np
from pycocotools import cocoeval
from pycocotools.coco import COCO

from evalsvc.coco import COCOeval


def make_coco(dataset, kind=COCO):
    coco = kind()
    coco.dataset = deepcopy(dataset)
    coco.createIndex()
    return coco


def make_coco_pair(ground_truth, predictions):
    coco = make_coco(ground_truth)
    return coco, coco.loadRes(deepcopy(predictions))


def run_cocoeval(evaluation, **params):
    """Evaluate, accumulate and summarize with `params`, and return the printed summary."""
    vars(evaluation.params).update(deepcopy(params))
    evaluation.evaluate()
    evaluation.accumulate()
    with redirect_stdout(io.StringIO()) as printed:
        evaluation.summarize()
    return printed.getvalue()


def assert_same_arrays(actual, expected):
    assert actual.eval.keys() == expected.eval.keys()
    assert actual.eval["counts"] == expected.eval["counts"]
    for name in ("precision", "recall", "scores"):
        np.testing.assert_array_equal(actual.eval[name], expected.eval[name], name, strict=True)


def assert_same_evaluation(actual, expected):
    assert_same_arrays(actual, expected)
    np.testing.assert_array_equal(actual.stats, expected.stats, strict=True)
    np.testing.assert_equal(vars(actual.params), vars(expected.params))


def assert_matches_pycocotools(coco, results, iou_type="bbox", **params):
    actual = COCOeval(coco, results, iou_type)
    printed = run_cocoeval(actual, **params)
    expected = cocoeval.COCOeval(coco, results, iou_type)
    assert printed == run_cocoeval(expected, **params)
    assert_same_evaluation(actual, expected)
    return actual
