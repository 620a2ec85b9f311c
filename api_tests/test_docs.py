"""The manual's examples run, its links resolve, and its API reference matches the code."""

import annotationlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import evalsvc
import evalsvc.coco
from api_tests.support.command import require_program
from api_tests.support.option_table import PAGE, render_options_page
from api_tests.support.paths import EXAMPLES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
API_PAGE = ROOT / "docs" / "python-api.md"
# The backup commands and the CI recipes are tested separately.
SKIPPED = re.compile(r"^(make|docker|pip|buildah|# Back up|# Restore) |\$PREDICTIONS", re.MULTILINE)

# Defines the names that the training loop examples use. Torch tensors are tested separately.
TRAINING_SETUP = """
import numpy as np
targets = [{"boxes": np.array([[0.0, 0, 9, 9]]), "labels": np.array([1])}]
loader = [(None, targets)]
model = lambda images: [targets[0] | {"scores": np.array([0.9])}]
"""


BLOCK = re.compile(
    r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE
)


def extract_examples(page):
    """Return (language, code, expected output) for each runnable code block of `page`."""
    return [each for each in BLOCK.findall(page.read_text()) if not SKIPPED.search(each[1])]


def normalize_lines(text):
    return {" ".join(line.split()) for line in text.splitlines()} - {"", "..."}


@require_program("curl")
@pytest.mark.parametrize("page", [*filter(extract_examples, PAGES)], ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, service, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = service.env | {"PATH": path, "EVALSVC_URL": service.url}
    for language, code, expected_output in extract_examples(page):
        code = code.replace("http://127.0.0.1:8000", service.url)
        if "in loader:" in code:
            code = TRAINING_SETUP + code
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        output = process.stdout + process.stderr
        exit_code = re.search(r"# exits with (\d)", code)
        assert process.returncode == (int(exit_code[1]) if exit_code else 0), code + output
        assert normalize_lines(expected_output) <= normalize_lines(output), code + output
        assert '"status":4' not in process.stdout, code + process.stdout


def test_options_table_is_current():
    assert PAGE.read_text() == render_options_page()


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_link_targets_exist():
    broken_links = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []


def collect_exports():
    modules = [evalsvc, evalsvc.coco]
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def format_parameters(function):
    """Format the parameters of `function` as the API page does: without `self` or annotations."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))[1:-1].replace("'", '"')


def test_api_page_lists_every_export():
    names = re.findall(r"^(?:\| )?`(\w+)[`(]", API_PAGE.read_text(), re.MULTILINE)
    assert collect_exports().keys() - names == set()


def test_api_page_signatures_match_the_code():
    exports = collect_exports()
    callables = {name: value for name, value in exports.items() if inspect.isfunction(value)}
    callables["EvalsvcError"] = evalsvc.EvalsvcError
    for class_name in ("Client", "MeanAveragePrecision", "COCOeval", "CocoEvaluator"):
        callables[class_name] = exports[class_name]
        for name, member in vars(exports[class_name]).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                callables[f"{class_name}.{name}"] = member
    expected = {name: format_parameters(value) for name, value in callables.items()}
    expected["MeanAveragePrecision.to"] = "..."  # accepts and ignores any arguments
    signatures = re.findall(r"^(?:\| )?`([\w.]+)\((.*?)\)`", API_PAGE.read_text(), re.MULTILINE)
    assert dict(signatures) == expected
