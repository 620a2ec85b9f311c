import os
import shutil
import subprocess
import sys

import pytest

from api_tests.support.paths import ROOT
from api_tests.support.service import NO_HOME_PRELUDE, build_environment
from api_tests.support.stores import flip_bit

pytestmark = pytest.mark.slow

# This kernel calls `compute_iou`, which is in another file.
SCRIPT = """
import numpy as np
from evalsvc.geometry.nms import _suppress_boxes

edges = np.array([[0.0, 1], [0, 0], [4, 5], [4, 4]])
kept = _suppress_boxes(edges, np.full(2, 16.0), np.array([0, 2], np.int32), 0.5)
print(kept.sum(), "loaded" if _suppress_boxes.stats.cache_hits else "compiled")
"""


@pytest.fixture
def script_runner(tmp_path):
    shutil.copytree(ROOT / "evalsvc", tmp_path / "evalsvc", ignore=shutil.ignore_patterns("*.pyc"))

    def run_script(cache, preamble=""):
        env = build_environment(NUMBA_CACHE_DIR=cache, PYTHONPATH=tmp_path)
        process = subprocess.run(
            [sys.executable, "-c", preamble + SCRIPT],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
        )
        assert process.stderr == ""
        return process.stdout.strip()

    return run_script


def test_change_to_callee_file_invalidates_cache(script_runner, tmp_path):
    assert script_runner(tmp_path / "cache") == "1 compiled"
    assert script_runner(tmp_path / "cache") == "1 loaded"
    boxes = tmp_path / "evalsvc" / "geometry" / "boxes.py"
    boxes.write_text(boxes.read_text().replace("intersection = max(", "intersection = 0 * max("))
    assert script_runner(tmp_path / "cache") == "2 compiled"


@pytest.mark.parametrize("corruption", ["empty", "truncated", "flipped_bit"])
def test_a_corrupt_file_is_compiled_again_and_replaced(script_runner, tmp_path, corruption):
    script_runner(tmp_path / "cache")
    for path in (tmp_path / "cache").glob("kernels/*/*"):
        if corruption == "flipped_bit":
            flip_bit(path)
        else:
            os.truncate(path, 0 if corruption == "empty" else path.stat().st_size // 2)
    assert script_runner(tmp_path / "cache") == "1 compiled"
    assert script_runner(tmp_path / "cache") == "1 loaded"


def test_unwritable_cache_is_skipped(script_runner, tmp_path):
    (tmp_path / "file").touch()  # not even root can create a directory under a file
    assert script_runner(tmp_path / "file" / "cache") == "1 compiled"


def test_cache_is_skipped_without_home_directory(script_runner, tmp_path):
    assert script_runner("", preamble=NO_HOME_PRELUDE) == "1 compiled"
    assert [path.name for path in tmp_path.iterdir()] == ["evalsvc"]


def test_only_stale_cache_directories_are_removed(script_runner, tmp_path):
    kernels = tmp_path / "cache" / "kernels"
    script_runner(kernels.parent)
    in_use = list(kernels.iterdir())
    unused = kernels / "0123456789abcdef"
    unrelated = kernels / "python3"
    unused.mkdir()
    unrelated.mkdir()
    for directory in kernels.iterdir():
        os.utime(directory, (0, 0))
    assert script_runner(kernels.parent) == "1 loaded"

    change_numba_version = "import numba; numba.__version__ += '.post1'"
    assert script_runner(kernels.parent, preamble=change_numba_version) == "1 compiled"
    assert not unused.exists()
    assert all(directory.exists() for directory in [*in_use, unrelated])
    assert script_runner(kernels.parent) == "1 loaded"
