"""End-to-end CI jobs that run the command in real git repositories."""

import json

import pytest

from api_tests.support import repositories as ci
from api_tests.support.command import require_program, run_cli
from api_tests.support.histories import BAD, GOOD, MID
from api_tests.support.servers import on_both_stores

pytestmark = [pytest.mark.slow, on_both_stores, require_program("git")]


class CiProject:
    def __init__(self, directory, service, dataset, monkeypatch):
        self.directory, self.monkeypatch, self.job_count = directory, monkeypatch, 0
        self.origin = ci.GitRepositoryFixture(directory / "origin")
        self.flags = ["--dataset", dataset, "--url", service.url, "--max-drop", "map=0.005"]

    def run_job(self, predictions, commit, variables, *flags, depth=1, baseline="main"):
        self.job_count += 1
        clone = self.origin.clone_at_commit(
            self.directory / f"job{self.job_count}", commit, depth=depth
        )
        (clone.directory / "predictions.json").write_text(json.dumps(predictions))
        ci.enter_ci_job(self.monkeypatch, clone.directory, variables)
        return run_cli("submit", "predictions.json", "--baseline", baseline, *self.flags, *flags)

    def push_commit(self, predictions, *parents, branch="main"):
        commit = self.origin.create_commits(branch, *parents)
        variables = ci.make_github_variables(self.directory, "push", commit, f"refs/heads/{branch}")
        assert self.run_job(predictions, commit, variables, baseline=branch).exit_code == 0
        return commit

    def run_pull_request(self, predictions, base, source="fix", target="main"):
        head = self.origin.create_commits("refs/pull/7/head", base)
        merge = self.origin.create_commits("refs/pull/7/merge", base, head)
        variables = ci.make_github_pull_request_variables(
            self.directory, merge, head=head, base=base, source=source, target=target
        )
        return self.run_job(predictions, merge, variables, baseline=target)


@pytest.fixture
def project(tmp_path, service, dataset, monkeypatch):
    return CiProject(tmp_path, service, dataset, monkeypatch)


@pytest.mark.parametrize("system", ["github", "gitlab", "gitlab branch", "jenkins"])
@pytest.mark.parametrize("depth", [1, None])
def test_pull_request_baseline_is_the_merge_base(project, system, depth):
    base = project.push_commit(MID)
    tip = project.push_commit(GOOD, base)
    head = project.origin.create_commits("fix", base)
    variables = {
        "github": ci.make_github_pull_request_variables(
            project.directory, head, head=head, base=tip
        ),
        "gitlab": ci.make_gitlab_merge_request_variables(head, diff_base=base),
        "gitlab branch": ci.make_gitlab_variables(head, "fix"),
        "jenkins": ci.make_jenkins_pull_request_variables(head),
    }[system]
    result = project.run_job(MID, head, variables, depth=depth)
    assert result.exit_code == 0, result.output
    assert f"branch main, commit {base[:12]}" in result.stdout


def run_shallow_job(project, head, tip):
    """GitHub reports only main's tip, and the clone shows only the head's parent."""
    variables = ci.make_github_pull_request_variables(
        project.directory, head, head=head, base=tip, commits=2
    )
    result = project.run_job(MID, head, variables, "--json")
    return json.loads(result.stdout)


def test_a_shallow_clone_finds_its_base_through_the_pull_requests_earlier_run(project):
    base = project.push_commit(MID)
    first = project.origin.create_commits("fix", base)
    project.run_job(
        MID,
        first,
        ci.make_github_pull_request_variables(project.directory, first, head=first, base=base),
    )
    gate = run_shallow_job(
        project, project.origin.create_commits("fix", first), project.push_commit(GOOD, base)
    )
    assert gate["verdict"] == "pass"
    assert base[:12] in gate["pair"]["baseline"]
    assert gate["pair"]["reason"] == "It is the run of the nearest ancestor on main."


def test_unknown_merge_base_is_reported_as_uncertain(project):
    base = project.push_commit(MID)
    tip = project.push_commit(GOOD, base)
    gate = run_shallow_job(project, project.origin.create_commits("fix", base, count=2), tip)
    assert tip[:12] in gate["pair"]["baseline"]
    assert "may be newer than this run's base" in gate["pair"]["reason"]
    assert "fetch more history" in gate["pair"]["reason"]


def test_fork_main_branch_is_not_stored_as_main(project):
    main = project.push_commit(GOOD)
    develop = project.push_commit(BAD, main, branch="develop")
    assert project.run_pull_request(BAD, develop, source="main", target="develop").exit_code == 0
    unrelated = project.origin.create_commits(
        "orphan"
    )  # so that main's newest commit is the baseline
    assert (
        project.run_job(MID, unrelated, ci.make_jenkins_pull_request_variables(unrelated)).exit_code
        == 1
    )
    assert project.run_pull_request(MID, main).exit_code == 1


@pytest.mark.parametrize("checked_out", ["main", "the pull request"])
def test_pull_request_target_is_compared_with_mains_tip(project, checked_out):
    main = project.push_commit(GOOD)
    head = project.origin.create_commits("refs/pull/7/head", main)
    variables = ci.make_github_pull_request_variables(
        project.directory, main, head=head, base=main, event="pull_request_target"
    )
    assert project.run_job(BAD, main if checked_out == "main" else head, variables).exit_code == 1
    assert project.run_pull_request(MID, main).exit_code == 1


@pytest.mark.parametrize("event", ["issue_comment", "workflow_run"])
def test_ambiguous_event_stores_no_run_on_main(project, client, dataset, event):
    main = project.push_commit(GOOD)
    head = project.origin.create_commits("refs/pull/7/head", main)
    unnamed = project.run_job(BAD, head, ci.make_github_variables(project.directory, event, main))
    assert (unnamed.exit_code, "--branch" in unnamed.stderr) == (2, True)
    named = project.run_job(
        BAD, head, ci.make_github_variables(project.directory, event, main), "--branch", "pr:7"
    )
    assert named.exit_code == 1
    assert project.run_pull_request(MID, main).exit_code == 1
    assert len(list(client.runs(dataset, branch="main"))) == 1


@pytest.mark.parametrize(
    "flags", ["--max-drop mAP=0", "--min ap:tram=0.5", "--min map@sky=red=0.5", "--baseline mian"]
)
def test_invalid_gate_request_stores_no_run(project, client, dataset, flags):
    main = project.origin.create_commits("main", project.push_commit(GOOD))
    result = project.run_job(
        BAD, main, ci.make_github_variables(project.directory, "push", main), *flags.split()
    )
    assert (result.exit_code, len(list(client.runs(dataset)))) == (2, 1)


def test_accept_and_tag_commands_change_the_verdict(project, service, client, dataset, tmp_path):
    assert project.run_pull_request(BAD, project.push_commit(GOOD)).exit_code == 1
    proposed, released = (run.id for run in client.runs(dataset))

    def run_command(*arguments):
        return run_cli(*arguments, "--url", service.url)

    assert run_command("tag", released, "v1").exit_code == 0
    assert run_command("gate", proposed, "--baseline", "v1").exit_code == 1
    assert run_command("accept", proposed, "--reason", "Twice as fast.").exit_code == 0
    accepted = run_command("gate", proposed, "--baseline", "v1", "--junit", tmp_path / "gate.xml")
    assert (accepted.exit_code, "Twice as fast." in accepted.stdout) == (0, True)
    assert "<failure" not in (tmp_path / "gate.xml").read_text()
    assert run_command("tag", released, "v1", "--delete").exit_code == 0
    assert run_command("gate", proposed, "--baseline", "v1").exit_code == 2
