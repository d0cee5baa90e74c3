import re

from playwright.sync_api import expect

from tests.dashboard.using import fill, row, train, visit


def test_runs_are_filtered_sorted_and_compared(page, server, shared_registry):
    for name, lr, count in (("fast", 0.1, 4), ("slow", 0.001, 1), ("slower", 0.0001, 2)):
        config = {"optimizer": {"lr": lr}, "seed": 7}
        train(shared_registry, name, range(1, count + 1), project="sweep", config=config)
    visit(page, server, "", project="sweep", metric="val_loss")
    cells = ["", "sweep / fast", "finished", "4", "2.5", "0.5", "4", "16.0 kB", re.compile(".")]
    expect(row(page, "fast").get_by_role("cell")).to_have_text(cells)
    page.get_by_role("link", name="Step").click()
    expect(page.locator("td strong")).to_have_text(["slow", "slower", "fast"])
    fill(page, "Filter", "lr<0.01")
    expect(page.locator("td strong")).to_have_text(["slow", "slower"])

    page.get_by_label("Compare sweep/slow", exact=True).click()
    page.get_by_label("Compare sweep/slower").click()
    expect(page.get_by_role("img", name="slow, slower, from 1 to 2")).to_be_visible()
    page.reload()
    expect(page.locator("table").last.locator("td")).to_have_text(
        ["optimizer.lr", "0.001", "0.0001"]
    )

    page.get_by_role("link", name="sweep / slower").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("sweep / slower")
    page.go_back()
    expect(page.get_by_label("Filter", exact=True)).to_have_value("lr<0.01")
