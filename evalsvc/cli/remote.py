"""The commands that send requests to a service."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from evalsvc.cli import terminal
from evalsvc.cli.flags import HelpPanel, JsonFlag, add_option_flags
from evalsvc.cli.gate_options import GateFlags
from evalsvc.client.pruning import select_expired_runs
from evalsvc.errors import ConflictError, InputError, NotFoundError, format_count
from evalsvc.render.markdown import format_report_markdown
from evalsvc.render.text import escape_unprintable, format_number
from evalsvc.schemas.analyses import Analyses
from evalsvc.schemas.option_types import AnalysisName
from evalsvc.schemas.options import GroundTruthOptions, OptionsModel
from evalsvc.schemas.runs import AnalysisQuery, RunOptions, RunOrder
lazy from evalsvc.client.api import Client

commands = typer.Typer()
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp")
_YOLO_LOSS_OPTIONS = ("lambda_coord", "lambda_noobj")  # A stored run has no raw YOLO output.

DatasetName = Annotated[str, typer.Option("--dataset", help="Name of the stored dataset.")]
Baseline = Annotated[
    str | None,
    typer.Option(
        help="The baseline: a branch, tag, commit or run id.", rich_help_panel=HelpPanel.GATE
    ),
]
BaselineModel = Annotated[
    str | None,
    typer.Option(
        help="Select the baseline from this model's runs. Default: the run's own model.",
        rich_help_panel=HelpPanel.GATE,
    ),
]


class ServiceOptions(OptionsModel):
    """The options for connecting to the service."""

    url: str | None = None
    """URL of the service. Default: EVALSVC_URL, or else http://127.0.0.1:8000."""
    token: str | None = None
    """Bearer token. Default: EVALSVC_TOKEN, which keeps it out of logs and process lists."""

    @contextmanager
    def open_client(self) -> Iterator[Client]:
        """Yield a `Client` that shows its upload progress on the terminal."""
        with terminal.show_progress() as show_step:

            def show_upload_progress(sent_bytes: int, total_bytes: int) -> None:
                show_step(
                    f"Uploading: {sent_bytes / total_bytes:.0%}"
                    if sent_bytes < total_bytes
                    else "Waiting for the service"
                )

            show_step("Waiting for the service")
            with Client(self.url, self.token, progress=show_upload_progress) as client:
                yield client


@commands.command("push")
@add_option_flags()
def push_dataset(
    ground_truth: Path,
    dataset: DatasetName,
    *,
    as_json: JsonFlag = False,
    options: GroundTruthOptions,
    service: ServiceOptions,
) -> None:
    """Store ground truth as a dataset's current version."""
    with service.open_client() as client:
        stored = client.push(dataset, ground_truth, **options.get_declared_values())
    if as_json:
        typer.echo(stored.model_dump_json())
        return
    typer.echo(
        f"{stored.name} version {stored.version}: {stored.images:,} images, "
        f"{stored.classes:,} classes, {stored.objects:,} objects"
    )
    terminal.print_findings(stored.findings)


@commands.command("photos")
@add_option_flags()
def upload_images(directory: Path, dataset: DatasetName, *, service: ServiceOptions) -> None:
    """Upload a dataset's image files, which the web pages show under the annotations."""
    paths = [
        path for path in sorted(directory.rglob("[!.]*")) if path.suffix.lower() in _IMAGE_SUFFIXES
    ]
    if not paths:
        raise InputError(
            "unreadable_file",
            f"No image files ({', '.join(_IMAGE_SUFFIXES)}) were found in {directory}.",
        )
    unknown_count = 0
    with service.open_client() as client:
        for path in paths:
            try:
                client.push_photo(
                    dataset, path.relative_to(directory).as_posix(), path.read_bytes()
                )
            except NotFoundError as error:
                if error.code != "unknown_image":
                    raise
                unknown_count += 1
    stored = format_count(len(paths) - unknown_count, "image file")
    typer.echo(f"Stored {stored}; skipped {unknown_count:,} not in the dataset.")


@commands.command("submit")
@add_option_flags()
def submit_run(
    predictions: Path,
    dataset: DatasetName,
    baseline: Baseline = None,
    *,
    baseline_model: BaselineModel = None,
    queued: Annotated[
        bool,
        typer.Option(
            "--queued",
            help="Evaluate in a worker, if the service has a queue.",
            rich_help_panel=HelpPanel.SERVICE,
        ),
    ] = False,
    as_json: JsonFlag = False,
    gate: GateFlags,
    options: RunOptions,
    service: ServiceOptions,
) -> None:
    """Store a run, and gate it if there is a baseline or a rule."""
    request = gate.to_request(baseline, baseline_model)
    is_gated = baseline is not None or gate.max_drop or gate.min or gate.max
    needs_baseline = gate.max_drop or baseline_model is not None
    if baseline == "" or (needs_baseline and baseline is None):
        detail = "The gate requires --baseline. Set it to a branch, tag, commit or run id."
        raise InputError("missing_baseline", detail)
    if not is_gated and gate.get_declared_values().keys() - {"markdown"}:
        detail = "Gate options were set without a rule. Add --baseline, --min or --max."
        raise InputError("invalid_rule", detail)
    with service.open_client() as client:
        if is_gated:  # Validate first: a stored run with no verdict could become a baseline.
            client.check_gate(dataset, request, **options.get_declared_values())
        run = client.submit(dataset, predictions, queued=queued, **options.get_declared_values())
        terminal.stderr.print(
            f"Stored run {run.id}: mAP {format_number(run.summary.map)}, as {run.scoring}"
        )
        verdict = client.gate(run.id, **request) if is_gated else None
    if verdict is not None:
        gate.report_verdict(verdict, as_json=as_json)
        return
    gate.write_files(format_report_markdown(run))
    if as_json:
        typer.echo(run.model_dump_json())
    else:
        terminal.print_report(run)


@commands.command("gate")
@add_option_flags()
def gate_run(
    run: str,
    baseline: Baseline = None,
    *,
    baseline_model: BaselineModel = None,
    as_json: JsonFlag = False,
    gate: GateFlags,
    service: ServiceOptions,
) -> None:
    """Gate a stored run against a baseline."""
    with service.open_client() as client:
        verdict = client.gate(run, **gate.to_request(baseline, baseline_model))
    gate.report_verdict(verdict, as_json=as_json)


@commands.command("accept")
@add_option_flags()
def accept_run(
    run: str,
    reason: Annotated[str, typer.Option(help="Why the drop is acceptable. Stored with the run.")],
    *,
    service: ServiceOptions,
) -> None:
    """Accept a run's drop, so that its gate passes."""
    with service.open_client() as client:
        accepted = client.accept(run, reason).acceptance
    if accepted:
        typer.echo(escape_unprintable(f"Run {run} is accepted: {accepted.reason}"))


@commands.command("tag")
@add_option_flags()
def tag_run(
    run: str,
    tag: str,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the tag instead.")] = False,
    *,
    service: ServiceOptions,
) -> None:
    """Tag a run, for example as v1.0. A tag can be a gate's baseline, and prevents pruning."""
    with service.open_client() as client:
        if delete:
            client.delete_tag(run, tag)
        else:
            client.tag(run, tag)
    typer.echo(f"Removed tag {tag} from run {run}." if delete else f"Tagged run {run} as {tag}.")


@commands.command("datasets")
@add_option_flags()
def list_datasets(*, as_json: JsonFlag = False, service: ServiceOptions) -> None:
    """List the stored datasets."""
    with service.open_client() as client:
        items = list(client.datasets())
    if as_json:
        terminal.print_json_list(items)
    else:
        terminal.print_datasets(items)


@commands.command("runs")
@add_option_flags()
def list_runs(
    dataset: DatasetName,
    limit: Annotated[
        int, typer.Option(min=1, max=10**9, help="Maximum number of runs to list.")
    ] = 20,
    *,
    as_json: JsonFlag = False,
    filters: RunOrder,
    service: ServiceOptions,
) -> None:
    """List a dataset's runs, grouped by series: newest first, or best first by --sort."""
    with service.open_client() as client:
        items = list(islice(client.runs(dataset, **filters.get_declared_values()), limit))
    if as_json:
        terminal.print_json_list(items)
    else:
        terminal.print_runs(items, filters.sort or "map")


@commands.command("prune")
@add_option_flags()
def prune_runs(
    dataset: DatasetName,
    older_than: Annotated[
        int,
        typer.Option(min=0, max=100_000, metavar="DAYS", help="Minimum age of a run to delete."),
    ],
    keep_last: Annotated[
        int, typer.Option(min=0, help="Number of runs to keep per series and branch.")
    ] = 1,
    keep_branch: Annotated[
        list[str] | None, typer.Option(help="Keep all runs of this branch.")
    ] = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete the runs. Default: only count them.")
    ] = False,
    *,
    service: ServiceOptions,
) -> None:
    """Delete a dataset's old runs."""
    with service.open_client() as client:
        expired_ids = select_expired_runs(
            client.runs(dataset), older_than, keep_last, keep_branch or []
        )
        # Requested after the list, so that it accounts for every run in the list.
        required = set(client.required_runs(dataset))
        expired_ids = [run_id for run_id in expired_ids if run_id not in required]
        if delete:
            for run_id in expired_ids:
                with suppress(NotFoundError, ConflictError):  # Concurrently deleted or tagged.
                    client.delete_run(run_id)
    run_count_text = format_count(len(expired_ids), "run")
    typer.echo(
        f"Deleted {run_count_text}."
        if delete
        else f"With --delete, this would delete {run_count_text}."
    )


@commands.command("analyse")
@add_option_flags(hidden=_YOLO_LOSS_OPTIONS)
def analyze_run(
    run: str,
    name: AnalysisName,
    *,
    as_json: JsonFlag = False,
    options: AnalysisQuery,
    service: ServiceOptions,
) -> None:
    """Show one analysis of a stored run."""
    with service.open_client() as client:
        result = client.analyse(run, name, **options.get_declared_values())
    if as_json:
        typer.echo(result.model_dump_json())
    else:
        terminal.print_analyses(Analyses.model_validate({name: result}))


@commands.command("export")
@add_option_flags()
def export_predictions(run: str, *, service: ServiceOptions) -> None:
    """Print a run's predictions as COCO results."""
    with service.open_client() as client:
        results = client.export(run)
    sys.stdout.buffer.write(results)
