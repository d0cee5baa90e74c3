"""Run with an earlier tensorkeep, from the folder given, against the server at $TENSORKEEP_URL."""

import math
import sys
from pathlib import Path

import torch

import tensorkeep as tk
from tensorkeep.cli.main import app


def build():
    return torch.nn.Linear(2, 1, bias=False)


def score(model, device):
    return {"sum": model.weight.sum()}


def error_of(call, *arguments):
    try:
        call(*arguments)
    except tk.TensorkeepError as error:
        return error


def main():
    registry = tk.Registry()
    (run,) = registry.runs()
    assert (run.ref, run.status, run.config) == ("p/run", "interrupted", {"sizes": (1, 2)})
    assert [each.config for each in registry.attempts(run)] == [run.config]
    found = registry.checkpoints(run)
    assert [(each.step, each.pinned, each.size) for each in found] == [(1, True, 8), (2, False, 8)]
    assert registry.get("p/run@best:loss:min") == found[0]
    assert registry.history(run, "loss") == [(0, 0.5), (1, 0.25), (2, math.inf)]
    assert registry.policies() == {"p/run": tk.Keep(last=9)}
    assert [each.checkpoint.step for each in registry.trash()] == [0]
    assert [each.action for each in registry.audit()] == ["policy", "pin", "remove"]
    assert [each.checkpoints for each in registry.usage()] == [2, 2, 2]
    assert registry.status() == tk.Status([], None, 0)
    (attachment,) = registry.attachments()
    assert tk.Samples(registry.attachment_path(attachment))[1] == {"label": 7}

    state, model = registry.load("p/run@1"), build()
    assert (state["model"]["module.weight"].tolist(), state["epoch"]) == ([[1, 0.5]], 1)
    assert registry.weights("p/run")["weight"].tolist() == [[2, 0.5]]
    with registry.lease("p/run@1") as leased:
        assert registry.load_into(model, leased) == ([], [])
        during = registry.explain(run).kept[0].reasons
    assert model.weight.tolist() == [[1, 0.5]]
    assert len(during) == len(registry.explain(run).kept[0].reasons) + 1

    assert registry.record(leased, {"gap": -math.inf}).metrics == {"loss": 0.25, "gap": -math.inf}
    watch = "eval p/run --watch --model __main__:build --fn __main__:score"
    assert not app(watch.split(), standalone_mode=False)
    assert {each.name: (each.status, each.metrics) for each in registry.evaluations(leased)} == {
        "record": ("done", {"gap": -math.inf}),
        "__main__:score": ("done", {"sum": 1.5}),
    }

    error = error_of(registry.get, "p/run@99")
    assert type(error) is tk.NotFoundError and "99" in str(error), error
    error = error_of(tk.Registry(token="unknown").runs)
    assert type(error) is tk.InvalidInputError and "token" in str(error), error

    ours = [module for name, module in sys.modules.items() if name.startswith("tensorkeep")]
    assert all(Path(module.__file__).is_relative_to(sys.argv[1]) for module in ours), tk.__file__


if __name__ == "__main__":
    main()
