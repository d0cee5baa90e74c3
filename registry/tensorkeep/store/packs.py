"""Blobs, the blocks they are cut into, and the packs that hold them.

A pack is its blobs' blocks end to end, a JSON index, and a trailer: the index's length and xxh3,
then the magic bytes. Zeros may fill a gap so that a large blob starts on a page.
"""

import json
import struct
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from tensorkeep.errors import CorruptError
from tensorkeep.store.base import PAGE, MissingFileError, Store

BLOCK = 4 << 20
RAW = 0
SEAL = 8
PACK_SIZE = 256 << 20
"""A pack is closed once it passes this, which bounds the cost of rewriting one."""

_ALIGNED = 1 << 20
_BLOCK = struct.Struct("<BIQ")
_TRAILER = struct.Struct("<QQ8s")
_MAGIC = b"TKPACK01"

checksum = xxh3_64_intdigest
Checksum = xxh3_64
"""The same, of bytes that come in parts."""


def seal(block: memoryview) -> bytes:
    """The checksum, SEAL bytes long, that follows a block in the cache and in a server's reply."""
    return checksum(block).to_bytes(SEAL, "little")


class Block(NamedTuple):
    codec: int
    length: int
    """The number of bytes that it takes in the pack."""
    checksum: int
    """The xxh3 of the decoded bytes."""


class Blob(NamedTuple):
    """Where a blob lies. With a `base`, its blocks may be differences from that blob's."""

    id: str
    size: int
    pack: str
    offset: int
    stored: int
    table: bytes
    base: str | None = None

    def blocks(self) -> Iterator[tuple[int, Block]]:
        """Each block, with its offset in the pack."""
        offset = self.offset
        for fields in _BLOCK.iter_unpack(self.table):
            yield offset, Block(*fields)
            offset += fields[1]


class Wanted(NamedTuple):
    """Whole blocks of a blob to read: `start` is a multiple of BLOCK."""

    blob: str
    start: int
    into: memoryview


def single_blocks(wanted: Iterable[Wanted]) -> list[Wanted]:
    return [
        Wanted(blob, start + offset, into[offset : offset + BLOCK])
        for blob, start, into in wanted
        for offset in range(0, len(into), BLOCK)
    ]


class Pack(NamedTuple):
    name: str
    size: int
    blobs: list[Blob]


class PackWriter:
    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self.size = 0
        self._upload = store.create(name)
        self._blobs: list[Blob] = []

    def add(
        self,
        blob_id: str,
        size: int,
        blocks: Iterable[tuple[Block, bytes | memoryview]],
        base: str | None = None,
    ) -> None:
        if size >= _ALIGNED and base is None and (gap := -self.size % PAGE):
            self._upload.write(bytes(gap))
            self.size += gap
        start, table = self.size, bytearray()
        for block, data in blocks:
            self._upload.write(data)
            self.size += len(data)
            table += _BLOCK.pack(*block)
        stored = self.size - start
        self._blobs.append(Blob(blob_id, size, self.name, start, stored, bytes(table), base))

    def finish(self) -> Pack:
        rows = [[b.id, b.size, b.offset, b.stored, b.table.hex(), b.base] for b in self._blobs]
        index = json.dumps(rows, separators=(",", ":")).encode()
        self._upload.write(index + _TRAILER.pack(len(index), checksum(index), _MAGIC))
        self._upload.finish()
        return Pack(self.name, self.size + len(index) + _TRAILER.size, self._blobs)

    def abort(self) -> None:
        self._upload.abort()


def read_index(store: Store, name: str) -> Pack:
    """Read a pack's own list of its blobs. Raises CorruptError if that is missing or damaged."""
    size = store.size(name)
    if size is None:
        raise MissingFileError(f"{name} is missing from {store.url}")
    damaged = CorruptError(f"the index of {name} in {store.url} is damaged")
    if size < _TRAILER.size:
        raise damaged
    with closing(store.open(name)) as file:
        trailer = bytearray(_TRAILER.size)
        file.read_into(size - _TRAILER.size, memoryview(trailer))
        length, expected, magic = _TRAILER.unpack(trailer)
        if magic != _MAGIC or not 0 < length <= size - _TRAILER.size:
            raise damaged
        index = bytearray(length)
        file.read_into(size - _TRAILER.size - length, memoryview(index))
    if checksum(index) != expected:
        raise damaged
    try:
        blobs = [
            Blob(blob_id, int(raw), name, int(offset), int(stored), bytes.fromhex(table), base)
            for blob_id, raw, offset, stored, table, base in json.loads(index)
        ]
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise damaged from None
    if any(len(blob.table) != -(-blob.size // BLOCK) * _BLOCK.size for blob in blobs):
        raise damaged
    return Pack(name, size, blobs)
