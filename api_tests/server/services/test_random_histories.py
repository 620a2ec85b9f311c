"""Test baseline selection on seeded histories against a reference implementation."""

import random
from types import SimpleNamespace

import pytest

import evalsvc
from api_tests.support.histories import BAD, GOOD, GROUND_TRUTH, MID, RULES
from api_tests.support.servers import on_both_stores

pytestmark = pytest.mark.slow

SKIP, ERROR = "skip", "error"


class CommitGraph:
    """Models a commit graph with sequential IDs, so a parent's ID is below its child's."""

    def __init__(self):
        self.parents = [[]]

    def add_commit(self, *parents):
        self.parents.append(parents)
        return len(self.parents) - 1

    def list_ancestors(self, commit):
        ancestors = set(self.parents[commit])
        for parent in self.parents[commit]:
            ancestors.update(self.list_ancestors(parent))
        return sorted(ancestors, reverse=True)


def get_last_passing_run_id(runs):
    return ([each for each in runs if not each.is_failing] or runs)[-1].id


def compute_expected_baseline(run, stored_runs, graph, with_ancestors):
    on_main = [each for each in stored_runs if each.branch == "main"]
    same_protocol = [each for each in on_main if each.protocol == run.protocol]
    series = [each for each in same_protocol if each.model == run.model]
    ancestors = graph.list_ancestors(run.commit) if with_ancestors else []

    def sort_commits_newest_first(runs):
        """Order commits by arrival, inserting a late ancestor before its first descendant."""
        order = []
        for each in [*on_main, run] if run.branch == "main" else on_main:
            if each.commit not in order:
                descendants = [
                    c for c in order if with_ancestors and each.commit in graph.list_ancestors(c)
                ]
                order.insert(
                    order.index(descendants[0]) if descendants else len(order), each.commit
                )
        return [commit for commit in order[::-1] if commit in {each.commit for each in runs}]

    def filter_by_commit(commit, runs):
        return [each for each in runs if each.commit == commit]

    def find_base_commit_runs(runs):
        commits = [run.commit, *ancestors, *sort_commits_newest_first(runs)]
        return next(
            filter_by_commit(commit, runs) for commit in commits if filter_by_commit(commit, runs)
        )

    if run.branch != "main":
        if series:
            return get_last_passing_run_id(find_base_commit_runs(series))
        if not stored_runs:
            return SKIP
        if not same_protocol or any(each.model == run.model for each in on_main):
            return ERROR
        has_one_model = len({each.model for each in find_base_commit_runs(same_protocol)}) == 1
        return (
            get_last_passing_run_id(find_base_commit_runs(same_protocol))
            if has_one_model
            else ERROR
        )

    attempts = filter_by_commit(run.commit, series)[::-1]
    passed = [each for each in attempts if each.verdict == "pass"]
    if passed and passed[0].map != run.map:
        return passed[0].id
    commits = sort_commits_newest_first([*series, run])
    seen_before = commits[commits.index(run.commit) + 1 :]
    earlier = [
        each
        for commit in ancestors + seen_before
        for each in filter_by_commit(commit, series)[::-1]
    ]
    if earlier:
        return next((each.id for each in earlier if not each.is_failing), ERROR)
    return next((each.id for each in attempts if not each.is_failing), SKIP)


def generate_jobs(rng, graph):
    """Return (branch, commit) jobs for pushes, pull requests, merges and retries.

    The jobs are in completion order, which differs slightly from their start order.
    """
    main, unmerged_commits, jobs = [0], [], []
    for _ in range(22):
        event = rng.choice(["push", "push", "propose", "propose", "merge", "retry", "weights"])
        if event == "retry" and jobs:
            branch, commit = rng.choice(jobs)
        elif event == "propose":
            branch, commit = f"pr:{len(jobs)}", graph.add_commit(rng.choice(main))
            unmerged_commits.append(commit)
        elif event == "weights":
            branch, commit = "weights", rng.choice(main)
        else:
            merged = [unmerged_commits.pop()] if event == "merge" and unmerged_commits else []
            branch, commit = "main", graph.add_commit(main[-1], *merged)
            main.append(commit)
        jobs += [(branch, commit)] * rng.choice([1, 1, 2])
    finish_times = [index + rng.uniform(0, 4) for index in range(len(jobs))]
    return [job for _, job in sorted(zip(finish_times, jobs, strict=True))]


@on_both_stores
@pytest.mark.parametrize("seed", range(8))
def test_baseline_matches_reference_implementation(client, dataset, seed):
    rng, graph, stored_runs = random.Random(seed), CommitGraph(), []
    with_ancestors = seed % 4 != 0
    for branch, commit in generate_jobs(rng, graph):
        if rng.random() < 0.1:
            annotations = rng.sample(
                GROUND_TRUTH["annotations"], len(GROUND_TRUTH["annotations"]) - 2
            )
            client.push(dataset, GROUND_TRUTH | {"annotations": annotations})
        if (
            failing_runs := [each for each in stored_runs if each.is_failing]
        ) and rng.random() < 0.15:
            accepted = rng.choice(failing_runs)
            client.accept(accepted.id, "Faster.")
            accepted.is_failing = False

        model = rng.choice(["large", "large", "large", "small", "small", None])
        protocol = rng.choice(["coco"] * 5 + ["voc"])
        run = SimpleNamespace(branch=branch, commit=commit, model=model, protocol=protocol)
        options = vars(run) | {"commit": f"c{commit}"}
        options["ancestors"] = [
            f"c{each}" for each in graph.list_ancestors(commit) if with_ancestors
        ]
        predictions = rng.choice([GOOD, GOOD, MID, BAD])
        run.map = client.evaluate(dataset, predictions, protocol=protocol).summary.map
        expected = compute_expected_baseline(run, stored_runs, graph, with_ancestors)
        try:
            client.check_gate(dataset, {"baseline": "main", "rules": RULES}, **options)
        except evalsvc.InputError:
            assert expected == ERROR, (run, stored_runs)
            continue
        run.id = client.submit(dataset, predictions, **options).id
        gate = client.gate(run.id, "main", RULES, resamples=100)
        assert (gate.baseline or SKIP) == expected, (run, stored_runs)
        run.verdict = client.run(run.id).verdict
        run.is_failing = gate.verdict == "fail"
        stored_runs.append(run)
    assert len(stored_runs) > 10
