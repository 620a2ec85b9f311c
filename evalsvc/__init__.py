"""COCO-compatible evaluation of object detectors."""

# The imports are lazy, so that a program that needs no engine does not wait for Numba.
from evalsvc.errors import EvalsvcError, InputError, LimitError
lazy from evalsvc.client.api import Client
lazy from evalsvc.evaluation.api import (
    anchor_fit,
    compare,
    evaluate,
    load_ground_truth,
    load_predictions,
)
lazy from evalsvc.evaluation.boxes import box_iou, convert_boxes, nms
lazy from evalsvc.evaluation.inputs import GroundTruth, Predictions
lazy from evalsvc.evaluation.metric.mean_ap import MeanAveragePrecision
lazy from evalsvc.schemas.options import Options
lazy from evalsvc.schemas.report import Report

__version__ = "0.3.0.dev0"

__all__ = [
    "Client",
    "EvalsvcError",
    "GroundTruth",
    "InputError",
    "LimitError",
    "MeanAveragePrecision",
    "Options",
    "Predictions",
    "Report",
    "anchor_fit",
    "box_iou",
    "compare",
    "convert_boxes",
    "evaluate",
    "load_ground_truth",
    "load_predictions",
    "nms",
]
