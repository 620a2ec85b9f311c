"""Evaluate small inputs that reproduce user reports, through Python, the CLI and HTTP.

Each request in a case's expected.json has `options`, and then what must hold:
- `gives`: these summary values; or with `or_refusal`, an error with those substrings
- `refused`: the input is rejected
- `says`: the error or a finding contains these substrings
- `fix_gives`: these summary values, directly or after applying a suggested `fix` up to twice
- `no_findings`: none of these finding codes is reported
"""

import json
import shlex
from typing import NamedTuple

import httpx
import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.paths import ROOT
from api_tests.support.writers import zip_files
from evalsvc.io.local_paths import list_local_files

CASES_DIRECTORY = ROOT / "api_tests" / "user_files"
MAX_FIX_COUNT = 2
REQUESTS = [
    pytest.param(case, request, id=f"{case.name}-{index}")
    for case in sorted(CASES_DIRECTORY.iterdir())
    for index, request in enumerate(json.loads((case / "expected.json").read_text())["requests"])
]


class InterfaceResult(NamedTuple):
    summary: dict | None  # None if the input was rejected
    message: str
    fix: dict | None
    finding_codes: frozenset = frozenset()

    @classmethod
    def from_report(cls, report):
        findings = report["findings"]
        fix = next((each["fix"] for each in findings if each["fix"]), None)
        message = " ".join(each["message"] for each in findings)
        return cls(report["summary"], message, fix, frozenset(each["code"] for each in findings))


def to_option_string(value):
    return value if isinstance(value, str) else json.dumps(value)


def evaluate_via_python(files, options):
    try:
        return InterfaceResult.from_report(evalsvc.evaluate(*files, **options).model_dump())
    except evalsvc.InputError as error:
        return InterfaceResult(None, error.detail, error.fix)


def evaluate_via_cli(files, options):
    flags = []
    for name, value in options.items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            flags.append(to_option_string(value))
    process = run_cli("evaluate", *files, "--json", *flags)
    if process.exit_code == 0:
        return InterfaceResult.from_report(json.loads(process.stdout))
    assert process.exit_code == 2, process.output
    detail, _, suggestion = process.stderr.partition("\n  Try: ")
    tokens = shlex.split(suggestion)
    pairs = zip(tokens[::2], tokens[1::2], strict=True)
    return InterfaceResult(
        None, detail, {flag[2:].replace("-", "_"): value for flag, value in pairs}
    )


def build_upload(path):
    """Return the file, or a zip of the files that a directory or a data.yaml refers to."""
    if (files := list_local_files(path)) is None:
        return path.name, path.read_bytes()
    return f"{path.name}.zip", zip_files({name: files[name].read_bytes() for name in sorted(files)})


@pytest.fixture(params=["python", "command", "http"])
def evaluator(request):
    if request.param != "http":
        return evaluate_via_python if request.param == "python" else evaluate_via_cli
    http = request.getfixturevalue("embedded_http")

    def evaluate_via_http(files, options):
        response = http.post(
            "/v1/evaluate",
            files={"ground_truth": build_upload(files[0]), "predictions": build_upload(files[1])},
            data={name: to_option_string(value) for name, value in options.items()},
        )
        if response.status_code == 200:
            return InterfaceResult.from_report(response.json())
        assert response.status_code == 422, response.text
        return InterfaceResult(None, response.json()["detail"], response.json()["fix"])

    return evaluate_via_http


@pytest.fixture(scope="module")
def embedded_http(embedded_service):
    with httpx.Client(base_url=embedded_service.url, timeout=120, verify=False) as client:
        yield client


def has_summary_values(result, values):
    if result.summary is None:
        return False
    return {name: result.summary[name] for name in values} == pytest.approx(values, abs=1e-5)


def has_substrings(result, substrings):
    return all(substring.lower() in result.message.lower() for substring in substrings)


@pytest.mark.parametrize(("case", "expected"), REQUESTS)
@pytest.mark.sweep
def test_user_files_match_expected_result(case, expected, evaluator):
    files = [next(case.glob(f"{name}*")) for name in ("gt", "predictions")]
    result = evaluator(files, expected["options"])
    if result.summary is None and "or_refusal" in expected:
        assert has_substrings(result, expected["or_refusal"]), result
        return
    if "gives" in expected:
        assert has_summary_values(result, expected["gives"]), result
    if expected.get("refused"):
        assert result.summary is None
    assert has_substrings(result, expected.get("says", [])), result
    assert result.finding_codes.isdisjoint(expected.get("no_findings", [])), result
    if "fix_gives" in expected:
        options = expected["options"]
        for _ in range(MAX_FIX_COUNT):
            if not has_summary_values(result, expected["fix_gives"]):
                assert result.fix, result
                options = options | result.fix
                result = evaluator(files, options)
        assert has_summary_values(result, expected["fix_gives"]), result
