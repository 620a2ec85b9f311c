"""The command with no writable directory."""

import subprocess
import sys

import pytest

from api_tests.support.service import NO_HOME_PRELUDE, build_environment

pytestmark = pytest.mark.slow

COMMAND = "from evalsvc.__main__ import main; main()"


@pytest.mark.parametrize(
    ("before", "code"), [("", 3), (NO_HOME_PRELUDE, 2)], ids=["unwritable home", "no home"]
)
def test_serve_requires_a_writable_data_directory(before, code, tmp_path):
    file = tmp_path / "file"  # Even root cannot create a directory under a file.
    file.touch()
    env = build_environment(HOME=file, XDG_DATA_HOME="", XDG_CACHE_HOME="")
    command = [sys.executable, "-c", before + COMMAND, "serve", "--port", "0"]
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert process.returncode == code
    assert "EVALSVC_DATA_DIR" in process.stderr
    assert "Traceback" not in process.stderr
