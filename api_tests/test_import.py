"""Test the exports of `evalsvc`, and that importing it changes no global process state."""

import subprocess
import sys

import pytest

import evalsvc

# Third-party packages are imported first, to exclude their side effects from the comparison.
HOST_STATE_SCRIPT = """
import codecs, csv, gc, importlib, logging, os, pkgutil, signal, sys, warnings
import alembic, duckdb, fastapi, numba, numpy, plotly, procrastinate, pyarrow, pycocotools.mask
import sqlalchemy, uvicorn
from PIL import Image

def get_state():
    return {
        "csv": csv.field_size_limit(),
        "environment": dict(os.environ),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "pillow": Image.MAX_IMAGE_PIXELS,
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "sys": (sys.getrecursionlimit(), sys.getswitchinterval(), sys.excepthook, list(sys.path)),
        "warnings": list(warnings.filters),
    }

before = get_state()
del codecs.register_error, codecs.register
import evalsvc
for module in pkgutil.walk_packages(evalsvc.__path__, "evalsvc."):
    if module.name != "evalsvc.server.workers.preload":  # the fork server's start-up script
        importlib.import_module(module.name)
print([name for name, value in get_state().items() if value != before[name]])
"""


def run_python(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def test_dir_lists_the_public_names_without_loading_the_engine():
    script = """
import sys, evalsvc
print(set(evalsvc.__all__) - set(dir(evalsvc)), {"numba", "numpy", "httpx"} & set(sys.modules))
"""
    assert run_python(script) == "set() set()"


def test_every_public_name_resolves():
    assert "LimitError" in evalsvc.__all__
    assert all(callable(getattr(evalsvc, name)) for name in evalsvc.__all__)


@pytest.mark.slow
def test_importing_every_module_changes_no_process_state():
    assert run_python(HOST_STATE_SCRIPT) == "[]"
