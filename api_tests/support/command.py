import shutil

import pytest
from typer.testing import CliRunner

from evalsvc.cli.main import app


def run_cli(*arguments, env=None):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], env=env, catch_exceptions=False
    )


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on the PATH")
