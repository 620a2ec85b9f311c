"""Creates the table of jobs and, on PostgreSQL, the tables of Procrastinate 3.10."""

import sqlalchemy as sa
from alembic import op
lazy from procrastinate.schema import SchemaManager

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("dataset", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("folder", sa.Text),
        sa.Column("options", sa.Text, nullable=False),
        sa.Column("created_at", sa.Float, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("run", sa.Text, sa.ForeignKey("runs.id", ondelete="CASCADE")),
        sa.Column("problem", sa.JSON),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("fingerprint", sa.Text),
        sa.ForeignKeyConstraint(["dataset", "version"], ["versions.name", "versions.version"]),
        sa.UniqueConstraint("dataset", "idempotency_key"),
        sa.Index("jobs_by_run", "run"),
        sa.Index("jobs_by_folder", "folder"),
    )
    connection = op.get_bind()
    if connection.dialect.name == "postgresql":
        script = SchemaManager.get_schema()
        connection.exec_driver_sql(script, execution_options={"no_parameters": True})
