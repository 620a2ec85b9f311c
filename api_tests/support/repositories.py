"""Real git repositories, and the environment variables that each CI system sets for a job."""

import json
import os
import subprocess

_CI_VARIABLES = (
    *("GITHUB_", "GITLAB_", "CI", "GIT_", "JENKINS_", "CHANGE_", "ghprb", "gitlab"),
    *("BRANCH_NAME", "TAG_NAME", "WORKSPACE"),
)


def remove_ci_variables(variables=os.environ):
    """Return `variables` without the CI and git settings of the test process."""
    kept = {name: value for name, value in variables.items() if not name.startswith(_CI_VARIABLES)}
    return kept | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def enter_ci_job(monkeypatch, directory, variables):
    """Set the environment of a CI job with `variables`, and change to `directory`."""
    job_variables = remove_ci_variables() | variables
    for name in os.environ.keys() - job_variables.keys():
        monkeypatch.delenv(name)
    for name, value in job_variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(directory)


class GitRepositoryFixture:
    def __init__(self, directory):
        directory.mkdir(parents=True)
        self.directory = directory
        self.clock = 1_700_000_000
        self.run_git("init", "--initial-branch=main")

    def run_git(self, *arguments, stdin=None):
        command = ["git", "-C", self.directory, *arguments]
        result = subprocess.run(
            command, input=stdin, env=remove_ci_variables(), capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def create_commits(self, ref, *parents, count=1):
        """Create `count` consecutive empty commits on `parents`, and return the last hash.

        `ref` is a branch or a full ref, and is moved there. Without parents, the first is a root.
        """
        ref = ref if ref.startswith("refs/") else f"refs/heads/{ref}"
        lines = [f"reset {ref}"]
        for index in range(count):
            self.clock += 60
            lines += [f"commit {ref}", f"committer Test <test@example.com> {self.clock} +0000"]
            lines.append("data 0")
            if index == 0 and parents:
                lines += [f"from {parents[0]}", *(f"merge {each}" for each in parents[1:])]
        self.run_git("fast-import", "--force", "--quiet", stdin="\n".join(lines) + "\n")
        return self.run_git("rev-parse", ref)

    def clone_at_commit(self, directory, commit, *, depth=None, branch=None):
        """Check out `commit` as a CI job does: detached, unless `branch` is set.

        With `depth`, only that commit's history is fetched. Otherwise every branch is.
        """
        clone = GitRepositoryFixture(directory)
        clone.run_git("remote", "add", "origin", self.directory.as_uri())
        if depth:
            clone.run_git("fetch", f"--depth={depth}", "origin", commit)
        else:
            clone.run_git("fetch", "origin", "+refs/heads/*:refs/remotes/origin/*", commit)
        clone.run_git("checkout", *(["-B", branch] if branch else ["--detach"]), commit)
        return clone


def make_github_variables(directory, event, sha, ref="refs/heads/main", payload=None):
    """Return GitHub Actions' variables for `event`, and write its payload to `directory`."""
    path = directory / "event.json"
    path.write_text(json.dumps({"repository": {"default_branch": "main"}} | (payload or {})))
    return {
        "GITHUB_ACTIONS": "true",
        "GITHUB_EVENT_NAME": event,
        "GITHUB_EVENT_PATH": str(path),
        "GITHUB_SHA": sha,
        "GITHUB_REF": ref,
        "GITHUB_REF_NAME": ref.split("/", 2)[2],
        "GITHUB_REF_TYPE": "tag" if ref.startswith("refs/tags/") else "branch",
        "GITHUB_HEAD_REF": "",
        "GITHUB_BASE_REF": "",
    }


def make_github_pull_request_variables(
    directory, sha, *, head, base, event="pull_request", source="fix", target="main", commits=1
):
    """`sha` is the test merge commit, or the default branch's tip for pull_request_target."""
    pull_request = {
        "number": 7,
        "commits": commits,
        "head": {"ref": source, "sha": head},
        "base": {"ref": target, "sha": base},
    }
    ref = "refs/heads/main" if event == "pull_request_target" else "refs/pull/7/merge"
    if event.startswith("pull_request_review"):  # their payloads have no commit count
        del pull_request["commits"]
        return make_github_variables(directory, event, sha, ref, {"pull_request": pull_request})
    variables = make_github_variables(directory, event, sha, ref, {"pull_request": pull_request})
    return variables | {"GITHUB_HEAD_REF": source, "GITHUB_BASE_REF": target}


def make_github_merge_group_variables(directory, sha, *, base):
    ref = f"refs/heads/gh-readonly-queue/main/pr-7-{base}"
    group = {"head_sha": sha, "head_ref": ref, "base_sha": base, "base_ref": "refs/heads/main"}
    return make_github_variables(directory, "merge_group", sha, ref, {"merge_group": group})


def make_gitlab_variables(sha, ref="main", **others):
    return {
        "GITLAB_CI": "true",
        "CI_COMMIT_SHA": sha,
        "CI_COMMIT_REF_NAME": ref,
        "CI_COMMIT_BEFORE_SHA": "0" * 40,
        "CI_DEFAULT_BRANCH": "main",
    } | others


def make_gitlab_merge_request_variables(
    sha, *, diff_base, head="", base="", source="fix", target="main"
):
    """Only merged-results and merge-train pipelines have `head` and `base`."""
    return make_gitlab_variables(sha, source) | {
        "CI_MERGE_REQUEST_IID": "7",
        "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": source,
        "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": target,
        "CI_MERGE_REQUEST_SOURCE_BRANCH_SHA": head,
        "CI_MERGE_REQUEST_TARGET_BRANCH_SHA": base,
        "CI_MERGE_REQUEST_DIFF_BASE_SHA": diff_base,
    }


def make_jenkins_variables(sha, **others):
    return {"JENKINS_URL": "http://jenkins.example/", "GIT_COMMIT": sha} | others


def make_jenkins_pull_request_variables(sha, *, source="fix", target="main"):
    return make_jenkins_variables(sha, BRANCH_NAME="PR-7", GIT_BRANCH="PR-7") | {
        "CHANGE_ID": "7",
        "CHANGE_BRANCH": source,
        "CHANGE_TARGET": target,
    }
