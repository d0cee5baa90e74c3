import h5py
import numpy as np
import torch
from playwright.sync_api import expect

from tests.dashboard.using import figure, visit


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
