"""Lists a dataset's series and runs."""

import re
from collections.abc import Sequence

from evalsvc.errors import InputError, NotFoundError, format_examples, quote_value
from evalsvc.schemas.runs import Page, RunFilter, RunInfo, RunQuery, Series
from evalsvc.server.services.datasets import check_dataset_exists
from evalsvc.server.services.runs import describe_run_rows
from evalsvc.server.services.series import DEFAULT_SCORING_ID, select_default_series
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import DatabaseRow

_MAX_BADGE_MODEL_LENGTH = 40


def list_series(store: Store, dataset: str, filters: RunFilter) -> list[Series]:
    """Return each series with a run that matches `filters`, oldest series first."""
    check_dataset_exists(store, dataset)
    last_runs = store.runs.list_series(dataset, filters)
    return [
        Series(id=run.series, model=run.model, scoring=run.scoring, runs=row["runs"], last_run=run)
        for row, run in zip(last_runs, describe_run_rows(store, dataset, last_runs), strict=True)
    ]


def list_runs(store: Store, dataset: str, query: RunQuery) -> Page[RunInfo]:
    """Return one page of runs, newest first or ranked by the metric `query.sort`.

    Raises `InputError` if `query.cursor` or `query.sort` is invalid.
    """
    version = store.catalog.get_version(dataset, query.version)["version"]
    if query.cursor and not re.fullmatch("[0-9]{1,9}", query.cursor):
        raise InputError(
            "invalid_option",
            f'Invalid cursor={quote_value(query.cursor)}. Use "next" from the previous page.',
        )
    position = int(query.cursor) if query.cursor else None
    count = query.limit + 1  # the extra row shows whether there is a next page

    if query.sort is None:
        rows = store.runs.list_newest_runs(dataset, query, count, before=position)
        next_position = rows[-2]["number"] if len(rows) == count else None
    else:
        version_filter = query.model_copy(update={"version": version})
        rows = rank_runs(store, dataset, version_filter, query.sort, count, skip=position or 0)
        next_position = (position or 0) + query.limit if len(rows) == count else None
    items = describe_run_rows(store, dataset, rows[: query.limit])
    return Page(items=items, next=None if next_position is None else str(next_position))


def rank_runs(
    store: Store, dataset: str, filters: RunFilter, metric: str, count: int, skip: int
) -> Sequence[DatabaseRow]:
    """Return up to `count` run rows in order of `metric`, after the first `skip`.

    Metrics are not comparable across scoring options, so only the runs with the default series'
    scoring are ranked. Raises `InputError` if their summary has no `metric`.
    """
    default_series = _find_default_series(store, dataset, filters)
    if default_series is None:
        return []
    if metric not in default_series["summary"]:
        metric_names = ", ".join(default_series["summary"])
        detail = f"sort={quote_value(metric)} is not a metric. Use one of: {metric_names}."
        raise InputError("invalid_option", detail)
    return store.runs.list_ranked_runs(
        dataset, filters, default_series["scoring_id"], metric, count, skip
    )


def select_series_id(store: Store, dataset: str, filters: RunFilter) -> str | None:
    """Return the id of the series for a chart or badge, or None if no run matches `filters`.

    Raises `NotFoundError` if `filters.series` does not exist.
    """
    if filters.series and not store.runs.find_run(dataset=dataset, series=filters.series):
        known = format_examples(
            (run["series"] for run in store.runs.list_series(dataset, RunFilter())), 30
        )
        detail = (
            f"Dataset {quote_value(dataset)} has no series {quote_value(filters.series)}. Its "
            f"series: {known}."
        )
        raise NotFoundError("unknown_series", detail)
    default_series = _find_default_series(store, dataset, filters)
    return None if default_series is None else str(default_series["series"])


def _find_default_series(store: Store, dataset: str, filters: RunFilter) -> DatabaseRow | None:
    """Prefer the series on the main branch, because any pull request can start a series."""
    branch_filter = filters.model_copy(update={"branch": filters.branch or "main"})
    return select_default_series(
        store.runs.list_series(dataset, branch_filter) or store.runs.list_series(dataset, filters)
    )


def get_badge_content(store: Store, dataset: str, filters: RunFilter) -> tuple[str, float | None]:
    """Return the badge's label, and the mAP of the selected series' newest commit, if any."""
    check_dataset_exists(store, dataset)
    series = select_series_id(store, dataset, filters)
    if series is None:
        return "mAP", None
    run = store.runs.find_newest_commit_run(dataset, filters.model_copy(update={"series": series}))
    if run is None:
        return "mAP", None
    [info] = describe_run_rows(store, dataset, [run])
    label_parts = []
    if info.model:
        label_parts.append(info.model[:_MAX_BADGE_MODEL_LENGTH])
    if run["scoring_id"] != DEFAULT_SCORING_ID:
        label_parts.append(info.scoring.partition(" with ")[0])
    label_parts.append("mAP")
    return " ".join(label_parts), info.summary.map
