"""Turning what training code logs into floats with flat names, without waiting for a GPU."""

import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tensorkeep.cuda_events import Arrival
from tensorkeep.errors import InvalidInputError
from tensorkeep.refs import check_metric_name

MAX_VECTOR = 1000
MAX_DEPTH = 32
_NOT_A_NUMBER = (AttributeError, TypeError, ValueError, RuntimeError, OverflowError)
_GPU_FAULTS = ("CUDA error", "CUDA out of memory", "HIP error", "HIP out of memory")


class _Transfer:
    """One copy of a whole tensor from a CUDA device."""

    def __init__(self, tensor: Any) -> None:
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized() and cuda.is_current_stream_capturing():
            raise InvalidInputError(
                "A tensor has no value while a CUDA graph is being captured. Log it after each "
                "replay instead."
            )
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        self._arrived = Arrival(cuda.current_stream(tensor.device).record_event(), tensor.device)
        self._numbers: list[float] = []

    def ready(self) -> bool:
        return bool(self._numbers) or self._arrived.has_come()

    def numbers(self) -> list[float]:
        if not self._numbers:
            self._arrived.wait()
            copy = self._copy
            self._numbers = copy.tolist() if copy.numel() > 1 else [copy.item()]
        return self._numbers


class Pending(NamedTuple):
    """A value that is still on its way from a CUDA device. `float` waits for it."""

    transfer: _Transfer
    place: int

    def ready(self) -> bool:
        return self.transfer.ready()

    def __float__(self) -> float:
        return float(self.transfer.numbers()[self.place])


Values = dict[str, float | Pending]


def gather(metrics: Mapping[str, Any]) -> Values:
    """Flatten and check the metrics. A value on a GPU becomes a `Pending`, so nothing waits."""
    if type(metrics) is not dict and not isinstance(metrics, Mapping):
        raise InvalidInputError(
            f"Metrics are a dict such as {{'loss': 0.43}}; got a {type(metrics).__name__}."
        )
    values: Values = {}
    flat = True  # While it is, no name can be taken.
    for name, value in metrics.items():
        if type(value) is float and (flat or name not in values):
            values[check_metric_name(name)] = value
            continue
        flat = False
        if isinstance(value, Mapping):
            for path, leaf in leaves(name, value):
                _add(values, path, leaf)
        else:
            _add(values, check_metric_name(name), value)
    return values


def as_floats(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Like `gather`, but wait for the values that are on a GPU."""
    return {
        name: float(value) for name, value in gather({} if metrics is None else metrics).items()
    }


def leaves(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """All that is not a dict within `value`, under names such as `val/dice`."""
    check_metric_name(name)
    if not isinstance(value, Mapping):
        yield name, value
    elif depth == MAX_DEPTH:
        raise InvalidInputError(
            f"The metric {name!r:.60} is nested more than {MAX_DEPTH} levels deep, or contains "
            "itself. Give a flatter dict."
        )
    else:
        for key, inner in value.items():
            yield from leaves("/".join((name, _key(name, key))), inner, depth + 1)


def _key(name: str, key: Any) -> str:
    if isinstance(key, str) and key:
        return key
    with suppress(TypeError):
        return str(float(key) if isinstance(key, float) else operator.index(key))
    raise InvalidInputError(
        f"The metric {name!r} has the key {key!r:.80}. Use text, or a number such as a class's id."
    )


def _add(values: Values, name: str, value: Any) -> None:
    if (number := _number(value)) is None:
        for place, element in enumerate(_vector(name, value)):
            _put(values, check_metric_name("/".join((name, str(place)))), element)
    else:
        _put(values, name, number)


def _put(values: Values, name: str, number: float | Pending) -> None:
    if name in values:
        raise InvalidInputError(
            f"Two values would both be named {name!r}, since nested keys and a vector's places "
            "are joined with '/'. Rename one of them."
        )
    values[name] = number


def _on_gpu(value: Any) -> bool:
    return getattr(value, "is_cuda", False) and not value.is_complex()


def _is_gpu_fault(error: Exception) -> bool:
    """A fault of the GPU, which surfaces at its next use, says nothing about the value."""
    return str(error).startswith(_GPU_FAULTS)


@contextmanager
def _unless_unsuitable() -> Iterator[None]:
    try:
        yield
    except _NOT_A_NUMBER as error:
        if _is_gpu_fault(error):
            raise


def _number(value: Any) -> float | Pending | None:
    """None if the value is not one real number."""
    try:
        if math.prod(getattr(value, "shape", ())) == 1:
            if _on_gpu(value):
                return Pending(_Transfer(value), 0)
            number = value.item() if hasattr(value, "item") else value
            if not isinstance(number, str | bytes):
                return float(number)
    except _NOT_A_NUMBER as error:
        if _is_gpu_fault(error):
            raise
    return None


def _vector(name: str, value: Any) -> Sequence[float | Pending]:
    listed = isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
    shape: tuple[int, ...] = ()
    with suppress(*_NOT_A_NUMBER):
        shape = (len(value),) if listed else tuple(map(operator.index, value.shape))
    size = math.prod(shape)
    what = f"The metric {name!r} is a {type(value).__name__}" + (
        f" of shape {shape}" if shape else ""
    )
    if size > max(shape, default=1):
        raise InvalidInputError(
            f"{what}, not a vector. Reduce it, as with `.mean(0)`, or give its rows in a dict."
        )
    if size > MAX_VECTOR:
        raise InvalidInputError(
            f"{what}, and a vector may have {MAX_VECTOR:,} values. Log a summary such as its mean, "
            "or store it with `log_samples`."
        )
    with _unless_unsuitable():
        # A tensor made of others, such as a DTensor, may refuse `tolist`, and must do so now.
        if _on_gpu(value) and not hasattr(value, "__tensor_flatten__"):
            transfer = _Transfer(value.reshape(-1))
            return [Pending(transfer, place) for place in range(size)]
        items = value if listed else value.tolist()
        for _ in shape[1:]:
            items = [item for row in items for item in row]
        numbers = [item if type(item) is float else _number(item) for item in items]
        if shape and None not in numbers:
            return numbers  # type: ignore[return-value]
    raise InvalidInputError(
        f"{what}. Give one real number, a vector of them (a tensor, an array or a flat list), or a "
        "dict of those."
    )
