"""The Pascal VOC protocols, and DOTA's variant of them."""

from dataclasses import dataclass, field, replace

import numpy as np

from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.protocols.base import UNBOUNDED_AREA_RANGES, UNLIMITED_DETECTIONS, Protocol


@dataclass(frozen=True)
class VocProtocol(Protocol):
    """The protocol of VOC 2010 and later: AP is the area under the full curve at IoU 0.5."""

    title = "VOC"
    has_crowds = False
    is_pixel_inclusive = True
    all_points = True
    matches_best_iou_only = True

    thresholds: tuple[float, ...] = (0.5,)
    max_detections: tuple[int, ...] = (UNLIMITED_DETECTIONS,)
    area_ranges: dict[str, tuple[float, float]] = field(default_factory=UNBOUNDED_AREA_RANGES.copy)

    def prepare_inputs(
        self, annotations: Annotations, detections: Detections
    ) -> tuple[Annotations, Detections]:
        """Convert crowds to ignored ("difficult") annotations, VOC's closest equivalent."""
        if annotations.crowd.any():
            ignored = annotations.ignored | annotations.crowd
            annotations = replace(annotations, ignored=ignored, crowd=np.zeros_like(ignored))
        return annotations, detections


@dataclass(frozen=True)
class Voc07Protocol(VocProtocol):
    """The protocol of VOC 2007: AP is interpolated at 11 recall points."""

    title = "VOC07"
    all_points = False
    recall_points = 11


@dataclass(frozen=True)
class DotaProtocol(Voc07Protocol):
    """The protocol of VOC 2007, except that IoU must be strictly above the threshold."""

    title = "DOTA"
    annotation_protocol = "dota"
    is_threshold_exclusive = True
