"""Whether the holder of a hold, or the owner of a run, is still there.

A row lasts until `expires` by the database's clock. On the holder's own host it also lasts until a
deadline by the monotonic clock, so that a wall clock which jumps ahead ends nothing. The column
`process` holds `DEADLINE@PROCESS`; the first release wrote the process alone.
"""

import time
from typing import Any

from tensorkeep.catalog.database import Tx
from tensorkeep.settings import has_exited, lifetime, process_table


def term(tx: Tx) -> dict[str, Any]:
    """The values of `process` and `expires` that keep a row alive for one more lifetime."""
    deadline = time.monotonic() + lifetime()
    return {"process": f"{deadline}@{tx.actor.process}", "expires": tx.now + lifetime()}


def is_live(tx: Tx, row: Any) -> bool:
    deadline, _, process = row.process.rpartition("@")
    host, _, pid = process.rpartition(":")
    if pid and has_exited(process):
        return False
    here = bool(deadline and host) and host == process_table()
    return row.expires > tx.now or (here and time.monotonic() < float(deadline))
