"""Errors and findings that locate the first invalid row and count all of them."""

from collections.abc import Callable

import numpy as np

from evalsvc.errors import InputError
from evalsvc.runtime.compute import BoolArray
from evalsvc.schemas.report import Finding

RowDescriber = Callable[[int], str]  # returns, for example, "predictions[7].bbox is not finite"


def raise_if_any(
    is_invalid: BoolArray | np.bool_,
    code: str,
    describe: RowDescriber,
    *,
    advice: str = "",
    error: type[InputError] = InputError,
) -> None:
    """Raise `error` with `code`, `describe(first row)` and `advice` if any row `is_invalid`."""
    if is_invalid.any():
        raise error(code, _format_message(is_invalid, describe, advice))


def warn_if_any(
    is_invalid: BoolArray, code: str, describe: RowDescriber, *, advice: str = ""
) -> list[Finding]:
    """Return one finding with `code` if any row `is_invalid`, and otherwise an empty list."""
    return (
        [Finding(code=code, message=_format_message(is_invalid, describe, advice))]
        if is_invalid.any()
        else []
    )


def make_skipped_lines_finding(first_line: str, count: int) -> Finding:
    """Return the finding for `count` titles or comments. `first_line` locates and quotes one."""
    problem = f"{first_line}, which is skipped as a title or a comment"
    return Finding(code="lines_skipped", message=format_with_count(problem, count))


def format_with_count(problem: str, count: int, advice: str = "") -> str:
    """Format a message from the first `problem`, the total `count` and optional `advice`."""
    return f"{problem} ({count:,} in all). {advice}".rstrip()


def _format_message(is_invalid: BoolArray | np.bool_, describe: RowDescriber, advice: str) -> str:
    return format_with_count(
        describe(int(is_invalid.argmax())), int(np.count_nonzero(is_invalid)), advice
    )
