"""Filters and sorts the rows of a case table by a `CaseQuery`."""

from collections.abc import Iterator, Sequence

import numpy as np

from evalsvc.analysis.cases.table import (
    CHANGES,
    ERRORS,
    OUTCOMES,
    CaseTable,
    CodeArray,
    take_with_fill,
)
from evalsvc.analysis.scoring import ScoredRun
from evalsvc.analysis.slices import find_images_in_slice
from evalsvc.engine.greedy_matcher import NO_MATCH
from evalsvc.errors import InputError, NotFoundError, format_examples, quote_value
from evalsvc.loading.lookup import find_indices_by_name_or_id
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, find_true_indices
from evalsvc.schemas.cases import CaseOrder, CaseQuery, make_class_keys
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.tables import ImageInfoTable

_DEFAULT_OUTCOMES = [name for name in OUTCOMES if name != "ignored"]


def select_cases(table: CaseTable, query: CaseQuery) -> IndexArray:
    """Return the indices of the rows of `table` that match `query`, in `query.sort` order."""
    is_selected = _has_any_code(table.outcome, OUTCOMES, query.outcome or _DEFAULT_OUTCOMES)
    for condition in _build_filter_masks(table, query):
        is_selected &= condition
    rows = find_true_indices(is_selected)
    # NaN sorts last: a false negative has no score, and a false positive has no overlap.
    return rows.take(np.argsort(_compute_sort_key(table, query.sort)[rows], kind="stable"))


def find_image_index(images: ImageInfoTable, image_id: int | str) -> int:
    """Return the index of `image_id` in `images`. Raises `NotFoundError` if it is unknown."""
    [row] = find_indices_by_id([image_id], images.ids)
    if row == UNKNOWN:
        raise NotFoundError(
            "unknown_image", f"The dataset has no image with id {quote_value(image_id)}."
        )
    return int(row)


def find_class_label(run: ScoredRun, key: int | str) -> int:
    """Return the label of the class with the name or id `key`, or raise `InputError`."""
    keys = list(make_class_keys(run.classes).values())
    if key in keys:
        return keys.index(key)
    [label] = find_indices_by_name_or_id([key], run.ground_truth.joinable_classes)
    if label == UNKNOWN or run.scoring.class_agnostic:
        known = format_examples(keys, 20)
        raise InputError(
            "invalid_option", f"Unknown class {quote_value(key)}: expected one of {known}."
        )
    return int(label)


def get_area_range_names(run: ScoredRun) -> list[str]:
    """Return the names of the run's area ranges except "all", or none without image sizes."""
    if run.ground_truth.has_no_image_sizes:
        return []
    return [name for name in run.match_result.protocol.area_ranges if name != "all"]


def _build_filter_masks(table: CaseTable, query: CaseQuery) -> Iterator[BoolArray]:
    run = table.current.run
    if query.error is not None:
        yield table.error == ERRORS.index(query.error)
    if query.class_ is not None:
        yield table.label == find_class_label(run, query.class_)
    if query.taken_for is not None:
        yield table.annotation != NO_MATCH
        yield table.predicted_label == find_class_label(run, query.taken_for)
    for key in query.not_taken_for or []:
        yield table.predicted_label != find_class_label(run, key)
    if query.size is not None:
        low, high = _get_area_range(run, query.size)
        yield (table.area >= low) & (table.area <= high)
    if query.min_score is not None:
        yield table.score >= query.min_score
    if query.max_score is not None:
        yield table.score <= query.max_score
    for condition in query.slice or []:
        yield find_images_in_slice(run.ground_truth, condition).take(table.image)
    if query.image_id is not None:
        yield table.image == find_image_index(run.ground_truth.images, query.image_id)
    if changes := _get_requested_changes(query):
        yield _has_any_code(table.change, CHANGES, changes)


def _get_requested_changes(query: CaseQuery) -> Sequence[str]:
    if query.change:
        if query.baseline is None:
            raise InputError(
                "missing_baseline",
                f"change={','.join(query.change)} requires a baseline. Set baseline to a run id, "
                "branch, tag or commit.",
            )
        return query.change
    has_outcome_filter = query.outcome or query.error
    return CHANGES if query.baseline and not has_outcome_filter else ()


def _has_any_code(codes: CodeArray, names: Sequence[str], requested: Sequence[str]) -> BoolArray:
    return take_with_fill(np.array([name in requested for name in names]), codes, fill=False)


def _get_area_range(run: ScoredRun, name: str) -> tuple[float, float]:
    if name not in get_area_range_names(run):
        known = format_examples(get_area_range_names(run))
        raise InputError(
            "invalid_option",
            f"Invalid size {quote_value(name)}. The run's area ranges are: {known}.",
        )
    return run.match_result.protocol.area_ranges[name]


def _compute_sort_key(table: CaseTable, order: CaseOrder) -> Float64Array | IndexArray:
    match order:
        case "highest_score":
            return -_get_scores_with_fallback(table)
        case "lowest_score":
            return _get_scores_with_fallback(table)
        case "largest":
            return -table.area
        case "smallest":
            return table.area
        case "image":
            return table.image
        case "loosest":
            if table.baseline is None:
                return table.overlap
            return table.overlap - take_with_fill(
                table.baseline.matched_overlap, table.annotation, fill=np.nan
            )


def _get_scores_with_fallback(table: CaseTable) -> Float64Array:
    """Return each case's score. A lost annotation uses the score of its baseline match."""
    if table.baseline is None:
        return table.score
    annotation_scores = take_with_fill(
        table.baseline.outcomes.predictions.score,
        table.baseline.matched_detection_index,
        fill=np.nan,
    )
    baseline_scores = take_with_fill(annotation_scores, table.annotation, fill=np.nan)
    return np.where(np.isnan(table.score), baseline_scores, table.score)
