"""Looking at CUDA events from any thread, without disturbing the training."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

_RELAXED = 2


@cache
def _exchange_capture_mode() -> Callable[[Any], object]:
    try:
        return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except OSError:  # ROCm, which torch also calls CUDA.
        return lambda _: None


class Arrival(NamedTuple):
    """The end of the work that a stream had queued. `device` is a `torch.device`."""

    event: Any
    device: Any

    def has_come(self) -> bool:
        with self._aside():
            return bool(self.event.query())

    def wait(self) -> None:
        with self._aside():
            if not self.event.query():
                self.event.synchronize()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """A new thread would make a context on GPU 0, and spoil another's capture of a graph."""
        index, mode = self.device.index, ctypes.c_int(_RELAXED)
        with sys.modules["torch"].cuda.device(-1 if index is None else index):
            _exchange_capture_mode()(ctypes.byref(mode))
            try:
                yield
            finally:
                _exchange_capture_mode()(ctypes.byref(mode))
