"""Training and managing with nothing but a URL and a token."""

import h5py
import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.backend.http import wire
from tests.server.serving import bearer
from tests.states import assert_same, fresh, saved

HEADER = 40


@pytest.fixture
def trainer(server, project):
    return server.client(scope="train", project=project)


@pytest.mark.parametrize("background", [True, False])
def test_only_what_has_changed_is_sent(server, direct, trainer, project, background):
    state, sent = {"body": fresh(2_000_000), "note": ("a", 1)}, []
    with trainer.start_run(f"{project}/r") as run:
        for step in range(3):
            state["head"] = fresh() if step < 2 else state["head"]
            before = server.received("/v1/packs")
            checkpoint = run.save(state, step=step, background=background).result()
            sent.append(server.received("/v1/packs") - before)
            assert_same(direct.load(checkpoint), state)
    assert sent == [8_040_000 + 2 * HEADER, 40_000 + HEADER, 0]


def test_a_projects_token_sends_what_only_another_project_has(server, direct, trainer, project):
    def sent(registry, name):
        before = server.received("/v1/packs")
        assert_same(direct.load(saved(registry, state, name)), state)
        return server.received("/v1/packs") - before

    state = {"w": fresh()}
    saved(direct, state, f"{project}-other/r")
    assert sent(server.client(scope="train"), f"{project}-third/r") == 0
    assert [sent(trainer, f"{project}/r"), sent(trainer, f"{project}/s")] == [40_000 + HEADER, 0]
    assert_same(direct.load(f"{project}-other/r"), state)


def test_a_run_records_the_trainers_config_and_environment(direct, trainer, project):
    config = {"betas": (0.9, 0.99), 3: float("inf"), "$typed": "ü\0"}
    signature = tk.Signature(shape=(1, 3, 2, 2), labels=["a"])
    for registry, name in (trainer, f"{project}/far"), (direct, f"{project}/near"):
        with registry.start_run(name, config=config, signature=signature) as run:
            run.save({"w": torch.ones(2)}, step=1, metrics={"loss": float("nan")})
        with registry.start_run(name, resume=True) as run:
            assert dict(run.config) == dict(direct.config(name)) == config
    far, near = (direct.attempts(f"{project}/{name}")[0] for name in ("far", "near"))
    assert far.environment == near.environment


def test_samples_are_attached_and_files_imported(trainer, direct, project, tmp_path):
    with h5py.File(tmp_path / "batch.h5", "w") as file:
        file["image"] = np.arange(12.0).reshape(3, 4)
    with trainer.start_run(f"{project}/r") as run:
        run.attach_samples(tmp_path / "batch.h5", step=2)
    (attached,) = trainer.attachments(run)
    assert trainer.attachment_path(attached).read_bytes() == (tmp_path / "batch.h5").read_bytes()

    (tmp_path / "old").mkdir()
    torch.save(state := {"w": fresh()}, tmp_path / "old/step_7.pt")
    for _ in range(2):
        trainer.import_path(tmp_path / "old", run=f"{project}/old")
    assert [each.step for each in direct.checkpoints(f"{project}/old")] == [7]
    assert_same(direct.load(f"{project}/old"), state)


def test_a_pruning_warning_reaches_the_trainer(trainer, project, caplog):
    with trainer.start_run(f"{project}/r", keep=tk.Keep(last=1, max_bytes=1)) as run:
        run.save({"w": fresh()}, step=1)
    (warning,) = caplog.messages
    assert "cannot fit in max_bytes" in warning


def test_what_a_save_prunes_is_audited_under_the_token(trainer, direct, project):
    with trainer.start_run(f"{project}/r", keep=tk.Keep(last=1)) as run:
        for step in (1, 2):
            run.save({"w": fresh()}, step=step)
    policy, removal = direct.audit(f"{project}/")
    assert (removal.action, removal.actor) == ("remove", policy.actor)
    assert removal.actor.startswith("token ")


NEEDS = {
    "train": [
        lambda r, p: r.start_run(f"{p}/new").close(),
        lambda r, p: r.set_policy(f"{p}/r", tk.Keep(last=9)),
    ],
    "manage": [
        lambda r, p: r.set_policy(f"{p}/", tk.Keep(last=9)),
        lambda r, p: r.pin(f"{p}/r@1"),
        lambda r, p: r.unpin(f"{p}/r@1"),
        lambda r, p: r.remove(f"{p}/r@1"),
        lambda r, p: r.undelete(f"{p}/r@1"),
        lambda r, p: r.prune(f"{p}/", keep=tk.Keep(last=1)),
    ],
}


@pytest.mark.parametrize(("scope", "lower"), [("train", "evaluate"), ("manage", "train")])
def test_each_change_needs_its_scope_and_is_audited_under_the_token(
    server, direct, project, scope, lower
):
    for step in (1, 2):
        saved(direct, {"w": fresh()}, f"{project}/r", step)
    weak, strong = (server.client(scope=each, project=project) for each in (lower, scope))
    for call in NEEDS[scope]:
        before = direct.audit(f"{project}/"), direct.runs(project)
        with pytest.raises(tk.InvalidInputError, match=f"--scope {scope}"):
            call(weak, project)
        assert (direct.audit(f"{project}/"), direct.runs(project)) == before
        call(strong, project)
    events = direct.audit(f"{project}/")
    assert len(events) == {"train": 1, "manage": 6}[scope]
    (actor,) = {each.actor for each in events}
    assert actor.startswith("token ")


def test_a_reader_may_preview_a_pruning(server, direct, project):
    for step in (1, 2):
        saved(direct, {"w": fresh()}, f"{project}/r", step)
    plan = server.client(scope="read").prune(f"{project}/", keep=tk.Keep(last=1), dry_run=True)
    assert [each.checkpoint.step for each in plan.removed] == [1]
    assert len(direct.checkpoints(f"{project}/r")) == 2


def test_a_state_too_large_for_a_commit_is_refused_and_the_run_goes_on(
    trainer, direct, project, monkeypatch
):
    monkeypatch.setattr(wire, "MAX_COMMIT", 1 << 20)
    with trainer.start_run(f"{project}/r") as run:
        with pytest.raises(tk.InvalidInputError, match="up to 1 MiB"):
            run.save({"text": "x" * (2 << 20)}, step=1, background=False)
        run.save({"text": "x"}, step=2)
    assert [each.step for each in direct.checkpoints(f"{project}/r")] == [2]


def test_a_token_without_secrets_gets_none_from_any_route(server, direct, project, cli):
    config = {"width": 3, "wandb": {"api_key": "hunter2"}, "data": "s3://me:hunter2@bucket/x"}
    state = {"model": {"token": fresh()}, "hyper_parameters": config}
    with direct.start_run(name := f"{project}/r", config=config) as run:
        run.save(state, step=1)
    secret = cli(direct, "token", "create", project, "--hide-secrets").out.strip()
    hidden = {"width": 3, "wandb": {"api_key": "***"}, "data": "s3://me:***@bucket/x"}
    reader = tk.Registry(server.url, token=secret)
    assert_same(reader.load(name), state | {"hyper_parameters": hidden})
    assert (reader.config(name), server.client(scope="read").config(name)) == (hidden, config)

    query = dict.fromkeys(["ref", "run", "target"], name) | {"metric": "loss"}
    paths = server.http.get("/openapi.json").json()["paths"]
    replies = [
        server.http.get(path, params=query, headers=bearer(secret))
        for path in paths
        if "get" in paths[path]
    ]
    assert sum(reply.is_success for reply in replies) > 15
    assert [reply.url.path for reply in replies if b"hunter2" in reply.content] == []
    refused = cli(direct, "token", "create", "t", "--scope", "train", "--hide-secrets")
    assert "for `read` and `evaluate` tokens" in refused.err
