import json
import logging
import os
import pickle
import shutil
import time

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.repository.identity import heads
from tensorkeep.repository.locks import locked
from tensorkeep.store.folder import FolderStore
from tensorkeep.store.layout import head
from tensorkeep.transfer.importer import import_each
from tests.support import repo_of, sample


def weights(value):
    return {"fc.weight": torch.full((4, 8), float(value))}


def save(path, value, **rest):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": weights(value), **rest}, path)
    return path


def value_of(registry, ref):
    return registry.weights(ref)["fc.weight"][0, 0].item()


def steps(registry, run):
    return [checkpoint.step for checkpoint in registry.checkpoints(run)]


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.fixture
def exp(tmp_path):
    return tmp_path / "exp"


def test_every_public_file_imports_with_its_listed_tensors(registry):
    listed = json.loads(sample("facts.json").read_text())["ckpt"]
    registry.import_path(sample("ckpt"))
    assert len(registry.runs()) == len(listed)
    for name, facts in listed.items():
        (run,) = (run for run in registry.runs() if name.startswith(run.name))
        (checkpoint,) = registry.checkpoints(run)
        saved = registry.load(checkpoint)
        for key in facts["weights_key_path"]:
            saved = saved[key]
        assert list(saved)[:3] == facts["first_three_names"]
        served = registry.weights(checkpoint)
        assert len(served) == facts["weight_tensors"]
        assert sum(tensor.numel() for tensor in served.values()) == facts["total_elements"]
        assert checkpoint.step == [0, *facts["step_or_epoch"].values()][-1]
        for a, b in facts.get("tied_weights", []):
            assert served[a].data_ptr() == served[b].data_ptr()


def test_steps_are_committed_in_numeric_order_whatever_the_file_times(registry, exp):
    for epoch in (1000, 999):
        save(exp / f"checkpoint-epoch{epoch}-end.tar", epoch, total_loss=np.float64(1 / epoch))
    os.utime(exp / "checkpoint-epoch1000-end.tar", (86400, 86400))
    before = snapshot(exp)
    made = registry.import_path(exp)
    assert made == registry.checkpoints("exp")
    assert (steps(registry, "exp"), value_of(registry, "exp")) == ([999, 1000], 1000)
    assert made[1].created.timestamp() == 86400
    assert registry.history("exp", "total_loss") == [(999, 1 / 999), (1000, 0.001)]
    assert snapshot(exp) == before


def test_the_end_of_an_epoch_follows_the_saves_within_it(registry, exp):
    for name, value in (("end", 3), ("1000", 2), ("500", 1)):
        save(exp / f"checkpoint-epoch007-{name}.tar", value, epoch=7)
    registry.import_path(exp)
    assert [value_of(registry, each) for each in registry.checkpoints("exp")] == [1, 2, 3]


def test_several_runs_in_one_folder_get_their_metric_and_config(registry, exp):
    for run, score in (("tumor", 0.7312), ("tumor_1", 0.8)):
        save(exp / "models" / f"network_{run}_key_metric={score}.pt", score)
        (exp / run).mkdir()
        (exp / run / "config.yaml").write_text(f"lr: 1e-4\nname: {run}")
    made = registry.import_path(exp / "models", project="prostate")
    assert [(c.project, c.run, c.step, c.metrics) for c in made] == [
        ("prostate", "tumor", 0, {"key_metric": 0.7312}),
        ("prostate", "tumor_1", 0, {"key_metric": 0.8}),
    ]
    assert registry.run("prostate/tumor_1").config == {"lr": 0.0001, "name": "tumor_1"}


def test_the_step_inside_wins_and_a_copy_is_not_a_second_checkpoint(registry, exp):
    def lightning(name, step, current):
        best = {"/old/epoch=3-step=1200.ckpt": torch.tensor(0.25)}
        callback = {"monitor": "val_loss", "current_score": current, "best_k_models": best}
        save(exp / name, step, epoch=3, global_step=step, callbacks={"ModelCheckpoint": callback})

    lightning("epoch=3-step=1200.ckpt", 1200, torch.tensor(0.25))
    lightning("last.ckpt", 1200, torch.tensor(0.5))
    lightning("epoch=9-step=5.ckpt", 1100, None)
    made = registry.import_path(exp)
    assert [(c.step, c.metrics) for c in made] == [(1100, {}), (1200, {"val_loss": 0.25})]


def test_a_finished_yolo_training_is_one_run_with_its_metrics(registry, exp):
    for name, score in (("last", 0.4), ("best", 0.5)):
        save(exp / "weights" / f"{name}.pt", score, epoch=-1, train_metrics={"mAP50(B)": score})
    made = registry.import_path(exp)
    assert [(c.run, c.metrics["mAP50(B)"]) for c in made] == [("exp", 0.5), ("exp", 0.4)]
    assert registry.get("exp") == made[1]


def test_a_safetensors_header_gives_the_step(registry, tmp_path):
    save_file(weights(1), tmp_path / "net_3.safetensors", {"global_step": "300"})
    assert registry.import_path(tmp_path / "net_3.safetensors")[0].step == 300


def test_files_without_a_step_find_their_place(registry, exp):
    for name, value in {"5": 5, "6": 6, "best_acc=0.9": 5, "model": 1, "final": 9}.items():
        save(exp / f"{name}.pt", value)
    registry.import_path(exp)
    assert steps(registry, "exp") == [0, 5, 6, 7]
    assert [value_of(registry, f"exp@{at}") for at in ("latest", "best:acc:max")] == [9, 5]


def test_a_trainer_folder_is_one_checkpoint(registry, exp):
    folder = exp / "checkpoint-500"
    folder.mkdir(parents=True)
    optimizer = {"state": {0: {"step": torch.tensor(500.0)}}, "param_groups": [{"params": [0]}]}
    logs = [{"step": 400, "loss": 2.0}, {"step": 500, "eval_loss": 0.5, "eval_runtime": 3.0}]
    trainer = {"global_step": 500, "log_history": logs}
    save_file(weights(1), folder / "model.safetensors")
    torch.save(optimizer, folder / "optimizer.pt")
    torch.save({"last_epoch": 500}, folder / "scheduler.pt")
    torch.save({"numpy": np.random.RandomState(0).get_state()}, folder / "rng_state.pth")
    torch.save(logging.Filter(), folder / "training_args.bin")
    (folder / "trainer_state.json").write_text(json.dumps(trainer))
    save_file(weights(1), exp / "model.safetensors")  # What `save_model` leaves at the end.
    (folder / "config.json").write_text('{"n_layer": 2}', encoding="utf-8-sig")

    (checkpoint,) = registry.import_path(exp)
    assert (checkpoint.run, checkpoint.step, checkpoint.metrics) == ("exp", 500, {"eval_loss": 0.5})
    state = registry.load(checkpoint)
    assert " ".join(state) == "model optimizer scheduler rng_state trainer_state config"
    assert (state["optimizer"], state["trainer_state"]) == (optimizer, trainer)
    assert registry.config(checkpoint) == {"n_layer": 2}


def test_an_older_step_does_not_become_the_latest_and_no_policy_is_applied(registry, exp):
    with registry.start_run("r", keep=tk.Keep(last=1)) as run:
        run.save(weights(50), step=50, metrics={"loss": 0.5}, background=False)
        registry.import_path(save(exp / "step_10.pt", 10, loss=0.9), run="r")
        assert (steps(registry, "r"), registry.run("r").status) == ([10, 50], "running")
    registry.import_path(save(exp / "step_20.pt", 20, loss=0.8), run="r")
    assert (steps(registry, "r"), value_of(registry, "r")) == ([10, 20, 50], 50)
    assert registry.history("r", "loss") == [(50, 0.5)]


def test_importing_again_adds_only_what_is_new(registry, exp, tmp_path):
    first = save(exp / "net_1.pt", 1)
    registry.import_path(exp)
    moved = shutil.copytree(exp, tmp_path / "backup" / "exp")
    for again in (exp, first, moved):
        assert registry.import_path(again) == []
    registry.import_path(save(exp / "net_2.pt", 2))
    assert [run.name for run in registry.runs()] == ["exp"]
    assert steps(registry, "exp") == [1, 2]


def test_another_training_of_the_same_name_is_another_run(registry, tmp_path):
    for value, owner in enumerate(("a", "b")):
        registry.import_path(save(tmp_path / owner / "exp" / "1.pt", value).parent)
    assert (value_of(registry, "exp"), value_of(registry, "exp_1")) == (0, 1)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_what_is_no_checkpoint_is_named_and_skipped(registry, exp, cli):
    registry.start_run("r").close()
    whole = save(exp / "1.pt", 1).read_bytes()
    torch.save(torch.zeros(10, 2), exp / "predictions.pt")
    torch.save({"lr": 0.1}, exp / "args.pt")
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), exp / "traced.pt")
    (exp / "dangling.pt").symlink_to("gone.pt")
    os.mkfifo(exp / "pipe.pt")
    bad = {
        "2.pt": (b"", "is empty"),
        "3.pt": (whole[:-100], "is cut off"),
        "4.pt": (b"version https://git-lfs.github.com/spec/v1\noid", "is a Git LFS pointer"),
        "5.pt": (b"\n<!DOCTYPE html><title>404", "is an HTML"),
        "6.pt": (pickle.dumps({}), "is a plain pickle"),
        "config.yaml": (b"a: 1\na: 2", "is not taken as the config"),
    }
    for name, (content, _) in bad.items():
        (exp / name).write_bytes(content)
    (exp / "train.log").write_text("ignored")

    done = cli(registry, "import", exp, "--run", "r")
    assert (done.code, steps(registry, "r")) == (1, [1])
    assert "Imported 1 checkpoint into 1 run; 11 skipped." in done.out
    for line in (
        *(f"{name} {reason}" for name, (_, reason) in bad.items()),
        "predictions.pt holds a bare tensor of shape (10, 2)",
        "args.pt holds no tensors",
        "traced.pt is a TorchScript program",
        "dangling.pt is not a file",
    ):
        assert f"Skipped: {line}" in done.err


def test_the_report_names_inert_classes_and_a_dry_run_writes_nothing(registry, exp, cli, tmp_path):
    save(exp / "7.pt", 7, helper=logging.Filter("x"))
    shutil.copy(exp / "7.pt", exp / "best.pt")
    planned = cli(registry, "import", exp, "--dry-run", "--json").json
    assert [(each["status"], each["step"]) for each in planned] == [("new", 7), ("known", 7)]
    assert not (tmp_path / "registry").exists()
    registry.start_run("other").close()
    done = cli(registry, "import", exp)
    assert (done.code, value_of(registry, "exp@7")) == (0, 7)
    assert "no code run: logging.Filter" in done.out


def test_nothing_to_import_is_an_error_and_makes_no_registry(registry, exp, tmp_path):
    with pytest.raises(tk.NotFoundError, match="does not exist"):
        registry.import_path(exp)
    exp.mkdir()
    with pytest.raises(tk.NotFoundError, match="No checkpoints in"):
        registry.import_path(exp)
    (exp / "a.pt").touch()
    with pytest.raises(tk.InvalidInputError, match=r"a\.pt is empty"):
        registry.import_path(exp)
    assert not (tmp_path / "registry").exists()


def test_two_imports_cannot_fill_one_run_at_once(registry, exp):
    registry.import_path(save(exp / "1.pt", 1))
    with locked(repo_of(registry), "import default/exp"), pytest.raises(tk.ConflictError):
        registry.import_path(save(exp / "2.pt", 2))


def test_keys_that_a_state_cannot_hold_do_not_cost_the_weights(registry, exp):
    save(exp / "1.pt", 1, classes={np.int64(3): np.str_("")}, scales={torch.float16: 2})
    state = registry.load(*registry.import_path(exp))
    assert (state["classes"], state["scales"]) == ({3: ""}, [(torch.float16, 2)])


def test_memory_stays_near_one_checkpoint(registry, exp):
    size, process, held = 40 << 20, psutil.Process(), []
    exp.mkdir()
    for step in range(5):
        torch.save({"w": torch.full((size,), step, dtype=torch.uint8)}, exp / f"{step}.pt")
    for _ in import_each(backend_of(registry), exp, None, "default"):
        held.append(process.memory_info().rss)
    assert len(held) == 5
    assert held[-1] - held[0] < size


def test_a_file_dated_in_the_future_ages_no_other(registry, exp):
    for epoch, days in enumerate([-11, 30, -10, -9]):
        save(path := exp / f"checkpoint-epoch{epoch}-end.tar", epoch)
        os.utime(path, (time.time() + days * 86400,) * 2)
    registry.import_path(exp)
    assert registry.prune(keep=tk.Keep(within="3d")).removed == []


def test_an_import_that_fails_as_it_makes_its_run_can_be_repeated(registry, tmp_path, monkeypatch):
    def gone(*_):
        raise tk.UnavailableError("The store has gone.")

    registry.import_path(save(tmp_path / "first.pt", 1))
    repo_of(registry).store.delete(head(max(heads(repo_of(registry).store))))
    with monkeypatch.context() as patch, pytest.raises(tk.UnavailableError):
        patch.setattr(FolderStore, "put", gone)
        registry.import_path(save(tmp_path / "second.pt", 2))
    assert [each.run for each in registry.import_path(tmp_path / "second.pt", run="second")] == [
        "second"
    ]
