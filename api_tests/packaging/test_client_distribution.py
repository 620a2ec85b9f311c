"""`evalsvc-client`, installed from a git URL as the CI recipes do, outside the checkout."""

import shutil
import subprocess
import sys
import tomllib
import uuid

import pytest

import evalsvc
from api_tests.support.command import require_program
from api_tests.support.paths import EXAMPLES, ROOT
from api_tests.support.repositories import remove_ci_variables
from api_tests.support.service import build_environment

pytestmark = [pytest.mark.slow, require_program("git")]

GROUND_TRUTH = EXAMPLES / "gt.json"
GOOD = EXAMPLES / "predictions.json"
WORSE = EXAMPLES / "worse.json"
PRINT_PACKAGE_PATH = "import evalsvc; print(evalsvc.__file__)"


class VirtualEnvironment:
    """A virtual environment without pip, which contains only the client and its dependencies."""

    def __init__(self, directory):
        self.directory = directory
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)

    def run_pip(self, *arguments):
        process = self._run_process(
            sys.executable, "-m", "pip", "--python", self.directory, *arguments
        )
        assert process.returncode == 0, process.stderr

    def run_program(self, program, *arguments, **variables):
        return self._run_process(self.directory / "bin" / program, *arguments, **variables)

    def _run_process(self, *command, **variables):
        env = remove_ci_variables(build_environment()) | variables
        env.pop("PYTHONPATH", None)
        return subprocess.run(command, cwd=self.directory, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def source_url(tmp_path_factory):
    """The URL of a repository that contains the current files, committed or not."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("evalsvc", "packaging"):
        shutil.copytree(ROOT / name, directory / name)
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, directory)
    git = ["git", "-c", "user.name=Tests", "-c", "user.email=tests@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        subprocess.run([*git, *arguments], cwd=directory, check=True)
    return f"git+{directory.as_uri()}"


@pytest.fixture(scope="module")
def client_env(source_url, tmp_path_factory):
    virtual_env = VirtualEnvironment(tmp_path_factory.mktemp("client"))
    client = f"{source_url}#subdirectory=packaging/client"
    virtual_env.run_pip("install", "--constraint", ROOT / "constraints.txt", client)
    return virtual_env


def read_dependencies(directory):
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    return set(project["dependencies"])


def test_client_requirements_are_a_subset_of_the_full_package():
    assert read_dependencies(ROOT / "packaging" / "client") < read_dependencies(ROOT)


def test_installed_size_is_under_40_mb(client_env):
    files = (path for path in (client_env.directory / "lib").rglob("*") if path.is_file())
    assert 1e6 < sum(path.stat().st_size for path in files) < 40e6


def test_client_reports_the_package_version(client_env):
    assert client_env.run_program("evalsvc", "--version").stdout.strip() == evalsvc.__version__
    script = "from importlib.metadata import version; print(version('evalsvc-client'))"
    assert client_env.run_program("python", "-c", script).stdout.strip() == evalsvc.__version__


def test_client_pushes_submits_and_gates(client_env, service, client):
    name = f"set-{uuid.uuid4().hex}"

    def run_command(*arguments):
        process = client_env.run_program("evalsvc", *arguments, EVALSVC_URL=service.url)
        assert "Traceback" not in process.stderr
        return process.returncode

    assert run_command("push", GROUND_TRUTH, "--dataset", name) == 0
    assert run_command("submit", GOOD, "--dataset", name, "--branch", "main", "--commit", "a") == 0
    assert run_command("submit", WORSE, "--dataset", name, "--branch", "fix", "--commit", "b") == 0
    [worse] = client.runs(name, branch="fix")
    gate = ["gate", worse.id, "--baseline", "main", "--markdown", "gate.md", "--junit", "gate.xml"]
    assert run_command(*gate, "--max-drop", "map=0.5") == 0
    assert run_command(*gate, "--max-drop", "map=0.005") == 1
    assert "<failure" in (client_env.directory / "gate.xml").read_text()
    assert run_command("runs", "--dataset", name) == 0
    assert run_command("export", worse.id) == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["serve", "--port", "0"],
        ["worker"],
        ["evaluate", GROUND_TRUTH, GOOD],
        ["compare", GROUND_TRUTH, GOOD, WORSE, "--max-drop", "map=0.1"],
        [
            "anchors",
            GROUND_TRUTH,
            "--anchors",
            "10,13",
            "--strides",
            "8",
            "--frame",
            "resize:416x416",
        ],
    ],
    ids=lambda arguments: arguments[0],
)
def test_local_commands_print_install_instructions(client_env, arguments):
    process = client_env.run_program("evalsvc", *arguments)
    assert process.returncode == 3, process.stderr
    assert "pip install" in " ".join(process.stderr.split())
    assert "Traceback" not in process.stderr


def test_local_api_raises_not_installed(client_env):
    script = """
import evalsvc
for name in evalsvc.__all__:
    try:
        getattr(evalsvc, name)
    except ImportError as error:
        print(name, error.code)
"""
    process = client_env.run_program("python", "-c", script)
    assert process.returncode == 0, process.stderr
    codes = dict(line.split() for line in process.stdout.splitlines())
    assert codes["evaluate"] == "not_installed"
    assert "Client" not in codes


def test_uninstalling_one_distribution_preserves_the_other(source_url, tmp_path):
    shared_env = VirtualEnvironment(tmp_path)
    client = f"{source_url}#subdirectory=packaging/client"

    def is_client_package():
        process = shared_env.run_program("python", "-c", PRINT_PACKAGE_PATH)
        assert process.stdout.endswith("__init__.py\n"), process.stderr
        return "evalsvc-client" in process.stdout

    shared_env.run_pip("install", "--no-deps", source_url)
    shared_env.run_pip("install", "--no-deps", client)
    assert not is_client_package()
    shared_env.run_pip("uninstall", "--yes", "evalsvc")
    assert is_client_package()
    shared_env.run_pip("install", "--no-deps", source_url)
    shared_env.run_pip("uninstall", "--yes", "evalsvc-client")
    assert not is_client_package()
