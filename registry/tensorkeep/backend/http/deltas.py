"""What the server and its client agree on about the deltas of a download."""

import struct
from dataclasses import dataclass

from tensorkeep.store.packs import BLOCK, SEAL

HEAD = struct.Struct(f"<BI{SEAL}s")
"""What precedes a block that may be a delta: its codec, its length, and its seal once decoded."""
MAX_BYTES = 16 * BLOCK
"""The most that one request for deltas may ask for, once decoded."""
MAX_HELD = 64
"""How many checkpoints of a run a client may name as those that it has."""


@dataclass(frozen=True)
class Bases:
    """The blobs that hold the same tensors as some blob, in the nearest checkpoints first."""

    width: int
    blobs: list[str]
