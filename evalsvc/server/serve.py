"""The entry point of `evalsvc serve`."""

import asyncio

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from evalsvc.errors import InputError
from evalsvc.runtime.logs import configure_logging
from evalsvc.runtime.network import is_loopback
from evalsvc.server.api.app import create_app
from evalsvc.server.settings import Settings
from evalsvc.server.web.site import add_pages

# The client must close an idle connection first, or a request sent while the server closes it is
# lost. The keep-alive timeout is 5 seconds in HTTPX, and a minute or two in proxies.
_KEEP_ALIVE_SECONDS = 130


def _create_http_protocol(timeout: float) -> type[asyncio.Protocol]:
    """Return a protocol that aborts a connection whose client reads nothing for `timeout`."""

    class WriteTimeoutProtocol(HttpToolsProtocol):
        _abort_timer: asyncio.TimerHandle

        def pause_writing(self) -> None:
            super().pause_writing()
            self._abort_timer = self.loop.call_later(timeout, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            self._abort_timer.cancel()

    return WriteTimeoutProtocol


def run_server(host: str, port: int, settings: Settings) -> None:
    """Serve the API and the web UI on `host`:`port` until the process is stopped.

    Raises InputError if `host` is not loopback and `settings` has neither `write_token` nor
    `open_without_token`.
    """
    if not is_loopback(host) and not (settings.write_token or settings.open_without_token):
        raise InputError(
            "open_without_token",
            f"Listening on {host or 'all interfaces'} without a token would allow unauthenticated "
            "access from the network. Set EVALSVC_WRITE_TOKEN. To allow it, pass "
            "--open-without-token or set EVALSVC_OPEN_WITHOUT_TOKEN=true.",
        )
    app = create_app(settings)
    add_pages(app)
    configure_logging()
    uvicorn.run(
        app,
        host=host,
        port=port,
        access_log=False,
        server_header=False,
        http=_create_http_protocol(settings.upload_timeout),
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.shutdown_seconds,
    )
