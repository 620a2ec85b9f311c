"""The LVIS protocols: COCO's matching, on the classes that each image is verified for."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.protocols.base import UNLIMITED_DETECTIONS, FederationSource, Protocol
from evalsvc.engine.protocols.federation import Federation, filter_verified_detections
from evalsvc.engine.sorting import argsort_by_group, compute_group_starts, sort_rows
from evalsvc.errors import InputError
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, find_true_indices

_MAX_DETECTIONS_PER_CLASS = 10_000


@dataclass(frozen=True)
class LvisProtocol(Protocol):
    """The standard LVIS protocol, which limits the detections per image."""

    title = "LVIS"
    annotation_protocol = "lvis"
    has_crowds = False
    honors_ignore = True

    max_detections: tuple[int, ...] = (300,)  # the last applies per image, across classes
    federation: Federation = Federation()  # noqa: RUF009 - it is immutable

    def bind_ground_truth(self, source: FederationSource) -> Self:
        if self.class_agnostic:
            detail = (
                "class_agnostic=true is not supported by the LVIS protocols, which evaluate each "
                "class on different images. Set class_agnostic=false or protocol=coco."
            )
            raise InputError("not_applicable", detail)
        federation = source(self.annotation_protocol)
        if federation is None:
            detail = (
                "ground_truth.images[0].neg_category_ids is missing, so the ground truth is not "
                "LVIS. Add the field, or set protocol=coco."
            )
            raise InputError("invalid_record", detail, fix={"protocol": "coco"})
        return replace(self, federation=federation, class_groups=dict(federation.class_groups))

    def limit_across_classes(self, detections: Detections, image_count: int) -> Detections:
        is_top_k = _compute_top_k_mask(
            detections.image, image_count, detections.score, self.max_detections[-1]
        )
        return detections.take(find_true_indices(is_top_k))

    def prepare_inputs(
        self, annotations: Annotations, detections: Detections
    ) -> tuple[Annotations, Detections]:
        """Clear crowd flags, and drop zero-area rows and excess or unverified detections."""
        has_area = annotations.area > 0
        if annotations.crowd.any() or not has_area.all():
            annotations = replace(annotations, crowd=np.zeros_like(annotations.crowd)).take(
                find_true_indices(has_area)
            )
        is_eligible = self._is_within_limit(annotations, detections) & (detections.area > 0)
        return annotations, filter_verified_detections(
            annotations, detections, self.federation, is_eligible
        )

    def _is_within_limit(self, annotations: Annotations, detections: Detections) -> BoolArray:
        return _compute_top_k_mask(
            detections.image, annotations.image_count, detections.score, self.max_detections[-1]
        )


@dataclass(frozen=True)
class LvisFixedProtocol(LvisProtocol):
    """Fixed AP (Dave et al., 2021), which limits the detections per class.

    A limit per image lets frequent classes displace rare ones.
    """

    title = "LVIS fixed"

    max_detections: tuple[int, ...] = (UNLIMITED_DETECTIONS,)

    def limit_across_classes(self, detections: Detections, image_count: int) -> Detections:
        return detections

    def _is_within_limit(self, annotations: Annotations, detections: Detections) -> BoolArray:
        return _compute_top_k_mask(
            detections.label, annotations.class_count, detections.score, _MAX_DETECTIONS_PER_CLASS
        )


def _compute_top_k_mask(
    group: IndexArray, group_count: int, score: Float64Array, max_count: int
) -> BoolArray:
    """Mark the `max_count` highest scores of each group. On a tie, the earlier row ranks first."""
    starts = compute_group_starts(group, group_count)
    sizes = np.diff(starts)
    is_top_k = np.ones(len(group), np.bool_)
    if sizes.max(initial=0) > max_count:
        order = sort_rows(
            argsort_by_group(group, starts), group, group_count, score, descending=True
        )
        is_top_k[order] = np.arange(len(order)) - starts[:-1].repeat(sizes) < max_count
    return is_top_k
