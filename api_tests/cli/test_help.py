"""`--help` groups a command's options by topic, and lists only those that it uses."""

import re

import pytest

from api_tests.support.command import run_cli
from api_tests.support.paths import EXAMPLES

INPUT_PANELS = ["Ground truth input", "Prediction input", "Scoring"]


def read_help_panels(command):
    """Return the flags in each panel of the command's help, in display order."""
    output = re.sub(r"\x1b\[[\d;]*m", "", run_cli(command, "--help").stdout)
    _, *sections = re.split(r"(?m)^[╭┌]─ (.+?) ─", output)
    return {
        title: re.findall(r"(?m)^│[ *]{1,4}(--[\w-]+)", body)
        for title, body in zip(sections[::2], sections[1::2], strict=True)
        if title not in ("Arguments", "Options")
    }


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("evaluate", [*INPUT_PANELS, "Analyses", "Output"]),
        ("compare", ["Gate", *INPUT_PANELS, "Output"]),
        ("submit", ["Gate", "Run", *INPUT_PANELS[1:], "Analyses", "Output", "Service"]),
        ("gate", ["Gate", "Output", "Service"]),
        ("push", ["Ground truth input", "Output", "Service"]),
        ("runs", ["Filters", "Output", "Service"]),
        ("anchors", ["Anchors", "Ground truth input", "Output"]),
    ],
)
def test_options_are_grouped_by_topic(command, expected):
    assert list(read_help_panels(command)) == expected


def test_compare_lists_gate_flags_first_and_omits_unused_flags():
    panels = read_help_panels("compare")
    assert panels["Gate"][0] == "--max-drop"
    assert {"--score-threshold", "--analysis-iou"} <= set(panels["Gate"])
    assert {"--baseline-option", "--nms-class-agnostic"} <= set(panels["Prediction input"])
    assert panels["Output"] == ["--json", "--markdown", "--junit"]


def test_hidden_flags_are_still_accepted():
    files = [EXAMPLES / name for name in ("gt.json", "predictions.json", "predictions.json")]
    assert run_cli("compare", *files, "--curves", "none", "--rows", "5").exit_code == 0
