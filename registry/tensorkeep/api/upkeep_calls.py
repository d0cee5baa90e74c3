"""The calls of `Registry` that look after it as a whole."""

from __future__ import annotations

from collections.abc import Callable

from tensorkeep import records
from tensorkeep.api.base import Calls
from tensorkeep.signals import postponed
from tensorkeep.tasks import aside_with_progress


class UpkeepCalls(Calls):
    def usage(self) -> list[records.Usage]:
        """Measure the space that checkpoints take.

        Returns:
            A row for the whole registry first, then each project followed by its runs.
        """
        return self._backend.upkeep.usage()

    def status(self) -> records.Status:
        """See how the registry's upkeep stands.

        Returns:
            The last scheduled pass, MLflow's backlog, and the runs whose retention is off.
        """
        return self._backend.upkeep.status()

    def permissions(self) -> records.Permissions:
        """Find out what this connection may do, without trying it.

        Returns:
            The scope and the project of a server's token. A direct connection may do everything.
        """
        return self._backend.admin.permissions()

    def gc(self, *, empty_trash: bool = False) -> records.GcReport:
        """Free what has had its time in the trash, and what killed jobs left.

        It is safe beside running jobs.

        Args:
            empty_trash: Free all of the trash now. That cannot be undone.

        Returns:
            What was freed, and any files in the store that the catalog does not know.

        Raises:
            ConflictError: The catalog and the store disagree, so nothing was deleted.
        """
        return self._backend.upkeep.gc(empty_trash)

    def compact(self) -> records.CompactReport:
        """Store older checkpoints as lossless differences from later ones.

        They then take less space, and longer to load. It is safe beside running jobs.

        Returns:
            How many tensors were stored anew, and the bytes that this freed.

        Raises:
            ConflictError: The catalog and the store disagree, so nothing was changed.
        """
        return self._backend.upkeep.compact()

    @postponed()
    def verify(self, *, progress: Callable[[int, int], None] | None = None) -> records.VerifyReport:
        """Read every stored byte and check it.

        Args:
            progress: Called now and then with the bytes done and the bytes in all.

        Returns:
            A report, which is `ok` or names each damaged checkpoint. Damage is not raised.
        """
        return aside_with_progress(self._backend.upkeep.verify, progress)

    def rebuild(self) -> records.RebuildReport:
        """Recover from the store a catalog that was lost, or restored from an old backup.

        Retention is then off for each run until `set_policy` turns it on.

        Returns:
            What the catalog holds now, and the kinds of facts that only the lost one held.

        Raises:
            NotFoundError: There is no store to rebuild from.
            ConflictError: The store is another registry's, or it changed meanwhile.
        """
        return self._backend.upkeep.rebuild()
