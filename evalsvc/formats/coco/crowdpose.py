"""CrowdPose's sigmas, and default areas for keypoint datasets without `area`."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.keypoints import CROWDPOSE_SIGMAS, Keypoints
from evalsvc.runtime.compute import Float64Array, IndexArray
from evalsvc.schemas.report import Finding
from evalsvc.structures.raw import DecodedShapes, RawAnnotations, RawShapes

_BOX_AREA_FRACTION = 0.53
_CROWDPOSE_AREA_FINDING = Finding(
    code="keypoint_area",
    message="ground_truth is in CrowdPose format, so a missing area defaults to 0.53 of the bbox "
    "area, as in the CrowdPose evaluators.",
)
_BOX_AREA_FINDING = Finding(
    code="keypoint_area",
    message="ground_truth has annotations without area, so their OKS is scaled by the bbox area. "
    "The CrowdPose and AI Challenger evaluators use 0.53 of the bbox area and report lower "
    "values. To match them, set each annotation's area to 0.53 * width * height.",
)


def apply_keypoint_defaults(raw: RawAnnotations) -> RawAnnotations:
    """Return `raw` with the OKS area and sigmas that its keypoints have by default.

    A missing `area` is 0.53 of the box area for CrowdPose, and the full box area otherwise.
    """
    has_missing_area = raw.area is not None and bool(np.isnan(raw.area).any())
    box_area = None
    if raw.images is not None and b'"crowdIndex"' in raw.images.records:
        box_area = raw.boxes.coordinates[:, 2] * raw.boxes.coordinates[:, 3]
    poses = PosesWithDefaults(raw.shapes["keypoints"], has_missing_area, box_area)
    return replace(raw, shapes={**raw.shapes, "keypoints": poses})


@dataclass(frozen=True)
class PosesWithDefaults:
    """A lazy reader that adds the default area and sigmas to `poses`."""

    poses: RawShapes
    has_missing_area: bool
    box_area: Float64Array | None  # set only for CrowdPose

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        """Decode the keypoints of `rows`. Raises InputError if they are invalid."""
        decoded = self.poses.read_shapes(rows, image_sizes, fallback)
        if self.box_area is None:
            return decoded._replace(findings=[_BOX_AREA_FINDING] if self.has_missing_area else [])
        keypoints = cast(Keypoints, decoded.shapes)._replace(sigmas=CROWDPOSE_SIGMAS)
        return decoded._replace(
            shapes=keypoints,
            findings=[_CROWDPOSE_AREA_FINDING] if self.has_missing_area else [],
            area=self.box_area[rows] * _BOX_AREA_FRACTION,
        )
