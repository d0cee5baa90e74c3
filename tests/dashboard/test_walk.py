"""Each view in turn: with hostile names, and on each kind of registry that a team runs."""

import shutil
from contextlib import ExitStack

import h5py
import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import tensorkeep as tk
from tensorkeep.evaluate.evaluator import score_checkpoint
from tests.dashboard.browser import dashboard
from tests.dashboard.using import HOSTILE, drawn, figure, press, row, steps, visit
from tests.server.serving import Server
from tests.services import use_s3
from tests.tracking import servers
from tests.tracking.conftest import empty_database

__all__ = ["empty_database"]


def test_markup_in_names_and_values_is_text_and_secrets_are_hidden(
    page, server, shared_registry, tmp_path
):
    with h5py.File(tmp_path / f"{HOSTILE}.h5", "w") as file:
        file[HOSTILE] = [HOSTILE, "b"]
        file[HOSTILE].attrs[HOSTILE] = HOSTILE
    config = {HOSTILE: HOSTILE, "api_key": "hunter2"}
    with shared_registry.start_run(HOSTILE, project=HOSTILE, config=config) as run:
        for step in (1, 2):
            run.save({HOSTILE: torch.ones(2)}, step=step, metrics={HOSTILE: 1})
        run.attach_samples(tmp_path / f"{HOSTILE}.h5")
        run.log_samples(HOSTILE, {HOSTILE: [HOSTILE]}, step=2)
    shared_registry.annotate(run, tags={"why": HOSTILE}, note=HOSTILE)
    ref = f"{HOSTILE}/{HOSTILE}"
    shared_registry.remove(f"{ref}@1")
    attached = f"attached/{shared_registry.attachments(ref)[0].id}"
    for view, selection, last in [
        ("", {"compare": ref, "metric": HOSTILE}, "h2"),
        ("run", {"run": ref}, "td .mono"),
        ("checkpoint", {"run": ref}, "h2"),
        ("predictions", {"run": ref}, "h1"),
        ("storage", {"tab": "policy", "target": ref, "best": f"{HOSTILE}:min"}, "td"),
        ("storage", {"tab": "trash"}, ".entry"),
        ("samples", {"file": attached, "view": "tree", "path": HOSTILE}, "td .mono"),
        ("run", {"run": f"{HOSTILE}/missing"}, "[role=alert]"),
    ]:
        visit(page, server, view, **selection)
        expect(page.locator(last).filter(has_text=HOSTILE).first).to_be_visible()
        expect(page.locator("[data-test-script-state=notRunning]")).to_be_attached()
        assert not page.locator("img[src=x], img[src=j], .katex, strong:text-is('bold')").count()
        assert "hunter2" not in page.content()


@pytest.fixture(scope="module")
def team(postgres, s3, empty_database, tmp_path_factory):
    """PostgreSQL, S3 and an MLflow server, with a sweep of two segmenters and a promoted one."""
    folder = tmp_path_factory.mktemp("team")
    mlflow = servers.Server(folder)
    shutil.copy(empty_database, folder / "server.db")
    image = np.random.default_rng(0).random((3, 4, 6, 8, 8), "f4")
    label = (image[:, 0] > 0.5).astype("u1")
    with h5py.File(folder / "scans.h5", "w") as file:
        file.update(image=image, label=label)
    (folder / "notes.txt").write_text("Four modalities.")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("TENSORKEEP_CACHE", str(folder / "cache"))
        stack.callback(mlflow.stop)
        mlflow.start()
        url = postgres.url(postgres.create_database())
        registry = tk.Registry(url, store=use_s3(s3, patch), mlflow=mlflow.uri)
        for lr in (0.1, 0.2):
            with registry.start_run(f"brain/lr-{lr}", config={"lr": lr}) as run:
                for step in (1, 2):
                    model = torch.nn.Conv3d(4, 2, 1)
                    run.save(model, step=step, metrics={"val_loss": lr / step})
                    fields = {"image": image, "label": label, "prediction": label * (step - 1)}
                    run.log_samples("val", fields, step=step)
                run.attach(folder / "notes.txt")
        score_checkpoint(registry, "brain/lr-0.1", model, folder / "scans.h5")
        registry.promote("brain/lr-0.1", "tumour", alias="champion")
        yield registry


@pytest.fixture(params=["direct", "served"])
def team_dashboard(request, team, tmp_path):
    with ExitStack() as stack:
        connection = {"TENSORKEEP_URL": team.url}
        if request.param == "served":
            served = stack.enter_context(Server(team, tmp_path))
            connection = {"TENSORKEEP_URL": served.url, "TENSORKEEP_TOKEN": served.token("manage")}
        server = stack.enter_context(dashboard(tmp_path, **connection))
        yield server
        assert "Traceback" not in server.log.read_text()


def test_every_view_of_a_teams_registry(page, team, team_dashboard):
    def follow(name, scope=page):
        drawn(page)
        expect(page.get_by_role("alert")).to_have_count(0)
        scope.get_by_role("link", name=name).first.click()

    visit(page, team_dashboard, "", view="sweep", metric="val_loss", best="val_loss:min")
    expect(page.get_by_text("The best is")).to_contain_text("brain / lr-0.1 with 0.05")
    follow("lr-0.1")
    expect(page.get_by_role("img", name="val_loss, from 1 to 2")).to_be_visible()
    with page.expect_download() as download:
        press(
            page.get_by_test_id("stHorizontalBlock").filter(has_text="notes.txt").last, "Download"
        )
    assert download.value.path().read_text() == "Four modalities."

    follow("Predictions over training")
    expect(page.locator("img[alt=prediction]").first).to_be_visible()
    follow("Open in Samples")
    expect(page.get_by_role("heading", name="Sample 0")).to_be_visible()
    expect(page.locator("img[alt=label]").first).to_be_visible()

    follow("Models")
    expect(row(page, "@champion")).to_contain_text("0.05")
    follow("brain/lr-0.1@2")
    expect(row(page, "weight")).to_contain_text("2×4×1×1×1")
    follow("Difference")
    expect(page.get_by_text("2 changed")).to_be_visible()
    follow("Evaluation")
    expect(page.locator(".card img[alt=truth]")).to_have_count(3)

    follow("Storage")
    expect(figure(page, "Checkpoints")).to_have_text("4")
    follow("Policy", row(page, "lr-0.2"))
    page.get_by_label("Last", exact=True).fill("1")
    page.keyboard.press("Enter")
    expect(figure(page, "Go to the trash")).to_have_text("1")
    press(page, "Apply")
    press(page, "Apply the policy")
    expect(page.get_by_text("is applied: 1 checkpoint")).to_be_visible()
    assert steps(team, "brain/lr-0.2") == [2]
    team.set_policy("brain/lr-0.2", None)
    follow("Trash")
    press(page, "Undelete")
    expect(page.get_by_text("brain/lr-0.2@1 is back")).to_be_visible()
    follow("Audit log")
    expect(row(page, "undelete").first).to_contain_text("brain/lr-0.2@1")
