"""Analyses of stored runs and datasets."""

from evalsvc.analysis.anchors import compute_anchor_fit
from evalsvc.analysis.registry import run_analyses
from evalsvc.errors import InputError
from evalsvc.evaluation.report import get_analysis_options
from evalsvc.gate.bootstrap import compute_intervals
from evalsvc.schemas.analyses import Analyses, AnchorFit, AnchorOptions
from evalsvc.schemas.gate import Intervals, Resampling
from evalsvc.schemas.option_types import AnalysisName
from evalsvc.schemas.options import AnalysisOptions
from evalsvc.schemas.runs import AnalysisQuery
from evalsvc.server.services import datasets, runs
from evalsvc.server.services.store import Store

_THRESHOLD_OPTIONS = {"score_threshold", "precision_floor", "recall_floor"}


def analyze_run(store: Store, run_id: str, name: AnalysisName, query: AnalysisQuery) -> Analyses:
    """Compute the analysis `name` for a stored run.

    With `query.thresholds_from`, the score thresholds are selected on that run. Raises `InputError`
    if `query.score_threshold` is also set.
    """
    if query.thresholds_from is not None:
        if query.score_threshold is not None:
            raise InputError(
                "invalid_option",
                f"thresholds_from={query.thresholds_from} cannot be combined with "
                f"score_threshold={query.score_threshold}. Set one of them, not both.",
            )
        threshold_analysis: AnalysisName = "counting" if name == "counting" else "operating_point"
        selection = getattr(
            _analyze_stored_run(store, query.thresholds_from, threshold_analysis, query),
            threshold_analysis,
        )
        query = query.model_copy(update={"score_threshold": selection.thresholds})
    return _analyze_stored_run(store, run_id, name, query)


def _analyze_stored_run(
    store: Store, run_id: str, name: AnalysisName, query: AnalysisQuery
) -> Analyses:
    """Default each option that `query` omits to the run's submitted value, as its pages do."""
    run = store.runs.get_run(run_id)
    declared = query.select_options(AnalysisOptions).get_declared_values()
    submitted = get_analysis_options(runs.read_run(store, run))
    if declared.keys() & _THRESHOLD_OPTIONS:
        submitted = {key: submitted[key] for key in submitted.keys() - _THRESHOLD_OPTIONS}
    options = AnalysisOptions.parse(submitted).model_copy(update=declared)
    return run_analyses(runs.load_scored_run(store, run), [name], options)


def compute_run_intervals(store: Store, run_id: str, resampling: Resampling) -> Intervals:
    """Return bootstrap confidence intervals for the metrics of a stored run."""
    run = runs.load_scored_run(store, store.runs.get_run(run_id))
    return compute_intervals(run, resampling)


def fit_dataset_anchors(store: Store, dataset: str, options: AnchorOptions) -> AnchorFit:
    """Fit anchor boxes to the ground truth of the current version of `dataset`."""
    ground_truth = datasets.load_ground_truth(store, store.catalog.get_version(dataset))
    return compute_anchor_fit(ground_truth, options)
