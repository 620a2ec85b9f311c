"""Request-scoped access to the store, the settings and the worker pool."""

import asyncio
from collections.abc import Callable
from typing import Concatenate, cast

from fastapi import Request
from starlette.requests import ClientDisconnect

from evalsvc.errors import UnavailableError
from evalsvc.runtime import logs
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.workers.scheduler import WorkerPool
from evalsvc.server.workers.worker import WorkerTask


def get_store(request: Request) -> Store:
    """Return the store, for cheap queries. Load ground truth or runs through `run_in_worker`."""
    store: Store = request.app.state.store
    return store


def get_settings(request: Request) -> Settings:
    """Return the settings of the application that received `request`."""
    settings: Settings = request.app.state.settings
    return settings


async def run_in_worker[**Arguments, Result](
    request: Request,
    function: Callable[Concatenate[Store, Arguments], Result],
    /,
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Result:
    """Return `function(store, *arguments, **keywords)`, computed in a worker process.

    The function, arguments and result must be picklable, as the request body is, and the function
    idempotent. Receive the body first. If the client disconnects, kills the worker and raises
    ClientDisconnect.
    """
    pool: WorkerPool = request.app.state.pool
    task = WorkerTask(function, arguments, keywords, logs.request_id.get())
    upload = request.scope["evalsvc.upload"].shared
    worker_task = asyncio.create_task(pool.run_task(task, upload, _get_affinity_key(request)))
    disconnect_task = asyncio.create_task(_wait_for_disconnect(request))
    try:
        await asyncio.wait([worker_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if not worker_task.done():
            raise disconnect_task.exception() or ClientDisconnect()
        return cast(Result, worker_task.result())
    except asyncio.CancelledError:  # the shutdown timeout has expired
        raise UnavailableError("not_ready", "The service is shutting down. Retry later.") from None
    finally:
        worker_task.cancel()
        disconnect_task.cancel()


def _get_affinity_key(request: Request) -> str | None:
    path = request.path_params
    return path.get("id") or path.get("name") or request.query_params.get("run")


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
