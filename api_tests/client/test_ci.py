"""The branch, the commit and the ancestors are found in real repositories, under each CI system."""

import random
from types import SimpleNamespace

import pytest

from api_tests.support.command import require_program
from api_tests.support.repositories import (
    GitRepositoryFixture,
    enter_ci_job,
    make_github_merge_group_variables,
    make_github_pull_request_variables,
    make_github_variables,
    make_gitlab_merge_request_variables,
    make_gitlab_variables,
    make_jenkins_pull_request_variables,
    make_jenkins_variables,
)
from evalsvc.client.ci import find_checkout
from evalsvc.errors import InputError

pytestmark = require_program("git")


@pytest.fixture
def origin(tmp_path):
    return GitRepositoryFixture(tmp_path / "origin")


@pytest.fixture
def commits(origin):
    """Main is root, cut, later, tip. The branch `fix` forks at cut, with first and head."""
    root = origin.create_commits("main")
    cut = origin.create_commits("main", root)
    later = origin.create_commits("main", cut)
    tip = origin.create_commits("main", later)
    first = origin.create_commits("fix", cut)
    head = origin.create_commits("fix", first)
    merge = origin.create_commits("refs/pull/7/merge", tip, head)
    return SimpleNamespace(
        root=root, cut=cut, later=later, tip=tip, first=first, head=head, merge=merge
    )


@pytest.fixture
def checkout_finder(origin, tmp_path_factory, monkeypatch):
    def find_in_job(variables, checked_out=None, depth=None, **overrides):
        directory = tmp_path_factory.mktemp("job")
        if checked_out:
            directory = origin.clone_at_commit(
                directory / "clone", checked_out, depth=depth
            ).directory
        enter_ci_job(monkeypatch, directory, variables)
        return find_checkout(**overrides)

    return find_in_job


def test_checkout_is_detected_outside_ci(origin, commits, checkout_finder, monkeypatch):
    assert checkout_finder({}) == (None, None, [])
    assert checkout_finder({}, commits.head) == (
        None,
        commits.head,
        [commits.first, commits.cut, commits.root],
    )
    enter_ci_job(monkeypatch, origin.directory, {"BRANCH_NAME": "not Jenkins"})
    assert find_checkout() == ("main", commits.tip, [commits.later, commits.cut, commits.root])


@pytest.mark.parametrize(
    "variables",
    [
        {"CI": "woodpecker", "CI_COMMIT_SHA": "a" * 40, "CI_COMMIT_BRANCH": "main"},
        {"CI": "true"},
        {"TF_BUILD": "True"},
    ],
    ids=str,
)
def test_an_unknown_ci_system_must_name_the_branch(variables, origin, commits, monkeypatch):
    enter_ci_job(monkeypatch, origin.directory, variables)
    with pytest.raises(InputError, match="branch=pr:NAME"):
        find_checkout()
    assert find_checkout("pr:7")[:2] == ("pr:7", commits.tip)


def test_empty_repository_has_no_commit(origin, monkeypatch):
    enter_ci_job(monkeypatch, origin.directory, {})
    assert find_checkout() == ("main", None, [])


def test_explicit_values_override_detection(commits, checkout_finder, tmp_path):
    job = make_github_variables(tmp_path, "push", commits.tip, payload={"before": commits.later})
    assert checkout_finder(job, commits.tip, branch="x", commit=commits.cut[:9]) == (
        "x",
        commits.cut[:9],
        [commits.root],
    )
    assert checkout_finder(job, commits.tip, branch="", commit="") == (None, None, [])
    for unknown in ("a", "--all", "f" * 40, "a\0b", "main..fix"):
        assert checkout_finder(job, commits.tip, commit=unknown) == ("main", unknown, [])


def test_explicit_source_branch_gets_pull_request_prefix(commits, checkout_finder, tmp_path):
    job = make_github_pull_request_variables(
        tmp_path, commits.merge, head=commits.head, base=commits.tip, source="main"
    )
    assert checkout_finder(job).branch == checkout_finder(job, branch="main").branch == "pr:main"
    assert checkout_finder(job, branch="other").branch == "other"
    assert checkout_finder(job, branch="main", commit=commits.tip).branch == "main"


@pytest.mark.parametrize("event", ["push", "workflow_dispatch", "schedule", "release", "create"])
def test_github_branches_and_tags(event, commits, checkout_finder, tmp_path):
    job = make_github_variables(tmp_path, event, commits.tip, "refs/heads/release/1")
    assert checkout_finder(job, commits.tip, depth=1) == ("release/1", commits.tip, [commits.later])
    assert checkout_finder(
        make_github_variables(tmp_path, event, commits.tip, "refs/tags/main")
    ) == ("tag:main", commits.tip, [])


def test_push_event_reports_the_previous_commit(commits, checkout_finder, tmp_path):
    def make_push_job(**payload):
        return make_github_variables(tmp_path, "push", commits.tip, payload=payload)

    assert checkout_finder(make_push_job(before=commits.root), commits.tip, depth=1).ancestors == [
        commits.later,
        commits.root,
    ]
    assert checkout_finder(make_push_job(before=commits.root)).ancestors == [commits.root]
    assert checkout_finder(make_push_job(before="0" * 40)).ancestors == []
    assert checkout_finder(make_push_job(before=commits.head, forced=True)).ancestors == []


def test_gitlab_previous_commit_requires_a_protected_branch(commits, checkout_finder):
    def make_push_job(before, protected):
        return make_gitlab_variables(
            commits.tip, CI_COMMIT_BEFORE_SHA=before, CI_COMMIT_REF_PROTECTED=protected
        )

    assert checkout_finder(make_push_job(commits.root, "true")) == (
        "main",
        commits.tip,
        [commits.root],
    )
    assert (
        commits.head
        not in checkout_finder(make_push_job(commits.head, "true"), commits.tip).ancestors
    )
    assert checkout_finder(
        make_push_job(commits.head, "false"), commits.tip, depth=1
    ).ancestors == [commits.later]


@pytest.mark.parametrize(
    "event", ["pull_request", "pull_request_review", "pull_request_review_comment"]
)
def test_github_pull_request(event, commits, checkout_finder, tmp_path):
    job = make_github_pull_request_variables(
        tmp_path, commits.merge, head=commits.head, base=commits.later, event=event
    )
    assert checkout_finder(job) == ("pr:fix", commits.merge, [commits.later])
    assert checkout_finder(job, commits.merge, depth=1) == (
        "pr:fix",
        commits.merge,
        [commits.tip, commits.head],
    )
    assert checkout_finder(job, commits.merge, depth=2).ancestors == [
        commits.head,
        commits.tip,
        commits.later,
        commits.first,
    ]
    assert checkout_finder(job, commits.merge).ancestors == [
        commits.head,
        commits.first,
        commits.tip,
        commits.later,
        commits.cut,
        commits.root,
    ]


@pytest.mark.parametrize("event", ["pull_request", "pull_request_target"])
def test_advanced_base_is_not_an_ancestor_of_the_head(event, commits, checkout_finder, tmp_path):
    sha = commits.merge if event == "pull_request" else commits.tip
    job = make_github_pull_request_variables(
        tmp_path, sha, head=commits.head, base=commits.tip, event=event, commits=2
    )
    assert checkout_finder(job, commits.head) == (
        "pr:fix",
        commits.head,
        [commits.first, commits.cut, commits.root],
    )
    assert checkout_finder(job, commits.head, depth=2).ancestors == [commits.first, commits.cut]
    assert checkout_finder(job, commits.head, depth=1).ancestors == [commits.first]


def test_pull_request_target_is_never_the_base(commits, checkout_finder, tmp_path):
    job = make_github_pull_request_variables(
        tmp_path, commits.tip, head=commits.head, base=commits.tip, event="pull_request_target"
    )
    assert (
        checkout_finder(job)
        == checkout_finder(job, commits.tip, depth=1)
        == ("pr:fix", commits.head, [])
    )


def test_merge_queue_is_detected_as_pull_request(commits, checkout_finder, tmp_path):
    job = make_github_merge_group_variables(tmp_path, commits.merge, base=commits.tip)
    assert checkout_finder(job) == ("pr:7", commits.merge, [commits.tip])
    assert checkout_finder(job, commits.merge, depth=1).ancestors == [commits.tip, commits.head]
    assert (
        checkout_finder(
            make_github_variables(tmp_path, "push", commits.merge, job["GITHUB_REF"])
        ).branch
        == "pr:7"
    )


@pytest.mark.parametrize("content", [None, "", "[]", '{"pull_request": null}'])
def test_missing_or_invalid_event_file_is_ignored(content, checkout_finder, tmp_path):
    job = make_github_variables(tmp_path, "pull_request_review", "m", "refs/pull/7/merge")
    (tmp_path / "event.json").unlink()
    if content is not None:
        (tmp_path / "event.json").write_text(content)
    assert checkout_finder(job) == ("pr:7", "m", [])


@pytest.mark.parametrize(
    "event", ["issue_comment", "workflow_run", "repository_dispatch", "deployment", "a_new_one"]
)
def test_ambiguous_event_requires_branch(event, commits, checkout_finder, tmp_path):
    job = make_github_variables(tmp_path, event, commits.tip)
    for checked_out in (None, commits.tip, commits.head):
        with pytest.raises(InputError, match=f"{event}.*branch=pr:NAME") as raised:
            checkout_finder(job, checked_out)
        assert raised.value.code == "missing_branch"
    assert checkout_finder(job, commits.head, depth=1, branch="pr:fix") == (
        "pr:fix",
        commits.head,
        [commits.first],
    )


def test_mismatched_checkout_requires_branch(commits, checkout_finder, tmp_path):
    dispatched = make_github_variables(tmp_path, "workflow_dispatch", commits.tip)
    for job in (
        dispatched,
        make_gitlab_variables(commits.tip),
        make_jenkins_variables(commits.tip, BRANCH_NAME="main"),
    ):
        with pytest.raises(InputError, match=f"{commits.head[:12]} is checked out.*branch=pr:NAME"):
            checkout_finder(job, commits.head, depth=1)
        assert checkout_finder(job, commits.head, depth=1, branch="fix") == (
            "fix",
            commits.head,
            [commits.first],
        )


def test_gitlab_tags_and_merge_requests_are_detected(commits, checkout_finder):
    assert (
        checkout_finder(make_gitlab_variables(commits.tip, "main", CI_COMMIT_TAG="main")).branch
        == "tag:main"
    )
    detached = make_gitlab_merge_request_variables(
        commits.head, diff_base=commits.cut, source="main"
    )
    assert checkout_finder(detached) == ("pr:main", commits.head, [commits.cut])
    assert checkout_finder(detached, commits.head, depth=1).ancestors == [
        commits.first,
        commits.cut,
    ]
    merged = make_gitlab_merge_request_variables(
        commits.merge, diff_base=commits.cut, head=commits.head, base=commits.tip
    )
    assert checkout_finder(merged) == ("pr:fix", commits.merge, [commits.tip])
    assert checkout_finder(merged, commits.merge, depth=1).ancestors == [commits.tip, commits.head]
    assert checkout_finder(merged, commits.head, depth=1).ancestors == [commits.first, commits.cut]
    assert (
        checkout_finder(make_gitlab_variables(commits.merge, "refs/merge-requests/7/train")).branch
        == "pr:7"
    )


def test_gitlab_external_pull_request(commits, checkout_finder):
    job = make_gitlab_variables(commits.head, "fix") | {
        "CI_EXTERNAL_PULL_REQUEST_IID": "7",
        "CI_EXTERNAL_PULL_REQUEST_SOURCE_BRANCH_NAME": "fix",
        "CI_EXTERNAL_PULL_REQUEST_SOURCE_BRANCH_SHA": commits.head,
        "CI_EXTERNAL_PULL_REQUEST_TARGET_BRANCH_NAME": "main",
        "CI_EXTERNAL_PULL_REQUEST_TARGET_BRANCH_SHA": commits.tip,
    }
    assert checkout_finder(job) == ("pr:fix", commits.head, [])
    assert checkout_finder(job, commits.head).ancestors == [
        commits.first,
        commits.cut,
        commits.root,
    ]


@pytest.mark.parametrize(
    ("variables", "branch"),
    [
        ({"BRANCH_NAME": "origin/x", "GIT_BRANCH": "origin/x"}, "origin/x"),
        ({"BRANCH_NAME": "main", "TAG_NAME": "main"}, "tag:main"),
        ({"BRANCH_NAME": "PR-7", "CHANGE_ID": "7"}, "pr:7"),
        ({"BRANCH_NAME": "PR-7", "CHANGE_ID": "7", "CHANGE_BRANCH": "main"}, "pr:main"),
        ({"GIT_BRANCH": "origin/release/1"}, "release/1"),
        ({"GIT_BRANCH": "refs/remotes/upstream/main"}, "main"),
        ({"GIT_BRANCH": "refs/tags/main"}, "tag:main"),
        ({"GIT_BRANCH": "origin/tags/main"}, "tag:main"),
        ({"GIT_BRANCH": "origin/pr/7/merge"}, "pr:7"),
        ({"GIT_BRANCH": "main", "ghprbPullId": "7", "ghprbSourceBranch": "main"}, "pr:main"),
        ({"gitlabMergeRequestId": "7", "gitlabSourceBranch": "main"}, "pr:main"),
    ],
)
@pytest.mark.sweep
def test_jenkins_branch_is_detected(variables, branch, commits, checkout_finder):
    assert checkout_finder(
        make_jenkins_variables(commits.head, **variables), commits.head, depth=1
    ) == (branch, commits.head, [commits.first])


def test_ci_variables_are_used_without_git(commits, checkout_finder, tmp_path):
    job = make_github_pull_request_variables(
        tmp_path, commits.merge, head=commits.head, base=commits.tip
    )
    assert checkout_finder(job | {"PATH": str(tmp_path)}, commits.merge) == (
        "pr:fix",
        commits.merge,
        [commits.tip],
    )


def test_ownership_check_is_skipped_only_in_the_workspace(origin, commits, tmp_path, monkeypatch):
    (origin.directory / "models").mkdir()
    job = make_gitlab_variables(commits.tip) | {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"}
    enter_ci_job(monkeypatch, origin.directory / "models", job | {"CI_PROJECT_DIR": str(tmp_path)})
    assert find_checkout().ancestors == [commits.later, commits.cut, commits.root]
    monkeypatch.setenv("CI_PROJECT_DIR", str(tmp_path / "elsewhere"))
    assert find_checkout() == ("main", commits.tip, [])


def test_partial_clone_fetches_no_objects(origin, commits, tmp_path, monkeypatch):
    origin.run_git("config", "uploadpack.allowFilter", "true")
    clone = origin.clone_at_commit(tmp_path / "clone", commits.head, depth=1)
    clone.run_git("config", "remote.origin.promisor", "true")
    clone.run_git("config", "remote.origin.partialCloneFilter", "blob:none")
    before = sorted(clone.directory.rglob("*"))
    enter_ci_job(
        monkeypatch,
        clone.directory,
        make_gitlab_merge_request_variables(commits.head, diff_base=commits.cut),
    )
    assert find_checkout().ancestors == [commits.first, commits.cut]
    assert sorted(clone.directory.rglob("*")) == before


def test_a_long_pull_request_keeps_its_base(origin, checkout_finder, tmp_path):
    cut = origin.create_commits("main", count=200)
    tip = origin.create_commits("main", cut, count=3)
    head = origin.create_commits("fix", cut, count=300)
    merge = origin.create_commits("refs/pull/7/merge", tip, head)
    on_github = make_github_pull_request_variables(
        tmp_path, merge, head=head, base=cut, commits=300
    )
    advanced_base = on_github | {"GITHUB_EVENT_PATH": str(tmp_path / "moved" / "event.json")}
    (tmp_path / "moved").mkdir()
    make_github_pull_request_variables(tmp_path / "moved", merge, head=head, base=tip, commits=300)
    on_main = origin.run_git("rev-list", "main").split()

    for actual, nearest in [
        (checkout_finder(on_github, merge), tip),
        (checkout_finder(on_github, merge, depth=150), tip),
        (checkout_finder(advanced_base, head), cut),
        (checkout_finder(advanced_base, head, depth=400), cut),
        (
            checkout_finder(
                make_gitlab_merge_request_variables(head, diff_base=cut), head, depth=150
            ),
            cut,
        ),
        (checkout_finder(make_jenkins_pull_request_variables(head), head), cut),
        (checkout_finder(make_gitlab_variables(head, "fix"), head), cut),
        (checkout_finder({}, head), cut),
    ]:
        assert len(actual.ancestors) == 100
        assert next(each for each in actual.ancestors if each in on_main) == nearest
    assert set(checkout_finder(advanced_base, head, depth=150).ancestors).isdisjoint(on_main)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.sweep
def test_ancestors_of_random_histories(seed, origin, checkout_finder):
    rng = random.Random(seed)
    ancestors_by_commit = {origin.create_commits("main"): set()}
    for _ in range(25):
        recent = list(ancestors_by_commit)[-5:]
        parents = rng.sample(recent, min(rng.randint(1, 3), len(recent)))
        origin.clock += rng.randint(-10_000, 10_000)  # committers' clocks disagree
        commit = origin.create_commits("main", *parents)
        ancestors_by_commit[commit] = set(parents).union(
            *(ancestors_by_commit[each] for each in parents)
        )

    actual = checkout_finder({}, commit).ancestors
    assert sorted(actual) == sorted(ancestors_by_commit[commit])
    for index, each in enumerate(actual):
        assert ancestors_by_commit[each].isdisjoint(actual[:index])
    assert checkout_finder({}, commit, depth=1).ancestors == parents
    assert (
        set(parents)
        <= set(checkout_finder({}, commit, depth=3).ancestors)
        <= ancestors_by_commit[commit]
    )
