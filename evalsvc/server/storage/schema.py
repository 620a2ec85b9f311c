"""The tables. Every change here needs a migration in migrations/versions."""

import sqlalchemy as sa

metadata = sa.MetaData()

datasets = sa.Table(
    "datasets",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("version", sa.Text, nullable=False),  # the one stored last
)

versions = sa.Table(
    "versions",
    metadata,
    sa.Column("name", sa.Text, sa.ForeignKey("datasets.name"), primary_key=True),
    sa.Column("version", sa.Text, primary_key=True),
    sa.Column("folder", sa.Text, nullable=False),  # of its blobs
    sa.Column("options", sa.JSON, nullable=False),
    sa.Column("reader_revision", sa.Integer, nullable=False),  # 0 unless pushed up to 0.2.0
    sa.Column("created_at", sa.Float, nullable=False),  # seconds since 1970
    sa.Column("images", sa.Integer, nullable=False),
    sa.Column("classes", sa.Integer, nullable=False),
    sa.Column("objects", sa.Integer, nullable=False),
    sa.Column("findings", sa.JSON, nullable=False),
    sa.Column("checksums", sa.JSON),  # this and the next are null until its columns are stored
    sa.Column("labels_hash", sa.Text),
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),  # the order of arrival
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("dataset", sa.Text, nullable=False),
    sa.Column("version", sa.Text, nullable=False),
    sa.Column("folder", sa.Text, nullable=False),
    sa.Column("branch", sa.Text),
    sa.Column("commit", sa.Text),
    sa.Column("model", sa.Text),
    sa.Column("created_at", sa.Float, nullable=False),
    sa.Column("summary", sa.JSON, nullable=False),
    sa.Column("scoring", sa.JSON, nullable=False),  # the scoring options, as applied
    sa.Column("idempotency_key", sa.Text),
    sa.Column("fingerprint", sa.Text),  # of the request that used that key
    sa.Column("series", sa.Text, nullable=False),  # a hash of the model and the scoring
    sa.Column("scoring_id", sa.Text, nullable=False),  # a hash of the scoring
    sa.Column("commit_seen_at", sa.Float, nullable=False),  # when its branch first had that commit
    sa.Column("ancestors", sa.JSON, nullable=False),
    sa.Column("metadata", sa.JSON, nullable=False),
    sa.Column("verdict", sa.Text),  # the worst of its gates
    sa.Column("acceptance", sa.JSON(none_as_null=True)),
    sa.Column("tested_rules", sa.Text, nullable=False, server_default=""),  # see HistoryRun
    sa.Column("is_reference", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("declared_options", sa.JSON, nullable=False, server_default="[]"),  # their names
    sa.Column("checksums", sa.JSON),  # the CRC-32 of each blob, by name; 0.1.0 stored none
    sa.ForeignKeyConstraint(["dataset", "version"], ["versions.name", "versions.version"]),
    sa.UniqueConstraint("dataset", "idempotency_key"),
    sa.Index("runs_by_dataset", "dataset", "number"),
    sa.Index("runs_by_branch", "dataset", "branch", "number"),
    sa.Index("runs_by_series", "dataset", "series", "number"),
    sa.Index("runs_by_commit", "dataset", "commit"),
    sqlite_autoincrement=True,
)

gates = sa.Table(
    "gates",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),  # the order of arrival
    sa.Column("run", sa.Text, sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
    sa.Column("created_at", sa.Float, nullable=False),
    sa.Column("baseline_name", sa.Text),  # as requested
    sa.Column("baseline_model", sa.Text),
    sa.Column("baseline_run", sa.Text),
    sa.Column("request", sa.Text, nullable=False),  # JSON
    sa.Column("gate", sa.Text, nullable=False),  # the response's JSON, without any acceptance
    sa.Column("verdict", sa.Text, nullable=False),  # under `strict`, inconclusive is fail
    sa.Column("violations", sa.JSON, nullable=False),  # the failed and inconclusive checks
    sa.Column("acceptance", sa.JSON(none_as_null=True)),
    sa.Index("gates_by_run", "run"),
)

tags = sa.Table(
    "tags",
    metadata,
    sa.Column("run", sa.Text, sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("tag", sa.Text, primary_key=True),
)

image_files = sa.Table(
    "photos",
    metadata,
    sa.Column("dataset", sa.Text, sa.ForeignKey("datasets.name"), primary_key=True),
    sa.Column("title", sa.Text, primary_key=True),  # the image's file name, or else its id
    sa.Column("folder", sa.Text, nullable=False),
    sa.Column("media_type", sa.Text, nullable=False),
    sa.Column("checksums", sa.JSON),
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("dataset", sa.Text, nullable=False),
    sa.Column("version", sa.Text, nullable=False),
    sa.Column("folder", sa.Text),  # of the upload, until the job is finished
    sa.Column("options", sa.Text, nullable=False),  # as declared, in JSON
    sa.Column("created_at", sa.Float, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("run", sa.Text, sa.ForeignKey("runs.id", ondelete="CASCADE")),
    sa.Column("problem", sa.JSON),
    sa.Column("idempotency_key", sa.Text),
    sa.Column("fingerprint", sa.Text),
    sa.Column("checksums", sa.JSON),
    sa.ForeignKeyConstraint(["dataset", "version"], ["versions.name", "versions.version"]),
    sa.UniqueConstraint("dataset", "idempotency_key"),
    sa.Index("jobs_by_run", "run"),
    sa.Index("jobs_by_folder", "folder"),
)

# One row, with a random id. See ownership.py.
store_identity = sa.Table("store_identity", metadata, sa.Column("id", sa.Text, primary_key=True))

# Blob prefixes that no row references, during a write or after a deletion. Garbage collection
# deletes only these.
orphans = sa.Table(
    "loose_folders",
    metadata,
    sa.Column("folder", sa.Text, primary_key=True),
    sa.Column("since", sa.Float, nullable=False),
)

# While one of these lasts, a backup is being taken, and no blob is deleted.
gc_locks = sa.Table(
    "holds",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("until", sa.Float, nullable=False),
)
