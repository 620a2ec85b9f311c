import pytest

from evalsvc.formats.json import columns as json_columns
from evalsvc.formats.json import records as json_records


@pytest.fixture(params=["small", "large"])
def small_and_large_file_readers(request, monkeypatch):
    """Large files are read in chunks by DuckDB, shapes included, and decoded on all cores."""
    if request.param == "large":
        monkeypatch.setattr(json_records, "_CHUNK_BYTES", 2000)
        monkeypatch.setattr(json_columns, "_DUCKDB_MIN_BYTES", 0)
        monkeypatch.setattr("evalsvc.runtime.compute.MIN_ROWS_PER_THREAD", 5)
