"""Pausing Python's cycle collector, which would search a large result's objects over and over."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_cycle_collection() -> Iterator[None]:
    # If another thread or the program has paused it, that one is to switch it on again.
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
