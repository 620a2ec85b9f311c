"""Build Plotly figures as plain dicts. `charts.js` applies the theme colours."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from evalsvc.render.text import format_threshold
from evalsvc.schemas.analyses import Calibration, Counting, OperatingPoint
from evalsvc.schemas.gate import ClassChange
from evalsvc.schemas.report import PrCurves

PlotlyDict = dict[str, Any]
NamedFigures = list[tuple[str, PlotlyDict]]  # (option label, figure) pairs for a <select>
ClassNames = dict[int | str | None, str]  # class name by class id

_UNIT_AXIS = {"range": [0, 1.02]}
_MAX_CLASSES = 20
_MAX_RARE_CLASSES = 5


def _escape_label(text: str) -> str:
    """Escape `text`, because Plotly interprets some HTML tags in labels."""
    return html.escape(text, quote=False)


def _make_figure(
    traces: Iterable[PlotlyDict], x_title: str, y_title: str, **layout: Any
) -> PlotlyDict:
    for axis, title in {"xaxis": x_title, "yaxis": y_title}.items():
        layout[axis] = {"title": {"text": title}, "automargin": True, **layout.get(axis, {})}
    return {"data": list(traces), "layout": layout}


def _make_line_trace(name: str, y: Iterable[float | None], **attributes: Any) -> PlotlyDict:
    values = [None if value is None else round(value, 3) for value in y]
    return {"name": _escape_label(name), "y": values, "mode": "lines", **attributes}


def _make_pr_figure(
    recall: list[float], rows: Iterable[tuple[str, list[float]]], **layout: Any
) -> PlotlyDict:
    lines = (_make_line_trace(name, row, x0=0, dx=recall[1]) for name, row in rows)
    return _make_figure(lines, "Recall", "Precision", xaxis=_UNIT_AXIS, yaxis=_UNIT_AXIS, **layout)


def _list_class_curves(curves: PrCurves, names: ClassNames) -> list[tuple[str, list[list[float]]]]:
    classes = [(names[each.id], each.precision) for each in curves.classes]
    return [("All classes", curves.mean_precision), *classes] if classes else []


def plot_pr_curves(curves: PrCurves, names: ClassNames) -> NamedFigures:
    """Plot precision-recall `curves` at each IoU threshold: the mean, then one figure per class."""
    ious = [f"IoU {iou:.2f}" for iou in curves.iou_thresholds]
    return [
        (name, _make_pr_figure(curves.recall, zip(ious, rows, strict=True), meta="ordered"))
        for name, rows in _list_class_curves(curves, names)
    ]


def plot_pr_comparison(baseline: PrCurves, candidate: PrCurves, names: ClassNames) -> NamedFigures:
    """Plot the `baseline` and `candidate` curves at the first IoU threshold, mean and per class."""
    return [
        (
            name,
            _make_pr_figure(
                candidate.recall, [("Baseline", baseline_rows[0]), ("Candidate", candidate_rows[0])]
            ),
        )
        for (name, baseline_rows), (_, candidate_rows) in zip(
            _list_class_curves(baseline, names), _list_class_curves(candidate, names), strict=True
        )
    ]


def plot_threshold_sweep(point: OperatingPoint) -> PlotlyDict:
    """Plot the precision, recall and F1 in `point.curve` against the score threshold."""
    x = [each.threshold for each in point.curve]
    lines = (
        _make_line_trace(name.capitalize(), [getattr(each, name) for each in point.curve], x=x)
        for name in ("precision", "recall", "f1")
    )
    return _make_figure(lines, "Score threshold", "", yaxis=_UNIT_AXIS)


def plot_count_errors(counting: Counting) -> NamedFigures:
    """Plot MAE, RMSE and bias against the score threshold per class, most frequent class first."""
    figures = []
    for each in sorted(counting.classes, key=lambda each: -each.objects):
        curves = {"MAE": each.mae_curve, "RMSE": each.rmse_curve, "Bias": each.bias_curve}
        lines = [_make_line_trace(name, curve, x=counting.grid) for name, curve in curves.items()]
        figure = _make_figure(lines, "Score threshold", "Count error per image")
        figures.append((f"{each.name}: best at {format_threshold(each.threshold)}", figure))
    return figures


def _truncate_middle(name: str) -> str:
    """Elide the middle of a long `name`, because class names often differ only in the suffix."""
    return name if len(name) <= 18 else f"{name[:10]}…{name[-7:]}"


def _make_category_axis(names: Sequence[str]) -> PlotlyDict:
    """Build an axis with ticks by index, so that duplicate `names` remain separate."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": [_escape_label(_truncate_middle(name)) for name in names],
        "zeroline": False,
    }


def plot_reliability(calibration: Calibration) -> PlotlyDict:
    """Plot the reliability diagram: precision against mean score for each non-empty bin."""
    bins = [each for each in calibration.bins if each.predictions]
    measured = _make_line_trace(
        "Measured",
        [each.precision for each in bins],
        x=[each.mean_score for each in bins],
        mode="lines+markers",
    )
    ideal = _make_line_trace("Calibrated", [0, 1], x=[0, 1], line={"dash": "dot", "color": "#888"})
    return _make_figure(
        [measured, ideal], "Mean score", "Precision", xaxis=_UNIT_AXIS, yaxis=_UNIT_AXIS
    )


def _select_largest_changes(classes: Sequence[ClassChange]) -> list[ClassChange]:
    """Select the classes with the largest AP change.

    Classes with too few objects have high variance, so only `_MAX_RARE_CLASSES` of them take
    precedence over the others.
    """
    changed = [each for each in classes if each.difference]
    changed.sort(key=lambda each: -abs(each.difference or 0))
    rare = [each for each in changed if each.too_few_objects]
    frequent = [each for each in changed if not each.too_few_objects]
    return [*rare[:_MAX_RARE_CLASSES], *frequent, *rare[_MAX_RARE_CLASSES:]][:_MAX_CLASSES]


def plot_class_changes(classes: Sequence[ClassChange]) -> PlotlyDict:
    """Plot the largest AP changes in `classes`, with confidence intervals as error bars."""
    shown = sorted(_select_largest_changes(classes), key=lambda each: each.difference or 0)
    changes = [each.difference or 0 for each in shown]
    error_bars: dict[str, list[float]] = {"array": [], "arrayminus": []}
    for each, change in zip(shown, changes, strict=True):
        low, high = each.interval or (change, change)
        error_bars["array"].append(high - change)
        error_bars["arrayminus"].append(change - low)
    trace = {
        "mode": "markers",
        "x": changes,
        "y": list(range(len(shown))),
        "error_x": error_bars,
        "marker": {
            "size": 9,
            "symbol": ["circle-open" if each.too_few_objects else "circle" for each in shown],
        },
        "hovertext": [_escape_label(each.name) for each in shown],
        "hoverinfo": "x+text",
    }
    axis = _make_category_axis([each.name for each in shown]) | {"autorange": "reversed"}
    return _make_figure(
        [trace],
        "Change in AP",
        "",
        xaxis={"rangemode": "tozero"},
        yaxis=axis,
        height=max(320, 22 * len(shown) + 80),
    )
