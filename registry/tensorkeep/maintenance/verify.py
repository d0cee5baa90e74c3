"""Reading everything back, to find damage before someone needs the bytes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter

from blake3 import blake3

from tensorkeep.catalog import blobs, checkpoints, marks
from tensorkeep.errors import ConflictError, CorruptError, TensorkeepError, UnavailableError
from tensorkeep.records import Damage, VerifyReport
from tensorkeep.repository.blob_reader import BlobReader, committed_manifest
from tensorkeep.repository.repository import Repository
from tensorkeep.settings import cpus
from tensorkeep.store import layout
from tensorkeep.store.base import Store
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import Blob, read_index
from tensorkeep.store.threads import share
from tensorkeep.tasks import Progress
from tensorkeep.weights.entries import path_text, tensor_paths


def fault(store: Store, blob: Blob, located: Mapping[str, Blob]) -> str | None:
    """What is wrong with this copy of a blob, by its xxh3 checksums and its BLAKE3."""
    digest = blake3()
    try:
        with BlobReader(store, located) as reader:
            for _, _, data in reader.blocks(blob):
                digest.update(data)
    except CorruptError as error:
        return str(error)
    return None if digest.hexdigest() == blob.id else f"a blob in {blob.pack} has another hash"


class _Check:
    """One verification. `faults` has what is wrong with each damaged blob, by id."""

    def __init__(self, repo: Repository) -> None:
        self.repo = repo
        self.faults: dict[str, str] = {}
        self.seen: set[str] = set()
        self.problems: list[str] = []

    def pack(self, name: str) -> None:
        """Check a pack's blobs and its index, and record the findings in the catalog."""
        repo = self.repo
        held = [blob.id for blob in repo.query(lambda tx: blobs.in_pack(tx, name))]
        self.seen.update(held)
        checked = self.blobs(held)
        try:
            read_index(repo.store, name)
            problem = None
        except CorruptError as error:
            problem = str(error)
        bad = any(blob.id in self.faults for blob in checked)
        # A read-only registry is checked all the same, though nothing can be recorded.
        with suppress(ConflictError, UnavailableError), repo.database.gate() as tx:
            blobs.set_verified(tx, name, bad_index=problem is not None and not bad)
            flagged = blobs.damaged(tx, held)
            for blob in checked:
                if (blob.id in self.faults) != (blob.id in flagged):
                    blobs.set_damaged(tx, blob, blob.id in self.faults)
        if problem and not bad and repo.query(lambda tx: blobs.pack_use(tx, [name])):
            self.problems.append(
                f"{problem}; its tensors are whole, and `tensorkeep gc` rewrites it"
            )

    def blobs(self, ids: list[str]) -> list[Blob]:
        """Check blobs, again if they move meanwhile. Returns the copies that were checked."""
        located = self.repo.query(lambda tx: blobs.locate(tx, ids))
        found: dict[str, str] = {}

        def work(drawn: Iterator[Blob]) -> None:
            for blob in drawn:
                if cause := fault(self.repo.store, blob, located):
                    found[blob.id] = cause

        checked = {each: located[each] for each in ids if each in located}
        share(work, checked.values(), min(cpus(), 8))
        again = self.repo.query(lambda tx: blobs.locate(tx, found))
        moved = [
            each
            for each in found
            if any(again.get(i) != located[i] for i in (each, located[each].base) if i)
        ]
        self.faults.update({each: cause for each, cause in found.items() if each not in moved})
        stayed = [blob for blob in checked.values() if blob.id not in moved]
        return stayed + (self.blobs(moved) if moved else [])

    def checkpoint(self, checkpoint_id: str, file: str | None) -> Damage | None:
        """Check a manifest, and look its blobs up in `faults`. Attached samples have a `file`."""
        ids: set[str] = set()
        try:
            manifest, cause = committed_manifest(self.repo, checkpoint_id), None
            ids = {blob.id for blob in manifest.blobs}
        except (CorruptError, ConflictError) as error:
            manifest, cause = None, str(error)
        row, present = self.repo.query(
            lambda tx: (checkpoints.by_id(tx, checkpoint_id), blobs.find(tx, ids))
        )
        if row is None or row.checkpoint.trashed:
            return None
        tensors: list[str] = []
        if manifest:
            causes = dict.fromkeys(ids - present.keys(), "the catalog has no record of a blob")
            causes |= {each: self.faults[each] for each in ids & self.faults.keys()}
            tensors, cause = _damaged_tensors(manifest, causes, slimmed=row.checkpoint.slimmed)
        if cause and file:
            run = f"{row.checkpoint.project}/{row.checkpoint.run}"
            self.problems.append(f"the samples {file!r} of {run} are damaged: {cause}")
        return Damage(row.checkpoint, tensors, cause) if cause and not file else None

    def marks(self) -> None:
        """Write again the marks that the store has lost; a rebuild would need them."""
        owed = self.repo.query(marks.every)
        present = {name for name, _ in self.repo.store.list(layout.MARKS)}
        if lost := [mark for mark in owed if mark.name not in present]:
            try:
                with self.repo.change() as tx:
                    lost = list(set(lost) & set(marks.every(tx)))
                for mark in lost:
                    self.repo.store.put(mark.name, b"")
            except TensorkeepError as error:
                self.problems.append(f"{len(lost)} commit markers are missing: {error}")


def _damaged_tensors(
    manifest: Manifest, causes: dict[str, str], *, slimmed: bool
) -> tuple[list[str], str | None]:
    """The names of the tensors that lie in damaged blobs, and the first cause."""
    bad = {
        number: causes[blob.id]
        for number, blob in enumerate(manifest.blobs)
        if blob.id in causes and not (slimmed and blob.optimizer)
    }
    if not bad:
        return [], None
    names = [
        path_text(where)
        for where, index in tensor_paths(manifest.tree)
        if any(piece.blob in bad for piece in manifest.tensors[index].pieces)
    ]
    return names, next(iter(bad.values()))


def verify(
    repo: Repository, *, fraction: float = 1, progress: Progress | None = None
) -> VerifyReport:
    """Check that fraction of the stored bytes, starting with those checked longest ago."""
    check = _Check(repo)
    try:
        repo.check_vouched()
    except ConflictError as error:
        # The catalog is outdated or another store's, so sound checkpoints would look damaged.
        return VerifyReport(0, [], [str(error)])
    except CorruptError as error:
        check.problems.append(str(error))
    packs = sorted(repo.query(blobs.pack_use), key=lambda pack: pack.verified)
    total, done = int(sum(pack.size for pack in packs) * fraction), 0
    for pack in packs:
        if done >= max(total, 1):
            break
        try:
            check.pack(pack.name)
            done += pack.size
        except UnavailableError as error:
            # A bad sector must not hide the rest, nor use up the share of every scheduled pass.
            check.problems.append(f"{pack.name} was not checked: {error}")
        if progress:
            progress(min(done, total), total)
    # Also check the blobs flagged earlier and, in a full pass, those that have moved meanwhile.
    rest = blobs.damaged if fraction < 1 else blobs.all_ids
    check.blobs(list(repo.query(rest) - check.seen))
    files = repo.query(checkpoints.all_ids)
    ids: Iterable[str] = files
    if fraction < 1:
        holding = repo.query(lambda tx: checkpoints.holding(tx, check.seen | check.faults.keys()))
        ids = holding & files.keys()
    else:
        check.marks()
    damaged = [damage for each in ids if (damage := check.checkpoint(each, files[each]))]
    damaged.sort(key=attrgetter("checkpoint.project", "checkpoint.run", "checkpoint.created"))
    return VerifyReport(done, damaged, check.problems)
