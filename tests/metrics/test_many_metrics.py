"""A run with many metrics logs through the journal, and nobody who reads can tell."""

import math
import random
import sys
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import journal, points, runs
from tensorkeep.errors import UnavailableError
from tensorkeep.refs import parse_run
from tensorkeep.training import recorder
from tests.support import repo_of

WIDE = [f"grad/{number}" for number in range(40)]


def flushes(registry, name):
    return repo_of(registry).query(lambda tx: journal.size(tx, runs.get(tx, parse_run(name)).id))[0]


def seen(registry, name, metrics="abc"):
    info = registry.run(name)
    metrics = [each for each in metrics if each in info.metrics]
    lines = [registry.history(name, m, abandoned=a) for m in metrics for a in (False, True)]
    standings = [registry.standings(metric)[info.id] for metric in metrics]
    return repr((info.last_step, info.metrics, info.lowest, info.highest, lines, standings))


def test_every_reader_gets_the_same_with_and_without_it(any_registry, monkeypatch):
    def train(name, wide):
        monkeypatch.setattr(points, "_WIDE", wide)
        chance, step, state = random.Random(1), 0, {"w": torch.ones(1)}
        with any_registry.start_run(name) as run:
            run.save(state, step=0)
            for _ in range(30):
                if chance.random() < 0.07:
                    step = run.restore(state).step
                for _ in range(chance.choice([1, 1, 3])):
                    step = max(step + chance.choice([1] * 12 + [0, -2]), 0)
                    values = [chance.random()] * 8 + [math.nan, math.inf]
                    names = chance.choice(["abc", "abc", "ab", "c"])
                    run.log({each: chance.choice(values) for each in names}, step=step)
                run._owned.recorder.flush()
                yield seen(any_registry, name), flushes(any_registry, name)
        yield seen(any_registry, name), flushes(any_registry, name)

    for module in (points, recorder):
        monkeypatch.setattr(module, "CHUNK_POINTS", 5)
    plain, none = zip(*train("plain", math.inf), strict=True)
    journaled, some = zip(*train("journaled", 2), strict=True)
    assert journaled == plain
    assert (max(none), some[-1]) == (0, 0) and 2 < max(some) <= 5


def test_a_flush_whose_reply_was_lost_counts_once(registry, monkeypatch):
    backend = backend_of(registry)
    log = backend.runs.log

    def unanswered(*arguments, **options):
        log(*arguments, **options)
        raise UnavailableError("no reply")

    with registry.start_run("r") as run:
        for step in range(6):
            run.log(dict.fromkeys(WIDE, step), step=step)
            monkeypatch.setattr(backend.runs, "log", unanswered if step in (2, 3) else log)
            try:
                run._owned.recorder.flush()
            except UnavailableError:
                assert step in (2, 3)
        assert flushes(registry, "r") >= 5
        assert registry.history("r", "grad/7", abandoned=True) == []
    assert registry.history("r", "grad/7") == [(step, step) for step in range(6)]
    assert registry.history("r", "grad/7", abandoned=True) == []


def test_a_stopped_run_is_copied_whole_and_gc_empties_its_journal(registry, tmp_path):
    other = tk.Registry(tmp_path / "other", mlflow=False)
    run = registry.start_run("r")
    for step in range(300):
        run.log(dict.fromkeys(WIDE, -step), step=step)
        if step % 100 == 0:
            run._owned.recorder.flush()
            registry.copy("r", other)
    run.close("interrupted")
    registry.copy("r", other)
    assert flushes(registry, "r") > 0
    before = seen(registry, "r", WIDE[:2])
    assert seen(other, "r", WIDE[:2]) == before
    registry.gc()
    assert (flushes(registry, "r"), seen(registry, "r", WIDE[:2])) == (0, before)
    assert len(other.history("r", "grad/0")) == 300


def test_a_reader_in_the_gate_misses_nothing_that_joins_its_chunks_meanwhile(
    postgres_url, tmp_path, monkeypatch
):
    def folded_first(tx, run_id, metric):
        with repo.write() as other:
            points.fold(other, run_id)
        return parts(tx, run_id, metric)

    registry = tk.Registry(postgres_url, store=tmp_path / "store", mlflow=False)
    repo, parts = repo_of(registry), journal.parts
    with registry.start_run("r") as run:
        for step in range(3):
            run.log(dict.fromkeys(WIDE, step), step=step)
            run._owned.recorder.flush()
        assert flushes(registry, "r") == 2
        with monkeypatch.context() as patch, repo.gate() as tx:
            patch.setattr(journal, "parts", folded_first)
            ((_, packed),) = points.read(tx, runs.get(tx, parse_run("r")).id, WIDE[0])
    assert [step for step, _, _ in points.POINT.iter_unpack(packed)] == [0, 1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="it counts bytes in /proc")
def test_a_flush_of_1000_metrics_writes_under_ten_times_their_bytes(registry):
    def written():
        return int(Path("/proc/thread-self/io").read_text().split()[3])

    with registry.start_run("r") as run:
        for step in range(10):
            run.log({f"grad/layer{n}": random.random() for n in range(1000)}, step=step)
            before = written()
            run._owned.recorder.flush()
        assert written() - before < 10 * 24_000
