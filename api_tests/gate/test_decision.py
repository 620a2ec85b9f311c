"""Invariants of the gate under random interleavings of submit, gate, cancel, accept and prune."""

import random

import pytest

from api_tests.support.histories import BAD, GOOD, GROUND_TRUTH, MID, RULES, jitter_boxes
from api_tests.support.stores import LocalHistory
from evalsvc.client.pruning import select_expired_runs
from evalsvc.schemas.runs import RunFilter
from evalsvc.server.services import runs
from evalsvc.server.services.gating import pairs, verdicts

MODELS = [BAD, MID, GOOD]  # Indexed by quality level, each significantly below the next.


def prune_runs(store, keep_last):
    """Delete what `evalsvc prune` would, and return the ids."""
    stored_runs = runs.describe_run_rows(
        store, "val", store.runs.list_newest_runs("val", RunFilter(), 1000)
    )
    deleted = set(select_expired_runs(stored_runs, 0, keep_last, [])) - set(
        pairs.find_required_runs(store, "val")
    )
    for run_id in deleted:
        runs.delete_run(store, run_id)
    return deleted


@pytest.mark.parametrize("seed", range(40))
def test_no_run_below_the_accepted_level_passes_on_main(tmp_path, seed):
    """The required level is the maximum since the last accepted drop, including ungated runs."""
    rng = random.Random(seed)
    history = LocalHistory(tmp_path, GROUND_TRUTH)
    levels = []  # by commit
    accepted_commits = set()
    pending = {}  # the commit of each run whose job has not yet reached its gate
    failed = {}
    gate_count = 0

    def submit_commit(commit):
        ancestors = [f"c{each}" for each in reversed(range(commit))] if seed % 2 else []
        predictions = jitter_boxes(MODELS[levels[commit]], rng.random())
        pending[history.submit_run(predictions, "main", f"c{commit}", ancestors)] = commit

    for _ in range(40):
        [event] = rng.choices(
            ["push", "retry", "gate", "cancel", "accept", "prune"], [6, 1, 6, 1, 1, 2]
        )
        if event == "push" or not levels:
            levels.append(rng.randrange(len(MODELS)))
            submit_commit(len(levels) - 1)
        elif event == "retry":
            submit_commit(len(levels) - 1)
        elif event == "cancel" and pending:
            del pending[rng.choice(list(pending))]
        elif event == "accept" and failed:
            run_id = rng.choice(list(failed))
            verdicts.accept_run(history.store, run_id, "Faster.")
            accepted_commits.add(failed.pop(run_id))
        elif event == "prune":
            deleted = prune_runs(history.store, keep_last=rng.randrange(2))
            pending = {key: value for key, value in pending.items() if key not in deleted}
            failed = {key: value for key, value in failed.items() if key not in deleted}
        elif event == "gate" and pending:
            run_id = rng.choice(list(pending))
            commit = pending.pop(run_id)
            gate = history.gate_run(run_id, RULES, resamples=100)
            start = max((each for each in accepted_commits if each <= commit), default=0)
            if gate.acceptance:
                assert any(levels[each] <= levels[commit] for each in accepted_commits)
                accepted_commits.add(commit)
            else:
                assert bool(gate) == (levels[commit] >= max(levels[start : commit + 1])), (
                    gate.message
                )
            if not gate:
                failed[run_id] = commit
            gate_count += 1
    assert gate_count > 3
