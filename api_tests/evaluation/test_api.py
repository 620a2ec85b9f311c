import subprocess
import sys

import numpy as np
import pytest

import evalsvc
from api_tests.support.paths import EXAMPLES
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import convert_box_format, get_finding_codes, load_example


def test_paths_data_and_loaded_inputs_agree():
    paths = EXAMPLES / "gt.json", str(EXAMPLES / "predictions.json")
    ground_truth = evalsvc.load_ground_truth(paths[0])
    report = evalsvc.evaluate(ground_truth, evalsvc.load_predictions(paths[1], ground_truth))
    assert report == evalsvc.evaluate(*paths) == evalsvc.evaluate(*load_example())
    assert report.summary.map == run_pycocotools(*load_example()).stats[0]


def test_loaded_predictions_reload_for_new_options_and_ground_truth():
    ground_truth, predictions = load_example()
    xyxy_predictions, xywh_predictions = convert_box_format(
        "xyxy", predictions, ground_truth["images"]
    )
    loaded = evalsvc.load_predictions(xyxy_predictions, evalsvc.load_ground_truth(ground_truth))
    ground_truth["annotations"] = ground_truth["annotations"][10:]
    report = evalsvc.evaluate(ground_truth, loaded, box_format="xyxy")
    assert (
        to_coco_stats(report.summary)
        == run_pycocotools(ground_truth, xywh_predictions).stats.tolist()
    )


def test_classes_and_curves_are_pycocotools_slices():
    report = evalsvc.evaluate(*load_example(), curves="all")
    arrays = run_pycocotools(*load_example()).eval
    precision, scores, recall = (
        arrays[key][..., 0, 2] for key in ("precision", "scores", "recall")
    )
    for k, (result, curves) in enumerate(zip(report.classes, report.curves.classes, strict=True)):
        assert result.ap == precision[..., k].ravel().mean()
        assert (result.ap50, result.ap75) == (precision[0, :, k].mean(), precision[5, :, k].mean())
        assert result.ar == recall[:, k].mean()
        assert curves.precision == precision[..., k].tolist()
        assert curves.score == scores[..., k].tolist()
    np.testing.assert_allclose(report.curves.mean_precision, precision.mean(axis=2))
    assert evalsvc.evaluate(*load_example()).curves.iou_thresholds == [0.5]
    assert evalsvc.evaluate(*load_example(), curves="none").curves is None


@pytest.mark.parametrize(
    ("max_detections", "map_limit", "other_limit"),
    [([100, 300, 1000], 100, 1000), ([5], 5, 5), ([1, 2, 3, 4], 4, 3)],
)
def test_each_metric_reports_its_max_detections(max_detections, map_limit, other_limit):
    report = evalsvc.evaluate(*load_example(), max_detections=max_detections)
    assert (report.summary_caps["map"], report.summary_caps["ap50"]) == (map_limit, other_limit)
    assert list(report.summary)[6:-3] == [f"ar_{limit}" for limit in max_detections]
    assert "nonstandard_caps" in get_finding_codes(report)


def test_undefined_values_are_none():
    ground_truth, predictions = load_example()
    assert evalsvc.evaluate(ground_truth, predictions, iou_thresholds=0.6).summary.ap50 is None
    for empty in (ground_truth | {"annotations": []}, {key: [] for key in ground_truth}):
        assert set(evalsvc.evaluate(empty, []).summary.values()) == {None}


def test_honor_ignore_excludes_unmatched_annotation():
    ground_truth, predictions = load_example()
    unmatched = ground_truth["annotations"][0] | {"id": 999, "bbox": [900, 900, 9, 9], "ignore": 1}
    expected = evalsvc.evaluate(ground_truth, predictions).summary
    ground_truth["annotations"].append(unmatched)
    assert evalsvc.evaluate(ground_truth, predictions, honor_ignore=True).summary == expected
    assert evalsvc.evaluate(ground_truth, predictions).summary.ar_100 < expected.ar_100


@pytest.mark.slow
def test_warm_up_compiles_every_kernel():
    script = """
import gc, numba
from api_tests.support.scenes import make_edge_case_dataset
from evalsvc import evaluate
from evalsvc.formats.json import columns as json_columns
from evalsvc.evaluation.warm_up import warm_up

def list_compiled_signatures():
    kernels = [k for k in gc.get_objects() if isinstance(k, numba.core.registry.CPUDispatcher)]
    return {(k.__name__, signature) for k in kernels for signature in k.signatures}

warm_up()
before = list_compiled_signatures()
json_columns._DUCKDB_MIN_BYTES = 0
for seed in range(9):
    dataset = make_edge_case_dataset(seed, 30)
    evaluate(*dataset, class_agnostic=seed % 2, iou_thresholds=[1, 0.5])
    evaluate(*dataset, protocol="voc", nms_iou=0.5, include="errors,confusion")
assert list_compiled_signatures() == before, list_compiled_signatures() - before
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=EXAMPLES.parent)
