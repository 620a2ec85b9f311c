import os
import sys
import uuid
from collections import defaultdict
from itertools import count
from unittest.mock import Mock

import httpx
import pytest

import evalsvc
from api_tests.support.histories import RemoteHistory
from api_tests.support.paths import EXAMPLES, PUBLIC_DATA_DIRECTORY
from api_tests.support.servers import S3, Postgres
from api_tests.support.service import Service

# tidecv and lvis import OpenCV only to draw, and it needs system libraries that servers lack.
sys.modules["cv2"] = Mock()
# Under an unknown CI system, the client requires a branch.
os.environ.pop("CI", None)


QUICK_SEED_COUNT = 4
SWEEP_STRIDE = 7  # a prime, so that the sample varies every parameter of a grid
SLOW_FIXTURES = {"postgres", "s3", "browser", "public_data_directory"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow most cases of a sweep, and tests that need other servers or public data."""
    case_indices = defaultdict(count)
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        case_index = next(case_indices[item.function])
        if (
            parameters.get("seed", 0) >= QUICK_SEED_COUNT
            or (item.get_closest_marker("sweep") and case_index % SWEEP_STRIDE)
            or parameters.get("store") == "team"
            or SLOW_FIXTURES.intersection(item.fixturenames)
        ):
            item.add_marker("slow")


def fail_if_skipped(report):
    """Turn a skip into a failure if EVALSVC_NO_SKIPS is set."""
    if report.skipped and os.environ.get("EVALSVC_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"Skipped although EVALSVC_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Apply `fail_if_skipped` to modules that skip during collection."""
    return fail_if_skipped((yield))


@pytest.fixture(scope="session")
def public_data_directory():
    if not PUBLIC_DATA_DIRECTORY.is_dir():
        pytest.skip(f"the public datasets are not in {PUBLIC_DATA_DIRECTORY}")
    return PUBLIC_DATA_DIRECTORY


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


def create_team_store(postgres, s3):
    """Create a database and an S3 prefix, and return their settings."""
    return {"database_url": postgres.create_database()} | s3.create_blob_location()


@pytest.fixture
def team_settings(postgres, s3):
    """Return the settings for a new, empty store in PostgreSQL and S3."""
    return create_team_store(postgres, s3)


@pytest.fixture
def store(request):
    return getattr(request, "param", "embedded")


@pytest.fixture
def store_settings(request, store):
    """Return the settings for a new, empty store of the kind under test."""
    if store != "team":
        return {}
    return create_team_store(*map(request.getfixturevalue, ["postgres", "s3"]))


@pytest.fixture(scope="session")
def embedded_service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as started_service:
        yield started_service


@pytest.fixture(scope="session")
def team_service(tmp_path_factory, postgres, s3):
    settings = create_team_store(postgres, s3)
    with Service(tmp_path_factory.mktemp("service"), **settings) as started_service:
        yield started_service


@pytest.fixture
def service(request, store):
    return request.getfixturevalue(f"{store}_service")


@pytest.fixture
def http(service):
    with httpx.Client(base_url=service.url, timeout=120, verify=False) as client:
        yield client


@pytest.fixture
def client(service):
    with evalsvc.Client(service.url) as client:
        yield client


@pytest.fixture
def dataset(client):
    """Return the name of a new dataset with the example's ground truth."""
    return client.push(f"set-{uuid.uuid4().hex}", EXAMPLES / "gt.json").name


@pytest.fixture
def history(client, dataset):
    return RemoteHistory(client, dataset)
