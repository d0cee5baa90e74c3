"""The warning that a folder registry is being written from two hosts."""

import logging
import socket
import time

from tensorkeep.catalog import runs
from tensorkeep.catalog.database import Tx

log = logging.getLogger("tensorkeep")

_SECONDS_BETWEEN_LOOKS = 1.0
_warned: set[str] = set()


class OtherHosts:
    """Looks for other hosts' live runs as this process writes, and warns once for a registry."""

    def __init__(self, folder: str) -> None:
        self._folder, self._next_look = folder, 0.0

    def look(self, tx: Tx) -> None:
        if self._folder in _warned or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        here = socket.gethostname()
        if found := runs.live_elsewhere(tx, here):
            _warned.add(self._folder)
            log.warning(
                "The host %s has the live run %s in %s, and this process writes there from %s. "
                "Writes from two hosts can damage a folder registry's catalog. Run `tensorkeep "
                "serve` on one host, and give the others its URL and a token.",
                *found,
                self._folder,
                here,
            )
