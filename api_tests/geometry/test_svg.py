"""Masks and skeletons as SVG paths."""

import re

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from evalsvc.geometry.keypoints import Keypoints
from evalsvc.geometry.masks import build_masks


def make_mask_path(pixels):
    text = np.frombuffer(coco_mask.encode(np.asfortranarray(pixels, np.uint8))["counts"], np.uint8)
    sizes = np.array([pixels.shape[::-1]])
    masks, _ = build_masks(text.copy(), np.array([0]), np.array([len(text)]), sizes)
    return masks.to_svg(sizes.astype(float))[0]


def fill_path(path, shape):
    """Rasterize `path` by the nonzero winding rule at each pixel center, as a browser does."""
    winding = np.zeros(shape, int)
    for contour in filter(None, path.split("Z")):
        corners = [(int(x), int(y)) for x, y in re.findall(r"(\d+),(\d+)", contour)]
        for (x, top), (_, bottom) in zip(corners, corners[1:] + corners[:1], strict=True):
            winding[min(top, bottom) : max(top, bottom), x:] += np.sign(bottom - top)
    return winding != 0


@pytest.mark.parametrize("density", [0, 0.1, 0.5, 0.9, 1])
def test_small_mask_path_is_pixel_exact(density):
    rng = np.random.default_rng(0)
    for _ in range(20):
        pixels = rng.random(rng.integers(1, 30, 2)) < density
        assert np.array_equal(fill_path(make_mask_path(pixels), pixels.shape), pixels)


def test_a_large_mask_keeps_its_hole():
    y, x = np.mgrid[:900, :1400]
    radius = np.hypot((x - 700) / 1.5, y - 450)
    ring = (radius > 200) & (radius < 400)
    assert (fill_path(make_mask_path(ring), ring.shape) != ring).sum() < 0.02 * ring.sum()


def test_a_skeleton_joins_only_labelled_points():
    points = np.zeros((2, 17, 3))
    points[0, [5, 7, 10]] = [[10, 20, 2], [30, 40, 1], [50, 60, 2]]  # shoulder, elbow, other wrist
    labeled_path, unlabeled_path = Keypoints(points).to_svg(np.zeros((2, 2)))
    assert labeled_path.count("Z") == 3
    [limb] = re.findall(r"M([\d,]+) ([\d,]+)", labeled_path)
    assert sorted(limb) == ["10,20", "30,40"]
    assert unlabeled_path == ""
