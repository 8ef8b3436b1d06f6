"""Alembic runs this inside the transaction that `database` has begun."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="gpuyard_version")
context.run_migrations()
