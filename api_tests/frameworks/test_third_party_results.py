import numpy as np
import pytest

import evalsvc
from api_tests.support.records import make_multi_shape_dataset, select_shape, to_image_records
from api_tests.support.reference import run_pycocotools, to_coco_stats

GROUND_TRUTH, PREDICTIONS = make_multi_shape_dataset(0)
OUTPUTS = to_image_records(GROUND_TRUTH, PREDICTIONS, masks=True, corners=True)


def assert_matches_pycocotools(ground_truth, predictions, iou_types):
    for iou_type in iou_types:
        expected = run_pycocotools(
            GROUND_TRUTH, select_shape(PREDICTIONS, iou_type), iou_type
        ).stats.tolist()
        assert (
            to_coco_stats(evalsvc.evaluate(ground_truth, predictions, iou_type=iou_type).summary)
            == expected
        )


def test_supervision_detections_match_pycocotools():
    supervision = pytest.importorskip("supervision")
    detections = {
        each["image_id"]: supervision.Detections(
            each["boxes"], each["masks"], each["scores"], each["labels"]
        )
        if len(each["labels"])
        else supervision.Detections.empty()
        for each in OUTPUTS
    }
    assert_matches_pycocotools(GROUND_TRUTH, detections, ["bbox", "segm"])


def test_ultralytics_results_match_pycocotools(monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    torch = pytest.importorskip("torch")
    module = pytest.importorskip("ultralytics.engine.results")

    def to_ultralytics_results(record):
        doubled = record["masks"].repeat(2, axis=1).repeat(2, axis=2)
        letterboxed = np.pad(doubled, [(0, 0), (8, 8), (0, 0)])
        boxes = np.column_stack([record["boxes"], record["scores"], record["labels"] - 1])
        return module.Results(
            np.zeros((120, 150, 3), np.uint8),
            path=f"val/image{record['image_id']}.jpg",
            names={index: f"class {index + 1}" for index in range(4)},
            boxes=torch.tensor(boxes),
            masks=torch.tensor(letterboxed) if len(boxes) else None,
            keypoints=torch.tensor(record["keypoints"].reshape(-1, 17, 3)),
        )

    images = [each | {"file_name": f"image{each['id']}.jpg"} for each in GROUND_TRUTH["images"]]
    assert_matches_pycocotools(
        GROUND_TRUTH | {"images": images},
        list(map(to_ultralytics_results, OUTPUTS)),
        ["bbox", "segm", "keypoints"],
    )
