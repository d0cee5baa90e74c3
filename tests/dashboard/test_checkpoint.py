from playwright.sync_api import expect

import tensorkeep as tk
from tests.dashboard.using import figure, press, row, steps, train, visit


def test_a_checkpoint_is_inspected_pinned_and_removed(page, server, shared_registry):
    saved = train(shared_registry, "inspected", [2, 3], keep=tk.Keep(last=5))
    visit(page, server, "run", run="default/inspected")
    page.get_by_role("link", name="step 3").click()
    expect(row(page, "module.fc.weight").get_by_role("cell").nth(1)).to_have_text("fc.weight")
    expect(figure(page, "mean")).to_have_text("3")
    expect(page.get_by_text("last 1 of 5")).to_be_visible()
    expect(page.locator("code")).to_contain_text(f'load_into(model, "{saved[1].ref}")')
    page.get_by_role("link", name="Difference").click()
    expect(row(page, "fc.weight")).to_contain_text("50%")

    press(page, "Pin")
    expect(page.get_by_role("status")).to_contain_text("is pinned")
    press(page, "Remove")
    press(page, "Move it to the trash")
    expect(page.get_by_role("alert")).to_contain_text("is protected")
    press(page, "Cancel")
    press(page, "Unpin")
    press(page, "Unpin it")
    expect(page.get_by_role("status")).to_contain_text("no longer pinned")
    press(page, "Remove")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert steps(shared_registry, "inspected") == [2, 3]
    press(page, "Move it to the trash")
    expect(page.get_by_text("Why it was removed")).to_be_visible()
    assert steps(shared_registry, "inspected") == [2]
