"""Error responses: application/problem+json, or an HTML page for a browser."""

from http import HTTPMethod, HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.staticfiles import StaticFiles

from evalsvc.errors import EvalsvcError, InputError, UnavailableError
from evalsvc.render.pages import PAGE_HEADERS, render_template
from evalsvc.runtime.logs import log
from evalsvc.schemas.report import Problem
from evalsvc.server.api.public_url import is_browser_request

MEDIA_TYPE = "application/problem+json"
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "5"},
}
_STATUS_DESCRIPTIONS = {
    401: "The token is missing or invalid.",
    403: "The Host or Origin is not allowed, or the token lacks permission.",
    404: "The dataset, run or job does not exist.",
    409: "The request conflicts with stored data.",
    413: "The input exceeds a limit.",
    422: "The input is invalid.",
    503: "The service is overloaded or not ready.",
    507: "The store is full, or the write failed.",
}


def document_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` entries for the error `statuses`."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        status: {"description": _STATUS_DESCRIPTIONS[status], "content": content}
        for status in statuses
    }


def make_problem_response(error: Exception, request: Request) -> Response:
    """Convert `error` to problem details, or to an HTML page if `request` is from a browser."""
    status = None
    headers = None
    match error:
        case HTTPException():
            status = error.status_code
            headers = error.headers
            error = EvalsvcError(HTTPStatus(status).name.lower(), error.detail)
        case RequestValidationError():
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"][1:])) or first_error["loc"][0]
            error = InputError("invalid_request", f"{location}: {first_error['msg']}.")
        case ClientDisconnect():
            status = 400
            error = InputError(
                "incomplete_body", "The client disconnected during the upload. Retry it."
            )
        case UnavailableError(__cause__=Exception() as cause):
            log.warning(error.detail, exc_info=cause)  # the cause is hidden from clients
    problem = Problem.from_error(error, status)
    headers = headers or _HEADERS.get(problem.status, {})
    if is_browser_request(request):
        html = render_template("error.html", problem=problem)
        return Response(html, problem.status, {**headers, **PAGE_HEADERS}, "text/html")
    return Response(problem.model_dump_json(), problem.status, headers, MEDIA_TYPE)


def _list_allowed_methods(app: FastAPI, request: Request) -> list[str]:
    """List the methods of all routes for the path. Starlette lists only the first route's."""
    if isinstance(request.scope.get("endpoint"), StaticFiles):
        return ["GET", "HEAD"]
    return [
        method
        for method in HTTPMethod
        for route in app.routes
        if route.matches({**request.scope, "method": method})[0] == Match.FULL
    ]


def register_error_handlers(app: FastAPI) -> None:
    """Register handlers on `app` that convert every exception with `make_problem_response`."""

    async def handle_error(request: Request, error: Exception) -> Response:
        response = make_problem_response(error, request)
        if response.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
            response.headers["Allow"] = ", ".join(_list_allowed_methods(app, request))
        return response

    for error_type in (
        EvalsvcError,
        HTTPException,
        RequestValidationError,
        ClientDisconnect,
        Exception,
    ):
        app.add_exception_handler(error_type, handle_error)
