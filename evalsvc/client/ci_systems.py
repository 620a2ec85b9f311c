"""Reads what a job is building from the variables of GitHub Actions, GitLab CI and Jenkins."""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_PULL_REQUEST_REF = re.compile(
    r"(?:refs/)?(?:pull|pr|merge-requests)/(\d+)/(?:head|merge|train)"
    r"|gh-readonly-queue/.+/pr-(\d+)-[0-9a-f]+"
)
_GITHUB_PULL_REQUEST_EVENTS = (
    "pull_request",
    "pull_request_review",
    "pull_request_review_comment",
    "pull_request_target",
)
# Most other events name the default branch, regardless of what the job checks out.
_GITHUB_REF_EVENTS = ("create", "push", "release", "schedule", "workflow_dispatch")
# Most systems set CI. The others are from Azure Pipelines, TeamCity, CodeBuild, Bamboo, GoCD and
# Cloud Build, and from containers that receive only some of a job's variables.
_CI_MARKERS = (
    "CI",
    "TF_BUILD",
    "TEAMCITY_VERSION",
    "CODEBUILD_BUILD_ID",
    "bamboo_buildKey",
    "GO_PIPELINE_NAME",
    "BUILDER_OUTPUT",
    "CI_COMMIT_SHA",
    "CI_COMMIT_REF_NAME",
)


@dataclass(frozen=True, kw_only=True)
class PullRequest:
    """A pull request or merge request. Fields that the CI system does not provide are None."""

    number: str | None = None
    source: str | None = None
    """The source branch."""
    target: str | None = None
    """The target branch."""
    head: str | None = None
    """The last commit of the source branch."""
    base: str | None = None
    """A commit of the target branch, which the head may or may not contain."""
    merge_base: str | None = None
    """The last commit of the target branch that the head contains. Only GitLab provides it."""
    commit_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class CiBuild:
    """What a CI job is building. Fields that the CI system does not provide are None."""

    branch: str | None = None
    tag: str | None = None
    pull_request: PullRequest | None = None
    commit: str | None = None
    commit_is_base: bool = False
    """Whether `commit` is the tip of a possible target branch instead of the pull request's."""
    previous_commit: str | None = None
    """The tip of the branch before the push."""
    ambiguous_event: str | None = None
    """The event's name, if the event does not identify what is being built."""
    is_unknown_system: bool = False
    """Whether this is a job of an unsupported CI system."""
    default_branch: str | None = None
    workspace: str | None = None


def detect_build() -> CiBuild:
    """Return the current job's build. Outside CI, every field has its default."""
    if _get_env("GITHUB_EVENT_NAME", "GITHUB_SHA", "GITHUB_REF_NAME", "GITHUB_HEAD_REF"):
        return _read_github_build()
    if _get_env("GITLAB_CI"):
        return _read_gitlab_build()
    if _get_env("JENKINS_URL", "JENKINS_HOME", "CHANGE_TARGET", "ghprbPullId"):
        return _read_jenkins_build()
    marker = (_get_env(*_CI_MARKERS) or "false").lower()
    return CiBuild(is_unknown_system=marker not in ("false", "0"))


def _read_github_build() -> CiBuild:
    event = _get_env("GITHUB_EVENT_NAME")
    payload = _read_github_payload()
    ref = _get_env("GITHUB_REF", "GITHUB_REF_NAME")
    build = CiBuild(
        commit=_get_env("GITHUB_SHA"),
        default_branch=payload.get("repository", {}).get("default_branch"),
        workspace=_get_env("GITHUB_WORKSPACE"),
    )
    if event in _GITHUB_PULL_REQUEST_EVENTS or _get_env("GITHUB_HEAD_REF"):
        return replace(
            build,
            pull_request=_parse_github_pull_request(payload.get("pull_request") or {}, ref),
            commit_is_base=event == "pull_request_target",
        )
    if event == "merge_group":
        group = payload.get("merge_group", {})
        queued = PullRequest(number=_parse_pull_request_number(ref), base=group.get("base_sha"))
        return replace(build, pull_request=queued)
    if event and event not in _GITHUB_REF_EVENTS:
        return replace(build, ambiguous_event=event)
    if _get_env("GITHUB_REF_TYPE") == "tag":
        return replace(build, tag=_get_env("GITHUB_REF_NAME"))
    if not payload.get("forced"):
        build = replace(build, previous_commit=_discard_null_commit(payload.get("before")))
    return _apply_ref(build, ref)


def _read_github_payload() -> dict[str, Any]:
    """Return the event payload, or {}: a container may have the variable without the file."""
    try:
        payload = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
    except KeyError, OSError, ValueError:
        return {}
    return payload if isinstance(payload, dict) else {}


def _parse_github_pull_request(payload: dict[str, Any], ref: str | None) -> PullRequest:
    head = payload.get("head", {})
    base = payload.get("base", {})
    return PullRequest(
        number=str(payload.get("number", "")) or _parse_pull_request_number(ref),
        source=_get_env("GITHUB_HEAD_REF") or head.get("ref"),
        target=_get_env("GITHUB_BASE_REF") or base.get("ref"),
        head=head.get("sha"),
        base=base.get("sha"),
        commit_count=payload.get("commits"),
    )


def _read_gitlab_build() -> CiBuild:
    build = CiBuild(
        commit=_get_env("CI_COMMIT_SHA"),
        default_branch=_get_env("CI_DEFAULT_BRANCH"),
        workspace=_get_env("CI_PROJECT_DIR"),
    )
    for prefix in ("CI_MERGE_REQUEST", "CI_EXTERNAL_PULL_REQUEST"):
        if _get_env(f"{prefix}_IID", f"{prefix}_SOURCE_BRANCH_NAME"):
            request = PullRequest(
                number=_get_env(f"{prefix}_IID"),
                source=_get_env(f"{prefix}_SOURCE_BRANCH_NAME"),
                target=_get_env(f"{prefix}_TARGET_BRANCH_NAME"),
                head=_get_env(f"{prefix}_SOURCE_BRANCH_SHA"),
                # A merge request's pipeline has the first only if it builds a merge.
                base=_get_env(f"{prefix}_TARGET_BRANCH_SHA", f"{prefix}_DIFF_BASE_SHA"),
                merge_base=_get_env(f"{prefix}_DIFF_BASE_SHA"),
            )
            return replace(build, pull_request=request)
    if tag := _get_env("CI_COMMIT_TAG"):
        return replace(build, tag=tag)
    # GitLab does not report force pushes, but by default a protected branch forbids them.
    if _get_env("CI_COMMIT_REF_PROTECTED") == "true":
        build = replace(
            build, previous_commit=_discard_null_commit(_get_env("CI_COMMIT_BEFORE_SHA"))
        )
    return _apply_ref(build, _get_env("CI_COMMIT_REF_NAME", "CI_COMMIT_BRANCH"))


def _read_jenkins_build() -> CiBuild:
    build = CiBuild(
        commit=_get_env("GIT_COMMIT", "ghprbActualCommit"), workspace=_get_env("WORKSPACE")
    )
    # Multibranch pipelines, the GitHub pull request builder and the GitLab plugin, in that order.
    number = _get_env("CHANGE_ID", "ghprbPullId", "gitlabMergeRequestId")
    if number or _get_env("CHANGE_TARGET"):
        request = PullRequest(
            number=number,
            source=_get_env("CHANGE_BRANCH", "ghprbSourceBranch", "gitlabSourceBranch"),
            target=_get_env("CHANGE_TARGET", "ghprbTargetBranch", "gitlabTargetBranch"),
            head=_get_env("ghprbActualCommit"),
        )
        return replace(build, pull_request=request)
    if tag := _get_env("TAG_NAME"):
        return replace(build, tag=tag)
    if branch := _get_env("BRANCH_NAME"):
        return _apply_ref(build, branch)
    # The git plugin puts the remote's name before the branch's.
    ref = re.sub(r"^(refs/remotes/[^/]+|(remotes/)?origin)/", "", _get_env("GIT_BRANCH") or "")
    return _apply_ref(build, re.sub(r"^tags/", "refs/tags/", ref))


def _apply_ref(build: CiBuild, ref: str | None) -> CiBuild:
    if not ref:
        return build
    if ref.startswith("refs/tags/"):
        return replace(build, tag=ref.removeprefix("refs/tags/"))
    if number := _parse_pull_request_number(ref):
        return replace(build, pull_request=PullRequest(number=number))
    return replace(build, branch=ref.removeprefix("refs/heads/"))


def _parse_pull_request_number(ref: str | None) -> str | None:
    match = _PULL_REQUEST_REF.fullmatch((ref or "").removeprefix("refs/heads/"))
    return (match[1] or match[2]) if match else None


def _discard_null_commit(commit: str | None) -> str | None:
    """Return None for the all-zero hash, which is the previous commit of a new branch."""
    return commit if commit and commit.strip("0") else None


def _get_env(*names: str) -> str | None:
    """Return the value of the first of the environment variables `names` that is not empty."""
    return next(filter(None, map(os.environ.get, names)), None)
