"""Adds series, ancestors, verdicts, acceptances, tags, reader revisions, checksums and GC locks."""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"

_REQUIRED_COLUMNS = {
    "series": (sa.Text, ""),
    "scoring_id": (sa.Text, ""),
    "commit_seen_at": (sa.Float, "0"),
    "ancestors": (sa.JSON, "[]"),
    "metadata": (sa.JSON, "{}"),
}
_OPTIONAL_COLUMNS = {
    "verdict": sa.Text,
    "last_failure": sa.JSON,
    "acceptance": sa.JSON,
    "accepted_pair": sa.Text,
}


def upgrade() -> None:
    for name, (required_type, default) in _REQUIRED_COLUMNS.items():
        op.add_column(
            "runs", sa.Column(name, required_type, nullable=False, server_default=default)
        )
    for name, optional_type in _OPTIONAL_COLUMNS.items():
        op.add_column("runs", sa.Column(name, optional_type))
    _backfill_runs()
    if op.get_bind().dialect.name == "postgresql":
        # A replica of the previous release must fail, rather than store a run in no series.
        op.alter_column("runs", "series", server_default=None)

    op.add_column(
        "versions", sa.Column("reader_revision", sa.Integer, nullable=False, server_default="1")
    )
    op.create_index("runs_by_series", "runs", ["dataset", "series", "number"])
    op.create_index("runs_by_commit", "runs", ["dataset", "commit"])
    op.create_table(
        "verdicts",
        sa.Column("run", sa.Text, sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("gate", sa.Text, nullable=False),
    )
    op.create_table(
        "tags",
        sa.Column("run", sa.Text, sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("tag", sa.Text, primary_key=True),
    )
    for table in ("runs", "photos", "jobs"):
        op.add_column(table, sa.Column("checksums", sa.JSON))
    op.create_table(
        "holds",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("until", sa.Float, nullable=False),
    )


def _backfill_runs() -> None:
    connection = op.get_bind()
    runs = sa.Table("runs", sa.MetaData(), autoload_with=connection)
    first_seen: dict[tuple[str, str | None, str], float] = {}
    updates = []
    for run in connection.execute(sa.select(runs).order_by(runs.c.number)):
        scoring_id = _hash_json({name: value for name, value in run.scoring.items() if value})
        commit = run.dataset, run.branch, run.commit or run.id
        updates.append(
            {
                "run": run.id,
                "scoring_id": scoring_id,
                "series": _hash_json([run.model, scoring_id]),
                "commit_seen_at": first_seen.setdefault(commit, run.created_at),
            }
        )
    if updates:
        connection.execute(runs.update().where(runs.c.id == sa.bindparam("run")), updates)


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
