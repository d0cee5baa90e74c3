"""Reading blobs. Every block is checked, and a blob that has moved is looked up again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain, zip_longest

from tensorkeep.catalog import blobs, marks
from tensorkeep.errors import CorruptError, TensorkeepError
from tensorkeep.repository.repository import Repository
from tensorkeep.settings import cpus
from tensorkeep.store import delta, layout
from tensorkeep.store.base import Download, MissingFileError, Store
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import BLOCK, RAW, Blob, Block, Checksum, Wanted
from tensorkeep.store.threads import share

_OPEN_PACKS = 64
_REMOTE_THREADS = 16
_IN_CACHE = 256 << 10
"""This much is checked before it leaves the core's cache. Many cores would queue for the GIL."""


class DamagedBlobError(CorruptError):
    """This copy of a blob could not be read. It may only have been moved."""

    def __init__(self, blob: Blob, cause: object) -> None:
        super().__init__(str(cause))
        self.blob = blob


_BlockRead = tuple[Blob, int, memoryview]
"""The arguments of `BlobReader.read`."""
_Keep = Callable[[Iterable[Wanted]], None] | None
"""Takes each block once it is checked, while the other threads wait for their replies."""


class BlobReader(ExitStack):
    """Reads given copies of blobs. Their packs stay open, and so readable, until it is closed."""

    def __init__(self, store: Store, located: Mapping[str, Blob]) -> None:
        """`located` must have the base of every delta that is read."""
        super().__init__()
        self._store = store
        self._stride = BLOCK if store.remote or cpus() > 4 else _IN_CACHE
        self.located = located
        self._files: dict[str, Download] = {}
        self._blocks: dict[Blob, list[tuple[int, Block]]] = {}

    def prepare(self, blob: Blob) -> None:
        """Open the packs that the blob needs. Unlike `read`, this is not thread-safe."""
        if blob in self._blocks:
            return
        if blob.base:
            self.prepare(self.located[blob.base])
        if blob.pack not in self._files:
            try:
                self._files[blob.pack] = self.enter_context(closing(self._store.open(blob.pack)))
            except CorruptError as error:
                raise DamagedBlobError(blob, error) from error
        self._blocks[blob] = list(blob.blocks())

    @property
    def full(self) -> bool:
        return len(self._files) >= _OPEN_PACKS

    def read(self, blob: Blob, index: int, into: memoryview) -> tuple[Block, memoryview]:
        """Decode and check one block. Returns it as it is stored, too."""
        offset, block = self._blocks[blob][index]
        stored = into if block.codec == RAW else memoryview(bytearray(block.length))
        if block.codec != RAW and blob.base:
            self.read(self.located[blob.base], index, into)
        file, found = self._files[blob.pack], Checksum()
        try:
            if block.codec == RAW:
                for start in range(0, len(into), self._stride):
                    file.read_into(offset + start, part := into[start : start + self._stride])
                    found.update(part)
            else:
                file.read_into(offset, stored)
                delta.decode(stored, block.codec, into)
                found.update(into)
        except CorruptError as error:
            raise DamagedBlobError(blob, error) from error
        if found.intdigest() != block.checksum:
            raise DamagedBlobError(blob, f"a block of {blob.pack} fails its checksum")
        return block, stored

    def blocks(self, blob: Blob) -> Iterator[tuple[Block, memoryview, memoryview]]:
        """Each block with its stored and its decoded bytes, valid until the next is drawn."""
        self.prepare(blob)
        buffer = memoryview(bytearray(min(blob.size, BLOCK)))
        for index, start in enumerate(range(0, blob.size, BLOCK)):
            decoded = buffer[: blob.size - start]
            yield *self.read(blob, index, decoded), decoded


def read_located(
    store: Store, located: Mapping[str, Blob], wanted: Iterable[Wanted], keep: _Keep = None
) -> None:
    threads = _REMOTE_THREADS if store.remote else min(max(cpus(), 4), 16)
    rest = sorted(wanted, key=lambda each: located[each.blob][2:4], reverse=True)
    while rest:
        with BlobReader(store, located) as reader:
            by_pack: dict[str, list[_BlockRead]] = defaultdict(list)
            while rest and not reader.full:
                blob_id, start, into = rest.pop()
                reader.prepare(blob := located[blob_id])
                for offset in range(0, len(into), BLOCK):
                    index = (start + offset) // BLOCK
                    by_pack[blob.pack].append((blob, index, into[offset : offset + BLOCK]))

            def work(drawn: Iterator[_BlockRead], reader: BlobReader = reader) -> None:
                for blob, index, into in drawn:
                    reader.read(blob, index, into)
                    if keep:
                        keep([Wanted(blob.id, index * BLOCK, into)])

            # Taking the packs in turn keeps each one's readahead going, for a cold cache.
            tasks = filter(None, chain.from_iterable(zip_longest(*by_pack.values())))
            share(work, tasks, threads)


def read_blobs(repo: Repository, wanted: Sequence[Wanted], keep: _Keep = None) -> None:
    """Fill each `Wanted` from the store, and start again if a blob has moved meanwhile."""
    ids = {each.blob for each in wanted}
    located = repo.query(lambda tx: blobs.locate(tx, ids))
    while True:
        if not ids <= located.keys():
            raise CorruptError("the catalog has no record of some of its tensors")
        try:
            return read_located(repo.store, located, wanted, keep)
        except DamagedBlobError as error:
            located = repo.query(lambda tx: blobs.locate(tx, ids))
            if located.get(error.blob.id) == error.blob:
                repo.check_vouched()
                note_damage(repo, error.blob)
                raise


def note_damage(repo: Repository, blob: Blob) -> bool:
    """Flag a blob, so that the next save writes it again. False if it has moved meanwhile."""
    with suppress(TensorkeepError), repo.database.gate() as tx:
        return blobs.set_damaged(tx, blob, True)
    return True


def read_manifest(store: Store, checkpoint_id: str) -> Manifest:
    return Manifest.from_bytes(store.get(layout.manifest(checkpoint_id)), checkpoint_id)


def committed_manifest(repo: Repository, checkpoint_id: str) -> Manifest:
    """Like `read_manifest`, also for a checkpoint that a copy has only just committed."""
    with suppress(MissingFileError):
        return read_manifest(repo.store, checkpoint_id)
    if owed := repo.query(marks.owed_manifests).get(checkpoint_id):
        return Manifest.from_bytes(owed, checkpoint_id)
    return read_manifest(repo.store, checkpoint_id)
