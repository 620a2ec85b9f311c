"""Runs the migrations in the connection and transaction that `Database` passes to Alembic."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
