"""Checks the YOLO loss terms against closed-form values for a small example."""

import io
import math

import numpy as np
import pytest

import evalsvc
from api_tests.support.paths import EXAMPLES
from api_tests.support.service import parse_problem

# The input is half the size of the images. There, the cat is 16 x 16 around (24, 8), and the dog
# 32 x 32 around (16, 48).
GROUND_TRUTH = {
    "images": [{"id": n, "width": 128, "height": 128} for n in (1, 2)],
    "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
    "annotations": [
        {"id": 1, "image_id": 1, "category_id": 0, "bbox": [32, 0, 32, 32]},
        {"id": 2, "image_id": 1, "category_id": 1, "bbox": [0, 64, 64, 64]},
    ],
}
OPTIONS = {
    "anchors": [[16, 16], [32, 32]],
    "frame": "resize:64x64",
    "yolo_layout": "v3_heads",
    "class_map": "identity",
    "include": ["yolo_loss"],
}


def compute_logit(probability):
    return math.log(probability / (1 - probability))


def make_heads_file():
    fine = np.full((2, 4, 4, 1, 7), -40.0)
    coarse = np.full((2, 2, 2, 1, 7), -40.0)
    # A quarter of a cell to the right, so that the IoU is 12 / 20.
    fine[0, 0, 1, 0] = [
        compute_logit(0.75),
        0,
        0,
        0,
        compute_logit(0.9),
        compute_logit(0.8),
        compute_logit(0.3),
    ]
    # A quarter as wide as it should be, so that the IoU is 1 / 4.
    coarse[0, 1, 0, 0] = [0, 0, math.log(0.25), 0, compute_logit(0.75), -40, 40]
    fine[1, 3, 3, 0, 4] = compute_logit(0.4)  # where there is no object
    file = io.BytesIO()
    np.savez(file, image_id=np.array([1, 2]), fine=fine, coarse=coarse)
    return file.getvalue()


def test_loss_terms_match_closed_form():
    loss = evalsvc.evaluate(GROUND_TRUTH, make_heads_file(), **OPTIONS).analyses.yolo_loss
    cat = {
        "centre": 5 * 0.25**2,
        "size": 0,
        "confidence": 0.3**2,
        "classification": 0.2**2 + 0.3**2,
    }
    dog_size = 5 * (math.sqrt(32 / 64) - math.sqrt(8 / 64)) ** 2
    dog = {"centre": 0, "size": dog_size, "confidence": 0.5**2, "classification": 0}
    no_object_loss = 0.5 * 0.4**2
    for results in (loss.heads, loss.classes):
        for result, expected in zip(results, [cat, dog], strict=True):
            summed_over_images = {name: 2 * getattr(result, name) for name in expected}
            assert summed_over_images == pytest.approx(expected, abs=1e-12)
            assert result.objects == 1
    assert [2 * head.no_object for head in loss.heads] == pytest.approx(
        [no_object_loss, 0], abs=1e-12
    )
    assert 2 * loss.overall.total == pytest.approx(
        sum(cat.values()) + sum(dog.values()) + no_object_loss
    )


def test_loss_applies_weights_and_image_subset():
    options = OPTIONS | {"lambda_coord": 1, "lambda_noobj": 2}
    loss = evalsvc.evaluate(
        GROUND_TRUTH, make_heads_file(), images=[2], **options
    ).analyses.yolo_loss
    assert loss.overall.total == pytest.approx(2 * 0.4**2)
    loss = evalsvc.evaluate(
        GROUND_TRUTH, make_heads_file(), images=[1], **options
    ).analyses.yolo_loss
    assert loss.overall.centre == pytest.approx(0.25**2)


def test_yolo_loss_requires_raw_heads(client, http, dataset):
    run = client.submit(dataset, EXAMPLES / "predictions.json")
    assert (
        "requires raw YOLO heads"
        in parse_problem(http.get(f"/v1/runs/{run.id}/yolo_loss"))["detail"]
    )
