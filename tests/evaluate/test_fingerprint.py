import h5py
import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.evaluate.classifier import Classification

IMAGES, LABELS = np.arange(80.0).reshape(40, 2), np.arange(40) % 2


def write(path, image=IMAGES, label=LABELS, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("val/image", data=image, **options)
        file["val/label"], file["train/image"] = label, IMAGES
    return path


def evaluation(scorer, model=None):
    scores = scorer(model or nn.Identity(), torch.device("cpu"), tk.Signature())
    return tk.Evaluation("eval", "done", None, scores.metrics, scores.details, None)


def scorer_of(path):
    return Classification(path, "/val/image")


def recognised(path, scored):
    with tk.Inspector(path) as file:
        return tk.was_scored(file, scored)


@pytest.mark.parametrize(
    ("written", "same"),
    [
        ({}, True),
        ({"compression": "gzip", "dtype": ">f8"}, True),
        ({"image": IMAGES[::-1]}, False),
        ({"image": IMAGES + (np.arange(40) == 38)[:, None]}, False),
        ({"image": IMAGES.reshape(40, 1, 2)}, False),
        ({"label": 1 - LABELS}, False),
        ({"image": IMAGES[:39], "label": LABELS[:39]}, False),
        ({"label": LABELS[:3]}, False),
    ],
)
def test_a_file_is_recognised_by_its_samples_alone(tmp_path, written, same):
    scored = evaluation(scorer_of(write(tmp_path / "a.h5")))
    assert recognised(write(tmp_path / "b.h5", **written), scored) == same


def test_a_fingerprint_vouches_only_for_the_samples_that_it_was_made_of(tmp_path):
    scored = evaluation(scorer_of(path := write(tmp_path / "a.h5")))
    scored.details["worst"].reverse()
    assert not recognised(path, scored)


def test_samples_behind_a_link_count_too(tmp_path):
    write(tmp_path / "part.h5")
    with h5py.File(tmp_path / "index.h5", "w") as file:
        file["val"] = h5py.ExternalLink("part.h5", "/val")
    scored = evaluation(scorer_of(tmp_path / "index.h5"))
    assert recognised(tmp_path / "index.h5", scored)
    write(tmp_path / "part.h5", image=-IMAGES)
    assert not recognised(tmp_path / "index.h5", scored)


def test_scans_with_blank_margins_are_told_apart(tmp_path):
    scans = np.zeros((1, 1, 100, 100, 100), "u1")
    model = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten())
    scored = evaluation(scorer_of(write(tmp_path / "a.h5", scans, [0])), model)
    scans[..., 50, 50, 50] = 1
    assert recognised(tmp_path / "a.h5", scored)
    assert not recognised(write(tmp_path / "b.h5", scans, [0]), scored)


def test_a_watcher_follows_a_file_that_is_written_again(tmp_path):
    scorer = scorer_of(path := write(tmp_path / "a.h5", IMAGES[:4], LABELS[:4]))
    before = evaluation(scorer)
    write(path)
    after = evaluation(scorer)
    assert [np.sum(each.details["confusion"]) for each in (before, after)] == [4, 40]
    assert [recognised(path, each) for each in (before, after)] == [False, True]


def test_a_file_that_is_replaced_during_scoring_is_not_vouched_for(tmp_path, caplog):
    path, model = write(tmp_path / "a.h5"), nn.Identity()
    other = write(tmp_path / "b.h5", image=IMAGES[::-1])
    model.register_forward_hook(lambda *_: other.replace(path) and None)
    scored = evaluation(scorer_of(path), model)
    assert scored.metrics["eval/accuracy"] == 0.5
    assert not recognised(path, scored)
    assert "written to while it was scored" in caplog.text
