"""The Open Images challenge's protocol: group boxes, verified labels and a hierarchy of classes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from evalsvc.engine.columns import Annotations, Detections, view_rows_as_bytes
from evalsvc.engine.protocols.base import (
    UNBOUNDED_AREA_RANGES,
    UNLIMITED_DETECTIONS,
    FederationSource,
    Protocol,
)
from evalsvc.engine.protocols.federation import Federation, filter_verified_detections
from evalsvc.errors import InputError
from evalsvc.runtime.compute import find_true_indices
from evalsvc.schemas.report import Finding


@dataclass(frozen=True)
class OpenImagesProtocol(Protocol):
    """The protocol of the Open Images detection challenge."""

    title = "Open Images"
    annotation_protocol = "open_images"
    has_crowds = False
    counts_groups = True
    drops_empty_detections = True
    all_points = True
    matches_best_iou_only = True

    thresholds: tuple[float, ...] = (0.5,)
    max_detections: tuple[int, ...] = (UNLIMITED_DETECTIONS,)
    area_ranges: dict[str, tuple[float, float]] = field(default_factory=UNBOUNDED_AREA_RANGES.copy)
    federation: Federation | None = None  # if None, every image is verified for every class

    def bind_ground_truth(self, source: FederationSource) -> Self:
        federation = source(self.annotation_protocol)
        if federation and federation.verified is None and federation.ancestors is None:
            federation = None
        if federation is not None and self.class_agnostic:
            detail = (
                "class_agnostic=true is not supported by protocol=open_images, which evaluates "
                "each class on different images. Set class_agnostic=false or protocol=coco."
            )
            raise InputError("not_applicable", detail)
        return replace(self, federation=federation)

    def prepare_inputs(
        self, annotations: Annotations, detections: Detections
    ) -> tuple[Annotations, Detections]:
        if self.federation is None:
            return annotations, detections
        annotations = _expand_to_ancestors(annotations, self.federation)
        return annotations, filter_verified_detections(annotations, detections, self.federation)

    def generate_findings(self) -> Iterator[Finding]:
        if self.federation is None or self.federation.verified is None:
            yield Finding(
                code="no_verified_labels",
                message="The ground truth has no table of verified labels, so every class is "
                "evaluated on every image. To reproduce the official metrics, put that table and "
                "the class hierarchy in the same directory or archive as the boxes.",
            )


def _expand_to_ancestors(annotations: Annotations, federation: Federation) -> Annotations:
    """Add a copy of each annotation for every ancestor of its class, such as animal for cat."""
    if federation.ancestors is None:
        return annotations
    copied, copied_label = federation.ancestors.gather_lists(annotations.label)
    rows = np.concatenate([np.arange(len(annotations), dtype=np.int32), copied])
    label = np.concatenate([annotations.label, copied_label])
    expanded = replace(annotations.take(rows), label=label)
    if federation.appends_new_copies:
        is_kept = ~np.isin(_make_row_keys(expanded), _make_row_keys(annotations))
        is_kept[: len(annotations)] = True
        return expanded.take(find_true_indices(is_kept))
    # Row order breaks IoU ties, and the official evaluator puts each copy after its source row.
    return expanded.take(np.argsort(rows, kind="stable").astype(np.int32))


def _make_row_keys(annotations: Annotations) -> NDArray[np.void]:
    """Return keys that are equal for annotations with the same image, class and box."""
    return view_rows_as_bytes([annotations.image, annotations.label, annotations.boxes.xywh])
