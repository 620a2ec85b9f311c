from itertools import product
from typing import get_args

import numpy as np
import pytest
import shapely
from pycocotools import mask as coco_mask

import evalsvc
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import load_example
from api_tests.support.service import parse_problem
from evalsvc.schemas.option_types import BoxFormat


def make_random_boxes(seed, count=60):
    rng = np.random.default_rng(seed)
    corner = rng.uniform(0, 60, (count, 2))
    return np.hstack([corner, corner + rng.uniform(5, 50, (count, 2))]), rng.random(count)


def compute_reference_nms(boxes, scores, iou_threshold, min_score=0):
    """Greedy NMS on pycocotools' IoU. Returns the kept indices by descending score."""
    xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    ious = coco_mask.iou(xywh, xywh, [0] * len(xywh))
    kept = []
    for index in np.argsort(-scores, kind="stable").tolist():
        if scores[index] >= min_score and (ious[index, kept] <= iou_threshold).all():
            kept.append(index)
    return kept


def compute_reference_giou(boxes, others):
    """Generalized IoU from Shapely's areas, as an (N, M) matrix."""
    rows, columns = shapely.box(*boxes.T)[:, None], shapely.box(*others.T)
    unions = shapely.union(rows, columns)
    union_areas, enclosing_areas = shapely.area(unions), shapely.area(shapely.envelope(unions))
    ious = shapely.area(shapely.intersection(rows, columns)) / union_areas
    return ious - (enclosing_areas - union_areas) / enclosing_areas


def test_box_routes_return_known_values(http):
    def post_request(route, **body):
        [result] = http.post(f"/v1/boxes/{route}", json=body).json().values()
        return result

    assert post_request("iou", a=[[0, 0, 4, 4]], b=[[1, 1, 5, 5], [4, 0, 8, 4]]) == [[9 / 23, 0]]
    assert post_request("iou", a=[[0, 0, 1, 1]], b=[[2, 0, 3, 1]], kind="giou") == [[-1 / 3]]
    assert post_request("iou", a=[[1, 1, 1, 1]], b=[[1, 1, 1, 1]], kind="giou") == [[0]]
    assert post_request("convert", boxes=[[10, 20, 50, 80]], to_format="cxcywh") == [
        [30, 50, 40, 60]
    ]
    three_boxes = [[0, 0, 4, 4], [0.5, 0.5, 4.5, 4.5], [6, 0, 10, 4]]
    assert post_request("nms", boxes=three_boxes, scores=[0.9, 0.8, 0.7], iou_threshold=0.5) == [
        0,
        2,
    ]
    pair = {"boxes": [[0, 0, 4, 8], [0, 2, 4, 9]], "scores": [0.9, 0.8], "iou_threshold": 0.5}
    assert post_request("nms", **pair, labels=["rider", "bicycle"]) == [0, 1]
    assert post_request("nms", **pair) == [0]
    assert post_request(
        "nms", boxes=[[0, 0, 2, 1], [0, 0, 1, 1]], scores=[1, 0], iou_threshold=0.5
    ) == [0, 1]
    assert post_request("nms", boxes=[], scores=[]) == []


@pytest.mark.parametrize("seed", range(10))
def test_nms_and_giou_equal_the_references(seed):
    (boxes, scores), (others, _) = make_random_boxes(seed), make_random_boxes(seed + 99)
    assert evalsvc.nms(boxes, scores, iou_threshold=0.3).tolist() == compute_reference_nms(
        boxes, scores, 0.3
    )
    expected = compute_reference_giou(boxes, others)
    np.testing.assert_allclose(evalsvc.box_iou(boxes, others, kind="giou"), expected, atol=1e-12)


def test_conversions_round_trip():
    boxes, size = make_random_boxes(0)[0], {"image_size": (640, 480)}
    for box_format, frame in product(
        get_args(BoxFormat), ("original", "resize:99x50", "letterbox:320x320")
    ):
        converted = evalsvc.convert_boxes(boxes, "xyxy", box_format, to_frame=frame, **size)
        np.testing.assert_allclose(
            evalsvc.convert_boxes(converted, box_format, "xyxy", frame=frame, **size), boxes
        )
    letterboxed = evalsvc.convert_boxes(
        [[44, 62, 118, 100]], "xywh", "xywh", to_frame="letterbox:320x320", **size
    )
    assert letterboxed.tolist() == [[22, 71, 59, 50]]


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("iou", {"a": [[0, 0, 1]], "b": []}, 422),
        ("iou", {"a": [[5, 0, 1, 1]], "b": []}, 422),
        ("iou", {"a": []}, 422),
        ("iou", {"a": [[0, 0, 1, 1]] * 2001, "b": [[0, 0, 1, 1]] * 2000}, 413),
        ("nms", {"boxes": [[0, 0, 1, 1]], "scores": []}, 422),
        ("convert", {"boxes": [], "to_format": "xyxy_normalized"}, 422),
    ],
)
def test_invalid_requests_are_rejected(http, route, body, status):
    parse_problem(http.post(f"/v1/boxes/{route}", json=body), status)


@pytest.mark.parametrize("class_agnostic", [False, True])
def test_nms_and_min_score_apply_before_matching(class_agnostic):
    ground_truth, predictions = load_example()
    groups, kept = {}, []
    for each in predictions:
        groups.setdefault((each["image_id"], class_agnostic or each["category_id"]), []).append(
            each
        )
    for group in groups.values():
        boxes = np.array([each["bbox"] for each in group])
        boxes[:, 2:] += boxes[:, :2]
        kept += [
            group[n]
            for n in sorted(
                compute_reference_nms(boxes, np.array([e["score"] for e in group]), 0.05, 0.3)
            )
        ]
    options = {"nms_iou": 0.05, "min_score": 0.3, "nms_class_agnostic": class_agnostic}
    assert (
        to_coco_stats(evalsvc.evaluate(ground_truth, predictions, **options).summary)
        == run_pycocotools(ground_truth, kept).stats.tolist()
    )
