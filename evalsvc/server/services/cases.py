"""Lists the cases (TP, FP, FN) of a stored run, alone or compared with a baseline."""

from dataclasses import dataclass
from typing import NamedTuple

from evalsvc.analysis.cases.description import describe_cases
from evalsvc.analysis.cases.selection import select_cases
from evalsvc.analysis.cases.table import CaseTable, ThresholdedRun, build_case_table
from evalsvc.analysis.context import AnalysisContext
from evalsvc.analysis.operating_point import apply_score_threshold
from evalsvc.analysis.scoring import ScoredRun
from evalsvc.errors import InputError
from evalsvc.evaluation.report import get_analysis_options
from evalsvc.runtime.compute import IndexArray
from evalsvc.schemas.cases import AppliedThreshold, CaseQuery, Cases
from evalsvc.schemas.options import AnalysisOptions
from evalsvc.server.services import runs
from evalsvc.server.services.gating.pairs import load_pair, make_finder
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import DatabaseRow

_CLASSIFICATION_OPTIONS = {"score_threshold", "analysis_iou"}


@dataclass(frozen=True)
class ClassifiedRun:
    """A run's case table, which is cached because it does not depend on the filters."""

    table: CaseTable
    threshold: AppliedThreshold


class CaseList(NamedTuple):
    """The cases that pass a query's filters, and the id of the baseline run, if any."""

    classified: ClassifiedRun
    baseline: str | None
    row_indices: IndexArray  # indices into the case table, filtered and sorted

    def get_page(self, offset: int, limit: int) -> Cases:
        """Return up to `limit` cases, starting at `offset`."""
        table = self.classified.table
        return Cases(
            iou_type=table.current.run.scoring.iou_type,
            iou=table.current.outcomes.iou,
            score_threshold=self.classified.threshold,
            baseline=self.baseline,
            total=len(self.row_indices),
            items=describe_cases(table, self.row_indices[offset:][:limit]),
        )


def get_cases_page(store: Store, run_id: str, query: CaseQuery) -> Cases:
    """Return the page of cases that `query.offset` and `query.limit` select."""
    return load_case_list(store, run_id, query).get_page(query.offset, query.limit)


def load_case_list(store: Store, run_id: str, query: CaseQuery) -> CaseList:
    """Filter and sort the cases of a run according to `query`.

    Raises `InputError` if `query.baseline` does not resolve to a run.
    """
    run = store.runs.get_run(run_id)
    baseline = None if query.baseline is None else _resolve_baseline_row(store, run, query.baseline)
    key = [
        run["folder"],
        query.model_dump_json(include=_CLASSIFICATION_OPTIONS),
        str(query.is_across_classes),
    ]
    if baseline:
        # Runs on two versions are scored on the newer, and a push can change which that is.
        key += [baseline["folder"], store.catalog.get_version(run["dataset"])["version"]]
    classified = store.cache.get_or_load(
        " ".join(key), lambda: _classify_cases(store, run, baseline, query)
    )
    return CaseList(
        classified, baseline["id"] if baseline else None, select_cases(classified.table, query)
    )


def _resolve_baseline_row(store: Store, run: DatabaseRow, name: str) -> DatabaseRow:
    baseline = make_finder(store, run, name).find_baseline(name).likely_baseline
    if baseline is None:
        raise InputError(
            "missing_baseline",
            f"baseline={name} has no earlier run to compare with run {run['id']}. "
            "Set baseline to another branch, tag, commit or run id.",
        )
    return store.runs.get_run(baseline.id)


def _classify_cases(
    store: Store, run: DatabaseRow, baseline: DatabaseRow | None, query: CaseQuery
) -> ClassifiedRun:
    declared = query.model_dump(include=_CLASSIFICATION_OPTIONS, exclude_none=True)
    if baseline is None:
        baseline_run = None
        candidate_run = runs.load_scored_run(store, run)
        values = get_analysis_options(runs.read_run(store, run)) | declared
    else:
        pair = load_pair(store, run["id"], baseline["id"])
        baseline_run, candidate_run = pair.baseline.scored, pair.candidate.scored
        values = {"score_threshold": "all"} | declared  # the gate's default
    is_unthresholded = values.get("score_threshold") == "all"
    if is_unthresholded:
        del values["score_threshold"]
    options = AnalysisOptions.parse(values)

    candidate_kept, threshold = _apply_score_threshold(
        candidate_run, options, is_unthresholded=is_unthresholded
    )
    baseline_kept = (
        None
        if baseline_run is None
        else _apply_score_threshold(baseline_run, options, is_unthresholded=is_unthresholded)[0]
    )
    table = build_case_table(candidate_kept, baseline_kept, across_classes=query.is_across_classes)
    return ClassifiedRun(table, threshold)


def _apply_score_threshold(
    run: ScoredRun, options: AnalysisOptions, *, is_unthresholded: bool
) -> tuple[ThresholdedRun, AppliedThreshold]:
    context = AnalysisContext(run, options)
    outcomes = context.outcomes
    if is_unthresholded:
        return ThresholdedRun.from_all_predictions(run, outcomes), "all"
    is_kept, threshold = apply_score_threshold(context)
    by_class = options.score_threshold or {}
    return ThresholdedRun(run, outcomes, is_kept), by_class if threshold is None else threshold
