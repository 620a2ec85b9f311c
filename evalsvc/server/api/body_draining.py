"""Draining the request body, so that the client can read an error sent during its upload.

Closing a socket with unread bytes resets it, and the client loses the response: behind nginx, an
invalid token would appear as 502. So the response is sent immediately, but completed only after
the request body has been read.
"""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_DRAIN_TIMEOUT_SECONDS = 5


class DrainRequestBodyMiddleware:
    """Keep an early response open until the request body is drained or the timeout expires."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not has_body(Headers(scope=scope)):
            return await self.app(scope, receive, send)
        connection = _DrainingConnection(receive, send)
        await self.app(scope, connection.receive, connection.send)
        return await connection.drain_body()


def has_body(headers: Headers) -> bool:
    """Return whether the request `headers` declare a body."""
    return "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0


class _DrainingConnection:
    """ASGI `receive` and `send` wrappers that delay the end of an early response."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._is_uploading = True
        self._is_response_open = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_uploading = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        is_last_chunk = message["type"] == "http.response.body" and not message.get("more_body")
        if is_last_chunk and self._is_uploading:
            self._is_response_open = True
            message = {**message, "more_body": True}
        await self._send(message)

    async def drain_body(self) -> None:
        if not self._is_response_open:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                while self._is_uploading:
                    await self.receive()
        await self._send({"type": "http.response.body"})
