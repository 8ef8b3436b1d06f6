"""Alembic's environment. Alembic runs it inside the transaction that `Database` has begun."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="gpuyard_version")
context.run_migrations()
