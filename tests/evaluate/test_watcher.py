import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import holds
from tensorkeep.evaluate.watcher import Scored, results, watching
from tensorkeep.refs import Target
from tests.evaluate.thresholds import cut_at
from tests.server.serving import Server
from tests.support import eventually, repo_of

DATA = ("--model", "nets:build", "--data", "data.h5")


@pytest.fixture
def watcher(registry, project):
    started = []

    def start(*arguments):
        command = [
            sys.executable,
            "-m",
            "tensorkeep",
            "--url",
            registry.url,
            "eval",
            "r",
            "--watch",
            "--json",
        ]
        started.append(subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def lines(process):
    out, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return [json.loads(line) for line in out.splitlines()]


def test_a_slower_watcher_scores_every_checkpoint_and_the_true_best_is_kept(
    registry, watcher, project
):
    keep = tk.Keep(last=1, best="eval/accuracy:max")
    with registry.start_run("r", config={"classes": 2}, keep=keep) as run:
        process = watcher("--model", "nets:slow", "--data", "data.h5")
        eventually(lambda: repo_of(registry).query(lambda tx: holds.live(tx, "watcher")))
        for step, threshold in enumerate([1, 3, 9, 5, 7, 6, 0]):
            run.save(cut_at(threshold), step=step)
            if step == 0:  # From here on, the policy has a best to go by.
                eventually(lambda: registry.checkpoints("r") and registry.get("r").metrics)
    assert len(registry.checkpoints("r")) == 7
    (project / "go").touch()
    scored = [
        (each["checkpoint"]["step"], each["metrics"]["eval/accuracy"]) for each in lines(process)
    ]
    assert scored == list(enumerate([0.6, 0.8, 0.6, 1.0, 0.8, 0.9, 0.5]))
    assert [checkpoint.step for checkpoint in registry.checkpoints("r")] == [3, 6]
    assert (project / "builds").read_text() == "x"


def test_watchers_share_the_work_and_take_over_from_one_that_is_killed(registry, watcher, project):
    with registry.start_run("r") as run:
        for step in range(8):
            run.save(cut_at(step), step=step)
    processes = [watcher("--model", "nets:plain", "--fn", "nets:gated") for _ in range(3)]
    notes = [project / f"seen-{process.pid}" for process in processes]
    eventually(lambda: all(note.exists() and note.read_text() for note in notes), 120)
    processes[0].kill()
    processes[0].wait()
    (project / "go").touch()

    shares = [[each["checkpoint"]["step"] for each in lines(process)] for process in processes[1:]]
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == list(range(8))
    assert [list(map(int, note.read_text().split())) for note in notes[1:]] == shares


def test_watchers_that_claim_at_once_get_different_checkpoints(any_registry):
    backend, target, together = (
        backend_of(any_registry),
        Target("default", "r"),
        threading.Barrier(3),
    )
    with any_registry.start_run("r") as run:
        for step in range(6):
            run.save(cut_at(step), step=step)

    def score(ref):
        together.wait(60)
        return Scored(backend.checkpoints.record(ref, {"done": 1}, "eval"))

    def watch(_):
        with watching(backend, target, "eval"):
            return [each.checkpoint.step for each in results(backend, target, "eval", score)]

    with ThreadPoolExecutor() as pool:
        rounds = zip(*pool.map(watch, range(3)), strict=True)
    assert list(map(sorted, rounds)) == [[0, 1, 2], [3, 4, 5]]


def test_a_claim_can_be_repeated_and_lapses_unless_it_is_renewed(any_registry, monkeypatch):
    backend, target = backend_of(any_registry), Target("default", "r")
    with any_registry.start_run("r") as run:
        saved = run.save(cut_at(1), step=1).result()

    def claimed(hold, name="eval"):
        checkpoint, finished = backend.holds.claim(hold, target, name)
        return checkpoint and checkpoint.id, finished

    assert claimed("a") == claimed("a") == claimed("b", "other") == (saved.id, False)
    assert claimed("c") == (None, False)
    monkeypatch.setenv("TENSORKEEP_LEASE_SECONDS", "0.05")
    claimed("a")
    eventually(lambda: claimed("c") == (saved.id, False))
    backend.checkpoints.record(saved.ref, {"done": 1}, "eval")
    assert claimed("c") == (None, True)


def test_the_command_watches_a_live_run_over_http(registry, cli, project, monkeypatch):
    keep = tk.Keep(last=1, best="eval/accuracy:max")
    run = registry.start_run("r", config={"classes": 2}, keep=keep, signature=tk.Signature(mean=1))

    def train():
        with run:
            eventually(lambda: repo_of(registry).query(lambda tx: holds.live(tx, "watcher")))
            for step, threshold in enumerate([1, 4, float("nan"), 8]):
                run.save(cut_at(threshold), step=step)

    with Server(registry, project) as server, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("TENSORKEEP_TOKEN", server.secret)
        training = pool.submit(train)
        done = cli(server.url, "eval", "r", "--watch", "--json", *DATA)
        training.result()
    scored = [json.loads(line)["metrics"].get("eval/accuracy") for line in done.out.splitlines()]
    assert (done.code, scored) == (1, [0.7, 1.0, None, 0.6])
    assert registry.evaluations("r@1")[0].details["confusion"] == [[5, 0], [0, 5]]
    assert [checkpoint.step for checkpoint in registry.checkpoints("r")] == [1, 3]


def test_a_server_applies_the_policy_after_each_result_of_a_live_run(registry, project):
    target = Target("default", "r")
    with Server(registry, project) as server, registry.start_run("r") as run:
        backend = backend_of(server.client())
        with watching(backend, target, "eval"):
            for step in (1, 2):
                run.save(cut_at(step), step=step).result()
            registry.set_policy("r", tk.Keep(best="acc:max"))
            run.save(cut_at(3), step=3).result()

            def score(ref):
                return Scored(
                    backend.checkpoints.record(
                        ref, {"acc": backend.checkpoints.get(ref).step}, "eval"
                    )
                )

            scoring = results(backend, target, "eval", score)
            assert [next(scoring).checkpoint.step for _ in range(3)] == [1, 2, 3]
            assert [checkpoint.step for checkpoint in registry.checkpoints("r")] == [3]


def test_a_watcher_that_finds_all_scored_still_applies_the_policy(registry, cli, project):
    with registry.start_run("r") as run:
        for step in (1, 2):
            saved = run.save(cut_at(step), step=step).result()
            backend_of(registry).checkpoints.record(saved.ref, {"acc": 1}, "eval")
    registry.set_policy("r", tk.Keep(last=1))
    assert cli(registry, "eval", "r", "--watch", *DATA).code == 0
    assert [checkpoint.step for checkpoint in registry.checkpoints("r")] == [2]


def test_a_checkpoint_that_fails_is_recorded_and_the_watcher_goes_on(registry, cli, project):
    with registry.start_run("r", config={"classes": 2}) as run:
        run.save({"weight": torch.ones(7, 7)}, step=1)
        run.save(cut_at(float("nan")), step=2)
        run.save(cut_at(5), step=3)
    done = cli(registry, "eval", "r", "--watch", *DATA)
    assert done.code == 1
    assert "scored 1 checkpoint; 2 failed" in done.err
    outcomes = [registry.evaluations(f"r@{step}")[0] for step in (1, 2, 3)]
    assert [each.status for each in outcomes] == ["failed", "failed", "done"]
    assert "NaN" in outcomes[1].error
    assert "scored 0 checkpoints." in cli(registry, "eval", "r", "--watch", *DATA).err


def test_a_model_that_cannot_be_built_fails_no_checkpoint(registry, cli, project):
    with registry.start_run("r") as run:
        run.save(cut_at(5), step=1)
    done = cli(registry, "eval", "r", "--watch", "--model", "nets:broken", "--data", "data.h5")
    assert (done.code, registry.evaluations("r")) == (1, [])


def test_unscored_checkpoints_are_spared_only_while_the_watcher_lives(registry):
    with registry.start_run("r") as run:
        run.save(cut_at(1), step=1)
        run.save(cut_at(2), step=2)
    with watching(backend_of(registry), Target("default", "r"), "eval"):
        assert not registry.prune("r", keep=tk.Keep(last=1)).removed
    assert registry.prune("r", keep=tk.Keep(last=1)).removed


def test_a_watcher_waits_a_while_for_its_run_to_start(registry, cli, project, monkeypatch, caplog):
    monkeypatch.setenv("TENSORKEEP_LEASE_SECONDS", "0.2")
    assert cli(registry, "eval", "r", "--watch", *DATA).code == 1
    monkeypatch.delenv("TENSORKEEP_LEASE_SECONDS")
    caplog.clear()

    def start_late():
        eventually(lambda: "Waiting" in caplog.text)
        registry.start_run("r").close()

    (thread := threading.Thread(target=start_late)).start()
    with watching(backend_of(registry), Target("default", "r"), "eval"):
        assert registry.run("r").name == "r"
    thread.join()


def test_a_watcher_leaves_an_interrupted_run_unless_told_to_wait(
    registry, project, cli, monkeypatch
):
    with registry.start_run("r", config={"classes": 2}) as run:
        run.save(cut_at(5), step=1)
        run.close("interrupted")
    left = cli(registry, "eval", "r", "--watch", *DATA)
    assert (left.code, "With --until-finished" in left.err) == (0, True)

    def resume(_):
        with registry.start_run("r", resume=True) as run:
            run.save(cut_at(3), step=2)

    idling = SimpleNamespace(monotonic=time.monotonic, sleep=resume)
    monkeypatch.setattr("tensorkeep.evaluate.watcher.time", idling)
    assert cli(registry, "eval", "r", "--until-finished", *DATA).code == 0
    assert [each.metrics["eval/accuracy"] for each in registry.checkpoints("r")] == [1.0, 0.8]


def test_a_watcher_follows_its_run_through_a_rename(registry):
    backend, run = backend_of(registry), Target("default", "r")
    with registry.start_run("r") as training:
        for step in range(3):
            training.save(cut_at(step), step=step)

    def score(ref):
        if registry.get(ref).step == 0:
            registry.rename("r", "s")
            with registry.start_run("r") as another:
                another.save(cut_at(9), step=9)
        return Scored(backend.checkpoints.record(ref, {"x": 1}, "e"))

    with watching(backend, run, "e"):
        scored = [str(each.checkpoint) for each in results(backend, run, "e", score)]
    assert scored == ["default/s@0", "default/s@1", "default/s@2"]
