import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import evalsvc
from api_tests.support.records import make_multi_shape_dataset, select_shape, to_image_records
from api_tests.support.reference import run_pycocotools

torch = pytest.importorskip("torch")

GROUND_TRUTH, PREDICTIONS = make_multi_shape_dataset(1, image_count=23)
# torchmetrics' own defaults are these, rounded to float32.
THRESHOLDS = {
    "iou_thresholds": np.linspace(0.5, 0.95, 10).tolist(),
    "rec_thresholds": np.linspace(0, 1, 101).tolist(),
}


def make_tensor_records(ground_truth, predictions, **options):
    return [
        [
            {name: torch.as_tensor(value) for name, value in record.items()}
            for record in to_image_records(ground_truth, rows, **options)
        ]
        for rows in (predictions, ground_truth["annotations"])
    ]


def compute_and_compare_with_torchmetrics(record_lists, **arguments):
    """Return evalsvc's result after asserting that every key matches torchmetrics."""
    detection = pytest.importorskip("torchmetrics.detection")
    results = []
    for metric_class in (evalsvc.MeanAveragePrecision, detection.MeanAveragePrecision):
        metric = metric_class(**THRESHOLDS | arguments).to("cpu").clone()
        metric.update(*record_lists)
        results.append(metric.compute())
    actual, reference = results
    assert list(actual) == list(reference)
    for key, expected in reference.items():
        if key.endswith("ious"):
            assert actual[key].keys() == expected.keys()
            for pair, matrix in expected.items():
                np.testing.assert_allclose(actual[key][pair], matrix, atol=1e-6)
        else:
            torch.testing.assert_close(actual[key], expected, check_dtype=False, atol=1e-6, rtol=0)
    return actual


def get_summary_values(result):
    return [value.item() for value in list(result.values())[:12]]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"iou_type": ("bbox", "segm"), "class_metrics": True, "extended_summary": True},
        {"average": "micro", "class_metrics": True, "backend": "pycocotools"},
        {"iou_thresholds": [0.3, 0.75], "rec_thresholds": [0.1, 0.5], "sync_on_compute": False},
        {"max_detection_thresholds": [2, 1, 100], "class_metrics": True},
    ],
)
def test_every_key_agrees_with_torchmetrics(arguments):
    compute_and_compare_with_torchmetrics(
        make_tensor_records(GROUND_TRUTH, PREDICTIONS, masks=True, corners=True, ids=False),
        **arguments,
    )


@pytest.mark.parametrize(
    ("name", "iou_type"), [("predictions.json", "bbox"), ("predictions_segm.json", "segm")]
)
def test_public_datasets_match_torchmetrics_and_pycocotools(public_data_directory, name, iou_type):
    directory = public_data_directory / "coco-val2014-100"
    ground_truth = json.loads((directory / "gt.json").read_text())
    predictions = select_shape(json.loads((directory / name).read_text()), iou_type)
    record_lists = make_tensor_records(ground_truth, predictions, masks=iou_type == "segm")
    actual = compute_and_compare_with_torchmetrics(
        record_lists, box_format="xywh", iou_type=iou_type
    )
    assert (
        get_summary_values(actual)
        == run_pycocotools(ground_truth, predictions, iou_type).stats.tolist()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_tensors_of_any_type_are_copied(dtype):
    outputs, targets = make_tensor_records(GROUND_TRUTH, PREDICTIONS, corners=True)
    metric = evalsvc.MeanAveragePrecision()
    for output, target in zip(outputs, targets, strict=True):
        boxes = output["boxes"].to(dtype).requires_grad_()
        metric.update([output | {"boxes": boxes, "scores": output["scores"].to(dtype)}], [target])
        boxes.detach().zero_()
    assert (
        get_summary_values(metric.compute())
        == run_pycocotools(GROUND_TRUTH, select_shape(PREDICTIONS, "bbox")).stats.tolist()
    )


def test_empty_epoch_and_list_labels_return_tensors():
    metric = evalsvc.MeanAveragePrecision()
    assert metric.compute()["map"].cpu() == -1
    record = {"boxes": torch.tensor([[0, 0, 9, 9]]), "labels": ["cat"], "scores": [1]}
    assert metric([record], [record])["mar_1"].cpu() == 1


RANK_SCRIPT = """
import pickle, sys, torch, evalsvc
from pathlib import Path

directory, rank = Path(sys.argv[1]), int(sys.argv[2])
store = (directory / "store").as_uri()
torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
results = []
for outputs, targets in pickle.loads((directory / "records").read_bytes()):
    metric = evalsvc.MeanAveragePrecision()
    for image in torch.utils.data.DistributedSampler(targets, shuffle=False):
        metric.update([outputs[image]], [targets[image]])
    results.append(metric.compute())
    if rank == 0:
        assert metric.report().summary.map == results[-1]["map"]
(directory / str(rank)).write_bytes(pickle.dumps(results))
torch.distributed.destroy_process_group()
"""


def test_two_ranks_with_sampler_padding_match_one_process(tmp_path):
    records = [
        make_tensor_records(GROUND_TRUTH, PREDICTIONS, corners=True, ids=ids)
        for ids in (True, False)
    ]
    (tmp_path / "records").write_bytes(pickle.dumps(records))
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK_SCRIPT, tmp_path, rank], env=loopback)
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    expected = run_pycocotools(GROUND_TRUTH, select_shape(PREDICTIONS, "bbox")).stats.tolist()
    for rank in "01":
        results = pickle.loads((tmp_path / rank).read_bytes())
        assert list(map(get_summary_values, results)) == [expected, expected]
