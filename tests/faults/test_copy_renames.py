"""A rename on either side, before each request of a copy in turn."""

import itertools

import pytest

import tensorkeep as tk
from tensorkeep.backend.local.copies import LocalCopies
from tests.faults import disk
from tests.faults.processes import STRESS, preceded
from tests.faults.states import state

REQUESTS = [name for name in vars(LocalCopies) if not name.startswith(("_", "terms"))]


def rename(registry):
    registry.rename("a", "c")


def reuse(registry):
    rename(registry)
    with registry.start_run("a", tags={"role": "new"}):
        pass


def swap(registry):
    for old, new in ["ac", "ba", "cb"]:
        registry.rename(old, new)


def extend(registry, name, step):
    with registry.start_run(name, resume=True, tags={"role": name}) as run:
        run.save(state(step), step=step, metrics={name: step})


def contents(registry):
    return {
        role: (run.status, [c.id for c in registry.checkpoints(run)], registry.history(run, role))
        for run in registry.runs()
        if (role := run.tags["role"]) != "new"
    }


def copy_with(source, target, change, moment):
    """Whether the copy had so many requests that `change` came before one."""
    counter, reached = itertools.count(), []

    def action(request):
        if next(counter) == moment:
            reached.append(request)
            change()

    with pytest.MonkeyPatch.context() as patch:
        for name in REQUESTS:
            patch.setattr(LocalCopies, name, preceded(action, name, getattr(LocalCopies, name)))
        source.copy(None, target)
    return reached


@pytest.mark.parametrize("side", ["source", "target"] if STRESS > 1 else ["source"])
@pytest.mark.parametrize("change", [rename, reuse, swap] if STRESS > 1 else [swap])
def test_each_run_arrives_whole_and_in_its_own_place(registry, tmp_path, side, change, tally):
    sides = {"source": registry, "target": tk.Registry(tmp_path / "target", mlflow=False)}
    for step in (0, 1):
        for name in "ab":
            extend(registry, name, step)
        if step == 0:
            registry.copy(None, sides["target"])
    backups = [disk.Backup(each, tmp_path / f"{name}-backup") for name, each in sides.items()]
    expected = contents(registry)
    for moment in itertools.count():
        for backup in backups:
            backup.restore()
        if not copy_with(*sides.values(), lambda: change(sides[side]), moment):
            break
        assert contents(sides["target"]) == expected, moment
    tally(renames=moment)
