import math
import time
from queue import SimpleQueue

import pytest
import torch

import tensorkeep as tk
from tensorkeep.catalog import tokens
from tensorkeep.repository import commits
from tests.support import repo_of


@pytest.fixture
def filled(any_registry):
    with any_registry.start_run("r", project="p", keep=tk.Keep(last=9, best="loss:min")) as run:
        for step, loss in [(1200, math.nan), (1300, 0.5), (900, 0.7), (1300, 0.5), (100, None)]:
            metrics = {} if loss is None else {"loss": loss, "mAP@0.5:0.95": loss}
            run.save({"w": torch.ones(1)}, step=step, metrics=metrics)
    return any_registry


def test_every_form(filled):
    saved = filled.checkpoints("p/r")
    assert [each.step for each in saved] == [1200, 1300, 900, 1300, 100]
    positions = {
        "p/r": 4,
        "p/r@latest": 4,
        "p/r@1200": 0,
        "p/r@1300": 3,
        "p/r@best": 1,
        "p/r@best:loss:max": 2,
        "p/r@best:mAP@0.5:0.95:min": 1,
        saved[2].ref: 2,
        saved[3]: 3,
    }
    assert {ref: saved.index(filled.get(ref)) for ref in positions} == positions


def test_each_failure_says_what_to_do(filled):
    filled.start_run("bare").close()
    other = filled.get("p/r").id
    for ref, kind, text in [
        ("p/r@1250", tk.NotFoundError, "nearest are 1200 and 1300; `tensorkeep ls p/r`"),
        ("p/rr", tk.NotFoundError, "Did you mean p/r"),
        ("r@best", tk.NotFoundError, r"No run default/r\. Did you mean p/r\?"),
        ("q/bare", tk.NotFoundError, r"Did you mean bare\?"),
        ("p/r@best:los:min", tk.NotFoundError, "Metrics seen: loss, mAP"),
        ("p/r@best:loss", tk.InvalidInputError, "loss:min"),
        ("p/r@newest", tk.InvalidInputError, "The forms are"),
        ("p/", tk.InvalidInputError, "is a project"),
        (12, tk.InvalidInputError, "not a reference"),
        ("bare", tk.NotFoundError, "has no checkpoint"),
        ("bare@best", tk.InvalidInputError, "bare@best:val_loss:min"),
        (f"bare@id:{other}", tk.NotFoundError, "No checkpoint with id"),
    ]:
        with pytest.raises(kind, match=text):
            filled.get(ref)


def test_other_projects_are_not_suggested_where_a_bound_token_may_be_asking(filled):
    with repo_of(filled).database.write() as tx:
        tokens.create(tx, "ci", "read", "q")
    with pytest.raises(tk.NotFoundError, match=r"No run q/r\. `tensorkeep runs`"):
        filled.get("q/r")


def test_recorded_results_count_for_best(filled):
    filled.record("p/r@900", {"eval/accuracy": torch.tensor(0.5)})
    filled.record("p/r@1200", {"eval/accuracy": 0.25})
    best = filled.get("p/r@best:eval/accuracy:max")
    assert (best.step, best.metrics["eval/accuracy"], best.metrics["loss"]) == (900, 0.5, 0.7)


def test_a_step_may_be_a_whole_float(registry):
    with registry.start_run("r") as run:
        for step in (1000.0, torch.tensor(2000.0)):
            run.save({"w": torch.ones(1)}, step=step, metrics={"loss": 1})
        for step in (0.5, math.nan, math.inf, "3", torch.ones(2)):
            with pytest.raises(tk.InvalidInputError, match="whole number"):
                run.log({"loss": 1}, step=step)
    assert [repr(each.step) for each in registry.checkpoints("r")] == ["1000", "2000"]


def restored_by_another_run(registry):
    with registry.start_run("other") as other:
        return other.restore({"step": 0}, "r").step


@pytest.mark.parametrize(
    "look",
    [
        lambda registry: registry.get("r@best:loss:min").step,
        lambda registry: registry.load("r")["step"],
        lambda registry: registry.get("r@1").step,
        lambda registry: registry.checkpoints("r")[-1].step,
        lambda registry: registry.runs()[0].checkpoints - 1,
        restored_by_another_run,
        lambda registry: tk.Registry(registry.url).record("r", {"score": 1}).step,
    ],
)
def test_a_process_sees_the_save_that_it_has_in_flight(registry, monkeypatch, look):
    commit = commits.commit
    with registry.start_run("r") as run:
        run.save({"step": 0}, step=0, metrics={"loss": 2}).result()
        monkeypatch.setattr(commits, "commit", lambda *how: time.sleep(0.3) or commit(*how))
        run.save({"step": 1}, step=1, metrics={"loss": 1})
        assert look(registry) == 1


def test_the_callback_of_a_save_may_look_at_its_run(registry):
    seen = SimpleQueue()
    with registry.start_run("r") as run:
        run.save({"step": 0}, step=0).add_done_callback(lambda _: seen.put(registry.get("r").step))
        assert seen.get(timeout=60) == 0
