"""COCO's protocol, for boxes and masks and for keypoints."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from evalsvc.engine.protocols.base import COCO_AREA_RANGES, Metric, Protocol, make_ar_metric
from evalsvc.schemas.option_types import IouType
from evalsvc.schemas.report import Finding

_KEYPOINT_MAX_DETECTIONS = (20,)
_KEYPOINT_AREA_RANGES = {
    name: bounds for name, bounds in COCO_AREA_RANGES.items() if name != "small"
}


@dataclass(frozen=True)
class CocoProtocol(Protocol):
    """COCO's protocol for boxes, masks and oriented boxes."""

    title = "COCO"

    @classmethod
    def from_iou_type(cls, iou_type: IouType) -> Protocol:
        return CocoKeypointsProtocol() if iou_type == "keypoints" else cls()

    def generate_findings(self) -> Iterator[Finding]:
        if len(self.max_detections) < 3:
            explanation = "pycocotools raises an error for fewer than three values"
        elif 100 not in self.max_detections:
            explanation = "pycocotools reports -1 for map unless 100 is one of the values"
        elif self.main_max_detections != 100:
            explanation = (
                f"As in pycocotools, the other AP values use {self.main_max_detections}. "
                "Remove 100 from max_detections to use one limit for all AP values"
            )
        else:
            return
        message = (
            f"With max_detections={list(self.max_detections)}, map uses at most "
            f"{self.map_max_detections} detections per image and class. {explanation}."
        )
        yield Finding(code="nonstandard_caps", message=message)


@dataclass(frozen=True)
class CocoKeypointsProtocol(CocoProtocol):
    """COCO's protocol for keypoints: 20 detections per image, and no "small" area range."""

    max_detections: tuple[int, ...] = _KEYPOINT_MAX_DETECTIONS
    area_ranges: dict[str, tuple[float, float]] = field(default_factory=_KEYPOINT_AREA_RANGES.copy)

    def generate_findings(self) -> Iterator[Finding]:
        if self.max_detections != _KEYPOINT_MAX_DETECTIONS:
            message = (
                f"With max_detections={list(self.max_detections)}, keypoint results are not "
                "comparable with pycocotools, which reports -1 for limits other than 20. Set "
                "max_detections=20."
            )
            yield Finding(code="nonstandard_caps", message=message)

    def _get_recall_metrics(self) -> dict[str, Metric]:
        return super()._get_recall_metrics() | {
            "ar50": make_ar_metric(self.main_max_detections, threshold=0.5),
            "ar75": make_ar_metric(self.main_max_detections, threshold=0.75),
        }
