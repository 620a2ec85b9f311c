"""The `evalsvc` command. Heavy modules are imported lazily."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from evalsvc import __version__
from evalsvc.cli import remote, terminal
from evalsvc.cli.exit_codes import CheckFailedError, ExitCode
from evalsvc.cli.flags import HelpPanel, JsonFlag, add_option_flags, parse_assignments
from evalsvc.cli.gate_options import GateFlags
from evalsvc.cli.store import commands as store_commands
from evalsvc.errors import EvalsvcError, InputError, translate_import_errors
from evalsvc.render.analyses import format_anchor_fit
from evalsvc.render.text import FileNames
from evalsvc.schemas.analyses import AnchorOptions
from evalsvc.schemas.options import (
    ComparisonSideOptions,
    GroundTruthOptions,
    Options,
    PredictionOptions,
    ReportOptions,
)
lazy from evalsvc.evaluation.api import anchor_fit, load_ground_truth
lazy from evalsvc.evaluation.comparison import ComparisonSide, compare_files
lazy from evalsvc.evaluation.pipeline import run_evaluation
lazy from evalsvc.evaluation.report import add_report_panels
lazy from evalsvc.render.pages import PANEL_TITLES, render_report_html
lazy from evalsvc.runtime.logs import configure_logging
lazy from evalsvc.server import serve as server
lazy from evalsvc.server.services.store import Store
lazy from evalsvc.server.settings import read_settings
lazy from evalsvc.server.workers.job_worker import run_job_worker
lazy from evalsvc.server.workers.scheduler import WorkerPool

_GATE_ANALYSIS_OPTIONS = ("score_threshold", "analysis_iou")
_UNUSED_BY_COMPARE = ReportOptions.model_fields.keys() - {
    *PredictionOptions.model_fields,
    *_GATE_ANALYSIS_OPTIONS,
}


class _CommandGroup(TyperGroup):
    """Maps each outcome to its exit code, and records the flags that messages may name."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except CheckFailedError:
            sys.exit(ExitCode.CHECK_FAILED)
        except SystemExit as system_exit:
            # Libraries exit with 1 too, as after a broken pipe. That is not a failed gate.
            if system_exit.code == ExitCode.CHECK_FAILED:
                sys.exit(ExitCode.UNEXPECTED_ERROR)
            raise

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, remaining_args = super().resolve_command(ctx, args)
        parameters = command.params if command else []
        terminal.command_flags.set(
            {flag: getattr(each, "is_flag", False) for each in parameters for flag in each.opts}
        )
        return name, command, remaining_args

    def invoke(self, ctx: Any) -> Any:
        try:
            with translate_import_errors():
                return super().invoke(ctx)
        except EvalsvcError as error:
            terminal.print_error(error)
            if isinstance(error, InputError):
                raise typer.Exit(ExitCode.INVALID_INPUT) from None
            raise typer.Exit(ExitCode.SERVICE_UNAVAILABLE) from None
        except EOFError as error:  # Typer would treat it as a closed prompt, and print "Aborted."
            raise RuntimeError(f"Unexpected end of file in `{ctx.invoked_subcommand}`.") from error


app = typer.Typer(
    cls=_CommandGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """COCO-compatible evaluation of object detectors."""


def _select_arrow_allocator() -> None:
    """Make Arrow use the system allocator. Call this before Arrow is imported.

    Arrow's own allocator reserves 1 GiB, which would count against a worker's memory limit.
    """
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"


@app.command("serve")
def start_service(
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port to listen on.")] = 8000,
    open_without_token: Annotated[
        bool,
        typer.Option("--open-without-token", help="Allow a non-loopback --host with no token."),
    ] = False,
) -> None:
    """Start the service. Its pages are at /, and Swagger UI is at /docs."""
    _select_arrow_allocator()
    settings = read_settings()
    settings.open_without_token |= open_without_token
    server.run_server(host, port, settings)


@app.command("worker")
def start_worker() -> None:
    """Evaluate queued submissions. Requires the service's PostgreSQL database and blob store."""
    _select_arrow_allocator()
    settings = read_settings()
    settings.processes = 1  # A worker runs one job at a time.
    detail = "A worker requires the job queue. Set EVALSVC_DATABASE_URL to a PostgreSQL URL."
    if settings.database_url is None:
        raise InputError("invalid_setting", detail)
    pool = WorkerPool(settings, task_module="evalsvc.server.services.jobs")
    store = Store(settings)
    if store.jobs is None:
        raise InputError("invalid_setting", detail)
    configure_logging()
    run_job_worker(store, store.jobs, pool, settings)


@app.command("evaluate")
@add_option_flags()
def evaluate_predictions(
    ground_truth: Path,
    predictions: Path,
    *,
    html: Annotated[
        Path | None,
        typer.Option(
            help="Also write a self-contained HTML report to this file.",
            rich_help_panel=HelpPanel.OUTPUT,
        ),
    ] = None,
    as_json: JsonFlag = False,
    options: Options,
) -> None:
    """Evaluate predictions against ground truth, without a server."""
    files = FileNames(str(ground_truth), str(predictions))
    with terminal.show_progress() as show_step:
        run, report = run_evaluation(ground_truth, predictions, options, show_step)
        if html is not None:
            show_step("Rendering the report")
            full_report = add_report_panels(report, run, PANEL_TITLES)
            terminal.write_file(html, render_report_html(full_report, predictions.name, files))
    if as_json:
        typer.echo(report.model_dump_json())
    else:
        terminal.print_report(report, files)


@app.command("compare")
@add_option_flags(
    hidden=_UNUSED_BY_COMPARE, panels=dict.fromkeys(_GATE_ANALYSIS_OPTIONS, HelpPanel.GATE)
)
def compare_predictions(
    ground_truth: Path,
    baseline: Path,
    candidate: Path,
    *,
    baseline_option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="An input option for the baseline only.",
            rich_help_panel=HelpPanel.PREDICTIONS,
        ),
    ] = None,
    candidate_option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="An input option for the candidate only.",
            rich_help_panel=HelpPanel.PREDICTIONS,
        ),
    ] = None,
    as_json: JsonFlag = False,
    gate: GateFlags,
    options: Options,
) -> None:
    """Gate one predictions file against another, without a server."""
    criteria = gate.to_criteria()
    baseline_side = ComparisonSide(
        "baseline", baseline, parse_assignments(ComparisonSideOptions, baseline_option or [])
    )
    candidate_side = ComparisonSide(
        "candidate", candidate, parse_assignments(ComparisonSideOptions, candidate_option or [])
    )
    with terminal.show_progress() as show_step:
        verdict = compare_files(
            ground_truth, baseline_side, candidate_side, options, criteria, show_step
        )
    gate.report_verdict(verdict, as_json=as_json)


@app.command("anchors")
@add_option_flags()
def show_anchor_fit(
    ground_truth: Path,
    *,
    as_json: JsonFlag = False,
    anchor_options: AnchorOptions,
    options: GroundTruthOptions,
) -> None:
    """Show how well a YOLO head's anchors fit the ground truth."""
    fit = anchor_fit(
        load_ground_truth(ground_truth, **options.get_declared_values()),
        **anchor_options.get_declared_values(),
    )
    typer.echo(fit.model_dump_json() if as_json else format_anchor_fit(fit))


app.add_typer(remote.commands)
app.add_typer(store_commands, name="store")
