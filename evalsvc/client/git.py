"""Reads the working directory's git repository. Without one, or without git, results are empty."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

# A partial clone would fetch missing objects. Older git supports only the second variable.
_OFFLINE_ENVIRONMENT = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}


class CommitHistory(NamedTuple):
    """A commit's ancestors, nearest first."""

    fetched: list[str]
    unfetched: list[str]
    """The parents that a shallow clone references but does not contain."""


class LocalRepository:
    """The repository of the working directory. `workspace` is a CI job's checkout directory."""

    def __init__(self, workspace: str | None = None) -> None:
        self._config_arguments = []
        for directory in _list_safe_directories(workspace):
            self._config_arguments += ["-c", f"safe.directory={directory.as_posix()}"]

    def get_branch(self) -> str | None:
        """Return the current branch, or None if HEAD is detached."""
        return self._run_git("branch", "--show-current") or None

    def resolve_commit(self, name: str) -> str | None:
        """Return the full hash of the commit `name`, or None if it is unknown."""
        return (
            self._run_git("rev-parse", "--verify", "--end-of-options", name + "^{commit}") or None
        )

    def get_parents(self, commit: str) -> list[str]:
        """Return the parents from the commit object, since a shallow clone hides them elsewhere."""
        header = self._run_git("cat-file", "commit", commit).partition("\n\n")[0]
        return [line.split()[1] for line in header.split("\n") if line.startswith("parent ")]

    def read_history(self, commit: str) -> CommitHistory:
        """Return the ancestors of `commit`, which is a full hash."""
        lines = self._run_git("rev-list", "--date-order", "--parents", commit, "--").splitlines()
        parents = {child: parent_hashes for child, *parent_hashes in map(str.split, lines)}

        # The first-parent chain follows the base branch, so its unfetched parents come first.
        first_root = commit
        while parents.get(first_root):
            first_root = parents[first_root][0]
        roots = [first_root, *(each for each in parents if not parents[each])]
        root_parents = [
            parent for root in dict.fromkeys(roots) for parent in self.get_parents(root)
        ]
        return CommitHistory(
            fetched=[each for each in parents if each != commit],
            unfetched=[each for each in dict.fromkeys(root_parents) if each not in parents],
        )

    def list_commits_outside(self, commit: str, bases: list[str]) -> set[str]:
        """Return the commits reachable from `commit` but not from any of `bases`."""
        resolved_bases = filter(None, map(self.resolve_commit, bases))
        return set(self._run_git("rev-list", commit, "--not", *resolved_bases, "--").split())

    def _run_git(self, *arguments: str) -> str:
        try:
            process = subprocess.run(
                ["git", *self._config_arguments, *arguments],
                env=os.environ | _OFFLINE_ENVIRONMENT,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=True,
            )
        except OSError, ValueError, subprocess.CalledProcessError:
            return ""
        return process.stdout.strip()


def _list_safe_directories(workspace: str | None) -> list[Path]:
    """Return the directories for git's `safe.directory` setting.

    In a container the checkout often belongs to another user, and git rejects it. The job already
    runs the code in `workspace`, so that is trusted. Elsewhere git's ownership check applies.
    """
    if not workspace:
        return []
    root = Path(workspace).resolve()
    return [
        directory
        for directory in (Path.cwd(), *Path.cwd().parents)
        if directory.is_relative_to(root)
    ]
