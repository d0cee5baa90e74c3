import socket

import pytest
from playwright.sync_api import expect

import tensorkeep as tk
from tensorkeep.catalog import outbox
from tensorkeep_dashboard.views.storage import page as storage, trash
from tests.dashboard.drawing import button, draw, text
from tests.dashboard.using import figure, fill, press, row, steps, train, visit
from tests.support import repo_of


def test_a_policy_is_previewed_and_applied_and_a_removal_undone(page, server, shared_registry):
    train(shared_registry, "long", range(1, 7), project="tidy")
    train(shared_registry, "own", range(11, 14), project="tidy", keep=tk.Keep(last=3))
    visit(page, server, "storage", tab="policy", target="tidy/")
    fill(page, "Last", "0")
    expect(page.get_by_role("alert")).to_contain_text("at least 1")
    fill(page, "Last", "2")
    fill(page, "Best by", "val_loss:min")
    expect(figure(page, "Go to the trash")).to_have_text("3")
    expect(row(page, "long@2")).to_contain_text("best val_loss")
    expect(figure(page, "Freed once it is emptied")).to_have_text("12.0 kB")
    expect(page.get_by_role("img", name="What stays and goes")).to_be_visible()
    press(page, "Apply")
    expect(page.get_by_role("dialog")).to_contain_text("moves 3 checkpoints")
    assert steps(shared_registry, "tidy/long") == [1, 2, 3, 4, 5, 6]
    press(page, "Apply the policy")
    expect(page.get_by_text("3 checkpoints in the trash")).to_be_visible()
    assert steps(shared_registry, "tidy/long") == [2, 5, 6]
    assert steps(shared_registry, "tidy/own") == [11, 12, 13]
    assert shared_registry.policies()["tidy/"] == tk.Keep(last=2, best="val_loss:min")

    page.get_by_role("link", name="Trash").click()
    entry = page.locator("[class*=st-key-trashed-]").filter(has_text="tidy/long@3")
    press(entry, "Undelete")
    expect(page.get_by_text("tidy/long@3 is back")).to_be_visible()
    assert steps(shared_registry, "tidy/long") == [2, 3, 5, 6]
    page.get_by_role("link", name="Audit log").click()
    expect(row(page, "undelete").first).to_contain_text("tidy/long@3")
    page.get_by_role("link", name="Space").click()
    expect(row(page, "tidy / long")).to_contain_text("16.0 kB")


def test_a_changed_plan_is_asked_about_again_before_a_policy_is_cleared(
    page, server, shared_registry
):
    train(shared_registry, "cleared/own", range(1, 5), keep=tk.Keep(last=9))
    shared_registry.set_policy("cleared/", tk.Keep(last=1))
    shared_registry.pin("cleared/own@1")
    visit(page, server, "storage", tab="policy", target="cleared/own")
    page.get_by_role("link", name="Preview clearing the policy").click()
    expect(figure(page, "Go to the trash")).to_have_text("2")
    press(page, "Clear the policy")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("moves 2 checkpoints")
    shared_registry.unpin("cleared/own@1")
    press(page, "Clear it")
    expect(dialog).to_contain_text("The plan has changed")
    expect(dialog).to_contain_text("moves 3 checkpoints")
    assert steps(shared_registry, "cleared/own") == [1, 2, 3, 4]
    assert "cleared/own" in shared_registry.policies()
    press(page, "Clear it")
    expect(page.get_by_text("is cleared: 3 checkpoints in the trash")).to_be_visible()
    last = page.get_by_label("Last", exact=True)
    expect(last).to_have_count(1)  # The old form stays until the new one is drawn.
    expect(last).to_have_value("1")
    assert steps(shared_registry, "cleared/own") == [4]
    assert "cleared/own" not in shared_registry.policies()


def test_on_a_phone_a_run_is_undeleted_and_the_trash_emptied(page, server, shared_registry):
    leased, freed, _ = train(shared_registry, "emptied/segmentation", [1, 2, 3])
    train(shared_registry, "emptied/whole", [4, 5])
    for each in (leased, freed):
        shared_registry.remove(each)
    shared_registry.remove_run("emptied/whole")
    page.set_viewport_size({"width": 390, "height": 900})
    visit(page, server, "storage", tab="trash", q="emptied/")
    entries = page.locator("[class*=st-key-trashed-]")
    expect(entries).to_have_count(3)
    name = page.get_by_role("link", name="emptied/segmentation@1")
    assert name.evaluate("link => link.getClientRects().length") == 1
    press(entries.filter(has_text="with its metrics, 2 checkpoints"), "Undelete")
    expect(page.get_by_text("The run emptied/whole is back")).to_be_visible()
    assert steps(shared_registry, "emptied/whole") == [4, 5]

    with shared_registry.lease(leased):
        press(page, "Empty the trash")
        press(page, "Delete it all")
        expect(page.get_by_text("1 item stayed")).to_contain_text("segmentation@1: leased by")
    assert [item.checkpoint.step for item in shared_registry.trash()] == [1]


def test_emptying_the_trash_while_mlflow_is_down_says_what_stayed(registry):
    mirrored, unknown, _ = train(registry, "r", [1, 2, 3])
    for each in (mirrored, unknown):
        registry.remove(each)
    with repo_of(registry).change() as tx:
        outbox.mark_mirrored(tx, mirrored.id)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        first, why = trash.empty(tk.Registry(registry.url, mlflow=uri)).splitlines()
    assert first.startswith("1 item stayed, and 1 left the trash")
    assert why == "default/r@1: MLflow did not answer whether it is registered."


@pytest.mark.parametrize("target", ["default/typo", "typo/"])
def test_an_unknown_target_is_a_message_and_not_another_target(registry, target):
    train(registry, "r", [1, 2])
    app = draw(storage, registry, tab="policy", target=target, last="1")
    assert f"There is no run or project {target}." in text(app)
    assert (app.selectbox[0].value, len(app.button)) == (None, 0)


def test_the_preview_has_outranked_runs_and_the_attachments_that_go(registry):
    train(registry, "p/worse", [4])
    with registry.start_run("p/better") as run:
        for step in (1, 2):
            run.log_samples("val", {"x": [step]}, step=step)
    train(registry, "p/better", [2], resume=True)
    rules = {"best": "val_loss:min", "best_runs": "1", "samples_last": "1"}
    app = draw(storage, registry, tab="policy", target="p/", read_only=True, **rules)
    assert "worse@4 goes run ranks 2 of 2 by val_loss" in text(app)
    assert "val better 1 older than samples_last=1" in text(app)
    assert "val better 2" not in text(app)
    assert button(app, "Apply").disabled


def test_a_plan_that_changes_before_the_first_click_is_pointed_out(registry):
    train(registry, "r", [1, 2])
    app = draw(storage, registry, tab="policy", target="default/r", last="1")
    train(registry, "r", [3], resume=True)
    said = text(button(app, "Apply").click().run())
    assert "The plan has changed" in said
    assert "moves 2 checkpoints" in said
