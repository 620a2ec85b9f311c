"""Format a gate result as plain text, Markdown and JUnit XML."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, tostring

from evalsvc.render.markdown import (
    escape_markdown,
    format_findings,
    format_labeled_list,
    format_table,
)
from evalsvc.render.text import escape_unprintable, format_metric_name, format_number
from evalsvc.schemas.gate import Bounds, Change, Changes, Check, Gate, sort_by_severity

CHANGE_HEADER = ["Baseline", "Candidate", "Change", "Marginal 95% interval"]
INTERVALS_NOTE = (
    "A rule's joint intervals cover all of its classes simultaneously and determine the verdict. "
    "The marginal interval of a single metric is narrower."
)
_MAX_MARKDOWN_CHECKS = 400  # a GitHub comment is limited to 65,536 characters
_MAX_CLASSES = 10


def _format_signed(value: float | None) -> str:
    return "-" if value is None else f"{value:+.3f}"


def _format_interval(bounds: Bounds | None) -> str:
    return "-" if bounds is None else f"{bounds[0]:+.3f} to {bounds[1]:+.3f}"


def format_change(change: Change | Check) -> list[str]:
    """Return the cells of `change` for the columns in `CHANGE_HEADER`."""
    return [
        format_number(change.baseline),
        format_number(change.value),
        _format_signed(change.difference),
        _format_interval(change.interval),
    ]


def make_check_header(gate: Gate) -> list[str]:
    """Return the column names of the table of checks, with the confidence level of `gate`."""
    interval = f"Joint {gate.confidence:.0%} interval"
    return ["Check", "Verdict", "Limit", "Baseline", "Candidate", "Change", interval]


def format_check(check: Check) -> list[str]:
    """Return the plain-text cells of `check` for the columns of `make_check_header`."""
    verdict = check.verdict.replace("_", " ")
    return [check.title, verdict, f"{check.rule} {check.limit:g}", *format_change(check)]


def list_violations(gate: Gate) -> list[Check]:
    """Return the failed and inconclusive checks, the most urgent first."""
    return sort_by_severity(check for check in gate.checks if check.is_violation)


def format_check_counts(gate: Gate) -> str:
    """Return a sentence with the number of checks in `gate` per verdict."""
    counts = Counter(check.verdict for check in sort_by_severity(gate.checks))
    parts = (f"{count:,} {verdict.replace('_', ' ')}" for verdict, count in counts.items())
    has_drop_rule = any(check.rule == "max_drop" for check in gate.checks)
    note = " max_drop is absolute: 0.02 allows 0.50 to become 0.48." if has_drop_rule else ""
    return f"Checks: {', '.join(parts)}.{note}"


def describe_compared_runs(gate: Gate) -> dict[str, str]:
    """Return the dataset, candidate and baseline of `gate` by label, if it has a `pair`."""
    if gate.pair is None:
        return {}
    return {
        "Dataset": gate.pair.dataset,
        "Candidate": f"{gate.pair.run}.",
        "Baseline": f"{gate.pair.baseline or 'none'}. {gate.pair.reason}",
    }


def format_object_changes(changes: Changes) -> str:
    """Return a sentence with the numbers of lost and gained objects in `changes`."""
    return f"Objects: {changes.objects_lost:,} lost, {changes.objects_gained:,} gained."


def format_worst_images_title(changes: Changes) -> str:
    """Return the heading for `changes.worst_images`."""
    return f"Images that contribute most to the drop in {changes.ranked_by}"


def format_gate_markdown(gate: Gate) -> str:
    """Return `gate` as Markdown: the verdict, violated checks, findings and metric changes."""
    headline = escape_markdown(gate.message)
    if gate.url:
        headline += f" [View the comparison](<{gate.url}>)"
    rows = map(format_check, list_violations(gate)[:_MAX_MARKDOWN_CHECKS])
    checks = [[escape_markdown(title), *cells] for title, *cells in rows]
    blocks = [
        f"## Gate: {'accepted' if gate.acceptance else gate.verdict}",
        headline,
        format_labeled_list(describe_compared_runs(gate)),
        format_table(make_check_header(gate), checks, text_columns=3) if checks else "",
        format_check_counts(gate),
        *format_findings(gate.findings),
    ]
    if gate.changes:
        blocks += _format_metric_changes(gate.changes) + _format_worst_images(gate.changes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _format_metric_changes(changes: Changes) -> list[str]:
    metric_rows = [
        [format_metric_name(name), *format_change(change)]
        for name, change in changes.summary.items()
        if change.difference
    ]
    if not metric_rows:
        return ["No summary metric changed."]
    blocks = [
        "### Metric changes",
        f"{format_object_changes(changes)} {INTERVALS_NOTE}",
        format_table(["Metric", *CHANGE_HEADER], metric_rows),
    ]
    changed = [each for each in changes.classes if each.difference]
    changed.sort(key=lambda each: (each.too_few_objects, -abs(each.difference or 0)))
    class_rows = []
    for each in changed[:_MAX_CLASSES]:
        name = f"{each.name} (too few objects)" if each.too_few_objects else each.name
        class_rows.append(
            [escape_markdown(name), *format_change(each), str(each.lost), str(each.gained)]
        )
    if class_rows:
        blocks.append(format_table(["Class", *CHANGE_HEADER, "Lost", "Gained"], class_rows))
    return blocks


def _format_worst_images(changes: Changes) -> list[str]:
    rows = [
        [escape_markdown(image.title), f"{image.drop:.2g}", str(image.lost), str(image.gained)]
        for image in changes.worst_images
    ]
    if not rows:
        return []
    return [
        f"### {escape_markdown(format_worst_images_title(changes))}",
        format_table(["Image", "Drop", "Lost", "Gained"], rows),
    ]


def format_gate_junit(gate: Gate) -> str:
    """Return `gate` as JUnit XML with one test case per check.

    A failed check is a failure, as is an inconclusive one if `gate.strict`, unless the run was
    accepted. Any other check that did not pass is skipped.
    """
    failing_verdicts = {"fail", "inconclusive"} if gate.strict else {"fail"}
    if gate.acceptance:
        failing_verdicts = set()
    context = [
        gate.message,
        *(f"{name}: {text}" for name, text in describe_compared_runs(gate).items()),
    ]
    context_text = "\n".join(map(escape_unprintable, context))

    suite = Element("testsuite", name="evalsvc", tests=str(len(gate.checks)), errors="0")
    for check in sort_by_severity(gate.checks):
        name = escape_unprintable(f"{check.title}: {check.rule} {check.limit:g}")
        case = SubElement(suite, "testcase", classname="evalsvc.gate", name=name)
        message = escape_unprintable(check.message)
        if check.verdict in failing_verdicts:
            SubElement(case, "failure", message=message).text = f"{message}\n{context_text}"
        elif check.verdict != "pass":
            SubElement(case, "skipped", message=message).text = message
    SubElement(suite, "system-out").text = context_text
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    root = Element("testsuites")
    root.append(suite)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"
