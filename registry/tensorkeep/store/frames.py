"""Blobs on their way to a server: each is its hash, its size, and then its bytes.

If the size's top bit is set, the hash of a base of the same size follows. Each block then comes as
its codec, its length, and its difference from that block of the base.
"""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from io import BufferedIOBase

from tensorkeep.errors import CorruptError, InvalidInputError
from tensorkeep.store import delta
from tensorkeep.store.draft import Content
from tensorkeep.store.packs import BLOCK, RAW
from tensorkeep.store.writer import MAX_BLOBS, Outgoing

_HEADER = struct.Struct("<32sQ")
_HAS_BASE = 1 << 63
_CODED = struct.Struct("<BI")
_GATHERED = 1 << 20


def length(blobs: Iterable[Outgoing]) -> int:
    """That of frames without bases."""
    return sum(_HEADER.size + blob.content.size for blob in blobs)


def encode(blobs: Iterable[Outgoing], bases: Collection[str] = ()) -> Iterator[bytes | memoryview]:
    """The frames in parts, with small ones gathered, since each part costs a system call.

    A blob goes as a delta if its base is among `bases`.
    """
    held = bytearray()
    for blob in blobs:
        for part in _frame(blob, bases):
            if len(held) + len(part) > _GATHERED and held:
                yield bytes(held)
                held.clear()
            if len(part) > _GATHERED:
                yield part
            else:
                held += part
    yield bytes(held)


def _frame(blob: Outgoing, bases: Collection[str]) -> Iterator[bytes | memoryview]:
    name, content, base = bytes.fromhex(blob.id), blob.content, blob.content.base
    if not (base and base.id and base.id in bases):
        yield _HEADER.pack(name, content.size)
        yield from (block for _, block in blob.blocks())
        return
    yield _HEADER.pack(name, content.size | _HAS_BASE) + bytes.fromhex(base.id)
    readable = _while_readable(base)
    for _, block in blob.blocks():
        old = next(readable, None)
        codec, coded = delta.encode(block, old, content.width) if old else (RAW, block)
        yield _CODED.pack(codec, len(coded))
        yield coded


def _while_readable(base: Content) -> Iterator[memoryview]:
    """Nothing holds a base, and damage to it is no reason to fail."""
    with suppress(CorruptError):
        yield from base.blocks()


def headers(body: BufferedIOBase) -> Iterator[tuple[str, int, str | None]]:
    """Each blob's id, size and base. Its `blocks` or `deltas` must be drawn before the next."""
    seen: set[str] = set()
    while header := body.read(_HEADER.size):
        if len(header) < _HEADER.size:
            raise _cut_short()
        digest, size = _HEADER.unpack(header)
        if digest.hex() in seen or len(seen) == MAX_BLOBS:
            raise InvalidInputError(f"A pack holds up to {MAX_BLOBS:,} blobs, and each only once.")
        seen.add(digest.hex())
        base = _read(body, len(digest)).hex() if size & _HAS_BASE else None
        yield digest.hex(), size & ~_HAS_BASE, base


def blocks(body: BufferedIOBase, size: int, buffer: memoryview) -> Iterator[memoryview]:
    for start in range(0, size, BLOCK):
        block = buffer[: size - start]
        if body.readinto(block) < len(block):
            raise _cut_short()
        yield block


def deltas(
    body: BufferedIOBase,
    size: int,
    buffer: memoryview,
    read_base: Callable[[int, memoryview], object],
) -> Iterator[memoryview]:
    """The blocks of a blob with a base, decoded. CorruptError if one cannot be."""
    for number, start in enumerate(range(0, size, BLOCK)):
        block = buffer[: size - start]
        codec, count = _CODED.unpack(_read(body, _CODED.size))
        if count > len(block) or (codec == RAW and count < len(block)):
            raise CorruptError("a block has the wrong length")
        if codec == RAW:
            yield from blocks(body, count, block)
        else:
            read_base(number, block)
            delta.decode(memoryview(_read(body, count)), codec, block)
            yield block


def _read(body: BufferedIOBase, size: int) -> bytes:
    if len(data := body.read(size)) < size:
        raise _cut_short()
    return data


def _cut_short() -> InvalidInputError:
    return InvalidInputError("The upload ends in the middle of a blob, so nothing was stored.")
