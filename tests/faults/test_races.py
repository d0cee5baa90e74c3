"""Writers that share tensors, readers, a pruner, a collector and a compactor, all at once."""

import itertools
from collections import Counter
from contextlib import ExitStack

import tensorkeep as tk
from tests.faults import disk
from tests.faults.processes import STRESS, Child
from tests.faults.sites import DIRECT, SERVED, at
from tests.faults.states import assert_whole, bits, state, steps, train

KEEP = {"a": tk.Keep(last=1), "b": tk.Keep(last=4, optimizer_last=2), "c": None}


def writer(registry, say, name, count):
    """All save the same few states over and over, so each reuses what another is freeing."""
    with registry.start_run(name, keep=KEEP[name], resume=True) as run:
        for number in range(count):
            run.save(state(number % 5), step=number % 5, metrics={"number": number}).result()
    say(count)


def read_latest(registry, name):
    loaded = registry.load(name)
    expected = state(loaded["step"])
    if "optimizer" not in loaded and name == "b":
        del expected["optimizer"]
    whole = bits(loaded) == bits(expected)
    assert whole


def reads(registry):
    for name in KEEP:
        read_latest(registry, name)
    return len(KEEP)


def leased_reads(registry):
    with registry.lease("a") as checkpoint:
        for _ in range(3):
            assert_whole(registry, checkpoint)
    return 3


def old_reads(registry):
    """The oldest checkpoints are the ones that are being compacted, slimmed and removed."""
    try:
        oldest = registry.checkpoints("b")[0]
        weights = registry.weights(oldest)
    except tk.NotFoundError:
        return 0
    whole = bits(dict(weights)) == bits(state(oldest.step)["model"])
    assert whole
    return 1


def removals(registry):
    return len(registry.prune("c", keep=tk.Keep(last=3)).removed)


def collections(registry):
    assert registry.gc(empty_trash=True).unknown == []
    return 1


def compacted_tensors(registry):
    return registry.compact().tensors


def verifications(registry):
    report = registry.verify()
    assert report.ok, report
    return 1


def repeat(client, say, actions, stop, open_directly):
    counts, direct = Counter(), open_directly()
    for action in itertools.cycle(actions):
        if stop.exists() and len(counts) == len(actions):
            return say(counts)
        registry = direct if action in (collections, compacted_tensors, verifications) else client
        counts[action.__name__] += action(registry)
    return None


@at(DIRECT + SERVED, ["sqlite", "s3", "two-servers"])
def test_nothing_is_lost_and_no_read_fails(site, tmp_path, tally):
    registry, count, stop = site.registry, 4 * STRESS, tmp_path / "stop"
    for name in KEEP:
        train(registry, name, [7, 8])
    roles = [
        [reads, old_reads],
        [leased_reads, verifications],
        [removals, collections],
        [compacted_tensors],
    ]
    with site.serving(), ExitStack() as stack:

        def start(*work):
            return stack.enter_context(Child(site.client, *work))

        others = [start(repeat, each, stop, disk.opener(registry)) for each in roles]
        writers = [start(writer, name, count) for name in KEEP]
        saves = sum(child.hear(patience=500) for child in writers)
        stop.touch()
        counts = sum((child.hear() for child in others), Counter())
    for name, kept in [("a", 1), ("b", 4), ("c", 3)]:
        numbers = [each.metrics.get("number") for each in registry.checkpoints(name)]
        assert numbers[-kept:] == list(range(count - kept, count))
    assert len(steps(registry, "a")) < 2 + count
    # Its last pruning had to spare what a reader held, and `close` awaits only one server's.
    registry.prune("b")
    assert len(steps(registry, "b")) == 4
    disk.assert_gc_leaves_no_debris(registry)
    disk.assert_all_whole(registry)
    assert counts["reads"] and counts["collections"]
    tally(saves=saves, **counts)
