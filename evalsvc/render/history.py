"""Build the chart of a series' mAP over time."""

import html
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from evalsvc.render.figures import PlotlyDict
from evalsvc.render.text import format_number
from evalsvc.render.urls import build_url
from evalsvc.schemas.runs import RunInfo

_MAX_NAMED_BRANCHES = 4  # including the baseline branch; the rest share one grey trace
_MAX_NAME_LENGTH = 24
_MIN_MAP_MARGIN = 0.01
_SINGLE_RUN_TIME_MARGIN = timedelta(hours=1)


def plot_map_history(runs: Sequence[RunInfo], baseline_branch: str | None) -> PlotlyDict:
    """Plot the mAP of `runs`, which must not be empty, with one trace per branch.

    `baseline_branch` comes first, followed by the branches with the most recent runs.
    """
    runs_by_branch: dict[str | None, list[RunInfo]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.created_at, reverse=True):
        runs_by_branch[run.branch].append(run)
    branches = sorted(runs_by_branch, key=lambda branch: branch != baseline_branch)

    traces = [
        _make_trace(_format_branch_name(each), runs_by_branch[each])
        for each in branches[:_MAX_NAMED_BRANCHES]
    ]
    traces[0] |= {"line": {"width": 3}, "zorder": 1}
    if other_runs := [
        run for branch in branches[_MAX_NAMED_BRANCHES:] for run in runs_by_branch[branch]
    ]:
        other_trace = _make_trace("other branches", other_runs)
        other_trace |= {"mode": "markers", "zorder": -1}
        other_trace["marker"]["color"] = "#8a94a3"
        traces.append(other_trace)
    layout: PlotlyDict = {
        "xaxis": {"type": "date", "range": _compute_time_range(runs), "automargin": True},
        "yaxis": {"range": _compute_map_range(runs), "automargin": True},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "height": 360,
        "hovermode": "closest",
    }
    return {"data": traces, "layout": layout}


def _make_trace(name: str, newest_first: list[RunInfo]) -> PlotlyDict:
    runs = newest_first[::-1]
    return {
        "name": name,
        "mode": "lines+markers",
        "x": [run.created_at.isoformat() for run in runs],
        "y": [run.summary.map for run in runs],
        "line": {"width": 1},
        "marker": {
            "size": 8,
            "symbol": ["x" if run.has_unaccepted_failure else "circle" for run in runs],
        },
        "hovertext": [_format_hover_text(run) for run in runs],
        "hoverinfo": "text",
        "cliponaxis": False,  # otherwise a marker at mAP 0 or 1 is clipped
        "customdata": [build_url(f"/runs/{run.id}") for run in runs],
    }


def _format_hover_text(run: RunInfo) -> str:
    parts = [
        _format_branch_name(run.branch),
        html.escape((run.commit or "")[:8]),
        run.status,
        *run.tags,
    ]
    return f"mAP {format_number(run.summary.map)}<br>{' · '.join(filter(None, parts))}"


def _format_branch_name(branch: str | None) -> str:
    """Elide the middle of a long `branch`, and escape it because Plotly interprets HTML tags.

    Long branch names often differ only in their prefix or suffix.
    """
    name = branch or "no branch"
    if len(name) > _MAX_NAME_LENGTH:
        half = _MAX_NAME_LENGTH // 2
        name = f"{name[:half]}…{name[-half:]}"
    return html.escape(name, quote=False)


def _compute_map_range(runs: Sequence[RunInfo]) -> list[float]:
    """Return the y-axis range. Plotly's autorange would pad a single value by 1 on each side."""
    values = [run.summary.map for run in runs if run.summary.map is not None]
    low = min(values, default=0)
    high = max(values, default=1)
    margin = max((high - low) / 10, _MIN_MAP_MARGIN)
    return [max(low - margin, 0), min(high + margin, 1)]


def _compute_time_range(runs: Sequence[RunInfo]) -> list[str]:
    first = min(run.created_at for run in runs)
    last = max(run.created_at for run in runs)
    margin = (last - first) / 30 or _SINGLE_RUN_TIME_MARGIN
    return [(first - margin).isoformat(), (last + margin).isoformat()]
