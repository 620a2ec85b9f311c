"""Sign-in and sign-out with a session cookie."""

import re
from urllib.parse import parse_qs

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from evalsvc.render.urls import build_url
from evalsvc.server.api.access import SESSION_COOKIE, create_session
from evalsvc.server.api.context import get_settings
from evalsvc.server.web.responses import create_page_router, render_page_response

router = create_page_router()
_MAX_SIGN_IN_BYTES = 8192


@router.get("/sign-in")
def show_sign_in_form(next: str | None = None) -> Response:
    """Render the sign-in form. `next` is the URL to redirect to afterwards."""
    return render_page_response("sign_in.html", next=next, is_wrong=False)


@router.post("/sign-in")
async def sign_in(request: Request, next: str = "") -> Response:
    """Set the session cookie and redirect to `next`, or return 401 if the token is invalid."""
    body = b""
    async for chunk in request.stream():  # unauthenticated, so limit the body size
        body += chunk
        if len(body) > _MAX_SIGN_IN_BYTES:
            break
    token = parse_qs(body.decode(errors="replace")).get("token", [""])[0]
    session = create_session(token.strip().encode(), get_settings(request))
    if session is None:
        return render_page_response("sign_in.html", 401, next=next, is_wrong=True)
    home_url = build_url("/")
    is_local_url = re.match(rf"{re.escape(home_url)}[a-z?]", next)
    response = RedirectResponse(next if is_local_url else home_url, 303)
    response.set_cookie(
        SESSION_COOKIE,
        session,
        path=_get_cookie_path(request),
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="lax",  # allows links from pull requests; the session is read-only
    )
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    """Delete the session cookie and redirect to the sign-in form."""
    response = RedirectResponse(build_url("/sign-in"), 303)
    response.delete_cookie(SESSION_COOKIE, path=_get_cookie_path(request))
    return response


def _get_cookie_path(request: Request) -> str:
    """Return the path prefix, so that other services on the host do not receive the cookie."""
    return get_settings(request).path_prefix or "/"
