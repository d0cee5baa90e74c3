"""A run with a bit of everything, and all that a user can see of one."""

import math
from contextlib import suppress

import h5py
import numpy as np

import tensorkeep as tk
from tests.faults.states import bits, state

CONFIG = {"lr": 0.1, "shape": (2, 3), "api_key": "hunter2"}
KEEP = tk.Keep(last=9, best="loss:min")


def eventful(registry, name, folder):
    """Saves 1, 2 and 3; then, in a second attempt that fails, goes back to 1 and saves 0."""
    with h5py.File(folder / "samples.h5", "w") as file:
        file["image"] = np.arange(6.0).reshape(3, 2)
    signature = tk.Signature(shape=(1, 3, 2, 2))
    with registry.start_run(name, config=CONFIG, keep=KEEP, signature=signature) as run:
        for step in range(300):
            run.log({"fast": step / 7, "odd": math.inf}, step=step)
        for step in (1, 2, 3):
            run.save(state(step), step=step, metrics={"loss": 1 / step})
        run.attach_samples(folder / "samples.h5", step=2)
    config = CONFIG | {"lr": 0.2}
    with suppress(OverflowError), registry.start_run(name, config=config, resume=True) as run:
        run.restore({"step": 0}, f"{name}@1")
        run.log({"fast": -1.0}, step=2)
        run.save(state(0), step=0, metrics={"loss": 5.0})
        raise OverflowError
    registry.pin(f"{name}@2")
    registry.record(f"{name}@3", {"accuracy": 0.9, "odd": math.nan})


def seen(registry, name):
    """Floats and records are given as text, in which NaN equals itself."""
    info, saved = registry.run(name), registry.checkpoints(name)
    attached = registry.attachments(name)
    return {
        "run": repr(vars(info) | {"mlflow_run_id": None, "id": None}),
        "attempts": registry.attempts(name),
        "checkpoints": [repr(vars(each)) for each in saved],
        "states": [bits(registry.load(each)) for each in saved],
        "configs": [registry.config(each) for each in saved],
        "results": [repr(vars(r)) for each in saved for r in registry.evaluations(each)],
        "points": [
            [each.tobytes() for each in vars(registry.series(name, metric, abandoned=old)).values()]
            for metric in info.metrics
            for old in (False, True)
        ],
        "attachments": [(a, registry.attachment_path(a).read_bytes()) for a in attached],
        "policy": registry.policies(name).get(info.ref),
    }
