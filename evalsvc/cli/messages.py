"""Rewrites the option names in errors and findings as command-line flags."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from evalsvc.runtime.encoding import format_field_value

_TOKEN = re.compile(
    r"""
    "(?:\\.|[^"\\])*"(?![\w/])           # A quoted value,
    | "(?:\\.|[^"\\])*?(?:\.\.\.|$)      # or one that was truncated before its closing quote.
    | (?<![\w./\\'@?&=-])                # A name that is not part of a path, a URL or a flag,
      (?P<name>[a-z][a-z0-9_]*+)(?![\w/\\]|[.-]\w)
      (?P<assignment>=(?=[^\s=])(?P<boolean>(?i:true|false)\b)?)?  # and the start of its value.
    """,
    re.VERBOSE,
)


def format_flag(name: str) -> str:
    """Return the flag for the option `name`, such as `--box-format` for `box_format`."""
    return f"--{name.replace('_', '-')}"


def rewrite_option_names(message: str, is_boolean_by_flag: Mapping[str, bool]) -> str:
    """Rewrite `name=value` as `--name value`, and a bare `the_name` as `--the-name`.

    Double-quoted values are left unchanged. So is a false boolean, which no flag expresses.

    Args:
        message: The text of an error or a finding.
        is_boolean_by_flag: The command's flags. Any other name is left unchanged.
    """

    def rewrite_token(match: re.Match[str]) -> str:
        name = match["name"]
        if name is None or (flag := format_flag(name)) not in is_boolean_by_flag:
            return match[0]
        if not match["assignment"]:
            return flag if "_" in name else name
        if match["boolean"] and is_boolean_by_flag[flag]:
            return flag if match["boolean"].lower() == "true" else match[0]
        return f"{flag} {match['boolean'] or ''}"

    return _TOKEN.sub(rewrite_token, message)


def format_fix(fix: Mapping[str, Any]) -> str:
    """Return the options in `fix` as shell-quoted command-line arguments."""
    arguments = []
    for name, value in fix.items():
        flag = format_flag(name)
        if name in ("baseline_options", "candidate_options"):
            for option, option_value in value.items():
                arguments += [
                    flag.removesuffix("s"),
                    f"{option}={format_field_value(option_value)}",
                ]
        elif value is True:
            arguments.append(flag)
        elif value is not False:
            arguments += [flag, format_field_value(value)]
    return shlex.join(arguments)
