"""`evalsvc worker`: evaluating queued submissions, one at a time."""

import asyncio
import signal
import time
from contextlib import suppress

from procrastinate import App, JobContext, PsycopgConnector, RetryStrategy
from procrastinate.exceptions import ConnectorException
from psycopg.conninfo import make_conninfo

from evalsvc.errors import UnavailableError
from evalsvc.runtime.logs import log, log_event
from evalsvc.server.services import jobs
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.storage.database import DRIVER_OPTIONS, DatabaseRow
from evalsvc.server.storage.jobs import TASK_NAME, JobQueue
from evalsvc.server.workers.scheduler import WorkerPool
from evalsvc.server.workers.worker import WorkerTask

_RETRY_DELAY_SECONDS = 2
_HEARTBEATS_PER_TIMEOUT = 5


def run_job_worker(store: Store, queue: JobQueue, pool: WorkerPool, settings: Settings) -> None:
    """Evaluate jobs from `queue` in `pool` and save runs to `store`, until SIGTERM or SIGINT."""
    asyncio.run(_process_jobs_until_stopped(store, queue, pool, settings))


async def _process_jobs_until_stopped(
    store: Store, queue: JobQueue, pool: WorkerPool, settings: Settings
) -> None:
    app = _create_queue_app(store, queue, pool, settings)
    stop_event = asyncio.Event()
    worker_task = asyncio.create_task(_run_with_reconnect(app, settings.worker_timeout, stop_event))

    def request_stop() -> None:
        stop_event.set()
        worker_task.cancel()  # Procrastinate then completes the running job

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, request_stop)
    with suppress(asyncio.CancelledError):
        await worker_task


async def _run_with_reconnect(app: App, timeout: float, stop_event: asyncio.Event) -> None:
    while not stop_event.is_set():
        # Procrastinate's worker stops when it loses its database connection.
        try:
            async with app.open_async():
                log_event("worker_started")
                await app.run_worker_async(
                    concurrency=1,  # so a job that crashes the worker affects no other job
                    delete_jobs="always",
                    install_signal_handlers=False,
                    fetch_job_polling_interval=_RETRY_DELAY_SECONDS,
                    update_heartbeat_interval=timeout / _HEARTBEATS_PER_TIMEOUT,
                    stalled_worker_timeout=timeout,
                )
        except ConnectorException as error:
            log.warning("Cannot connect to the database; retrying: %s", error.__cause__)
        await asyncio.sleep(_RETRY_DELAY_SECONDS)


def _create_queue_app(store: Store, queue: JobQueue, pool: WorkerPool, settings: Settings) -> App:
    engine = store.database.engine
    _, parameters = engine.dialect.create_connect_args(engine.url)
    parameters = {name: value for name, value in parameters.items() if name != "context"}
    connection_info = make_conninfo(**parameters)
    connector = PsycopgConnector(
        conninfo=connection_info, kwargs=DRIVER_OPTIONS, min_size=1, max_size=3, timeout=5
    )
    app = App(connector=connector)
    retry_when_unavailable = RetryStrategy(
        wait=_RETRY_DELAY_SECONDS, retry_exceptions=[UnavailableError]
    )

    def evaluate_in_worker(job: DatabaseRow) -> str:
        return str(asyncio.run(pool.run_task(WorkerTask(jobs.evaluate_job, (job,), {}, None))))

    @app.task(name=TASK_NAME, retry=retry_when_unavailable)
    def process_job(job_id: str) -> None:
        start = time.perf_counter()
        log_event("job_started", job=job_id)
        outcome = jobs.process_job(store, queue, job_id, evaluate_in_worker)
        log_event("job_ended", job=job_id, seconds=round(time.perf_counter() - start, 4), **outcome)

    # This task has no lock: if its worker crashed, the lock would block all later recovery.
    @app.periodic(cron="* * * * * */5")
    @app.task(name="rescue", priority=1, pass_context=True)
    async def retry_stalled_jobs(context: JobContext, timestamp: int) -> None:
        heartbeat_timeout = settings.worker_timeout
        stalled = await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=heartbeat_timeout)
        # This worker runs one job at a time, so it failed to report the end of any other.
        unreported = await app.job_manager.list_jobs_async(
            task=TASK_NAME, status="doing", worker_id=context.job.worker_id
        )
        for job in (*stalled, *unreported):
            with suppress(ConnectorException):  # another worker already retried it
                await app.job_manager.retry_job(job)
                log_event("job_taken_over", job=job.task_kwargs.get("job_id"))

    return app
