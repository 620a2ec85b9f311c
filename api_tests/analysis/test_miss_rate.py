"""Compares the miss rate with a reference built on pycocotools' matches, and tests its gate."""

import numpy as np
import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.paths import EXAMPLES
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import (
    EXPLICIT_OPTIONS,
    drop_half_of_class,
    make_edge_case_dataset,
    make_power_law_ground_truth,
    simulate_model,
)
from evalsvc.engine.miss_rate import compute_log_average_miss_rates
from evalsvc.engine.outcomes import Outcomes
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.schemas.options import Options

GROUND_TRUTH = make_power_law_ground_truth(0)
BASELINE_PREDICTIONS = simulate_model(GROUND_TRUTH, 1)


def compute_reference_log_averages(ground_truth, predictions, image_weights=None):
    """Use the last curve point at or below each FPPI, as the Caltech toolbox does."""
    ids = sorted(each["id"] for each in ground_truth["images"])
    copies = dict(zip(ids, [1] * len(ids) if image_weights is None else image_weights, strict=True))
    results = [each for each in run_pycocotools(ground_truth, predictions).evalImgs if each]
    averages = {}
    for label in {each["category_id"] for each in results}:
        class_results = [e for e in results if e["category_id"] == label and e["aRng"] == [0, 1e10]]
        class_results = [each for each in class_results for _ in range(copies[each["image_id"]])]
        annotation_count = sum(np.count_nonzero(each["gtIgnore"] == 0) for each in class_results)
        steps = [
            (score, match > 0)
            for each in class_results
            for score, match, is_ignored in zip(
                each["dtScores"], each["dtMatches"][0], each["dtIgnore"][0], strict=True
            )
            if not is_ignored
        ]
        is_true_positive = np.array(
            [is_matched for _, is_matched in sorted(steps, key=lambda step: -step[0])], bool
        )
        if annotation_count:
            fppi = np.append(-1, np.cumsum(~is_true_positive) / sum(copies.values()))
            missed = np.append(1, 1 - np.cumsum(is_true_positive) / annotation_count)
            rates = [missed[fppi <= limit + 1e-12][-1] for limit in np.logspace(-2, 0, 9)]
            averages[label] = np.exp(np.log(np.maximum(rates, 1e-10)).mean())
    return averages


@pytest.mark.parametrize(
    "inputs", [(GROUND_TRUTH, BASELINE_PREDICTIONS), *map(make_edge_case_dataset, range(4))]
)
def test_log_average_matches_reference(inputs):
    result = evalsvc.evaluate(*inputs, include=["miss_rate"], **EXPLICIT_OPTIONS).analyses.miss_rate
    expected = compute_reference_log_averages(*inputs)
    assert {each.id: each.log_average for each in result.classes} == pytest.approx(expected)
    assert result.log_average == pytest.approx(np.mean([*expected.values()]))
    for each in result.classes:
        at_references = np.maximum(each.miss_rate[8:25:2], 1e-10)
        assert np.exp(np.log(at_references).mean()) == pytest.approx(each.log_average)


def test_bootstrap_sample_applies_image_weights():
    weights = np.random.default_rng(0).integers(0, 4, (1, len(GROUND_TRUTH["images"])), np.uint8)
    run = run_evaluation(GROUND_TRUTH, BASELINE_PREDICTIONS, Options()).run
    actual = compute_log_average_miss_rates(Outcomes.from_match_result(run.match_result), weights)[
        :, 0
    ]
    expected = compute_reference_log_averages(
        GROUND_TRUTH, BASELINE_PREDICTIONS, weights[0].tolist()
    )
    assert dict(zip(run.ground_truth.classes.ids, actual, strict=True)) == pytest.approx(expected)


def test_gate_fails_on_miss_rate_increase():
    label = GROUND_TRUTH["categories"][0]["id"]
    worse = drop_half_of_class(BASELINE_PREDICTIONS, label)
    rules = [{"metric": "miss_rate", "class": label, "max_drop": 0.01}]
    gate = evalsvc.compare(GROUND_TRUTH, BASELINE_PREDICTIONS, worse, rules=rules)
    [check] = gate.checks
    assert gate.verdict == "fail"
    assert "miss_rate increased by" in check.message
    assert check.baseline == pytest.approx(
        compute_reference_log_averages(GROUND_TRUTH, BASELINE_PREDICTIONS)[label]
    )
    assert check.value == pytest.approx(compute_reference_log_averages(GROUND_TRUTH, worse)[label])
    assert 0 < check.interval[0] < check.difference
    assert gate.changes.worst_images
    assert evalsvc.compare(GROUND_TRUTH, worse, BASELINE_PREDICTIONS, rules=rules).verdict == "pass"


@pytest.mark.parametrize(("max_miss_rate", "code"), [(0.01, 1), (0.99, 0)])
def test_cli_enforces_max_miss_rate(service, dataset, max_miss_rate, code):
    arguments = ["--dataset", dataset, "--url", service.url, "--max", f"miss_rate={max_miss_rate}"]
    result = run_cli("submit", EXAMPLES / "predictions.json", *arguments)
    assert result.exit_code == code, result.stderr


def test_min_rule_is_rejected():
    with pytest.raises(evalsvc.InputError, match="miss_rate takes max"):
        evalsvc.compare(
            GROUND_TRUTH,
            BASELINE_PREDICTIONS,
            BASELINE_PREDICTIONS,
            rules=[{"metric": "miss_rate", "min": 0.1}],
        )
