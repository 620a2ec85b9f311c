"""Add to a `several_splits` error a fix that selects the split that the predictions cover."""

from collections.abc import Callable

import numpy as np

from evalsvc.errors import InputError, quote_value
from evalsvc.evaluation.inputs import (
    GroundTruthInput,
    LoadedPredictions,
    PredictionsInput,
    to_ground_truth,
)
from evalsvc.formats.registry import open_predictions, read_predictions
from evalsvc.io.split_names import ALL_SPLITS, SeveralSplitsError
from evalsvc.loading.image_join import join_images
from evalsvc.schemas.options import GroundTruthOptions, Options, PredictionOptions
from evalsvc.schemas.report import Report
from evalsvc.structures.raw import RawPredictions

_MIN_SPLIT_COVERAGE = 0.95  # the fraction of a split's images that must have predictions


def add_split_fix(
    error: SeveralSplitsError,
    ground_truth: GroundTruthInput,
    predictions: PredictionsInput,
    options: Options,
    evaluate: Callable[[Options], Report],
) -> InputError:
    """Return an error whose fix has the predicted split and any option that is required next.

    `evaluate` evaluates both inputs under other options. Returns `error` if no split matches.
    """
    if isinstance(predictions, LoadedPredictions):
        return error
    try:
        raw = read_predictions(
            open_predictions(predictions), options.select_options(PredictionOptions)
        )[0]
    except InputError:
        return error

    coverage: dict[str, float] = {}
    for split in (*error.splits, ALL_SPLITS):
        split_options = _select_split(options, split)
        coverage[split] = _compute_coverage(ground_truth, raw, split_options)
        if coverage[split] >= _MIN_SPLIT_COVERAGE:
            # Splits that each number their images from 0 differ only in how well the boxes match.
            result = _try_evaluation(evaluate, split_options)
            if isinstance(result, InputError) or not _has_no_matches(result):
                return _make_split_error(error, split, result)
    split = max(coverage, key=coverage.__getitem__)
    if coverage[split] == 0:
        return error
    return _make_split_error(error, split, _try_evaluation(evaluate, _select_split(options, split)))


def _try_evaluation(evaluate: Callable[[Options], Report], options: Options) -> Report | InputError:
    try:
        return evaluate(options)
    except InputError as error:
        return error


def _has_no_matches(report: Report) -> bool:
    return any(finding.code == "nothing_fits" for finding in report.findings)


def _make_split_error(
    error: SeveralSplitsError, split: str, result: Report | InputError
) -> InputError:
    detail = f"{error.detail} The predictions match the split {quote_value(split)}."
    fix = {"split": split}
    if isinstance(result, InputError) and result.fix:
        detail += f" {result.detail}"
        fix |= result.fix
    return InputError(error.code, detail, fix)


def _select_split(options: Options, split: str) -> Options:
    return options.model_copy(update={"split": split})


def _compute_coverage(
    ground_truth: GroundTruthInput, raw: RawPredictions, options: Options
) -> float:
    """Return the fraction of the split's images with predictions, or 0 if any is outside it."""
    try:
        images = to_ground_truth(ground_truth, options.select_options(GroundTruthOptions)).images
        join = join_images(raw, images, options.join_images)
    except InputError:
        return 0
    return len(np.unique(join.rows)) / max(len(images), 1)
