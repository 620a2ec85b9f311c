"""Predictions that are validated and joined to a ground truth."""

from dataclasses import dataclass

from evalsvc.engine.columns import Detections
from evalsvc.runtime.compute import BoolArray
from evalsvc.schemas.option_types import ShapeName
from evalsvc.schemas.options import ResolvedPredictionOptions
from evalsvc.schemas.report import Finding


@dataclass(frozen=True)
class Predictions:
    """Validated detections, with the resolved options and the findings from loading them."""

    detections: Detections  # in the ground truth's coordinates and class indices
    covered_images: BoolArray  # the images that the file lists, including those without boxes
    area_from: ShapeName
    options: ResolvedPredictionOptions
    findings: tuple[Finding, ...]
