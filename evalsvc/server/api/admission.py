"""Admission control: uploads pause while those already received fill a shared memory budget.

Only the event loop accesses this state, so it needs no thread locks.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import Gauge
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalsvc.errors import RequestTimeoutError
from evalsvc.runtime.compute import CORES
from evalsvc.runtime.resource_limits import make_memory_limit_error
from evalsvc.server.api.bodies import SMALL_BODY_BYTES, BufferPool, UploadBuffer
from evalsvc.server.api.body_draining import has_body
from evalsvc.server.api.problems import make_problem_response
from evalsvc.server.settings import Settings
from evalsvc.server.workers.scheduler import make_queue_full_error

_BYTES_PER_CORE = 192 * 1024**2  # more concurrent uploads would only wait for the same cores
_MAX_POOLED_BYTES = 256 * 1024**2
_LEASE_SECONDS = 1
_MIN_LEASE_BYTES_PER_SECOND = 1024**2
_REQUESTS_WAITING = Gauge("evalsvc_requests_waiting", "Uploads waiting for memory.")


@dataclass(eq=False)
class Reservation:
    """The bytes that one request has received, and whether they are its whole body."""

    size: int = 0
    is_complete: bool = False


class UploadBudget:
    """A budget for the bytes that uploads have sent. A declared size reserves nothing.

    If partial uploads filled it and all waited, they would deadlock. So one at a time has a lease
    to exceed it, which it keeps while it sends quickly.
    """

    def __init__(self, settings: Settings) -> None:
        self._budget_bytes = settings.work_bytes or min(
            CORES * _BYTES_PER_CORE, settings.upload_bytes // 2
        )
        self._max_upload_bytes = settings.upload_bytes
        self._queue_length = settings.queue_length
        self._reservations: set[Reservation] = set()  # only those over SMALL_BODY_BYTES
        self._waiting: list[Reservation] = []  # oldest first
        self._lease_holder: Reservation | None = None
        self._lease_deadline = 0.0
        self._changed_event = asyncio.Event()

    async def reserve_bytes(self, reservation: Reservation, size: int, *, is_last: bool) -> None:
        """Add a received chunk of `size` bytes, and wait until the upload may continue.

        Raises LimitError if it can never fit, and UnavailableError if it cannot wait.
        """
        reservation.size += size
        reservation.is_complete = is_last
        if reservation.size > self._max_upload_bytes:
            raise make_memory_limit_error(self._max_upload_bytes)
        if reservation.size <= SMALL_BODY_BYTES:
            return
        self._reservations.add(reservation)
        if self._lease_holder is reservation:
            extended = self._lease_deadline + size / _MIN_LEASE_BYTES_PER_SECOND
            self._lease_deadline = min(extended, time.monotonic() + _LEASE_SECONDS)
        if is_last:
            self._release_lease(reservation)
        elif not self._admit_upload(reservation):
            await self._wait_for_admission(reservation)

    def release_reservation(self, reservation: Reservation) -> None:
        """Release all of `reservation` and wake the waiting uploads."""
        if reservation in self._reservations:
            self._reservations.remove(reservation)
            self._release_lease(reservation)

    def _release_lease(self, reservation: Reservation) -> None:
        if self._lease_holder is reservation:
            self._lease_deadline = 0
        self._changed_event.set()

    def _admit_upload(self, reservation: Reservation) -> bool:
        """Return whether `reservation` may grow, giving it the lease if it needs that."""
        total_bytes = sum(each.size for each in self._reservations)
        if total_bytes <= self._budget_bytes:
            return True
        complete_bytes = sum(each.size for each in self._reservations if each.is_complete)
        if total_bytes > self._budget_bytes + self._max_upload_bytes:
            if not complete_bytes:  # no request is about to release memory
                raise make_queue_full_error()
            return False
        if time.monotonic() < self._lease_deadline:
            return self._lease_holder is reservation
        is_next = not self._waiting or self._waiting[0] is reservation
        if not is_next or complete_bytes > self._budget_bytes // 2:
            return False
        self._lease_holder = reservation
        self._lease_deadline = time.monotonic() + _LEASE_SECONDS
        return True

    async def _wait_for_admission(self, reservation: Reservation) -> None:
        if len(self._waiting) >= self._queue_length:
            raise make_queue_full_error()
        self._waiting.append(reservation)
        try:
            with _REQUESTS_WAITING.track_inprogress():
                while not self._admit_upload(reservation):
                    self._changed_event.clear()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed_event.wait(), _LEASE_SECONDS / 4)
        finally:
            self._waiting.remove(reservation)


class AdmissionMiddleware:
    """Reserve memory for each request body, and set scope["evalsvc.upload"] to its buffer."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app = app
        self.settings = settings
        self.budget = UploadBudget(settings)
        self.buffer_pool = BufferPool(min(_MAX_POOLED_BYTES, settings.upload_bytes // 4))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        declared_size = int(headers.get("content-length", 0))
        if self.settings.upload_bytes < declared_size <= self.settings.max_body_bytes:
            error = make_memory_limit_error(self.settings.upload_bytes)
            return await make_problem_response(error, Request(scope))(scope, receive, send)
        reservation = Reservation(is_complete=not has_body(headers))
        upload = scope["evalsvc.upload"] = UploadBuffer(self.buffer_pool)
        try:
            return await self.app(scope, self._wrap_receive(receive, reservation), send)
        finally:
            upload.release_memory()
            self.budget.release_reservation(reservation)

    def _wrap_receive(self, receive: Receive, reservation: Reservation) -> Receive:
        """Wrap `receive` to count body bytes, and to raise an error after `upload_timeout`."""
        timeout = self.settings.upload_timeout

        async def receive_chunk() -> Message:
            if reservation.is_complete:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), timeout)
            except TimeoutError:
                detail = (
                    f"No request body data arrived for {timeout:g} seconds "
                    "(EVALSVC_UPLOAD_TIMEOUT). Check the connection and retry."
                )
                raise RequestTimeoutError("upload_stalled", detail) from None
            size = len(message.get("body", b""))
            await self.budget.reserve_bytes(reservation, size, is_last=not message.get("more_body"))
            return message

        return receive_chunk
