"""Turning what training code logs into floats, without waiting for a GPU."""

import sys
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import InvalidInputError
from tensorkeep.refs import check_metric_name


class Pending:
    """A value that is still on its way from a CUDA device. `float` waits for it."""

    def __init__(self, tensor: Any) -> None:
        cuda = sys.modules["torch"].cuda
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrived = cuda.current_stream(tensor.device).record_event()

    def ready(self) -> bool:
        return bool(self._arrived.query())

    def __float__(self) -> float:
        self._arrived.synchronize()
        return float(self._copy.item())


Values = dict[str, float | Pending]


def _value(name: str, value: Any) -> float | Pending:
    try:
        if getattr(value, "is_cuda", False) and value.numel() == 1 and not value.is_complex():
            return Pending(value.detach())
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    shape = f" of shape {tuple(value.shape)}" if getattr(value, "shape", ()) else ""
    raise InvalidInputError(
        f"The metric {name!r} is a {type(value).__name__}{shape}. "
        "Give one real number, as a Python or NumPy scalar or a one-element tensor."
    )


def gather(metrics: Mapping[str, Any]) -> Values:
    """Check the names and values. A value on a GPU becomes a `Pending`, so that nothing waits."""
    if not isinstance(metrics, Mapping):
        raise InvalidInputError(
            f"Metrics are a dict such as {{'loss': 0.43}}; got a {type(metrics).__name__}."
        )
    return {
        check_metric_name(name): value if type(value) is float else _value(name, value)
        for name, value in metrics.items()
    }


def as_floats(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Like `gather`, but wait for the values that are on a GPU."""
    return {
        name: float(value) for name, value in gather({} if metrics is None else metrics).items()
    }
