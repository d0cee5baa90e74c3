"""Keeping track of a run that anyone may rename, for the jobs that go on for days."""

from tensorkeep.backend.interface import Runs
from tensorkeep.refs import Target


class Followed:
    """A run, by its `RunInfo.id`. Without one, as from an older server, it keeps its name."""

    def __init__(self, runs: Runs, name: Target, key: str | None = None) -> None:
        self._runs, self.name = runs, name
        self._key = runs.find(name)[0].id if key is None else key

    def look(self) -> Target:
        """Its name now. If the registry does not know the id, as after a rebuild, its last one."""
        self.name = (self._key and self._runs.name_of(self._key)) or self.name
        return self.name
