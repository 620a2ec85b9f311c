import json

import numpy as np
import pytest

import evalsvc
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import EXPLICIT_OPTIONS, make_edge_case_dataset
from benchmarks.make_workload import add_keypoints
from evalsvc.evaluation.coco_arrays import compute_coco_arrays
from evalsvc.evaluation.pipeline import run_evaluation

OPTIONS = EXPLICIT_OPTIONS | {"iou_type": "keypoints"}


def make_keypoint_dataset(seed):
    inputs = make_edge_case_dataset(seed)
    add_keypoints(np.random.default_rng(seed), *inputs)
    return inputs


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.usefixtures("small_and_large_file_readers")
def test_arrays_equal_pycocotools(seed):
    ground_truth, predictions = make_keypoint_dataset(seed)
    for each in predictions * (seed % 2):
        each.pop("bbox")
    sigmas = np.linspace(0.02, 0.2, 17) if seed % 3 == 0 else None
    options = evalsvc.Options.parse(OPTIONS | {"keypoint_sigmas": sigmas})
    run, report = run_evaluation(ground_truth, predictions, options)
    record = run.match_result
    custom = {} if sigmas is None else {"kpt_oks_sigmas": sigmas}
    reference = run_pycocotools(ground_truth, predictions, "keypoints", **custom)
    assert to_coco_stats(report.summary) == pytest.approx(reference.stats.tolist(), abs=1e-12)
    for name, array in compute_coco_arrays(record)._asdict().items():
        np.testing.assert_allclose(array, reference.eval[name], atol=1e-12, rtol=0)


@pytest.mark.usefixtures("small_and_large_file_readers")
def test_stored_run_preserves_keypoints(client, dataset):
    ground_truth, predictions = make_keypoint_dataset(2)
    client.push(dataset, ground_truth)
    run = client.submit(
        dataset, predictions, **OPTIONS, cross_check=True, include="errors,confusion"
    )
    assert run.cross_check.max_abs_difference < 1e-12
    assert json.loads(client.export(run.id)) == predictions


@pytest.mark.usefixtures("small_and_large_file_readers")
def test_keypoint_count_mismatch_is_reported():
    ground_truth, predictions = make_keypoint_dataset(2)
    with pytest.raises(evalsvc.InputError, match="17 keypoints in each record, but there are 2"):
        evalsvc.evaluate(ground_truth, predictions, **OPTIONS, keypoint_sigmas=[0.1, 0.1])
    del predictions[4]["keypoints"][:3]
    with pytest.raises(evalsvc.InputError, match=r"predictions\[4\].keypoints must have 17"):
        evalsvc.evaluate(ground_truth, predictions, **OPTIONS)


@pytest.mark.parametrize(("image_fields", "fraction"), [({"crowdIndex": 0.3}, 0.53), ({}, 1)])
def test_annotations_without_area(image_fields, fraction):
    ground_truth, predictions = make_keypoint_dataset(1)
    for each in ground_truth["annotations"]:
        each["area"] = each["bbox"][2] * each["bbox"][3] * fraction
    expected = run_pycocotools(ground_truth, predictions, "keypoints").stats.tolist()
    for each in ground_truth["annotations"]:
        del each["area"]
    ground_truth["images"] = [each | image_fields for each in ground_truth["images"]]
    report = evalsvc.evaluate(ground_truth, predictions, **OPTIONS)
    assert to_coco_stats(report.summary) == pytest.approx(expected, abs=1e-12)
    assert any(each.code == "keypoint_area" and "0.53" in each.message for each in report.findings)


@pytest.mark.parametrize("area_fields", [{}, {"area": 900}])
def test_crowdpose_fix_has_its_own_sigmas(area_fields):
    pose = {"image_id": 2, "category_id": 1, "bbox": [0, 0, 30, 30], "keypoints": [5, 5, 2] * 14}
    ground_truth = {
        "images": [{"id": 1}, {"id": 2, "crowdIndex": 0.1}],
        "categories": [{"id": 1}],
        "annotations": [pose | area_fields],
    }
    with pytest.raises(evalsvc.InputError, match="CrowdPose") as raised:
        evalsvc.evaluate(ground_truth, [pose | {"score": 1}], iou_type="keypoints")
    tenfold = [0.79, 0.79, 0.72, 0.72, 0.62, 0.62, 1.07, 1.07, 0.87, 0.87, 0.89, 0.89, 0.79, 0.79]
    assert raised.value.fix == {"keypoint_sigmas": (np.array(tenfold) / 10).tolist()}
