"""The base class of the local topics, such as `LocalRuns`: what they work on, and lookups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tensorkeep.backend.local.references import parse, resolve
from tensorkeep.catalog import runs
from tensorkeep.catalog.database import Tx
from tensorkeep.maintenance.prune.routine import RoutinePruning
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Reference, Target
from tensorkeep.repository.repository import Repository
from tensorkeep.tasks import Detached
from tensorkeep.tracking.mirror import Mirror

T = TypeVar("T")


@dataclass
class Topic(Detached):
    repo: Repository
    mirror: Mirror
    pruning: RoutinePruning

    def _within(
        self, target: Target | None, ask: Callable[[Tx], T], *, with_trash: bool = False
    ) -> T:
        """A query that raises NotFoundError if the target is a run that does not exist."""

        def checked(tx: Tx) -> T:
            if target and target.run:
                runs.get(tx, target, with_trash=with_trash)
            return ask(tx)

        return self.repo.query(checked)

    def _parse(self, ref: str) -> Reference:
        return parse(self.repo, self.mirror, ref)

    def _get(self, ref: str) -> Checkpoint:
        reference = self._parse(ref)
        return self.repo.query(lambda tx: resolve(tx, reference))
