"""Selection of the runs that `evalsvc prune` deletes."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from evalsvc.errors import InputError, format_examples
from evalsvc.schemas.runs import RunInfo


def select_expired_runs(
    runs: Iterable[RunInfo], min_age_days: int, keep_last: int, keep_branches: list[str]
) -> list[str]:
    """Return the ids of the `runs` that are older than `min_age_days` and may be deleted.

    Keeps tagged and accepted runs, all runs of `keep_branches`, and the newest `keep_last` runs of
    each series on each branch. Raises `InputError` if a branch in `keep_branches` has no runs.
    """
    histories: dict[tuple[str | None, str], list[RunInfo]] = defaultdict(list)
    for run in runs:
        histories[run.branch, run.series].append(run)
    branches = {branch for branch, _ in histories}
    if unknown_branches := [branch for branch in keep_branches if branch not in branches]:
        # A typo must not delete the branch that it was meant to protect.
        detail = f"keep_branch names a branch with no runs: {format_examples(unknown_branches)}."
        raise InputError("unknown_branch", f"{detail} Check the spelling.")

    cutoff = datetime.now(UTC) - timedelta(days=min_age_days)
    return [
        run.id
        for (branch, _), history in histories.items()
        if branch not in keep_branches
        for run in sorted(history, key=lambda run: (run.commit_seen_at, run.created_at))[::-1][
            keep_last:
        ]
        if run.created_at < cutoff and not run.tags and run.acceptance is None
    ]
