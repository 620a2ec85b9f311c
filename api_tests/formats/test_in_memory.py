import numpy as np
import pytest
from pycocotools import mask as coco_mask

import evalsvc
from api_tests.support.coco_objects import make_coco, make_coco_pair
from api_tests.support.records import make_multi_shape_dataset, select_shape, to_image_records
from api_tests.support.reference import run_pycocotools, to_coco_stats
from evalsvc.formats.in_memory.dense_masks import encode_masks
from evalsvc.formats.in_memory.serialization import serialize_upload

GROUND_TRUTH, PREDICTIONS = make_multi_shape_dataset(0)
IOU_TYPES = ["bbox", "segm", "keypoints"]


def compute_expected_stats(iou_type):
    return run_pycocotools(
        GROUND_TRUTH, select_shape(PREDICTIONS, iou_type), iou_type
    ).stats.tolist()


def compute_stats(ground_truth, predictions, iou_type="bbox"):
    return to_coco_stats(evalsvc.evaluate(ground_truth, predictions, iou_type=iou_type).summary)


def make_targets(**options):
    return to_image_records(
        GROUND_TRUTH, GROUND_TRUTH["annotations"], masks=True, corners=True, **options
    )


def make_outputs(**options):
    """Return predictions in the output format of Mask R-CNN and Keypoint R-CNN."""
    records = to_image_records(GROUND_TRUTH, PREDICTIONS, masks=True, corners=True, **options)
    for record in records:
        record["masks"] = np.where(record["masks"][:, None], 0.6, 0.4).astype(np.float32)
        record["keypoints"] = record["keypoints"].reshape(-1, 17, 3)
    return records


@pytest.mark.parametrize("iou_type", IOU_TYPES)
def test_records_as_ground_truth_and_predictions(iou_type):
    by_id = {record.pop("image_id"): record for record in make_outputs()}
    assert compute_stats(GROUND_TRUTH, by_id, iou_type) == compute_expected_stats(iou_type)
    assert compute_stats(make_targets(), make_outputs()[::-1], iou_type) == compute_expected_stats(
        iou_type
    )
    assert compute_stats(
        make_targets(), make_outputs(ids=False), iou_type
    ) == compute_expected_stats(iou_type)
    assert compute_stats(
        make_targets(ids=False), make_outputs(ids=False), iou_type
    ) == compute_expected_stats(iou_type)


def test_missing_boxes_and_areas_are_derived_from_masks():
    def drop_boxes_and_areas(records):
        field_names = ("masks", "labels", "scores", "iscrowd")
        return [{name: each[name] for name in field_names if name in each} for each in records]

    assert compute_stats(
        drop_boxes_and_areas(make_targets()), drop_boxes_and_areas(make_outputs()), "segm"
    ) == compute_expected_stats("segm")


def test_rle_counts_as_bytes():
    assert compute_stats(
        GROUND_TRUTH, select_shape(PREDICTIONS, "segm"), "segm"
    ) == compute_expected_stats("segm")
    records = to_image_records(GROUND_TRUTH, PREDICTIONS, masks=True, corners=True)
    for record in records:
        record["masks"] = [coco_mask.encode(np.asfortranarray(each)) for each in record["masks"]]
    assert compute_stats(GROUND_TRUTH, records, "segm") == compute_expected_stats("segm")


@pytest.mark.parametrize("results", [PREDICTIONS, select_shape(PREDICTIONS, "segm")])
def test_coco_objects_after_a_mask_evaluation(results):
    reference = run_pycocotools(GROUND_TRUTH, results, "segm")
    assert compute_stats(reference.cocoGt, reference.cocoDt, "segm") == reference.stats.tolist()


@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (300, 400)])
def test_masks_are_encoded_as_pycocotools_encodes_them(shape):
    rng = np.random.default_rng(0)
    masks = np.array([rng.random(shape) < density for density in (0, 1e-4, 0.02, 0.5, 0.9999, 1)])
    expected = [coco_mask.encode(np.asfortranarray(mask))["counts"].decode() for mask in masks]
    assert [each["counts"] for each in encode_masks(masks)] == expected


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"boxes": [[1, 2, 3]]}, r"predictions\[1\].boxes has shape \(1, 3\), expected \(N, 4\)"),
        ({"scores": [1, 2]}, r"predictions\[1\] has 2 scores and 1 labels"),
        ({"scores": None}, r"predictions\[1\].scores is missing"),
        ({"labels": None}, r"predictions\[1\].labels is missing"),
        ({"labels": [1.5]}, r"predictions\[1\].labels must contain integers"),
        ({"image_id": [1, 2]}, r"predictions\[1\].image_id must be one"),
    ],
)
def test_error_names_the_invalid_record(change, pattern):
    record = {"image_id": 1, "boxes": [[1, 2, 3, 4]], "labels": [1], "scores": [0.5]}
    with pytest.raises(evalsvc.InputError, match=pattern):
        evalsvc.evaluate(GROUND_TRUTH, [record, record | change])


def test_coco_object_with_masks_keeps_its_own_boxes():
    shifted = [
        each
        | {"id": index + 1, "area": coco_mask.area(each["segmentation"])}
        | {"bbox": [each["bbox"][0] + 5, *each["bbox"][1:]]}
        for index, each in enumerate(PREDICTIONS)
    ]
    results = make_coco(GROUND_TRUTH | {"annotations": shifted})
    expected = run_pycocotools(GROUND_TRUTH, select_shape(shifted, "bbox")).stats.tolist()
    assert expected != compute_expected_stats("bbox")
    assert compute_stats(GROUND_TRUTH, results) == expected
    assert compute_stats(GROUND_TRUTH, serialize_upload(results, "predictions")) == expected


def test_coco_ground_truth_with_scores_keeps_its_boxes():
    scored = [each | {"score": 1} for each in GROUND_TRUTH["annotations"]]
    ground_truth = make_coco(GROUND_TRUTH | {"annotations": scored})
    assert compute_stats(ground_truth, PREDICTIONS) == compute_expected_stats("bbox")


def test_loaded_mask_results_keep_their_mask_areas():
    ground_truth, results = make_coco_pair(GROUND_TRUTH, select_shape(PREDICTIONS, "segm"))
    for predictions in (results, serialize_upload(results, "predictions")):
        assert compute_stats(ground_truth, predictions, "segm") == compute_expected_stats("segm")


def test_bytes_masks_are_read_if_the_first_record_has_no_mask():
    box_only = select_shape(PREDICTIONS[:1], "bbox")[0] | {"bbox": [0, 0, 1, 1]}
    records = [box_only, *PREDICTIONS]
    report = evalsvc.evaluate(GROUND_TRUTH, records, iou_type="segm")
    assert report.summary.map == run_pycocotools(GROUND_TRUTH, records, "segm").stats[0]
