"""PostgreSQL behind PgBouncer in transaction mode, where no client keeps its session."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import tensorkeep as tk
from tests.faults import disk
from tests.faults.states import steps, train
from tests.services import pgbouncer

LEFT_IN_THE_SESSION = """
SELECT name FROM pg_prepared_statements
UNION ALL SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN
    ('application_name', 'client_encoding', 'DateStyle', 'TimeZone', 'standard_conforming_strings')
    AND name NOT LIKE 'transaction_%'
UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND database =
    (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@pytest.fixture
def pooled(postgres, postgres_url):
    with pgbouncer(postgres, postgres_url) as url:
        yield url


def test_more_trainers_than_connections_work_and_leave_nothing_in_a_session(pooled, tmp_path):
    def opened():
        return tk.Registry(pooled, store=tmp_path / "store", mlflow=False)

    def trainer(name):
        train(opened(), name, range(6), keep=tk.Keep(last=2), losses=range(6))

    with ThreadPoolExecutor() as pool:
        list(pool.map(trainer, "abc"))
    registry = opened()
    with registry.lease("a@4"):
        registry.compact()
        registry.gc(empty_trash=True)
    assert (registry.rebuild().problems, registry.verify().ok) == ([], True)
    assert [steps(registry, name) for name in "abc"] == [[4, 5]] * 3
    assert len(disk.assert_all_whole(registry)) == len(registry.history("a", "loss")) == 6
    # Each holds one of the pool's two connections until its transaction ends.
    with psycopg.connect(pooled) as one, psycopg.connect(pooled) as other:
        assert [each.execute(LEFT_IN_THE_SESSION).fetchall() for each in (one, other)] == [[], []]
