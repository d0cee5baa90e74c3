"""Real signals at seeded random moments of every kind of call."""

import itertools
import random
import signal
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing, suppress

import psycopg
import torch

from tensorkeep.catalog import holds
from tests.faults import disk
from tests.faults.processes import STRESS, Child
from tests.faults.sites import DIRECT, SERVED, at
from tests.support import repo_of

ROUNDS = 52 * STRESS
FIRST = -1


class Preempted(Exception):
    pass


def value_of(model):
    """Every element of a whole model holds the number of its step."""
    (value,) = torch.cat([*model.state_dict().values()]).unique().tolist()
    return value


def assert_nothing_is_locked(registry):
    """A save in flight may hold the catalog for a moment."""
    if registry.url.startswith("postgresql"):
        with psycopg.connect(registry.url) as connection:
            connection.execute("SET lock_timeout = '30s'")
            connection.execute("LOCK TABLE tk_registry")
    else:
        with closing(sqlite3.connect(f"{registry.url}/catalog.db", timeout=30)) as connection:
            connection.execute("BEGIN EXCLUSIVE")


def shuffles(chance, items):
    while True:
        yield from chance.sample(items, len(items))


def endure(registry, say, open_directly):
    chance, counts, direct = random.Random(0), Counter(), open_directly()
    model = torch.nn.ParameterList(torch.zeros(5_000) for _ in range(4)).requires_grad_(False)
    state, durable, fired = {"model": model, "step": FIRST}, [], []

    def become(step):
        for tensor in model:
            tensor.fill_(step)
        state["step"] = step

    def lease():
        with registry.lease(first):
            pass

    def saving(*_):
        fired.append(True)
        durable.append(run.save(state, step=int(value_of(model))).result(timeout=0))

    def saving_and_raising(*_):
        saving()
        raise Preempted

    calls = {
        "save": lambda: run.save(state, step=state["step"]),
        "save and wait": lambda: run.save(state, step=state["step"]).result(),
        "streamed save": lambda: run.save(state, step=state["step"], background=False),
        "restore": lambda: run.restore(state, first),
        "load_into": lambda: registry.load_into(model, first),
        "load": lambda: registry.load(first),
        "log": lambda: [run.log({"one": 1.0}, step=step) for step in range(100)],
        "stats": lambda: (run.log({"one": 1.0}, step=0), run.stats["one"]),
        "history": lambda: registry.history("r", "one"),
        "get": lambda: registry.get("r"),
        "runs": registry.runs,
        "record": lambda: registry.record(first, {"score": 1}),
        "lease": lease,
    }
    handlers = [signal.default_int_handler] * 2 + [saving, saving_and_raising]
    # Python drops a KeyboardInterrupt that lands in a callback of its cycle collector.
    sys.unraisablehook = lambda dropped: dropped.exc_type is KeyboardInterrupt and fired.append(1)
    become(FIRST)
    with registry.start_run("r") as run:
        first = run.save(state, step=FIRST).result()
        seconds = {}
        for name, call in calls.items():
            for _ in range(2):
                start = time.monotonic()
                call()
                seconds[name] = min(time.monotonic() - start, 0.2)
        for step, name in enumerate(itertools.islice(shuffles(chance, [*calls]), ROUNDS)):
            handler = chance.choice(handlers)
            become(step)
            fired.clear()
            signal.signal(signal.SIGALRM, handler)
            with suppress(KeyboardInterrupt, Preempted):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2 * seconds[name]))
                while not fired:
                    calls[name]()
            counts[name] += 1
            assert signal.getsignal(signal.SIGALRM) is handler
            assert value_of(model) in (
                (step, FIRST) if name in ("restore", "load_into") else [step]
            )
            assert name != "restore" or state["step"] == value_of(model)
            become(-2)
            assert_nothing_is_locked(direct)
            assert value_of(model) == -2, "a thread was still writing"
            assert torch.is_grad_enabled()
            say(step)
    assert (run.stats["one"].mean, run.stats["one"].std) == (1, 0)
    say((durable, counts))


def assert_endured(registry, child, tally, **more):
    durable, counts = child.heard[-1]
    assert len(counts) == 13
    assert registry.run("r").status == "finished"
    saved = registry.checkpoints("r")
    assert len(durable) > ROUNDS // 4
    assert {each.id for each in durable} <= {each.id for each in saved}
    for checkpoint in saved:
        values = torch.cat([*registry.weights(checkpoint).values()])
        assert values.unique().tolist() == [checkpoint.step]
    assert registry.verify().ok
    disk.assert_gc_leaves_no_debris(registry)
    tally(signals=ROUNDS, saves_by_handlers=len(durable), checkpoints=len(saved), **more)


@at(DIRECT + SERVED, ["sqlite", "s3-server"])
def test_signals_at_random_moments_leave_no_lock_no_writer_and_no_mixed_checkpoint(site, tally):
    repo = repo_of(site.registry)
    with site.serving(), Child(site.client, endure, disk.opener(site.registry)) as child:
        assert not child.wait()
        assert repo.query(lambda tx: holds.live(tx, "lease") + holds.live(tx, "job")) == []
    assert_endured(site.registry, child, tally)


@at(["server", "shared"], ["shared"])
def test_signals_do_no_more_harm_while_the_server_keeps_dying(site, tally):
    (server,), chance = site.servers, random.Random(0)
    with site.serving(), Child(site.client, endure, disk.opener(site.registry)) as child:
        while isinstance(step := child.hear(), int):
            if step % 12 == 5:
                time.sleep(chance.random() / 20)
                server.send(signal.SIGKILL)
        assert not child.wait()
    assert server.restarts
    assert_endured(site.registry, child, tally, server_kills=server.restarts)
