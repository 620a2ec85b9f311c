"""A minimal request, shown in Swagger UI and evaluated at startup to compile the kernels."""

import json
from copy import deepcopy
from typing import Any

from evalsvc.evaluation.api import compare, evaluate
from evalsvc.evaluation.boxes import box_iou, convert_boxes
from evalsvc.formats.coco.results import NamedBoxResult
from evalsvc.formats.json import strictness_scan
from evalsvc.formats.json.duckdb_reader import DuckDbRecordReader
from evalsvc.schemas.option_types import RUN_ANALYSES

EXAMPLE_REQUEST: dict[str, Any] = {
    "ground_truth": {
        "images": [{"id": 1, "file_name": "yard.jpg", "width": 640, "height": 480}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {
                "id": 1,
                "image_id": 1,
                "category_id": 1,
                "bbox": [40, 60, 120, 100],
                "area": 12000,
                "iscrowd": 0,
            },
            {
                "id": 2,
                "image_id": 1,
                "category_id": 2,
                "bbox": [300, 200, 60, 50],
                "area": 3000,
                "iscrowd": 0,
            },
        ],
    },
    "predictions": [
        {"image_id": 1, "category_id": 1, "bbox": [44, 62, 118, 100], "score": 0.95},
        {"image_id": 1, "category_id": 2, "bbox": [304, 204, 60, 50], "score": 0.8},
        {"image_id": 1, "category_id": 1, "bbox": [420, 20, 50, 50], "score": 0.3},
    ],
    "box_format": "xywh",
}


def warm_up() -> None:
    """Compile every kernel or load it from the disk cache, and load the large-file readers."""
    # Some kernels run only when there are many predictions.
    evaluate(
        EXAMPLE_REQUEST["ground_truth"],
        EXAMPLE_REQUEST["predictions"] * 100,
        include=RUN_ANALYSES,
        nms_values=[0.5],
        duplicates="keep",
    )
    compare(
        EXAMPLE_REQUEST["ground_truth"],
        EXAMPLE_REQUEST["predictions"],
        EXAMPLE_REQUEST["predictions"],
        score_threshold=0.5,
    )
    box_iou([], [])
    convert_boxes([], "xyxy", "xywh", frame="resize:9x9", image_size=(1, 1))
    shapes = {"segmentation": [[0, 0, 9, 0, 9, 9, 0, 9]], "keypoints": [1, 1, 2] * 17}
    ground_truth = deepcopy(EXAMPLE_REQUEST["ground_truth"])
    ground_truth["images"][0] |= {"neg_category_ids": [], "not_exhaustive_category_ids": []}
    for each in (*ground_truth["annotations"], *ground_truth["categories"]):
        each |= shapes | {"frequency": "f"}
    predictions = [each | shapes for each in EXAMPLE_REQUEST["predictions"]]
    evaluate(ground_truth, predictions, iou_type="segm", protocol="lvis")
    evaluate(ground_truth, predictions, iou_type="keypoints")
    rotated = [each | {"rbox": [50, 50, 20, 10, 0.5]} for each in EXAMPLE_REQUEST["predictions"]]
    evaluate(ground_truth, rotated, iou_type="obb", nms_iou=0.5)
    _load_large_file_readers()


def _load_large_file_readers() -> None:
    mask_field = {"segmentation": {"size": [1, 1], "counts": "P"}}
    record = EXAMPLE_REQUEST["predictions"][0] | mask_field
    chunk = memoryview(json.dumps(record).encode())
    list(DuckDbRecordReader(NamedBoxResult, record).read_chunks([chunk]))
    strictness_scan.count_nonstandard_tokens(b"[ ]")
