"""Command-line flags, derived from the option models and grouped by topic."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from evalsvc.cli.messages import format_flag
from evalsvc.errors import InputError, quote_value
from evalsvc.schemas.analyses import AnchorOptions
from evalsvc.schemas.option_types import ClassRule
from evalsvc.schemas.options import (
    FROM_FILE,
    REPEATABLE,
    AnalysisOptions,
    GroundTruthOptions,
    OptionsModel,
    PredictionOptions,
    ReportOptions,
    ScoringOptions,
)
from evalsvc.schemas.runs import AnalysisQuery, RunOptions, RunOrder


class HelpPanel(StrEnum):
    """The sections of `--help`, in display order."""

    GATE = "Gate"
    ANCHORS = "Anchors"
    RUN = "Run"
    FILTERS = "Filters"
    GROUND_TRUTH = "Ground truth input"
    PREDICTIONS = "Prediction input"
    SCORING = "Scoring"
    ANALYSES = "Analyses"
    OUTPUT = "Output"
    SERVICE = "Service"


Command = Callable[..., None]
JsonFlag = Annotated[
    bool, typer.Option("--json", help="Print the result as JSON.", rich_help_panel=HelpPanel.OUTPUT)
]

# A field goes in the panel of the first of these base classes that has it.
_PANEL_BY_MODEL: dict[type[OptionsModel], HelpPanel] = {
    RunOrder: HelpPanel.FILTERS,
    AnchorOptions: HelpPanel.ANCHORS,
    GroundTruthOptions: HelpPanel.GROUND_TRUTH,
    PredictionOptions: HelpPanel.PREDICTIONS,
    ScoringOptions: HelpPanel.SCORING,
    AnalysisOptions: HelpPanel.ANALYSES,
    AnalysisQuery: HelpPanel.ANALYSES,
    ReportOptions: HelpPanel.OUTPUT,
    RunOptions: HelpPanel.RUN,
}
_PANEL_BY_FIELD = {
    "include": HelpPanel.ANALYSES,
    "markdown": HelpPanel.OUTPUT,
    "junit": HelpPanel.OUTPUT,
    "url": HelpPanel.SERVICE,
    "token": HelpPanel.SERVICE,
}


def add_option_flags(
    *, hidden: Collection[str] = (), panels: Mapping[str, HelpPanel] | None = None
) -> Callable[[Command], Command]:
    """Return a decorator that expands each option model parameter into one flag per field.

    Args:
        hidden: Fields that the command accepts but does not use. `--help` omits them.
        panels: The help panel of each field that this command shows outside its usual one.
    """

    def decorate_command(command: Command) -> Command:
        declared = inspect.signature(command).parameters.values()
        models: dict[str, type[OptionsModel]] = {
            parameter.name: parameter.annotation
            for parameter in declared
            if inspect.isclass(parameter.annotation)
            and issubclass(parameter.annotation, OptionsModel)
        }

        @wraps(command)
        def run_command(**arguments: Any) -> None:
            options = {
                name: _parse_flags(model, {key: arguments.pop(key) for key in model.model_fields})
                for name, model in models.items()
            }
            command(**arguments, **options)

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in declared
            if parameter.name not in models
        ]
        for model in models.values():
            for name in model.model_fields:
                panel = (panels or {}).get(name) or _find_panel(model, name)
                parameters.append(_make_parameter(model, name, panel, is_hidden=name in hidden))
        parameters.sort(key=_get_panel_index)  # Typer orders panels by their first parameter.
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {each.name: each.annotation for each in parameters}
        return run_command

    return decorate_command


def parse_assignments[Model: OptionsModel](model: type[Model], assignments: list[str]) -> Model:
    """Parse NAME=VALUE arguments into `model`, as the flags of those names would be parsed."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            detail = (
                f"Invalid option {quote_value(assignment)}: expected NAME=VALUE, as in "
                '"box_format=xyxy".'
            )
            raise InputError("invalid_option", detail)
        name = name.strip().replace("-", "_")
        values[name] = [*values.get(name, []), value] if name in REPEATABLE else value
    return _parse_flags(model, values)


def _parse_flags[Model: OptionsModel](model: type[Model], flag_values: dict[str, Any]) -> Model:
    values = {}
    for name, value in flag_values.items():
        if name in REPEATABLE and value is not None and len(value) == 1:
            value = value[0]
        values[name] = Path(value) if _is_path(name, value) else value
    return model.parse(values)


def _is_path(name: str, value: object) -> bool:
    if name not in FROM_FILE or not isinstance(value, str) or value in get_args(ClassRule):
        return False
    if value.startswith(("{", "[")):  # JSON
        return False
    return name == "image_sizes" or os.path.isfile(value)  # noqa: PTH113 - it may be too long


def _find_panel(model: type[OptionsModel], name: str) -> HelpPanel:
    if name in _PANEL_BY_FIELD:
        return _PANEL_BY_FIELD[name]
    for base, panel in _PANEL_BY_MODEL.items():
        if issubclass(model, base) and name in base.model_fields:
            return panel
    return HelpPanel.GATE  # Only the fields of GateFlags remain.


def _get_panel_index(parameter: inspect.Parameter) -> int:
    for metadata in get_args(parameter.annotation):
        if panel := getattr(metadata, "rich_help_panel", None):
            return list(HelpPanel).index(panel)
    return -1


def _make_parameter(
    model: type[OptionsModel], name: str, panel: HelpPanel, *, is_hidden: bool
) -> inspect.Parameter:
    field = model.model_fields[name]
    value_type: Any
    if field.annotation is bool:
        value_type = bool
        metavar = None
    else:
        is_list = name in REPEATABLE or get_origin(field.annotation) is list
        value_type = list[str] if is_list else str
        metavar = "FILE|VALUE" if name in FROM_FILE else "VALUE"
    help_text = str(field.description)
    if choices := _list_choices(field.annotation):
        help_text += f" One of: {', '.join(choices)}."
    option = typer.Option(
        format_flag(name),
        help=" ".join(help_text.split()),
        metavar=metavar,
        rich_help_panel=panel,
        hidden=is_hidden,
    )
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _list_choices(annotation: object) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [choice for argument in get_args(annotation) for choice in _list_choices(argument)]
