"""Lossless coding of a block as its difference from the same block of a base.

The bit patterns are subtracted as integers, so a value that moved a little leaves a small number.
Zigzag folds the sign into the lowest bit, which leaves the upper bytes mostly zero. Each byte
plane is then compressed alone, or kept as it is where that does not pay. The codec tag is the
width of an element in bytes. A coded block is the planes' lengths, then the planes.
"""

import struct

import numpy as np
import zstandard

from tensorkeep.errors import CorruptError
from tensorkeep.store.packs import RAW

WIDTHS = (1, 2, 4, 8)
_SAMPLE = 32 << 10
# The planes are noise with a skewed histogram: only zstd's entropy coder helps, and a search
# for matches costs both time and size.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, target_length=0
)


def encode(data: memoryview, base: memoryview, width: int) -> tuple[int, bytes | memoryview]:
    """The codec tag and the bytes to store, which are never more than `data`."""
    if len(data) % width:
        width = 1
    signed = np.frombuffer(data, f"<i{width}") - np.frombuffer(base, f"<i{width}")
    sign = signed >> (8 * width - 1)
    signed <<= 1
    signed ^= sign
    folded = signed.view(f"<u{width}")
    compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
    planes = []
    for _ in range(width):
        planes.append(_squeeze(compressor, folded.astype(np.uint8).tobytes()))
        if width > 1:
            folded >>= 8
    coded = b"".join([struct.pack(f"<{width}I", *map(len, planes)), *planes])
    return (width, coded) if len(coded) < len(data) else (RAW, data)


def _squeeze(compressor: zstandard.ZstdCompressor, plane: bytes) -> bytes:
    middle = len(plane) // 2
    if middle > _SAMPLE and len(compressor.compress(plane[middle : middle + _SAMPLE])) >= _SAMPLE:
        return plane
    return min(plane, compressor.compress(plane), key=len)


def decode(coded: memoryview, width: int, block: memoryview) -> None:
    """Turn `block`, which holds the base's bytes, into the original."""
    try:
        if width not in WIDTHS:
            raise ValueError(f"unknown codec {width}")
        count, offset = len(block) // width, 4 * width
        planes = np.empty((count, width), np.uint8)
        for column, length in enumerate(struct.unpack_from(f"<{width}I", coded)):
            plane: bytes | memoryview = coded[offset : offset + length]
            if length != count:
                if zstandard.frame_content_size(plane) != count:
                    raise ValueError("a plane has the wrong size")
                plane = zstandard.ZstdDecompressor().decompress(plane)
            planes[:, column] = np.frombuffer(plane, np.uint8)
            offset += length
        folded = planes.reshape(-1).view(f"<u{width}")
        sign = folded & 1
        np.negative(sign, out=sign)
        folded >>= 1
        folded ^= sign
        values = np.frombuffer(block, f"<u{width}")
        values += folded
    except (ValueError, struct.error, zstandard.ZstdError) as error:
        raise CorruptError(f"a compacted block cannot be decoded ({error})") from error
