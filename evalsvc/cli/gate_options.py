"""The flags that define a gate's rules, and the output of its verdict."""

from pathlib import Path
from typing import Any

import typer
from pydantic import Field

from evalsvc.cli import terminal
from evalsvc.cli.exit_codes import CheckFailedError
from evalsvc.errors import InputError, quote_value
from evalsvc.render.gate import format_gate_junit, format_gate_markdown
from evalsvc.schemas.gate import Criteria, Gate
from evalsvc.schemas.options import OptionsModel


class GateFlags(OptionsModel):
    """The gate options of `compare`, `submit` and `gate`."""

    max_drop: list[str] = Field(default=[])
    """Maximum allowed drop, as an absolute difference: map=0.005, class_ap=0.02, ap:car=0.01,
    recall=0.02 with --score-threshold, or for a slice map@weather=rain=0.01."""
    min: list[str] = Field(default=[])
    """Minimum allowed value, in the syntax of --max-drop, such as ap50=0.6."""
    max: list[str] = Field(default=[])
    """Maximum allowed miss rate, such as miss_rate=0.4."""
    strict: bool = False
    """Exit with 1 on an inconclusive verdict too."""
    resamples: int | None = None
    """Number of bootstrap resamples. Default: 1000."""
    seed: int | None = None
    """Random seed of the bootstrap. Default: 0."""
    min_objects: int | None = None
    """A class with fewer ground truth objects is listed, but not tested. Default: 10."""
    markdown: Path | None = None
    """Append the verdict as Markdown to this file, such as $GITHUB_STEP_SUMMARY."""
    junit: Path | None = None
    """Write the verdict as JUnit XML to this file."""

    def to_criteria(self) -> Criteria:
        """Parse the flags into `Criteria`. Raises `InputError` if a rule is invalid."""
        rules = [_parse_rule("max_drop", text) for text in self.max_drop]
        rules += [_parse_rule("min", text) for text in self.min]
        rules += [_parse_rule("max", text) for text in self.max]
        settings = self.model_dump(include=set(Criteria.model_fields))
        return Criteria.parse(settings | {"rules": rules or None, "strict": self.strict or None})

    def to_request(self, baseline: str | None, baseline_model: str | None) -> dict[str, Any]:
        """Return the keyword arguments for `Client.gate`."""
        baseline_options = {"baseline": baseline, "baseline_model": baseline_model}
        return self.to_criteria().get_declared_values() | baseline_options

    def write_files(self, markdown: str, junit: str | None = None) -> None:
        """Write `markdown` and `junit` to the files that --markdown and --junit name, if any."""
        if self.markdown:
            terminal.write_file(self.markdown, markdown, mode="a")
        if self.junit and junit:
            terminal.write_file(self.junit, junit)

    def report_verdict(self, gate: Gate, *, as_json: bool) -> None:
        """Print and write the verdict. Raises `CheckFailedError` if `gate` did not pass."""
        if as_json:
            typer.echo(gate.model_dump_json())
        else:
            terminal.print_gate(gate)
        self.write_files(format_gate_markdown(gate), format_gate_junit(gate))
        if not gate:
            raise CheckFailedError


def _parse_rule(kind: str, text: str) -> dict[str, Any]:
    """Parse `text`, which has the form metric[:class][@attribute=value]=limit."""
    selector, _, limit = text.rpartition("=")
    selector, _, condition = selector.partition("@")
    attribute, _, value = condition.partition("=")
    metric, _, class_name = selector.partition(":")
    try:
        return {
            "metric": metric or "map",
            "class": class_name or None,
            "slice": {attribute: value} if condition else None,
            kind: float(limit),
        }
    except ValueError:
        flag = kind.replace("_", "-")
        detail = (
            f"Invalid --{flag} value {quote_value(text)}: expected METRIC[:CLASS]=NUMBER, for "
            "example map=0.005."
        )
        raise InputError("invalid_rule", detail) from None
