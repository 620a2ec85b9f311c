"""Test the attribution of a metric drop to images."""

import numpy as np
import pytest

import evalsvc
from api_tests.support.scenes import (
    EXPLICIT_OPTIONS,
    make_edge_case_dataset,
    make_power_law_ground_truth,
    simulate_model,
)
from evalsvc.engine.attribution import compute_image_contributions
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.schemas.options import Options

GROUND_TRUTH = make_power_law_ground_truth(0)
GROUND_TRUTH["images"] = [each | {"odd": each["id"] % 2 == 1} for each in GROUND_TRUTH["images"]]
BASELINE = simulate_model(GROUND_TRUTH, 1)
DEGRADED_IMAGE_IDS = set(range(20, 45))


def reduce_score(record):
    return [record | {"score": record["score"] / 100}]


def enlarge_box(record):
    x, y, width, height = record["bbox"]
    return [record | {"bbox": [x, y, width * 1.15, height * 1.15]}]


def add_confident_false_positive(record):
    return [record, record | {"bbox": [600, 440, 30, 30], "score": 0.99}]


def degrade_predictions(transform):
    return [
        candidate
        for baseline in BASELINE
        for candidate in (
            transform(baseline) if baseline["image_id"] in DEGRADED_IMAGE_IDS else [baseline]
        )
    ]


@pytest.mark.parametrize("transform", [reduce_score, enlarge_box, add_confident_false_positive])
def test_drop_without_new_false_negatives_is_attributed_to_images(transform):
    candidate = degrade_predictions(transform)
    result = evalsvc.compare(GROUND_TRUTH, BASELINE, candidate, resamples=200)
    worst_image_ids = [image.id for image in result.changes.worst_images]
    assert (result.verdict, len(worst_image_ids)) == ("fail", 10)
    assert set(worst_image_ids) <= DEGRADED_IMAGE_IDS

    def compute_map_with_image_reverted(image):
        reverted = [each for each in candidate if each["image_id"] != image]
        reverted += [each for each in BASELINE if each["image_id"] == image]
        return evalsvc.evaluate(GROUND_TRUTH, reverted).summary.map

    ids_by_map_gain = sorted(DEGRADED_IMAGE_IDS, key=compute_map_with_image_reverted, reverse=True)
    assert worst_image_ids[0] in ids_by_map_gain[:3]
    assert len(set(worst_image_ids) & set(ids_by_map_gain[:10])) >= 7


def test_images_are_ranked_within_the_failed_slice():
    rules = [{"metric": "map", "slice": {"odd": True}, "max_drop": 0}]
    changes = evalsvc.compare(
        GROUND_TRUTH, BASELINE, degrade_predictions(reduce_score), rules, resamples=200
    ).changes
    assert changes.ranked_by == "map where odd=true"
    assert {image.id % 2 for image in changes.worst_images} == {1}


@pytest.mark.parametrize("seed", range(15))
def test_image_contributions_sum_to_metric(seed):
    """VOC's AP is the area under the whole curve, and recall is a count, so both are exact."""
    for protocol, names in {"voc": ["map", "ar"], "coco": ["ar_1", "ar_100", "ar_small"]}.items():
        options = Options.parse(EXPLICIT_OPTIONS | {"protocol": protocol})
        run, report = run_evaluation(*make_edge_case_dataset(seed), options)
        record = run.match_result
        for name in names:
            contributions = compute_image_contributions(
                record, record.protocol.get_summary_metrics()[name]
            )
            assert np.sum(contributions) == pytest.approx(report.summary[name] or 0, abs=1e-12)
