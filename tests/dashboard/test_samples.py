import h5py
import numpy as np
from playwright.sync_api import expect

from tests.dashboard.using import figure, fill, params, press, row, visit


def test_a_sample_shows_with_its_overlays(page, server):
    visit(page, server, "samples", file="data0/corners.h5", view="gallery")
    page.get_by_role("link", name="Next").click()
    page.get_by_role("link", name="sample_27").click()
    expect(figure(page, "max")).to_have_text("27")
    expect(page.locator(".card", has_text="label")).to_contain_text("127")
    page.get_by_role("combobox", name="Mask or heat map").click()
    page.get_by_role("option", name="heatmap").click()
    layers = page.locator(".picture").filter(has=page.get_by_alt_text("junc_points")).locator("img")
    expect(layers).to_have_count(3)
    expect(layers.nth(1)).to_have_js_property("naturalWidth", 16)
    assert layers.nth(2).evaluate("image => image.decode().then(() => image.width)") > 300
    fill(page, "Sample", "4")
    expect(figure(page, "max")).to_have_text("4")
    assert (params(page)["sample"], params(page)["overlay"]) == (["4"], ["heatmap"])

    page.get_by_text("Tree", exact=True).click()
    page.locator(".tree").get_by_role("link", name="sample_10").click()
    page.locator(".tree").get_by_role("link", name="junc_points").click()
    expect(row(page, "13").last.get_by_role("cell")).to_have_text(["1", "9", "13"])


def test_only_offered_files_open(page, server, folder):
    visit(page, server, "samples", file="data0/../private.h5")
    expect(page.get_by_role("status")).to_contain_text("not among the files")
    visit(page, server, "samples", file="data0/shortcut.h5")
    expect(page.get_by_role("alert")).to_contain_text("outside the --data folders")

    with h5py.File(folder / "upload.h5", "w") as file:
        file["own"] = np.arange(5)
        file["link"] = h5py.ExternalLink(str(folder / "data" / "corners.h5"), "/sample_0")
    press(page, "Upload")
    page.locator("input[type=file]").set_input_files(folder / "upload.h5")
    expect(row(page, "own")).to_contain_text("int64")
    expect(row(page, "link")).to_contain_text("outside the allowed folders")
