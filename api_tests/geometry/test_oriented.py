"""Oriented boxes against Shapely, and against pycocotools given Shapely's overlaps."""

import random

import numpy as np
import pytest

import evalsvc
from api_tests.support.oriented import (
    HEIGHT,
    WIDTH,
    compute_corners,
    compute_polygon_iou,
    evaluate_with_shapely,
    make_oriented_dataset,
    make_polygon,
    replace_geometry,
)
from api_tests.support.reference import to_coco_stats
from api_tests.support.scenes import get_finding_codes
from evalsvc.engine.outcomes import Outcomes
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.schemas.options import Options

GROUND_TRUTH, PREDICTIONS = make_oriented_dataset(1)
SQUARE = [0, 0, 10, 0, 10, 10, 0, 10]


def generate_edge_case_pairs(rng):
    cxcywha = [rng.uniform(0, 2e4), rng.uniform(0, 2e4), *(rng.uniform(2, 90) for _ in "wh")]
    cxcywha.append(rng.uniform(-3.2, 3.2))
    x, y, width, height, angle = cxcywha
    box = compute_corners(*cxcywha)
    adjacent = np.add(box, np.tile(np.subtract(box[2:4], box[:2]), 4) * rng.choice([0.5, 0.999]))
    concave = [x, y, x + 30, y + 10, x + 10, y + 11, x + 5, y + 40]
    yield box, compute_corners(x + rng.gauss(0, 9), y + rng.gauss(0, 9), 40, 20, rng.uniform(-3, 3))
    yield box, compute_corners(x, y, width / 2, height / 3, angle)  # inside
    yield box, compute_corners(x, y, width, height, angle + 1e-4)
    yield box, compute_corners(x, y, 200, 1e-3, rng.uniform(-3, 3))  # a sliver
    yield SQUARE, [5, 0, 15, 0, 15, 10, 5, 10]  # they share two lines
    yield SQUARE, [10, 0, 20, 0, 20, 10, 10, 10]  # they share only an edge
    yield box, concave
    yield concave, np.add(concave, rng.uniform(0, 4)).tolist()
    yield concave, box
    yield box, (adjacent + rng.uniform(0, 1e-3)).tolist()


def compute_pair_ious(pairs):
    def make_records(side):
        return [
            {"image_id": n, "category_id": 1, "poly": pair[side], "score": 1}
            for n, pair in enumerate(pairs)
        ]

    images = [{"id": n} for n in range(len(pairs))]
    ground_truth = {"images": images, "categories": [{"id": 1}], "annotations": make_records(1)}
    run = run_evaluation(
        ground_truth, make_records(0), Options(iou_type="obb", join_images="id")
    ).run
    found_pairs = Outcomes.from_match_result(run.match_result).find_overlaps(
        np.arange(len(pairs), dtype=np.int32), 1e-300
    )
    overlaps = np.zeros(len(pairs))
    overlaps[found_pairs.search] = found_pairs.iou
    return overlaps


def test_ious_equal_shapely():
    rng = random.Random(0)
    pairs = [pair for _ in range(150) for pair in generate_edge_case_pairs(rng)]
    expected = [compute_polygon_iou(*pair) for pair in pairs]
    assert np.count_nonzero(expected) > 1200
    assert compute_pair_ious(pairs) == pytest.approx(expected, abs=1e-9)


def test_iou_with_collinear_edges():
    """Shapely is not robust where slanted edges coincide, so the expected IoUs are analytic."""
    rng = random.Random(1)
    boxes = [compute_corners(900, 700, 50, 20, rng.uniform(-3, 3)) for _ in range(200)]

    def translate_box(box, fraction):
        return np.add(box, np.tile(np.subtract(box[2:4], box[:2]), 4) * fraction).tolist()

    for fraction, expected in [(0, 1), (0.5, 1 / 3), (1, 0)]:
        overlaps = compute_pair_ious([(box, translate_box(box, fraction)) for box in boxes])
        assert overlaps == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_coco_protocol_equals_pycocotools(seed):
    ground_truth, predictions = make_oriented_dataset(seed, crowds=True)
    report = evalsvc.evaluate(ground_truth, predictions, iou_type="obb")
    assert to_coco_stats(report.summary) == evaluate_with_shapely(ground_truth, predictions)
    assert report.prediction_area == "oriented_box"
    assert get_finding_codes(report) == []


def test_result_is_independent_of_corner_order():
    rng = random.Random(2)

    def reorder_corners(record):
        points = np.roll(np.reshape(record["poly"], (4, 2)), rng.randrange(4), axis=0)
        return {"poly": points[:: rng.choice([1, -1])].ravel().tolist()}

    ground_truth = GROUND_TRUTH | {
        "annotations": replace_geometry(GROUND_TRUTH["annotations"], reorder_corners)
    }
    report = evalsvc.evaluate(
        ground_truth, replace_geometry(PREDICTIONS, reorder_corners), iou_type="obb"
    )
    assert report == evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, iou_type="obb")


def test_nms_compares_the_oriented_boxes():
    def is_suppressed_by(one, other):
        is_same_group = all(one[name] == other[name] for name in ("image_id", "category_id"))
        return is_same_group and compute_polygon_iou(one["poly"], other["poly"]) > 0.1

    kept = []
    for each in sorted(PREDICTIONS, key=lambda each: -each["score"]):
        if not any(is_suppressed_by(each, better) for better in kept):
            kept.append(each)
    assert len(kept) < len(PREDICTIONS)
    expected = evaluate_with_shapely(GROUND_TRUTH, kept)
    assert (
        to_coco_stats(
            evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, iou_type="obb", nms_iou=0.1).summary
        )
        == expected
    )
    sweep = {"include": ["nms_sweep"], "nms_values": [0.1]}
    report = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, iou_type="obb", **sweep)
    assert report.analyses.nms_sweep.trials[1].map == expected[0]


def test_frame_is_inverted_and_undeclared_frame_is_reported():
    gain = 640 / WIDTH
    padding = [0, (640 - HEIGHT * gain) / 2] * 4
    framed = replace_geometry(
        PREDICTIONS, lambda r: {"poly": (np.multiply(r["poly"], gain) + padding).tolist()}
    )
    with pytest.raises(evalsvc.InputError) as error_info:
        evalsvc.evaluate(GROUND_TRUTH, framed, iou_type="obb")
    assert error_info.value.fix == {"frame": "letterbox:640x640"}
    report = evalsvc.evaluate(GROUND_TRUTH, framed, iou_type="obb", **error_info.value.fix)
    assert to_coco_stats(report.summary) == pytest.approx(
        evaluate_with_shapely(GROUND_TRUTH, PREDICTIONS)
    )


@pytest.mark.parametrize(
    ("corners", "expected_message"),
    [
        ([0, 0, 10, 10, 10, 0, 0, 10], "is not a simple polygon"),
        ([0, 0, 0.1, 0.3, 0.2, 0.6, 0.7, 2.1], "is flat"),
    ],
)
def test_invalid_corners_are_reported(corners, expected_message):
    annotations = [
        *GROUND_TRUTH["annotations"][:2],
        GROUND_TRUTH["annotations"][2] | {"poly": corners},
    ]
    with pytest.raises(evalsvc.InputError) as error_info:
        evalsvc.evaluate(GROUND_TRUTH | {"annotations": annotations}, PREDICTIONS, iou_type="obb")
    assert error_info.value.code == "invalid_corners"
    assert f"ground_truth.annotations[2].poly {expected_message}" in error_info.value.detail


def test_zero_area_prediction_is_false_positive():
    flat = PREDICTIONS[0] | {"poly": [5] * 8, "score": 2}
    outside_image = flat | {"poly": np.subtract(SQUARE, 50).tolist()}
    report = evalsvc.evaluate(GROUND_TRUTH, [flat, *PREDICTIONS], iou_type="obb")
    assert get_finding_codes(report) == ["flat_boxes"]
    assert (
        report.summary.map == evaluate_with_shapely(GROUND_TRUTH, [outside_image, *PREDICTIONS])[0]
    )


def test_cross_check_rejects_oriented_boxes():
    with pytest.raises(evalsvc.InputError, match="does not support iou_type=obb"):
        evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, iou_type="obb", cross_check=True)


def test_stored_runs_the_gate_and_the_pages(client, http):
    name = client.push("oriented", GROUND_TRUTH).name
    first = client.submit(name, PREDICTIONS, iou_type="obb", branch="main")
    assert to_coco_stats(first.summary) == evaluate_with_shapely(GROUND_TRUTH, PREDICTIONS)
    rotated_predictions = replace_geometry(
        PREDICTIONS, lambda r: {"poly": compute_corners(*r["five"][:4], r["five"][4] + 0.2)}
    )
    second = client.submit(name, rotated_predictions, iou_type="obb", branch="pr")
    assert client.gate(second.id, baseline="main").verdict == "fail"

    exported = http.get(f"/v1/runs/{first.id}/predictions").json()
    for exported_record, submitted in zip(exported, PREDICTIONS, strict=True):
        assert make_polygon(exported_record["poly"]).equals(make_polygon(submitted["poly"]))
    direct = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, iou_type="obb", include=["errors"])
    assert http.get(f"/v1/runs/{first.id}/errors").json() == direct.analyses.errors.model_dump()
    assert http.get(f"/runs/{first.id}/image", params={"image": "1"}).status_code == 200


@pytest.mark.parametrize("field", ["five", "poly"])
def test_training_metric_equals_reference(field):
    def group_by_image(records, **extra_fields):
        for image in GROUND_TRUTH["images"]:
            image_records = [each for each in records if each["image_id"] == image["id"]]
            fields = {"boxes": field, "labels": "category_id"} | extra_fields
            yield {
                name: np.array([each[key] for each in image_records])
                for name, key in fields.items()
            }

    metric = evalsvc.MeanAveragePrecision(iou_type="obb", angle="radians_clockwise")
    metric.update(
        list(group_by_image(PREDICTIONS, scores="score")),
        list(group_by_image(GROUND_TRUTH["annotations"])),
    )
    result = metric.compute()
    expected = evaluate_with_shapely(GROUND_TRUTH, PREDICTIONS)
    assert [result[name] for name in ("map", "map_50", "map_75", "map_small")] == expected[:4]


def test_invalid_corners_only_warn_in_training_metric():
    boxes = np.array([SQUARE, [0, 0, 10, 10, 10, 0, 0, 10], [np.nan] * 8])
    record = {"boxes": boxes, "labels": [1, 1, 1]}
    metric = evalsvc.MeanAveragePrecision(iou_type="obb")
    metric.update([record | {"scores": [0.9, 0.8, 0.7]}], [record])
    with pytest.warns(UserWarning, match="self-intersecting polygon"):
        assert metric.compute()["mar_100"] == pytest.approx(1 / 3)
