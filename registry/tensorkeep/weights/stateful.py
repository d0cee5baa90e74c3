"""Objects that save and load their own state: those with a `state_dict`, and random generators."""

import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch


class Stateful(NamedTuple):
    """How to get an object's state and put one back. `put` is None if the object cannot load."""

    get: Callable[[], Any]
    put: Callable[[Any], object] | None


def stateful(value: Any) -> Stateful | None:
    """The object's ways to save and load its state, or None if it is a plain value."""
    if isinstance(value, torch.Generator):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    # Ask a mapping's class, since a Munch or the like looks attributes up among its items.
    holder = type(value) if isinstance(value, Mapping) else value
    if not isinstance(value, type) and callable(getattr(holder, "state_dict", None)):
        return Stateful(value.state_dict, getattr(value, "load_state_dict", None))
    return None


class RandomState:
    """The global random generators, as an object that can be saved and restored.

    Put one in the state, and a resumed run draws the numbers that it would have drawn without the
    interruption. It covers `random`, `numpy.random` and torch on the CPU, CUDA and MPS. It takes no
    arguments and holds nothing itself. A generator of your own, such as a `torch.Generator`, goes
    into the state as a separate entry.

    In a distributed run each rank gets its own generators back. A rank that did not take part in
    the save keeps those that it has.

    Example:
        state = {"model": model, "optimizer": optimizer, "random": tk.RandomState()}
        with registry.start_run("detector", resume=True) as run:
            run.restore(state)
            ...
            run.save(state, step=100)
    """

    def state_dict(self) -> dict[str, Any]:
        """Read the state of the generators, without advancing them.

        Returns:
            The entries `"python"`, `"numpy"` and `"torch"`; also `"cuda"`, with a state for each
            GPU, if this process has initialized CUDA, and `"mps"` if MPS is available.
        """
        version, words, gauss = random.getstate()
        kind, key, *position = np.random.get_state()
        # As tensors, so that an exported file opens with torch.load's `weights_only`.
        state: dict[str, Any] = {
            "python": (version, torch.tensor(words, device="cpu"), gauss),
            "numpy": (kind, torch.from_numpy(np.asarray(key, np.int64)), *position),
            "torch": torch.get_rng_state(),
        }
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
        if torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators to a saved state. `Run.restore` calls this.

        Args:
            state: A result of `state_dict`. States of devices that this machine lacks are ignored,
                and a device for which none was saved keeps its own.
        """
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        kind, key, *position = state["numpy"]
        np.random.set_state((kind, key.numpy().astype(np.uint32), *position))
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.init()  # Or an earlier `manual_seed`, which waits for that, would win.
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(state["mps"])
