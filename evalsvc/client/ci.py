"""Detects the branch, commit and ancestors of the current checkout."""

from typing import NamedTuple

from evalsvc.client.ci_systems import CiBuild, PullRequest, detect_build
from evalsvc.client.git import LocalRepository
from evalsvc.errors import InputError, quote_value
from evalsvc.schemas.runs import PULL_REQUEST_PREFIX

TAG_PREFIX = "tag:"  # A branch name cannot contain a colon.
MAX_ANCESTORS = 100  # They are sent in the URL.
_RESERVED_BASE_ANCESTORS = 50
_BRANCH_HINT = "Set branch=pr:NAME for a pull request, or branch=NAME for a branch."


class Checkout(NamedTuple):
    """The git coordinates that are stored with a run."""

    branch: str | None
    commit: str | None
    ancestors: list[str]
    """Nearest first, excluding the commit itself."""


def find_checkout(branch: str | None = None, commit: str | None = None) -> Checkout:
    """Return the checkout, with `branch` and `commit` detected from CI and git if they are None.

    An empty string disables detection. Raises `InputError` if the job's branch is ambiguous.
    """
    build = detect_build()
    repository = LocalRepository(build.workspace)
    request = build.pull_request

    if branch is None:
        branch = _find_branch(build, repository)
    elif request and branch == request.source and commit is None:
        branch = PULL_REQUEST_PREFIX + branch

    is_explicit_commit = commit is not None
    if commit is None:
        commit = _find_commit(build, repository)

    ancestors = []
    if commit and (resolved_commit := repository.resolve_commit(commit)):
        ancestors = _find_ancestors(resolved_commit, build, repository)
    elif commit and not is_explicit_commit:
        ancestors = _get_reported_ancestors(commit, build)
    return Checkout(branch or None, commit or None, ancestors)


def _find_branch(build: CiBuild, repository: LocalRepository) -> str | None:
    if request := build.pull_request:
        return PULL_REQUEST_PREFIX + (request.source or request.number or "unknown")
    if build.tag:
        return TAG_PREFIX + build.tag
    if build.ambiguous_event:
        cause = (
            f"The event {quote_value(build.ambiguous_event)} does not identify the job's branch."
        )
        raise InputError("missing_branch", f"{cause} {_BRANCH_HINT}")
    if build.is_unknown_system and repository.get_branch():
        # Many systems check a pull request out under its target's name.
        cause = "This CI system is not recognized, and git's branch may be a pull request's target."
        raise InputError("missing_branch", f"{cause} {_BRANCH_HINT}")
    if not build.branch:
        return repository.get_branch()

    head = repository.resolve_commit("HEAD")
    if head and build.commit and head != repository.resolve_commit(build.commit):
        cause = (
            f"This job is for {quote_value(build.branch)} at {build.commit[:12]}, "
            f"but {head[:12]} is checked out."
        )
        raise InputError("missing_branch", f"{cause} {_BRANCH_HINT}")
    return build.branch


def _find_commit(build: CiBuild, repository: LocalRepository) -> str | None:
    commit = repository.resolve_commit("HEAD") or build.commit
    if build.pull_request and build.commit_is_base and commit == build.commit:
        return build.pull_request.head or commit
    return commit


def _find_ancestors(commit: str, build: CiBuild, repository: LocalRepository) -> list[str]:
    history = repository.read_history(commit)
    ancestors = history.fetched + history.unfetched
    bases = _list_base_refs(commit, build, repository)
    branch_commits = (
        repository.list_commits_outside(commit, bases).union(history.unfetched).difference(bases)
    )
    base_commits = set(ancestors) - branch_commits

    request = build.pull_request
    if request and request.commit_count and commit == request.head and not base_commits:
        # The base branch was not fetched, but it starts where the pull request's commits end.
        base_commits = set(ancestors[request.commit_count - 1 :])

    if history.unfetched and not (request and base_commits):
        # The clone is too shallow to show the base, so use the commits that CI reports.
        reported = _get_reported_ancestors(commit, build)
        ancestors += [each for each in reported if each not in ancestors]
        if request:
            base_commits.update(reported)
    return _truncate_ancestors(ancestors, base_commits)


def _list_base_refs(commit: str, build: CiBuild, repository: LocalRepository) -> list[str]:
    """Return the commits and refs that may identify the base branch. They may not be fetched."""
    request = build.pull_request or PullRequest()
    bases = [each for each in (request.base, request.merge_base) if each]
    parents = repository.get_parents(commit)
    if request.head in parents and len(parents) > 1:
        # A test merge may be onto a later commit than the event names.
        bases += [parent for parent in parents if parent != request.head]

    if branch := request.target or build.default_branch:
        names = [branch]
    elif bases:
        names = []
    else:
        names = ["main", "master"]
        bases.append("refs/remotes/origin/HEAD")
    for name in names:
        bases.append(f"refs/remotes/origin/{name}")
        if not build.pull_request:  # In a pull request, this may be a fork's branch.
            bases.append(f"refs/heads/{name}")
    return bases


def _get_reported_ancestors(commit: str, build: CiBuild) -> list[str]:
    """Return the ancestors of `commit` that the CI system reports.

    The target branch may have advanced, so only a test merge is certain to contain its commit.
    """
    reported = None
    if request := build.pull_request:
        is_test_merge = commit == build.commit and commit != request.head
        reported = request.base if is_test_merge else request.merge_base
    elif commit == build.commit:
        reported = build.previous_commit
    return [reported] if reported and reported != commit else []


def _truncate_ancestors(ancestors: list[str], base_commits: set[str]) -> list[str]:
    """Keep the nearest MAX_ANCESTORS, of which some are reserved for the base branch."""
    base_ancestors = [each for each in ancestors if each in base_commits]
    kept = set(base_ancestors[:_RESERVED_BASE_ANCESTORS])
    others = [each for each in ancestors if each not in kept]
    kept.update(others[: MAX_ANCESTORS - len(kept)])
    return [each for each in ancestors if each in kept]
