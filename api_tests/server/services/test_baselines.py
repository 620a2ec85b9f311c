"""Test baseline selection on explicit run histories."""

import pytest

from api_tests.support.histories import (
    BAD,
    GOOD,
    GROUND_TRUTH,
    MID,
    RULES,
    add_box_polygons,
    capture_error,
)
from api_tests.support.servers import on_both_stores

pytestmark = on_both_stores


def get_verdict_and_baseline(gate):
    return gate.verdict, gate.baseline


def test_baseline_ignores_weaker_model_series(history):
    large = history.submit_and_gate(GOOD, "main", "a", model="large")
    history.submit_and_gate(BAD, "main", "b", model="small")
    assert get_verdict_and_baseline(history.submit_and_gate(MID, "pr:1", "c", model="large")) == (
        "fail",
        large.run,
    )


def test_baseline_ignores_stronger_model_series(history):
    small = history.submit_and_gate(BAD, "main", "a", model="small")
    history.submit_and_gate(GOOD, "main", "b", model="large")
    assert get_verdict_and_baseline(history.submit_and_gate(BAD, "pr:1", "c", model="small")) == (
        "pass",
        small.run,
    )


def test_mask_run_does_not_shadow_box_baseline(history, client):
    client.push(
        history.dataset,
        GROUND_TRUTH | {"annotations": add_box_polygons(GROUND_TRUTH["annotations"])},
    )
    boxes = history.submit_and_gate(GOOD, "main", "a")
    history.submit_and_gate(add_box_polygons(GOOD), "main", "b", iou_type="segm")
    assert get_verdict_and_baseline(history.submit_and_gate(GOOD, "pr:1", "c")) == (
        "pass",
        boxes.run,
    )


def test_retry_does_not_reorder_commits(history):
    history.submit_and_gate(BAD, "main", "a")
    newest = history.submit_and_gate(GOOD, "main", "b")
    history.submit_and_gate(BAD, "main", "a")
    assert get_verdict_and_baseline(history.submit_and_gate(MID, "pr:1", "c")) == (
        "fail",
        newest.run,
    )


def test_commit_order_persists_after_first_attempt_is_deleted(history, client):
    first = history.submit_and_gate(BAD, "main", "a")
    newest = history.submit_and_gate(GOOD, "main", "b")
    history.submit_and_gate(BAD, "main", "a")
    client.delete_run(first.run)
    assert history.submit_and_gate(MID, "pr:1", "c").baseline == newest.run


def test_baseline_is_run_at_same_commit(history):
    history.submit_and_gate(BAD, "main", "z")
    base = history.submit_and_gate(GOOD, "main", "a")
    assert get_verdict_and_baseline(history.submit_and_gate(MID, "weights", "a")) == (
        "fail",
        base.run,
    )


def test_unknown_baseline_name_is_rejected(history, client):
    client.tag(history.submit_and_gate(GOOD, "main", "a").run, "v1.0")
    error = capture_error(history.submit_and_gate, BAD, "weights", "a", baseline="mian")
    assert error.code == "missing_baseline"
    assert 'Branches: "main". Tags: "v1.0".' in error.detail


def test_pull_request_baseline_is_nearest_ancestor_on_main(history):
    base = history.submit_and_gate(MID, "main", "a")
    history.submit_and_gate(GOOD, "main", "b", "a")
    gate = history.submit_and_gate(MID, "pr:1", "d", "ca")
    assert get_verdict_and_baseline(gate) == ("pass", base.run)
    assert "nearest ancestor on main" in gate.pair.reason


def test_main_fails_until_drop_is_accepted(history, client):
    good = history.submit_and_gate(GOOD, "main", "a")
    assert get_verdict_and_baseline(history.submit_and_gate(BAD, "main", "b")) == ("fail", good.run)
    third = history.submit_and_gate(BAD, "main", "c")
    assert get_verdict_and_baseline(third) == ("fail", good.run)
    assert "skipping 1 commit that failed" in third.pair.reason
    client.accept(third.run, "A smaller backbone.")
    assert get_verdict_and_baseline(history.submit_and_gate(BAD, "main", "d")) == (
        "pass",
        third.run,
    )


def test_pull_request_baseline_may_be_failed_main_run(history):
    history.submit_and_gate(GOOD, "main", "a")
    failed = history.submit_and_gate(MID, "main", "b", "a")
    assert failed.verdict == "fail"
    assert get_verdict_and_baseline(history.submit_and_gate(MID, "pr:1", "c", "ba")) == (
        "pass",
        failed.run,
    )


def test_retry_does_not_clear_failure_on_main(history):
    good = history.submit_and_gate(GOOD, "main", "a")
    for commit in "bbcb":
        assert get_verdict_and_baseline(history.submit_and_gate(BAD, "main", commit)) == (
            "fail",
            good.run,
        )
    history.submit_run(BAD, "main", "c")  # a retry whose gate never ran
    assert get_verdict_and_baseline(history.submit_and_gate(BAD, "main", "d")) == ("fail", good.run)


def test_strict_inconclusive_run_is_skipped_as_baseline(history, client):
    good = history.submit_and_gate(GOOD, "main", "a")
    noisy = history.submit_run(GOOD[1:], "main", "b")
    assert client.gate(noisy.id, "main", strict=True).verdict == "inconclusive"
    assert history.submit_and_gate(GOOD, "main", "c").baseline == good.run


def test_only_first_run_in_series_skips_max_drop(history, client):
    rules = [{"metric": "map", "max_drop": 0}, {"metric": "map", "min": 0.1}]
    history.submit_and_gate(GOOD, "main", "a", model="large")
    first = client.gate(history.submit_run(MID, "main", "a", model="small").id, "main", rules)
    assert [check.verdict for check in first.checks] == ["skipped", "pass"]
    assert "first run on main" in first.pair.reason
    assert get_verdict_and_baseline(history.submit_and_gate(BAD, "main", "a", model="small")) == (
        "fail",
        first.run,
    )


def test_only_run_in_dataset_needs_no_baseline(history):
    assert history.submit_and_gate(GOOD, "pr:1", "a").checks[0].verdict == "skipped"
    assert capture_error(history.submit_and_gate, GOOD, "pr:2", "b").code == "missing_baseline"


def test_main_recovers_after_first_run_fails_minimum(history, client):
    rules = [*RULES, {"metric": "map", "min": 0.5}]
    runs = [
        history.submit_run(each, "main", name)
        for name, each in {"a": MID, "b": MID, "c": GOOD}.items()
    ]
    assert [client.gate(run.id, "main", rules).verdict for run in runs] == ["fail", "fail", "pass"]


def test_deleted_baseline_error_names_run_to_accept(history, client):
    good, failed = (
        history.submit_and_gate(GOOD, "main", "a"),
        history.submit_and_gate(BAD, "main", "b"),
    )
    client.delete_run(good.run)
    assert failed.run in capture_error(history.submit_and_gate, BAD, "main", "c").detail


def test_new_weights_on_main_use_baseline_at_same_commit(history):
    before = history.submit_and_gate(BAD, "main", "a")
    head = history.submit_and_gate(GOOD, "main", "b")
    retry = history.submit_and_gate(GOOD, "main", "b")
    assert head.baseline == retry.baseline == before.run
    for _ in range(2):
        assert get_verdict_and_baseline(history.submit_and_gate(MID, "main", "b")) == (
            "fail",
            retry.run,
        )


def test_new_model_falls_back_to_only_existing_model(history):
    large = history.submit_and_gate(GOOD, "main", "a", model="large")
    gate = history.submit_and_gate(MID, "pr:1", "c", model="renamed")
    assert get_verdict_and_baseline(gate) == ("fail", large.run)
    assert 'main has no run of the model "renamed"' in gate.pair.reason

    small = history.submit_and_gate(BAD, "main", "a", model="small")
    error = capture_error(history.submit_and_gate, MID, "pr:1", "c", model="renamed")
    assert (error.code, '"large", "small"' in error.detail) == ("ambiguous_baseline", True)
    cross_model_gate = history.submit_and_gate(
        MID, "pr:1", "c", model="renamed", baseline_model="small"
    )
    assert get_verdict_and_baseline(cross_model_gate) == ("pass", small.run)
    unknown = capture_error(
        history.submit_and_gate, MID, "pr:1", "c", model="large", baseline_model="smal"
    )
    assert 'the model "small" as COCO boxes' in unknown.detail


def test_run_with_different_protocol_is_not_baseline(history):
    history.submit_and_gate(GOOD, "main", "a")
    assert (
        "COCO boxes"
        in capture_error(history.submit_and_gate, GOOD, "pr:1", "b", protocol="voc").detail
    )


def test_shallow_clone_ancestors_are_extended_from_stored_runs(history):
    base = history.submit_and_gate(MID, "main", "a", model="large")
    history.submit_and_gate(GOOD, "main", "b", "a", model="small")
    history.submit_and_gate(GOOD, "main", "c", "b", model="large")
    assert history.submit_and_gate(MID, "pr:1", "d", "b", model="large").baseline == base.run


def test_descendant_commit_stored_first_is_not_baseline(history):
    base = history.submit_and_gate(MID, "main", "a")
    history.submit_and_gate(GOOD, "main", "c", "b")
    assert get_verdict_and_baseline(history.submit_and_gate(MID, "main", "b")) == ("pass", base.run)
    assert history.submit_and_gate(MID, "pr:1", "d").verdict == "fail"  # c is still the newest


def test_tag_resolves_to_one_run_per_series(history, client):
    old = history.submit_run(BAD, "main", "a", model="large")
    large = history.submit_run(GOOD, "main", "b", model="large")
    small = history.submit_run(BAD, "main", "b", model="small")
    for run in (old, large, small):
        client.tag(run.id, "v1.0")
    history.submit_run(BAD, "v1.0", "c", model="large")  # A branch cannot shadow a tag.
    assert [run.id for run in client.runs(history.dataset, tag="v1.0")] == [small.id, large.id]
    for run in (large, small):
        assert (
            history.submit_and_gate(MID, "pr:1", "d", model=run.model, baseline="v1.0").baseline
            == run.id
        )
    assert (
        '"large"'
        in capture_error(
            history.submit_and_gate, MID, "pr:1", "d", model="new", baseline="v1.0"
        ).detail
    )

    assert capture_error(client.delete_run, small.id).code == "run_is_tagged"
    client.delete_tag(small.id, "v1.0")
    assert client.run(small.id).tags == []
    assert '"v1.0"' in capture_error(client.delete_tag, large.id, "v2").detail
    for name in ("main", "a b"):
        assert capture_error(client.tag, large.id, name).code == "invalid_name"


def test_commit_hash_or_prefix_selects_baseline(history):
    base = history.submit_run(GOOD, "main", "abcdef0123")
    history.submit_run(BAD, "weights", "abcdef0123")
    history.submit_run(BAD, "main", "abcdef0456")
    history.submit_run(BAD, "abcdef01", "d")  # A branch cannot shadow a commit.
    for name in ("abcdef0123", "abcdef01"):
        assert history.submit_and_gate(MID, "pr:1", "c", baseline=name).baseline == base.id
    assert (
        capture_error(history.submit_and_gate, MID, "pr:1", "c", baseline="abcdef0").code
        == "ambiguous_baseline"
    )


@pytest.mark.parametrize("is_gated_first", [True, False])
def test_acceptance_applies_to_merge_commit(history, client, is_gated_first):
    history.submit_and_gate(GOOD, "main", "a")
    pull_request = history.submit_run(MID, "pr:1", "p", "a")
    if is_gated_first:
        assert client.gate(pull_request.id, "main", RULES).verdict == "fail"
    acceptance = client.accept(pull_request.id, "Twice as fast.").acceptance
    assert (acceptance.reason, acceptance.run) == ("Twice as fast.", pull_request.id)
    assert client.gate(pull_request.id, "main", RULES).verdict == "pass"

    history.submit_and_gate(GOOD, "main", "b", "a")
    assert history.submit_and_gate(BAD, "pr:2", "q", "ba").verdict == "fail"
    merged = history.submit_and_gate(
        sorted(MID, key=lambda each: -each["image_id"]), "main", "c", "bpa"
    )
    assert (merged.verdict, merged.acceptance) == ("pass", acceptance)
    assert "Twice as fast." in merged.message
    client.delete_run(pull_request.id)
    assert get_verdict_and_baseline(history.submit_and_gate(MID, "main", "d", "cb")) == (
        "pass",
        merged.run,
    )


def test_acceptance_does_not_apply_to_other_baseline(history, client):
    client.tag(history.submit_run(GOOD, "main", "a").id, "v1")
    history.submit_run(MID, "main", "b")
    pull_request = history.submit_and_gate(BAD, "pr:1", "p")
    client.accept(pull_request.run, "Twice as fast.")
    assert client.gate(pull_request.run, "v1", RULES).verdict == "fail"
    history.submit_run(GOOD, "main", "c")
    assert history.submit_and_gate(BAD, "main", "d").verdict == "fail"
    assert capture_error(client.accept, pull_request.run, " ").code == "invalid_option"


def test_accept_applies_to_latest_failure(history, client):
    client.tag(history.submit_run(BAD, "main", "a").id, "v1")
    history.submit_run(GOOD, "main", "b")
    pull_request = history.submit_and_gate(MID, "pr:1", "p", baseline="v1")
    assert client.gate(pull_request.run, "main").verdict == "fail"
    client.accept(pull_request.run, "Twice as fast.")
    assert history.submit_and_gate(MID, "pr:1", "p").verdict == "pass"
