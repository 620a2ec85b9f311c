"""The command prints the options in errors and findings as flags."""

import json

import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.paths import EXAMPLES
from evalsvc.cli.messages import rewrite_option_names
from evalsvc.errors import InputError, quote_value
from evalsvc.schemas.report import Finding

FILES = EXAMPLES / "gt.json", EXAMPLES / "predictions.json"
FLAGS = {"--box-format": False, "--split": False, "--class-map": False, "--class-agnostic": True}
TRUNCATED = quote_value("box_format=xyxy " * 10)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set box_format=xyxy, or split=val.", "Set --box-format xyxy, or --split val."),
        ("Set class_agnostic=true.", "Set --class-agnostic."),
        ("Set class_agnostic=True.", "Set --class-agnostic."),
        ("Set split=true.", "Set --split true."),
        ("Set box_format. The split is empty.", "Set --box-format. The split is empty."),
        ('Set class_map={"box_format": 1}.', 'Set --class-map {"box_format": 1}.'),
        (f'{TRUNCATED} needs split="val".', f'{TRUNCATED} needs --split "val".'),
    ],
)
def test_option_names_are_rewritten(message, expected):
    assert rewrite_option_names(message, FLAGS) == expected


@pytest.mark.parametrize(
    "message",
    [
        'Class "box_format=xyxy" is unknown.',
        r'Class "a \" box_format... split=val" is unknown.',
        "Set file_name=a.jpg, or gt_box_format=xyxy.",
        "Cannot read runs/split=val/class_map or class_map.json.",
        "Set class_agnostic=false.",
    ],
)
def test_values_paths_and_other_names_are_unchanged(message):
    assert rewrite_option_names(message, FLAGS) == message


def test_error_names_only_the_flags_of_its_command(monkeypatch):
    def raise_error(*_):
        fix = {"baseline_options": {"box_format": "xyxy"}}
        raise InputError("injected", "Set box_format=xyxy or max_drop=0.", fix)

    monkeypatch.setattr("evalsvc.cli.terminal.print_report", raise_error)
    assert run_cli("evaluate", *FILES).stderr == (
        "Error: Set --box-format xyxy or max_drop=0.\n  Try: --baseline-option box_format=xyxy\n"
    )


def test_findings_are_rewritten_except_in_json(monkeypatch):
    finding = Finding(code="injected", message="Set class_agnostic=true.")
    report = evalsvc.evaluate(*FILES).model_copy(update={"findings": [finding]})
    monkeypatch.setattr("evalsvc.cli.main.run_evaluation", lambda *_: (None, report))
    assert "injected: Set --class-agnostic.\n" in run_cli("evaluate", *FILES).stdout
    output = json.loads(run_cli("evaluate", *FILES, "--json").stdout)
    assert output["findings"][0]["message"] == finding.message
