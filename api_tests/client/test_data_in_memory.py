import json
import random
import subprocess
import sys
from contextlib import suppress

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import evalsvc
from api_tests.support.records import make_multi_shape_dataset, select_shape, to_image_records
from api_tests.support.reference import run_pycocotools, to_coco_stats
from evalsvc.formats.in_memory.serialization import MAGIC, serialize_upload

GROUND_TRUTH, PREDICTIONS = make_multi_shape_dataset(2)
BOXES = select_shape(PREDICTIONS, "bbox")
ROWS = np.array([[r["image_id"], *r["bbox"], r["score"], r["category_id"]] for r in BOXES])
OUTPUTS = to_image_records(GROUND_TRUTH, PREDICTIONS, masks=True, corners=True)
TARGETS = to_image_records(GROUND_TRUTH, GROUND_TRUTH["annotations"], masks=True, corners=True)


def convert_to_lists(records):
    field_names = ("image_id", "boxes", "labels", "scores", "area", "iscrowd")
    return [
        {name: np.asarray(each[name]).tolist() for name in field_names if name in each}
        for each in records
    ]


LAYOUTS = {
    "array": ROWS,
    "big-endian": ROWS.astype(">f8"),
    "arrow": pa.Table.from_pylist(BOXES),
    "polars": pl.DataFrame(BOXES).with_columns(pl.col("image_id").cast(str), note=pl.lit(b"")),
    "columns": {name: [row[name] for row in BOXES] for name in BOXES[0]},
    "records": OUTPUTS,
    "plain records": convert_to_lists(OUTPUTS),
}


def test_client_accepts_the_same_inputs_as_evaluate(client):
    reference = run_pycocotools(GROUND_TRUTH, select_shape(PREDICTIONS, "segm"), "segm")
    client.push("from-memory", reference.cocoGt)
    for name, data in LAYOUTS.items():
        assert serialize_upload(data, "predictions").startswith(MAGIC), name
        report = client.evaluate("from-memory", data)
        assert report == evalsvc.evaluate(reference.cocoGt, data), name
        assert (
            to_coco_stats(report.summary) == run_pycocotools(GROUND_TRUTH, BOXES).stats.tolist()
        ), name
    report = client.evaluate("from-memory", reference.cocoDt, iou_type="segm")
    assert to_coco_stats(report.summary) == reference.stats.tolist()


def test_metric_state_is_stored_as_a_run(client):
    iou_types = ("bbox", "segm", "keypoints")
    metrics = [evalsvc.MeanAveragePrecision(iou_type=iou_types) for _ in range(2)]
    metrics[0].update(OUTPUTS, TARGETS)
    metrics[1].update(OUTPUTS[::-1], TARGETS[::-1])
    first, second = (client.push("from-a-loop", each.ground_truth()) for each in metrics)
    assert first == second
    for iou_type in iou_types:
        expected = run_pycocotools(
            GROUND_TRUTH, select_shape(PREDICTIONS, iou_type), iou_type
        ).stats.tolist()
        run = client.submit("from-a-loop", metrics[1].predictions(), iou_type=iou_type, commit="a")
        assert to_coco_stats(client.run(run.id).summary) == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("change", "arguments"),
    [
        (lambda output: output | {"labels": output["labels"] + 1}, {"iou_thresholds": [0.3]}),
        (lambda output: output | {"labels": [100] * len(output["labels"])}, {"average": "micro"}),
        (lambda output: output, {"box_format": "xywh", "max_detection_thresholds": [1, 2, 3]}),
        (lambda output: {"boxes": [[0, 0, 9, 9]] * 8, "labels": [1] * 8, "scores": [1] * 8}, {}),
        (lambda output: {"labels": []}, {"iou_type": "segm"}),
    ],
    ids=["shifted classes", "other classes", "other format", "repeated", "nothing"],
)
def test_stored_run_matches_metric_for_degenerate_predictions(client, change, arguments):
    metric = evalsvc.MeanAveragePrecision(**arguments)
    metric.update(list(map(change, OUTPUTS)), TARGETS)
    client.push("from-a-broken-loop", metric.ground_truth())
    run = client.submit("from-a-broken-loop", metric.predictions(), commit="a", **metric.options())
    assert client.run(run.id).summary.map == pytest.approx(metric.compute()["map"], abs=1e-12)


@pytest.mark.parametrize("blocked", ["numpy", "numba"])
def test_uploads_need_no_engine(blocked):
    script = f"""
import json, sys
sys.modules.update(dict.fromkeys(["{blocked}", "numba", "pyarrow", "msgspec", "pycocotools"]))
from evalsvc.client.uploads import open_upload
records = json.load(sys.stdin)
if "{blocked}" != "numpy":
    import numpy
    records = [dict(zip(each, map(numpy.array, each.values()))) for each in records]
with open_upload(records, "ground_truth") as file:
    sys.stdout.buffer.write(file.read())
"""
    data = json.dumps(convert_to_lists(TARGETS)).encode()
    body = subprocess.check_output([sys.executable, "-c", script], input=data)
    assert (
        to_coco_stats(evalsvc.evaluate(body, BOXES).summary)
        == run_pycocotools(GROUND_TRUTH, BOXES).stats.tolist()
    )


def corrupt_value(value, rng):
    """Return `value` with one randomly chosen element, at any depth, replaced."""
    if not value or not isinstance(value, list | dict) or rng.random() < 0.15:
        return rng.choice([None, -1, 0, 3, 2**70, 0.5, "", "a", [], {}, [[]], [None], {"a": 1}])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = corrupt_value(value[key], rng)
    return value


@pytest.mark.parametrize("layout", ["array", "columns", "records", "plain records"])
def test_corrupt_upload_is_evaluated_or_rejected(layout):
    rng = random.Random(0)
    ground_truth = evalsvc.load_ground_truth(GROUND_TRUTH)
    body = serialize_upload(LAYOUTS[layout], "predictions")
    header, _, arrays = body.removeprefix(MAGIC).partition(b"\n")
    with pytest.raises(evalsvc.InputError, match="cannot be read"):
        evalsvc.evaluate(ground_truth, body[:-1])
    for _ in range(150):
        body = MAGIC + json.dumps(corrupt_value(json.loads(header), rng)).encode() + b"\n" + arrays
        with suppress(evalsvc.InputError):
            evalsvc.load_predictions(body, ground_truth, rng.choice(["bbox", "segm", "keypoints"]))
        with suppress(evalsvc.InputError):
            evalsvc.load_ground_truth(body)


RECORD = {"image_id": 7, "boxes": [[1, 2, 4, 6]], "labels": [3]}
LABELS = np.array([3], "<i2")


# The bodies are in the format of 0.2.0, which stores contain and whose hash is a dataset's version.
@pytest.mark.parametrize(
    ("data", "body"),
    [
        (
            [RECORD],
            (
                b'\x89evalsvc columns 1\n{"layout": "records", "values": {"records'
                b'": [{"image_id": 7, "boxes": [[1, 2, 4, 6]], "labels": [3]}]'
                b', "ids": null}, "arrays": []}\n'
            ),
        ),
        (
            [RECORD | {"boxes": np.array(RECORD["boxes"], "u1"), "labels": LABELS}],
            (
                b'\x89evalsvc columns 1\n{"layout": "batch", "values": {"images": '
                b'{"ids": [7], "counts": [1], "sizes": [[0, 0]], "class_names"'
                b': [], "box_format": "xyxy"}}, "arrays": [{"name": "labels", '
                b'"dtype": "<i2", "shape": [1]}, {"name": "boxes", "dtype": "|'
                b'u1", "shape": [1, 4]}]}\n\x03\x00\x01\x02\x04\x06'
            ),
        ),
        (
            {"image_id": ["7"], "bbox": np.array([[1, 2, 3, 4]], "u1"), "category_id": LABELS},
            (
                b'\x89evalsvc columns 1\n{"layout": "table", "values": {"image_id"'
                b': ["7"]}, "arrays": [{"name": "category_id", "dtype": "<i2",'
                b' "shape": [1]}, {"name": "bbox", "dtype": "|u1", "shape": [1'
                b", 4]}]}\n\x03\x00\x01\x02\x03\x04"
            ),
        ),
    ],
    ids=["records", "batch", "table"],
)
def test_serialization_format_is_stable(data, body):
    assert serialize_upload(data, "ground_truth") == body
    predictions = [{"image_id": 7, "category_id": 3, "bbox": [1, 2, 3, 4], "score": 1}]
    assert evalsvc.evaluate(body, predictions).summary.map == pytest.approx(1)
