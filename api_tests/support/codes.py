"""Minimal inputs and shared assertions for the tests of error and finding codes."""

import io
import warnings
import zipfile

import pytest

import evalsvc
from api_tests.support.command import run_cli
from evalsvc.cli import terminal
from evalsvc.cli.messages import rewrite_option_names

IMAGE = {"id": 1, "file_name": "a.jpg", "width": 100, "height": 100}
CAT = {"id": 1, "name": "cat"}
BOX = {"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 20]}
ANNOTATION = BOX | {"id": 1, "area": 400, "iscrowd": 0}
TRUE_POSITIVE = BOX | {"score": 0.9}
GROUND_TRUTH = {"images": [IMAGE], "categories": [CAT], "annotations": [ANNOTATION]}


def make_ground_truth(*annotations, **tables):
    return GROUND_TRUTH | {"annotations": list(annotations or [ANNOTATION])} | tables


def make_zip(*files):
    """Return a ZIP archive of (name, text) pairs. Names may repeat."""
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(content, "w") as archive:
        for name, text in files:
            archive.writestr(name, text)
    return content.getvalue()


def make_case(
    code,
    substring,
    ground_truth=GROUND_TRUTH,
    predictions=(TRUE_POSITIVE,),
    *,
    fix=None,
    limits=None,
    **options,
):
    """Return a test case: an evaluation under `limits`, and its expected code, message and fix."""
    if isinstance(predictions, tuple):
        predictions = list(predictions)

    def evaluate():
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (limits or {}).items():
                patch.setattr(f"evalsvc.limits.{name}", value)
            return evalsvc.evaluate(ground_truth, predictions, **options)

    return pytest.param(evaluate, code, substring, fix, id=code)


def parametrize_cases(*cases):
    return pytest.mark.parametrize(("evaluate", "code", "words", "fix"), cases)


def assert_rejected(call, code, substring, fix=None):
    with pytest.raises(evalsvc.EvalsvcError) as raised:
        call()
    assert raised.value.code == code, raised.value.detail
    assert substring in raised.value.detail
    assert raised.value.fix == fix


def assert_has_finding(report, code, substring, fix=None):
    assert code in [each.code for each in report.findings]
    finding = next(each for each in report.findings if each.code == code)
    assert substring in finding.message
    assert finding.fix == fix


def run_cli_or_raise(*arguments, env=None):
    """Run the CLI. If it fails, raise the error that it printed, to expose its code."""
    result = run_cli(*arguments, env=env)
    if result.exit_code == 0:
        return
    error = result.exception
    while not isinstance(error, evalsvc.EvalsvcError):
        error = error.__context__
        assert error is not None, result.output
    message = rewrite_option_names(error.detail, terminal.command_flags.get())
    assert "".join(message.split()) in "".join(result.stderr.split())
    raise error
