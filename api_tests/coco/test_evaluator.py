"""`CocoEvaluator` on NumPy arrays. Its tests with torch are in `frameworks/`."""

import subprocess
import sys

import numpy as np
import pytest

from api_tests.support.coco_objects import (
    assert_same_arrays,
    assert_same_evaluation,
    make_coco,
    make_coco_pair,
)
from api_tests.support.codes import ANNOTATION, TRUE_POSITIVE, assert_rejected, make_ground_truth
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import (
    make_edge_case_dataset,
    make_power_law_ground_truth,
    simulate_model,
)
from evalsvc.coco import CocoEvaluator

GROUND_TRUTH = make_power_law_ground_truth(0, images=30, classes=4, objects=200)
PREDICTIONS = simulate_model(GROUND_TRUTH, 0)


def make_outputs(predictions, images):
    """Return model outputs, and the results that torchvision derives from them in float32."""
    outputs = {}
    results = []
    for image in images:
        image_predictions = [each for each in predictions if each["image_id"] == image]
        boxes = np.array([each["bbox"] for each in image_predictions], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        outputs[image] = {
            "boxes": boxes,
            "labels": np.array([each["category_id"] for each in image_predictions], np.int64),
            "scores": np.array([each["score"] for each in image_predictions]),
        }
        for each, (x1, y1, x2, y2) in zip(image_predictions, boxes, strict=True):
            results.append(each | {"bbox": list(map(float, (x1, y1, x2 - x1, y2 - y1)))})
    return outputs, results


def run_evaluator(evaluator, *updates):
    for outputs in updates:
        evaluator.update(outputs)
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.coco_eval[evaluator.iou_types[0]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(40))
def test_first_output_of_each_updated_image_is_evaluated(seed):
    ground_truth, predictions = make_edge_case_dataset(seed)
    first = predictions[0]["image_id"]
    image_ids = list(dict.fromkeys([first, *(each["id"] for each in ground_truth["images"][1:])]))
    outputs, results = make_outputs(predictions, image_ids)
    params = {"iouThrs": np.array([0.1, 0.5, 0.75]), "useCats": seed % 2}

    evaluator = CocoEvaluator(make_coco(ground_truth), ("bbox",))
    vars(evaluator.coco_eval["bbox"].params).update(params)
    updates = [{image: output} for image, output in outputs.items()]
    actual = run_evaluator(evaluator, *updates, {first: outputs[image_ids[-1]]})
    assert_same_evaluation(
        actual, run_pycocotools(ground_truth, results, imgIds=image_ids, **params)
    )
    assert evaluator.img_ids == [*image_ids, first]


@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints"])
def test_empty_outputs_score_zero(iou_type, capsys):
    shapes = {"segmentation": [[10, 10, 10, 30, 30, 30]], "keypoints": [15, 15, 2] * 17}
    coco = make_coco(make_ground_truth(ANNOTATION | shapes))
    assert run_evaluator(CocoEvaluator(coco, [iou_type]), {1: {}}, {}).stats[0] == 0
    assert f"IoU metric: {iou_type}\n Average Precision" in capsys.readouterr().out
    assert run_evaluator(CocoEvaluator(coco, [iou_type])).stats[0] == -1


def test_non_finite_outputs_are_sanitized():
    def prepend_box(box):
        first = PREDICTIONS[0]
        diverged = [first | {"bbox": box, "score": 1}, first | {"score": np.nan}]
        return make_outputs(diverged + PREDICTIONS, range(30))

    outputs, _ = prepend_box([np.nan] * 4)
    _, results = prepend_box([0, 0, 0, 0])
    with pytest.warns(UserWarning, match="diverged"):
        actual = run_evaluator(CocoEvaluator(make_coco(GROUND_TRUTH), ["bbox"]), outputs)
    assert_same_arrays(actual, run_pycocotools(GROUND_TRUTH, results))


def test_shifted_labels_are_evaluated_with_one_warning():
    shifted = [each | {"category_id": each["category_id"] - 1} for each in PREDICTIONS]
    outputs, results = make_outputs(shifted, range(30))
    with pytest.warns(UserWarning, match="the classes mapped by") as caught:
        actual = run_evaluator(CocoEvaluator(make_coco(GROUND_TRUTH), ["bbox"]), outputs)
    assert len(caught) == 1
    assert_same_evaluation(actual, run_pycocotools(GROUND_TRUTH, results))


def test_masks_with_wrong_size_are_empty():
    coco = make_coco(make_ground_truth(ANNOTATION | {"segmentation": [[10, 10, 10, 30, 30, 30]]}))
    output = {"masks": np.ones((1, 1, 50, 50)), "labels": [1], "scores": [0.9]}
    with pytest.warns(UserWarning, match="mask size differs"):
        assert run_evaluator(CocoEvaluator(coco, ["segm"]), {1: output}).stats[0] == 0


def test_single_process_can_skip_synchronization():
    outputs, results = make_outputs(PREDICTIONS, range(30))
    evaluator = CocoEvaluator(make_coco(GROUND_TRUTH), ["bbox"])
    evaluator.update(outputs)
    evaluator.accumulate()
    assert_same_arrays(evaluator.coco_eval["bbox"], run_pycocotools(GROUND_TRUTH, results))


def test_coco_dt_can_be_assigned_directly():
    coco, results = make_coco_pair(GROUND_TRUTH, PREDICTIONS)
    evaluator = CocoEvaluator(coco, ["bbox"])
    evaluator.coco_eval["bbox"].cocoDt = results
    evaluator.coco_eval["bbox"].evaluate()
    evaluator.accumulate()
    assert_same_arrays(evaluator.coco_eval["bbox"], run_pycocotools(GROUND_TRUTH, PREDICTIONS))


def test_update_rejects_invalid_outputs():
    evaluator = CocoEvaluator(make_coco(make_ground_truth()), ["bbox", "segm"])
    outputs, _ = make_outputs([TRUE_POSITIVE], [1, 2])
    assert_rejected(lambda: evaluator.update({1: outputs[1]}), "invalid_record", "masks is missing")
    assert_rejected(lambda: evaluator.update({2: outputs[2]}), "unknown_image", "image 2")
    assert evaluator.img_ids == []


def test_using_internals_raises():
    with pytest.raises(AttributeError, match="eval_imgs cannot be read"):
        _ = CocoEvaluator(make_coco(GROUND_TRUTH), ["bbox"]).eval_imgs
    with pytest.raises(TypeError, match="prepare cannot be overridden"):
        type("Subclass", (CocoEvaluator,), {"prepare": print})


@pytest.mark.slow
def test_torch_is_not_imported():
    code = "import sys, evalsvc.coco; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
