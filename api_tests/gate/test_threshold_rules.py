"""Test rules on precision, recall and F1 against pycocotools' matches."""

import numpy as np
import pytest

import evalsvc
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import drop_half_of_class, make_power_law_ground_truth, simulate_model
from evalsvc.gate.bootstrap import draw_weights

GROUND_TRUTH = make_power_law_ground_truth(0, images=60, classes=3, objects=300)
for image in GROUND_TRUTH["images"]:
    image["weather"] = "rain" if image["id"] % 3 else "sun"
BASELINE = simulate_model(GROUND_TRUTH, 1)
CANDIDATE = drop_half_of_class(simulate_model(GROUND_TRUTH, 2), 2)
SCALED_SCORES = [each | {"score": each["score"] * 0.45} for each in BASELINE]


def count_outcomes_by_image(predictions, class_id, weather):
    """Return (images, 3): the TP, FP and ground truth of each image at IoU 0.5 and score 0.5."""
    counts = np.zeros((len(GROUND_TRUTH["images"]), 3))
    for each in filter(None, run_pycocotools(GROUND_TRUTH, predictions).evalImgs):
        is_selected = class_id in (None, each["category_id"]) and each["aRng"] == [0, 1e10]
        if is_selected and weather in (None, GROUND_TRUTH["images"][each["image_id"]]["weather"]):
            is_matched = each["dtMatches"][0][np.array(each["dtScores"]) >= 0.5] > 0
            counts[each["image_id"]] += is_matched.sum(), (~is_matched).sum(), len(each["gtIds"])
    return counts


def compute_metric(name, totals):
    tp, fp, ground_truth_count = totals.T
    return {
        "precision": tp / (tp + fp),
        "recall": tp / ground_truth_count,
        "f1": 2 * tp / (tp + fp + ground_truth_count),
    }[name]


@pytest.mark.parametrize(
    ("class_id", "weather"), [(None, None), (2, None), (None, "rain"), (1, "sun")]
)
def test_values_and_intervals_equal_reference_bootstrap(class_id, weather):
    selection = {"class": class_id, "slice": weather and {"weather": weather}}
    rules = [{"metric": name, "max_drop": 0} | selection for name in ("precision", "recall", "f1")]
    gate = evalsvc.compare(
        GROUND_TRUTH, BASELINE, CANDIDATE, rules, score_threshold=0.5, resamples=128
    )
    baseline_counts, candidate_counts = (
        count_outcomes_by_image(each, class_id, weather) for each in (BASELINE, CANDIDATE)
    )
    weights = draw_weights(len(baseline_counts), 0, range(1))[0].T
    for check in gate.checks:
        before, after = (
            compute_metric(check.metric, each.sum(axis=0))
            for each in (baseline_counts, candidate_counts)
        )
        samples = compute_metric(check.metric, weights @ candidate_counts) - compute_metric(
            check.metric, weights @ baseline_counts
        )
        margin = np.quantile(np.abs(samples - (after - before)), 0.95)
        margin *= 1 + np.count_nonzero(baseline_counts[:, 2]) ** -0.5
        assert (check.baseline, check.value) == pytest.approx((before, after))
        assert check.interval == pytest.approx((after - before - margin, after - before + margin))


@pytest.mark.parametrize("metric", ["precision", "recall", "f1"])
@pytest.mark.parametrize("limit", [{"max_drop": 0.02}, {"min": 0.3}], ids=str)
def test_model_without_detections_at_threshold_fails(metric, limit):
    rules = [{"metric": metric} | limit]
    assert evalsvc.compare(GROUND_TRUTH, BASELINE, BASELINE, rules, score_threshold=0.5)
    assert not evalsvc.compare(GROUND_TRUTH, BASELINE, SCALED_SCORES, rules, score_threshold=0.5)


def test_threshold_without_rule_is_not_ignored():
    assert evalsvc.compare(GROUND_TRUTH, BASELINE, SCALED_SCORES)
    gate = evalsvc.compare(GROUND_TRUTH, BASELINE, SCALED_SCORES, score_threshold=0.5)
    assert gate.message.startswith("FAIL: F1 decreased by")
    assert gate.changes.worst_images
    only_minimum = [{"metric": "map", "min": 0.1}]
    gate = evalsvc.compare(GROUND_TRUTH, BASELINE, SCALED_SCORES, only_minimum, score_threshold=0.5)
    assert "threshold_not_gated" in [finding.code for finding in gate.findings]


def test_thresholds_apply_per_run_and_class():
    rules = [{"metric": "recall", "max_drop": 0}]
    thresholds = {"class 1": 0.8, "*": 0.4}
    scaled = {"score_threshold": {name: value * 0.45 for name, value in thresholds.items()}}
    gate = evalsvc.compare(
        GROUND_TRUTH,
        BASELINE,
        SCALED_SCORES,
        rules,
        score_threshold=thresholds,
        candidate_options=scaled,
    )
    analyses = evalsvc.evaluate(
        GROUND_TRUTH, BASELINE, include=["operating_point"], score_threshold=thresholds
    ).analyses
    assert (
        gate.checks[0].value == gate.checks[0].baseline == analyses.operating_point.overall.recall
    )


def test_rule_without_threshold_is_rejected():
    with pytest.raises(evalsvc.InputError, match="needs score_threshold"):
        evalsvc.compare(GROUND_TRUTH, BASELINE, CANDIDATE, [{"metric": "recall", "max_drop": 0}])
