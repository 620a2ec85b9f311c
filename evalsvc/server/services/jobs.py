"""Queued submissions, which are stored immediately and evaluated later by a worker."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from evalsvc import limits
from evalsvc.errors import EvalsvcError, NotFoundError, UnavailableError, quote_value
from evalsvc.render.urls import build_url
from evalsvc.runtime.logs import log
from evalsvc.schemas.report import Problem
from evalsvc.schemas.runs import Job, RunOptions
from evalsvc.server.services import datasets, runs
from evalsvc.server.services.integrity import stored_files
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import DatabaseRow
lazy from evalsvc.server.storage.jobs import JobQueue


def enqueue_run(
    store: Store,
    queue: JobQueue,
    dataset: str,
    content: memoryview,
    options: RunOptions,
    key: str | None,
) -> Job | None:
    """Store the predictions in `content` and enqueue a job that evaluates them on `dataset`.

    If the idempotency key `key` already has a job, returns that job. If it already has a run,
    returns None, and `record_run` returns that run. Raises `UnavailableError` if `queue` is full.
    """
    fingerprint = runs.compute_request_fingerprint(content, options) if key else None

    def find_existing_job() -> Job | None:
        row = queue.find_job(dataset=dataset, idempotency_key=key) if key else None
        return _row_to_job(runs.check_fingerprint(row, "job", fingerprint)) if row else None

    if existing := find_existing_job():
        return existing
    if key and store.runs.find_run(dataset=dataset, idempotency_key=key):
        return None
    queue.check_capacity()
    files = {stored_files.UPLOAD: content}
    row = {
        "id": secrets.token_hex(8),
        "dataset": dataset,
        # Pin the version, so that a later push does not change the job's ground truth.
        "version": store.catalog.get_version(dataset, options.version)["version"],
        "options": options.model_dump_json(exclude_unset=True),
        "created_at": time.time(),
        "status": "queued",
        "attempts": 0,
        "idempotency_key": key,
        "fingerprint": fingerprint,
        "checksums": stored_files.compute_checksums(files),
    }
    if store.save_blobs_and_row("jobs", files, row, queue.add_job):
        return _row_to_job(row)
    if concurrent_job := find_existing_job():
        return concurrent_job
    raise datasets.make_deleted_dataset_error(dataset)


def describe_job(store: Store, job_id: str) -> Job:
    """Return the job `job_id`, or raise `NotFoundError`."""
    if store.jobs and (row := store.jobs.find_job(id=job_id)):
        return _row_to_job(row)
    raise NotFoundError(
        "unknown_job", f"There is no job {quote_value(job_id)}. Check the id; finished jobs expire."
    )


def _row_to_job(row: DatabaseRow | dict[str, Any]) -> Job:
    return Job(**row, status_url=build_url(f"/v1/jobs/{row['id']}"))


def count_unfinished_jobs(store: Store) -> int:
    """Return the number of queued and running jobs, or 0 if `store` has no queue."""
    return 0 if store.jobs is None else store.jobs.count_unfinished_jobs()


def process_job(
    store: Store, queue: JobQueue, job_id: str, evaluate: Callable[[DatabaseRow], str]
) -> dict[str, Any]:
    """Run one attempt of a job and return its result columns, or {} if it is finished or deleted.

    `evaluate` calls `evaluate_job` in a worker process. The function is idempotent, because it is
    retried after it raises `UnavailableError`.
    """
    job = queue.start_attempt(job_id)
    if job is None:
        return {}
    try:
        result: dict[str, Any] = {"status": "done", "run": evaluate(job)}
    except Exception as error:
        if isinstance(error, UnavailableError):
            log.warning("Job %s is postponed: %s", job_id, error, exc_info=error.__cause__)
            if error.code != "worker_died":  # the job may be the cause, so that attempt counts
                queue.postpone_job(job_id)
            raise
        if not isinstance(error, EvalsvcError):
            log.exception("Job %s failed.", job_id)
        problem = Problem.from_error(error).model_dump(mode="json")
        # Release the idempotency key, so that the same submission can be retried.
        result = {"status": "failed", "problem": problem, "idempotency_key": None}
    store.delete_orphans(queue.finish_job(job, **result))
    return result


def evaluate_job(store: Store, job: DatabaseRow) -> str:
    """Evaluate the upload of the `job` row, store the run and return its id."""
    # The key prevents a duplicate run if an attempt crashes after it has stored its run.
    key = job["idempotency_key"] or f"job-{job['id']}"
    if job["attempts"] > limits.JOB_ATTEMPTS:
        if stored := store.runs.find_run(dataset=job["dataset"], idempotency_key=key):
            return str(stored["id"])
        raise EvalsvcError(
            "worker_died",
            f"A worker process crashed on each of {limits.JOB_ATTEMPTS} attempts at job "
            f"{job['id']}. Check the worker's log and memory limit.",
        )
    # If the ground truth is also missing, this worker has the wrong blob store: postpone the job.
    datasets.load_ground_truth(store, store.catalog.get_version(job["dataset"], job["version"]))
    try:
        content = stored_files.read_verified_file(store.blobs, job, stored_files.UPLOAD)
    except UnavailableError as error:
        if error.code == "missing_blob":
            raise EvalsvcError(
                "upload_lost",
                f"The upload of job {job['id']} is missing from the blob store. Submit it again.",
            ) from None
        raise
    options = RunOptions.model_validate_json(job["options"])
    return runs.record_run(store, job["dataset"], content, options, key, job=job).id
