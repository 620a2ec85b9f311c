import subprocess
import sys
from pathlib import Path

import pytest

import evalsvc
from api_tests.support.scenes import load_example
from api_tests.support.servers import on_both_stores
from api_tests.support.service import Service

pytestmark = pytest.mark.slow

# Most requests use an existing dataset and run, since they would otherwise only test the 404.
CONFIG = """
[dictionaries]
names = {{ values = ["val"] }}
ids = {{ values = ["{run}"] }}
[parameters]
"path.name" = {{ dictionary = "names", probability = 0.8 }}
"path.id" = {{ dictionary = "ids", probability = 0.8 }}
"""


@on_both_stores
def test_requests_generated_from_openapi_cause_no_server_error(store_settings, tmp_path):
    ground_truth, predictions = load_example()
    with Service(tmp_path, **store_settings) as service, evalsvc.Client(service.url) as client:
        client.push("val", ground_truth)
        run = client.submit("val", predictions).id
        (tmp_path / "schemathesis.toml").write_text(CONFIG.format(run=run))
        command = [Path(sys.executable).with_name("st"), "run", f"{service.url}/openapi.json"]
        command += ["--checks=not_a_server_error", "--phases=examples,fuzzing", "--seed=0"]
        command += ["--max-examples=25", "--request-timeout=60", "--suppress-health-check=all"]
        for methods in ("--exclude-method=DELETE", "--include-method=DELETE"):
            result = subprocess.run(
                [*command, methods], cwd=tmp_path, capture_output=True, text=True
            )
            assert result.returncode == 0, result.stdout
    assert f'/v1/runs/{run}/errors", "status": 200' in service.log.read_text()
