"""Keypoints, and object keypoint similarity (OKS) with pycocotools' arithmetic."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from evalsvc.errors import InputError
from evalsvc.geometry import svg
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import FrameTransform
from evalsvc.geometry.pairs import Pairs, PairSearches, append_pair, collect_pairs
from evalsvc.geometry.shapes import CocoFields, SearchTargets, StoredColumns
from evalsvc.runtime.compute import Float64Array, IndexArray, compile_inline_kernel, compile_kernel
from evalsvc.schemas.options import Scoring

# Divided here as pycocotools divides them, since 0.26 / 10 is not quite 0.026.
_TENFOLD_SIGMAS = ".26 .25 .25 .35 .35 .79 .79 .72 .72 .62 .62 1.07 1.07 .87 .87 .89 .89"
COCO_SIGMAS = tuple(float(each) / 10 for each in _TENFOLD_SIGMAS.split())
# COCO's shoulders to ankles, and then the head and the neck.
CROWDPOSE_SIGMAS = (*COCO_SIGMAS[5:], 0.79 / 10, 0.79 / 10)
# Chains of COCO's 17 keypoints: face, arms and shoulders, legs and hips, and both torso sides.
_COCO_LIMBS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_EPSILON = float(np.spacing(1))
_FAR_ERROR = 3.0  # a point whose error is at least this ...
_MAX_FAR_SIMILARITY = 0.05  # ... adds less than this to the sum: exp(-3) is 0.0498


class Keypoints(NamedTuple):
    """N instances of K keypoints each. Implements `Shapes`, with OKS in place of IoU."""

    points: Float64Array  # (N, K, 3) x, y and visibility; a prediction's visibility is not used
    sigmas: tuple[float, ...] = COCO_SIGMAS

    @property
    def bounds(self) -> Boxes:
        positions = self.points[..., :2]
        return Boxes.from_corners(positions.min(axis=1), positions.max(axis=1))

    @property
    def area(self) -> Float64Array:
        return self.bounds.area

    def take(self, rows: IndexArray) -> Keypoints:
        return self._replace(points=self.points.take(rows, axis=0))

    def to_image_coordinates(self, transform: FrameTransform, image: IndexArray) -> Keypoints:
        points = self.points.copy()
        points[..., :2] -= transform.padding[image, None]
        points[..., :2] /= transform.gain[image, None]
        return self._replace(points=points)

    def apply_scoring_options(self, scoring: Scoring, role: str) -> Keypoints:
        """Apply `scoring.keypoint_sigmas`. Raises InputError unless there are K of them."""
        sigmas = tuple(scoring.keypoint_sigmas or COCO_SIGMAS)
        count, keypoint_count, _ = self.points.shape
        if count and keypoint_count != len(sigmas):
            detail = (
                f"{role} has {keypoint_count} keypoints in each record, but there are "
                f"{len(sigmas)} keypoint_sigmas. Set keypoint_sigmas to one value per keypoint."
            )
            if role != "ground_truth" or sigmas != COCO_SIGMAS:
                raise InputError("invalid_keypoints", detail)
            suggested = self._suggest_sigmas()
            tool = "CrowdPose" if tuple(suggested) == CROWDPOSE_SIGMAS else "Ultralytics"
            advice = f"The suggested fix has the values that {tool} uses for this keypoint set."
            fix = {"keypoint_sigmas": suggested}
            raise InputError("invalid_keypoints", f"{detail} {advice}", fix=fix)
        return self if sigmas == self.sigmas else self._replace(sigmas=sigmas)

    def _suggest_sigmas(self) -> list[float]:
        """Return the current sigmas if there are K of them, and otherwise 1 / K for each."""
        count = self.points.shape[1]
        return list(self.sigmas) if len(self.sigmas) == count else [1 / count] * count

    def find_pairs(
        self, annotations: SearchTargets[Keypoints], searches: PairSearches, min_iou: float
    ) -> Pairs:
        variances = (np.array(self.sigmas) * 2) ** 2
        skeletons = _KeypointAnnotations(
            annotations.shapes.points, annotations.boxes.xywh, annotations.area, variances
        )
        return collect_pairs(
            searches,
            lambda pairs: _search_pairs(
                annotations.sweep.row, skeletons, self.points, searches, min_iou, pairs
            ),
        )

    def to_coco(self, image_sizes: Float64Array) -> CocoFields:
        count, keypoint_count, _ = self.points.shape
        return {"keypoints": self.points.reshape(count, 3 * keypoint_count).tolist()}

    def to_svg(self, image_sizes: Float64Array) -> list[str]:
        return [_format_skeleton_path(points) for points in self.points]

    def to_columns(self) -> StoredColumns:
        return {"outline_points": self.points, "outline_sigmas": np.array(self.sigmas)}

    @classmethod
    def from_columns(cls, columns: StoredColumns) -> Keypoints:
        sigmas = columns.get("outline_sigmas", COCO_SIGMAS)  # 0.2.0 stored none
        return cls(columns["outline_points"], tuple(map(float, sigmas)))


def _format_skeleton_path(points: Float64Array) -> str:
    """Return the SVG path of (K, 3) `points`, without unlabeled ones, which are (0, 0, 0)."""
    is_labeled = np.asarray(points.any(axis=1))
    labeled_points = points[is_labeled, :2]
    if not len(labeled_points):
        return ""
    radius = max(float(np.ptp(labeled_points, axis=0).max()) / 70, 1)
    parts = [svg.format_circle(point, radius) for point in labeled_points.tolist()]
    if len(points) == len(COCO_SIGMAS):
        limbs = (list(limb) for chain in _COCO_LIMBS for limb in pairwise(chain))
        parts += [
            svg.format_polyline(points[limb, :2].tolist())
            for limb in limbs
            if is_labeled[limb].all()
        ]
    return "".join(parts)


class _KeypointAnnotations(NamedTuple):
    """The ground truth keypoints, with the other inputs of OKS."""

    points: Float64Array
    xywh: Float64Array
    area: Float64Array
    variances: Float64Array  # (K,)


@compile_kernel
def _search_pairs(
    slot_row: IndexArray,
    annotations: _KeypointAnnotations,
    points: Float64Array,
    searches: PairSearches,
    min_iou: float,
    pairs: Pairs,
) -> int:
    pair_count = 0
    errors = np.empty(len(annotations.variances))
    for search, row in enumerate(searches.row):
        for slot in range(searches.first[search], searches.stop[search]):
            gt_index = slot_row[slot]
            if not _can_reach_threshold(annotations, gt_index, points, row, min_iou):
                continue
            count = _compute_keypoint_errors(annotations, gt_index, points, row, errors)
            if count == 0:
                count = _compute_box_errors(annotations, gt_index, points[row], errors)
            oks = _compute_oks(errors, count, annotations.area[gt_index] + _EPSILON)
            if oks >= min_iou:
                pair_count = append_pair(pairs, pair_count, search, gt_index, oks)
    return pair_count


@compile_inline_kernel
def _can_reach_threshold(
    annotations: _KeypointAnnotations, gt_index: int, points: Float64Array, row: int, min_iou: float
) -> bool:
    """Test an upper bound on OKS that needs no division, and that excludes most pairs."""
    far_threshold = 2 * _FAR_ERROR * (annotations.area[gt_index] + _EPSILON)
    labeled_count = far_count = 0
    for point in range(len(annotations.variances)):
        is_labeled = annotations.points[gt_index, point, 2] > 0
        squared_distance = _compute_squared_distance(annotations, gt_index, points, row, point)
        labeled_count += is_labeled
        far_count += is_labeled & (squared_distance >= far_threshold * annotations.variances[point])
    return labeled_count - far_count * (1 - _MAX_FAR_SIMILARITY) >= min_iou * labeled_count


@compile_inline_kernel
def _compute_squared_distance(
    annotations: _KeypointAnnotations, gt_index: int, points: Float64Array, row: int, point: int
) -> float:
    dx: float = points[row, point, 0] - annotations.points[gt_index, point, 0]
    dy: float = points[row, point, 1] - annotations.points[gt_index, point, 1]
    return dx * dx + dy * dy


@compile_inline_kernel
def _compute_keypoint_errors(
    annotations: _KeypointAnnotations,
    gt_index: int,
    points: Float64Array,
    row: int,
    errors: Float64Array,
) -> int:
    """Fill `errors` for the annotation's labeled keypoints, and return their count."""
    count = 0
    for point in range(len(errors)):
        squared_distance = _compute_squared_distance(annotations, gt_index, points, row, point)
        errors[count] = squared_distance / annotations.variances[point]
        count += annotations.points[gt_index, point, 2] > 0
    return count


@compile_kernel
def _compute_box_errors(
    annotations: _KeypointAnnotations, row: int, points: Float64Array, errors: Float64Array
) -> int:
    """Fill `errors` with distances to the box, extended by its own size on each side.

    This applies to an annotation without labeled keypoints.
    """
    for point in range(len(errors)):
        squared_distance = 0.0
        for axis in range(2):
            start = annotations.xywh[row, axis]
            size = annotations.xywh[row, axis + 2]
            before = max(0.0, (start - size) - points[point, axis])
            beyond = max(0.0, points[point, axis] - (start + size * 2))
            squared_distance += (before + beyond) ** 2
        errors[point] = squared_distance / annotations.variances[point]
    return len(errors)


@compile_kernel
def _compute_oks(errors: Float64Array, count: int, area: float) -> float:
    """Return the mean of exp(-error / area / 2) over the first `count` of `errors`."""
    total = 0.0
    for point in range(count):
        total += math.exp(-(errors[point] / area / 2))
    return total / count
