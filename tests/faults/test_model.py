"""Random sequences of everything, against a model that knows nothing of blobs or packs."""

from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest
import torch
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
from tests.faults.model import Model, Saved
from tests.faults.processes import STRESS
from tests.faults.states import assert_whole, state

A, B, C, ELSEWHERE = "p/a", "p/b", "p/c", "q/a"
NAMES, PLACES = st.sampled_from([A, B, C, ELSEWHERE]), st.integers(0, 20)
STATUSES = st.sampled_from(["finished", "finished", "interrupted", "failed"])
CATALOGS = ["current", "old", "lost"]
TAGS = st.dictionaries(st.sampled_from("xy"), st.sampled_from(["1", "2", None]))


def pick(candidates, place):
    return candidates[place % len(candidates)]


def ids(found):
    return sorted(each.id for each in found)


def save_next(run, training, loss):
    step, metrics = run.next_step, {"loss": loss, "score": run.score}
    saved = training.save(state(step), step=step, metrics=metrics).result()
    run.saved.append(Saved(saved.ref, step, loss, "kept", state(step)["model"]))
    run.next_step, run.scored = step + 1, True


class Machine(RuleBasedStateMachine):
    def __init__(self, registry, empty, counts, folder):
        super().__init__()
        empty.restore()
        self.registry, self.backup, self.counts = disk.reopened(registry), empty, counts
        self.model, self.leases, self.folder = Model(), ExitStack(), folder

    def runs(self):
        return [run for run in self.model.runs if not run.removed]

    def removed_runs(self):
        return [run for run in self.model.runs if run.removed]

    def checkpoints(self):
        return [each for each in self.model.saved if not each.file]

    def attachments(self):
        return [each for run in self.model.runs for each in run.attachments]

    def in_trash(self):
        return [each for each in self.model.saved if each.in_trash]

    def start_run(self, name):
        project, _, run = name.partition("/")
        return self.registry.start_run(run, project=project, resume=True)

    def refused(self, name):
        """A run in the trash keeps its name."""
        if taken := name in [run.name for run in self.removed_runs()]:
            with pytest.raises(tk.ConflictError, match="in the trash"):
                self.start_run(name)
        return taken

    @contextmanager
    def training(self, name, status="finished"):
        run = self.model.start(name)
        run.recovered = False
        with self.start_run(name) as training:
            yield run, training
            training.close(status)
        run.status = status

    @initialize(pin=PLACES, status=STATUSES)
    def begin(self, pin, status):
        self.save(A, [1, 0, 2])
        self.pin_or_unpin(pin)
        self.save(B, [1], status)
        self.attach(B, ["notes", "notes"])

    @rule(name=NAMES, losses=st.lists(st.integers(0, 3), max_size=2), status=STATUSES)
    def save(self, name, losses, status="finished"):
        if self.refused(name):
            return
        with self.training(name, status) as (run, training):
            for loss in losses:
                save_next(run, training, loss)

    @precondition(runs)
    @rule(place=PLACES, back=st.integers(1, 3))
    def rewind(self, place, back):
        run = pick(self.runs(), place)
        run.next_step = max(run.next_step - back, 0)
        self.save(run.name, [2])

    @rule(name=NAMES, files=st.lists(st.sampled_from(["notes", "plot"]), min_size=1, max_size=3))
    def attach(self, name, files):
        if self.refused(name):
            return
        with self.training(name) as (run, training):
            for file in files:
                step, content = run.next_step, f"{name} {len(run.saved)}".encode()
                (self.folder / file).write_bytes(content)
                training.attach(self.folder / file, step=step)
                ref = self.registry.attachments(name)[-1].ref
                run.saved.append(Saved(ref, step, file=file, content=content))

    @precondition(attachments)
    @rule(place=PLACES)
    def remove_attachment(self, place):
        each = pick(self.attachments(), place)
        self.registry.remove_attachment(
            next(found for found in self.registry.attachments() if found.id == each.id)
        )
        each.trashed = True

    @precondition(lambda self: any(run.checkpoints for run in self.runs()))
    @rule(places=st.lists(PLACES, min_size=1, max_size=2), name=NAMES)
    def average(self, places, name):
        live = [each for run in self.runs() for each in run.checkpoints]
        parents, run = [pick(live, place) for place in places], self.model.named(name)
        refs = [each.ref for each in parents]
        if run and (run.removed or run.status != "finished"):
            with pytest.raises(tk.ConflictError):
                self.registry.average(refs, run=name)
            return
        saved, run = self.registry.average(refs, run=name), self.model.start(name)
        step = max([each.step for each in parents] + [each.step + 1 for each in run.checkpoints])
        weights = {
            key: (sum(each.weights[key].double() for each in parents) / len(parents)).float()
            for key in parents[0].weights
        }
        named = tuple(f"{self.model.run_of(each).name}@id:{each.id}" for each in parents)
        run.saved.append(Saved(saved.ref, step, weights=weights, parents=named))

    @precondition(runs)
    @rule(place=PLACES, tags=TAGS, note=st.sampled_from([None, "", "good", "bad"]))
    def annotate(self, place, tags, note):
        run = pick(self.runs(), place)
        self.registry.annotate(run.name, tags=tags, note=note)
        run.annotate(tags, note)

    def rename_run(self, run, name):
        if self.model.named(name) not in (None, run):
            with pytest.raises(tk.ConflictError):
                self.registry.rename(run.name, name)
        else:
            self.registry.rename(run.name, name)
            run.name, run.tidied = name, run.tidied or name != run.name

    @precondition(runs)
    @rule(place=PLACES, name=NAMES, reuse=st.booleans())
    def rename(self, place, name, reuse=False):
        old = (run := pick(self.runs(), place)).name
        self.rename_run(run, name)
        if reuse:
            self.save(old, [3])

    @precondition(lambda self: len(self.runs()) > 1)
    @rule(place=PLACES)
    def swap_names(self, place):
        one, other = pick(self.runs(), place), pick(self.runs(), place + 1)
        for run, name in [(one, "p/aside"), (other, one.name), (one, other.name)]:
            self.rename_run(run, name)

    @precondition(runs)
    @rule(place=PLACES)
    def rename_while_it_trains(self, place):
        """The trainer has not heard of it when it saves."""
        old = pick(self.runs(), place).name
        free = [name for name in (A, B, C) if name[0] == old[0] and not self.model.named(name)]
        with self.training(old) as (run, training):
            if free:
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr("tensorkeep.api.run_calls.follow", lambda _: None)
                    self.rename_run(run, free[0])
            save_next(run, training, 1)

    @precondition(runs)
    @rule(place=PLACES)
    def remove_run(self, place):
        run = pick(self.runs(), place)
        if any(each.protected for each in run.checkpoints):
            with pytest.raises(tk.ConflictError, match="protected"):
                self.registry.remove_run(run.name)
        else:
            assert self.registry.remove_run(run.name).checkpoints == len(run.checkpoints)
            run.remove()

    @precondition(removed_runs)
    @rule(place=PLACES)
    def undelete_run(self, place):
        run = pick(self.removed_runs(), place)
        self.registry.undelete_run(run.name)
        run.undelete()

    @precondition(checkpoints)
    @rule(place=PLACES)
    def pin_or_unpin(self, place):
        each = pick(self.checkpoints(), place)
        if each.trashed:
            with pytest.raises(tk.ConflictError):
                self.registry.pin(each.ref)
        else:
            (self.registry.unpin if each.pinned else self.registry.pin)(each.ref)
            each.pinned = not each.pinned

    @precondition(checkpoints)
    @rule(place=PLACES)
    def lease(self, place):
        """One at a time."""
        self.release()
        each = pick(self.checkpoints(), place)
        self.leases.enter_context(self.registry.lease(each.ref))
        each.leased = True

    def release(self):
        self.leases.close()
        for each in self.model.saved:
            each.leased = False

    def pruned(self, target, keep):
        before = self.registry.usage()[0].stored
        plan = self.registry.prune(target, keep=keep)
        assert plan.bytes_freed == before - self.registry.usage()[0].stored
        return ids([d.checkpoint for d in plan.removed] + [d.attachment for d in plan.attachments])

    @precondition(runs)
    @rule(place=PLACES, last=st.integers(1, 3), best=st.booleans(), whole=st.integers(1, 2))
    def prune(self, place, last, best, whole):
        run = pick(self.runs(), place)
        keep = tk.Keep(last=last, best="loss:min" if best else None, optimizer_last=whole)
        assert self.pruned(run.name, keep) == ids(run.prune(last, best, whole))

    @precondition(attachments)
    @rule(place=PLACES, count=st.integers(1, 2))
    def prune_samples(self, place, count):
        run = self.model.run_of(pick(self.attachments(), place))
        assert self.pruned(run.name, tk.Keep(samples_last=count)) == ids(run.prune_samples(count))

    @precondition(runs)
    @rule(place=PLACES, count=st.integers(1, 2), closing=st.none() | STATUSES)
    def keep_best_runs(self, place, count, closing):
        """By hand, or by the close of a run under the project's policy."""
        name = pick(self.runs(), place).name
        project, keep = name[:2], tk.Keep(last=99, best="score:min", best_runs=count)
        if closing is None:
            assert self.pruned(project, keep) == ids(self.model.keep_best_runs(project, count))
            return
        self.registry.set_policy(project, keep)
        self.save(name, [], closing)
        self.registry.set_policy(project, None)
        if closing == "finished":
            self.model.keep_best_runs(project, count, spared=self.model.named(name))

    @precondition(checkpoints)
    @rule(place=PLACES)
    def remove(self, place):
        each = pick(self.checkpoints(), place)
        if each.protected and not each.trashed:
            with pytest.raises(tk.ConflictError):
                self.registry.remove(each.ref)
        else:
            self.registry.remove(each.ref)
            each.trashed = True

    @precondition(in_trash)
    @rule(place=PLACES)
    def undelete(self, place):
        each = pick(self.in_trash(), place)
        if self.model.run_of(each).removed:
            with pytest.raises(tk.ConflictError):
                self.registry.undelete(each.ref)
        else:
            self.registry.undelete(each.ref)
            each.trashed = False
            each.optimizer = "kept" if each.optimizer == "trashed" else each.optimizer

    @rule(empty_trash=st.booleans())
    def gc(self, empty_trash):
        before, report = len(self.model.runs), self.registry.gc(empty_trash=empty_trash)
        if empty_trash:
            self.model.empty_trash()
        assert (report.unknown, report.runs) == ([], before - len(self.model.runs))

    @rule()
    def compact(self):
        before = disk.stored(self.registry)
        self.registry.compact()
        assert disk.stored(self.registry) <= before

    @rule()
    def back_up(self):
        self.release()
        self.backup = disk.Backup(self.registry)
        self.model.back_up()

    @rule(catalog=st.sampled_from(CATALOGS))
    def rebuild(self, catalog):
        self.release()
        if catalog == "old":
            self.backup.restore_catalog()
        elif catalog == "lost":
            disk.lose_catalog(self.registry)
        assert self.registry.rebuild().problems == []
        self.model.rebuild(catalog)
        self.back_up()

    @invariant()
    def agrees_with_the_model(self):
        self.counts["steps"] += 1
        registry = self.registry
        assert {run.ref: (run.status, run.tags, run.note) for run in registry.runs()} == {
            run.name: (run.status, run.tags, run.note) for run in self.runs()
        }
        assert {run.ref: run.checkpoints for run in registry.trashed_runs()} == {
            run.name: sum(each.with_run and not each.file for each in run.saved)
            for run in self.removed_runs()
        }
        assert {item.checkpoint.id for item in registry.trash()} == {*ids(self.in_trash())}
        for run in self.runs():
            assert [c.id for c in registry.checkpoints(run.name)] == [c.id for c in run.checkpoints]
            assert [
                (each.id, each.name, each.step, registry.attachment_path(each).read_bytes())
                for each in registry.attachments(run.name)
            ] == [(each.id, each.file, each.step, each.content) for each in run.attachments]
        for each in self.checkpoints():
            self.assert_stored(each)

    def assert_stored(self, saved):
        found = self.registry.get(saved.ref)
        assert f"{found.project}/{found.run}" == self.model.run_of(saved).name
        for fact in ("step", "pinned", "slimmed", "trashed", "parents"):
            assert getattr(found, fact) == getattr(saved, fact), fact
        if saved.parents:
            weights = dict(self.registry.weights(found))
            torch.testing.assert_close(weights, saved.weights, rtol=0, atol=0)
        else:
            assert_whole(self.registry, found)

    def teardown(self):
        for catalog in ("old", "lost"):
            self.rebuild(catalog)
            self.agrees_with_the_model()
        disk.assert_gc_leaves_no_debris(self.registry)
        self.counts["sequences"] += 1


@pytest.fixture
def new_machine(registry, tmp_path, tally):
    registry.set_policy("unused/", tk.Keep(last=1))
    empty, counts = disk.Backup(registry, tmp_path / "empty"), Counter()
    yield lambda: Machine(registry, empty, counts, tmp_path)
    tally(**counts)


def test_the_registry_behaves_like_the_model(new_machine):
    rounds = settings(max_examples=3 * STRESS, stateful_step_count=15 if STRESS == 1 else 30)
    run_state_machine_as_test(new_machine, settings=rounds)


@pytest.mark.parametrize("catalog", CATALOGS)
def test_a_rebuild_follows_runs_through_their_names_and_the_trash(new_machine, catalog):
    """A few random sequences would seldom have these in this order."""
    machine = new_machine()
    for step, *arguments in [
        ("save", A, [1, 0]),
        ("save", B, [2], "interrupted"),
        ("attach", A, ["plot", "plot"]),
        ("back_up",),
        ("annotate", 0, {"x": "1"}, "good"),
        ("swap_names", 0),
        ("rename_while_it_trains", 0),
        ("rename", 0, ELSEWHERE, True),
        ("average", [0, 1], B),
        ("prune_samples", 0, 1),
        ("remove", 0),
        ("remove_run", 0),
        ("rebuild", catalog),
        ("undelete_run", 0),
        ("save", B, [1], "failed"),
        ("save", A, [1]),
        ("keep_best_runs", 1, 1, None),
        ("remove_run", 1),
        ("gc", True),
        ("save", A, [0]),
        ("rebuild", catalog),
    ]:
        getattr(machine, step)(*arguments)
        machine.agrees_with_the_model()
    machine.teardown()
