import math

import pytest
import torch

import tensorkeep as tk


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


def test_recorded_results_count_for_best(filled):
    filled.record("p/r@900", {"eval/accuracy": torch.tensor(0.5)})
    filled.record("p/r@1200", {"eval/accuracy": 0.25})
    best = filled.get("p/r@best:eval/accuracy:max")
    assert (best.step, best.metrics["eval/accuracy"], best.metrics["loss"]) == (900, 0.5, 0.7)
