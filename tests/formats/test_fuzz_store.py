"""Damaged packs and manifests give tensorkeep's own errors, never another and never wrong bytes."""

import collections
import struct
from contextlib import suppress

import numpy as np
import pytest
import torch
from xxhash import xxh3_64_intdigest

import tensorkeep as tk
from tensorkeep.store import layout
from tensorkeep.store.manifest import _CLOSE, _MIDDLE, _seal
from tensorkeep.store.packs import read_index
from tests.formats.mutation import mutations
from tests.support import repo_of

STATE = {
    "model": collections.OrderedDict(w=torch.arange(24.0).reshape(4, 6), n=torch.tensor(3)),
    "rest": [np.eye(2), torch.eye(2).to_sparse(), (b"x", float("inf"), torch.Size([1])), {1: 2j}],
}


@pytest.fixture
def files(registry, tmp_path):
    with registry.start_run("r", config={"lr": 0.1}) as run:
        checkpoint = run.save(STATE, step=1, metrics={"loss": 0.5}).result()
    store = tmp_path / "registry" / "store"
    (pack,) = store.rglob("*.pack")
    return store, store / layout.manifest(checkpoint.id), pack


def test_a_damaged_manifest_is_always_noticed(registry, files):
    whole = files[1].read_bytes()
    for damaged in set(mutations(whole, 60)) - {whole}:
        files[1].write_bytes(damaged)
        with pytest.raises(tk.CorruptError):
            registry.load("r")


def test_a_malformed_manifest_with_a_sound_checksum(registry, files):
    body = files[1].read_bytes().partition(_MIDDLE)[2].removesuffix(_CLOSE)
    outcomes = collections.Counter()
    for damaged in mutations(body, 500):
        files[1].write_bytes(_seal(damaged))
        try:
            registry.load("r"), registry.weights("r"), registry.tensors("r")
            outcomes["read"] += 1
        except tk.TensorkeepError:
            outcomes["refused"] += 1
    assert outcomes["read"]
    assert outcomes["refused"]


def test_a_damaged_pack_never_gives_wrong_values(registry, files):
    store, _, pack = files
    refused = 0
    for damaged in mutations(pack.read_bytes(), 100):
        pack.write_bytes(damaged)
        with suppress(tk.CorruptError):
            read_index(repo_of(registry).store, str(pack.relative_to(store)))
        try:
            torch.testing.assert_close(registry.weights("r"), STATE["model"], rtol=0, atol=0)
        except tk.CorruptError:
            refused += 1
    assert refused


def test_a_malformed_pack_index_with_a_sound_checksum(registry, files):
    store, _, pack = files
    whole = pack.read_bytes()
    length, _, magic = struct.unpack("<QQ8s", whole[-24:])
    outcomes = collections.Counter()
    for index in mutations(whole[-24 - length : -24], 500):
        trailer = struct.pack("<QQ8s", len(index), xxh3_64_intdigest(index), magic)
        pack.write_bytes(whole[: -24 - length] + index + trailer)
        try:
            for blob in read_index(repo_of(registry).store, str(pack.relative_to(store))).blobs:
                list(blob.blocks())
            outcomes["read"] += 1
        except tk.CorruptError:
            outcomes["refused"] += 1
    assert outcomes["read"]
    assert outcomes["refused"]
