"""Format a report as Markdown for a CI job summary."""

import re
from collections.abc import Iterable, Mapping, Sequence

from evalsvc.render.analyses import make_analysis_tables
from evalsvc.render.text import (
    CLASS_HEADER,
    SUMMARY_HEADER,
    describe_report_context,
    escape_unprintable,
    format_class_row,
    format_cross_check,
    format_number,
    format_summary_rows,
)
from evalsvc.schemas.report import Finding, Report

_MAX_CLASSES = 100  # keeps the report below the size limit of a pull request comment


def escape_markdown(text: str) -> str:
    """Escape user-supplied `text` so that it cannot render as markup, a link or a mention."""
    text = re.sub(r"[\\`*\[\]|~$!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_unprintable(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Only a zero-width space prevents Git hosts from autolinking mentions and URLs.
    return re.sub(r"@|:(?=//)|www(?=\.)", "\\g<0>\N{ZERO WIDTH SPACE}", text)


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> str:
    """Return a table with the first `text_columns` columns left-aligned, the rest right-aligned."""
    delimiter_row = [":--"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *rows))


def format_labeled_list(entries: Mapping[str, str]) -> str:
    """Return a bullet list of `entries`, with each key in bold and each value escaped."""
    return "\n".join(
        f"- **{heading}:** {escape_markdown(text)}" for heading, text in entries.items()
    )


def format_findings(findings: list[Finding]) -> list[str]:
    """Return the heading and the bullet list for `findings`, or an empty list if there are none."""
    items = "\n".join(f"- `{each.code}`: {escape_markdown(each.message)}" for each in findings)
    return ["### Findings", items] if findings else []


def format_report_markdown(report: Report) -> str:
    """Return `report` as Markdown: the summary, findings, per-class metrics and analyses."""
    summary = report.summary
    classes = [each for each in report.classes if each.objects]
    title = "Classes"
    if len(classes) > _MAX_CLASSES:
        title = f"The {_MAX_CLASSES} of {len(classes):,} classes with the lowest AP"
        classes = sorted(classes, key=lambda each: each.ap or 0)[:_MAX_CLASSES]
    class_rows = (
        [escape_markdown(name), *values] for name, *values in map(format_class_row, classes)
    )
    blocks = [
        f"## mAP {format_number(summary.map)}, AP50 {format_number(summary.ap50)}",
        format_labeled_list(describe_report_context(report)),
        format_table(SUMMARY_HEADER, format_summary_rows(report)),
        *format_findings(report.findings),
        f"<details><summary>{title}</summary>",
        format_table(CLASS_HEADER, class_rows),
        "</details>",
    ]
    for heading, header, rows in make_analysis_tables(report.analyses):
        blocks += [
            f"### {escape_markdown(heading)}",
            format_table(header, (list(map(escape_markdown, row)) for row in rows)),
        ]
    if check := report.cross_check:
        blocks.append(format_cross_check(check))
    return "\n\n".join(blocks) + "\n"
