"""Random sequences of everything, against a model that knows nothing of blobs or packs."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tensorkeep as tk
from tests.faults import disk
from tests.faults.processes import STRESS
from tests.faults.states import assert_whole, state

RUNS, PLACES = st.sampled_from("ab"), st.integers(0, 20)


@dataclass
class Saved:
    ref: str
    run: str
    step: int
    loss: int
    pinned: bool = False
    leased: bool = False
    trashed: bool = False
    optimizer: str = "kept"
    """Or "trashed", or "gone"."""

    @property
    def protected(self):
        return self.pinned or self.leased


class Machine(RuleBasedStateMachine):
    def __init__(self, registry, empty, counts):
        super().__init__()
        empty.restore()
        self.registry, self.backup, self.counts = registry, empty, counts
        self.saved, self.leases = [], ExitStack()
        self.next_step = Counter()

    def pick(self, place):
        return self.saved[place % len(self.saved)]

    def live(self, run):
        return [each for each in self.saved if each.run == run and not each.trashed]

    @initialize(pin=PLACES)
    def begin(self, pin):
        self.save("a", [1, 0, 2])
        self.pin_or_unpin(pin)

    @rule(run=RUNS, losses=st.lists(st.integers(0, 3), min_size=1, max_size=2))
    def save(self, run, losses):
        with self.registry.start_run(run, resume=True) as training:
            for loss in losses:
                step = self.next_step[run]
                saved = training.save(state(step), step=step, metrics={"loss": loss}).result()
                self.saved.append(Saved(saved.ref, run, step, loss))
                self.next_step[run] += 1

    @rule(run=RUNS, back=st.integers(1, 3))
    def rewind(self, run, back):
        self.next_step[run] = max(self.next_step[run] - back, 0)
        self.save(run, [2])

    @precondition(lambda self: self.saved)
    @rule(place=PLACES)
    def pin_or_unpin(self, place):
        each = self.pick(place)
        if each.trashed:
            with pytest.raises(tk.ConflictError):
                self.registry.pin(each.ref)
        else:
            (self.registry.unpin if each.pinned else self.registry.pin)(each.ref)
            each.pinned = not each.pinned

    @precondition(lambda self: self.saved)
    @rule(place=PLACES)
    def lease(self, place):
        """One at a time."""
        self.release()
        self.leases.enter_context(self.registry.lease(self.pick(place).ref))
        self.pick(place).leased = True

    def release(self):
        self.leases.close()
        for each in self.saved:
            each.leased = False

    @rule(run=RUNS, last=st.integers(1, 3), best=st.booleans(), whole=st.integers(1, 2))
    def prune(self, run, last, best, whole):
        if not (live := self.live(run)):
            return
        wanted = [min(live, key=lambda each: each.loss)] if best else []
        ruled = [each for each in live if each in live[-last:] + wanted]
        removed = [each for each in live if each not in ruled and not each.protected]
        keep = tk.Keep(last=last, best="loss:min" if best else None, optimizer_last=whole)
        before = self.registry.usage()[0].stored
        plan = self.registry.prune(run, keep=keep)
        assert plan.bytes_freed == before - self.registry.usage()[0].stored
        assert [d.checkpoint.ref for d in plan.removed] == [each.ref for each in removed]
        for each in removed:
            each.trashed = True
        for each in [each for each in ruled if each.optimizer == "kept"][:-whole]:
            each.optimizer = "kept" if each.protected else "trashed"

    @precondition(lambda self: self.saved)
    @rule(place=PLACES)
    def remove(self, place):
        each = self.pick(place)
        if each.protected and not each.trashed:
            with pytest.raises(tk.ConflictError):
                self.registry.remove(each.ref)
        else:
            self.registry.remove(each.ref)
            each.trashed = True

    def in_trash(self):
        return [each for each in self.saved if each.trashed or each.optimizer == "trashed"]

    @precondition(in_trash)
    @rule(place=PLACES)
    def undelete(self, place):
        each = self.in_trash()[place % len(self.in_trash())]
        self.registry.undelete(each.ref)
        each.trashed, each.optimizer = False, each.optimizer.replace("trashed", "kept")

    @rule(empty_trash=st.booleans())
    def gc(self, empty_trash):
        assert self.registry.gc(empty_trash=empty_trash).unknown == []
        if empty_trash:
            self.saved = [each for each in self.saved if each.leased or not each.trashed]
            for each in self.saved:
                if each.optimizer == "trashed" and (each.pinned or not each.leased):
                    each.optimizer = "kept" if each.pinned else "gone"

    @rule()
    def compact(self):
        before = disk.stored(self.registry)
        self.registry.compact()
        assert disk.stored(self.registry) <= before

    @rule(catalog=st.sampled_from(["current", "old", "lost"]))
    def rebuild(self, catalog):
        self.release()
        if catalog == "old":
            self.backup.restore_catalog()
        elif catalog == "lost":
            disk.lose_catalog(self.registry)
        assert self.registry.rebuild().problems == []
        self.backup = disk.Backup(self.registry)

    @invariant()
    def agrees_with_the_model(self):
        self.counts["steps"] += 1
        found = sorted(disk.everything(self.registry), key=lambda each: each.run)
        assert [(c.ref, c.pinned, c.slimmed) for c in found] == [
            (each.ref, each.pinned, each.optimizer != "kept")
            for each in self.live("a") + self.live("b")
        ]
        trash = {item.checkpoint.ref: item.checkpoint for item in self.registry.trash()}
        assert trash.keys() == {each.ref for each in self.in_trash()}
        for checkpoint in {*found, *trash.values()}:
            assert_whole(self.registry, checkpoint)

    def teardown(self):
        self.rebuild("lost")
        self.agrees_with_the_model()
        disk.assert_gc_leaves_no_debris(self.registry)
        self.counts["sequences"] += 1


def test_the_registry_behaves_like_the_model(registry, tmp_path, tally):
    registry.set_policy("unused/", tk.Keep(last=1))
    empty, counts = disk.Backup(registry, tmp_path / "empty"), Counter()
    rounds = settings(max_examples=3 * STRESS, stateful_step_count=15)
    run_state_machine_as_test(lambda: Machine(registry, empty, counts), settings=rounds)
    tally(**counts)
