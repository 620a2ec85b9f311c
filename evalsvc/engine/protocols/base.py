"""The base class of the protocols, which define the matching rule, defaults and summary."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import ClassVar, NamedTuple, Self

import numpy as np

from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.protocols.federation import Federation
from evalsvc.runtime.compute import AreaRangeBits, Float64Array, compile_kernel
from evalsvc.schemas.option_types import IouType, ProtocolName
from evalsvc.schemas.report import Finding

# These and the recall points must come from linspace: 0.5 + 0.05 * i and i / 100 differ from it.
COCO_THRESHOLDS: tuple[float, ...] = tuple(np.linspace(0.5, 0.95, 10).tolist())
COCO_AREA_RANGES = {
    "all": (0.0, 1e10),
    "small": (0.0, 32.0**2),
    "medium": (32.0**2, 96.0**2),
    "large": (96.0**2, 1e10),
}
UNBOUNDED_AREA_RANGES = {"all": (-np.inf, np.inf)}
UNLIMITED_DETECTIONS = 2**31 - 1
ALL_AREAS_INDEX = 0  # the index of the range "all"

# Returns the ground truth's verified classes, if it was annotated for the named protocol.
FederationSource = Callable[[ProtocolName], Federation | None]


class Metric(NamedTuple):
    """Selects an AP or AR value: a mean over IoU thresholds and classes."""

    is_precision: bool
    area_range_index: int
    max_detections: int
    threshold: float | None = None  # IoU threshold; None for the mean over all thresholds
    group: str | None = None  # a key of `Protocol.class_groups`; None for all classes


def make_ap_metric(
    max_detections: int, *, area_range_index: int = ALL_AREAS_INDEX, threshold: float | None = None
) -> Metric:
    """Return the AP metric at IoU `threshold`, or averaged over all thresholds if it is None."""
    return Metric(
        is_precision=True,
        area_range_index=area_range_index,
        max_detections=max_detections,
        threshold=threshold,
    )


def make_ar_metric(
    max_detections: int, *, area_range_index: int = ALL_AREAS_INDEX, threshold: float | None = None
) -> Metric:
    """Return the AR metric at IoU `threshold`, or averaged over all thresholds if it is None."""
    return Metric(
        is_precision=False,
        area_range_index=area_range_index,
        max_detections=max_detections,
        threshold=threshold,
    )


@dataclass(frozen=True)
class Protocol:
    """An evaluation protocol. The defaults are COCO's, and a subclass overrides what differs."""

    title: ClassVar[str]
    annotation_protocol: ClassVar[ProtocolName] = "coco"  # whose ground truth it reads
    has_crowds: ClassVar[bool] = True
    counts_groups: ClassVar[bool] = False  # a crowd counts once, matched by its best detection
    is_threshold_exclusive: ClassVar[bool] = False  # IoU equal to the threshold does not match
    honors_ignore: ClassVar[bool] = False  # COCO's `ignore` field
    drops_empty_detections: ClassVar[bool] = False  # those of zero width or height
    is_pixel_inclusive: ClassVar[bool] = False  # by default
    recall_points: ClassVar[int] = 101
    all_points: ClassVar[bool] = False  # AP is the area under the whole curve
    # A detection is compared only with its highest-IoU annotation, even if that is matched, and an
    # ignored annotation can match any number of detections.
    matches_best_iou_only: ClassVar[bool] = False

    thresholds: tuple[float, ...] = COCO_THRESHOLDS
    max_detections: tuple[int, ...] = (1, 10, 100)  # ascending
    area_ranges: dict[str, tuple[float, float]] = field(default_factory=COCO_AREA_RANGES.copy)
    # Ascending; replaces the evenly spaced recall points. Resampling does not support it.
    recall_thresholds: tuple[float, ...] | None = None
    class_agnostic: bool = False
    class_groups: dict[str, tuple[int, ...]] = field(default_factory=dict)  # each has an AP

    @classmethod
    def from_iou_type(cls, iou_type: IouType) -> Protocol | None:
        """Return the default protocol for `iou_type`, or None if that type is not supported."""
        return None if iou_type == "keypoints" else cls()

    def bind_ground_truth(self, source: FederationSource) -> Self:
        """Return a copy with the ground truth metadata that the protocol needs from `source`."""
        return self

    def limit_across_classes(self, detections: Detections, image_count: int) -> Detections:
        """Apply any limit that all classes share, which must precede a class subset."""
        return detections

    def prepare_inputs(
        self, annotations: Annotations, detections: Detections
    ) -> tuple[Annotations, Detections]:
        """Return `annotations` and `detections` after the protocol's own filters."""
        return annotations, detections

    def generate_findings(self) -> Iterator[Finding]:
        """Yield a finding for each setting whose result differs from the reference tool's."""
        return iter(())

    def get_summary_metrics(self) -> dict[str, Metric]:
        """Return the summary metrics by name, in pycocotools' order."""
        max_detections = self.main_max_detections
        area_range_indices = {
            name: area_range_index
            for area_range_index, name in enumerate(self.area_ranges)
            if area_range_index != ALL_AREAS_INDEX
        }
        return {
            "map": make_ap_metric(self.map_max_detections),
            "ap50": make_ap_metric(max_detections, threshold=0.5),
            "ap75": make_ap_metric(max_detections, threshold=0.75),
            **{
                f"ap_{name}": make_ap_metric(max_detections, area_range_index=area_range_index)
                for name, area_range_index in area_range_indices.items()
            },
            **{
                f"ap_{name}": make_ap_metric(max_detections)._replace(group=name)
                for name in self.class_groups
            },
            **self._get_recall_metrics(),
            **{
                f"ar_{name}": make_ar_metric(max_detections, area_range_index=area_range_index)
                for name, area_range_index in area_range_indices.items()
            },
        }

    def get_class_metrics(self) -> dict[str, Metric]:
        """Return the metrics that are reported for each class, by name."""
        summary = self.get_summary_metrics()
        return {
            "ap": summary["map"],
            "ap50": summary["ap50"],
            "ap75": summary["ap75"],
            "ar": make_ar_metric(self.main_max_detections),
        }

    def _get_recall_metrics(self) -> dict[str, Metric]:
        return {
            "ar"
            if max_detections == UNLIMITED_DETECTIONS
            else f"ar_{max_detections}": make_ar_metric(max_detections)
            for max_detections in self.max_detections
        }

    @property
    def min_ious(self) -> tuple[float, ...]:
        """The minimum IoU that satisfies each threshold."""
        if self.is_threshold_exclusive:
            return tuple(np.nextafter(self.thresholds, np.inf).tolist())
        return self.thresholds

    @property
    def recalls(self) -> Float64Array:
        """The ascending recall points at which precision is interpolated."""
        if self.recall_thresholds is None:
            return _make_recall_points(self.recall_points)
        return np.array(self.recall_thresholds, np.float64)

    @property
    def main_max_detections(self) -> int:
        """The max detections of most summary metrics: pycocotools uses the third value."""
        return self.max_detections[:3][-1]

    @property
    def map_max_detections(self) -> int:
        """The max detections of mAP: pycocotools uses 100, and reports -1 if that is absent."""
        return 100 if 100 in self.max_detections else self.max_detections[-1]

    def drop_area_ranges(self) -> Self:
        """Return a copy that has only the area range "all"."""
        return replace(self, area_ranges={"all": self.area_ranges["all"]})

    def compute_area_range_bits(self, area: Float64Array) -> AreaRangeBits:
        """Return a bit set for each `area`, with bit r set if it is in closed area range r."""
        bits = np.zeros(len(area), np.uint16)
        for bit, (low, high) in enumerate(self.area_ranges.values()):
            _set_range_bit(area, low, high, 1 << bit, bits)
        return bits


@cache
def _make_recall_points(point_count: int) -> Float64Array:
    return np.linspace(0, 1, point_count)


@compile_kernel
def _set_range_bit(
    area: Float64Array, low: float, high: float, bit_mask: int, bits: AreaRangeBits
) -> None:
    for row in range(len(area)):
        bits[row] |= bit_mask * ((low <= area[row]) & (area[row] <= high))
