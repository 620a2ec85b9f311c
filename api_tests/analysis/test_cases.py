"""Compares cases with a brute-force reference, for every protocol and IoU type."""

import random
from collections import Counter
from functools import cache

import pytest

from api_tests.analysis.test_brute_force import (
    SCENARIO_OPTIONS,
    get_scenario,
    jitter_box,
    make_approx,
    make_score_filter,
    make_shapes,
)
from api_tests.support.brute_force import AGNOSTIC_LABEL, BruteForce
from api_tests.support.scenes import EXPLICIT_OPTIONS
from evalsvc.analysis.cases.description import describe_cases
from evalsvc.analysis.cases.selection import select_cases
from evalsvc.analysis.cases.table import ThresholdedRun, build_case_table
from evalsvc.engine.outcomes import Outcomes
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.schemas.cases import CaseQuery
from evalsvc.schemas.options import Options

THRESHOLD = 0.3


@pytest.fixture(params=SCENARIO_OPTIONS)
def scenario(request):
    return get_scenario(request.param)


def make_thresholded_run(scenario, predictions):
    options = Options.parse(EXPLICIT_OPTIONS | scenario.options | {"curves": "none"})
    run = run_evaluation(scenario.loaded_ground_truth, predictions, options).run
    outcomes = Outcomes.from_match_result(run.match_result, scenario.reference.iou)
    return ThresholdedRun(run, outcomes, outcomes.predictions.score >= THRESHOLD)


@cache
def get_cached_run(scenario):
    return make_thresholded_run(scenario, scenario.file)


def query_cases(scenario, baseline_run=None, **filters):
    query = CaseQuery.parse(filters)
    table = build_case_table(
        get_cached_run(scenario), baseline_run, across_classes=query.is_across_classes
    )
    return describe_cases(table, select_cases(table, query))


def get_sorted_boxes(shapes):
    """Return the sorted, distinct boxes of reference or case annotations and predictions."""
    return sorted(each.record["bbox"] if hasattr(each, "record") else each.bbox for each in shapes)


def get_class_name(label):
    return "all classes" if label == AGNOSTIC_LABEL else f"class {label}"


def test_outcomes_and_overlaps_match_reference(scenario):
    matching = scenario.reference.matching.filter_by_score(THRESHOLD)
    true_positives = {
        tuple(each.prediction.bbox): each for each in query_cases(scenario, outcome="tp")
    }
    assert len(true_positives) == len(matching.true_positives)
    for prediction, target in matching.true_positives.items():
        case = true_positives[tuple(prediction.record["bbox"])]
        assert case.object.bbox == target.record["bbox"]
        assert case.overlap == make_approx(scenario.reference.overlap(prediction, target))
        assert (case.image_id, case.class_) == (target.image, get_class_name(target.label))
    assert get_sorted_boxes(
        each.prediction for each in query_cases(scenario, outcome="fp")
    ) == get_sorted_boxes(matching.false_positives)
    assert get_sorted_boxes(
        each.object for each in query_cases(scenario, outcome="fn")
    ) == get_sorted_boxes(matching.list_false_negatives())
    others = [each for each in scenario.reference.predictions if each.score >= THRESHOLD]
    others = [
        each
        for each in others
        if each not in matching.true_positives and each not in matching.false_positives
    ]
    assert get_sorted_boxes(
        each.prediction for each in query_cases(scenario, outcome="ignored")
    ) == get_sorted_boxes(others)


def test_error_types_match_reference(scenario):
    matching = scenario.reference.matching.filter_by_score(THRESHOLD)
    errors = {each: scenario.reference.classify_error(each) for each in matching.false_positives}
    for kind in ("class", "location", "both", "duplicate", "background"):
        cases = query_cases(scenario, error=kind)
        expected = [each for each, (actual_kind, _) in errors.items() if actual_kind == kind]
        assert get_sorted_boxes(each.prediction for each in cases) == get_sorted_boxes(expected)
        assert all((each.overlap is None) == (kind == "background") for each in cases)
    targets = [target for _, target in errors.values()]
    untargeted = [each for each in matching.list_false_negatives() if each not in targets]
    assert get_sorted_boxes(
        each.object for each in query_cases(scenario, error="missed")
    ) == get_sorted_boxes(untargeted)


def test_class_agnostic_cases_match_confusion_matrix(scenario):
    cells = Counter()
    for case in query_cases(scenario, across_classes=True):
        actual = None if case.outcome == "fp" else case.object.class_
        predicted = None if case.outcome == "fn" else case.prediction.class_
        cells[actual, predicted] += 1
    expected = scenario.reference.compute_confusion(
        make_score_filter(dict.fromkeys(scenario.reference.labels, THRESHOLD))
    )
    assert cells == {
        tuple(None if label is None else get_class_name(label) for label in cell): count
        for cell, count in expected.items()
    }


def test_filters_and_sort_orders_match_reference(scenario):
    matching = scenario.reference.matching.filter_by_score(THRESHOLD)
    nights = [key for key, image in scenario.reference.images.items() if image["light"] == "night"]
    at_night = query_cases(scenario, outcome="tp,fn", slice="light=night")
    assert get_sorted_boxes(each.object for each in at_night) == get_sorted_boxes(
        matching.filter_by_images(nights).objects
    )
    mid_score_cases = query_cases(
        scenario, outcome="fp", min_score=0.5, max_score=0.75, sort="lowest_score"
    )
    scores = sorted(each.score for each in matching.false_positives if 0.5 <= each.score <= 0.75)
    assert [each.prediction.score for each in mid_score_cases] == scores
    overlaps = sorted(scenario.reference.overlap(*pair) for pair in matching.true_positives.items())
    assert [
        each.overlap for each in query_cases(scenario, outcome="tp", sort="loosest")
    ] == make_approx(overlaps)
    by_size = sorted(matching.objects, key=lambda each: -each.record["area"])
    largest_first = query_cases(scenario, outcome="tp,fn", sort="largest")
    assert [each.object.bbox for each in largest_first] == [each.record["bbox"] for each in by_size]
    if not scenario.reference.is_voc:
        medium = [each for each in matching.objects if 32**2 <= each.record["area"] <= 96**2]
        cases = query_cases(scenario, outcome="tp,fn", size="medium")
        assert get_sorted_boxes(each.object for each in cases) == get_sorted_boxes(medium)


def test_baseline_changes_match_reference(scenario):
    rng = random.Random(0)
    baseline_predictions = [
        each | make_shapes(jitter_box(rng, each["bbox"], 0.1)) for each in scenario.predictions
    ]

    def compute_overlaps(reference):
        true_positives = reference.matching.filter_by_score(THRESHOLD).true_positives
        return {
            tuple(true_positives[each].record["bbox"]): reference.overlap(
                each, true_positives[each]
            )
            for each in true_positives
        }

    baseline = compute_overlaps(
        BruteForce(scenario.ground_truth, baseline_predictions, scenario.options)
    )
    current = compute_overlaps(scenario.reference)
    expected = dict.fromkeys(baseline.keys() - current.keys(), "lost")
    expected |= dict.fromkeys(current.keys() - baseline.keys(), "gained")
    expected |= {box: "loosened" for box in current if baseline.get(box, 0) - current[box] >= 0.05}
    cases = query_cases(
        scenario, make_thresholded_run(scenario, baseline_predictions), baseline="earlier"
    )
    cases = [each for each in cases if each.change != "new"]
    assert {tuple(each.object.bbox): each.change for each in cases} == expected
    for case in cases:
        overlap = case.baseline and case.baseline.overlap
        assert overlap == make_approx(baseline.get(tuple(case.object.bbox)))


def test_a_run_has_no_changes_from_itself(scenario):
    assert query_cases(scenario, get_cached_run(scenario), baseline="itself") == []
