"""Exit code 1 means a failed check, and nothing else."""

import os
import subprocess
import sys

import pytest

from api_tests.support.paths import EXAMPLES
from evalsvc import __main__ as entry_point

FILES = [str(EXAMPLES / name) for name in ("gt.json", "predictions.json", "worse.json")]


@pytest.fixture
def run_main(monkeypatch):
    monkeypatch.setattr(entry_point.gc, "set_threshold", lambda threshold: None)
    monkeypatch.setattr(entry_point.gc, "freeze", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["evalsvc", *arguments])
        with pytest.raises(SystemExit) as raised:
            entry_point.main()
        return raised.value.code

    return run


@pytest.mark.parametrize("error_type", [EOFError, KeyError, MemoryError, OSError])
def test_an_unexpected_error_exits_with_4(run_main, monkeypatch, capsys, error_type):
    def raise_error(*arguments):
        raise error_type("injected")

    monkeypatch.setattr("evalsvc.cli.terminal.print_report", raise_error)
    assert run_main("evaluate", *FILES[:2]) == 4
    assert f"{error_type.__name__}: " in capsys.readouterr().err


def test_a_failed_gate_exits_with_1(run_main):
    assert run_main("compare", *FILES) == 1


def test_a_closed_output_pipe_is_not_a_failed_gate():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "evalsvc", "--version"]
    assert subprocess.run(command, stdout=write_end).returncode == 4
    os.close(write_end)
