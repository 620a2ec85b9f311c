"""Token authorization, and Host and Origin checks against DNS rebinding and CSRF."""

import hmac
import re
from collections.abc import Callable
from functools import partial
from typing import Literal

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from evalsvc.errors import EvalsvcError, ForbiddenError, UnauthorizedError, quote_value
from evalsvc.render.urls import build_url
from evalsvc.runtime.network import is_loopback
from evalsvc.server.api.context import get_settings
from evalsvc.server.api.problems import make_problem_response
from evalsvc.server.api.public_url import get_route_path, is_browser_request
from evalsvc.server.settings import Settings

SESSION_COOKIE = "evalsvc_session"

_SAFE_METHODS = ("GET", "HEAD")
# Any other non-GET path requires the write token, so a new route is restricted by default.
_PUBLIC_PATHS = re.compile(
    r"/(healthz|readyz|docs|openapi\.json|sign-(in|out)|static(-offline-docs)?/.*)"
)
_READ_ONLY_POST_PATHS = re.compile(
    r"/report|/v1/(evaluate|datasets/[^/]+/(evaluate|check_gate)|runs/[^/]+/gate|boxes/\w+)"
)
_SUBMIT_PATH = re.compile(r"/v1/datasets/[^/]+/runs")

Role = Literal["read", "submit", "write"]


class AccessControlMiddleware:
    """Reject requests whose Host, Origin or token is not allowed by `settings`."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app = app
        self.settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._find_access_error(scope) if scope["type"] == "http" else None
        if error is None:
            await self.app(scope, receive, send)
        else:
            response = _make_denial_response(error, Request(scope))
            await response(scope, receive, send)

    def _find_access_error(self, scope: Scope) -> EvalsvcError | None:
        """Return the reason to reject the request, if any, and set scope["evalsvc.role"]."""
        headers = Headers(scope=scope)
        authority = headers.get("host", "").lower()
        host = _strip_port(authority)
        if not self._is_allowed_host(host):
            return ForbiddenError(
                "foreign_host",
                f"The Host header {quote_value(host)} is not allowed. Add it to "
                "EVALSVC_ALLOWED_HOSTS.",
            )
        origin = headers.get("origin")
        allowed_origins = (
            f"http://{authority}",
            f"https://{authority}",
            self.settings.public_origin,
        )
        is_cross_origin = origin is not None and origin.lower() not in allowed_origins
        if is_cross_origin and scope["method"] not in _SAFE_METHODS:
            return ForbiddenError(
                "foreign_origin",
                f"Cross-origin {scope['method']} requests from Origin {quote_value(origin)} are "
                "not allowed. If that is this service behind a proxy, set EVALSVC_PUBLIC_URL.",
            )
        path = get_route_path(Request(scope))
        if _PUBLIC_PATHS.fullmatch(path):
            return None
        role = self._authenticate_request(scope, headers)
        scope["evalsvc.role"] = role
        return _find_role_error(role, scope["method"], path)

    def _is_allowed_host(self, host: str) -> bool:
        """Check `host`: in DNS rebinding, the page's own name is sent although it is loopback."""
        if is_loopback(host):
            return True
        if public_origin := self.settings.public_origin:
            _, _, authority = public_origin.partition("://")
            if host == _strip_port(authority):
                return True
        if self.settings.allowed_hosts:
            return host in self.settings.allowed_hosts
        return self.settings.write_token is not None

    def _authenticate_request(self, scope: Scope, headers: Headers) -> Role | None:
        if self.settings.write_token is None:
            return "write"
        scheme, _, token = headers.get("authorization", "").partition(" ")
        provided = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        tokens = _get_tokens(self.settings)
        for role, expected in tokens.items():
            if _is_matching_token(provided, expected):
                return role
        cookie = Request(scope).cookies.get(SESSION_COOKIE, "").encode()
        if any(
            hmac.compare_digest(cookie, _derive_session(secret).encode())
            for secret in tokens.values()
        ):
            return "read"
        return None


def _strip_port(authority: str) -> str:
    return re.sub(r":\d*$", "", authority)


def _find_role_error(role: Role | None, method: str, path: str) -> EvalsvcError | None:
    if role is None:
        return UnauthorizedError(
            "invalid_token",
            "The token is missing or invalid. Set the header Authorization: Bearer <token>, or "
            "EVALSVC_TOKEN for the command line.",
        )
    is_read_only = method in _SAFE_METHODS or (
        method == "POST" and _READ_ONLY_POST_PATHS.fullmatch(path)
    )
    if role == "write" or is_read_only:
        return None
    if role == "read":
        return ForbiddenError(
            "read_only_token", "The read token cannot store or delete data. Use the write token."
        )
    if method == "POST" and _SUBMIT_PATH.fullmatch(path):
        return None  # the handler calls check_branch_permission
    return ForbiddenError(
        "submit_only_token",
        "The submit token can only submit and gate runs. To push, accept, tag or delete, use the "
        "write token.",
    )


def make_branch_predicate(request: Request) -> Callable[[str | None], bool]:
    """Return a picklable predicate for whether the caller may store runs on a branch."""
    return partial(_can_submit_to_branch, request.scope["evalsvc.role"], get_settings(request))


def _can_submit_to_branch(role: Role, settings: Settings, branch: str | None) -> bool:
    return role == "write" or (role == "submit" and not settings.is_protected_branch(branch))


def check_branch_permission(request: Request, branch: str | None) -> None:
    """Raise ForbiddenError if the caller's token may not store runs on `branch`."""
    if not make_branch_predicate(request)(branch):
        raise ForbiddenError(
            "protected_branch",
            f"Branch {quote_value(branch)} is protected by EVALSVC_PROTECTED_BRANCHES. Use the "
            "write token to store runs on it.",
        )


def create_session(provided: bytes, settings: Settings) -> str | None:
    """Return the session cookie value for the `provided` token, or None if it is invalid.

    The cookie grants read access only, and changing the token invalidates it.
    """
    tokens = _get_tokens(settings).values()
    return next(
        (_derive_session(token) for token in tokens if _is_matching_token(provided, token)), None
    )


def _get_tokens(settings: Settings) -> dict[Role, SecretStr]:
    tokens: dict[Role, SecretStr | None] = {
        "write": settings.write_token,
        "submit": settings.submit_token,
        "read": settings.read_token,
    }
    return {role: token for role, token in tokens.items() if token is not None}


def _derive_session(token: SecretStr) -> str:
    return hmac.new(token.get_secret_value().encode(), b"session", "sha256").hexdigest()


def _make_denial_response(error: EvalsvcError, request: Request) -> Response:
    if (
        isinstance(error, UnauthorizedError)
        and request.method == "GET"
        and is_browser_request(request)
    ):
        next_url = build_url(get_route_path(request))
        if query := request.scope["query_string"].decode("latin-1"):
            next_url += f"?{query}"
        return RedirectResponse(build_url("/sign-in", next=next_url), 303)
    return make_problem_response(error, request)


def _is_matching_token(provided: bytes, token: SecretStr) -> bool:
    return hmac.compare_digest(provided, token.get_secret_value().strip().encode())
