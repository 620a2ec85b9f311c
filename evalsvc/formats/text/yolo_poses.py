"""YOLO pose rows (a box, then keypoints), and the heuristics that tell them from polygons."""

from typing import NamedTuple

import msgspec
import numpy as np

from evalsvc.errors import InputError, quote_value
from evalsvc.formats.text.files import FileRows, is_all_integers
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.keypoints import Keypoints
from evalsvc.io.sidecars import read_data_yaml
from evalsvc.runtime.compute import Float64Array, IndexArray, Int64Array
from evalsvc.schemas.report import Finding
from evalsvc.structures.raw import DecodedShapes, is_out_of_range

_SAMPLE_SIZE = 1000
_MIN_MATCH_FRACTION = 0.8
_MAX_PERIMETER_RATIO = 1.6  # a polygon's perimeter divided by that of its bounding box
_MAX_FRACTION_AT_ORIGIN = 0.1
_MAX_KEYPOINT_OFFSET = 0.65  # from the box center, as a fraction of the box size
_KEYPOINT_AREA_FINDING = Finding(
    code="keypoint_area",
    message="YOLO labels have no area field, so OKS is scaled by the box area. Ultralytics uses "
    "0.53 times the box area and COCO uses the mask area, so both report lower metrics.",
)


class Skeleton(NamedTuple):
    """The keypoint count, values per keypoint and OKS sigmas of a pose dataset."""

    point_count: int
    values_per_point: int  # 2 for x and y, 3 with the visibility
    sigmas: tuple[float, ...] = ()

    @property
    def row_width(self) -> int:
        """The count of numbers in a row's box and keypoints."""
        return 4 + self.point_count * self.values_per_point

    def __str__(self) -> str:
        return f"{self.point_count} keypoints of {self.values_per_point} numbers"


class _PoseSettings(msgspec.Struct):
    kpt_shape: tuple[int, int]
    kpt_oks_sigmas: tuple[float, ...] = ()


class PoseRows(NamedTuple):
    """Rows of a normalized box and keypoints, which are scaled to pixels on demand."""

    rows: FileRows
    skeleton: Skeleton

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        """Return the keypoints of `rows`, scaled to `image_sizes`, (len(rows), 2).

        Raises `InputError` for an unknown size, a non-finite keypoint or a box-only prediction.
        """
        self.rows.require_sizes(rows, image_sizes)
        is_ground_truth = self.rows.source.role == "ground_truth"
        is_box = self.rows.width < self.skeleton.row_width
        if not is_ground_truth:
            self.rows.reject_rows(is_box, f"a class, a box and {self.skeleton}")

        points = np.zeros((len(rows), self.skeleton.point_count, 3))
        has_points = ~is_box[rows]
        points[has_points] = _get_keypoints(self.rows, rows[has_points], self.skeleton)
        is_invalid = np.zeros_like(is_box)
        is_invalid[rows] = is_out_of_range(points)
        self.rows.reject_rows(is_invalid, "a row of finite keypoints")

        points[..., :2] *= image_sizes[:, None]
        shapes = Keypoints(points, self.skeleton.sigmas)
        if not is_ground_truth:
            return DecodedShapes(shapes)
        unlabelled = np.asarray(~(points[..., 2] > 0).any(axis=1))
        return DecodedShapes(shapes, [_KEYPOINT_AREA_FINDING], is_unlabelled=unlabelled)


def find_skeleton(
    rows: FileRows, paired_width: Int64Array, declared_format: str | None
) -> Skeleton | None:
    """Return the skeleton of `rows`, from data.yaml or inferred, or None for polygons.

    `paired_width` is the (N,) count of shape coordinates if they are (x, y) pairs, and
    `declared_format` is the format option. Raises `InputError` if the rows are ambiguous.
    """
    if declared_format == "yolo_segment":
        return None
    settings = read_data_yaml(rows.source)
    if settings and "kpt_shape" in settings:
        return _parse_skeleton(rows, dict(settings))

    long_rows = np.flatnonzero(paired_width > 4)
    sample = long_rows[:: len(long_rows) // _SAMPLE_SIZE + 1]
    candidates = [
        Skeleton(int(counts[0]), values_per_point)
        for values_per_point, counts in (
            (3, (rows.width[long_rows] - 4) // 3),
            (2, (paired_width[long_rows] - 4) // 2),
        )
        if counts[0] > 0 and (counts == counts[0]).all()
    ]
    with np.errstate(invalid="ignore", over="ignore"):
        for skeleton in candidates:
            if _has_visibility_flags(rows, sample, skeleton):
                return skeleton
        pose_scores = {
            candidate: _compute_pose_score(rows, sample, candidate) for candidate in candidates
        }
        best = max(pose_scores, key=pose_scores.__getitem__, default=None)
        matched_skeleton = best if best and pose_scores[best] >= _MIN_MATCH_FRACTION else None
        pairs = _to_point_pairs(rows, sample, int(paired_width[sample].min()))
        is_polygon_like = _is_polygon_like(pairs)
        starts_on_outline = _is_first_point_on_outline(pairs)

    if declared_format == "yolo_pose":
        if best is None:
            has_other_width = rows.width != rows.width[long_rows[0]]
            rows.reject_rows(has_other_width, "a box with the same keypoint count as the first row")
        return best
    if matched_skeleton is None or not is_polygon_like:
        return matched_skeleton
    # Triangles and four corners are far more common than one or two keypoints.
    if settings or starts_on_outline or paired_width.max() <= 8:
        return None
    option = "gt_format" if rows.source.role == "ground_truth" else "format"
    raise InputError(
        "format_required",
        f"The rows of {rows.source.role} could be polygons, or boxes with {matched_skeleton}. "
        f"Set {option}=yolo_segment or {option}=yolo_pose.",
    )


def _parse_skeleton(rows: FileRows, settings: dict[str, object]) -> Skeleton:
    detail = (
        f"In the data.yaml of {rows.source.role}, kpt_shape must be [keypoint count, 2 or 3], "
        "such as [17, 3], and kpt_oks_sigmas, if set, must be a list of numbers. "
        f"Received kpt_shape={quote_value(settings['kpt_shape'])}."
    )
    try:
        pose_settings = msgspec.convert(settings, _PoseSettings, strict=False)
    except msgspec.ValidationError:
        raise InputError("invalid_keypoints", detail) from None
    skeleton = Skeleton(*pose_settings.kpt_shape, sigmas=pose_settings.kpt_oks_sigmas)
    if skeleton.values_per_point not in (2, 3) or not 0 < skeleton.point_count < 2**31:
        raise InputError("invalid_keypoints", detail)
    return skeleton


def _get_keypoints(
    rows: FileRows, row_indices: IndexArray | Int64Array, skeleton: Skeleton
) -> Float64Array:
    """Return (N, K, 3) keypoints. Without visibility, (0, 0) or a negative value is unlabeled."""
    numbers = rows.numbers[rows.start[row_indices, None] + np.arange(4, skeleton.row_width)]
    points = numbers.reshape(len(row_indices), skeleton.point_count, skeleton.values_per_point)
    if skeleton.values_per_point == 3:
        return np.asarray(points)
    is_labelled = (points >= 0).all(axis=2) & points.any(axis=2)
    return np.dstack([points, is_labelled])


def _has_visibility_flags(rows: FileRows, sample: Int64Array, skeleton: Skeleton) -> bool:
    """Return whether every third value is 0, 1 or 2. A single 0 or 1 could be a coordinate."""
    if skeleton.values_per_point == 2:
        return False
    flags = _get_keypoints(rows, sample, skeleton)[..., 2]
    is_conclusive = flags.size > 1 or (flags == 2).any()
    return bool(is_conclusive and np.isin(flags, (0, 1, 2)).all())


def _compute_pose_score(rows: FileRows, sample: Int64Array, skeleton: Skeleton) -> float:
    """Return the fraction of keypoints inside their boxes, or 0 if `skeleton` is impossible."""
    width = rows.width[sample]
    last = rows.numbers[rows.start[sample] + width - 1]
    if not is_all_integers(last[width == skeleton.row_width + 2]):  # track ids
        return 0
    boxes = rows.numbers[rows.start[sample, None] + np.arange(4)]
    center = boxes[:, None, :2]
    size = boxes[:, None, 2:]
    is_in_image = (np.abs(center - 0.5) + size / 2 <= 0.55).all(axis=2)
    points = _get_keypoints(rows, sample, skeleton)
    is_in_box = (np.abs(points[..., :2] - center) <= _MAX_KEYPOINT_OFFSET * size).all(axis=2)
    visibility = points[..., 2]
    # A model may put invisible keypoints anywhere.
    weight = np.where(points[..., :2].any(axis=2), visibility, 0)
    if is_in_image.mean() < _MIN_MATCH_FRACTION or not weight.sum() > 0:
        return 0
    return float((weight * is_in_box).sum() / weight.sum())


def _to_point_pairs(rows: FileRows, sample: Int64Array, width: int) -> Float64Array:
    numbers = rows.numbers[rows.start[sample, None] + np.arange(width)]
    return np.asarray(numbers.reshape(len(sample), -1, 2))


def _is_polygon_like(points: Float64Array) -> bool:
    """Return whether `points` form outlines without zigzags, the second point near the rest."""
    if (points == 0).all(axis=2).mean() > _MAX_FRACTION_AT_ORIGIN:
        return False  # unlabeled keypoints
    perimeter = np.abs(points - np.roll(points, 1, axis=1)).sum(axis=(1, 2))
    box_perimeter = 2 * np.ptp(points, axis=1).sum(axis=1)
    if (perimeter > _MAX_PERIMETER_RATIO * box_perimeter).mean() > 0.5:
        return False
    others = np.delete(points, 1, axis=1)
    low = others.min(axis=1)
    high = others.max(axis=1)
    distance = np.maximum(low - points[:, 1], points[:, 1] - high).max(axis=1)
    return bool((distance <= (high - low).max(axis=1)).mean() >= _MIN_MATCH_FRACTION)


def _is_first_point_on_outline(points: Float64Array) -> bool:
    """Return whether the first pair is at the edge of the rest, unlike a box center."""
    low = points[:, 2:].min(axis=1)
    high = points[:, 2:].max(axis=1)
    is_at_edge = np.abs(points[:, 0] - (low + high) / 2) >= 0.4 * (high - low)
    return bool(is_at_edge.any(axis=1).mean() >= _MIN_MATCH_FRACTION)
