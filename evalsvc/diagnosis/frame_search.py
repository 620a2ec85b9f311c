"""Estimates a nonstandard model input size from RANSAC box correspondences."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evalsvc.diagnosis.offsets import MIN_PAIR_COUNT, BoxPairs, fit_robust_regression
from evalsvc.diagnosis.samples import ImageSample
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import LETTERBOX_STRIDE, Frame
from evalsvc.runtime.compute import BoolArray, Float64Array, Int64Array

_MAX_PAIR_COUNT = 50_000
_MAX_HYPOTHESIS_COUNT = 300
_RANSAC_SAMPLE_SIZE = 2000  # pairs used to score each hypothesis
_SIZE_TOLERANCE = 0.3  # as the logarithm of a ratio
_POSITION_TOLERANCE = 0.3  # relative to the predicted box size
_MIN_INLIER_FRACTION = 0.1  # of the sample's predictions or annotations, whichever are fewer
# The sizes are arbitrary, because RANSAC estimates the scale relative to them.
_REFERENCE_FRAMES = (
    *(Frame(kind, 1000, 1000) for kind in ("resize", "letterbox", "letterbox_topleft")),
    Frame("shorter_side", 1000, 10_000),
)
_LONGER_SIDE_RATIOS = (5 / 3, 10)  # the usual limit, and one that no image reaches
_NEWTON_STEPS = 4
_FINITE_DIFFERENCE_STEP = 0.02  # relative to a side; larger than the padding's rounding error
_ROUNDING_STEPS = (100, 32, 50, 10, 8, 1)  # in descending order of likelihood
_STANDARD_ERRORS = 3
_MIN_SIDE = 16
_MAX_SIDE = 100_000


class Correspondences(NamedTuple):
    """N predicted boxes in raw coordinates, each with a ground truth box and an image size."""

    raw_boxes: Boxes
    gt_boxes: Boxes
    image_sizes: Float64Array

    @classmethod
    def from_sample(
        cls, sample: ImageSample, raw_boxes: Boxes, rows: Int64Array, annotations: Int64Array
    ) -> Correspondences:
        """Pair `raw_boxes[rows]` with the sample's `annotations`, dropping zero-area boxes."""
        sizes = sample.image_sizes[sample.image[rows]]
        correspondences = cls(
            raw_boxes.take(rows), sample.annotations.boxes.take(annotations), sizes
        )
        shortest_side = np.minimum(
            correspondences.raw_boxes.size, correspondences.gt_boxes.size
        ).min(axis=1)
        return correspondences.select_pairs(shortest_side > 0)

    @property
    def pair_count(self) -> int:
        return len(self.image_sizes)

    @property
    def boxes(self) -> BoxPairs:
        return BoxPairs(self.raw_boxes, self.gt_boxes)

    def select_pairs(self, mask: BoolArray) -> Correspondences:
        """Return the pairs for which `mask` is true."""
        rows = np.flatnonzero(mask)
        return Correspondences(
            self.raw_boxes.take(rows), self.gt_boxes.take(rows), self.image_sizes[rows]
        )

    def project_ground_truth(self, frame: Frame) -> Boxes:
        """Return the ground truth boxes in the coordinates of `frame`."""
        gain, padding = frame.compute_transform(self.image_sizes)
        return Boxes(
            np.hstack([self.gt_boxes.xywh[:, :2] * gain + padding, self.gt_boxes.size * gain])
        )


def find_ransac_correspondences(sample: ImageSample, raw_boxes: Boxes) -> Correspondences | None:
    """Return the largest set of (prediction, annotation) pairs with a common scale and shift.

    Each pair within an image is a hypothesis. Returns None if there are too few inliers.
    """
    all_pairs = Correspondences.from_sample(sample, raw_boxes, *_list_same_image_pairs(sample))
    if all_pairs.pair_count < MIN_PAIR_COUNT:
        return None
    references = [all_pairs.gt_boxes]
    if all_pairs.image_sizes.all():
        references += map(all_pairs.project_ground_truth, _REFERENCE_FRAMES)
    inlier_masks = []
    for gt_boxes in references:
        with np.errstate(divide="ignore", invalid="ignore"):
            scales = all_pairs.raw_boxes.center / gt_boxes.center
        inlier_masks.append(
            _find_inliers(all_pairs.raw_boxes, gt_boxes, scales, np.zeros_like(scales))
        )
    typical_scale = np.median(all_pairs.raw_boxes.size / all_pairs.gt_boxes.size)
    for scale in (1, typical_scale):
        shifts = all_pairs.raw_boxes.center - scale * all_pairs.gt_boxes.center
        inlier_masks.append(
            _find_inliers(
                all_pairs.raw_boxes, all_pairs.gt_boxes, np.full_like(shifts, scale), shifts
            )
        )

    correspondences = all_pairs.select_pairs(max(inlier_masks, key=np.count_nonzero))
    min_inlier_count = max(
        MIN_PAIR_COUNT, _MIN_INLIER_FRACTION * min(len(sample.rows), len(sample.annotations))
    )
    return correspondences if correspondences.pair_count >= min_inlier_count else None


def _list_same_image_pairs(sample: ImageSample) -> tuple[Int64Array, Int64Array]:
    """Return the indices of all same-image (prediction, annotation) pairs, up to the limit.

    The sample's annotations are sorted by image.
    """
    first = np.searchsorted(sample.annotations.image, sample.image)
    counts = np.searchsorted(sample.annotations.image, sample.image, side="right") - first
    counts[np.cumsum(counts) > _MAX_PAIR_COUNT] = 0
    rows = np.repeat(np.arange(len(counts)), counts)
    offsets = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return rows, first[rows] + offsets


def _find_inliers(
    raw_boxes: Boxes, gt_boxes: Boxes, scales: Float64Array, shifts: Float64Array
) -> BoolArray:
    """Return the inlier mask of the best hypothesis among the (N, 2) `scales` and `shifts`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        size_errors = np.abs(np.log(raw_boxes.size / (scales * gt_boxes.size)))
    candidates = np.flatnonzero((size_errors < _SIZE_TOLERANCE).all(axis=1))
    is_inlier = np.zeros(len(scales), np.bool_)
    if not len(candidates):
        return is_inlier

    def evaluate_hypotheses(hypotheses: Int64Array, pair_indices: Int64Array) -> BoolArray:
        """Return a (hypotheses, pairs) mask of the pairs that fit each scale and shift."""
        is_consistent = np.ones((len(hypotheses), len(pair_indices)), np.bool_)
        gt_centre = gt_boxes.take(pair_indices).center
        boxes = raw_boxes.take(pair_indices)
        for axis in range(2):
            residuals = np.outer(scales[hypotheses, axis], gt_centre[:, axis])
            residuals += shifts[hypotheses, axis, None]
            residuals -= boxes.center[:, axis]
            is_consistent &= (
                np.abs(residuals, out=residuals) < _POSITION_TOLERANCE * boxes.size[:, axis]
            )
        return is_consistent

    hypotheses = candidates[:: len(candidates) // _MAX_HYPOTHESIS_COUNT + 1]
    sampled_pairs = np.random.default_rng(0).permutation(candidates)[:_RANSAC_SAMPLE_SIZE]
    best_index = np.count_nonzero(evaluate_hypotheses(hypotheses, sampled_pairs), axis=1).argmax()
    is_inlier[candidates] = evaluate_hypotheses(hypotheses[[best_index]], candidates)[0]
    return is_inlier


def estimate_frames(correspondences: Correspondences) -> Iterator[str]:
    """Yield the frame of each type that best maps the ground truth onto the predictions."""
    if correspondences.pair_count < MIN_PAIR_COUNT or not correspondences.image_sizes.all():
        return
    sizes = correspondences.image_sizes
    scale = correspondences.raw_boxes.size / correspondences.gt_boxes.size
    image_centres = correspondences.raw_boxes.center - scale * (
        correspondences.gt_boxes.center - sizes / 2
    )
    square = np.median(scale[:, 0] * sizes.max(axis=1), keepdims=True)
    initial_estimates = [
        ("resize", np.median(scale * sizes, axis=0)),
        ("letterbox", square),
        ("letterbox_topleft", square),
        ("letterbox", 2 * np.median(image_centres, axis=0)),
    ]
    if np.ptp(sizes.max(axis=1) / sizes.min(axis=1)):  # otherwise it equals letterbox_topleft
        shorter_side = np.median(scale[:, 0] * sizes.min(axis=1))
        initial_estimates += [
            ("shorter_side", shorter_side * np.array([1, r])) for r in _LONGER_SIDE_RATIOS
        ]
    for kind, initial_sides in initial_estimates:
        if (frame := _fit_frame(correspondences, kind, initial_sides)) is None:
            continue
        yield str(frame)
        if kind == "letterbox_topleft":  # letterbox_rect resembles a slightly larger one
            side = max(frame.width // LETTERBOX_STRIDE, 1) * LETTERBOX_STRIDE
            yield from (str(Frame("letterbox_rect", s, s)) for s in (side, side + LETTERBOX_STRIDE))


def _fit_frame(correspondences: Correspondences, kind: str, sides: Float64Array) -> Frame | None:
    """Fit `sides` by Gauss-Newton on the box centres. Returns None if the fit diverges.

    `sides` is the initial (width, height), or (side,) for a square.
    """

    def project_centres(sides: Float64Array) -> Float64Array:
        return correspondences.project_ground_truth(Frame(kind, sides[0], sides[-1])).center.ravel()

    def is_in_range(sides: Float64Array) -> bool:
        return bool(((sides > _MIN_SIDE) & (sides < _MAX_SIDE)).all())

    for _ in range(_NEWTON_STEPS):
        if not is_in_range(sides):
            return None
        steps = np.diag(_FINITE_DIFFERENCE_STEP * sides)
        slopes = [
            (project_centres(sides + s) - project_centres(sides - s)) / (2 * s.sum()) for s in steps
        ]
        errors = correspondences.raw_boxes.center.ravel() - project_centres(sides)
        update = fit_robust_regression(
            np.column_stack(slopes), errors, correspondences.raw_boxes.size.ravel()
        )
        sides = sides + update.values
    if not is_in_range(sides):
        return None
    margins = _STANDARD_ERRORS * update.standard_errors + 0.5
    if np.ptp(sides) <= margins.max():
        sides = np.full_like(sides, sides.mean())
        margins = np.full_like(margins, margins.min())
    return Frame(kind, _round_side(sides[0], margins[0]), _round_side(sides[-1], margins[-1]))


def _round_side(side: float, margin: float) -> int:
    """Round `side` to the first of `_ROUNDING_STEPS` that changes it by at most `margin`."""
    rounded = (max(round(side / step), 1) * step for step in _ROUNDING_STEPS)
    return next(each for each in rounded if abs(each - side) <= margin)
