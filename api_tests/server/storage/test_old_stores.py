"""Tests of the migrations. test_released_stores.py opens the stores that releases wrote."""

import json
import shutil
from pathlib import Path

import httpx
import procrastinate
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.servers import on_both_stores
from api_tests.support.service import Service
from evalsvc.errors import UnavailableError
from evalsvc.server.storage.database import Database
from evalsvc.server.storage.schema import metadata

FIRST_SCHEMA = Path(__file__).with_name("fixtures") / "v1"


@pytest.mark.slow
def test_first_schema_store_migrates_without_loss(tmp_path):
    shutil.copytree(FIRST_SCHEMA, tmp_path / "data")
    ground_truth = json.loads(next(FIRST_SCHEMA.glob("blobs/datasets/*/ground_truth")).read_bytes())
    with Service(tmp_path) as service, httpx.Client(base_url=service.url, timeout=120) as http:
        new, old = http.get("/v1/datasets/val/runs").json()["items"]
        assert (old["branch"], old["commit"], old["model"]) == ("main", "a", "first")
        for run in (old, new):
            predictions = http.get(f"/v1/runs/{run['id']}/predictions").json()
            summary = http.get(f"/v1/runs/{run['id']}").json()["summary"]
            assert (
                to_coco_stats(summary) == run_pycocotools(ground_truth, predictions).stats.tolist()
            )
        gate = http.post(f"/v1/runs/{new['id']}/gate", json={"baseline": "main"}).json()
    [check] = gate["checks"]
    assert (check["baseline"], check["value"]) == (old["summary"]["map"], new["summary"]["map"])


@on_both_stores
def test_the_migrations_build_the_schema(tmp_path, store_settings):
    context_options = {"include_name": lambda name, *_: "procrastinate" not in (name or "")}
    url = store_settings.get("database_url", f"sqlite:///{tmp_path}/db")
    with Database(url).engine.connect() as connection:
        assert (
            compare_metadata(MigrationContext.configure(connection, opts=context_options), metadata)
            == []
        )


def test_procrastinate_has_the_tables_that_revision_3_made():
    """If this fails, add a revision that applies its newer migrations to existing stores."""
    scripts = Path(procrastinate.__file__).with_name("sql").glob("migrations/*.sql")
    assert max(script.name for script in scripts).startswith("03.04.00_50_")


def test_newer_store_is_rejected(tmp_path):
    with Database(f"sqlite:///{tmp_path}/db").engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(UnavailableError, match="newer"):
        Database(f"sqlite:///{tmp_path}/db")
