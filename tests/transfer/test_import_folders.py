"""Folders of Accelerate and Transformers: each file in one is stored, or is reported."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import tensorkeep as tk
from tensorkeep.formats.kept_files import write_files
from tests.distributed.training import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def weights(value):
    return {"weight": torch.full((2,), float(value))}


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif name.endswith(".safetensors"):
            save_file(content, path, {"format": "pt"})
        else:
            torch.save(content, path)
    return folder


def accelerates(value):
    return {"model.safetensors": weights(value), "random_states_0.pkl": weights(-1)}


def test_every_file_of_a_save_is_stored_and_can_be_written_again(registry, tmp_path):
    others = {
        "ema.pt": weights(2),
        "unet/config.json": "{}",
        "unet/deep/weights.safetensors": weights(3),
    }
    rest = {"random_states_1.pkl": weights(-2), "unet/.git/HEAD": "main"}
    write(tmp_path / "exp/step_5", accelerates(1) | others | rest)
    (checkpoint,) = registry.import_path(tmp_path / "exp")
    state = registry.load(checkpoint)
    assert_equal(state["random_states"], {0: weights(-1), 1: weights(-2)})
    assert_equal(registry.weights(checkpoint), weights(1))
    assert_equal(registry.weights(checkpoint, key="files/ema.pt/values"), weights(2))

    assert state["files"].keys() == others.keys()
    write_files(state["files"], again := tmp_path / "again")
    assert_equal(torch.load(again / "ema.pt", weights_only=True), weights(2))
    assert_equal(load_file(again / "unet/deep/weights.safetensors"), weights(3))
    assert (again / "unet/config.json").read_text() == "{}"


@pytest.mark.parametrize("name", ["exp", "exp_epochs3"])
def test_a_save_in_the_experiments_own_folder_does_not_swallow_the_others(registry, tmp_path, name):
    folder = write(tmp_path / "in" / name, accelerates(3))
    write(folder / "step_1", accelerates(1))
    (folder / "linked").symlink_to(write(tmp_path / "elsewhere", {"net_2.pt": weights(2)}))
    made = registry.import_path(tmp_path / "in")
    assert sorted(registry.weights(each)["weight"][0].item() for each in made) == [1, 2, 3]
    assert not any("files" in registry.load(each) for each in made)


def test_what_lies_beside_a_named_adapter_is_stored_with_it(registry, tmp_path):
    adapter = {"a/adapter_model.safetensors": weights(1), "a/adapter_config.json": "{}"}
    rest = {"a/ema.pt": weights(2), "tokenizer.json": "{}"}
    write(tmp_path / "exp/checkpoint-5", adapter | rest | {"trainer_state.json": "{}"})
    (checkpoint,) = registry.import_path(tmp_path / "exp")
    assert registry.load(checkpoint)["files"].keys() == {*adapter, *rest}


def test_the_shards_of_fsdp_are_the_model_and_optimizer_of_their_save(registry, tmp_path):
    folder = write(tmp_path / "exp/checkpoint_7", {"random_states_0.pkl": weights(-1)})
    dcp.save({"model": weights(1)}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": {"state": weights(2)}}, checkpoint_id=folder / "optimizer_0")
    (checkpoint,) = registry.import_path(tmp_path / "exp")
    wanted = {"model": weights(1), "optimizer": {"state": weights(2)}}
    assert_equal(registry.load(checkpoint), wanted | {"random_states": {0: weights(-1)}})


def test_a_save_without_weights_or_with_a_damaged_file_is_reported(registry, tmp_path, caplog):
    write(tmp_path / "exp/checkpoint_1", accelerates(1))
    write(tmp_path / "exp/checkpoint_2", accelerates(2) | {"optimizer_1.safetensors": "cut"})
    write(tmp_path / "exp/checkpoint_3", {"random_states_1.pkl": weights(-1)})
    assert [each.step for each in registry.import_path(tmp_path / "exp")] == [1]
    assert "optimizer_1.safetensors is cut off or damaged" in caplog.text
    assert "no model's weights" in caplog.text


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_is_run_on_import_or_left_in_a_file_for_a_hook(registry, tmp_path):
    trap = {"trap": Touch(tmp_path / "ran")}
    traps = dict.fromkeys(["custom_checkpoint_0.pkl", "random_states_1.pkl", "hook.pt"], trap)
    write(tmp_path / "exp/checkpoint_1", accelerates(1) | traps)
    (checkpoint,) = registry.import_path(tmp_path / "exp")
    write_files(registry.load(checkpoint)["files"], tmp_path)
    assert "__class__" in torch.load(tmp_path / "hook.pt", weights_only=False)["trap"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{tmp}/outside", ""])
def test_a_stored_name_cannot_lead_out_of_the_folder(tmp_path, name):
    with pytest.raises(tk.MismatchError, match="outside its folder"):
        write_files({"first": b"", name.format(tmp=tmp_path): b""}, tmp_path / "folder")
    assert list(tmp_path.iterdir()) == []
