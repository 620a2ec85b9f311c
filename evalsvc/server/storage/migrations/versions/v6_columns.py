"""The store gets an id, and a version gets its parsed columns, which are filled on first use."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.add_column("versions", sa.Column("checksums", sa.JSON))
    op.add_column("versions", sa.Column("labels_hash", sa.Text))
    identity = op.create_table("store_identity", sa.Column("id", sa.Text, primary_key=True))
    op.bulk_insert(identity, [{"id": secrets.token_hex(16)}])
