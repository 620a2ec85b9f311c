"""The HTTP connection to the service: setup, retries and conversion of error responses."""

import os
import random
import time
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError

from evalsvc import errors
from evalsvc.runtime.network import is_loopback
from evalsvc.schemas.report import Problem

DEFAULT_URL = "http://127.0.0.1:8000"
_RETRY_STATUS_CODES = (408, 429, 502, 503, 504)
_MAX_RETRY_DELAY_SECONDS = 60
_ERROR_TYPES = (
    errors.InputError,
    errors.LimitError,
    errors.NotFoundError,
    errors.ConflictError,
    errors.UnauthorizedError,
    errors.ForbiddenError,
    errors.StorageError,
)


class Transport:
    """An HTTP connection pool that authenticates and retries. See `Client` for the arguments."""

    def __init__(self, url: str | None, token: str | None, *, retries: int, timeout: float) -> None:
        self._url = _parse_service_url(url or os.environ.get("EVALSVC_URL") or DEFAULT_URL)
        self._retries = retries
        self.is_remote = not is_loopback(self._url.host)
        token = (token or os.environ.get("EVALSVC_TOKEN") or "").strip()
        if not token.isprintable():
            detail = "The token contains a control character. Check token or EVALSVC_TOKEN."
            raise errors.InputError("invalid_token", detail)
        try:
            self._http = httpx.Client(
                base_url=self._url,
                headers={b"Authorization": f"Bearer {token}".encode()} if token else {},
                timeout=httpx.Timeout(timeout, connect=10),
                # With an explicit transport, HTTPX ignores the proxy variables.
                transport=None if self.is_remote else httpx.HTTPTransport(),
            )
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise errors.UnavailableError(
                "client_setup",
                f"The HTTP client could not be set up ({error}). Check the proxy variables, "
                "such as HTTPS_PROXY and ALL_PROXY, and SSL_CERT_FILE.",
            ) from None

    def close(self) -> None:
        """Close the open connections."""
        self._http.close()

    def send_request(self, method: str, path: str, **request: Any) -> httpx.Response:
        """Send a request and return its successful response, or raise an `EvalsvcError`.

        Every request is safe to retry, because a submission carries an idempotency key.
        """
        attempt = 0
        while True:
            is_last_attempt = attempt == self._retries
            delay = 0.25 * 2**attempt
            try:
                response = self._http.request(method, path, **request)
            except httpx.InvalidURL:
                detail = "The options exceed the maximum URL length. Shorten the longest one."
                raise errors.LimitError("options_too_large", detail) from None
            except httpx.RequestError as error:
                if is_last_attempt:
                    host = self._url.netloc.decode()
                    detail = f"The service at {host} could not be reached: {error}"
                    raise errors.UnavailableError("unreachable", detail) from None
            else:
                if response.is_success:
                    return response
                if is_last_attempt or response.status_code not in _RETRY_STATUS_CODES:
                    raise convert_problem(parse_response(Problem, response))
                retry_after = response.headers.get("Retry-After", "")
                if retry_after.isdecimal():
                    delay = int(retry_after) * random.uniform(1, 2)  # Jitter spreads out retries.
            time.sleep(min(delay, _MAX_RETRY_DELAY_SECONDS))
            attempt += 1


def _parse_service_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise errors.InputError("invalid_url", f"Invalid url or EVALSVC_URL: {error}") from None
    if url.scheme not in ("http", "https"):
        detail = "Invalid url or EVALSVC_URL: expected a URL that starts with http(s)://."
        raise errors.InputError("invalid_url", detail)
    return url


def parse_response[Model: BaseModel](response_type: type[Model], response: httpx.Response) -> Model:
    """Parse the JSON body as `response_type`. Raises `UnavailableError` if it does not match."""
    try:
        return response_type.model_validate_json(response.content)
    except ValidationError:
        hint = "Check that the service is running."
        if not response.is_server_error:
            hint = "Check the URL, and that the service is not older than this client."
        detail = (
            f"The response (HTTP {response.status_code}) does not match the evalsvc API. {hint}"
        )
        raise errors.UnavailableError("unexpected_reply", detail) from None


def convert_problem(problem: Problem) -> errors.EvalsvcError:
    """Return the exception that corresponds to the HTTP status of `problem`."""
    by_status = {error_type.status: error_type for error_type in _ERROR_TYPES}
    error_type = by_status.get(problem.status, errors.UnavailableError)
    return error_type(problem.code, problem.detail, problem.fix)
