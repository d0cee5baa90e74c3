from math import nan

import pytest

from tensorkeep.api.run import owned_run_of
from tests.faults.states import state

FIRST = {"run_id": "r", "lr": 0.1, "clip": nan, "model": {"width": 8}}


@pytest.mark.parametrize(
    ("saved", "config", "overwrote"),
    [
        (True, FIRST | {"overwrite": True, "model": {"width": 9}}, True),
        (True, {"run_id": "r", "overwrite": True}, True),
        (True, dict(reversed(FIRST.items())) | {"overwrite": True}, False),
        (True, FIRST | {"lr": 0.2}, False),
        (True, None, False),
        (False, FIRST | {"overwrite": True, "lr": 0.2}, False),
    ],
)
def test_a_start_knows_whether_it_overwrote_another_experiment(registry, saved, config, overwrote):
    with registry.start_run(config=FIRST) as run:
        if saved:
            run.save(state(0), step=0)
    name = None if config else "r"
    with registry.start_run(name, config=config, resume=config is None) as run:
        started = owned_run_of(run).handle
    assert started.overwrote is overwrote
