"""The arrays in pycocotools' `eval`, and the summary rows that are averaged from them."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from evalsvc.engine.accumulation import CurveSpec, accumulate_curves
from evalsvc.engine.matching import MatchResult
from evalsvc.engine.protocols.base import Metric, Protocol
from evalsvc.runtime.compute import Float64Array

UNDEFINED = -1.0  # the value for a class that has no annotation in an area range
COCO_IOU_TYPES = ("bbox", "segm", "keypoints")


class CocoArrays(NamedTuple):
    """Curves by IoU threshold T, recall point R, class K, area range A and max detections M."""

    precision: Float64Array  # (T, R, K, A, M)
    recall: Float64Array  # (T, K, A, M)
    scores: Float64Array  # (T, R, K, A, M)


class CocoSummaryRow(NamedTuple):
    """One metric of `Protocol.summary_metrics`, identified by label as in pycocotools."""

    array_name: Literal["precision", "recall"]
    area_label: str
    max_detections: int
    iou_threshold: float | None  # None for the mean over all thresholds

    @classmethod
    def from_metric(cls, metric: Metric, protocol: Protocol) -> CocoSummaryRow:
        """Return the row for `metric`, which is a summary metric of `protocol`."""
        return cls(
            "precision" if metric.is_precision else "recall",
            list(protocol.area_ranges)[metric.area_range_index],
            metric.max_detections,
            metric.threshold,
        )

    def compute_value(
        self,
        arrays: Mapping[str, Float64Array],
        iou_thresholds: Sequence[float],
        area_labels: Sequence[str],
        max_detections: Sequence[int],
    ) -> float:
        """Return the mean of this row's defined entries in `arrays`, or `UNDEFINED`.

        The other arguments label the axes T, A and M of `arrays`.
        """
        entries = arrays[self.array_name]
        if self.iou_threshold is not None:
            entries = entries[np.ravel(iou_thresholds) == self.iou_threshold]
        area_indices = [index for index, name in enumerate(area_labels) if name == self.area_label]
        limit_indices = np.flatnonzero(np.equal(max_detections, self.max_detections))
        entries = entries.take(area_indices, axis=-2).take(limit_indices, axis=-1)
        defined = entries[entries > UNDEFINED]
        return float(defined.mean()) if len(defined) else UNDEFINED


def compute_coco_arrays(
    record: MatchResult, max_detections: Sequence[int] | None = None
) -> CocoArrays:
    """Accumulate the matches in `record` into pycocotools' arrays.

    `max_detections` defaults to the protocol's. Its values may repeat and be in any order.
    """
    protocol = record.protocol
    max_detections = max_detections or protocol.max_detections
    threshold_count = len(protocol.thresholds)
    group_shape = record.annotations.class_count, len(protocol.area_ranges), len(max_detections)
    precision = np.full((threshold_count, len(protocol.recalls), *group_shape), UNDEFINED)
    recall = np.full((threshold_count, *group_shape), UNDEFINED)
    scores = precision.copy()
    for area_index in range(len(protocol.area_ranges)):
        specs = [CurveSpec(area_index, limit, include_scores=True) for limit in max_detections]
        for limit_index, curves in enumerate(accumulate_curves(record, specs)):
            precision[..., curves.labels, area_index, limit_index] = curves.precision
            recall[..., curves.labels, area_index, limit_index] = curves.recall
            scores[..., curves.labels, area_index, limit_index] = curves.scores
    return CocoArrays(precision, recall, scores)
