"""Drop-in replacements for pycocotools' `COCOeval` and torchvision's and DETR's `CocoEvaluator`."""

from evalsvc.coco.cocoeval import COCOeval
from evalsvc.coco.evaluator import CocoEvaluator

__all__ = ["COCOeval", "CocoEvaluator"]
