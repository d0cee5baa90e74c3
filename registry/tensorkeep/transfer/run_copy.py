"""Bringing one run up to date in another registry."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.names import Followed
from tensorkeep.errors import (
    ConflictError,
    CorruptError,
    InvalidInputError,
    NotFoundError,
    TensorkeepError,
)
from tensorkeep.portable import (
    MAX_CHUNKS,
    ChunkName,
    Inventory,
    PortableCheckpoint,
    PortableRun,
    Whereabouts,
)
from tensorkeep.refs import Target, parse_run
from tensorkeep.tasks import check_abandoned
from tensorkeep.transfer.checkpoint_copy import GoneError, copy_checkpoint
from tensorkeep.transfer.tally import Tally

T = TypeVar("T")


@dataclass(frozen=True)
class Route:
    """What the runs of one copy have in common."""

    source: Backend
    to: Backend
    tally: Tally
    only: str | None
    """The id of the one checkpoint to copy."""
    watch: bool
    may_pin: bool

    def fail(self, what: str, error: TensorkeepError) -> None:
        """The error is raised at the end, which for a watch may be days away."""
        self.tally.failures[what] = error
        if self.watch:
            self.tally.warn(str(error))


def by_name(run: Followed, ask: Callable[[Target], T]) -> T:
    """Ask about a run by its name; and again if it was renamed, since another may have answered."""
    while True:
        name = run.name
        try:
            answer = ask(name)
        except NotFoundError:
            if run.look() == name:
                raise
        else:
            if run.look() == name:
                return answer


class RunCopy:
    """Each `update` compares the two sides, and moves what is missing.

    The run's record goes first, then its points, then its checkpoints from the oldest on. The
    status goes last, so that a watcher in the target does not take the run for complete too early.
    """

    def __init__(self, route: Route, run: Target, key: str) -> None:
        self._route, self._tally = route, route.tally
        self._own, self._run = Followed(route.source.runs, run, key), run
        """Its names in the source and in the target. Either side may rename it."""
        self._source, self._to = route.source.copies, route.to.copies
        self._open: PortableRun | None = None
        """The record that was sent last, until the run has ended in the target."""
        self._sending = threading.Lock()
        self._related = False
        self._copied = 0
        """The fingerprint of the inventory that the target is up to date with."""
        self._results: dict[str, int] = {}
        self._spared: list[str] | None = None

    def heartbeat(self) -> None:
        """Keep the run from counting as lost in the target. Any thread may call."""
        with self._sending:
            if self._open:
                with suppress(ConflictError, NotFoundError):  # Renamed there: `update` follows it.
                    self._send_run(self._open)

    def update(self, expected: int) -> None:
        """`expected` is what the tally's total has counted for the run so far."""
        while True:
            ours = by_name(self._own, self._source.inventory)
            if _fingerprint(ours) == self._copied or not self._locate(ours):
                return
            try:
                self._update(ours, expected)
                if not self._renamed_there(ours):
                    break
            except (InvalidInputError, NotFoundError):
                if not self._renamed_there(ours):
                    raise
            # Some requests may have reached a run that took over the name, which ignored them.
            self._results, self._spared, self._open = {}, None, None
        self._copied = _fingerprint(ours)
        self._tally.runs.add(self._run)

    def _whereabouts(self, ours: Inventory) -> Whereabouts:
        ids = [each.id for each in ours.checkpoints if not each.trashed][-1000:]
        with suppress(NotFoundError):  # The target is yet to be created.
            return self._to.locate(self._own.name, [each.key for each in ours.run.attempts] + ids)
        return Whereabouts()

    def _renamed_there(self, ours: Inventory) -> bool:
        return self._whereabouts(ours).name not in (None, str(self._run))

    def _locate(self, ours: Inventory) -> bool:
        """Find its name in the target. False if it was removed there, and has nothing new."""
        ids = [each.id for each in ours.checkpoints if not each.trashed]
        own, found = self._own.name, self._whereabouts(ours)
        with self._sending:
            self._run = parse_run(found.name) if found.name else own
        if found.removed:
            trashed = self._route.to.retention.trash(self._run) if found.name else []
            if {*ids} <= {each.checkpoint.id for each in trashed}.union(self._to.freed(ids)):
                self._tally.removed.update(ids)
                self._tally.warn(f"{own} was removed in the target, so it is left out.")
                return False
        elif self._run != own:
            self._tally.warn(f"{own} is called {self._run} in the target, and keeps that name.")
        return True

    def _update(self, ours: Inventory, expected: int) -> None:
        self._introduce(ours)
        theirs = self._to.inventory(self._run)
        attempts = [{each.key for each in side.run.attempts} for side in (ours, theirs)]
        if not set.intersection(*attempts) and self._renamed_there(ours):
            return
        self._send_points(ours, theirs)
        missing = self._missing(ours, theirs)
        self._tally.advance(total=sum(each.size for each in missing) - expected)
        self._send_checkpoints(missing, ours, theirs)
        if self._route.watch:
            self._apply_policy(ours, theirs)
        if ours.run.status != "running":
            with self._sending:
                self._to.end_run(self._run, ours.run)
                self._open = None

    def _send_run(self, record: PortableRun) -> None:
        self._to.receive_run(self._run, record, self._route.source.label, self._related)

    def _introduce(self, ours: Inventory) -> None:
        with self._sending:
            try:
                self._send_run(ours.run)
            except ConflictError:
                if self._related or not self._shares_a_checkpoint(ours):
                    raise
                self._related = True
                self._send_run(ours.run)
            self._open = ours.run

    def _shares_a_checkpoint(self, ours: Inventory) -> bool:
        """After a rebuild, which loses the attempts, only this tells that the two are one run."""
        try:
            theirs = [each.id for each in self._to.inventory(self._run).checkpoints]
        except (ConflictError, NotFoundError):
            return False
        own = [each.id for each in ours.checkpoints]
        return bool({*own} & {*theirs} or self._source.freed(theirs) or self._to.freed(own))

    def _send_points(self, ours: Inventory, theirs: Inventory) -> None:
        had = {(each.metric, each.segment): each for each in theirs.extents}
        segments = {segment.key for segment in theirs.run.segments}
        names, count = [], 0
        for extent in ours.extents:
            known = had.get((extent.metric, extent.segment))
            first, points = (known.last_chunk, known.points) if known else (0, 0)
            if extent.segment not in segments:
                self._tally.warn(
                    f"Some points of {self._run} were left out, as it was resumed in the target "
                    "before they were logged."
                )
            elif extent.points > points:
                numbers = range(first, extent.last_chunk + 1)
                names += [ChunkName(extent.metric, extent.segment, n) for n in numbers]
                count += extent.points - points
        for start in range(0, len(names), MAX_CHUNKS):
            check_abandoned()
            read = partial(self._source.chunks, names=names[start : start + MAX_CHUNKS])
            self._to.receive_chunks(self._run, by_name(self._own, read))
        self._tally.points += count

    def _missing(self, ours: Inventory, theirs: Inventory) -> list[PortableCheckpoint]:
        """Those to copy. The others are counted, and get their new pins and results."""
        tally, known = self._tally, {each.id: each for each in theirs.checkpoints}
        wanted = [c for c in ours.checkpoints if not c.trashed and self._route.only in (None, c.id)]
        for each in wanted:
            if own := known.get(each.id):
                (tally.removed if own.trashed else tally.present).add(each.id)
                self._send_results(each, own)
        absent = {each.id for each in wanted} - known.keys() - tally.failures.keys()
        if unasked := absent - tally.removed:
            tally.removed.update(self._to.freed(list(unasked)))
        return [each for each in wanted if each.id in absent and each.id not in tally.removed]

    def _allowed(self, copy: PortableCheckpoint, *, pinned_there: bool) -> PortableCheckpoint:
        """A pin that is left out is a failure: the target's policy may remove its checkpoint."""
        if copy.pinned and not (self._route.may_pin or pinned_there):
            refusal = InvalidInputError(
                f"The pins of {self._run} were not copied, since the token may not pin. Its "
                "checkpoints were. Copy it again with a token of the scope manage, before its "
                "policy removes them there."
            )
            self._route.fail(f"pins of {self._run}", refusal)
        return replace(copy, pinned=copy.pinned and self._route.may_pin)

    def _send_results(self, ours: PortableCheckpoint, theirs: PortableCheckpoint) -> None:
        if theirs.trashed:
            return
        ours = self._allowed(ours, pinned_there=theirs.pinned)
        told, known = (_fingerprint((each.pinned, each.results)) for each in (ours, theirs))
        if (ours.pinned or ours.results) and told not in (known, self._results.get(ours.id)):
            self._to.receive_results(self._run, ours)
            self._results[ours.id] = told

    def _send_checkpoints(
        self, missing: list[PortableCheckpoint], ours: Inventory, theirs: Inventory
    ) -> None:
        """Each goes with a base: the last one before it that the target has."""
        there, wanted = {c.id for c in theirs.checkpoints}, {c.id for c in missing}
        base = None
        for each in ours.checkpoints:
            if each.id in wanted:
                addressed = replace(each, attempt=theirs.run.attempts[-1].key)
                self._send_checkpoint(addressed, None if each.is_attachment else base)
            if not each.is_attachment and (each.id in there or each.id in self._tally.copied):
                base = each.id

    def _send_checkpoint(self, copy: PortableCheckpoint, base: str | None) -> None:
        route, tally, end = self._route, self._tally, self._tally.done + copy.size

        def moved(count: int) -> None:
            tally.moved += count
            tally.advance(min(count, end - tally.done))

        check_abandoned()
        try:
            copy = self._allowed(copy, pinned_there=False)
            checkpoint = copy_checkpoint(
                route.source, route.to, (self._own.name, self._run), copy, base, moved
            )
        except GoneError:
            tally.warn(f"Checkpoints of {self._run} were removed before their turn to be copied.")
            return
        except (ConflictError, CorruptError) as error:
            route.fail(copy.id, error)
            return
        finally:
            tally.advance(end - tally.done)
        if checkpoint is None:
            tally.present.add(copy.id)
        elif copy.is_attachment:
            tally.attachments.add(copy.id)
        else:
            tally.copied[copy.id] = checkpoint
            if tally.arrived:
                tally.arrived(checkpoint)
            if copy.registered and not copy.pinned:
                tally.warn(
                    f"{checkpoint} may be a model version in the source's MLflow, which does not "
                    "protect its copy. Pin or promote it there."
                )

    def _apply_policy(self, ours: Inventory, theirs: Inventory) -> None:
        """What the source holds stays: it may be leased there, or be waiting for its score."""
        whole_there = {each.id for each in theirs.checkpoints if not each.slimmed}
        spared = [
            each.id
            for each in ours.checkpoints
            if not (each.trashed or (each.slimmed and each.id in whole_there))
        ]
        if spared != self._spared:
            for warning in self._to.apply_policy(self._run, spared):
                self._tally.warn(warning)
            self._spared = spared


def _fingerprint(value: object) -> int:
    """By its text, since NaN differs from itself."""
    return hash(repr(value))
