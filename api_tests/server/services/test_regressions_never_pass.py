"""Test that regressions fail in edge-case histories, and the scope of acceptances."""

import random

import pytest

from api_tests.server.storage.fixtures import scenes
from api_tests.support.command import run_cli
from api_tests.support.histories import (
    BAD,
    GOOD,
    GROUND_TRUTH,
    MID,
    RULES,
    capture_error,
    jitter_boxes,
)
from api_tests.support.scenes import drop_half_of_class, make_power_law_ground_truth, simulate_model
from api_tests.support.servers import on_both_stores

pytestmark = on_both_stores


def run_gate(history, run, rules=RULES, baseline="main", **settings):
    return history.client.gate(run.id, baseline, rules, **settings)


def prune_runs(history, service, *flags):
    arguments = ["--dataset", history.dataset, "--url", service.url, "--older-than", 0, "--delete"]
    assert run_cli("prune", *arguments, *flags).exit_code == 0


def test_overlapping_jobs_all_fail(history):
    good = history.submit_and_gate(GOOD, "main", "a")
    first, second = (
        history.submit_run(BAD, "main", "b", "a"),
        history.submit_run(BAD, "main", "c", "ba"),
    )
    gates = [
        run_gate(history, second),
        run_gate(history, first),
        history.submit_and_gate(BAD, "main", "d", "cba"),
    ]
    assert [(each.verdict, each.baseline) for each in gates] == [("fail", good.run)] * 3


def test_drop_fails_after_cancelled_job(history):
    history.submit_and_gate(GOOD, "main", "a")
    history.submit_and_gate(BAD, "main", "b", "a")
    history.submit_run(BAD, "main", "c", "ba")
    assert history.submit_and_gate(BAD, "main", "d", "cba").verdict == "fail"


def test_improvement_in_cancelled_job_becomes_reference(history):
    history.submit_and_gate(BAD, "main", "a")
    improved_run = history.submit_run(GOOD, "main", "b", "a")
    history.submit_run(BAD, "main", "c", "ba")
    result = history.submit_and_gate(BAD, "main", "d", "cba")
    assert (result.verdict, result.baseline, result.reference) == (
        "fail",
        improved_run.id,
        improved_run.id,
    )


def test_first_commit_submitted_late_is_reference(history):
    history.submit_and_gate(BAD, "main", "b", "a")
    history.submit_and_gate(GOOD, "main", "a")
    assert history.submit_and_gate(BAD, "main", "c", "ba").verdict == "fail"


def test_every_gate_is_recorded_and_any_failure_counts(history, client):
    history.submit_and_gate(GOOD, "main", "a")
    run = history.submit_run(BAD, "main", "b")
    assert run_gate(history, run, [{"metric": "map", "min": 0.1}], baseline=None)
    for _ in range(2):
        assert not run_gate(history, run)
    recorded = client.gates(run.id)
    assert [each.gate.verdict for each in recorded] == ["pass", "fail"]
    assert recorded[1].request["rules"][0]["max_drop"] == 0.005
    assert client.run(run.id).verdict == "fail"
    assert history.submit_and_gate(BAD, "main", "c").verdict == "fail"


@pytest.mark.parametrize("keep_last", [0, 1])
def test_drop_fails_after_prune_between_upload_and_gate(history, service, keep_last):
    history.submit_and_gate(GOOD, "main", "a")
    run = history.submit_run(BAD, "main", "b")
    prune_runs(history, service, "--keep-last", keep_last)
    assert run_gate(history, run).verdict == "fail"


def test_small_drops_do_not_accumulate(history, client, service):
    ground_truth = make_power_law_ground_truth(0)
    client.push(history.dataset, ground_truth)
    predictions = simulate_model(ground_truth, 0)
    random.Random(0).shuffle(predictions)
    rules = [{"metric": "map", "max_drop": 0.03}]
    gates = []
    for commit in range(16):
        remaining_predictions = predictions[len(predictions) * commit // 100 :]
        gates.append(
            run_gate(
                history, history.submit_run(remaining_predictions, "main", f"c{commit}"), rules
            )
        )
        prune_runs(history, service)
    assert gates[1].verdict == "pass"
    first_failure = next(each for each in gates if not each)
    assert first_failure.baseline == first_failure.reference == gates[0].run
    assert "since commit c0, the reference run" in first_failure.message
    assert gates[-1].verdict == "fail"


def test_pull_request_is_not_compared_with_reference(history):
    history.submit_and_gate(GOOD, "main", "a")
    history.submit_and_gate(MID, "main", "b", "a")
    result = history.submit_and_gate(MID, "pr:1", "p", "ba")
    assert (result.verdict, result.reference) == ("pass", None)


def test_reference_on_unrelated_ground_truth_is_replaced(history, client):
    history.submit_and_gate(GOOD, "main", "a")
    history.submit_and_gate(GOOD, "main", "b")
    images = [each | {"width": each["width"] + 1} for each in GROUND_TRUTH["images"]]
    client.push(history.dataset, GROUND_TRUTH | {"images": images})
    resubmitted = history.submit_run(GOOD, "main", "b")
    assert history.submit_and_gate(GOOD, "main", "c").baseline == resubmitted.id
    assert history.submit_and_gate(BAD, "main", "d").verdict == "fail"


def test_scaled_scores_fail_at_submitted_threshold(history):
    scaled_scores = [each | {"score": each["score"] * 0.45} for each in GOOD]
    history.submit_run(GOOD, "main", "a", score_threshold=0.5)
    run = history.submit_run(scaled_scores, "pr:1", "p", score_threshold=0.5)
    assert not run_gate(history, run, [{"metric": "recall", "max_drop": 0.02}])
    assert [check.verdict for check in run_gate(history, run).checks] == ["pass", "fail"]
    recalibrated = history.submit_run(scaled_scores, "pr:1", "q", score_threshold=0.225)
    assert run_gate(history, recalibrated, [{"metric": "recall", "max_drop": 0}]).verdict == "pass"


@pytest.fixture
def accepted_run(history, client):
    history.submit_and_gate(GOOD, "main", "a")
    run = history.submit_run(MID, "pr:1", "p", "a")
    assert not run_gate(history, run)
    client.accept(run.id, "Twice as fast.")
    return run


@pytest.mark.parametrize("merge_ancestors", ["bpa", "ba"], ids=["merge", "squash"])
def test_acceptance_applies_to_retry_and_merge(history, accepted_run, merge_ancestors):
    history.submit_and_gate(jitter_boxes(GOOD, 1), "main", "b", "a")
    retry = history.submit_and_gate(jitter_boxes(MID, 2), "pr:1", "q", "bpa")
    merge = history.submit_and_gate(jitter_boxes(MID, 3), "main", "c", merge_ancestors)
    for result in (retry, merge):
        assert (result.verdict, result.acceptance.run) == ("pass", accepted_run.id)
        assert result.message.startswith("ACCEPTED: mAP decreased by")
    following = history.submit_and_gate(jitter_boxes(MID, 4), "main", "d", f"c{merge_ancestors}")
    assert (following.verdict, following.reference, following.acceptance) == (
        "pass",
        merge.run,
        None,
    )


def test_acceptance_does_not_apply_to_other_rule(history, client, accepted_run):
    assert not run_gate(history, accepted_run, [{"metric": "map", "min": 0.99}])
    assert client.run(accepted_run.id).acceptance is None
    assert client.accept(accepted_run.id, "The minimum is wrong.").acceptance.reason.endswith(
        "wrong."
    )
    reasons = [each.gate.acceptance.reason for each in client.gates(accepted_run.id)]
    assert reasons == ["Twice as fast.", "The minimum is wrong."]


def test_accepted_drop_passes_under_a_smaller_max_drop(history, accepted_run):
    gate = run_gate(history, accepted_run, [{"metric": "map", "max_drop": 0}])
    assert (gate.verdict, gate.acceptance.reason) == ("pass", "Twice as fast.")


def test_acceptance_excludes_larger_drop_and_other_pull_requests(history, accepted_run):
    assert history.submit_and_gate(BAD, "pr:1", "q", "pa").verdict == "fail"
    assert history.submit_and_gate(MID, "pr:2", "r", "a").verdict == "fail"
    assert history.submit_and_gate(MID, "pr:3", "s", "pa").verdict == "fail"
    assert history.submit_and_gate(BAD, "main", "b", "pa").verdict == "fail"


def test_acceptance_expires_when_main_recovers(history, accepted_run):
    assert history.submit_and_gate(MID, "main", "b", "pa").acceptance
    assert history.submit_and_gate(GOOD, "main", "c", "bpa").verdict == "pass"
    assert history.submit_and_gate(MID, "pr:1", "q", "cbpa").verdict == "fail"
    assert history.submit_and_gate(MID, "main", "d", "cbpa").verdict == "fail"


def test_accepted_minimum_is_enforced_at_accepted_value(history, client):
    rules = [{"metric": "map", "min": 0.5}]
    run = history.submit_run(MID, "main", "a")
    assert not run_gate(history, run, rules, baseline=None)
    client.accept(run.id, "A smaller backbone.")
    assert run_gate(
        history, history.submit_run(jitter_boxes(MID, 1), "main", "b"), rules, baseline=None
    )
    assert not run_gate(history, history.submit_run(BAD, "main", "c"), rules, baseline=None)


def test_accepted_keypoint_drop_excludes_swapped_keypoints(history, client):
    poses = scenes.make_pose_dataset()
    client.push(history.dataset, poses)
    exact = [
        {key: each[key] for key in ("image_id", "category_id", "keypoints", "bbox")}
        | {"score": 0.9}
        for each in poses["annotations"]
        if not each["iscrowd"]
    ]
    dropped = exact[6:]
    swapped = [
        each | {"keypoints": each["keypoints"][3:] + each["keypoints"][:3]} for each in dropped
    ]
    history.submit_and_gate(exact, "main", "a", iou_type="keypoints")
    failed = history.submit_and_gate(dropped, "pr:1", "p", iou_type="keypoints")
    assert not failed
    client.accept(failed.run, "Twice as fast.")
    assert history.submit_and_gate(dropped, "pr:1", "p", iou_type="keypoints")
    assert not history.submit_and_gate(swapped, "pr:1", "q", iou_type="keypoints")


def test_misinterpreted_baseline_is_rejected_until_resubmitted(history):
    history.submit_run(GOOD, "main", "a", frame="letterbox:320x320")
    error = capture_error(history.submit_and_gate, BAD, "pr:1", "p")
    assert (error.code, "frame=original" in error.detail) == ("misread_baseline", True)
    history.submit_run(GOOD, "main", "a")
    assert history.submit_and_gate(BAD, "pr:1", "p").verdict == "fail"


def test_covering_fewer_images_fails(history):
    history.submit_run(GOOD, "main", "a", images="predicted")
    quarter = [each for each in GOOD if each["image_id"] % 4 == 0]
    result = history.submit_and_gate(quarter, "pr:1", "p", images="predicted")
    assert result.verdict == "fail"
    assert "images_missing" in [finding.code for finding in result.findings]


@pytest.mark.parametrize("name", ["abcdef0123", "abcdef0"])
def test_commit_resolves_to_protected_branch_run(history, name):
    history.submit_run(BAD, "experiment", "abcdef0123")
    on_main = history.submit_run(GOOD, "main", "abcdef0123")
    for commit in ("abcdef0123-dirty", "abcdef0123-local", "abcdef0", "abcdef0999"):
        history.submit_run(BAD, "experiment", commit)
    result = history.submit_and_gate(MID, "pr:1", "p", baseline=name)
    assert (result.verdict, result.baseline) == ("fail", on_main.id)


def test_exact_commit_is_never_ambiguous(history):
    exact = history.submit_run(GOOD, "experiment", "abcdef0123")
    for suffix in ("-dirty", "-local"):
        history.submit_run(BAD, "experiment", f"abcdef0123{suffix}")
    assert history.submit_and_gate(MID, "pr:1", "p", baseline="abcdef0123").baseline == exact.id


def test_scoring_mismatch_error_names_option_and_fix(history):
    history.submit_and_gate(GOOD, "main", "a")
    detail = capture_error(
        history.submit_and_gate, GOOD, "pr:1", "p", max_detections=[1, 10, 300]
    ).detail
    assert "max_detections is [1, 10, 300] in this run and [1, 10, 100] in the baseline" in detail
    assert "submit the baseline's predictions with the same options" in detail
    history.submit_run(GOOD, "main", "a", max_detections=[1, 10, 300])
    assert not history.submit_and_gate(
        drop_half_of_class(GOOD, 1), "pr:1", "p", max_detections=[1, 10, 300]
    )


def test_run_with_gate_error_is_not_baseline(history, client):
    history.submit_and_gate(GOOD, "main", "a")
    bus = GROUND_TRUTH["annotations"][0] | {"id": 9999, "category_id": 9}
    categories = [*GROUND_TRUTH["categories"], {"id": 9, "name": "bus"}]
    client.push(
        history.dataset,
        GROUND_TRUTH
        | {"categories": categories, "annotations": [*GROUND_TRUTH["annotations"], bus]},
    )
    rules = [*RULES, {"metric": "ap", "class": "bus", "max_drop": 0.05}]
    for commit in "bc":
        assert (
            capture_error(run_gate, history, history.submit_run(BAD, "main", commit), rules).code
            == "invalid_rule"
        )
    history.submit_run(GOOD, "main", "d")
    assert not run_gate(history, history.submit_run(BAD, "main", "e"), rules)


def test_accepting_a_minimum_does_not_accept_a_drop(history, client):
    history.submit_and_gate(GOOD, "main", "a")
    run = history.submit_run(BAD, "main", "b")
    assert not run_gate(history, run, [{"metric": "ap50", "min": 0.9}], baseline=None)
    client.accept(run.id, "The minimum is too high.")
    assert history.submit_and_gate(BAD, "main", "c").verdict == "fail"


def test_inherited_minimum_keeps_reference_and_persists_after_cancelled_job(history, client):
    rules = [*RULES, {"metric": "map", "min": 0.99}]
    first = history.submit_run(GOOD, "main", "a")
    run_gate(history, first, rules)
    client.accept(first.id, "Not there yet.")
    assert run_gate(history, history.submit_run(GOOD, "main", "b"), rules)
    history.submit_run(GOOD, "main", "c")
    result = run_gate(history, history.submit_run(GOOD, "main", "d"), rules)
    assert (result.verdict, result.reference) == ("pass", first.id)


def test_unmerged_acceptance_excludes_other_drops_on_main(history, accepted_run):
    other_class = drop_half_of_class(GOOD, 2, seed=1)
    assert history.submit_and_gate(other_class, "main", "b", "a").verdict == "fail"
    assert history.submit_and_gate(MID, "pr:2", "r", "a").verdict == "fail"
    assert history.submit_and_gate(MID, "main", "c", "rba").verdict == "fail"


def test_accepted_value_fails_after_main_improves(history, client):
    history.submit_and_gate(MID, "main", "a")
    client.accept(history.submit_and_gate(BAD, "pr:1", "p", "a").run, "Twice as fast.")
    history.submit_and_gate(GOOD, "main", "b", "a")
    assert history.submit_and_gate(BAD, "pr:1", "q", "bpa").verdict == "fail"


def test_class_drop_fails_after_cancelled_second_gate(history):
    class_rules = [{"metric": "class_ap", "max_drop": 0.02}]
    history.submit_and_gate(drop_half_of_class(drop_half_of_class(GOOD, 2), 3), "main", "a")
    assert history.submit_and_gate(MID, "main", "b").verdict == "pass"
    assert not run_gate(history, history.submit_run(MID, "main", "c"), class_rules)


def test_failed_rerun_is_not_baseline_for_its_commit(history):
    good = history.submit_and_gate(GOOD, "main", "abcdef0")
    assert not history.submit_and_gate(BAD, "main", "abcdef0")
    assert history.submit_and_gate(MID, "pr:1", "abcdef0").baseline == good.run
    assert history.submit_and_gate(MID, "pr:1", "p", baseline="abcdef0").baseline == good.run


def test_late_ungated_run_updates_reference(history):
    history.submit_and_gate(BAD, "main", "a")
    history.submit_and_gate(BAD, "main", "c", "ba")
    history.submit_run(GOOD, "main", "b", "a")
    assert history.submit_and_gate(BAD, "main", "d", "cba").verdict == "fail"


def test_prune_keeps_baseline_of_ungated_run(history, service):
    history.submit_and_gate(BAD, "main", "a")
    history.submit_run(GOOD[1:], "main", "b")
    run = history.submit_run(MID, "main", "c")
    for commit in "de":
        history.submit_run(GOOD, "main", commit)
    prune_runs(history, service, "--keep-last", 3)
    assert not run_gate(history, run)


def test_run_without_threshold_inherits_baseline_threshold(history):
    history.submit_run(GOOD, "main", "a", score_threshold=0.5)
    assert not history.submit_and_gate(
        [each | {"score": each["score"] * 0.45} for each in GOOD], "pr:1", "p"
    )
