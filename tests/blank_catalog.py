"""Alembic makes a process's first SQLite catalog. Later ones replay its result, for speed."""

import pytest

from tensorkeep.catalog import schema


@pytest.fixture(scope="session", autouse=True)
def _replayed_catalogs():
    apply_revisions, statements = schema.apply_revisions, []

    def apply(tx):
        if not tx.sqlite or tx.connection.exec_driver_sql("SELECT * FROM sqlite_master").first():
            apply_revisions(tx)
        elif statements:
            for each in statements:
                tx.connection.exec_driver_sql(each)
        else:
            apply_revisions(tx)
            _begin, *dumped, _commit = tx.connection.connection.iterdump()
            statements[:] = dumped

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "apply_revisions", apply)
        yield
