"""What the store alone says: which checkpoints exist, in what state, and where their blobs lie."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from tensorkeep.catalog import marks
from tensorkeep.errors import CorruptError
from tensorkeep.maintenance.verify import fault
from tensorkeep.repository.blob_reader import read_manifest
from tensorkeep.store import layout, tombstones
from tensorkeep.store.base import Store
from tensorkeep.store.layout import Mark
from tensorkeep.store.manifest import BlobRef, Manifest
from tensorkeep.store.packs import Blob, Pack, read_index
from tensorkeep.store.run_record import RunRecord


@dataclass
class History:
    """What a checkpoint's marks add up to."""

    marks: list[Mark] = field(default_factory=list)
    rank: int | None = None
    generation: int = 0
    pinned: bool = False
    trashed: bool = False
    trashed_in: int = 0
    slimmed: bool = False
    shed: bool = False
    freed: bool = False

    def add(self, mark: Mark) -> None:
        self.marks.append(mark)
        event, _, rank = mark.event.partition("-")
        match event:
            case marks.SAVED:
                self.rank, self.generation = int(rank or mark.generation), mark.generation
            case marks.PINNED | marks.UNPINNED:
                self.pinned = event == marks.PINNED
            case marks.TRASHED:
                self.trashed, self.trashed_in = True, mark.generation
            case marks.SLIMMED:
                self.slimmed = True
            case marks.RETURNED:
                self.trashed = False
            case marks.UNDELETED:
                self.trashed, self.slimmed = False, self.shed
            case marks.SHED:
                self.slimmed = self.shed = True
            case marks.FREED:
                self.freed = True

    def needs(self, manifest: Manifest) -> list[BlobRef]:
        return [blob for blob in manifest.blobs if not (blob.optimizer and self.shed)]


@dataclass(frozen=True)
class Findings:
    """What a scan of the store found."""

    histories: dict[str, History]
    manifests: list[Manifest]
    """Those with a commit marker and no tombstone, in commit order."""
    packs: dict[str, Pack]
    chosen: list[Blob]
    """The copies that the manifests are to use. Bases come first."""
    ours: set[str]
    """Packs, used or not, that are certainly this registry's and no unmarked manifest's."""
    problems: list[str]
    records: dict[Mark, RunRecord]
    """The last of each run that has no tombstone."""

    @property
    def leftovers(self) -> list[str]:
        """The files of freed checkpoints that a killed `gc` did not get to unlink."""
        names = []
        for checkpoint_id, history in self.histories.items():
            if history.freed and (old := [m.name for m in history.marks if m.event != marks.FREED]):
                names += [layout.manifest(checkpoint_id), *old]
        return names


def scan(store: Store, remembered: Collection[Blob], skip: Collection[str]) -> Findings:
    """Read the store. `skip` names packs, and jobs, whose files may be unlinked at any moment.

    `remembered` has the catalog's blobs, which stand in for a pack's index that is damaged.
    """
    histories: dict[str, History] = defaultdict(History)
    found, problems = stored_marks(store)
    for mark in sorted(found):
        histories[mark.checkpoint].add(mark)
    manifests, records = [], {}
    for checkpoint_id, history in sorted(histories.items(), key=lambda item: item[1].generation):
        if history.rank is not None and not history.freed:
            try:
                manifests.append(read_manifest(store, checkpoint_id))
            except CorruptError as error:
                problems.append(f"checkpoint {checkpoint_id} cannot be recovered: {error}")
        elif (mark := history.marks[-1]).event == marks.RUN and not history.freed:
            try:
                records[mark] = RunRecord.from_bytes(store.get(mark.name))
            except CorruptError as error:
                problems.append(f"a run's name and tags cannot be recovered: {mark.name}: {error}")
    listed = (name for name, _ in store.list(layout.MANIFESTS) if name.endswith(".json"))
    unmarked = set(map(layout.job_of, listed)) - histories.keys()
    if unmarked and not any(mark.generation and mark.event != marks.RUN for mark in found):
        problems.append(
            f"{store.url} has manifests but no commit markers. If it is a copy, copy "
            f"{layout.MARKS} too: its files are empty, and some tools leave such files out"
        )
    copies = _Copies(store, remembered, skip)
    chosen = copies.choose({b.id for each in manifests for b in histories[each.id].needs(each)})
    needed = {blob.id for blob in chosen}
    ours = {
        name
        for name, pack in copies.packs.items()
        if (job := layout.job_of(name)) in histories
        or (job not in unmarked and any(blob.id in needed for blob in pack.blobs))
    }
    problems += copies.unreadable
    return Findings(dict(histories), manifests, copies.packs, chosen, ours, problems, records)


def stored_marks(store: Store) -> tuple[set[Mark], list[str]]:
    """The marks, with the generation 0 for tombstones from lists; and the lists' problems."""
    # The marks first: one that is folded meanwhile is in a list before it is deleted.
    found = {*filter(None, (layout.parse_mark(name) for name, _ in store.list(layout.MARKS)))}
    folded, problems = tombstones.read_all(store)
    return found | {Mark(each, 0, marks.FREED) for each in folded}, problems


class _Copies:
    """Every copy of every blob, from the packs' own indexes and from what a catalog remembers."""

    def __init__(self, store: Store, remembered: Collection[Blob], skip: Collection[str]) -> None:
        self._store = store
        self.packs: dict[str, Pack] = {}
        self.unreadable: list[str] = []
        for name, size in store.list(layout.PACKS):
            job = layout.job_of(name)
            if job and name.endswith(".pack") and name not in skip and job not in skip:
                try:
                    self.packs[name] = read_index(store, name)
                except CorruptError as error:
                    self.unreadable.append(str(error))
                    self.packs[name] = Pack(name, size, [b for b in remembered if b.pack == name])
        self._copies: dict[str, list[Blob]] = defaultdict(list)
        indexed = [blob for pack in self.packs.values() for blob in pack.blobs]
        indexed.sort(key=lambda blob: blob.base is not None)
        for blob in dict.fromkeys([*remembered, *indexed]):
            if blob.pack in self.packs:
                self._copies[blob.id].append(blob)

    def _choose(self, blob_id: str, *, raw: bool) -> Mapping[str, Blob]:
        """A copy of the blob, with that of its base, by id. Among several, the first sound one."""
        options = []
        for blob in self._copies.get(blob_id, ()):
            if blob.base is None:
                options.append({blob_id: blob})
            elif not raw and (base := self._choose(blob.base, raw=True)):
                options.append({**base, blob_id: blob})
        if len(options) < 2:
            return options[0] if options else {}
        sound = (each for each in options if fault(self._store, each[blob_id], each) is None)
        return next(sound, options[0])

    def choose(self, needed: Iterable[str]) -> list[Blob]:
        """One copy of each blob that has any, and a raw one of each base. Bases come first."""
        chosen: dict[str, Blob] = {}
        bases: dict[str, Blob] = {}
        for blob_id in needed:
            for each in self._choose(blob_id, raw=False).values():
                (chosen if each.id == blob_id else bases)[each.id] = each
        return sorted((chosen | bases).values(), key=lambda blob: blob.base is not None)
