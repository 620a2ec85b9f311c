"""Queries on runs and their tags."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import sqlalchemy as sa

from evalsvc.errors import ConflictError, NotFoundError, quote_value
from evalsvc.gate.history import HistoryRun
from evalsvc.schemas.runs import RunFilter
from evalsvc.server.storage.blob_gc import attach_blobs, delete_owner_rows
from evalsvc.server.storage.database import Database, DatabaseRow
from evalsvc.server.storage.schema import runs, tags

# Ancestors are most of a row, and no list shows them.
_LIST_COLUMNS = [column for column in runs.c if column.name != "ancestors"]
_RECENT_RUN_COUNT = 500
_COMPUTED_COLUMNS: dict[str, sa.ColumnElement[Any]] = {
    "map": runs.c.summary["map"].as_float(),
    "is_accepted": runs.c.acceptance.is_not(None),
}
HISTORY_COLUMNS = [
    (_COMPUTED_COLUMNS[name] if name in _COMPUTED_COLUMNS else runs.c[name]).label(name)
    for name in HistoryRun._fields
]


class RunCatalog:
    """Reads and writes the rows of runs and tags."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_run(self, run_id: str) -> DatabaseRow:
        """Return the row of `run_id`, or raise `NotFoundError`."""
        if row := self.find_run(id=run_id):
            return row
        raise NotFoundError(
            "unknown_run", f"There is no run {quote_value(run_id)}. Check the run id."
        )

    def find_run(self, **columns: str) -> DatabaseRow | None:
        """Return a run row whose values equal `columns`, or None."""
        return self._database.find_row(runs, **columns)

    def add_run(self, values: dict[str, Any]) -> bool:
        """Insert a run. Returns False if its idempotency key exists or its dataset was deleted."""
        insert = runs.insert().values(values)
        return attach_blobs(self._database, values["dataset"], values["folder"], insert)

    def delete_run(self, run_id: str) -> list[str]:
        """Delete a run and return its orphaned blob prefixes. Raises `ConflictError` if tagged."""
        with self._database.lock_dataset(self.get_run(run_id)["dataset"]) as connection:
            if tag := connection.scalar(sa.select(tags.c.tag).filter_by(run=run_id)):
                detail = (
                    f"Run {run_id} has the tag {quote_value(tag)}. Delete the tag before the run."
                )
                raise ConflictError("run_is_tagged", detail)
            return delete_owner_rows(connection, runs, id=run_id)

    # Lists

    def list_newest_runs(
        self, dataset: str, filters: RunFilter, count: int, before: int | None = None, skip: int = 0
    ) -> Sequence[DatabaseRow]:
        """Return up to `count` runs numbered below `before`, newest first, at offset `skip`."""
        query = sa.select(*_LIST_COLUMNS).where(*_build_conditions(dataset, filters))
        if before is not None:
            query = query.where(runs.c.number < before)
        return self._database.fetch_rows(
            query.order_by(runs.c.number.desc()).offset(skip).limit(count)
        )

    def list_ranked_runs(
        self, dataset: str, filters: RunFilter, scoring_id: str, metric: str, count: int, skip: int
    ) -> Sequence[DatabaseRow]:
        """Return up to `count` runs with `scoring_id`, at offset `skip`, grouped by series.

        Series are ordered by their best `metric`, and the runs of a series by their own.
        """
        value = runs.c.summary[metric].as_float()
        series_maximum = sa.func.max(value).over(partition_by=runs.c.series)
        query = (
            sa.select(*_LIST_COLUMNS)
            .where(*_build_conditions(dataset, filters), runs.c.scoring_id == scoring_id)
            .order_by(series_maximum.desc().nulls_last(), runs.c.series)
            .order_by(value.desc().nulls_last(), runs.c.number.desc())
        )
        return self._database.fetch_rows(query.offset(skip).limit(count))

    def list_series(self, dataset: str, filters: RunFilter) -> Sequence[DatabaseRow]:
        """Return each series' last run, with its run count as `runs`, oldest series first."""
        totals = (
            sa.select(
                sa.func.min(runs.c.number).label("first"),
                sa.func.max(runs.c.number).label("last"),
                sa.func.count().label("runs"),
            )
            .where(*_build_conditions(dataset, filters))
            .group_by(runs.c.series)
            .subquery()
        )
        query = sa.select(*_LIST_COLUMNS, totals.c.runs).join(
            totals, runs.c.number == totals.c.last
        )
        return self._database.fetch_rows(query.order_by(totals.c.first))

    def count_runs(
        self, dataset: str, filters: RunFilter, by: Literal["branch", "version"]
    ) -> dict[str | None, int]:
        """Return the run count of each value of the column `by`, in descending order."""
        count = sa.func.count().label("runs")
        query = sa.select(runs.c[by], count).where(*_build_conditions(dataset, filters))
        query = query.group_by(runs.c[by]).order_by(count.desc(), runs.c[by])
        return {row[by]: row["runs"] for row in self._database.fetch_rows(query)}

    def find_newest_commit_run(self, dataset: str, filters: RunFilter) -> DatabaseRow | None:
        """Return the last run of the newest commit that matches `filters`, or None."""
        query = sa.select(*_LIST_COLUMNS).where(*_build_conditions(dataset, filters))
        order = runs.c.commit_seen_at.desc(), runs.c.number.desc()
        return self._database.fetch_first_row(query.order_by(*order).limit(1))

    # History

    def list_history(
        self, dataset: str, baseline_name: str | None, *, is_commit_prefix: bool = False
    ) -> list[HistoryRun]:
        """Return every run that `baseline_name` may refer to, in order of arrival."""
        if baseline_name is None:
            return []
        conditions = [
            runs.c.branch == baseline_name,
            runs.c.commit == baseline_name,
            _has_tag(baseline_name),
        ]
        if is_commit_prefix:
            conditions.append(runs.c.commit.startswith(baseline_name, autoescape=True))
        query = sa.select(*HISTORY_COLUMNS).where(
            # A run of another dataset is included, so that naming it is reported as an error.
            sa.or_(
                runs.c.id == baseline_name, sa.and_(runs.c.dataset == dataset, sa.or_(*conditions))
            )
        )
        with self._database.begin_transaction() as connection:
            return list(
                map(HistoryRun._make, connection.execute(query.order_by(runs.c.number)).all())
            )

    def has_multiple_commits(self, dataset: str, branch: str) -> bool:
        """Return whether `branch` has runs of several commits, unlike a build of a git tag."""
        query = sa.select(runs.c.commit).filter_by(dataset=dataset, branch=branch).distinct()
        return len(self._database.fetch_rows(query.limit(2))) > 1

    def get_ancestors(
        self, dataset: str, branches: Sequence[str], commits: Sequence[str]
    ) -> dict[str, list[str]]:
        """Return the longest ancestor list that runs on `branches` have for each of `commits`."""
        query = sa.select(runs.c.commit, runs.c.ancestors).filter_by(dataset=dataset)
        query = query.where(runs.c.branch.in_(branches), runs.c.commit.in_(commits))
        rows = self._database.fetch_rows(query)
        by_ancestor_count = sorted(rows, key=lambda row: len(row["ancestors"]))
        return {row["commit"]: row["ancestors"] for row in by_ancestor_count}

    def find_commit_timestamp(self, dataset: str, branch: str | None, commit: str) -> float | None:
        """Return the time at which `branch` first had `commit`, or None."""
        query = sa.select(sa.func.min(runs.c.commit_seen_at).label("time"))
        query = query.filter_by(dataset=dataset, branch=branch, commit=commit)
        time: float | None = self._database.fetch_rows(query)[0]["time"]
        return time

    def find_descendant_timestamp(
        self, dataset: str, branch: str | None, commit: str
    ) -> float | None:
        """Return the earliest timestamp of a descendant of `commit` in `branch`'s recent runs."""
        recent = (
            sa.select(runs.c.commit_seen_at, sa.cast(runs.c.ancestors, sa.Text).label("ancestors"))
            .filter_by(dataset=dataset, branch=branch)
            .order_by(runs.c.number.desc())
            .limit(_RECENT_RUN_COUNT)
            .subquery()
        )
        is_descendant = recent.c.ancestors.contains(json.dumps(commit), autoescape=True)
        query = sa.select(sa.func.min(recent.c.commit_seen_at).label("time")).where(is_descendant)
        time: float | None = self._database.fetch_rows(query)[0]["time"]
        return time

    # Tags

    def get_tags_by_run(self, dataset: str) -> dict[str, list[str]]:
        """Return the sorted tags of each tagged run of `dataset`, by run id."""
        query = sa.select(tags).join(runs).where(runs.c.dataset == dataset).order_by(tags.c.tag)
        by_run = defaultdict(list)
        for row in self._database.fetch_rows(query):
            by_run[row["run"]].append(row["tag"])
        return dict(by_run)

    def put_tag(self, run: DatabaseRow, tag: str) -> None:
        """Add `tag` to `run`, and remove it from any other run of the series."""
        series = sa.select(runs.c.id).filter_by(dataset=run["dataset"], series=run["series"])
        existing_run = sa.select(runs.c.id, sa.literal(tag)).filter_by(id=run["id"])
        with self._database.lock_dataset(run["dataset"]) as connection:
            connection.execute(tags.delete().where(tags.c.tag == tag, tags.c.run.in_(series)))
            connection.execute(tags.insert().from_select(["run", "tag"], existing_run))

    def delete_tag(self, run: DatabaseRow, tag: str) -> None:
        """Remove `tag` from `run`."""
        with self._database.lock_dataset(run["dataset"]) as connection:
            connection.execute(tags.delete().filter_by(run=run["id"], tag=tag))


def _build_conditions(dataset: str, filters: RunFilter) -> list[sa.ColumnElement[bool]]:
    conditions = [runs.c.dataset == dataset]
    for name, value in filters.select_options(RunFilter).get_declared_values().items():
        if name == "tag":
            conditions.append(_has_tag(value))
        elif name in ("iou_type", "protocol"):
            conditions.append(runs.c.scoring[name].as_string() == value)
        else:
            conditions.append(runs.c[name] == value)
    return conditions


def _has_tag(tag: str) -> sa.ColumnElement[bool]:
    return runs.c.id.in_(sa.select(tags.c.run).filter_by(tag=tag))
