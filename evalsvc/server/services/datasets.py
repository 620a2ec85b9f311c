"""Stored datasets. A version is an uploaded file, its options and the labels parsed from it."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from evalsvc.errors import InputError, LimitError, NotFoundError, quote_value
from evalsvc.evaluation.inputs import to_ground_truth
from evalsvc.evaluation.pipeline import Evaluation, run_evaluation
from evalsvc.schemas.options import GroundTruthOptions, Options
from evalsvc.schemas.report import Finding, Report
from evalsvc.schemas.runs import DATASET_NAME, Dataset, Page, Paging, PushOptions, StoredOptions
from evalsvc.server.services import version_files
from evalsvc.server.services.integrity import stored_files
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import DatabaseRow
from evalsvc.server.storage.ground_truth_file import SerializedGroundTruth, serialize_ground_truth
from evalsvc.structures.ground_truth import GroundTruth

_LAST_NUMBERED_REVISION = 2  # 0.2.0 hashed this into an id if 0.1.0 had parsed other labels


def validate_dataset_name(name: str) -> str:
    """Return `name`, or raise `InputError` if it is not a valid dataset name."""
    if not re.fullmatch(DATASET_NAME, name):
        raise InputError(
            "invalid_name",
            f"Invalid dataset name {quote_value(name)}. Use up to 100 letters, digits, dots, "
            "hyphens and underscores, starting with a letter or a digit.",
        )
    return name


def push_dataset_version(
    store: Store,
    name: str,
    content: memoryview,
    push_options: PushOptions,
    *,
    boxes_only: bool = False,
) -> tuple[Dataset, bool]:
    """Parse `content` as ground truth and make it the current version of the dataset `name`.

    `boxes_only` is for a file whose other shapes exceed the memory limit. Returns the version and
    whether it is new. Raises `InputError` if `content` is invalid.
    """
    options = push_options.select_options(GroundTruthOptions)
    if push_options.format and not push_options.gt_format:
        options = options.model_copy(update={"gt_format": push_options.format})
    decompressed = stored_files.decompress_ground_truth(content)
    ground_truth = to_ground_truth(decompressed, options)
    if boxes_only:
        ground_truth = _skip_shapes(ground_truth)
    columns = serialize_ground_truth(ground_truth)
    # Hash the applied options, so that an explicit default does not create a new version.
    applied = ground_truth.options.model_dump(mode="json", exclude_none=True)
    compute_id = partial(stored_files.compute_version_id, decompressed, applied)
    version = _resolve_version_id(store, name, content, columns, compute_id)
    if stored := store.catalog.set_current_version(name, version):
        return Dataset(**stored), False
    files, file_values = version_files.prepare_files(content, columns)
    row: dict[str, Any] = {
        "name": name,
        "version": version,
        "options": applied,
        "reader_revision": version_files.NO_LEGACY_READER,
        "created_at": time.time(),
        "findings": [finding.model_dump() for finding in ground_truth.findings],
        **version_files.count_labels(ground_truth),
        **file_values,
    }
    blob_prefix = store.save_blobs_and_row("datasets", files, row, store.catalog.add_version)
    return Dataset(**row), blob_prefix is not None


def _skip_shapes(ground_truth: GroundTruth) -> GroundTruth:
    """Return `ground_truth` with a finding, and an error in place of all shapes but its boxes."""
    message = (
        "The shapes of ground_truth exceeded the memory limit when it was pushed, so only "
        "iou_type=bbox can be evaluated. Increase EVALSVC_MEMORY_BYTES and push it again."
    )

    def reject_shapes(*_: object) -> NoReturn:
        raise LimitError("too_large_for_memory", message)

    findings = (*ground_truth.findings, Finding(code="too_large_for_memory", message=message))
    return replace(ground_truth, raw_shapes={}, find_shapes=reject_shapes, findings=findings)


def _resolve_version_id(
    store: Store,
    name: str,
    upload: memoryview,
    columns: SerializedGroundTruth,
    compute_id: Callable[[int | str | None], str],
) -> str:
    """Return the id of the stored version with this `upload` and these labels, or an unused id.

    Repairs or converts each stored version of `upload` that it compares with.
    """
    for revision in (None, _LAST_NUMBERED_REVISION, columns.labels_hash):
        version = compute_id(revision)
        stored = store.catalog.find_version(name, version)
        if stored is None and revision is None:
            break  # a file's first version has the same id in every store and release
        if stored is None:
            continue
        if version_files.restore_files(store, stored, upload, columns) == columns.labels_hash:
            break
    return version


def check_dataset_exists(store: Store, name: str) -> None:
    """Raise `NotFoundError` if there is no dataset `name`."""
    store.catalog.get_version(name)


def describe_dataset(store: Store, name: str) -> Dataset:
    """Return the current version of the dataset `name`, or raise `NotFoundError`."""
    return Dataset(**store.catalog.get_version(name))


def list_versions(store: Store, name: str) -> Page[Dataset]:
    """Return all versions of the dataset `name`, newest first, or raise `NotFoundError`."""
    rows = store.catalog.list_versions(name) or [
        store.catalog.get_version(name)
    ]  # which raises a 404
    return Page(items=[Dataset(**row) for row in reversed(rows)], next=None)


def list_datasets(store: Store, paging: Paging) -> Page[Dataset]:
    """Return one page of datasets in name order, each at its current version."""
    rows = store.catalog.list_datasets(paging.cursor, paging.limit + 1)
    items = [Dataset(**row) for row in rows[: paging.limit]]
    return Page(items=items, next=items[-1].name if len(rows) > paging.limit else None)


def delete_dataset(store: Store, name: str, *, with_runs: bool) -> None:
    """Delete the dataset `name`. Raises `ConflictError` if it has runs, unless `with_runs`."""
    check_dataset_exists(store, name)
    store.delete_rows_and_blobs(lambda: store.catalog.delete_dataset(name, with_runs=with_runs))


def make_deleted_dataset_error(name: str) -> NotFoundError:
    """Return the error for a dataset that was deleted while a request was writing to it."""
    return NotFoundError(
        "unknown_dataset", f"The dataset {quote_value(name)} has just been deleted. Push it again."
    )


def load_ground_truth(store: Store, version: DatabaseRow) -> GroundTruth:
    """Return the ground truth of the `version` row, from the cache or from its stored columns."""
    return store.cache.get_or_load(
        version["folder"], lambda: version_files.read_ground_truth(store, version)
    )


def evaluate_on_dataset(
    store: Store, name: str, content: memoryview, options: StoredOptions
) -> Report:
    """Evaluate the predictions in `content` on the dataset `name` without storing a run."""
    version = store.catalog.get_version(name, options.version)
    return evaluate_on_version(store, version, content, options).report


def evaluate_on_version(
    store: Store, version: DatabaseRow, content: memoryview, options: StoredOptions
) -> Evaluation:
    """Evaluate the predictions in `content` on the ground truth of the `version` row."""
    ground_truth = load_ground_truth(store, version)
    evaluation = run_evaluation(ground_truth, content, options.select_options(Options))
    if options.iou_type != "bbox":
        store.cache.put_value(
            version["folder"], ground_truth
        )  # update its size: shapes are now loaded
    return evaluation
