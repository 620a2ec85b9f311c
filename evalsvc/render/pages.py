"""Render HTML pages from Jinja templates, with autoescaping of all user-supplied text."""

import base64
import hashlib
import re
import shlex
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined

from evalsvc.errors import format_count
from evalsvc.render import figures, gate, urls
from evalsvc.render.analyses import format_cell
from evalsvc.render.confusion import make_confusion_table
from evalsvc.render.history import plot_map_history
from evalsvc.render.text import (
    FileNames,
    describe_report_context,
    escape_unprintable,
    format_metric_name,
    format_number,
    format_summary_label,
    format_threshold,
)
from evalsvc.render.urls import build_url, set_path_prefix
from evalsvc.schemas.cases import format_rounded_down, get_overlap_name, make_class_keys
from evalsvc.schemas.gate import sort_by_severity
from evalsvc.schemas.option_types import SHAPE_PLURALS
from evalsvc.schemas.report import Report

STATIC_DIRECTORY = resources.files("evalsvc.render") / "static"
PLOTLY_SCRIPT_PATH = resources.files("plotly") / "package_data" / "plotly.min.js"
PANEL_TITLES = {
    "curves": "Precision and recall",
    "operating_point": "Operating point",
    "errors": "AP cost by error type",
    "counting": "Counting",
    "calibration": "Calibration",
    "confusion": "Confusion matrix",
    "slices": "Slices",
    "images": "Images with the most errors",
}
_REPORT_STYLES = ("style.css", "explorer.css")
_REPORT_MODULES = ("charts.js", "tables.js")

# Plotly injects inline map styles, which the CSP blocks, unless elements with these ids exist.
_MAP_STYLE_IDS = re.findall(r'\.id="(\w{64})"', PLOTLY_SCRIPT_PATH.read_text("utf-8"))


_environment = Environment(
    loader=PackageLoader("evalsvc.render"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= {
    "format_number": format_number,
    "format_threshold": format_threshold,
    "format_rounded_down": format_rounded_down,
    "escape_unprintable": escape_unprintable,
    "format_cell": format_cell,
    "format_metric_name": format_metric_name,
    "quote_for_shell": shlex.quote,
    "format_quantity": format_count,
    "format_integer": "{:,}".format,
}
_environment.globals |= {
    "figures": figures,
    "urls": urls,
    "has_tokens": False,
    "panel_titles": PANEL_TITLES,
    "iou_type_labels": SHAPE_PLURALS,
    "map_style_ids": _MAP_STYLE_IDS,
    "change_header": gate.CHANGE_HEADER,
    "intervals_note": gate.INTERVALS_NOTE,
    "build_url": build_url,
    "describe_compared_runs": gate.describe_compared_runs,
    "describe_report_context": describe_report_context,
    "format_change": gate.format_change,
    "format_check": gate.format_check,
    "format_summary_label": format_summary_label,
    "format_worst_images_title": gate.format_worst_images_title,
    "get_overlap_name": get_overlap_name,
    "make_check_header": gate.make_check_header,
    "make_class_keys": make_class_keys,
    "make_confusion_table": make_confusion_table,
    "plot_map_history": plot_map_history,
    "sort_by_urgency": sort_by_severity,
}
_environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def configure_site(*, path_prefix: str, has_tokens: bool) -> None:
    """Set the URL `path_prefix`, and whether tokens are configured, for this process."""
    set_path_prefix(path_prefix)
    _environment.globals["has_tokens"] = has_tokens


def render_template(template: str, **context: object) -> str:
    """Render the file named `template` with the variables in `context`."""
    return _environment.get_template(template).render(context)


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _build_csp(scripts: str = "'self'", styles: str = "'self'") -> str:
    """Return the Content-Security-Policy that allows the `scripts` and `styles` sources.

    It also allows empty style elements, which Plotly creates and then fills from JavaScript.
    """
    return (
        f"default-src 'none'; script-src {scripts}; style-src {styles} {_compute_csp_hash('')}; "
        "img-src 'self' data: blob:; connect-src 'self'; form-action 'self'; base-uri 'none'"
    )


PAGE_HEADERS = {
    "Content-Security-Policy": f"{_build_csp()}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


def render_report_html(report: Report, title: str, files: FileNames | None = None) -> str:
    """Render `report` as a self-contained HTML document with the heading `title`.

    `report` should contain the analyses in `PANEL_TITLES`. `files` names a local report's inputs.
    """
    style = "".join((STATIC_DIRECTORY / name).read_text("utf-8") for name in _REPORT_STYLES)
    scripts = [(STATIC_DIRECTORY / name).read_text("utf-8") for name in _REPORT_MODULES]
    plotly = PLOTLY_SCRIPT_PATH.read_text("utf-8")
    content_security_policy = _build_csp(
        " ".join(map(_compute_csp_hash, [plotly, *scripts])), _compute_csp_hash(style)
    )
    return render_template(
        "standalone.html",
        report=report,
        title=title,
        files=files,
        style=style,
        plotly=plotly,
        scripts=scripts,
        content_security_policy=content_security_policy,
    )
