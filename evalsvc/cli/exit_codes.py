"""The command's exit codes."""

from enum import IntEnum


class ExitCode(IntEnum):
    """The nonzero exit codes, one for each kind of failure."""

    CHECK_FAILED = 1
    INVALID_INPUT = 2
    SERVICE_UNAVAILABLE = 3
    UNEXPECTED_ERROR = 4


class CheckFailedError(Exception):
    """A gate or a store check failed. Raising it is the only way to exit with 1."""
