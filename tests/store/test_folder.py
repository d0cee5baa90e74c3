import mmap
import os
import random

import pytest

from tensorkeep.store.folder import FolderStore


@pytest.mark.parametrize("direct", [True, False])
def test_any_mix_of_aligned_and_odd_writes_arrives_in_order(tmp_path, monkeypatch, direct):
    if not direct:
        monkeypatch.delattr(os, "O_DIRECT", raising=False)
    chance = random.Random(0)
    memory = memoryview(mmap.mmap(-1, 4 << 20))
    memory[:] = chance.randbytes(len(memory))
    store = FolderStore(tmp_path)
    for _ in range(15):
        starts = chance.choices([0, 0, 4096, 5], k=6)
        lengths = chance.choices([0, 7, 4089, 8192, 1 << 20, (2 << 20) + 7], k=6)
        parts = [
            memory[start : start + length] for start, length in zip(starts, lengths, strict=True)
        ]
        upload = store.create("file")
        for part in parts:
            upload.write(part)
        upload.finish()
        assert store.get("file") == b"".join(parts)
