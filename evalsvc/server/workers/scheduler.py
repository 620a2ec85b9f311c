"""Scheduling tasks on worker processes: in FIFO order, with one worker reserved for small tasks."""

import asyncio
import atexit
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
lazy from multiprocessing import forkserver

from evalsvc.errors import InputError, UnavailableError
from evalsvc.runtime.resource_limits import make_memory_limit_error
from evalsvc.server.settings import Settings
from evalsvc.server.workers.handle import WorkerHandle
from evalsvc.server.workers.shared_memory import SharedBuffer
from evalsvc.server.workers.worker import WorkerLimits, WorkerTask

_MAX_SMALL_UPLOAD_BYTES = 4 * 1024**2
_REGULAR_NICENESS = 5  # gives CPU priority to the server and the reserved worker


@dataclass(eq=False)
class _QueuedTask:
    operation: object
    affinity_key: str | None
    is_small: bool
    handle: WorkerHandle | None = None
    assigned_event: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def signature(self) -> object:
        return self.operation, self.affinity_key, self.is_small


class WorkerPool:
    """A pool of worker processes. Only one event loop at a time uses it, so it needs no locks."""

    def __init__(self, settings: Settings, task_module: str) -> None:
        """Start the fork server, which loads the kernels and imports `task_module`."""
        if not hasattr(os, "fork"):
            detail = "The service requires os.fork (Linux or macOS). On Windows, use WSL or Docker."
            raise InputError("unsupported_system", detail)
        self._settings = settings
        regular = WorkerLimits(
            settings.worker_bytes, settings.worker_cache_bytes, _REGULAR_NICENESS
        )
        reserved_bytes = settings.reserved_worker_bytes
        reserved_cache_bytes = min(reserved_bytes // 4, regular.cache_bytes)
        reserved = WorkerLimits(reserved_bytes, reserved_cache_bytes, niceness=0)
        self._reserved = WorkerHandle(settings, reserved)
        self._idle = [WorkerHandle(settings, regular) for _ in range(settings.worker_count)]
        self._handles = [self._reserved, *self._idle]
        self._queue: list[_QueuedTask] = []  # all unfinished tasks, oldest first
        self._probe_task: asyncio.Task[object] | None = None
        _start_fork_server(settings, task_module)
        atexit.register(self.close)

    @property
    def waiting_count(self) -> int:
        """The number of tasks that have no worker assigned."""
        return sum(queued.handle is None for queued in self._queue)

    async def check_health(self) -> None:
        """Raise UnavailableError unless a worker is running, or can start within a second."""
        if any(handle.is_running for handle in self._handles):
            return
        if self._probe_task is None or self._probe_task.done():
            probe = WorkerTask(_probe_worker, (), {}, request_id=None)
            self._probe_task = asyncio.create_task(self.run_task(probe))
        done, _ = await asyncio.wait([self._probe_task], timeout=1)
        if not done:
            raise UnavailableError(
                "not_ready", "The Numba kernels are being compiled or loaded. Retry later."
            )
        done.pop().result()

    async def run_task(
        self, task: WorkerTask, upload: SharedBuffer | None = None, affinity_key: str | None = None
    ) -> object:
        """Run `task` in a worker and return its result. Cancellation kills the worker.

        A task that runs out of memory is repeated until a new regular worker has tried it, because
        memory that earlier tasks hold must not cause a 413. So it must be idempotent.

        Args:
            task: The function to call, with its arguments.
            upload: The shared memory whose view is among the arguments.
            affinity_key: The dataset name or run id, used to select a worker that has it cached.

        Raises:
            UnavailableError: The queue is full, or the worker died.
            LimitError: The task exceeded its memory or time limit.
            Exception: Any error that the task raised.
        """
        is_small = upload is None or len(upload.get_view()) <= _MAX_SMALL_UPLOAD_BYTES
        queued = _QueuedTask(task.function, affinity_key, is_small)
        self._queue.append(queued)
        try:
            self._dispatch_tasks()
            if queued.handle is None and self.waiting_count > self._settings.queue_length:
                raise make_queue_full_error()
            while True:
                while (handle := queued.handle) is None:
                    queued.assigned_event.clear()
                    await queued.assigned_event.wait()
                is_new_process = not handle.is_running
                if affinity_key and affinity_key not in handle.affinity_keys:
                    handle.affinity_keys.append(affinity_key)
                with suppress(MemoryError):
                    return await handle.run_task(task, upload)
                if handle is self._reserved:
                    queued.is_small = False
                    self._release_worker(queued)
                elif is_new_process:
                    raise make_memory_limit_error(self._settings.worker_bytes)
        finally:
            self._queue.remove(queued)
            self._release_worker(queued)

    def close(self) -> None:
        """Kill all workers. The fork server exits with this process."""
        for handle in self._handles:
            if handle.is_running:
                handle.kill_worker()

    def _release_worker(self, queued: _QueuedTask) -> None:
        if queued.handle and queued.handle is not self._reserved:
            self._idle.append(queued.handle)
        queued.handle = None
        self._dispatch_tasks()

    def _dispatch_tasks(self) -> None:
        for queued in self._queue:
            if queued.handle is None and (handle := self._acquire_worker(queued)):
                queued.handle = handle
                queued.assigned_event.set()

    def _acquire_worker(self, queued: _QueuedTask) -> WorkerHandle | None:
        """Return an idle worker for `queued`, preferably one that has its data cached."""
        if self._idle:
            cached = [each for each in self._idle if queued.affinity_key in each.affinity_keys]
            self._idle.remove(handle := (cached or self._idle)[-1])
            return handle
        # A small upload can still be expensive. If the same operation on the same data occupies a
        # regular worker, this one would probably occupy the reserved worker as long.
        is_blocked = any(
            other.handle is self._reserved or other.signature == queued.signature
            for other in self._queue
            if other.handle
        )
        return self._reserved if queued.is_small and not is_blocked else None


def _start_fork_server(settings: Settings, task_module: str) -> None:
    try:
        os.chdir(Path.cwd())  # each worker does this, which can fail after `sudo -u`
    except OSError:
        os.chdir("/")
    drivers = ["sqlalchemy.dialects.sqlite"]
    if settings.database_url:
        drivers += ["sqlalchemy.dialects.postgresql", "evalsvc.server.storage.jobs"]
    forkserver.set_forkserver_preload([f"{__package__}.preload", task_module, *drivers])
    os.environ["PYTHONSAFEPATH"] = "1"  # the working directory must not shadow any module
    with suppress(OSError):  # such as a full disk; each task retries, and reports the error
        forkserver.ensure_running()
    del os.environ["PYTHONSAFEPATH"]


def _probe_worker(_: object) -> None:
    """Do nothing. Running any task starts a worker."""


def make_queue_full_error() -> UnavailableError:
    """Return the 503 error for a full request queue."""
    return UnavailableError("busy", "Too many requests are queued. Retry in a few seconds.")
