"""Terminal and file output of the commands."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from evalsvc.cli.messages import format_fix, rewrite_option_names
from evalsvc.errors import EvalsvcError, InputError
from evalsvc.render.analyses import make_analysis_tables
from evalsvc.render.gate import (
    describe_compared_runs,
    format_check,
    format_check_counts,
    format_object_changes,
    format_worst_images_title,
    list_violations,
    make_check_header,
)
from evalsvc.render.text import (
    CLASS_HEADER,
    SUMMARY_HEADER,
    FileNames,
    describe_report_context,
    escape_unprintable,
    format_class_row,
    format_cross_check,
    format_number,
    format_summary_rows,
)
from evalsvc.schemas.analyses import Analyses
from evalsvc.schemas.gate import Changes, Gate
from evalsvc.schemas.report import Finding, Report
from evalsvc.schemas.runs import Dataset, RunInfo

# The running command's flags, and whether each is a boolean.
command_flags: ContextVar[Mapping[str, bool]] = ContextVar("command_flags")
# User-supplied text must never be parsed as markup.
stdout = Console(
    markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)


@contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    """Yield a callback that shows the current step and the elapsed time, on a terminal only."""
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(
        *columns, console=stderr, transient=True, disable=not stderr.is_terminal
    ) as display:
        task = display.add_task("Starting", total=None)
        yield lambda step: display.update(task, description=step)


def write_file(path: Path, text: str, mode: str = "w") -> None:
    """Write `text` to `path` as UTF-8. Raises `InputError` if the file cannot be written."""
    try:
        with path.open(mode, encoding="utf-8", newline="") as file:
            file.write(text)
    except OSError as error:
        raise InputError("unwritable_file", f"Cannot write {path}: {error.strerror}.") from None


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    """Print a table. The first `text_columns` columns are left-aligned, the rest right-aligned."""
    columns = [
        Column(title, justify="left" if index < text_columns else "right", overflow="fold")
        for index, title in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
    stdout.print(table, "")


def _print_labeled_lines(lines: Mapping[str, str]) -> None:
    for heading, text in lines.items():
        stdout.print(
            Text.assemble((f"{heading}: ", "bold"), escape_unprintable(text)), soft_wrap=True
        )


def print_report(report: Report, files: FileNames | None = None) -> None:
    """Print the per-class results, summary, analyses and findings of `report`."""
    nonempty_classes = [each for each in report.classes if each.objects or each.predictions]
    print_table(CLASS_HEADER, map(format_class_row, nonempty_classes))
    print_table(SUMMARY_HEADER, format_summary_rows(report))
    _print_labeled_lines(describe_report_context(report, files))
    print_analyses(report.analyses)
    print_findings(report.findings)
    if check := report.cross_check:
        stdout.print(format_cross_check(check))


def print_analyses(analyses: Analyses | None) -> None:
    """Print the tables of each analysis in `analyses`."""
    for title, header, rows in make_analysis_tables(analyses):
        stdout.print(Text(escape_unprintable(title), "bold"), soft_wrap=True)
        print_table(header, rows)


def print_gate(gate: Gate) -> None:
    """Print the violated checks, findings, changes and verdict of `gate`."""
    if violations := list_violations(gate):
        print_table(make_check_header(gate), map(format_check, violations), text_columns=3)
        stdout.print(format_check_counts(gate), soft_wrap=True)
    print_findings(gate.findings)
    if gate.changes:
        _print_changes(gate.changes)
    _print_labeled_lines(describe_compared_runs(gate))
    color = {"pass": "green", "fail": "red", "inconclusive": "yellow"}[gate.verdict]
    status, separator, explanation = escape_unprintable(gate.message).partition(": ")
    stdout.print(Text.assemble((status + separator, f"bold {color}"), explanation), soft_wrap=True)
    if gate.url:
        stdout.print(gate.url, soft_wrap=True)


def _print_changes(changes: Changes) -> None:
    stdout.print(format_object_changes(changes))
    if regressed := [each for each in changes.classes[:5] if (each.difference or 0) < 0]:
        drops = ", ".join(f"{each.name} {each.difference:+.3f}" for each in regressed)
        stdout.print(escape_unprintable(f"Largest drops in AP: {drops}."), soft_wrap=True)
    if images := ", ".join(image.title for image in changes.worst_images[:5]):
        stdout.print(
            escape_unprintable(f"{format_worst_images_title(changes)}: {images}."), soft_wrap=True
        )


def print_datasets(datasets: Iterable[Dataset]) -> None:
    """Print a table with one row per dataset."""
    rows = (
        [each.name, each.version, f"{each.images:,}", f"{each.classes:,}", f"{each.objects:,}"]
        for each in datasets
    )
    print_table(["Name", "Version", "Images", "Classes", "Objects"], rows, text_columns=2)


def print_runs(runs: Sequence[RunInfo], metric: str) -> None:
    """Print one table of `runs` per series, with a column for the summary value `metric`."""
    for series in dict.fromkeys(run.series for run in runs):
        series_runs = [run for run in runs if run.series == series]
        stdout.print(
            Text(escape_unprintable(f"{series_runs[0].series_title} (series {series})"), "bold")
        )
        rows = (
            [
                run.id,
                f"{run.created_at:%Y-%m-%d %H:%M}",
                run.branch or "",
                (run.commit or "")[:8],
                run.status,
                " ".join(run.tags),
                run.metadata_text,
                format_number(run.summary[metric]),
            ]
            for run in series_runs
        )
        header = ["Run", "UTC", "Branch", "Commit", "Verdict", "Tags", "Metadata", metric]
        print_table(header, rows, text_columns=7)


def print_json_list(items: Iterable[BaseModel]) -> None:
    """Print `items` as a JSON array."""
    print(f"[{','.join(item.model_dump_json() for item in items)}]")


def print_findings(findings: list[Finding]) -> None:
    """Print each finding's code, message and fix."""
    for finding in findings:
        message = _format_message(finding.message, finding.fix)
        stdout.print(Text.assemble((f"{finding.code}: ", "yellow"), message), soft_wrap=True)


def print_error(error: EvalsvcError) -> None:
    """Print the detail and fix of `error` to stderr."""
    message = _format_message(error.detail, error.fix)
    stderr.print(Text.assemble(("Error: ", "bold red"), message), soft_wrap=True)


def _format_message(message: str, fix: dict[str, Any] | None) -> str:
    text = escape_unprintable(rewrite_option_names(message, command_flags.get({})))
    arguments = format_fix(fix or {})
    return f"{text}\n  Try: {escape_unprintable(arguments)}" if arguments else text
