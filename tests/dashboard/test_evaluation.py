import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from streamlit.testing.v1 import AppTest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.evaluate.evaluator import score_checkpoint
from tensorkeep_dashboard.context import Context
from tests.dashboard.test_predictions import layers, marked, markup_of, text_of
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


def evaluation_tab(context):
    from tensorkeep_dashboard.views.checkpoint import evaluation

    evaluation.render(context, context.registry.get("r"))


def tab(registry, *data, **address):
    context = Context(registry, data, read_only=True)
    app = AppTest.from_function(evaluation_tab, args=(context,), default_timeout=60)
    app.query_params.update(address)
    return markup_of(app.run())


def write(path, row):
    """One sample, with a bright pixel at the start of `row`. Every such file has the same size."""
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["image"], file["label"] = np.eye(36, dtype="f4")[6 * row].reshape(1, 6, 6), [1]
    return path


def bright_rows(markup):
    return [int(each[:, 0, 0].argmax()) for each in layers(markup, "image")]


@pytest.fixture
def run(registry):
    with registry.start_run("r") as run:
        run.save(classifier(), step=1).result()
        yield run


def test_of_attachments_with_one_name_the_scored_one_is_shown(registry, run, tmp_path):
    for row in (1, 2, 3):
        run.attach_samples(write(tmp_path / "val.h5", row))
        if row == 2:
            score_checkpoint(registry, "r", classifier(), tmp_path / "val.h5")
    markup = tab(registry)
    assert bright_rows(markup) == [2]
    assert registry.attachments("r")[1].id in markup


def test_a_data_file_is_found_by_its_content(registry, run, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    score_checkpoint(registry, "r", classifier(), write("../data/val.h5", 2))
    assert bright_rows(tab(registry, tmp_path / "data")) == [2]

    write("../data/val.h5", 3)
    markup = tab(registry, tmp_path / "data")
    assert bright_rows(markup) == []
    assert re.search(r"not at hand. Other samples are in \S*val.h5", markup)

    write("../backup/renamed.h5", 2)
    assert bright_rows(tab(registry, tmp_path / "data", tmp_path / "backup")) == [2]


def test_without_a_fingerprint_pictures_are_shown_only_on_request(registry, run, tmp_path):
    released = {
        "labels": ["0", "1"],
        "confusion": [[0, 0], [1, 0]],
        "worst": [{"index": 0, "label": 1, "predicted": 0, "loss": 2.5}],
        "data": str(tmp_path / "val.h5"),
        "input": "image",
    }
    backend_of(registry).checkpoints.record("r", {"eval/accuracy": 0}, "eval", released)
    run.attach_samples(write(tmp_path / "val.h5", 3))
    markup = tab(registry)
    assert bright_rows(markup) == []
    assert "Sample True Predicted Loss 0 1 0 2.5" in text_of(markup)
    key = f"attached/{registry.attachments('r')[0].id}"
    assert f"unchecked={key.replace('/', '%2F')}" in markup
    markup = tab(registry, unchecked=key)
    assert bright_rows(markup) == [3]
    assert "may not be the samples that were scored" in markup


def test_long_class_names_are_whole_and_numbers_head_the_columns(registry, run):
    labels = [f"invasive ductal carcinoma, grade {grade}" for grade in ("I", "II")]
    details = {"labels": labels, "confusion": [[5, 6], [7, 8]]}
    backend_of(registry).checkpoints.record("r", {"eval/accuracy": 0.5}, "eval", details)
    assert f"by number. 0 1 {labels[0]} 0 5 6 {labels[1]} 1 7 8" in text_of(tab(registry))


def test_a_segmentation_shows_dice_and_its_worst_cases_while_they_are_kept(registry, tmp_path):
    """The model marks the bright voxels: in the second scan, one of two that are true."""
    image, label = np.zeros((2, 2, 6, 8, 8), "f4"), np.zeros((2, 6, 8, 8), "u1")
    image[:, 0, 1, 2, 3] = label[:, 1, 2, 3] = label[1, 1, 2, 4] = 1
    (tmp_path / "data").mkdir()
    with h5py.File(path := tmp_path / "data" / "scans.h5", "w") as file:
        file.update(image=image, label=label)
    weight = torch.tensor([[0.0, 0], [1, 0], [0, 0]]).reshape(3, 2, 1, 1, 1)
    with registry.start_run("r", signature=tk.Signature(labels=["air", "gland", "cyst"])) as run:
        run.save({"weight": weight, "bias": torch.tensor([0.5, 0, 0])}, step=1)
    score_checkpoint(registry, "r", torch.nn.Conv3d(2, 3, 1), path)

    markup = tab(registry)
    assert "gland 2 0.8333 0.7500 cyst 0 – in no mask" in text_of(markup)
    assert re.findall(r"Sample (\d) Dice (\S+)", text_of(markup)) == [
        ("1", "0.6667"),
        ("0", "1.0000"),
    ]
    assert marked(markup, "truth") == [[[2, 3], [2, 4]], [[2, 3]]]
    assert marked(markup, "prediction") == [[[2, 3]], [[2, 3]]]
    assert marked(tab(registry, case="1", slice0="1"), "truth") == [[[2, 3], [2, 4]]]
    assert marked(tab(registry, case="1", slice0="2"), "truth") == [[]]

    registry.remove_attachment(registry.attachments("r")[0])
    assert re.search("masks were removed.* IoU 1 0.6667 0.5000", text_of(tab(registry)))
    assert marked(tab(registry, path.parent), "label") == [[[2, 3], [2, 4]], [[2, 3]]]
