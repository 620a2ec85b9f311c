"""Reverse proxy support: rewriting requests as if they had been sent to EVALSVC_PUBLIC_URL."""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from evalsvc.server.api.context import get_settings


class PublicUrlMiddleware:
    """Set the scope's scheme, host and root path from `public_url`.

    Base URLs, redirects, the session cookie and Swagger UI are all derived from them.
    """

    def __init__(self, app: ASGIApp, public_url: str) -> None:
        self.app = app
        self.url_parts = urlsplit(public_url)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["path"] = self.url_parts.path + get_route_path(Request(scope))
            scope["root_path"] = self.url_parts.path
            scope["scheme"] = self.url_parts.scheme
            MutableHeaders(scope=scope)["host"] = self.url_parts.netloc
        await self.app(scope, receive, send)


def get_route_path(request: Request) -> str:
    """Return the path without the public prefix, which some proxies strip and others forward."""
    prefix = get_settings(request).path_prefix
    path: str = request.scope["path"]
    if path == prefix or path.startswith(f"{prefix}/"):
        return path.removeprefix(prefix) or "/"
    return path


def is_page_request(request: Request) -> bool:
    """Return whether the path of `request` is outside the /v1 API."""
    return not get_route_path(request).startswith("/v1/")


def is_browser_request(request: Request) -> bool:
    """Return whether `request` is a page request that accepts text/html."""
    return is_page_request(request) and "text/html" in request.headers.get("accept", "")
