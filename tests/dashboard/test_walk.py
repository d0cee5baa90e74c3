"""Each view, used in a real browser."""

import csv
import re
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import h5py
import numpy as np
import psutil
import pytest
import torch
from playwright.sync_api import expect

import tensorkeep as tk
from tests.dashboard.browser import dashboard

HOSTILE = "<img src=x onerror=alert(1)> **bold** :red[x] $a$ ![i](j)"


def visit(page, server, view, /, **params):
    page.goto(f"{server.address}/{view}?{urlencode(params, doseq=True)}")


def params(page):
    return parse_qs(urlsplit(page.url).query)


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def figure(scope, name):
    return scope.locator(f"dt:text-is('{name}') + dd")


def press(page, label):
    page.get_by_role("button", name=label).click()


def fill(page, label, text):
    field = page.get_by_label(label, exact=True)
    field.fill(text)
    field.press("Enter")


def train(registry, name, steps, **options):
    """Saves 4,000 bytes at each step that nothing else shares, with the mean `step`."""
    with registry.start_run(name, **options) as run:
        for step in steps:
            state = {"module.fc.weight": step + 1e-5 * torch.rand(10, 100)}
            run.save(state, step=step, metrics={"val_loss": abs(step - 2) + 0.5})
    return registry.checkpoints(run)


def steps(registry, run):
    return [checkpoint.step for checkpoint in registry.checkpoints(run)]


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


def test_a_chart_grows_during_training_and_keeps_its_zoom(page, server, shared_registry):
    with shared_registry.start_run("live") as run:
        for step in range(101):
            run.log({"loss": step}, step=step)
        visit(page, server, "run", run="default/live")
        expect(page.get_by_role("img", name="loss, from 0 to 100")).to_be_visible()
        for step in range(101, 201):
            run.log({"loss": float("nan") if step == 150 else step}, step=step)
        chart = page.get_by_role("img", name="loss, from 0 to 200")
        expect(chart).to_be_visible()
        expect(figure(page, "NaN or ∞")).to_have_text("1")

        box = chart.bounding_box()
        left, width = box["x"] + 56, box["width"] - 56 - 18
        page.mouse.move(left + width * 50.5 / 200, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(left + width * 99.5 / 200, box["y"] + 100)
        page.mouse.up()
        zoomed = page.get_by_role("img", name="loss, from 50 to 100")
        expect(zoomed).to_be_visible()
        run.log({"loss": 700}, step=201)
        expect(figure(page, "last")).to_have_text("700")
        expect(zoomed).to_be_visible()

    expect(page.locator(".title .chip")).to_have_text("finished")
    fill(page, "Statistics of the last", "2")
    expect(figure(page, "mean")).to_have_text("450")
    expect(figure(page, "std")).to_have_text("250")
    page.get_by_role("link", name="Reset the zoom").click()
    expect(page.get_by_role("img", name="loss, from 0 to 201")).to_be_visible()
    with page.expect_download() as download:
        press(page, "CSV")
    rows = list(csv.reader(Path(download.value.path()).read_text().splitlines()))
    assert (len(rows), rows[151][:3], rows[-1][:3]) == (
        203,
        ["loss", "150", "nan"],
        ["loss", "201", "700.0"],
    )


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


def classifier():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 2))


def test_an_evaluation_shows_its_confusions_and_worst_samples(
    page, server, shared_registry, cli, tmp_path
):
    model = classifier()
    with torch.no_grad():
        model[1].weight.zero_()
        model[1].bias.copy_(torch.tensor([1.0, 0.0]))
    with h5py.File(tmp_path / "held_out.h5", "w") as file:
        for split, labels in (("train", [1]), ("val", [0, 0, 1, 0])):
            file.create_group(split).update(image=np.ones((len(labels), 6, 6), "f4"), label=labels)
    with shared_registry.start_run("scored") as run:
        run.save(model, step=1)
        run.attach_samples(tmp_path / "held_out.h5")
    options = ["--data", tmp_path / "held_out.h5", "--input", "/val/image", "--label", "/val/label"]
    done = cli(shared_registry, "eval", "scored", "--model", f"{__name__}:classifier", *options)
    assert done.code == 0, done.err

    visit(page, server, "checkpoint", run="default/scored", tab="evaluation")
    expect(figure(page, "eval/accuracy").last).to_have_text("0.75")
    expect(page.locator(".matrix td")).to_have_text(["3", "", "1", ""])
    expect(page.locator(".card").first).to_contain_text("1 → 0")
    page.locator(".card").first.click()
    expect(page.get_by_role("heading", name="Sample 2")).to_be_visible()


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
    ref = f"{HOSTILE}/{HOSTILE}"
    shared_registry.remove(f"{ref}@1")
    attached = f"attached/{shared_registry.attachments(ref)[0].id}"
    for view, selection, last in [
        ("", {"compare": ref, "metric": HOSTILE}, "h2"),
        ("run", {"run": ref}, "td .mono"),
        ("checkpoint", {"run": ref}, "h2"),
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


def test_the_dashboard_has_not_loaded_torch(page, server, shared_registry):
    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("this system does not list a process's libraries")
    train(shared_registry, "light", [1, 2])
    visit(page, server, "checkpoint", run="default/light")
    expect(figure(page, "mean")).to_have_text("2")
    libraries = " ".join(each.path for each in psutil.Process(server.pid).memory_maps())
    assert "numpy" in libraries
    assert "libtorch" not in libraries


def test_signing_in_to_an_empty_read_only_dashboard_that_then_fills(page, tmp_path):
    with dashboard(tmp_path, "--read-only", TENSORKEEP_UI_PASSWORD="pässword &1") as server:
        visit(page, server, "checkpoint", tab="difference")
        fill(page, "Password", "wrong")
        expect(page.get_by_role("alert")).to_have_text("That is not the password.")
        fill(page, "Password", "pässword &1")
        expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
        expect(page.locator("code").first).to_contain_text("start_run")
        assert params(page) == {"tab": ["difference"]}
        assert not (tmp_path / "registry").exists()

        train(tk.Registry(tmp_path / "registry", mlflow=False), "first", [1])
        expect(page.get_by_role("heading", name="No runs yet")).to_be_hidden()
        page.reload()
        for label in ("Pin", "Promote", "Remove"):
            expect(page.get_by_role("button", name=label).first).to_be_disabled()
        page.goto("about:blank")
