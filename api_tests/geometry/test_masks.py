import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from pycocotools import mask

import evalsvc
from api_tests.support.paths import ROOT
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import EXPLICIT_OPTIONS, get_finding_codes, make_edge_case_dataset
from api_tests.support.service import Service
from evalsvc.evaluation.coco_arrays import compute_coco_arrays
from evalsvc.evaluation.pipeline import run_evaluation

SEGM = EXPLICIT_OPTIONS | {"iou_type": "segm"}


def make_mask_dataset(seed, *, boxes=True):
    """Use small images, so that masks touch the edges and runs wrap between columns."""
    rng, (ground_truth, predictions) = random.Random(seed), make_edge_case_dataset(seed)
    for image in ground_truth["images"]:
        image |= {"width": 130, "height": 110}

    def make_polygons(x, y, w, h):
        main_polygon = [
            x - 9,
            y - 9,
            x + w,
            y,
            x + w,
            y + h,
            x + w * rng.random(),
            y + h,
            x,
            y + h / 2,
        ]
        return [main_polygon] + [[x, y, x + 9.5, y + 3, x + 4, y + 30]] * (rng.random() < 0.3)

    def to_compressed_rle(record):
        rle = mask.merge(mask.frPyObjects(make_polygons(*record["bbox"]), 110, 130))
        return rle | {"counts": rle["counts"].decode()}

    def to_uncompressed_rle(record):
        pixels = mask.decode(to_compressed_rle(record)).ravel(order="F")
        edges = np.flatnonzero(np.diff(pixels, prepend=0, append=2))
        return {"size": [110, 130], "counts": np.diff(edges, prepend=0).tolist()}

    for each in ground_truth["annotations"]:
        each["segmentation"] = rng.choice(
            [lambda r: make_polygons(*r["bbox"]), to_compressed_rle, to_uncompressed_rle]
        )(each)
    for each in predictions:
        each["segmentation"] = (
            make_polygons(*each["bbox"])
            if boxes and rng.random() < 0.3
            else to_compressed_rle(each)
        )
        if not boxes:
            del each["bbox"]
    return ground_truth, predictions


@pytest.mark.usefixtures("small_and_large_file_readers")
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("iou_type", "boxes"), [("segm", True), ("segm", False), ("bbox", False)])
def test_arrays_equal_pycocotools(seed, iou_type, boxes):
    inputs, pooled = make_mask_dataset(seed, boxes=boxes), seed % 5 == 0
    options = evalsvc.Options(**EXPLICIT_OPTIONS, iou_type=iou_type, class_agnostic=pooled)
    run, report = run_evaluation(*inputs, options)
    record = run.match_result
    reference = run_pycocotools(*inputs, iou_type, useCats=int(not pooled))
    for name, array in compute_coco_arrays(record)._asdict().items():
        np.testing.assert_array_equal(array, reference.eval[name])
    assert report.prediction_area == ("box" if boxes else "mask")


@pytest.mark.usefixtures("small_and_large_file_readers")
def test_one_uncompressed_mask_among_compressed_ones():
    ground_truth, predictions = make_mask_dataset(2, boxes=False)
    predictions[30]["segmentation"] = {"size": [110, 130], "counts": [14300]}
    uncompressed = evalsvc.evaluate(ground_truth, predictions, **SEGM).summary
    predictions[30]["segmentation"]["counts"] = mask.encode(np.zeros((110, 130), np.uint8, "F"))[
        "counts"
    ].decode()
    assert (
        to_coco_stats(uncompressed)
        == run_pycocotools(ground_truth, predictions, "segm").stats.tolist()
    )


def test_boxes_are_used_when_masks_are_missing():
    ground_truth, predictions = make_mask_dataset(2)[0], make_edge_case_dataset(2)[1]
    report = evalsvc.evaluate(ground_truth, predictions, **SEGM)
    assert (
        to_coco_stats(report.summary)
        == run_pycocotools(ground_truth, predictions, "segm").stats.tolist()
    )
    assert "boxes_as_masks" in get_finding_codes(report)


def test_stored_runs_keep_their_masks(public_data_directory, tmp_path):
    files = (
        public_data_directory / "coco-val2014-100/gt.json",
        public_data_directory / "coco-val2014-100/predictions_segm.json",
    )
    with Service(tmp_path, cache_bytes=0) as service, evalsvc.Client(service.url) as client:
        client.push("val", files[0])
        run = client.submit("val", files[1], iou_type="segm", cross_check=True, include="errors")
        assert run.cross_check.max_abs_difference == 0
        assert client.gate(run.id, run.id, resamples=100).checks[0].value == run.summary.map
        assert client.analyse(run.id, "errors") == run.analyses.errors
        assert run.analyses.errors.ap == pytest.approx(run.summary.ap50)
        assert json.loads(client.export(run.id)) == json.loads(files[1].read_text())


@pytest.mark.parametrize(
    ("segmentation", "expected_message"),
    [
        ({"size": [130, 110], "counts": [14300]}, "size that differs"),
        ({"size": [110, 130], "counts": [5, 5]}, "do not add up"),
        ({"size": [110, 130], "counts": [14301, -1]}, "do not add up"),
        ({"size": [110, 130], "counts": "55"}, "not valid RLE"),
        ({"size": [110, 130], "counts": "o" * 99}, "not valid RLE"),
        ([[0, 0, 9, 0, 9]], "odd count"),
        ([[0, 0, 1e9, 0, 9, 9]], "out of range"),
        ([[0, 0, 1e5, 1e5] * 99], "out of range"),
        ([0, 0, 9, 0, 9, 9], "is invalid"),
        ([], "is missing"),
    ],
)
def test_invalid_mask_is_reported_and_does_not_affect_bbox_evaluation(
    segmentation, expected_message
):
    ground_truth, predictions = make_mask_dataset(2)
    ground_truth["annotations"][3]["segmentation"] = segmentation
    with pytest.raises(
        evalsvc.InputError, match=rf"annotations\[3\].segmentation.*{expected_message}"
    ):
        evalsvc.evaluate(ground_truth, predictions, **SEGM)
    assert evalsvc.evaluate(ground_truth, predictions, **EXPLICIT_OPTIONS).summary.map > 0


@pytest.mark.usefixtures("small_and_large_file_readers")
@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"size": [130, 110]}, "size that differs"),
        ({"size": [110]}, "must have 2 numbers"),
        ({"size": [110, True]}, "is invalid"),
        ({"counts": "55"}, "not valid RLE"),
        ({"counts": ""}, "not valid RLE"),
        ({"counts": None}, "is invalid"),
        ({"counts": [5, 5]}, "do not add up"),
    ],
)
def test_invalid_predicted_mask_is_located_after_rows_are_dropped(change, expected_message):
    ground_truth, predictions = make_mask_dataset(2, boxes=False)
    for each in predictions:
        each["bbox"] = [1, 1, 5, 5]
    predictions[0]["category_id"] = 999
    predictions[30]["segmentation"] |= change
    with pytest.raises(
        evalsvc.InputError, match=rf"predictions\[30\].segmentation.*{expected_message}"
    ):
        evalsvc.evaluate(ground_truth, predictions, **SEGM)
    assert evalsvc.evaluate(ground_truth, predictions, **EXPLICIT_OPTIONS).summary.map >= 0


def test_short_polygons_and_oversized_images():
    ground_truth, predictions = make_mask_dataset(2)
    ground_truth["annotations"][3]["segmentation"] = [[1, 1, 5, 5]]
    assert "short_polygons" in get_finding_codes(
        evalsvc.evaluate(ground_truth, predictions, **SEGM)
    )
    ground_truth["images"] = [
        image | {"width": 10**6, "height": 10**6} for image in ground_truth["images"]
    ]
    with pytest.raises(evalsvc.InputError, match="limit of 65,535"):
        evalsvc.evaluate(ground_truth, predictions, **SEGM)


def fuzz_masks():
    rng, (ground_truth, predictions), outcomes = random.Random(0), make_mask_dataset(2), set()
    ground_truth, valid = (
        evalsvc.load_ground_truth(ground_truth),
        make_mask_dataset(2, boxes=False)[1],
    )
    for _ in range(600):
        text = list(rng.choice(valid)["segmentation"]["counts"])
        for _ in range(rng.randrange(3)):
            text[rng.randrange(len(text))] = rng.choice(
                ["", "0", "00", "o", "O", "\0", "é", chr(rng.randrange(48, 112))]
            )
        numbers = [0, -0.5, 109.99, 130, -1e5, 1e5, 1e300, rng.uniform(-50, 200)]
        segmentation = rng.choice(
            [
                {"size": [110, 130], "counts": "".join(text)},
                {
                    "size": [110, 130],
                    "counts": rng.choices([0, 0, 7150, 14300, -1, 2**40], k=rng.randrange(5)),
                },
                [rng.choices(numbers, k=2 * rng.randrange(6)) for _ in range(rng.randrange(3))],
            ]
        )
        try:
            evalsvc.evaluate(
                ground_truth, [rng.choice(predictions) | {"segmentation": segmentation}], **SEGM
            )
            outcomes.add("scored")
        except evalsvc.InputError:
            outcomes.add("rejected")
    assert len(outcomes) == 2


@pytest.mark.slow
def test_fuzzing_with_bounds_checks(tmp_path):
    env = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    script = "from api_tests.geometry.test_masks import fuzz_masks; fuzz_masks()"
    subprocess.run([sys.executable, "-c", script], env=env, cwd=ROOT, check=True)
