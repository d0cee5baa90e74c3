"""A flipped bit or a cut gives CorruptError or the right weights, and never other ones."""

import random
from collections import Counter

import pytest
import torch

import tensorkeep as tk
from tests.faults import disk
from tests.faults.processes import STRESS
from tests.faults.states import TENSOR, assert_whole, bits, state, train


def read_into_a_model(registry, checkpoint):
    model = torch.nn.ParameterDict({name: torch.zeros(TENSOR // 4) for name in ("frozen", "head")})
    registry.load_into(model, checkpoint)
    whole = bits(dict(model.state_dict())) == bits(state(checkpoint.step)["model"])
    assert whole


def fails(read, *arguments):
    try:
        read(*arguments)
    except tk.CorruptError:
        return True
    return False


@pytest.mark.parametrize("harm", ["flip", "cut"])
@pytest.mark.parametrize("folder", ["packs", "manifests"])
def test_damage_is_an_error_and_never_wrong_weights(registry, folder, harm, tally):
    saved = train(registry, "a", range(2))
    assert registry.compact().tensors
    chance, counts = random.Random(folder + harm), Counter()
    for number in range(5 * STRESS):
        path = chance.choice(disk.files(registry, folder))
        original = path.read_bytes()
        # A pack's index is a tiny share of it, so every fifth round aims at the file's end.
        offset = chance.randrange(len(original) - 100 if number % 5 == 4 else 0, len(original))
        if harm == "flip":
            disk.flip(path, offset, chance.randrange(8))
        else:
            path.write_bytes(original[:offset])
        refused = [each for each in saved if fails(assert_whole, registry, each)]
        assert {each for each in saved if fails(read_into_a_model, registry, each)} <= set(refused)
        report = registry.verify()
        assert [each.checkpoint for each in report.damaged] == refused
        assert refused or folder == "packs"
        # zstd ignores a few bits of a frame's header, and the decoded bytes are what is checked.
        assert not report.ok or harm == "flip"
        counts["refused" if refused else "harmless" if report.ok else "index_only"] += 1
        path.write_bytes(original)
    assert registry.verify().ok
    assert counts["refused"]
    tally(**counts)


@pytest.mark.parametrize("folder", ["packs", "manifests"])
def test_a_file_under_anothers_name_is_an_error(registry, folder):
    saved = train(registry, "a", range(2))
    if folder == "packs":
        paths = [disk.root(registry) / disk.blobs_of(registry, c)["moment"].pack for c in saved]
    else:
        paths = [disk.manifest_file(registry, each) for each in saved]
    paths[1].write_bytes(paths[0].read_bytes())
    with pytest.raises(tk.CorruptError, match="default/a@1 is damaged"):
        registry.load("a@1")


def test_a_repack_does_not_pass_damage_off_as_sound(registry):
    saved = train(registry, "a", range(2))
    disk.damage(registry, disk.blobs_of(registry, saved[0])["frozen"])
    registry.remove(saved[0])
    assert registry.gc(empty_trash=True).repacked == 0
    assert fails(assert_whole, registry, saved[1])
    train(registry, "a", [2])
    disk.assert_gc_leaves_no_debris(registry)
    disk.assert_all_whole(registry)
