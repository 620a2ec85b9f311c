"""Polygons are rasterized exactly as pycocotools rasterizes them."""

import numpy as np
import pytest
from pycocotools import mask

from evalsvc.formats.masks import Rle, rasterize_masks


def rasterize_to_rle(segmentations, sizes):
    sizes = np.array(sizes, np.float64)
    fields = rasterize_masks(segmentations, sizes, None, str).shapes.to_coco(sizes)
    return [each["counts"].encode() for each in fields["segmentation"]]


def sample_polygon(rng, size):
    """Return a polygon in or far outside the image, often on whole pixels or rounding ties."""
    spread = rng.choice([0.05, 1, 3])
    points = (rng.random(2) + spread * (rng.random((rng.integers(3, 12), 2)) - 0.5)) * size
    if step := rng.choice([0, 0.01, 0.1, 0.5, 1]):
        points = (points / step).round() * step
    if rng.random() < 0.2:
        points[1] = points[0]
    if rng.random() < 0.2:
        points[2, 0] = points[1, 0] + rng.choice([0, 0.2, 0.4])
    return points.ravel().tolist()


@pytest.mark.parametrize("seed", range(5))
def test_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, rng.choice([8, 60, 700], (1500, 1)), (1500, 2)).tolist()
    polygon_sets = [
        [sample_polygon(rng, size) for _ in range(rng.choice([1, 1, 2, 4]))] for size in sizes
    ]
    expected = [
        mask.merge(mask.frPyObjects(polygons, height, width))["counts"]
        for polygons, (width, height) in zip(polygon_sets, sizes, strict=True)
    ]
    assert rasterize_to_rle(polygon_sets, sizes) == expected


def test_mixed_rle_and_polygons_keep_their_order():
    runs = {"size": [300, 400], "counts": [0, 5, 70_000, 3, 2, 40_000, 9_990]}
    text = mask.frPyObjects(runs, 300, 400)["counts"]
    triangle = [[1, 1, 90, 5, 40, 70]]
    [triangle_rle] = mask.frPyObjects(triangle, 300, 400)
    segmentations = [
        Rle((300, 400), runs["counts"]),
        triangle,
        Rle((300, 400), text.decode()),
        triangle,
    ]
    assert rasterize_to_rle(segmentations, [(400, 300)] * 4) == [text, triangle_rle["counts"]] * 2
