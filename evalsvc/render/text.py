"""Format reports as plain text, and provide the formatters that all output formats share."""

from typing import NamedTuple

from evalsvc.errors import format_count
from evalsvc.schemas.option_types import SHAPE_NOUNS
from evalsvc.schemas.report import ClassResult, CrossCheck, Report
from evalsvc.schemas.runs import Run

CLASS_HEADER = ["Class", "Ground truth", "Predictions", "AP", "AP50", "AP75", "AR"]
SUMMARY_HEADER = ["Metric", "Max detections", "Value"]


def escape_unprintable(text: str) -> str:
    """Escape newlines, terminal control codes and other unprintable characters in `text`."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_number(value: float | None) -> str:
    """Format `value` with three decimals, or as "-" if it is None."""
    return "-" if value is None else f"{value:.3f}"


def format_threshold(value: float | None) -> str:
    """Format the score threshold `value` at full precision, or as "-" if it is None.

    A threshold equals the score of a prediction, so rounding would select different predictions.
    """
    return "-" if value is None else repr(float(value))


def _format_max_detections(max_detections: int | None) -> str:
    return "all" if max_detections is None else str(max_detections)


def format_class_row(result: ClassResult) -> list[str]:
    """Return the cells of `result` for the columns in `CLASS_HEADER`."""
    values = result.ap, result.ap50, result.ap75, result.ar
    return [
        result.name,
        f"{result.objects:,}",
        f"{result.predictions:,}",
        *map(format_number, values),
    ]


def format_summary_rows(report: Report) -> list[list[str]]:
    """Return one row per summary metric of `report` for the columns in `SUMMARY_HEADER`."""
    max_detections = report.summary_caps
    return [
        [
            format_metric_name(name),
            _format_max_detections(max_detections[name]),
            format_number(value),
        ]
        for name, value in report.summary.items()
    ]


def format_cross_check(check: CrossCheck) -> str:
    """Return a line with the maximum difference of `check` from its reference implementation."""
    return f"Maximum absolute difference from {check.reference}: {check.max_abs_difference:g}"


def _format_summary_line(report: Report, name: str) -> str:
    title = "Average Recall     (AR)" if name.startswith("ar") else "Average Precision  (AP)"
    thresholds = report.options.iou_thresholds or []
    all_thresholds = f"{thresholds[0]:0.2f}:{thresholds[-1]:0.2f}"
    iou = {"50": "0.50", "75": "0.75"}.get(name[2:], all_thresholds)
    suffix = name.partition("_")[2]  # an area range (ap_small) or max detections (ar_100)
    area = suffix if suffix[:1].isalpha() else "all"
    max_detections = _format_max_detections(report.summary_caps[name])
    value = report.summary[name]
    printed_value = -1 if value is None else value
    parameters = f"IoU={iou:<9} | area={area:>6} | maxDets={max_detections:>3}"
    return f" {title} @[ {parameters} ] = {printed_value:0.3f}"


def format_report_text(report: Report) -> str:
    """Return the summary of `report` in pycocotools' format, then its findings and cross-check."""
    lines = [_format_summary_line(report, name) for name in report.summary]
    notes = [
        f"{finding.code}: {escape_unprintable(finding.message)}" for finding in report.findings
    ]
    if check := report.cross_check:
        notes.append(format_cross_check(check))
    if notes:
        lines += ["", *notes]
    return "\n".join(lines) + "\n"


class FileNames(NamedTuple):
    """Holds the names of the input files of a local evaluation."""

    ground_truth: str
    predictions: str


def describe_report_context(report: Report, files: FileNames | None = None) -> dict[str, str]:
    """Return what `report` evaluated, by label, omitting unknown values.

    A stored run adds its dataset version, model, branch and commit. A local report adds `files`.
    """
    lines: dict[str, str | None] = {
        "Evaluation": report.scoring,
        "Dataset": _format_dataset_size(report),
    }
    if isinstance(report, Run):
        lines["Dataset"] = f"{report.dataset}, version {report.version} ({lines['Dataset']})"
        lines["Model"] = report.model
        lines["Branch"] = report.branch
        lines["Commit"] = report.commit
    elif files:
        lines["Dataset"] = f"{files.ground_truth} ({lines['Dataset']})"
        lines["Predictions"] = files.predictions
    return {heading: text for heading, text in lines.items() if text}


def _format_dataset_size(report: Report) -> str:
    objects = format_count(sum(each.objects for each in report.classes), "object")
    if report.image_count is None:
        return objects
    return f"{format_count(report.image_count, 'image')}, {objects}"


def format_metric_name(name: str) -> str:
    """Return the conventional label of the summary key `name`: "mAP", "AR@100", "AP small"."""
    if name == "map":
        return "mAP"
    if name.startswith("ar_") and name[3:].isdigit():
        return f"AR@{name[3:]}"
    return name[:2].upper() + name[2:].replace("_", " ")


def format_summary_label(report: Report, name: str) -> str:
    """Return the label of `name`. For mAP, the most quoted metric, add the IoU type: "Box mAP"."""
    if name == "map":
        return f"{SHAPE_NOUNS[report.options.iou_type].capitalize()} mAP"
    return format_metric_name(name)
