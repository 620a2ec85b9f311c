"""The whole precision, recall and score arrays equal pycocotools', bit for bit."""

from typing import get_args

import numpy as np
import pytest

from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import EXPLICIT_OPTIONS, convert_box_format, make_edge_case_dataset
from evalsvc.engine import accumulation, matching, ranking, sorting
from evalsvc.evaluation.coco_arrays import compute_coco_arrays
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.runtime import compute
from evalsvc.schemas.option_types import BoxFormat
from evalsvc.schemas.options import Options


def assert_same_arrays(ground_truth, predictions, reference, **options):
    evaluation = run_evaluation(
        ground_truth, predictions, Options.parse(EXPLICIT_OPTIONS | options)
    )
    for name, array in compute_coco_arrays(evaluation.run.match_result)._asdict().items():
        np.testing.assert_array_equal(array, reference.eval[name], err_msg=name, strict=True)
    return evaluation.report


@pytest.mark.parametrize("seed", range(150))
def test_default_options(seed):
    inputs = make_edge_case_dataset(seed)
    reference = run_pycocotools(*inputs)
    report = assert_same_arrays(*inputs, reference)
    assert to_coco_stats(report.summary) == reference.stats.tolist()


@pytest.mark.parametrize("seed", range(30))
def test_class_agnostic(seed):
    inputs = make_edge_case_dataset(seed)
    reference = run_pycocotools(*inputs, useCats=0)
    report = assert_same_arrays(*inputs, reference, class_agnostic=True)
    assert to_coco_stats(report.summary) == reference.stats.tolist()


@pytest.mark.parametrize("seed", range(40))
def test_custom_thresholds_max_detections_and_area_ranges(seed):
    rng = np.random.default_rng(seed)
    # Unsorted, up to 1.0, and sometimes more lanes than one word holds.
    thresholds = (rng.permutation(40)[: rng.choice([1, 3, 30])] + 1) / 40
    max_detections = sorted(
        rng.choice([1, 2, 3, 5, 8, 200], rng.integers(1, 5), replace=False).tolist()
    )
    ranges = {"all": [0, 1e10], "tiny": [0, 256], "wide": [256, 9216]}
    inputs = make_edge_case_dataset(seed)
    reference = run_pycocotools(
        *inputs,
        summarize=False,
        iouThrs=thresholds,
        maxDets=max_detections,
        areaRng=list(ranges.values()),
    )
    assert_same_arrays(
        *inputs,
        reference,
        iou_thresholds=thresholds,
        max_detections=max_detections,
        area_ranges=ranges,
    )


@pytest.mark.parametrize("gt_box_format", get_args(BoxFormat))
@pytest.mark.parametrize("box_format", get_args(BoxFormat))
@pytest.mark.sweep
def test_every_box_format(box_format, gt_box_format):
    ground_truth, predictions = make_edge_case_dataset(box_format + gt_box_format)
    if gt_box_format == "xyxy_one_based":  # there, rounding can make a side of 0 negative
        ground_truth["annotations"] = [
            each for each in ground_truth["annotations"] if min(each["bbox"][2:]) > 0
        ]
    annotations, xywh_annotations = convert_box_format(
        gt_box_format, ground_truth["annotations"], ground_truth["images"]
    )
    encoded, xywh_predictions = convert_box_format(box_format, predictions, ground_truth["images"])
    assert_same_arrays(
        ground_truth | {"annotations": annotations},
        encoded,
        run_pycocotools(ground_truth | {"annotations": xywh_annotations}, xywh_predictions),
        box_format=box_format,
        gt_box_format=gt_box_format,
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_parallel_batches_and_crowded_images(seed, monkeypatch):
    monkeypatch.setattr(compute, "MIN_ROWS_PER_THREAD", 10)
    for module in (accumulation, matching, ranking, sorting):
        monkeypatch.setattr(module, "_BATCH_ROWS", 50)
    inputs = make_edge_case_dataset(seed, images=40, max_objects=90)
    assert_same_arrays(*inputs, run_pycocotools(*inputs))


def test_comparison_detects_one_changed_bit():
    ground_truth, predictions = make_edge_case_dataset(1)
    reference = run_pycocotools(ground_truth, predictions)
    best = max(predictions, key=lambda each: each["score"])
    best["score"] = np.nextafter(best["score"], np.inf).item()
    with pytest.raises(AssertionError):
        assert_same_arrays(ground_truth, predictions, reference)
