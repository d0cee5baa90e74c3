import h5py
import numpy as np
from playwright.sync_api import expect

from tests.dashboard.test_pictures import scan
from tests.dashboard.using import figure, fill, params, press, row, visit


def test_a_sample_shows_with_its_overlays(page, server):
    visit(page, server, "samples", file="data0/corners.h5", view="gallery")
    fill(page, "Page", "2")
    page.get_by_role("link", name="sample_27").click()
    expect(figure(page, "max")).to_have_text("27")
    expect(page.locator(".card", has_text="label")).to_contain_text("127")
    page.get_by_role("combobox", name="Mask or heat map").click()
    page.get_by_role("option", name="heatmap").click()
    layers = page.locator(".picture").filter(has=page.get_by_alt_text("junc_points")).locator("img")
    expect(layers).to_have_count(3)
    expect(layers.nth(1)).to_have_js_property("naturalWidth", 16)
    assert layers.nth(2).evaluate("image => image.decode().then(() => image.width)") > 300
    fill(page, "Sample, typed", "4")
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


def choose(page, label, option):
    page.get_by_role("combobox", name=label).click()
    page.get_by_role("option").filter(has_text=option).click()


def test_files_of_one_name_stay_apart(page, server, shared_registry, tmp_path):
    with shared_registry.start_run("twice", project="samples") as run:
        for caption in ("first", "second"):
            run.log_samples("val", {"caption": [caption]}, step=1)
    attached = shared_registry.attachments(run)
    visit(page, server, "samples", file=f"attached/{attached[1].id}")
    for attachment, caption in zip(attached, ("first", "second"), strict=True):
        page.get_by_role("combobox", name="File").fill("samples/twice")
        page.get_by_role("option").filter(has_text=attachment.id[-6:]).click()
        expect(page.locator(".card")).to_contain_text(caption)
        assert params(page)["file"] == [f"attached/{attachment.id}"]

    press(page, "Upload")
    for member in ("earlier", "later"):
        (tmp_path / member).mkdir()
        with h5py.File(tmp_path / member / "same.h5", "w") as file:
            file[member] = 1
        page.locator("input[type=file]").set_input_files(tmp_path / member / "same.h5")
        expect(row(page, member)).to_contain_text("int64")
    page.keyboard.press("Escape")
    page.get_by_role("combobox", name="File").fill("same.h5")
    page.get_by_role("option").filter(has_text="same.h5").last.click()
    expect(row(page, "earlier")).to_contain_text("int64")


def test_a_scan_is_browsed_by_set_name_channel_and_slice(page, server, shared_registry, tmp_path):
    image, label = scan()
    with h5py.File(tmp_path / "scans.h5", "w") as file:
        for scale, name in enumerate(("train/case_1", "val/case_2", "val/case_3"), 1):
            file[f"{name}/image"] = image * scale + np.arange(4)[:, None, None, None]
            file[f"{name}/label"] = label
    with shared_registry.start_run("scans", project="samples") as run:
        run.attach_samples(tmp_path / "scans.h5")
    visit(page, server, "samples", file=f"attached/{shared_registry.attachments(run)[0].id}")
    expect(page.locator(".legend .labels span")).to_have_text(["1", "2"])
    choose(page, "Set", "/val")
    expect(figure(page, "max")).to_have_text("1,000")
    fill(page, "Sample's name", "case_3")
    expect(figure(page, "max")).to_have_text("1,500")
    page.get_by_role("radiogroup", name="Channel").get_by_text("3").click()
    expect(figure(page, "max")).to_have_text("1,503")
    fill(page, "Slice, typed", "6")
    expect(page.locator(".legend .labels span")).to_have_text(["1"])
    fill(page, "Sample, typed", "0")
    expect(figure(page, "max")).to_have_text("1,003")
    assert (params(page)["slice0"], "name" in params(page)) == (["6"], False)
