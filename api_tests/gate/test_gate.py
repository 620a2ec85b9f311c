import json
import random
import re
from statistics import NormalDist
from xml.etree import ElementTree

import numpy as np
import pytest

import evalsvc
from api_tests.support.histories import GOOD, MID
from api_tests.support.histories import GROUND_TRUTH as EXAMPLE
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import drop_half_of_class, make_power_law_ground_truth, simulate_model
from benchmarks.gate_simulation import simulate_pull_request
from evalsvc.gate.bootstrap import compute_joint_margins
from evalsvc.render.gate import format_gate_junit, format_gate_markdown

DOCUMENT = make_power_law_ground_truth(0)
DOCUMENT["categories"].append({"id": 99, "name": "rare <b>|\x01"})
DOCUMENT["annotations"].append(DOCUMENT["annotations"][0] | {"id": 9999, "category_id": 99})
TRUTH = evalsvc.load_ground_truth(DOCUMENT)
OLD = simulate_model(DOCUMENT, 1)


def gate(new, *rules, **settings):
    return evalsvc.compare(TRUTH, OLD, new, list(rules) or None, resamples=200, **settings)


def verdicts(result):
    return {check.class_: check.verdict for check in result.checks}


def test_the_same_predictions_pass_with_no_noise_at_all():
    result = gate(OLD)
    assert (result.verdict, result.checks[0].interval) == ("pass", (0, 0))


def test_a_broken_class_fails_and_is_explained():
    new = drop_half_of_class(OLD, 2)
    result = gate(new, {"metric": "class_ap", "max_drop": 0.01})
    assert [name for name, verdict in verdicts(result).items() if verdict == "fail"] == ["class 2"]
    before, after = run_pycocotools(DOCUMENT, OLD), run_pycocotools(DOCUMENT, new)
    changes = result.changes
    assert changes.summary["map"].difference == after.stats[0] - before.stats[0]
    recall_lost = (before.eval["recall"] - after.eval["recall"])[0, 1, 0, 2]
    worst = changes.classes[0]
    assert (worst.name, worst.lost - worst.gained) == (
        "class 2",
        round(recall_lost * worst.objects),
    )
    assert worst.interval[0] < worst.difference < worst.interval[1] < 0
    assert changes.objects_lost == worst.lost
    assert changes.ranked_by == "class_ap of class 2"
    assert changes.worst_images[0].drop >= changes.worst_images[-1].drop > 0
    assert all(image.lost for image in changes.worst_images)


def test_failures_come_largest_first():
    new = drop_half_of_class(drop_half_of_class(drop_half_of_class(OLD, 1), 2), 2, seed=1)
    result = gate(new, {"metric": "map", "max_drop": 0}, {"metric": "class_ap", "max_drop": 0})
    largest_first = ["class_ap of class 2", "class_ap of class 1", "map"]
    assert re.findall(r"(\w+ \d AP|mAP) decreased", result.message) == [
        "class 2 AP",
        "class 1 AP",
        "mAP",
    ]
    cases = ElementTree.fromstring(format_gate_junit(result)).findall("*/*[failure]")
    assert [case.get("name").partition(":")[0] for case in cases] == largest_first


def test_a_real_drop_within_the_limit_passes():
    assert gate(drop_half_of_class(OLD, 2), {"metric": "map", "max_drop": 0.1}).verdict == "pass"
    assert (
        gate(drop_half_of_class(OLD, 2), {"metric": "ap50", "class": 2, "max_drop": 0.1}).verdict
        == "fail"
    )


def test_a_drop_that_noise_could_explain_is_inconclusive():
    assert gate([each for each in OLD if each["image_id"] != 3]).verdict == "inconclusive"


def test_a_class_with_too_few_objects_is_listed_and_never_fails():
    rare = DOCUMENT["annotations"][-1]
    old = [*OLD, {key: rare[key] for key in ("image_id", "category_id", "bbox")} | {"score": 1}]
    every = evalsvc.compare(TRUTH, old, OLD, [{"metric": "class_ap", "max_drop": 0}])
    assert (every.verdict, every.checks[-1].verdict) == ("pass", "too_few_objects")
    named = evalsvc.compare(TRUTH, old, OLD, [{"metric": "ap", "class": 99, "max_drop": 0}])
    assert named.verdict == "inconclusive"


@pytest.mark.parametrize(("object_count", "verdict"), [(9, "fail"), (3, "fail"), (2, "pass")])
def test_a_detected_class_that_is_no_longer_predicted_fails(object_count, verdict):
    rare = [
        each | {"category_id": 99, "image_id": 0} for each in DOCUMENT["annotations"][:object_count]
    ]
    document = DOCUMENT | {"annotations": DOCUMENT["annotations"][object_count:-1] + rare}
    new = [each for each in OLD if each["category_id"] != 99]
    old = new + [each | {"score": 0.9} for each in rare]
    assert (
        evalsvc.compare(document, old, new, [{"metric": "class_ap", "max_drop": 0.02}]).verdict
        == verdict
    )


@pytest.mark.parametrize("image_count", [1, 4])
@pytest.mark.parametrize("metric", ["map", "class_ap"])
def test_too_few_images_are_inconclusive_with_no_interval(image_count, metric):
    images = list(range(image_count))
    new = [each | {"bbox": [0, 0, 1, 1]} if index % 2 else each for index, each in enumerate(OLD)]
    result = gate(new, {"metric": metric, "max_drop": 0}, images=images, min_objects=1)
    assert result.verdict == "inconclusive"
    assert {each.interval for each in [*result.checks, *result.changes.summary.values()]} == {None}


@pytest.mark.parametrize("seed", range(30))
def test_adding_a_rule_changes_no_other_check(seed):
    rng = random.Random(seed)
    new = [each for each in simulate_model(DOCUMENT, rng.choice([1, 2])) if rng.random() < 0.96]
    pool = [
        {"metric": name, "max_drop": rng.choice([0, 0.02])}
        for name in ("map", "class_ap", "ap75", "ar_100")
    ]
    rules = rng.sample([*pool, {"metric": "ap50", "min": rng.random()}], 3)
    fewer, more = gate(new, *rules[:2]), gate(new, *rules)
    assert more.checks[: len(fewer.checks)] == fewer.checks
    severity = ["pass", "inconclusive", "fail"].index
    assert severity(more.verdict) >= severity(fewer.verdict)


def test_class_ap_does_not_soften_a_failure_on_public_data(public_data_directory):
    directory = public_data_directory / "coco-val2014-100"
    old = json.loads((directory / "predictions.json").read_text())
    new = [each for index, each in enumerate(old) if index % 20]
    rules = [{"metric": "map", "max_drop": 0.005}, {"metric": "class_ap", "max_drop": 0.02}]
    for count in (1, 2):
        assert evalsvc.compare(directory / "gt.json", old, new, rules[:count]).verdict == "fail"


def test_a_gate_is_false_exactly_when_the_command_exits_with_1():
    noisy = [each for each in OLD if each["image_id"] != 3]
    gates = [gate(OLD), gate(noisy), gate(noisy, strict=True), gate(drop_half_of_class(OLD, 1))]
    assert list(map(bool, gates)) == [True, True, False, False]


def test_the_verdict_names_the_drop_and_lists_only_violations():
    rules = [{"metric": "class_ap", "max_drop": 0.02}]
    failed = evalsvc.compare(EXAMPLE, GOOD, MID, rules)
    check = failed.checks[0]
    assert failed.message == (
        f"FAIL: {check.class_} AP decreased by {-check.difference:.3f} ({check.baseline:.3f} to "
        f"{check.value:.3f}), limit 0.02."
    )
    assert format_gate_markdown(failed).count("| class_ap of") == 1
    unchanged = format_gate_markdown(evalsvc.compare(EXAMPLE, GOOD, GOOD, rules))
    assert "Checks: 3 pass. max_drop is absolute" in unchanged
    assert "+0.000" not in unchanged


def test_a_rule_on_a_slice_sees_only_its_images():
    images = [
        each | {"weather": "rain" if each["id"] < 40 else "sun"} for each in DOCUMENT["images"]
    ]
    new = [each for n, each in enumerate(OLD) if each["image_id"] >= 40 or n % 2]
    rules = [{"metric": "map", "slice": {"weather": w}, "max_drop": 0} for w in ("rain", "sun")]
    rain, sun = evalsvc.compare(DOCUMENT | {"images": images}, OLD, new, rules).checks
    assert (rain.verdict, rain.title, sun.difference) == ("fail", "map where weather=rain", 0)
    assert rain.value == run_pycocotools(DOCUMENT, new, imgIds=list(range(40))).stats[0]


def test_minimums():
    value = run_pycocotools(DOCUMENT, OLD).stats[1]
    assert gate(OLD, {"metric": "ap50", "min": value}).verdict == "pass"
    assert gate(OLD, {"metric": "ap50", "min": value + 1e-6}).verdict == "fail"


def test_empty_predictions_fail_whatever_the_rules():
    assert evalsvc.compare(TRUTH, [], [], [{"metric": "map", "max_drop": 1}]).verdict == "fail"


def test_the_seed_decides_the_intervals():
    new = simulate_model(DOCUMENT, 2)
    assert gate(new) == gate(new)
    assert gate(new).checks[0].interval != gate(new, seed=1).checks[0].interval


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        ({"metric": "mAP", "min": 0}, "one of: map, ap50"),
        ({"metric": "map"}, "max_drop or min"),
        ({"metric": "map", "max_drop": 5}, "max_drop"),
        ({"metric": "map", "maxdrop": 0.1}, "maxdrop"),
        ({"metric": "ap", "class": "dog", "min": 0}, "class 1"),
        ({"metric": "ap_small", "class": 99, "min": 0}, "undefined"),
    ],
)
def test_a_rule_that_cannot_be_tested_is_an_error(rule, says):
    with pytest.raises(evalsvc.InputError, match=says):
        gate(OLD, rule)


def test_joint_margins_of_independent_normals_are_sidaks():
    spreads = np.linspace(1, 3, 20)
    draws = np.random.default_rng(0).normal(5, spreads, (40_000, 20))
    expected = spreads * NormalDist().inv_cdf((1 + 0.95 ** (1 / 20)) / 2)
    assert compute_joint_margins(draws, np.full(20, 5.0), np.full(20, 10**6)) == pytest.approx(
        expected, rel=0.02
    )


def test_a_short_simulation():
    false_alarms, caught = map(sum, zip(*map(simulate_pull_request, range(6)), strict=True))
    assert false_alarms <= 1
    assert caught >= 5


def test_markdown_and_junit():
    result = gate(drop_half_of_class(OLD, 2), {"metric": "class_ap", "max_drop": 0.01})
    suite = ElementTree.fromstring(format_gate_junit(result))[0]
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("9", "1", "1")
    assert "class 2" in suite.find("*[failure]").get("name")
    markdown = format_gate_markdown(result)
    assert "| class_ap of class 2 | fail |" in markdown
    assert "<b>" not in markdown
