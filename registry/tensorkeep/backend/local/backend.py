"""The topics of the local backend, put together over one repository and its mirror."""

import weakref
from dataclasses import dataclass
from typing import Literal

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.local.admin import LocalAdmin
from tensorkeep.backend.local.bytes import LocalBytes
from tensorkeep.backend.local.checkpoints import LocalCheckpoints
from tensorkeep.backend.local.copies import LocalCopies
from tensorkeep.backend.local.holds import LocalHolds
from tensorkeep.backend.local.retention import LocalRetention
from tensorkeep.backend.local.runs import LocalRuns
from tensorkeep.backend.local.upkeep import LocalUpkeep
from tensorkeep.maintenance.prune.routine import RoutinePruning
from tensorkeep.repository.repository import Repository
from tensorkeep.settings import Actor, is_server, only_directly
from tensorkeep.tracking import exit_flush
from tensorkeep.tracking.mirror import Mirror


@dataclass(frozen=True)
class LocalBackend(Backend):
    repo: Repository
    mirror: Mirror
    pruning: RoutinePruning

    def acting_as(self, actor: Actor) -> "LocalBackend":
        """For a server's client."""
        repo = self.repo.acting_as(actor)
        return _assemble(repo, self.mirror, self.pruning.through(repo))


def open_local(
    url: str, store: str | None = None, mlflow: str | Literal[False] | None = None
) -> LocalBackend:
    if is_server(url):
        raise only_directly(url)
    repo = Repository(url, store)
    mirror = Mirror(repo, mlflow)
    # Weakly, since a cycle would keep the mirror's worker until the cycle collector runs.
    repo.on_messages = weakref.WeakMethod(mirror.wake)
    backend = _assemble(repo, mirror, RoutinePruning(repo, lambda ids: mirror.registered(ids)))
    weakref.finalize(backend, exit_flush.start, url).atexit = False
    return backend


def _assemble(repo: Repository, mirror: Mirror, pruning: RoutinePruning) -> LocalBackend:
    shared = repo, mirror, pruning
    return LocalBackend(
        repo.location.label,
        LocalRuns(*shared),
        LocalCheckpoints(*shared),
        LocalBytes(*shared),
        LocalHolds(*shared),
        LocalRetention(*shared),
        LocalCopies(*shared),
        LocalUpkeep(*shared),
        LocalAdmin(*shared),
        *shared,
    )
