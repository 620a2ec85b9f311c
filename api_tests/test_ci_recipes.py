"""The commands in docs/ci.md pass a good model, and exit non-zero on a regression or an error."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import evalsvc
from api_tests.support import repositories
from api_tests.support.command import require_program
from api_tests.support.paths import ROOT
from api_tests.support.scenes import convert_box_format, drop_half_of_class, load_example
from api_tests.support.service import Service, to_bytes

pytestmark = [pytest.mark.slow, require_program("curl"), require_program("git")]

GROUND_TRUTH, GOOD = load_example()
BAD = drop_half_of_class(GOOD, 1)
INVALID = convert_box_format("xyxy", GOOD, GROUND_TRUTH["images"])[0]
CI_MANUAL = (ROOT / "docs" / "ci.md").read_text()


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", CI_MANUAL, re.DOTALL)


def get_step_script(workflow, name):
    [step] = [each for each in workflow["jobs"]["gate"]["steps"] if each.get("name") == name]
    return step["run"]


GITHUB, _, FORK, GITLAB = map(yaml.safe_load, find_code_blocks("yaml"))
RECIPES = {
    "GitHub": get_step_script(GITHUB, "Gate"),
    "GitLab": "\n".join(GITLAB["gate"]["script"][-2:]),
    "Jenkins": re.findall(r"sh '(.*)'", find_code_blocks("groovy")[0])[-1],
    "curl": find_code_blocks("sh")[-1],
}

SUBMIT = "evalsvc submit predictions.json --dataset val --baseline main --max-drop map=0.005"
CURL_SCRIPT_V0_1_0 = r"""
set -e
send() {
  curl -sS --fail-with-body -H "Authorization: Bearer $EVALSVC_TOKEN" -o reply.txt "$@" ||
    { cat reply.txt >&2; exit 2; }
}
run=$(send -X POST -T "$PREDICTIONS" -w '%header{location}' "$EVALSVC_URL/v1/datasets/val/runs" \
  --url-query "branch=$BRANCH" --url-query "commit=$COMMIT")
verdict=$(send -H 'Accept: text/markdown' -w '%header{evalsvc-verdict}' "$EVALSVC_URL$run/gate" \
  -d '{"baseline": "main", "rules": [{"metric": "map", "max_drop": 0.005}]}')
cat reply.txt
[ "$verdict" = pass ] || [ "$verdict" = inconclusive ]
"""
RECIPES_V0_1_0 = {
    "GitHub": (
        f'{SUBMIT} --max-drop class_ap=0.02 --markdown "$GITHUB_STEP_SUMMARY"',
        "GITHUB_REF_NAME",
        "GITHUB_SHA",
    ),
    "GitLab": (f"{SUBMIT} --junit gate.xml", "CI_COMMIT_REF_NAME", "CI_COMMIT_SHA"),
    "curl": (CURL_SCRIPT_V0_1_0, "BRANCH", "COMMIT"),
}


@pytest.fixture
def script_runner(service, dataset, tmp_path):
    """Return a function that runs a CI script, with `tmp_path` as the temporary directory."""

    def run_script(script, directory, variables):
        env = repositories.remove_ci_variables(service.env) | {
            "PATH": os.pathsep.join(
                [str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]
            ),
            "EVALSVC_URL": service.url,
            "PREDICTIONS": "predictions.json",
            "RUNNER_TEMP": str(tmp_path),
        }
        command = ["bash", "-ec", re.sub(r"\bval\b", dataset, script)]
        return subprocess.run(command, cwd=directory, env=env | variables).returncode

    return run_script


@pytest.fixture
def origin(tmp_path):
    return repositories.GitRepositoryFixture(tmp_path / "origin")


def build_job_variables(name, directory, commit, base):
    """Return the environment of a job on main or, with `base`, of a pull request job.

    The pull request's source branch is also named main.
    """
    if name == "GitHub" and base:
        return repositories.make_github_pull_request_variables(
            directory, commit, head=commit, base=base, source="main"
        )
    if name == "GitHub":
        return repositories.make_github_variables(directory, "push", commit)
    if name == "GitLab" and base:
        return repositories.make_gitlab_merge_request_variables(
            commit, diff_base=base, source="main"
        )
    if name == "GitLab":
        return repositories.make_gitlab_variables(commit)
    if name == "Jenkins" and base:
        return repositories.make_jenkins_pull_request_variables(commit, source="main")
    if name == "Jenkins":
        return repositories.make_jenkins_variables(commit, BRANCH_NAME="main")
    return {"BRANCH": "pr:main" if base else "main", "COMMIT": commit}


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_exit_codes(name, script_runner, origin, client, dataset, tmp_path):
    def run_job(predictions, commit, base=None):
        directory = origin.clone_at_commit(tmp_path / commit, commit, depth=100).directory
        (directory / "predictions.json").write_bytes(to_bytes(predictions))
        return script_runner(
            RECIPES[name], directory, build_job_variables(name, tmp_path, commit, base)
        )

    old_commit = origin.create_commits("main")
    new_commit = origin.create_commits("main", old_commit)
    assert run_job(BAD, old_commit) == run_job(GOOD, new_commit) == 0
    assert run_job(BAD, origin.create_commits("worse", new_commit), base=new_commit) == 1
    assert run_job(INVALID, origin.create_commits("refused", new_commit), base=new_commit) > 1
    assert [each.commit for each in client.runs(dataset, branch="main")] == [new_commit, old_commit]
    assert run_job(BAD, origin.create_commits("cut-earlier", old_commit), base=old_commit) == 0


def test_curl_recipe_supports_path_prefix(script_runner, origin, dataset, tmp_path):
    with Service(tmp_path / "service", public_url="https://evals.test/tools") as service:
        variables = {"EVALSVC_URL": f"{service.url}/tools", "BRANCH": "main"}
        with evalsvc.Client(variables["EVALSVC_URL"]) as client:
            client.push(dataset, GROUND_TRUTH)
        (origin.directory / "predictions.json").write_bytes(to_bytes(GOOD))
        commit = {"COMMIT": origin.create_commits("main")}
        assert script_runner(RECIPES["curl"], origin.directory, variables | commit) == 0


def test_fork_recipe_gates_against_merge_base(script_runner, origin, client, dataset, tmp_path):
    old_commit = origin.create_commits("main")
    new_commit = origin.create_commits("main", old_commit)
    client.submit(dataset, BAD, branch="main", commit=old_commit)
    client.submit(dataset, GOOD, branch="main", commit=new_commit)
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork" / "predictions.json").write_bytes(to_bytes(BAD))
    directory = origin.clone_at_commit(tmp_path / "clone", new_commit, branch="main").directory
    branch = "$(false)'\"; x"

    def run_job(base_commit):
        commit = origin.create_commits("refs/pull/7/head", base_commit)
        variables = repositories.make_github_variables(tmp_path, "workflow_run", new_commit)
        return script_runner(
            get_step_script(FORK, "Gate"),
            directory,
            variables | {"BRANCH": branch, "COMMIT": commit},
        )

    assert run_job(base_commit=old_commit) == 0
    assert run_job(base_commit=new_commit) == 1
    assert len(list(client.runs(dataset, branch=f"pr:{branch}"))) == 2


def evaluate_expression(expression, *, event, source):
    """Evaluate a GitHub Actions `expression` for a job in the repository named `ours`."""
    context = {
        "github.event_name": event,
        "github.event.pull_request.head.repo.full_name": source,
        "github.repository": "ours",
    }
    python = expression.strip("${} ").replace("&&", "and").replace("||", "or")
    return eval(re.sub(r"github[.\w]+", lambda name: repr(context[name[0]]), python))


@pytest.mark.parametrize(
    ("event", "source", "is_gated"),
    [
        ("push", None, True),
        ("merge_group", None, True),
        ("pull_request", "ours", True),
        ("pull_request", "a fork", False),
    ],
)
def test_skipped_job_is_not_required_check(event, source, is_gated):
    job = GITHUB["jobs"]["gate"]
    assert evaluate_expression(job["if"], event=event, source=source) == is_gated
    assert (evaluate_expression(job["name"], event=event, source=source) == "gate") == is_gated


def test_fork_workflow_uses_same_rules():
    repository_rules, fork_rules = (
        re.findall(r"--max-drop \S+", get_step_script(each, "Gate")) for each in (GITHUB, FORK)
    )
    assert repository_rules == fork_rules


# This mock of `gh` reads comments from comments.json and logs each write to the file `written`.
FAKE_GH = """#!/bin/bash
case "$*" in
  "pr view someone:fix "*) echo 7 ;;
  *--jq*) jq -r "${@: -1}" comments.json ;;
  *) echo "$*" >> written ;;
esac
"""


@pytest.fixture
def report_runner(script_runner, tmp_path):
    """Return a function that runs a workflow's Report step and returns its `gh` write calls."""
    (tmp_path / "gh").write_text(FAKE_GH)
    (tmp_path / "gh").chmod(0o755)
    variables = {
        "GH_REPO": "ours",
        "GITHUB_STEP_SUMMARY": "summary.md",
        "OWNER": "someone",
        "BRANCH": "fix",
        "COMMIT": "abc",
        "STATE": "failure",
    }

    def run_report(workflow, comments):
        (tmp_path / "comments.json").write_bytes(to_bytes(comments))
        (tmp_path / "written").write_text("")
        pull_request_variables = {"PULL_REQUEST": "7"} if workflow is GITHUB else {}
        assert (
            script_runner(
                get_step_script(workflow, "Report"), tmp_path, variables | pull_request_variables
            )
            == 0
        )
        return (tmp_path / "written").read_text().splitlines()

    return run_report


@require_program("jq")
@pytest.mark.parametrize("workflow", [GITHUB, FORK])
def test_report_updates_only_its_own_comment(workflow, report_runner, tmp_path):
    other_bot_comment = {"id": 2, "user": {"type": "Bot"}, "body": "Coverage: 90%"}
    assert "repos/ours/issues/7/comments" in report_runner(workflow, [other_bot_comment])[-1]
    first_body = (tmp_path / "comment.md").read_text()
    assert "The gate gave no verdict." in first_body

    (tmp_path / "gate.md").write_text("## Gate: fail")
    gate_comment = {"id": 1, "user": {"type": "Bot"}, "body": first_body}
    user_copy = {"id": 3, "user": {"type": "User"}, "body": first_body}
    assert (
        "PATCH repos/ours/issues/comments/1 "
        in report_runner(workflow, [gate_comment, other_bot_comment, user_copy])[-1]
    )
    assert (tmp_path / "comment.md").read_text() == "<!-- evalsvc -->\n## Gate: fail"


@require_program("jq")
def test_fork_verdict_sets_required_status(report_runner):
    assert (
        report_runner(FORK, [])[0] == "api repos/ours/statuses/abc -f context=gate -f state=failure"
    )


@pytest.mark.parametrize("name", RECIPES_V0_1_0)
def test_v0_1_0_script_exit_codes(name, script_runner, tmp_path):
    script, branch_variable, commit_variable = RECIPES_V0_1_0[name]

    def run_job(predictions, branch, commit):
        (tmp_path / "predictions.json").write_bytes(to_bytes(predictions))
        variables = {branch_variable: branch, commit_variable: commit}
        if name == "GitHub":
            variables["GITHUB_STEP_SUMMARY"] = "summary.md"
        elif name == "GitLab":
            variables["GITLAB_CI"] = "true"
        return script_runner(script, tmp_path, variables)

    assert run_job(GOOD, "main", "a") == run_job(GOOD, "feature", "b") == 0
    assert run_job(BAD, "feature", "c") == 1
    assert run_job(INVALID, "feature", "d") > 1
