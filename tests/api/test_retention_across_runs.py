"""The limits `best_runs` and `samples_last`."""

import math

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.maintenance.prune import apply
from tensorkeep.records import Standing
from tensorkeep.refs import Ranking, Target
from tensorkeep.retention.best_runs import outranked
from tests.api.test_finding import trial
from tests.faults import disk
from tests.faults.states import state

KEEP = tk.Keep(best="loss:min", best_runs=2)
LOSS, ACC = Ranking("loss", "min"), Ranking("acc", "max")


def holding(registry, project):
    return "".join(run.name for run in registry.runs(project) if run.checkpoints)


@pytest.mark.parametrize(
    ("values", "holders", "expected"),
    [
        ({LOSS: [3, 1, 2]}, {0, 1, 2}, {0: "3 of 3 by loss", 2: "2 of 3 by loss"}),
        ({LOSS: [1, 1]}, {0, 1}, {1: "2 of 2 by loss"}),
        ({LOSS: [1, 2, 3]}, {1, 2}, {2: "3 of 3 by loss"}),
        ({LOSS: [None, 2]}, {0, 1, 2}, {}),
        ({LOSS: [1, 2, 3], ACC: [2, 3, 1]}, {0, 1, 2}, {2: "3 of 3 by loss and 3 of 3 by acc"}),
        ({LOSS: [1, 2], ACC: [1]}, {0, 1}, {}),
    ],
    ids=["order", "tie", "the best saved nothing", "no value", "either metric", "not yet scored"],
)
def test_which_runs_are_outside_the_best_one(values, holders, expected):
    standings = {r: {i: Standing(x, x, x) for i, x in enumerate(xs)} for r, xs in values.items()}
    assert outranked(standings, holders, 1) == {i: f"run ranks {x}" for i, x in expected.items()}


def test_only_finished_runs_lose_to_the_best_and_they_keep_their_metrics(anywhere, project):
    for name, loss in zip("abcd", (4, 1, 3, 2), strict=True):
        trial(anywhere, f"{project}/{name}", [loss])
    trial(anywhere, f"{project}/e", [9], "interrupted")
    trial(anywhere, f"{project}/f", [0], "failed")
    trial(anywhere, f"{project}/g", [math.nan])
    trial(anywhere, f"{project}/h", [8])
    anywhere.pin(f"{project}/h")
    with anywhere.start_run(f"{project}/i") as run:
        run.save(state(0), step=0, metrics={"loss": 7})
        preview = anywhere.prune(f"{project}/", keep=KEEP, dry_run=True)
        assert anywhere.prune(f"{project}/", keep=KEEP) == preview
    reasons = [(each.checkpoint.run, *each.reasons) for each in preview.removed]
    assert reasons == [("a", "run ranks 4 of 5 by loss"), ("c", "run ranks 3 of 5 by loss")]
    assert holding(anywhere, project) == "bdefghi"
    assert anywhere.history(f"{project}/a", "loss") == [(0, 4)]
    with pytest.raises(tk.NotFoundError, match=r"no checkpoint left.*ranks 4 of 5.*undelete"):
        anywhere.get(f"{project}/a@best:loss:min")
    assert anywhere.undelete(f"{project}/a").step == 0


def test_a_sweep_tidies_itself_and_a_trial_can_still_load_its_own_best(registry, caplog):
    registry.set_policy("p/", KEEP)
    for name, loss in zip("abcde", (3, 4, 1, 2, 5), strict=True):
        trial(registry, f"p/{name}", [loss])
        assert registry.get(f"p/{name}@best").step == 0
    assert (holding(registry, "p"), caplog.messages) == ("cde", [])
    assert registry.explain("p/e").removed[0].reasons == ("run ranks 5 of 5 by loss",)
    registry.prune("p/e")
    assert holding(registry, "p") == "cd"
    assert [each.checkpoint.run for each in registry.trash()] == ["b", "a", "e"]


def test_a_run_with_its_own_policy_or_a_watcher_at_work_loses_nothing(registry):
    trial(registry, "p/a", [1])
    trial(registry, "p/b", [2])
    trial(registry, "p/c", [3], keep=tk.Keep(last=1))
    trial(registry, "p/d", [5, 4])
    registry.set_policy("p/", tk.Keep(last=2, best="loss:min", best_runs=2))
    backend = backend_of(registry)
    backend.holds.watch("w", Target("p", "d"), "record")
    registry.record("p/d@0", {"x": 1})
    plan = registry.prune("p/")
    assert (plan.removed, "a policy of their own: c." in plan.warnings[0]) == ([], True)
    registry.record("p/d@1", {"x": 1})
    backend.pruning.after_result(Target("p", "d"))
    assert [each.checkpoint.step for each in registry.trash()] == [0, 1], "both for the full time"


def test_a_run_that_is_resumed_after_the_advice_keeps_its_checkpoints(registry, monkeypatch):
    for name, loss in zip("abc", (1, 2, 3), strict=True):
        trial(registry, f"p/{name}", [loss])
    advise = apply.advise

    def then_resume(*arguments):
        advice = advise(*arguments)
        registry.start_run("p/c", resume=True).close("interrupted")
        return advice

    monkeypatch.setattr(apply, "advise", then_resume)
    assert registry.prune("p/", keep=KEEP).removed == []


def test_a_rebuild_does_not_make_an_interrupted_run_a_loser(registry):
    trial(registry, "p/a", [1])
    trial(registry, "p/b", [2])
    trial(registry, "p/c", [3], "interrupted")
    disk.lose_catalog(registry)
    registry.rebuild()
    registry.set_policy("p/", KEEP)
    plan = registry.prune("p/")
    assert (plan.removed, "waiting to resume: a, b, c." in plan.warnings[0]) == ([], True)
    for name in "cba":
        registry.start_run(f"p/{name}", resume=True).close()
    assert holding(registry, "p") == "ab"


def test_a_loser_that_is_resumed_is_told_why_it_starts_over(anywhere, project, caplog):
    for name, loss in zip("abc", (1, 2, 3), strict=True):
        trial(anywhere, f"{project}/{name}", [loss])
    anywhere.prune(f"{project}/", keep=KEEP)
    for name in ("c", "new"):
        with anywhere.start_run(f"{project}/{name}", resume=True) as run:
            assert run.restore({"w": torch.tensor(0)}) is None
    (warning,) = caplog.messages
    assert all(words in warning for words in ("starts over", "ranks 3 of 3", "undelete"))


def test_best_runs_needs_a_metric_and_a_project(registry):
    trial(registry, "a", [1])
    with pytest.raises(tk.InvalidInputError, match="Add best="):
        tk.Keep(last=1, best_runs=1)
    for call in (registry.set_policy, registry.prune, registry.start_run):
        with pytest.raises(tk.InvalidInputError, match="Give this policy to default/"):
            call("a", keep=KEEP)


def attached(registry, run):
    return [(each.name, each.step) for each in registry.attachments(run)]


def test_the_last_samples_of_each_name_stay_and_those_of_kept_checkpoints(anywhere, project):
    keep = tk.Keep(last=1, best="loss:min", samples_last=2)
    with anywhere.start_run(f"{project}/a", keep=keep) as run:
        run.log_samples("once", {"x": torch.ones(1)}, step=0)
        for step, loss in enumerate([3, 1, 2, 2, 2, 2, 2]):
            run.save(state(step), step=step, metrics={"loss": loss})
            run.log_samples("masks", {"x": torch.full((2, 2), step)}, step=step)
    assert attached(anywhere, run) == [("once", 0), ("masks", 1), ("masks", 5), ("masks", 6)]
    assert [each.checkpoint.step for each in anywhere.trash(run) if each.attachment] == [4]


def test_samples_last_alone_is_previewed_and_undone_and_keeps_every_checkpoint(registry, cli):
    with registry.start_run("a") as run:
        for step in range(4):
            run.save(state(step), step=10 + step)
            run.log_samples("masks", {"x": torch.full((2, 2), step)}, step=step)
    first, second, *_ = registry.attachments()
    registry.remove_attachment(first)
    shown = cli(registry, "prune", "--samples-last", 1, "--dry-run").out
    assert "remove 0 checkpoints and 2 attachments" in shown
    preview = registry.prune(keep=tk.Keep(samples_last=1), dry_run=True)
    assert preview.bytes_freed == sum(each.attachment.size for each in preview.attachments) > 0
    assert registry.prune(keep=tk.Keep(samples_last=1)) == preview
    assert (attached(registry, "a"), len(registry.checkpoints("a"))) == ([("masks", 3)], 4)
    with pytest.raises(tk.NotFoundError, match="holds nothing"):
        registry.undelete("a")
    registry.undelete(second)
    registry.gc(empty_trash=True)
    assert attached(registry, "a") == [("masks", 1), ("masks", 3)]
    with pytest.raises(tk.NotFoundError, match=r"An attachment .* removed .*by hand"):
        registry.attachment_path(first)
