import math
import subprocess
import sys

import mlflow
import pytest
import torch

from tensorkeep.catalog import checkpoints, journal, outbox
from tensorkeep.errors import ConflictError, UnavailableError
from tensorkeep.tracking import names, run_sender
from tests.support import repo_of

STATE = {"w": torch.ones(2)}


def test_awkward_names_and_values_arrive_and_stay_exact_in_the_catalog(local):
    metrics = {"mAP@0.5": 1.0, "mAP_0.5": 2.0, "acc (%)": 3.0, "f1[macro]": 4.0}
    config = {"note": "x" * 10_000, "a=b": 1, "api_key": "hunter2", **{i: i for i in range(150)}}
    with local.registry.start_run("r.1 (b)", config=config) as run:
        run.log(metrics, step=0)
        run.save(STATE, step=0)
    local.sync()

    (remote,) = local.runs()
    assert remote.info.run_name == "r.1 (b)"
    assert remote.data.metrics == {names.key(name): value for name, value in metrics.items()}
    assert len(remote.data.params) == 153
    assert remote.data.params["note"] == "x" * 5999 + "…"
    assert remote.data.params["api_key"] == "***"
    text = mlflow.artifacts.load_text(f"runs:/{remote.info.run_id}/config.yaml")
    assert "x" * 10_000 in text
    assert "hunter2" not in text
    assert list(local.models()) == ["r_1_b_-step-0"]
    assert local.registry.history("r.1 (b)", "mAP@0.5") == [(0, 1.0)]


def test_a_run_resumed_with_another_learning_rate_keeps_both(local):
    for step, lr in enumerate([0.1, 0.01]):
        with local.registry.start_run("r", config={"lr": lr, "n": 3}, resume=True) as run:
            run.log({"loss": lr}, step=step)
            local.sync()
            assert local.runs()[0].info.status == "RUNNING"
        local.sync()

    (remote,) = local.runs()
    assert remote.info.status == "FINISHED"
    assert remote.data.params == {"lr": "0.1", "n": "3", "config-2/lr": "0.01"}
    assert local.history(remote, "loss") == [(0, 0.1), (1, 0.01)]
    files = [each.path for each in local.client.list_artifacts(remote.info.run_id)]
    assert sorted(files) == ["config-2.yaml", "config.yaml"]


def test_a_long_backlog_arrives_whole(local):
    with local.registry.start_run("r") as run:
        for step in range(4500):
            run.log({"loss": step / 2}, step=step)
    assert local.sync() == 4502
    assert local.history(local.runs()[0], "loss") == [(step, step / 2) for step in range(4500)]
    assert local.sync() == 0


def test_many_metrics_arrive_at_once_and_only_once(local, monkeypatch):
    def log(step):
        run.log({f"m{number}": step for number in range(40)}, step=step)
        run._owned.recorder.flush()

    def overtaken(*arguments):
        log(0)  # A step that goes back empties the journal.
        send(*arguments)

    send = run_sender.log_metrics
    with local.registry.start_run("r") as run:
        log(1)
        log(2)
        assert repo_of(local.registry).query(outbox.size) == 81
        assert local.sync() == 81
        run.save(STATE, step=3, metrics={"m0": 3}).result()
        log(4)
        assert local.sync() == 42
        log(5)
        with monkeypatch.context() as patch:
            patch.setattr(run_sender, "log_metrics", overtaken)
            assert local.sync() == 40
    assert local.sync() == 41
    assert local.history(local.runs()[0], "m0") == [(step, step) for step in range(6)]


def test_points_still_arrive_after_a_restored_catalog_has_lost_some(local):
    with local.registry.start_run("r") as run:
        for step in range(9):
            run.log({f"m{number}": step for number in range(40)}, step=step)
            run._owned.recorder.flush()
            local.sync()
            if step == 6:
                with repo_of(local.registry).write() as tx:
                    journal.clear(tx, run._owned.recorder._run.id)
        run.log({"m0": 9, "new": 9}, step=9)
    local.sync()
    assert local.history(local.runs()[0], "m0") == [(step, step) for step in range(10)]


def test_a_checkpoints_metrics_reach_its_model_and_count_once_in_the_run(local):
    with local.registry.start_run("r") as run:
        first = run.save(STATE, step=1, metrics={"val": 0.5}).result()
        local.sync()
        second = run.save(STATE, step=2, metrics={"val": math.nan}).result()
    local.registry.record(first, {"test": 0.25})
    local.registry.record(second, {"test": 0.75})
    local.sync()

    models, (remote,) = local.models(), local.runs()
    assert {m.key: m.value for m in models["r-step-1"].metrics} == {"val": 0.5, "test": 0.25}
    assert {m.key: m.value for m in models["r-step-2"].metrics} == {"test": 0.75}
    assert str(local.history(remote, "val")) == "[(1, 0.5), (2, nan)]"
    assert local.history(remote, "test") == [(1, 0.25), (2, 0.75)]


def test_what_was_sent_but_not_noted_before_a_crash_is_not_doubled(local, monkeypatch):
    with local.registry.start_run("r", config={"lr": 1}) as run:
        run.log({"loss": 2.0}, step=0)
        run.save(STATE, step=0, metrics={"val": 3.0})
    crashes = set()

    def crashing_once(note):
        def call(tx, *arguments, **options):
            if (which := repr((note, arguments, options))) not in crashes:
                crashes.add(which)
                raise UnavailableError("crashed")
            note(tx, *arguments, **options)

        return call

    for name in ("drop", "note_sent", "set_mlflow_run"):
        monkeypatch.setattr(outbox, name, crashing_once(getattr(outbox, name)))
    monkeypatch.setattr(checkpoints, "update", crashing_once(checkpoints.update))
    for _ in range(7):  # Three messages, the points, the model's id, and the run's start and end.
        with pytest.raises(UnavailableError, match="crashed"):
            local.sync()
    local.sync()

    (remote,) = local.runs()
    assert local.history(remote, "loss") == [(0, 2.0)]
    assert local.history(remote, "val") == [(0, 3.0)]
    assert len(local.client.get_run(remote.info.run_id).outputs.model_outputs) == 1
    assert len(local.client.search_logged_models([remote.info.experiment_id])) == 1


def test_the_model_of_a_freed_checkpoint_is_deleted(local):
    with local.registry.start_run("r") as run:
        old = run.save(STATE, step=1).result()
        run.save(STATE, step=2)
    local.sync()
    local.registry.remove(old)
    local.registry.gc(empty_trash=True)
    local.sync()
    assert list(local.models()) == ["r-step-2"]


def test_failed_and_killed_runs_end_as_such(local):
    with pytest.raises(ZeroDivisionError), local.registry.start_run("failed"):
        raise ZeroDivisionError
    local.registry.start_run("interrupted").close("interrupted")
    script = "import os, sys, tensorkeep as tk\n"
    script += "tk.Registry(sys.argv[1], mlflow=False).start_run('killed'); os._exit(0)"
    environment = {"TENSORKEEP_LEASE_SECONDS": "0.01"}
    subprocess.run([sys.executable, "-c", script, local.folder], env=environment, check=True)
    local.sync()
    assert [each.info.status for each in local.runs()] == ["FAILED", "KILLED", "KILLED"]
    assert local.sync() == 0


def test_a_run_deleted_in_mlflow_holds_nothing_up_and_returns_when_resumed(local):
    with local.registry.start_run("r", config={"lr": 1}) as run:
        local.sync()
        local.client.delete_run(local.runs()[0].info.run_id)
        run.log({"loss": 1.0}, step=0)
        run.save(STATE, step=0)
    local.sync()
    assert local.runs() == []
    assert repo_of(local.registry).query(outbox.size) == 0

    local.registry.start_run("r", resume=True).close()
    local.sync()
    assert [each.data.params for each in local.runs()] == [{"lr": "1"}]


def test_a_deleted_experiment_is_named_and_other_projects_go_on(local):
    experiment = local.client.create_experiment("old")
    local.client.delete_experiment(experiment)
    local.registry.start_run("a", project="old").close()
    local.registry.start_run("b").close()
    with pytest.raises(ConflictError, match=f"mlflow experiments restore -x {experiment}"):
        local.sync()
    assert len(local.runs()) == 1

    local.client.restore_experiment(experiment)
    local.sync()
    assert [each.info.run_name for each in local.runs("old")] == ["a"]


def test_the_callers_active_run_is_used_and_left_running(local):
    with mlflow.start_run(run_name="mine") as mine:
        mlflow.log_param("lr", "1e-1")
        mlflow.log_text("mine", "config.yaml")
        with local.registry.start_run("r", config={"lr": 0.1}) as run:
            run.log({"loss": 1.0}, step=0)
        local.sync()
        remote = local.client.get_run(mine.info.run_id)
    assert (remote.info.run_name, remote.info.status) == ("mine", "RUNNING")
    assert remote.data.metrics == {"loss": 1.0}
    assert remote.data.params == {"lr": "1e-1", "config-1/lr": "0.1"}
    assert mlflow.artifacts.load_text(f"runs:/{mine.info.run_id}/config.yaml") == "mine"
    assert local.client.get_experiment_by_name("default") is None


def test_files_that_cannot_be_stored_do_not_hold_up_the_metrics(local, tmp_path):
    (tmp_path / "file").touch()
    local.client.create_experiment("default", str(tmp_path / "file" / "under"))
    with local.registry.start_run("r", config={"lr": 1}) as run:
        run.log({"loss": 1.0}, step=0)
    local.sync()
    (remote,) = local.runs()
    assert remote.data.metrics == {"loss": 1.0}
    assert remote.data.tags["tensorkeep.warning"].startswith("No config.yaml")


def test_a_run_with_many_models_is_fetched_once_and_again_if_it_is_deleted(local, monkeypatch):
    monkeypatch.setattr(run_sender, "_MANY_OUTPUTS", 1)
    fetched, fetch = [], run_sender.RunSender._fetch
    with local.registry.start_run("r") as run:
        run.save(STATE, step=0).result()
        local.sync()
        monkeypatch.setattr(run_sender.RunSender, "_fetch", lambda s: fetched.append(1) or fetch(s))
        for step in (1, 2, 3):
            run.save(STATE, step=step).result()
            local.sync()
        (remote,) = local.runs()
        outputs = local.client.get_run(remote.info.run_id).outputs.model_outputs
        assert (sorted(each.step for each in outputs), len(fetched)) == ([0, 1, 2, 3], 1)
        local.client.delete_run(remote.info.run_id)
        run.save(STATE, step=4).result()
        local.sync()
        assert repo_of(local.registry).query(outbox.size) == 0
        assert "r-step-4" not in local.models()
