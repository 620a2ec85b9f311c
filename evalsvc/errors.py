"""The public exception classes, and helpers that format values for error messages."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, SupportsInt


class EvalsvcError(Exception):
    """The base class of all errors that evalsvc reports to callers.

    `code` is a stable identifier, `detail` is the message, and `status` is the HTTP status. `fix`
    holds option values that would resolve the error, or is None.
    """

    status = 500

    def __init__(self, code: str, detail: str, fix: dict[str, Any] | None = None) -> None:
        super().__init__(code, detail, fix)
        self.code = code
        self.detail = detail
        self.fix = fix

    def __str__(self) -> str:
        return self.detail


class InputError(EvalsvcError, ValueError):
    """An input file or option is invalid."""

    status = 422


class LimitError(InputError):
    """The input exceeds one of the limits in `evalsvc.limits`."""

    status = 413


class NotFoundError(InputError):
    """The requested dataset, run or other resource does not exist."""

    status = 404


class ConflictError(InputError):
    """The request conflicts with stored data."""

    status = 409


class UnauthorizedError(EvalsvcError):
    """The token is missing or invalid."""

    status = 401


class ForbiddenError(EvalsvcError):
    """The caller lacks permission for the request."""

    status = 403


class UnavailableError(EvalsvcError):
    """The service is temporarily unavailable."""

    status = 503


class RequestTimeoutError(EvalsvcError):
    """The client did not send the request body within the timeout."""

    status = 408


class StorageError(UnavailableError):
    """A write to the disk or the object store failed."""

    status = 507


class CorruptDataError(EvalsvcError):
    """Stored data is corrupt."""


class NotInstalledError(EvalsvcError, ImportError):
    """The operation needs the full package, but only evalsvc-client is installed."""


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Convert a ModuleNotFoundError in the block to a NotInstalledError with instructions."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise NotInstalledError(
            "not_installed",
            f"The required module {error.name} is not installed. evalsvc-client contains only the "
            "HTTP client. For the full package, run `pip install .` in the repository root, "
            "or install its git URL without #subdirectory.",
        ) from None


def quote_value(value: object) -> str:
    """Format `value` as JSON of at most 80 characters, so that "1" and 1 are distinguishable."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= 80 else text[:77] + "..."


def format_examples(values: Iterable[object], max_count: int = 5) -> str:
    """Quote and join the first `max_count` of `values`, adding "and more" if there are more."""
    quoted = [quote_value(value) for value in islice(values, max_count + 1)]
    joined = ", ".join(quoted[:max_count]) or "none"
    return f"{joined} and more" if len(quoted) > max_count else joined


def format_count(count: SupportsInt, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "1 box" or "1,200 boxes"."""
    return f"1 {noun}" if int(count) == 1 else f"{int(count):,} {pluralize_noun(noun)}"


def pluralize_noun(noun: str) -> str:
    """Return the regular English plural of `noun`."""
    return f"{noun}es" if noun.endswith(("s", "x")) else f"{noun}s"
