"""Weighting the images gives the same metrics as duplicating them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import (
    EXPLICIT_OPTIONS,
    make_edge_case_dataset,
    make_power_law_ground_truth,
    simulate_model,
)
from evalsvc.engine.accumulation import count_recall_points
from evalsvc.engine.weighted_accumulation import BLOCK_SIZE
from evalsvc.errors import LimitError
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.gate import bootstrap
from evalsvc.gate.bootstrap import (
    BootstrapInput,
    MetricSelector,
    compute_metric_values,
    compute_percentile_intervals,
    compute_weighted_metric_values,
    draw_weights,
    resample_metric_values,
)
from evalsvc.schemas.gate import Resampling
from evalsvc.schemas.options import Options

PROTOCOLS = {
    "coco": {},
    "pooled": {"class_agnostic": True},
    "120 lanes": {"iou_thresholds": [n / 40 for n in range(10, 40)], "max_detections": [2, 5]},
    "11 points": {"protocol": "voc07"},
    "all points": {"protocol": "voc"},
    "lvis": {"protocol": "lvis"},
    "masks": {"iou_type": "segm"},
    "keypoints": {"iou_type": "keypoints"},
}


def compute_match_result(ground_truth, predictions, **options):
    return run_evaluation(
        ground_truth, predictions, Options.parse(EXPLICIT_OPTIONS | options)
    ).run.match_result


def make_multi_protocol_dataset(seed):
    """Return an edge-case dataset that is valid for every protocol and IoU type."""
    ground_truth, predictions = json.loads(json.dumps(make_edge_case_dataset(seed, images=12)))
    ground_truth["images"].sort(key=lambda image: image["id"])
    rng = np.random.default_rng(seed)
    class_ids = [each["id"] for each in ground_truth["categories"]]
    for image in ground_truth["images"]:
        image["neg_category_ids"] = class_ids[-1:]
        image["not_exhaustive_category_ids"] = class_ids[: rng.integers(2)]
    for each in ground_truth["categories"]:
        each["frequency"] = "rcf"[each["id"] % 3]
    for each in (*ground_truth["annotations"], *predictions):
        x, y, width, height = each["bbox"]
        each["segmentation"] = [[x, y, x + width + 1, y, x, y + height + 1]]
        each["keypoints"] = [x, y, 2] * 9 + [x + width, y + height, 2] * 8
        each["num_keypoints"] = 17
    return ground_truth, predictions


def break_score_ties(ground_truth, predictions):
    """Return the same ranking with distinct scores, so that a prediction's copies are adjacent."""
    rows = {image["id"]: row for row, image in enumerate(ground_truth["images"])}
    ranked = sorted(predictions, key=lambda p: (-p["score"], rows[p["image_id"]], p["category_id"]))
    return [each | {"score": 1 - rank / len(ranked)} for rank, each in enumerate(ranked)]


def repeat_images(ground_truth, predictions, repeat_counts):
    originals = [
        ground_truth["images"][row]
        for row in np.repeat(np.arange(len(repeat_counts)), repeat_counts)
    ]

    def copy_records(records):
        return [
            each | {"image_id": copy_index}
            for copy_index, image in enumerate(originals)
            for each in records
            if each["image_id"] == image["id"]
        ]

    annotations = [
        each | {"id": n + 1} for n, each in enumerate(copy_records(ground_truth["annotations"]))
    ]
    images = [image | {"id": copy_index} for copy_index, image in enumerate(originals)]
    return ground_truth | {"images": images, "annotations": annotations}, copy_records(predictions)


def list_all_selectors(record, images=None):
    metrics = [
        *record.protocol.get_summary_metrics().values(),
        *record.protocol.get_class_metrics().values(),
    ]
    labels = [None, *range(record.annotations.class_count)]
    return [MetricSelector(metric, label, images) for metric in metrics for label in labels]


def list_summary_selectors(record, images=None):
    return [
        MetricSelector(metric, None, images)
        for metric in record.protocol.get_summary_metrics().values()
    ]


def make_constant_weights(repeat_counts):
    return np.tile(np.array(repeat_counts, np.uint8)[:, None], (1, 1, BLOCK_SIZE))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.sweep
def test_weighted_metrics_equal_exact_metrics_on_repeated_images(protocol, seed):
    options = PROTOCOLS[protocol]
    ground_truth, predictions = make_multi_protocol_dataset(seed)
    record = compute_match_result(ground_truth, predictions, **options)
    image_count = len(ground_truth["images"])
    weights = draw_weights(image_count, seed, range(2))
    untied = break_score_ties(ground_truth, predictions)
    for kept in (np.full(image_count, True), np.arange(image_count) % 3 > 0):
        values = compute_weighted_metric_values(
            BootstrapInput(record), list_all_selectors(record, kept.tobytes()), weights
        )
        for block, column in [(0, seed), (1, BLOCK_SIZE - 1)]:
            copies = compute_match_result(
                *repeat_images(ground_truth, untied, weights[block, :, column] * kept), **options
            )
            expected = compute_metric_values(BootstrapInput(copies), list_all_selectors(copies))
            np.testing.assert_allclose(values[:, block * BLOCK_SIZE + column], expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_a_resample_equals_pycocotools_with_ties_between_images(seed):
    ground_truth, predictions = make_multi_protocol_dataset(seed)
    distinct = {(p["image_id"], p["category_id"], p["score"]): p for p in predictions}
    predictions = list(distinct.values())
    record = compute_match_result(ground_truth, predictions)
    values = resample_metric_values(
        [BootstrapInput(record)], list_summary_selectors(record), Resampling(seed=seed)
    )[0]
    repeat_counts = draw_weights(len(ground_truth["images"]), seed, range(7, 8))[0, :, seed]
    expected = run_pycocotools(*repeat_images(ground_truth, predictions, repeat_counts)).stats
    actual = np.nan_to_num(values[:, 7 * BLOCK_SIZE + seed], nan=-1)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_slice_is_bit_identical_to_pycocotools(seed):
    ground_truth, predictions = make_multi_protocol_dataset(seed)
    record = compute_match_result(ground_truth, predictions)
    kept = np.arange(len(ground_truth["images"])) % 3 > 0
    values = compute_metric_values(
        BootstrapInput(record), list_summary_selectors(record, kept.tobytes())
    )
    expected = run_pycocotools(*repeat_images(ground_truth, predictions, kept.astype(int))).stats
    assert np.nan_to_num(values, nan=-1).tolist() == expected.tolist()


def test_large_weights_and_counts_beyond_float32_precision():
    ground_truth = make_power_law_ground_truth(0, images=3000, classes=1, objects=80_000)
    record = compute_match_result(ground_truth, simulate_model(ground_truth, 0))
    quantities = list_summary_selectors(record)
    assert 255 * record.count_gt_per_class()[0] > 2**24
    values = compute_weighted_metric_values(
        BootstrapInput(record), quantities, make_constant_weights([255] * 3000)
    )
    np.testing.assert_allclose(
        values[:, 0], compute_metric_values(BootstrapInput(record), quantities), atol=5e-5
    )


def test_int32_count_overflow_is_rejected():
    ground_truth, predictions = make_multi_protocol_dataset(0)
    record = compute_match_result(ground_truth, predictions)
    weights = make_constant_weights([255] * len(ground_truth["images"]))
    oversized = replace(record, detections=range(2**31 // 255 + 1))
    with pytest.raises(LimitError, match=r"Cannot resample .* overflow int32"):
        compute_weighted_metric_values(
            BootstrapInput(oversized), list_summary_selectors(record), weights
        )


@pytest.mark.parametrize("points", [11, 101])
def test_recall_points_equal_linspace(points):
    recalls = np.unique(
        [tp_count / gt_count for gt_count in range(1, 201) for tp_count in range(gt_count + 1)]
    )
    expected = np.searchsorted(np.linspace(0, 1, points), recalls, side="right")
    assert [count_recall_points(recall, points) for recall in recalls] == expected.tolist()


def test_resamples_depend_only_on_seed(monkeypatch):
    ground_truth = make_power_law_ground_truth(0, classes=20)
    record = compute_match_result(ground_truth, simulate_model(ground_truth, 0))
    quantities = list_all_selectors(record)
    first, second = resample_metric_values([BootstrapInput(record)] * 2, quantities, Resampling())
    np.testing.assert_array_equal(first, second)
    for cores in (1, 3, 64):
        monkeypatch.setattr(bootstrap, "CORES", cores)
        np.testing.assert_array_equal(
            resample_metric_values([BootstrapInput(record)], quantities, Resampling())[0], first
        )
    assert len(np.unique(first[0])) > 990
    assert not np.isin(
        resample_metric_values([BootstrapInput(record)], quantities, Resampling(seed=1))[0, 0],
        first[0],
    ).all()


def test_images_are_sampled_uniformly_with_replacement():
    repeat_counts = np.hstack(draw_weights(50, 0, range(40)))
    assert (repeat_counts.sum(axis=0) == 50).all()
    assert repeat_counts.mean(axis=1) == pytest.approx(1, abs=0.06)
    assert (repeat_counts == 0).mean() == pytest.approx((49 / 50) ** 50, abs=0.005)


def test_percentile_intervals_equal_numpy_quantiles():
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(30, 100))
    samples[rng.random(samples.shape) < np.linspace(0, 0.9, 30)[:, None]] = np.nan
    expected = np.nanquantile(samples, [0.025, 0.975], axis=1).T
    np.testing.assert_allclose(compute_percentile_intervals(samples), expected)
    assert compute_percentile_intervals(np.full((1, 100), np.nan)) == [None]


def test_a_long_ranking_agrees_with_repeated_images():
    ground_truth = make_power_law_ground_truth(1, images=30, classes=1, objects=40_000)
    predictions = simulate_model(ground_truth, 1)
    record = compute_match_result(ground_truth, predictions, max_detections=[5000])
    weights = draw_weights(30, 0, range(1))
    copies = compute_match_result(
        *repeat_images(ground_truth, predictions, weights[0, :, 0]), max_detections=[5000]
    )
    values = compute_weighted_metric_values(
        BootstrapInput(record), list_summary_selectors(record), weights
    )
    np.testing.assert_allclose(
        values[:, 0],
        compute_metric_values(BootstrapInput(copies), list_summary_selectors(copies)),
        atol=1e-4,
    )
