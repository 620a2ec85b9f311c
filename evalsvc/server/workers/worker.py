"""The main loop of a worker process, which runs tasks with its own store and cache."""

import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from evalsvc.errors import EvalsvcError, UnavailableError
from evalsvc.render.pages import configure_site
from evalsvc.runtime import logs, resource_limits
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.workers.shared_memory import UploadUnpickler


class WorkerLimits(NamedTuple):
    """The resources of one worker."""

    memory_bytes: int
    cache_bytes: int
    niceness: int


class WorkerTask(NamedTuple):
    """A call of `function(store, *arguments, **keywords)`, logged under `request_id`."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    keywords: dict[str, object]
    request_id: str | None


class TaskResult(NamedTuple):
    """The return value of a task, or the error that it raised."""

    result: object = None
    error: Exception | None = None
    cached_keys: Sequence[str] = ()  # the keys that the task added to the cache, such as a run's id
    is_worker_reusable: bool = True


def run_worker_loop(
    settings: Settings, limits: WorkerLimits, channel: socket.socket, stderr: socket.socket
) -> None:
    """Run the tasks that arrive on `channel` until it is closed, with `stderr` as descriptor 2."""
    gc.freeze()  # otherwise the garbage collector would trigger copy-on-write
    os.setpgid(0, 0)  # the group includes the subprocess of a cross-check
    os.dup2(stderr.fileno(), 2)
    os.nice(limits.niceness)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_site(path_prefix=settings.path_prefix, has_tokens=settings.write_token is not None)
    resource_limits.limit_memory_growth(limits.memory_bytes)
    open_store = cache(partial(Store, settings, cache_bytes=limits.cache_bytes, migrate=False))
    file = channel.makefile("rwb")
    while True:
        marker, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
        if not marker:
            return
        upload = None
        for descriptor in descriptors:
            upload = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
            os.close(descriptor)
        task_result = _execute_task(UploadUnpickler(file, upload).load(), open_store)
        # The next upload overwrites this memory, so no cached value may refer to it.
        if upload is not None and not _unmap_upload(upload):
            task_result = task_result._replace(is_worker_reusable=False)
        pickle.dump(task_result, file)
        file.flush()
        del task_result


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _execute_task(task: WorkerTask, open_store: Callable[[], Store]) -> TaskResult:
    logs.request_id.set(task.request_id)
    try:
        store = open_store()
        result = task.function(store, *task.arguments, **task.keywords)
        return TaskResult(result, cached_keys=store.cache.pop_new_keys())
    except Exception as error:
        if resource_limits.is_out_of_memory(error):
            return TaskResult(error=MemoryError(), is_worker_reusable=False)
        if not isinstance(error, EvalsvcError):
            return TaskResult(error=RuntimeError(traceback.format_exc()))
        if isinstance(error, UnavailableError) and error.__cause__:
            logs.log.warning(error.detail, exc_info=error.__cause__)
        error.__cause__ = error.__context__ = None  # their frames refer to the upload
        return TaskResult(error=error.with_traceback(None))


def _unmap_upload(upload: mmap.mmap) -> bool:
    """Unmap `upload`, and return False if a view of it is still referenced."""
    with suppress(BufferError):
        upload.close()
    if not upload.closed:
        gc.collect()
        with suppress(BufferError):
            upload.close()
    return upload.closed
