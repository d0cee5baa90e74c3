"""The part of a rebuild that gives runs the names, tags and state that their records have."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkeep.catalog import finished_runs, marks, messages, run_records, run_trash, runs
from tensorkeep.catalog.checkpoints import Row
from tensorkeep.catalog.database import Tx
from tensorkeep.maintenance.rebuild.scan import Findings
from tensorkeep.refs import Target
from tensorkeep.store.layout import Mark
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.run_record import RunRecord


@dataclass
class RecordedRuns:
    """Call `rename` before the checkpoints are put in, and `finish` after."""

    tx: Tx
    found: Findings
    _homes: dict[str, Target] = field(default_factory=dict)
    _taken: dict[Mark, RunRecord] = field(default_factory=dict)
    """The records that are newer than what the catalog has."""

    def rename(self, before: Mapping[str, Row]) -> None:
        """Bring the runs that the catalog has, which may be an old backup, under their names."""
        tx, moves = self.tx, {}
        self._free_the_buried()
        for mark, record in self.found.records.items():
            name, run = Target(record.project, record.name), runs.by_key(tx, mark.checkpoint)
            if run and run_records.recorded_in(tx, run.id) >= mark.generation:
                name = run.target
            else:
                self._taken[mark] = record
                own = next((before[each] for each in record.checkpoints if each in before), None)
                run = run or (own and runs.by_id(tx, own.run_id))
                if run and run.target != name:
                    moves[run.id] = name
            self._homes.update(dict.fromkeys(record.checkpoints, name))
        # In two steps, since two runs may have swapped their names.
        for run_id, name in moves.items():
            run_records.set_name(tx, runs.by_id(tx, run_id), Target(name.project, f"@{run_id}"))
        for run_id, name in moves.items():
            free = runs.free_name(tx, name, bare=True, taken=())
            run_records.set_name(tx, runs.by_id(tx, run_id), Target(name.project, free))

    def _free_the_buried(self) -> None:
        for run in runs.find(self.tx, None, with_trash=True):
            history = self.found.histories.get(run.key)
            if history and history.freed and not run_trash.holds_checkpoints(self.tx, run):
                run_trash.free(self.tx, run)

    def home_of(self, manifest: Manifest) -> Target:
        return self._homes.get(manifest.id) or Target(manifest.label.project, manifest.label.run)

    def finish(self) -> None:
        tx = self.tx
        for mark, record in self._taken.items():
            run = runs.by_key(tx, mark.checkpoint) or runs.by_id(
                tx,
                finished_runs.find_or_create(tx, Target(record.project, record.name), {}, tx.now),
            )
            trashed = record.removed_in is not None
            runs.update(
                tx,
                run.id,
                key=mark.checkpoint,
                former=record.former or None,
                annotations=record.annotations,
                removed_in=record.removed_in,
                recorded_in=mark.generation,
                removed=tx.now if trashed else None,
            )
            messages.leave(tx, run.id, "described")
            if trashed != (run.removed is not None):
                messages.leave(tx, run.id, "removed" if trashed else "undeleted")
        for run_id, key in run_records.recorded(tx):
            # The store's records are listed first, so that the new one replaces them.
            history = self.found.histories.get(key)
            marks.insert(tx, history.marks if history else (), written=True)
            run_records.publish(tx, run_id)
