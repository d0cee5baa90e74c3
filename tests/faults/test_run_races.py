"""Trainers and a copy that follows them, beside processes that tidy the runs on both sides."""

import itertools
import time
from collections import Counter
from contextlib import ExitStack, suppress

import tensorkeep as tk
from tests.faults import disk
from tests.faults.processes import STRESS, Child
from tests.faults.sites import DIRECT, at
from tests.faults.states import state, train
from tests.support import eventually

KEEP = tk.Keep(last=9, best="loss:min", best_runs=1)


def trainer(registry, say, name, count, go):
    with registry.start_run(name, project="live", tags={"role": name}) as run:
        say("started")
        eventually(go.exists)
        for step in range(count):
            run.log({name: step}, step=step)
            say(run.save(state(step), step=step).result().id)
    say("ended")


def sweep(registry, say, count):
    """Each trial is better than the last, and its close applies `best_runs`."""
    for number in range(count):
        train(registry, f"trial{number}", [0], losses=[-number], project="sweep")
    say("ended")


def follower(registry, say, target):
    say(len(registry.copy("live/", tk.Registry(target, mlflow=False), watch=True).checkpoints))


def renames(registry, number):
    found = registry.runs("live")
    for run in found:
        registry.rename(run, f"{run.tags['role']}-{number}")
    return len(found)


def annotations(registry, number):
    """By name, so a rename may come between."""
    for run in registry.runs("live"):
        with suppress(tk.NotFoundError):
            registry.annotate(run, tags={"seen": number})
    return registry.annotate("sweep/waiting", tags={"seen": number}).tags["seen"] == str(number)


def undeletions(registry, number):
    registry.remove_run("sweep/failed")
    return registry.undelete_run("sweep/failed").checkpoints


def freed_runs(registry, number):
    """In turn with `undeletions`, whose run it would free."""
    train(registry, "scratch", [number % 5], project="other")
    registry.remove_run("other/scratch")
    return registry.gc(empty_trash=True).runs


def prunings(registry, number):
    registry.prune("sweep/")
    return 1


def collections(registry, number):
    assert registry.gc().unknown == []
    return 1


def repeat(client, say, actions, stop, open_directly):
    counts, direct = Counter(), open_directly()
    for number, action in enumerate(itertools.cycle(actions)):
        if stop.exists() and len(counts) == len(actions):
            return say(counts)
        counts[action.__name__] += action(direct if action in ADMINS else client, number)
        time.sleep(0.2)
    return None


ADMINS = freed_runs, collections


def renames_in_the_target(registry, number):
    return renames(registry, -number)


def by_role(registry):
    return {run.tags["role"]: run for run in registry.runs("live")}


@at([*DIRECT, "server"], ["sqlite"])
def test_tidying_loses_nothing_of_runs_that_train_or_are_copied(site, tmp_path, tally):
    registry, count = site.registry, 3 * STRESS
    target, go, stop = (
        tk.Registry(tmp_path / "to", mlflow=False),
        tmp_path / "go",
        tmp_path / "stop",
    )
    target.set_policy("unused/", tk.Keep(last=1))
    registry.set_policy("sweep/", KEEP)
    for name, status in [("waiting", "interrupted"), ("failed", "failed")]:
        with registry.start_run(name, project="sweep") as run:
            run.save(state(0), step=0, metrics={"loss": 9})
            run.close(status)
    roles = [[renames], [annotations, prunings], [undeletions, freed_runs], [collections]]
    with site.serving(), ExitStack() as stack:

        def start(*work, on=site.client):
            return stack.enter_context(Child(on, *work))

        trainers = {name: start(trainer, name, count, go) for name in "ab"}
        assert [child.hear() for child in trainers.values()] == ["started"] * 2
        copy = start(follower, target._url)
        eventually(lambda: len(target.runs()) == 2)
        others = [start(repeat, each, stop, disk.opener(registry)) for each in roles]
        others += [start(repeat, [renames_in_the_target], stop, disk.opener(target), on=target)]
        go.touch()
        for child in [start(sweep, count), *trainers.values()]:
            child.wait(patience=500)
        stop.touch()
        counts, copied = sum((child.hear() for child in others), Counter()), copy.hear()

    for side, (name, child) in itertools.product([registry, target], trainers.items()):
        run = by_role(side)[name]
        assert (run.status, [c.id for c in side.checkpoints(run)]) == (
            "finished",
            child.heard[1:-1],
        )
        assert side.history(run, name) == [(step, step) for step in range(count)]
    registry.prune("sweep/")
    holding = {run.name for run in registry.runs("sweep") if run.checkpoints}
    assert holding == {"waiting", "failed", f"trial{count - 1}"}
    for side in (registry, target):
        disk.assert_gc_leaves_no_debris(side)
        described = {name: each for name, each in disk.picture(side).items() if each[2]}
        disk.lose_catalog(side)
        assert (side.rebuild().problems, disk.picture(side)) == ([], described)
        disk.assert_all_whole(side)
    tally(saves=3 * count, copied=copied, **counts)
