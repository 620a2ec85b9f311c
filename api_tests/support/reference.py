"""Calls pycocotools directly, as the independent reference."""

import io
from contextlib import redirect_stdout
from copy import deepcopy

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def run_pycocotools(ground_truth, predictions, iou_type="bbox", *, summarize=True, **parameters):
    with redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = deepcopy(ground_truth)
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(deepcopy(predictions)), iou_type)
        if "iouThrs" in parameters:
            parameters["iouThrs"] = np.array(parameters["iouThrs"])
        vars(evaluation.params).update(parameters)
        evaluation.evaluate()
        evaluation.accumulate()
        if summarize:
            evaluation.summarize()
    return evaluation


def to_coco_stats(summary):
    """Return `summary` in the form of `COCOeval.stats`, with -1 for undefined values."""
    return [-1.0 if value is None else value for value in summary.values()]
