"""`CocoEvaluator` in a loop like torchvision's, against pycocotools."""

import json
import subprocess
import sys

import numpy as np
import pytest
from pycocotools import cocoeval, mask

from api_tests.support.coco_objects import assert_same_evaluation, make_coco, run_cocoeval
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import make_power_law_ground_truth, simulate_model
from evalsvc.coco import CocoEvaluator

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HEIGHT = 150
WIDTH = 200


def build_untrained_model(iou_type):
    detection = torchvision.models.detection
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 8, stride=8)
    backbone.out_channels = 8
    options = {
        "num_classes": 3,
        "min_size": 96,
        "rpn_anchor_generator": detection.rpn.AnchorGenerator(((16, 32, 64),), ((0.5, 1, 2),)),
        "rpn_post_nms_top_n_test": 30,
        "box_detections_per_img": 8,
    }
    if iou_type == "segm":
        return detection.MaskRCNN(backbone, **options).eval()
    head = detection.keypoint_rcnn.KeypointRCNNHeads(8, [8])
    predictor = detection.keypoint_rcnn.KeypointRCNNPredictor(8, 17)
    options |= {"keypoint_head": head, "keypoint_predictor": predictor}
    return detection.KeypointRCNN(backbone, **options).eval()


def to_coco_results(outputs, iou_type):
    """Return the records that torchvision passes to `loadRes`, with only the evaluated shape."""
    results = []
    for image, output in outputs.items():
        for row, label in enumerate(output["labels"].tolist()):
            if iou_type == "bbox":
                box = torchvision.ops.box_convert(output["boxes"][row], "xyxy", "xywh")
                shape = {"bbox": box.tolist()}
            elif iou_type == "segm":
                pixels = np.asfortranarray((output["masks"][row, 0] > 0.5).numpy())
                shape = {"segmentation": mask.encode(pixels)}
            else:
                shape = {"keypoints": output["keypoints"][row].ravel().tolist()}
            score = output["scores"][row].item()
            results.append({"image_id": image, "category_id": label, "score": score} | shape)
    return results


def make_ground_truth_from_outputs(outputs, iou_type):
    """Perturb every second output, so that an untrained model has true and false positives."""
    rng = np.random.default_rng(0)
    annotations = []
    pairs = list(
        zip(to_coco_results(outputs, "bbox"), to_coco_results(outputs, iou_type), strict=True)
    )
    for number, (box_result, shape_result) in enumerate(pairs[::2], start=1):
        box = (box_result["bbox"] + rng.uniform(0, 4, 4)).tolist()
        annotation = shape_result | {
            "id": number,
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": 0,
        }
        if iou_type == "segm":
            shifted = np.roll(mask.decode(shape_result["segmentation"]), rng.integers(2), axis=0)
            annotation["segmentation"] = mask.encode(np.asfortranarray(shifted))
        else:
            annotation["keypoints"] = (shape_result["keypoints"] + rng.uniform(0, 3, 51)).tolist()
            annotation["num_keypoints"] = 17
        annotations.append(annotation)
    return {
        "images": [{"id": image, "width": WIDTH, "height": HEIGHT} for image in outputs],
        "categories": [{"id": 1}, {"id": 2}],
        "annotations": annotations,
    }


@pytest.mark.parametrize("shape", ["segm", "keypoints"])
def test_untrained_model_loop_matches_pycocotools(shape, tmp_path):
    model = build_untrained_model(shape)
    with torch.inference_mode():
        outputs = dict(
            zip([7, 3, 9, 1, 5], model(list(torch.rand(5, 3, HEIGHT, WIDTH))), strict=True)
        )
    coco = make_coco(make_ground_truth_from_outputs(outputs, shape))
    del outputs[5]

    evaluator = CocoEvaluator(coco, ["bbox", shape])
    for batch in ([7, 3], [9, 1]):
        evaluator.update({image: outputs[image] for image in batch})
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    evaluator.summarize()

    for iou_type, actual in evaluator.coco_eval.items():
        expected = cocoeval.COCOeval(
            coco, coco.loadRes(to_coco_results(outputs, iou_type)), iou_type
        )
        run_cocoeval(expected, imgIds=list(outputs))
        assert 0 < expected.stats[0] < 1
        assert_same_evaluation(actual, expected)
        torch.save(actual.eval, tmp_path / "eval.pth")  # as DETR does
        saved = torch.load(tmp_path / "eval.pth", weights_only=False)
        np.testing.assert_array_equal(saved["precision"], expected.eval["precision"])


RANK_SCRIPT = """
import json, sys
from pathlib import Path
import torch
from pycocotools.coco import COCO
from evalsvc.coco import CocoEvaluator

rank, directory = int(sys.argv[1]), Path(sys.argv[2])
store = (directory / "store").as_uri()
torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
outputs = torch.load(directory / "outputs.pth")
evaluator = CocoEvaluator(COCO(directory / "gt.json"), ["bbox"])
for image in torch.utils.data.DistributedSampler(range(len(outputs)), shuffle=False):
    is_padding = image % 2 != rank
    evaluator.update({image: outputs[1 if is_padding else image]})
evaluator.synchronize_between_processes()
evaluator.accumulate()
evaluator.summarize()
(directory / f"{rank}.json").write_text(json.dumps(evaluator.coco_eval["bbox"].stats.tolist()))
torch.distributed.destroy_process_group()
"""


def test_two_ranks_deduplicate_sampler_padding(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ground_truth = make_power_law_ground_truth(0, images=9, classes=3, objects=90)
    predictions = simulate_model(ground_truth, 0)
    outputs = {}
    for image in range(9):
        image_predictions = [each for each in predictions if each["image_id"] == image]
        boxes = torch.tensor([each["bbox"] for each in image_predictions])
        outputs[image] = {
            "boxes": torchvision.ops.box_convert(boxes, "xywh", "xyxy"),
            "labels": torch.tensor([each["category_id"] for each in image_predictions]),
            "scores": torch.tensor([each["score"] for each in image_predictions]),
        }
    torch.save(outputs, tmp_path / "outputs.pth")
    (tmp_path / "gt.json").write_text(json.dumps(ground_truth))

    ranks = [subprocess.Popen([sys.executable, "-c", RANK_SCRIPT, rank, tmp_path]) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    expected = run_pycocotools(ground_truth, to_coco_results(outputs, "bbox")).stats.tolist()
    for rank in "01":
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == expected
