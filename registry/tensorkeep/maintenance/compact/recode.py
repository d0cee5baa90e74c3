"""Giving blobs another coding: as differences from a base, or raw again."""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from tensorkeep.catalog import blobs
from tensorkeep.maintenance import gc
from tensorkeep.maintenance.repack import pin_located, swap_in
from tensorkeep.records import CompactReport
from tensorkeep.repository.blob_reader import BlobReader
from tensorkeep.repository.job import open_job
from tensorkeep.repository.repository import Repository
from tensorkeep.settings import cpus
from tensorkeep.store import delta
from tensorkeep.store.packs import PACK_SIZE, RAW, Blob, Block, Pack, PackWriter, checksum
from tensorkeep.store.threads import share

LEAST_BYTES, _LEAST_SHARE = 5 << 10, 0.03
"""What the first block must save to be worth slower reads, an index entry and a page of padding."""

_Blocks = Iterator[tuple[Block, bytes | memoryview]]


class DeltaBase(NamedTuple):
    """The blob that another is to become a delta from, and how to code and pack that delta."""

    base: str
    width: int
    """Bytes per element."""
    optimizer: bool


class _Copy(NamedTuple):
    """The new copy of a blob, to be written."""

    blocks: _Blocks
    base: str | None = None
    optimizer: bool = False


def to_deltas(repo: Repository, pairs: Mapping[str, DeltaBase]) -> CompactReport:
    """Code each blob against its base, where that pays."""

    def recode(reader: BlobReader, blob: Blob) -> _Copy | None:
        base_id, width, optimizer = pairs[blob.id]
        base = reader.located.get(base_id)
        if blob.base or base is None or base.base:
            return None
        blocks = _differences(reader, blob, base, width)
        first = next(blocks)
        whole = next(blob.blocks())[1].length
        pays = whole - first[0].length >= max(LEAST_BYTES, whole * _LEAST_SHARE)
        return _Copy(chain([first], blocks), base_id, optimizer) if pays else None

    return _replace(repo, pairs, [pair.base for pair in pairs.values()], recode)


def _differences(reader: BlobReader, blob: Blob, base: Blob, width: int) -> _Blocks:
    both = zip(reader.blocks(blob), reader.blocks(base), strict=True)
    for (block, _, data), (_, _, other) in both:
        codec, coded = delta.encode(data, other, width)
        if codec != RAW:
            # The raw copy is about to go, so first check that the delta decodes to the same bytes.
            delta.decode(memoryview(coded), codec, other)
            if checksum(other) != block.checksum:
                codec, coded = RAW, data
        yield Block(codec, len(coded), block.checksum), coded


def to_raw(repo: Repository, ids: Collection[str]) -> CompactReport:
    def recode(reader: BlobReader, blob: Blob) -> _Copy:
        decoded = reader.blocks(blob)
        return _Copy((Block(RAW, len(data), block.checksum), data) for block, _, data in decoded)

    return _replace(repo, ids, [], recode)


def _replace(
    repo: Repository,
    ids: Collection[str],
    bases: Collection[str],
    recode: Callable[[BlobReader, Blob], _Copy | None],
) -> CompactReport:
    """Give blobs new copies in one job, and free the old."""
    if not ids:
        return CompactReport(0, 0)
    packs: list[Pack] = []

    def write(drawn: Iterator[Blob]) -> None:
        writers: dict[bool, PackWriter] = {}
        for blob in drawn:
            with BlobReader(repo.store, located) as reader:
                if copy := recode(reader, blob):
                    if copy.optimizer not in writers:
                        writers[copy.optimizer] = job.new_pack()
                    writers[copy.optimizer].add(blob.id, blob.size, copy.blocks, copy.base)
                    if writers[copy.optimizer].size >= PACK_SIZE:
                        packs.append(writers.pop(copy.optimizer).finish())
        packs.extend([writer.finish() for writer in writers.values()])

    with open_job(repo, "compaction") as job:
        located = pin_located(job, lambda tx: [*ids, *bases])
        taken = repo.query(lambda tx: blobs.bases(tx, ids))
        todo = [located[each] for each in ids if each in located and each not in taken]
        share(write, todo, min(cpus(), 8))
        swapped = swap_in(job, located, packs)
    old = [located[blob.id] for blob in swapped]
    touched = {blob.pack for blob in old} | {located[blob.base].pack for blob in old if blob.base}
    use = repo.query(lambda tx: blobs.pack_use(tx, touched | {pack.name for pack in packs}))
    _, freed = gc.rewrite(repo, [pack for pack in use if pack.dead])
    return CompactReport(len(swapped), freed - sum(pack.size for pack in packs))
