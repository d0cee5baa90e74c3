"""Objects that give and take their state, random generators among them."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class Stateful(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object] | None


def stateful(value: Any) -> Stateful | None:
    if isinstance(value, torch.Generator):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if not isinstance(value, type) and callable(getattr(value, "state_dict", None)):
        return Stateful(value.state_dict, getattr(value, "load_state_dict", None))
    return None


class RandomState:
    """The global generators of Python, NumPy and torch. Put one in the state to resume exactly."""

    def state_dict(self) -> dict[str, Any]:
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
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        kind, key, *position = state["numpy"]
        np.random.set_state((kind, key.numpy().astype(np.uint32), *position))
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(state["mps"])
