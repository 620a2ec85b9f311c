"""Stored runs and their tags.

A run is a report and the predictions from which any analysis can be recomputed. A tag, such as
v1.0, names one run in each series.
"""

import re
import secrets
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from evalsvc.analysis.scoring import ScoredRun, score_run
from evalsvc.errors import InputError, NotFoundError, format_examples, quote_value
from evalsvc.formats.coco.export import encode_coco_results
from evalsvc.schemas.options import PredictionOptions
from evalsvc.schemas.report import Report
from evalsvc.schemas.runs import TAG_NAME, Run, RunInfo, RunLabels, RunOptions
from evalsvc.server.services import datasets, series
from evalsvc.server.services.integrity import stored_files
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.storage import predictions_file
from evalsvc.server.storage.database import DatabaseRow
from evalsvc.server.storage.predictions_file import StoredPredictions
from evalsvc.structures.ground_truth import GroundTruth

_TIME_EPSILON_SECONDS = 1e-4


def record_run(
    store: Store,
    dataset: str,
    content: memoryview,
    options: RunOptions,
    key: str | None,
    *,
    job: DatabaseRow | None = None,
    run_id: str | None = None,
) -> Run:
    """Evaluate the predictions in `content` on `dataset`, store the run and return it.

    If the idempotency key `key` already has a run, returns that run instead. A queued `job` keeps
    the dataset version and the position in history that it had when it was submitted.
    """
    arrived_at = job["created_at"] if job else time.time()
    fingerprint = compute_request_fingerprint(content, options) if key else None
    if existing := find_run_by_idempotency_key(store, dataset, key, fingerprint):
        return existing
    version = store.catalog.get_version(dataset, job["version"] if job else options.version)
    run, report = datasets.evaluate_on_version(store, version, content, options)
    scoring = series.serialize_scoring(options)
    row: dict[str, Any] = {
        "id": run_id or secrets.token_hex(8),
        "dataset": dataset,
        "version": version["version"],
        "branch": options.branch,
        "commit": options.commit,
        "commit_seen_at": compute_commit_timestamp(store, dataset, options, arrived_at),
        "ancestors": options.ancestors or [],
        "model": options.model,
        "metadata": options.metadata or {},
        "created_at": time.time(),
        "summary": report.summary,
        "scoring": scoring,
        "scoring_id": series.compute_scoring_id(scoring),
        "series": series.compute_series_id(options.model, scoring),
        "declared_options": sorted(options.select_options(PredictionOptions).get_declared_values()),
        "idempotency_key": key,
        "fingerprint": fingerprint,
    }
    files: dict[str, bytes | memoryview] = {
        stored_files.REPORT: report.model_dump_json().encode(),
        stored_files.PREDICTIONS: predictions_file.serialize_predictions(
            run.detections, run.ground_truth
        ),
    }
    row["checksums"] = stored_files.compute_checksums(files)
    if store.save_blobs_and_row("runs", files, row, store.runs.add_run):
        store.cache.put_value(row["id"], run)
        return _build_run(row | {"verdict": None, "acceptance": None}, report, tags=[])
    if existing := find_run_by_idempotency_key(store, dataset, key, fingerprint):
        return existing  # a concurrent retry stored the run first
    raise datasets.make_deleted_dataset_error(dataset)


def compute_commit_timestamp(
    store: Store, dataset: str, labels: RunLabels, arrived_at: float
) -> float:
    """Return the timestamp that orders `labels.commit` among its branch's commits.

    It is the earliest of `arrived_at`, the commit's first run and just before any descendant's, so
    that neither a retry nor a slow job makes an old commit the newest.
    """
    if labels.commit is None:
        return arrived_at
    times = [arrived_at]
    if existing := store.runs.find_commit_timestamp(dataset, labels.branch, labels.commit):
        times.append(existing)
    if descendant := store.runs.find_descendant_timestamp(dataset, labels.branch, labels.commit):
        times.append(descendant - _TIME_EPSILON_SECONDS)
    return min(times)


def compute_request_fingerprint(content: memoryview, options: RunOptions) -> str:
    """Return a checksum of a submission. CRC-32 is enough to detect accidental key reuse."""
    options_json = options.model_dump_json(exclude_unset=True).encode()
    return f"{len(content)}-{zlib.crc32(content):x}-{zlib.crc32(options_json):x}"


def find_run_by_idempotency_key(
    store: Store, dataset: str, key: str | None, fingerprint: str | None
) -> Run | None:
    """Return the run that `key` created, if any. Raises `InputError` if `fingerprint` differs."""
    row = store.runs.find_run(dataset=dataset, idempotency_key=key) if key else None
    return read_run(store, check_fingerprint(row, "run", fingerprint)) if row else None


def check_fingerprint(row: DatabaseRow, resource_name: str, fingerprint: str | None) -> DatabaseRow:
    """Return the run or job `row`, or raise `InputError` if it has another `fingerprint`."""
    if row["fingerprint"] != fingerprint:
        raise InputError(
            "idempotency_key_reused",
            f"Idempotency-Key {quote_value(row['idempotency_key'])} already created "
            f"{resource_name} {row['id']} from different predictions or options. Use a new key.",
        )
    return row


def get_run(store: Store, run_id: str) -> Run:
    """Return the run `run_id` with its report, or raise `NotFoundError`."""
    return read_run(store, store.runs.get_run(run_id))


def read_run(store: Store, row: DatabaseRow) -> Run:
    """Return the run in `row` with its report, which is read from the blob store."""
    content = stored_files.read_verified_file(store.blobs, row, stored_files.REPORT)
    report = Report.model_validate_json(bytes(content))
    return _build_run(
        dict(row), report, store.runs.get_tags_by_run(row["dataset"]).get(row["id"], [])
    )


def _build_run(row: Mapping[str, Any], report: Report, tags: list[str]) -> Run:
    scoring = series.format_run_scoring(row)
    return Run(**{**row, **vars(report), "scoring": scoring, "tags": tags})


def describe_run_rows(store: Store, dataset: str, rows: Sequence[DatabaseRow]) -> list[RunInfo]:
    """Convert run `rows` of `dataset` to `RunInfo`, without reading their reports."""
    tags = store.runs.get_tags_by_run(dataset)
    row_by_scoring_id = {row["scoring_id"]: row for row in rows}
    descriptions = {key: series.format_run_scoring(row) for key, row in row_by_scoring_id.items()}
    return [
        RunInfo(
            **{**row, "scoring": descriptions[row["scoring_id"]], "tags": tags.get(row["id"], [])}
        )
        for row in rows
    ]


def describe_run(store: Store, run_id: str) -> RunInfo:
    """Return the run `run_id` without its report, or raise `NotFoundError`."""
    row = store.runs.get_run(run_id)
    return describe_run_rows(store, row["dataset"], [row])[0]


def delete_run(store: Store, run_id: str) -> None:
    """Delete the run `run_id`. Raises `ConflictError` if it has a tag."""
    store.delete_rows_and_blobs(lambda: store.runs.delete_run(run_id))


def load_scored_run(store: Store, row: DatabaseRow) -> ScoredRun:
    """Return the match result of the run in `row`, from the cache or by matching again."""

    def recompute_matches() -> ScoredRun:
        ground_truth = load_run_ground_truth(store, row)
        detections, subset = load_run_predictions(store, row, ground_truth)
        return score_run(ground_truth, detections, series.parse_run_scoring(row), subset)

    return store.cache.get_or_load(row["id"], recompute_matches)


def export_predictions(store: Store, run_id: str) -> list[bytes]:
    """Return a run's evaluated predictions as chunks of a COCO results file."""
    row = store.runs.get_run(run_id)
    ground_truth = load_run_ground_truth(store, row)
    detections = load_run_predictions(store, row, ground_truth).detections
    return list(encode_coco_results(detections, ground_truth.images, ground_truth.classes))


def load_run_ground_truth(store: Store, row: DatabaseRow) -> GroundTruth:
    """Return the ground truth of the dataset version that the run in `row` was evaluated on."""
    return datasets.load_ground_truth(
        store, store.catalog.get_version(row["dataset"], row["version"])
    )


def load_run_predictions(
    store: Store, row: DatabaseRow, ground_truth: GroundTruth
) -> StoredPredictions:
    """Read the stored predictions of the run in `row`, indexed against `ground_truth`."""
    content = stored_files.read_verified_file(store.blobs, row, stored_files.PREDICTIONS)
    return predictions_file.deserialize_predictions(
        content, ground_truth, row["scoring"]["iou_type"]
    )


def put_tag(store: Store, settings: Settings, run_id: str, tag: str) -> RunInfo:
    """Tag a run, and remove `tag` from any other run of its series.

    Raises `InputError` if `tag` is invalid or is the name of a branch.
    """
    run = store.runs.get_run(run_id)
    if not re.fullmatch(TAG_NAME, tag):
        raise InputError(
            "invalid_name",
            f"Invalid tag {quote_value(tag)}. Use up to 100 letters, digits, dots, hyphens, plus "
            "signs and underscores, starting with a letter or a digit.",
        )
    if settings.is_protected_branch(tag) or store.runs.has_multiple_commits(run["dataset"], tag):
        detail = (
            f"The tag {quote_value(tag)} is a branch name, and would shadow that branch as a "
            "baseline. Use another name."
        )
        raise InputError("invalid_name", detail)
    store.runs.put_tag(run, tag)
    return describe_run(store, run_id)


def delete_tag(store: Store, run_id: str, tag: str) -> None:
    """Remove `tag` from a run. Raises `NotFoundError` if the run does not have it."""
    run = store.runs.get_run(run_id)
    tags = store.runs.get_tags_by_run(run["dataset"]).get(run_id, [])
    if tag not in tags:
        detail = (
            f"Run {run_id} has no tag {quote_value(tag)}. Its tags: {format_examples(tags, 30)}."
        )
        raise NotFoundError("unknown_tag", detail)
    with store.database.use_disk_reserve():
        store.runs.delete_tag(run, tag)
