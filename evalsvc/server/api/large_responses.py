"""Large responses, which stay in memory until their clients have read them."""

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalsvc.errors import UnavailableError
from evalsvc.server.api.problems import make_problem_response

_LARGE_RESPONSE_BYTES = 8 * 1024**2  # more than any static file
_CHUNK_BYTES = 256 * 1024


class LargeResponseMiddleware:
    """Send bodies in chunks, and return 503 while unread ones fill a budget of `max_bytes`."""

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self.app = app
        self._max_bytes = max_bytes
        self._unread_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reserved_bytes = 0
        is_rejected = False

        async def send_within_budget(message: Message) -> None:
            nonlocal reserved_bytes, is_rejected
            size = _get_large_body_size(message)
            # The first response may have any size, and a 201 must confirm what was stored.
            is_over_budget = self._unread_bytes and self._unread_bytes + size > self._max_bytes
            if size and is_over_budget and message["status"] == 200:
                is_rejected = True
                error = UnavailableError(
                    "busy", "Too many large responses are unread. Retry later."
                )
                await make_problem_response(error, Request(scope))(scope, receive, send)
            elif not is_rejected:
                reserved_bytes += size
                self._unread_bytes += size
                await _send_in_chunks(message, send)

        try:
            await self.app(scope, receive, send_within_budget)
        finally:
            self._unread_bytes -= reserved_bytes


def _get_large_body_size(message: Message) -> int:
    size = int(Headers(raw=list(message.get("headers", ()))).get("content-length", 0))
    return size if size > _LARGE_RESPONSE_BYTES else 0


async def _send_in_chunks(message: Message, send: Send) -> None:
    """Send `message` at the client's pace. The server would buffer a whole body immediately."""
    body = message.get("body", b"")
    starts = range(0, len(body) or 1, _CHUNK_BYTES)
    for start in starts[:-1]:
        await send({**message, "body": body[start : start + _CHUNK_BYTES], "more_body": True})
    await send({**message, "body": body[starts[-1] :]} if body else message)
