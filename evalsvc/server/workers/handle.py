"""The parent's handle to a worker process, which sends it tasks and replaces it if it exits."""

import asyncio
import multiprocessing.connection
import os
import pickle
import signal
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from anyio import CapacityLimiter, to_thread

from evalsvc.errors import LimitError, UnavailableError
from evalsvc.runtime.logs import log
from evalsvc.runtime.resource_limits import ALLOCATION_FAILURE_PATTERN
from evalsvc.server.settings import Settings
from evalsvc.server.workers.shared_memory import SharedBuffer, UploadPickler
from evalsvc.server.workers.worker import TaskResult, WorkerLimits, WorkerTask, run_worker_loop

_MAX_AFFINITY_KEYS = 200
_MAX_STDERR_BYTES = 1 << 18


class _WorkerProcess:
    """A started worker. The constructor blocks until the fork server has loaded the kernels."""

    def __init__(self, settings: Settings, limits: WorkerLimits) -> None:
        self._channel, channel = socket.socketpair()
        self._stderr, stderr = socket.socketpair()
        self._file = self._channel.makefile("rwb")
        stderr.setblocking(False)  # excess output must not block the worker
        self.process = multiprocessing.get_context("forkserver").Process(
            target=run_worker_loop, args=(settings, limits, channel, stderr)
        )
        with channel, stderr:
            self.process.start()

    def execute_task(
        self, task: WorkerTask, upload: memoryview | None, descriptors: list[int]
    ) -> TaskResult | None:
        """Return the result of `task`, or None if the process exits."""
        try:
            socket.send_fds(self._channel, [b"."], descriptors)
            UploadPickler(self._file, upload).dump(task)
            self._file.flush()
            task_result: TaskResult = pickle.load(self._file)
        except OSError, EOFError, pickle.UnpicklingError:
            self.process.join(5)
            return None
        return task_result

    def read_stderr(self) -> str:
        with suppress(OSError):
            return self._stderr.recv(_MAX_STDERR_BYTES, socket.MSG_DONTWAIT).decode(
                errors="replace"
            )
        return ""

    def describe_exit(self) -> str:
        code = self.process.exitcode or 0
        return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"

    def kill_group(self) -> None:
        self.process.kill()  # it may not have created its group yet
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        if pid := self.process.pid:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)


async def _run_in_thread[Result](function: Callable[[], Result]) -> Result:
    return await to_thread.run_sync(function, abandon_on_cancel=True, limiter=CapacityLimiter(1))


class WorkerHandle:
    """A handle to one worker process, which is started by the first task."""

    def __init__(self, settings: Settings, limits: WorkerLimits) -> None:
        # The names of the datasets and the ids of the runs that the worker has loaded.
        self.affinity_keys: deque[str] = deque(maxlen=_MAX_AFFINITY_KEYS)
        self._settings = settings
        self._limits = limits
        self._worker: _WorkerProcess | None = None
        self._start_task: asyncio.Task[_WorkerProcess] | None = None

    @property
    def is_running(self) -> bool:
        """Whether the process has started, and both it and the fork server are alive."""
        if self._worker is None:
            return False
        return not multiprocessing.connection.wait([self._worker.process.sentinel], 0)

    async def run_task(self, task: WorkerTask, upload: SharedBuffer | None) -> object:
        """Return the result of `task`, sharing `upload`. Cancellation kills the worker.

        Raises the task's error, MemoryError, LimitError on a timeout, or UnavailableError.
        """
        worker = await self._ensure_worker()
        timeout = self._settings.request_seconds
        view, descriptors = (upload.get_view(), [upload.descriptor]) if upload else (None, [])
        task_result = None
        try:
            async with asyncio.timeout(timeout):
                task_result = await _run_in_thread(
                    lambda: worker.execute_task(task, view, descriptors)
                )
        except TimeoutError:
            raise LimitError(
                "takes_too_long",
                f"The request exceeded the timeout of {timeout:g} seconds. Reduce the input, or "
                "increase EVALSVC_REQUEST_SECONDS.",
            ) from None
        finally:
            if task_result is None or not task_result.is_worker_reusable:
                self.kill_worker()
        if output := worker.read_stderr():
            log.warning("A worker process wrote to standard error: %s", output)
        if task_result is None:
            # Rust and C++ libraries abort the process when an allocation fails.
            if ALLOCATION_FAILURE_PATTERN.search(output):
                raise MemoryError
            detail = f"The worker process was terminated by {worker.describe_exit()}."
            log.error(detail)
            raise UnavailableError("worker_died", f"{detail} Retry the request.")
        self.affinity_keys += task_result.cached_keys
        if task_result.error is not None:
            raise task_result.error
        return task_result.result

    def kill_worker(self) -> None:
        """Kill the process and its subprocesses. The next task starts a new one."""
        if self._worker is not None:
            self._worker.kill_group()
        self._worker = self._start_task = None
        self.affinity_keys.clear()

    async def _ensure_worker(self) -> _WorkerProcess:
        if self._worker is not None:
            if self.is_running:
                return self._worker
            log.error("An idle worker process was terminated by %s.", self._worker.describe_exit())
            self._worker = None  # its pid may have been reused, so it gets no signal
        # A start cannot be cancelled, so the next task takes it over.
        if self._start_task is None or self._start_task.done():
            self._start_task = asyncio.create_task(_run_in_thread(self._start_worker))
        return await asyncio.shield(self._start_task)

    def _start_worker(self) -> _WorkerProcess:
        try:
            worker = self._worker = _WorkerProcess(self._settings, self._limits)
        except (OSError, EOFError) as error:
            detail = "No worker process could start. See the server log."
            raise UnavailableError("not_ready", detail) from error
        return worker
