"""One JSON log line for each request, and Prometheus metrics."""

import asyncio
import math
import re
import secrets
import time

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Gauge, Histogram, generate_latest
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalsvc.errors import UnavailableError
from evalsvc.runtime import logs
from evalsvc.server.api.context import get_store
from evalsvc.server.services import jobs

router = APIRouter(tags=["Health"])

_BUCKETS = (*Histogram.DEFAULT_BUCKETS[:-1], 20, 30, 60, 120, 300, 600, 1800)
_REQUEST_SECONDS = Histogram(
    "evalsvc_request_seconds", "Request duration.", ["operation", "status"], buckets=_BUCKETS
)
_IN_PROGRESS = Gauge("evalsvc_requests_in_progress", "Requests queued or in progress.")
_TASKS_WAITING = Gauge("evalsvc_tasks_waiting", "Requests waiting for a worker process.")
_UNFINISHED_JOBS = Gauge("evalsvc_jobs_unfinished", "Jobs queued or running, across all replicas.")


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Get the Prometheus metrics."""
    try:
        _UNFINISHED_JOBS.set(
            await asyncio.to_thread(jobs.count_unfinished_jobs, get_store(request))
        )
    except UnavailableError:
        _UNFINISHED_JOBS.set(math.nan)  # a stale count could be mistaken for an empty queue
    _TASKS_WAITING.set(request.app.state.pool.waiting_count)
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


def _resolve_request_id(headers: Headers) -> str:
    """Return the X-Request-Id header if it is safe to log, and otherwise a random id."""
    provided = headers.get("x-request-id", "")
    return provided if re.fullmatch(r"[A-Za-z0-9._-]{1,100}", provided) else secrets.token_hex(8)


class MonitoringMiddleware:
    """Assign each request an id, log it, and record its duration."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request_id = _resolve_request_id(Headers(scope=scope))
        logs.request_id.set(request_id)
        start = time.perf_counter()
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            await send(message)

        try:
            with _IN_PROGRESS.track_inprogress():
                return await self.app(scope, receive, send_with_id)
        except Exception:
            logs.log.exception("The request raised an unhandled exception.")
            raise
        finally:
            seconds = time.perf_counter() - start
            # Label by route: labeling by path would create a time series for each run id.
            operation = getattr(scope.get("route"), "name", "other")
            _REQUEST_SECONDS.labels(operation, status).observe(seconds)
            logs.log_event(
                "request",
                method=scope["method"],
                path=scope["path"],
                status=status,
                seconds=round(seconds, 4),
            )
