"""Creates the tables of datasets, versions, runs and orphaned blob prefixes."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "datasets",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("version", sa.Text, nullable=False),
    )
    op.create_table(
        "versions",
        sa.Column("name", sa.Text, sa.ForeignKey("datasets.name"), primary_key=True),
        sa.Column("version", sa.Text, primary_key=True),
        sa.Column("folder", sa.Text, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("created_at", sa.Float, nullable=False),
        sa.Column("images", sa.Integer, nullable=False),
        sa.Column("classes", sa.Integer, nullable=False),
        sa.Column("objects", sa.Integer, nullable=False),
        sa.Column("findings", sa.JSON, nullable=False),
    )
    op.create_table(
        "runs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("dataset", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("folder", sa.Text, nullable=False),
        sa.Column("branch", sa.Text),
        sa.Column("commit", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("created_at", sa.Float, nullable=False),
        sa.Column("summary", sa.JSON, nullable=False),
        sa.Column("scoring", sa.JSON, nullable=False),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("fingerprint", sa.Text),
        sa.ForeignKeyConstraint(["dataset", "version"], ["versions.name", "versions.version"]),
        sa.UniqueConstraint("dataset", "idempotency_key"),
        sa.Index("runs_by_dataset", "dataset", "number"),
        sa.Index("runs_by_branch", "dataset", "branch", "number"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "loose_folders",
        sa.Column("folder", sa.Text, primary_key=True),
        sa.Column("since", sa.Float, nullable=False),
    )
