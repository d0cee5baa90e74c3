from playwright.sync_api import expect

import tensorkeep as tk
from tests.dashboard.using import figure, fill, press, row, steps, train, visit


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
    expect(row(page, "undelete")).to_contain_text("tidy/long@3")
    page.get_by_role("link", name="Space").click()
    expect(row(page, "tidy / long")).to_contain_text("16.0 kB")
