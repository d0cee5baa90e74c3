"""Lossless coding of a block as its difference from the same block of a base.

The bit patterns are subtracted as integers, so a value that moved a little leaves a small number.
Zigzag folds the sign into the lowest bit, which leaves the upper bytes mostly zero. Each byte
plane is then compressed alone, or kept as it is where that does not pay. The codec tag is the
width of an element in bytes. A coded block is the planes' lengths, then the planes.
"""

import struct

import zstandard

from tensorkeep.errors import CorruptError
from tensorkeep.store.packs import RAW

WIDTHS = (1, 2, 4, 8)
_SAMPLE = 32 << 10
_STRETCH = 512 << 10
"""The arithmetic takes this many bytes at a time, so that they stay in the processor's cache."""
# The planes are noise with a skewed histogram: only zstd's entropy coder helps, and a search
# for matches costs both time and size.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, target_length=0
)


def encode(data: memoryview, base: memoryview, width: int) -> tuple[int, bytes | memoryview]:
    """The codec tag and the bytes to store, which are never more than `data`."""
    import numpy as np  # Not at the top, where it would slow the start of every command.

    if len(data) % width:
        width = 1
    new, old = (np.frombuffer(each, f"<i{width}") for each in (data, base))
    split, step = np.empty((width, len(new)), np.uint8), _STRETCH // width
    for at in range(0, len(new), step):
        signed = new[at : at + step] - old[at : at + step]
        sign = signed >> (8 * width - 1)
        signed += signed
        signed ^= sign
        split[0, at : at + step] = signed
        for plane in split[1:]:
            signed >>= 8
            plane[at : at + step] = signed
    compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
    planes = [_squeeze(compressor, plane.data) for plane in split]
    coded = b"".join([struct.pack(f"<{width}I", *map(len, planes)), *planes])
    return (width, coded) if len(coded) < len(data) else (RAW, data)


def _squeeze(compressor: zstandard.ZstdCompressor, plane: memoryview) -> bytes | memoryview:
    middle = len(plane) // 2
    if middle > _SAMPLE and len(compressor.compress(plane[middle : middle + _SAMPLE])) >= _SAMPLE:
        return plane
    squeezed = compressor.compress(plane)
    return squeezed if len(squeezed) < len(plane) else plane


def decode(coded: memoryview, width: int, block: memoryview) -> None:
    """Turn `block`, which holds the base's bytes, into the original."""
    import numpy as np

    try:
        if width not in WIDTHS:
            raise ValueError(f"unknown codec {width}")
        count, offset = len(block) // width, 4 * width
        planes, decompressor = [], zstandard.ZstdDecompressor()
        for length in struct.unpack_from(f"<{width}I", coded):
            plane: bytes | memoryview = coded[offset : offset + length]
            if length != count:
                if zstandard.frame_content_size(plane) != count:
                    raise ValueError("a plane has the wrong size")
                plane = decompressor.decompress(plane)
            planes.append(np.frombuffer(plane, np.uint8, count))
            offset += length
        values, step = np.frombuffer(block, f"<u{width}"), _STRETCH // width
        for at in range(0, count, step):
            folded = planes[-1][at : at + step].astype(values.dtype)
            for lower in planes[-2::-1]:
                folded <<= 8
                folded |= lower[at : at + step]
            sign = folded & 1
            np.negative(sign, out=sign)
            folded >>= 1
            folded ^= sign
            values[at : at + step] += folded
    except (ValueError, struct.error, zstandard.ZstdError) as error:
        raise CorruptError(f"a compacted block cannot be decoded ({error})") from error
