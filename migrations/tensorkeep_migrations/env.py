"""Runs revisions on the connection that `tensorkeep.catalog.schema` passes, in its transaction."""

from alembic import context

from tensorkeep.catalog.tables import VERSION_TABLE, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
)
context.run_migrations()
