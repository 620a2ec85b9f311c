"""The FastAPI application: routers, middleware, health checks and lifespan."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from anyio import to_thread
from fastapi import APIRouter, FastAPI, Request
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel

from evalsvc import __version__
from evalsvc.errors import UnavailableError
from evalsvc.render.pages import configure_site
from evalsvc.runtime import resource_limits
from evalsvc.server.api import monitoring, problems
from evalsvc.server.api.access import AccessControlMiddleware
from evalsvc.server.api.admission import AdmissionMiddleware
from evalsvc.server.api.body_draining import DrainRequestBodyMiddleware
from evalsvc.server.api.context import get_store
from evalsvc.server.api.large_responses import LargeResponseMiddleware
from evalsvc.server.api.openapi import extend_openapi_document
from evalsvc.server.api.public_url import PublicUrlMiddleware
from evalsvc.server.api.routes import analyses, boxes, datasets, evaluate, image_files, jobs, runs
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.workers.scheduler import WorkerPool

health_router = APIRouter(tags=["Health"])


class Status(BaseModel):
    status: str


@health_router.get("/healthz")
async def healthz() -> Status:
    """Check that the process is alive."""
    return Status(status="ok")


@health_router.get("/readyz", responses=problems.document_errors(503))
async def readyz(request: Request) -> Status:
    """Check that a worker process can run, and that the database and blob store are writable."""
    await request.app.state.pool.check_health()
    await asyncio.to_thread(get_store(request).check_health)
    return Status(status="ready")


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    resource_limits.configure_allocator()
    to_thread.current_default_thread_limiter().total_tokens = 16
    gc_task = asyncio.create_task(_collect_garbage_periodically(app.state.store))
    yield
    gc_task.cancel()
    app.state.pool.close()


async def _collect_garbage_periodically(store: Store) -> None:
    while True:
        with suppress(UnavailableError):
            await asyncio.to_thread(store.collect_garbage)
        await asyncio.sleep(3600)


def create_app(settings: Settings) -> FastAPI:
    """Build the API application from `settings`, starting its worker pool and opening its store."""
    app = FastAPIOffline(
        title="evalsvc",
        summary="COCO-compatible evaluation of object detectors.",
        version=__version__,
        docs_url=None,  # web.site serves /docs
        redoc_url=None,  # ReDoc loads assets from a CDN
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        lifespan=_manage_lifespan,
    )
    app.state.settings = settings
    configure_site(path_prefix=settings.path_prefix, has_tokens=settings.write_token is not None)
    app.state.pool = WorkerPool(settings, task_module="evalsvc.server.serve")
    app.state.store = Store(settings)
    # The last middleware added runs first, so only authorized requests queue for memory.
    app.add_middleware(AdmissionMiddleware, settings=settings)
    app.add_middleware(LargeResponseMiddleware, max_bytes=settings.response_bytes)
    if settings.public_url:  # runs after access control, which needs the original Host
        app.add_middleware(PublicUrlMiddleware, public_url=settings.public_url)
    app.add_middleware(AccessControlMiddleware, settings=settings)
    app.add_middleware(monitoring.MonitoringMiddleware)
    app.add_middleware(DrainRequestBodyMiddleware)
    problems.register_error_handlers(app)
    for router in (
        evaluate.router,
        datasets.router,
        image_files.router,
        runs.router,
        jobs.router,
        analyses.router,
        boxes.router,
        health_router,
        monitoring.router,
    ):
        app.include_router(router)
    extend_openapi_document(app)
    return app
