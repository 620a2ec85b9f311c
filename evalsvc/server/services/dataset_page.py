"""Builds the data of a dataset's page: one series on one version, with links to the others."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import Field

from evalsvc.engine.protocols.base import COCO_AREA_RANGES
from evalsvc.schemas.option_types import Label
from evalsvc.schemas.options import OptionsModel
from evalsvc.schemas.runs import Dataset, RunFilter, RunInfo, Series
from evalsvc.server.services import datasets, run_lists, runs
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.storage.database import DatabaseRow
from evalsvc.structures.ground_truth import GroundTruth

_RUNS_PER_PAGE = 50
_MAX_CHART_RUNS = 1000
_MAX_METADATA_COLUMNS = 12

ClassAreaCounts = tuple[str | int | None, ...]


class DatasetView(OptionsModel):
    """The query parameters of the page, which hold all of its state."""

    version: Label | None = None
    series: Label | None = None
    branch: Label | None = None
    sort: Label = "time"
    page: int = Field(default=1, ge=1, le=10**6)
    # The ids of the two runs that are selected for comparison.
    baseline: Label | None = None
    run: Label | None = None


class ChartHistory(NamedTuple):
    """The runs in the history chart, and the branch that is drawn as the baseline."""

    runs: list[RunInfo]
    baseline_branch: str | None


class RunTable(NamedTuple):
    """One page of the run table, with the selected runs that are on other pages."""

    runs: list[RunInfo]
    offset: int
    total: int
    selected_on_other_pages: list[RunInfo]

    @property
    def metadata_names(self) -> list[str]:
        """The most frequent metadata keys among `runs`. Each gets a column."""
        counts = Counter(name for run in self.runs for name in run.metadata)
        return [name for name, _ in counts.most_common(_MAX_METADATA_COLUMNS)]


class DatasetPage(NamedTuple):
    """The template variables of a dataset's page."""

    dataset: Dataset
    versions: list[Dataset]
    current_version: str
    runs_by_version: dict[str | None, int]
    classes: list[ClassAreaCounts]
    all_series: list[Series]
    series: Series | None
    branches: list[str]
    history: ChartHistory
    run_table: RunTable


def build_dataset_page(
    store: Store, settings: Settings, name: str, view: DatasetView
) -> DatasetPage:
    """Load the page of the dataset `name` for the version, series and branch in `view`."""
    version = store.catalog.get_version(name, view.version)
    version_filter = RunFilter(version=version["version"])
    all_series = run_lists.list_series(store, name, version_filter)
    series_id = run_lists.select_series_id(
        store, name, _add_filters(version_filter, series=view.series)
    )
    series_filter = _add_filters(version_filter, series=series_id)
    filters = _add_filters(series_filter, branch=view.branch)

    runs_by_branch = store.runs.count_runs(name, series_filter, "branch")
    branches = [branch for branch in runs_by_branch if branch is not None]
    total = runs_by_branch.get(view.branch, 0) if view.branch else sum(runs_by_branch.values())
    return DatasetPage(
        dataset=Dataset(**version),
        versions=datasets.list_versions(store, name).items,
        current_version=store.catalog.get_version(name)["version"],
        runs_by_version=store.runs.count_runs(name, RunFilter(), "version"),
        classes=_count_annotations_by_area(datasets.load_ground_truth(store, version)),
        all_series=all_series,
        series=next((each for each in all_series if each.id == series_id), None),
        branches=sorted(
            branches, key=lambda branch: (not settings.is_protected_branch(branch), branch)
        ),
        history=_load_chart_history(
            store, name, filters, _select_baseline_branch(branches, settings)
        ),
        run_table=_load_run_table(store, name, filters, view, total),
    )


def _add_filters(filters: RunFilter, **extra_filters: str | None) -> RunFilter:
    return RunFilter.parse(filters.get_declared_values() | extra_filters)


def _select_baseline_branch(branches_by_run_count: list[str], settings: Settings) -> str | None:
    protected = [branch for branch in branches_by_run_count if settings.is_protected_branch(branch)]
    return next(iter(protected or branches_by_run_count), None)


def _load_chart_history(
    store: Store, name: str, filters: RunFilter, baseline_branch: str | None
) -> ChartHistory:
    """Query the baseline branch separately, so that no filter or row limit excludes its runs."""
    rows = list(store.runs.list_newest_runs(name, filters, _MAX_CHART_RUNS))
    if baseline_branch is not None:
        baseline_filter = _add_filters(filters, branch=baseline_branch)
        rows = [row for row in rows if row["branch"] != baseline_branch]
        rows += store.runs.list_newest_runs(name, baseline_filter, _MAX_CHART_RUNS)
    return ChartHistory(runs.describe_run_rows(store, name, rows), baseline_branch)


def _load_run_table(
    store: Store, name: str, filters: RunFilter, view: DatasetView, total: int
) -> RunTable:
    skip = (view.page - 1) * _RUNS_PER_PAGE
    if view.sort == "time":
        rows = store.runs.list_newest_runs(name, filters, _RUNS_PER_PAGE, skip=skip)
    else:
        rows = run_lists.rank_runs(store, name, filters, view.sort, _RUNS_PER_PAGE, skip)
    return RunTable(
        runs=runs.describe_run_rows(store, name, rows),
        offset=skip,
        total=total,
        selected_on_other_pages=runs.describe_run_rows(
            store, name, _find_unlisted_selected_runs(rows, store, name, view)
        ),
    )


def _find_unlisted_selected_runs(
    rows: Sequence[DatabaseRow], store: Store, name: str, view: DatasetView
) -> list[DatabaseRow]:
    """Return the runs selected in `view` that are not in `rows`, skipping deleted ones."""
    listed_ids = {row["id"] for row in rows}
    selected_ids = dict.fromkeys(
        run_id for run_id in (view.baseline, view.run) if run_id and run_id not in listed_ids
    )
    found = (store.runs.find_run(dataset=name, id=run_id) for run_id in selected_ids)
    return [row for row in found if row is not None]


def _count_annotations_by_area(ground_truth: GroundTruth) -> list[ClassAreaCounts]:
    """Return each class's name and its annotation count, in total and per COCO area range."""
    annotations = ground_truth.annotations
    columns: list[list[int] | list[None]] = []
    for name, (low, high) in COCO_AREA_RANGES.items():
        if ground_truth.has_no_image_sizes and name != "all":
            columns.append([None] * annotations.class_count)
        else:
            in_range = (annotations.area >= low) & (annotations.area <= high) & ~annotations.crowd
            counts = np.bincount(annotations.label[in_range], minlength=annotations.class_count)
            columns.append(counts.tolist())
    names = map(ground_truth.classes.get_display_name, range(annotations.class_count))
    return list(zip(names, *columns, strict=True))
