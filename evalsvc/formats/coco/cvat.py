"""CVAT's conventions in COCO exports: boxes may be rotated, and every mask has iscrowd=1."""

import re
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from evalsvc.errors import format_count
from evalsvc.formats.json.records import read_records
from evalsvc.formats.oriented_boxes import attach_corners, make_rotation_findings
from evalsvc.geometry.rotation import (
    compute_box_corners,
    compute_enclosing_box,
    compute_rotated_corners,
)
from evalsvc.runtime.compute import BoolArray
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.schemas.report import Finding
from evalsvc.structures.raw import RawAnnotations, RawBoxes

_ATTRIBUTES_PATTERN = re.compile(rb'"attributes"')
# About 1% of the annotations in the COCO dataset are crowds.
_MIN_SUSPECT_CROWD_FRACTION = 0.25
_MIN_SUSPECT_CROWD_COUNT = 3


class CvatFields(msgspec.Struct, gc=False):
    """The annotation fields that identify a CVAT export."""

    attributes: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")

    def get_attribute(self, name: str) -> object:
        """Return `attributes[name]`, or None if it is absent."""
        return self.attributes.get(name) if isinstance(self.attributes, dict) else None

    @property
    def is_rle(self) -> bool:
        return bytes(memoryview(self.segmentation)[:1]) == b"{"

    @property
    def degrees(self) -> float:
        """The rotation modulo 180, or 0 with a segmentation, which `bbox` already encloses."""
        rotation = self.get_attribute("rotation")
        if not isinstance(rotation, int | float) or bytes(self.segmentation).strip(b"[]nul \r\n\t"):
            return 0
        return rotation % 180


def apply_cvat_conventions(
    raw: RawAnnotations, content: memoryview, root: str, options: GroundTruthOptions
) -> RawAnnotations:
    """Return `raw` with CVAT's rotations and `options.crowd_masks` applied.

    `content` is the JSON array of annotations, and `root` is its path in error messages. It is
    decoded again only if it may be a CVAT export.
    """
    crowd = np.zeros(len(raw), np.bool_) if raw.crowd is None else raw.crowd
    has_attributes = _ATTRIBUTES_PATTERN.search(content) is not None
    if not has_attributes and not _has_many_crowds(crowd) and options.crowd_masks != "objects":
        return raw
    records = read_records(content, CvatFields, root)
    if options.gt_box_format in (None, "xywh") and raw.boxes.format == "xywh":
        raw = _apply_rotation(raw, records)

    is_mask = crowd & np.array([record.is_rle for record in records], np.bool_)
    if options.crowd_masks == "crowds" or not is_mask.any():
        return raw
    if options.crowd_masks == "objects":
        return replace(raw, crowd=crowd & ~is_mask)
    mask_summary = format_count(is_mask.sum(), "mask")
    if all(records[row].get_attribute("occluded") is not None for row in np.flatnonzero(is_mask)):
        message = (
            f"Evaluated {mask_summary} with iscrowd 1 as ordinary objects, because CVAT sets "
            "iscrowd on every mask. Set crowd_masks=crowds to treat them as crowds, as "
            "pycocotools does."
        )
        finding = Finding(code="masks_as_objects", message=message)
        return replace(raw, crowd=crowd & ~is_mask, findings=(finding, *raw.findings))
    if not _has_many_crowds(is_mask):
        return raw
    message = (
        f"ground_truth has {mask_summary} with iscrowd 1 ({is_mask.mean():.0%} of its "
        "annotations). An unmatched crowd is not a false negative. CVAT and Datumaro set iscrowd "
        "on every mask. If these are single objects, set crowd_masks=objects."
    )
    finding = Finding(code="masks_as_crowds", message=message, fix={"crowd_masks": "objects"})
    return replace(raw, findings=(finding, *raw.findings))


def _has_many_crowds(is_crowd: BoolArray) -> bool:
    return bool(
        is_crowd.sum() >= max(_MIN_SUSPECT_CROWD_COUNT, _MIN_SUSPECT_CROWD_FRACTION * len(is_crowd))
    )


def _apply_rotation(raw: RawAnnotations, records: list[CvatFields]) -> RawAnnotations:
    raw.validate_values()
    degrees = np.array([record.degrees for record in records], np.float64)
    xywh = raw.boxes.coordinates.copy()
    # A negative size is left unchanged, so that validation rejects it.
    rows = np.flatnonzero((degrees != 0) & (xywh[:, 2:] >= 0).all(axis=1))
    if not len(rows):
        return raw
    xyxy = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    corners = compute_box_corners(xyxy)
    corners[rows] = compute_rotated_corners(xyxy[rows], degrees[rows])
    enclosing = compute_enclosing_box(corners[rows])
    xywh[rows] = np.hstack([enclosing[:, :2], enclosing[:, 2:] - enclosing[:, :2]])
    findings = (*raw.findings, *make_rotation_findings(len(rows)))
    return attach_corners(replace(raw, boxes=RawBoxes(xywh, "xywh"), findings=findings), corners)
