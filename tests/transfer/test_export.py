import resource
import signal
import zipfile

import pytest
import torch
from munch import Munch
from safetensors.torch import load_file
from torch import nn

import tensorkeep as tk


@pytest.fixture
def saved(registry):
    model = nn.Sequential(nn.Embedding(3000, 30), nn.Linear(30, 3000))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    state = {"model": nn.DataParallel(model), "optimizer": optimizer, "random": tk.RandomState()}
    with registry.start_run("r") as run:
        run.save(state | {"config": Munch(nets=[Munch(depth=2)])}, step=3)
    return model, optimizer


def test_safetensors_gets_normalized_weights(registry, saved, tmp_path, cli):
    path = tmp_path / "new" / "model.safetensors"
    assert cli(registry, "export", "r", path).out.startswith(f"Wrote {path}")
    torch.testing.assert_close(load_file(path), dict(saved[0].state_dict()), rtol=0, atol=0)


def test_a_pt_file_gets_the_whole_state_and_needs_only_torch(registry, saved, tmp_path):
    path = registry.export("r", tmp_path / "all.pt")
    state = torch.load(path, weights_only=True)
    assert torch.equal(state["model"]["module.1.bias"], saved[0][1].bias)
    torch.testing.assert_close(state["optimizer"]["state"], saved[1].state_dict()["state"])
    assert state["config"] == {"nets": [{"depth": 2}]}
    assert b"tensorkeep" not in zipfile.ZipFile(path).read("archive/data.pkl")


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_write_that_fails_leaves_the_old_file(registry, saved, tmp_path, name):
    (folder := tmp_path / "out").mkdir()
    (folder / name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(tk.UnavailableError, match=f"Cannot write .*{name}: File too large"):
            registry.export("r", folder / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.read_text() for path in folder.iterdir()] == ["old"]


def test_the_command_says_which_flag_chooses_among_state_dicts(registry, tmp_path, cli):
    with registry.start_run("r") as run:
        run.save({"teacher": {"w": torch.ones(1)}, "student": {"w": torch.zeros(1)}}, step=1)
    path = tmp_path / "a.safetensors"
    assert "'teacher', 'student'. Choose one with --key." in cli(registry, "export", "r", path).err
    cli(registry, "export", "r", path, "--key", "student")
    assert load_file(path) == {"w": 0}


def test_an_imported_folder_with_a_tokenizer_needs_only_torch_too(registry, tmp_path):
    (folder := tmp_path / "pretrained").mkdir()
    torch.save({"w": torch.ones(2)}, folder / "pytorch_model.bin")
    (folder / "vocab.txt").write_text("[PAD]\nhello\n")
    (imported,) = registry.import_path(folder)
    state = torch.load(registry.export(imported, tmp_path / "out.pt"), weights_only=True)
    assert state["files"] == {"vocab.txt": b"[PAD]\nhello\n"}


def test_another_suffix_is_refused(registry, tmp_path):
    with pytest.raises(tk.InvalidInputError, match=r"ends in \.safetensors"):
        registry.export("r", tmp_path / "model.onnx")
