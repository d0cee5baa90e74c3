"""Keeping jobs, leases and locks alive for as long as this process works under them."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tensorkeep.catalog import holds
from tensorkeep.errors import TensorkeepError
from tensorkeep.settings import lifetime
from tensorkeep.store.layout import new_id
from tensorkeep.vault.vault import Vault

log = logging.getLogger("tensorkeep")


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` on a thread at that interval while the block runs."""
    stop = threading.Event()

    def loop() -> None:
        while not stop.wait(seconds):
            try:
                action()
            except TensorkeepError as error:
                log.debug("A renewal failed and will be tried again: %s", error)

    # No thread starts while the interpreter exits; what it would renew is then short-lived.
    thread = threading.Thread(target=loop, name="tensorkeep-renewal", daemon=True)
    with suppress(RuntimeError):
        thread.start()
    try:
        yield
    finally:
        stop.set()
        # A renewal still under way would find the hold released, and might take it again.
        if thread.is_alive():
            thread.join()


@contextmanager
def renewed(vault: Vault, hold_id: str) -> Iterator[None]:
    def renew() -> None:
        with vault.database.write() as tx:
            holds.renew(tx, hold_id)

    with repeating(renew, lifetime() / 4):
        yield


@contextmanager
def held(vault: Vault, hold_id: str) -> Iterator[None]:
    """Renew a hold that was just added, and drop it afterwards."""
    process = os.getpid()
    try:
        with renewed(vault, hold_id):
            yield
    finally:
        if os.getpid() == process:
            release(vault, hold_id)


def release(vault: Vault, hold_id: str) -> None:
    try:
        with vault.database.write() as tx:
            holds.drop(tx, [hold_id])
    except TensorkeepError as error:
        log.debug("A hold was not released and will expire: %s", error)


@contextmanager
def locked(vault: Vault, name: str) -> Iterator[str | None]:
    """Try the registry-wide lock of that name. Yields its hold's id, or None if it is taken."""
    vault.open()
    hold_id = new_id()
    with vault.database.gate() as tx:
        won = holds.lock(tx, hold_id, name)
    if not won:
        yield None
        return
    with held(vault, hold_id):
        yield hold_id
