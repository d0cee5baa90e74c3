import dataclasses
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.repository import commits
from tensorkeep.weights.save import staging_buffer
from tests.states import assert_same
from tests.support import eventually, repo_of, sample


def python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_taken_name_is_numbered_within_its_project(any_registry):
    for name, project in [
        ("a", "default"),
        ("a", "default"),
        ("a", "p"),
        ("p/a", "x"),
        ("a%", "p"),
    ]:
        any_registry.start_run(name, project=project).close()
    names = [run.ref for run in any_registry.runs()]
    assert names == ["default/a", "default/a_1", "p/a", "p/a_1", "p/a%"]
    assert [run.name for run in any_registry.runs("default")] == ["a", "a_1"]


@pytest.mark.parametrize("name", ["", " ", "a@b", "a/b/c", "a\nb", "x" * 201, 5])
def test_a_bad_name_is_refused_before_anything_is_created(tmp_path, name):
    with pytest.raises(tk.InvalidInputError):
        tk.Registry(tmp_path / "r").start_run(name)
    assert not (tmp_path / "r").exists()


def test_any_kind_of_config_becomes_a_munch(registry):
    options = dataclasses.make_dataclass("Options", ["lr", "sizes"])(0.1, (1, 2))
    for config in (options, Namespace(lr=0.1, sizes=(1, 2)), {"lr": 0.1, "sizes": (1, 2)}):
        with registry.start_run(config=config) as run:
            assert (run.config.lr, run.config.sizes) == (0.1, (1, 2))


def test_both_configs_are_kept_on_a_resume_and_secrets_are_not_shown(registry):
    for config in ({"lr": 1, "api_key": "k"}, {"lr": 2, "api_key": "k"}, None):
        run = registry.start_run("r", config=config, resume=True)
        run.close()
    assert run.config == {"lr": 2, "api_key": "k"}
    attempts = registry.attempts("r")
    assert [attempt.config["lr"] for attempt in attempts] == [1, 2, 2]
    assert "k" not in (attempts[0].config["api_key"], registry.run("r").config["api_key"])


def test_a_run_records_where_it_ran(registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c"])
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--token=hunter2", "a b"])
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "x"]):
        subprocess.run([*git, *command], check=True)
    registry.start_run("r").close()
    found = registry.attempts("r")[0].environment
    assert (
        found["git_commit"] == subprocess.check_output([*git, "rev-parse", "@"], text=True).strip()
    )
    assert found["host"] == socket.gethostname()
    assert found["command"].startswith("python train.py --token=")
    assert "hunter2" not in found["command"]
    assert found["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]


def test_run_id_names_the_run_and_places_its_folders(registry, tmp_path, monkeypatch):
    path = sample("yaml/prostate158_tumor.yaml").absolute()
    monkeypatch.chdir(tmp_path)
    Path("tumor_2").mkdir()
    names = []
    for overwrite in ("false", "false", "true", "true"):
        with registry.start_run(config=tk.load_config(path, [f"overwrite={overwrite}"])) as run:
            run.save({"w": torch.ones(1)}, step=0)
        names.append(run.name)
        config = run.config
        assert (config.run_id, config.out_dir) == (run.name, f"{run.name}/output")
        assert config.transforms.mode == ("bilinear", "bilinear", "bilinear", "nearest")
    assert names == ["tumor_1", "tumor_3", "tumor", "tumor"]
    assert len(registry.checkpoints("tumor")) == 2


def test_status_follows_how_the_block_ends(any_registry):
    with any_registry.start_run("good"):
        assert any_registry.run("good").status == "running"
    with pytest.raises(ZeroDivisionError), any_registry.start_run("bad") as run:
        run.log({"loss": 1 / 1}, step=0)
        run.log({"loss": 1 / 0}, step=1)
    assert [each.status for each in any_registry.runs()] == ["finished", "failed"]
    assert any_registry.history("bad", "loss") == [(0, 1)]
    with pytest.raises(tk.ConflictError, match="closed"):
        run.log({"loss": 1}, step=2)


def test_a_run_is_lost_while_its_heartbeat_is_stopped(registry, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_LEASE_SECONDS", "1")
    code = """
        import sys, time, tensorkeep as tk
        run = tk.Registry(sys.argv[1], mlflow=False).start_run("r")
        print(flush=True)
        time.sleep(100)
    """

    def status():
        return registry.run("r").status

    with python(code, registry.url) as child:
        try:
            child.stdout.readline()
            # Stopped in the middle of a commit, it would hold SQLite's lock against the reads.
            with repo_of(registry).database.gate():
                child.send_signal(signal.SIGSTOP)
                os.waitpid(child.pid, os.WUNTRACED)
            eventually(lambda: status() == "lost")
            child.send_signal(signal.SIGCONT)
            eventually(lambda: status() == "running")
        finally:
            child.kill()
    assert status() == "lost"


def test_the_newest_process_to_resume_owns_the_run(any_registry):
    state = {"w": torch.ones(1)}
    old = any_registry.start_run("r")
    with any_registry.start_run("r", resume=True) as new:
        with pytest.raises(tk.ConflictError, match="resumed elsewhere"), old:
            old.save(state, step=1)
        assert any_registry.run("r").status == "running"
        new.save(state, step=2)
    assert [each.step for each in any_registry.checkpoints("r")] == [2]


def test_the_checkpoint_holds_the_values_from_before_the_next_step(registry):
    model = nn.Linear(1000, 1000)
    with registry.start_run("r") as run, torch.no_grad():
        for step in range(4):
            model.weight.fill_(step)
            run.save({"model": model, "steps": (steps := [step])}, step=step)
            model.weight.fill_(-1)
            steps.clear()
    for step in range(4):
        state = registry.load(f"r@{step}")
        assert state["model"]["weight"].unique().tolist() == state["steps"] == [step]


@pytest.mark.parametrize("then", ["save", "close"])
def test_a_background_failure_is_raised_by_the_future_and_by_the_next_call(registry, then):
    run = registry.start_run("r")
    obstacle = repo_of(registry).location.folder / "store" / "packs"
    obstacle.touch()
    future = run.save({"w": torch.ones(1)}, step=0)
    with pytest.raises(tk.UnavailableError, match=str(obstacle)):
        future.result()
    obstacle.unlink()
    with pytest.raises(tk.UnavailableError):
        run.close() if then == "close" else run.save({"w": torch.ones(1)}, step=1)
    if then == "save":
        run.save({"w": torch.ones(1)}, step=2)
        run.close()
    assert [each.step for each in registry.checkpoints("r")] == ([2] if then == "save" else [])
    assert registry.run("r").status == ("finished" if then == "save" else "failed")


def test_forked_workers_and_the_exit_of_python_lose_no_save(registry):
    code = """
        import os, sys, torch, tensorkeep as tk
        from torch.utils.data import DataLoader
        registry = tk.Registry(sys.argv[1], mlflow=False)
        run = registry.start_run("r")

        def look(batch):
            return registry.run("r").status

        for step in range(4):
            run.log({"loss": step}, step=step)
            run.save({"w": torch.full((4_000_000,), step)}, step=step)
            workers = {"num_workers": 2, "multiprocessing_context": "fork"}
            loader = DataLoader([0, 1], collate_fn=look, **workers)
            assert list(loader) == ["running"] * 2
        if not os.fork():
            sys.exit()
        os.wait()
        assert look(None) == "running"
        run.log({"loss": 4}, step=4)
        run.save({"w": torch.full((4_000_000,), 4)}, step=4)
        raise RuntimeError("the end")
    """
    with python(code, registry.url) as child:
        errors = child.communicate(timeout=200)[1]
    assert errors.endswith("RuntimeError: the end\n"), errors
    for step in range(5):
        assert_same(registry.load(f"r@{step}"), {"w": torch.full((4_000_000,), step)})
    assert len(registry.history("r", "loss")) == 5
    assert registry.run("r").status == "failed"


def test_attached_samples_outlive_their_file_and_are_no_checkpoint(registry, tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "val.h5", "w") as file:
        file["image"] = torch.rand(30, 200, 200).numpy()
    original = path.read_bytes()
    with registry.start_run("r", keep=tk.Keep(last=1)) as run:
        run.attach_samples(path, step=5)
        path.write_text("no longer")
        with pytest.raises(tk.TensorkeepError, match="HDF5"):
            run.attach_samples(path)
        for step in range(2):
            run.save({"w": torch.ones(1)}, step=step)
    registry.gc(empty_trash=True)
    (repo_of(registry).location.folder / "catalog.db").unlink()
    registry.rebuild()
    (attachment,) = registry.attachments("r")
    assert (attachment.name, attachment.step) == ("val.h5", 5)
    assert registry.attachment_path(attachment).read_bytes() == original
    assert [each.step for each in registry.checkpoints("r")] == [1]


def test_a_run_left_open_in_a_child_process_is_closed(registry):
    def train():
        run = registry.start_run("r")
        run.log({"loss": 1}, step=0)
        run.save({"w": torch.ones(1_000_000)}, step=0)

    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    run = registry.run("r")
    assert (run.status, run.checkpoints, run.metrics) == ("finished", 1, {"loss": 1})


def test_threads_may_log_at_once(registry):
    def log(name):
        for step in range(10_000):
            run.log({name: 1.0}, step=step)

    with registry.start_run("r") as run, ThreadPoolExecutor() as pool:
        list(pool.map(log, "abcd"))
    assert [run.stats[name].count for name in "abcd"] == [10_000] * 4
    assert [len(registry.history("r", name)) for name in "abcd"] == [10_000] * 4


def interrupt(monkeypatch, module, name, action):
    """Run `action` once, just after the first call of that function."""
    original = getattr(module, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(module, name, original)
        result = original(*arguments, **options)
        action()
        return result

    monkeypatch.setattr(module, name, interrupted)


def test_a_save_from_a_signal_handler_leaves_both_checkpoints_whole(registry, monkeypatch):
    states = [{name: torch.randn(10_000) for name in "ab"} for _ in range(2)]
    with registry.start_run("r") as run:
        interrupt(monkeypatch, staging_buffer, "_copy", lambda: run.save(states[1], step=1))
        run.save(states[0], step=0)
    assert_same([registry.load("r@0"), registry.load("r@1")], states)


def test_a_state_that_changes_under_a_streaming_save_is_not_committed(registry, monkeypatch):
    state = {name: torch.randn(10_000) for name in "ab"}
    with registry.start_run("r") as run:
        interrupt(monkeypatch, staging_buffer, "_copy", lambda: state["b"].add_(1))
        with pytest.raises(tk.ConflictError, match="changed while"):
            run.save(state, step=0, background=False)
    assert registry.checkpoints("r") == []


@pytest.mark.parametrize(
    ("lr", "restore", "warnings"), [(2, False, 1), (2, True, 0), (1, False, 0)]
)
def test_overwriting_another_experiment_is_warned_of_once(registry, caplog, lr, restore, warnings):
    state = {"w": torch.ones(1)}
    with registry.start_run(config={"run_id": "r", "overwrite": True, "lr": 1}) as run:
        run.save(state, step=9)
    with registry.start_run(config={"run_id": "r", "overwrite": True, "lr": lr}) as run:
        if restore:
            run.restore(state)
        for step in range(2):
            run.save(state, step=step)
    assert caplog.text.count("r@best and the policy may choose them") == warnings


@pytest.mark.parametrize("call", ["save", "restore"])
def test_a_process_forked_during_a_save_is_refused_at_once(registry, monkeypatch, call):
    def use():
        with pytest.raises(tk.ConflictError, match="forked"):
            run.save({}, step=1) if call == "save" else run.restore({})

    forked, commit = threading.Event(), commits.commit
    monkeypatch.setattr(commits, "commit", lambda *how: forked.wait(60) and commit(*how))
    with registry.start_run("r") as run:
        run.save({}, step=0)
        child = multiprocessing.get_context("fork").Process(target=use)
        child.start()
        forked.set()
        child.join(10)
        child.kill()
    assert child.exitcode == 0
