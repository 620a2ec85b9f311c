"""The job queue. Job state is in the `jobs` table, and Procrastinate dispatches the jobs."""

from typing import Any

import procrastinate
import sqlalchemy as sa

from evalsvc.errors import UnavailableError
from evalsvc.server.storage import blob_gc
from evalsvc.server.storage.database import Database, DatabaseRow
from evalsvc.server.storage.schema import jobs

TASK_NAME = "score"

_IS_UNFINISHED = jobs.c.folder.is_not(None)


class JobQueue:
    """A PostgreSQL queue of at most `max_jobs` unfinished submissions."""

    def __init__(self, database: Database, max_jobs: int) -> None:
        self._database = database
        self._max_jobs = max_jobs
        # This never connects: it writes through the transaction that adds our own row.
        self._queue = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())

    def find_job(self, **columns: str) -> DatabaseRow | None:
        """Return a job row whose values equal `columns`, or None."""
        return self._database.find_row(jobs, **columns)

    def count_unfinished_jobs(self) -> int:
        """Return the number of queued and running jobs."""
        query = sa.select(sa.func.count().label("jobs")).where(_IS_UNFINISHED)
        return int(self._database.fetch_rows(query)[0]["jobs"])

    def check_capacity(self) -> None:
        """Raise `UnavailableError` if the queue is full."""
        if self.count_unfinished_jobs() >= self._max_jobs:
            detail = (
                f"The job queue is full (EVALSVC_MAX_JOBS={self._max_jobs}). "
                "Check that a worker is running, and retry later."
            )
            raise UnavailableError("busy", detail)

    def add_job(self, values: dict[str, Any]) -> bool:
        """Enqueue a job. Returns False if its idempotency key exists or its dataset was deleted."""

        def defer_task(connection: sa.Connection) -> None:
            driver = connection.connection.driver_connection
            try:
                self._queue.configure_task(TASK_NAME, connection=driver).defer(job_id=values["id"])
            except procrastinate.exceptions.ConnectorException as error:
                raise UnavailableError(
                    "store_unavailable",
                    "The job queue is unavailable. Retry, or check EVALSVC_DATABASE_URL.",
                ) from error

        dataset = values["dataset"]
        insert = jobs.insert().values(values)
        return blob_gc.attach_blobs(
            self._database, dataset, values["folder"], insert, before_commit=defer_task
        )

    def start_attempt(self, job_id: str) -> DatabaseRow | None:
        """Increment a job's attempt count and return its row, or None if finished or deleted."""
        update = jobs.update().filter_by(id=job_id).where(_IS_UNFINISHED)
        update = update.values(status="running", attempts=jobs.c.attempts + 1)
        return self._database.fetch_first_row(update.returning(jobs))

    def postpone_job(self, job_id: str) -> None:
        """Requeue a job after a store outage, without counting the attempt."""
        update = jobs.update().filter_by(id=job_id, status="running")
        self._database.execute_statement(
            update.values(status="queued", attempts=jobs.c.attempts - 1)
        )

    def finish_job(self, job: DatabaseRow, **result: Any) -> list[str]:
        """Write `result` to an unfinished `job`, and return the orphaned prefix of its upload.

        If the job is already finished, its result is kept and the list is empty.
        """
        update = jobs.update().filter_by(id=job["id"]).where(_IS_UNFINISHED)
        try:
            with self._database.lock_dataset(job["dataset"]) as connection:
                is_first = connection.execute(update.values(folder=None, **result)).rowcount
                return blob_gc.mark_orphaned(connection, [job["folder"]]) if is_first else []
        except sa.exc.IntegrityError:  # its run has been deleted already
            with self._database.lock_dataset(job["dataset"]) as connection:
                return blob_gc.delete_owner_rows(connection, jobs, id=job["id"])

    def delete_finished_jobs(self, before: float) -> None:
        """Delete the finished jobs that were created before the Unix time `before`."""
        expired = sa.select(jobs.c.id).where(~_IS_UNFINISHED, jobs.c.created_at < before)
        # This takes no dataset lock, so waiting for a row could deadlock with a delete.
        unlocked = expired.with_for_update(skip_locked=True)
        self._database.execute_statement(jobs.delete().where(jobs.c.id.in_(unlocked)))
