import json
import math
from collections import namedtuple

import h5py
import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

from tensorkeep.errors import InvalidInputError
from tensorkeep.evaluate.classifier import Classification
from tensorkeep.evaluate.inputs import model_input
from tensorkeep.evaluate.outputs import class_scores
from tensorkeep.weights.signature import Signature

CPU = torch.device("cpu")
ORANGE = np.tile(np.array([200, 100, 0], np.uint8), (5, 6, 1))


@pytest.fixture
def score(tmp_path):
    def write_and_score(model, image, label, signature=None, **options):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            file["image"], file["label"] = image, label
        return Classification(tmp_path / "data.h5", **options)(model, CPU, signature or Signature())

    return write_and_score


@pytest.mark.parametrize(
    ("sample", "signature", "pixel"),
    [
        (ORANGE, Signature(), [200, 100, 0]),
        (ORANGE.transpose(2, 0, 1), Signature(layout="RGB"), [200, 100, 0]),
        (ORANGE.transpose(2, 0, 1)[None], Signature(layout="RGB"), [200, 100, 0]),
        (np.dstack([ORANGE, np.full((5, 6), 255)]), Signature(layout="BGR"), [0, 100, 200]),
        (ORANGE, Signature(layout="GRAYSCALE"), [118.5]),
        (ORANGE[..., 0].astype(">u2"), Signature(layout="RGB"), [200, 200, 200]),
        (ORANGE[..., :1], Signature(layout="GRAYSCALE_FLOAT16", scale=0.5), [100]),
        (
            ORANGE,
            Signature(layout="BGR", scale=0.01, mean=(1, 0, 1), std=(1, 2, 4)),
            [-1, 0.5, 0.25],
        ),
    ],
)
def test_a_sample_is_converted_to_the_layout(sample, signature, pixel):
    tensor = model_input(sample, signature)
    assert tensor.shape == (len(pixel), 5, 6)
    assert tensor[:, 2, 3].tolist() == pytest.approx(pixel)
    assert (tensor.dtype == torch.float16) == (signature.layout == "GRAYSCALE_FLOAT16")


def test_a_sample_is_resized():
    assert model_input(ORANGE, Signature(size=(8, 2))).shape == (3, 8, 2)


def test_a_sample_that_is_no_image_names_the_input_and_both_shapes():
    with pytest.raises(InvalidInputError, match=r"'scan'.*\(1, 3, H, W\).*\(7, 8, 9\)"):
        model_input(np.zeros((7, 8, 9)), Signature(input="scan", layout="RGB"))


def test_the_named_output_is_taken_else_the_last_tensor():
    a, b = torch.zeros(1), torch.ones(1)
    pair = namedtuple("Pair", "logits features")(a, b)
    assert class_scores(a, "logits") is a
    assert class_scores((a, b, None), None) is b
    assert class_scores((a, b), 0) is a
    assert class_scores(pair, "logits") is a
    assert class_scores(pair, -2) is a
    assert class_scores({"logits": a, "features": b, "note": ""}, None) is b
    with pytest.raises(InvalidInputError, match=r"'logit'.*logits, features"):
        class_scores(pair._asdict(), "logit")


def test_scores_agree_with_scikit_learn(score):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(25, 4))
    images, labels = torch.randn(50, 5, 5), torch.randint(4, (50,)).numpy()
    scores = score(model, images.numpy(), labels, batch_size=16)

    chances = model[2](images.flatten(1)).double().softmax(1).detach().numpy()
    assert scores.metrics == {
        "eval/accuracy": metrics.accuracy_score(labels, chances.argmax(1)),
        "eval/loss": pytest.approx(metrics.log_loss(labels, chances)),
    }
    details = json.loads(json.dumps(scores.details))
    assert details["confusion"] == metrics.confusion_matrix(labels, chances.argmax(1)).tolist()
    worst = int(chances[range(50), labels].argmin())
    assert details["worst"][0] == {
        "index": worst,
        "label": labels[worst],
        "predicted": chances[worst].argmax(),
        "loss": pytest.approx(-math.log(chances[worst, labels[worst]])),
    }


@pytest.mark.parametrize(
    "labels", [[0, 1], [[0], [1]], [0.0, 1.0], [False, True], [[1, 0], [0, 1]], [b"cat", b"dog"]]
)
def test_probabilities_and_each_way_to_write_a_label(score, labels):
    signature = Signature(logits=False, labels=["cat", "dog"])
    scores = score(nn.Identity(), [[0.75, 0.25], [0.875, 0.125]], labels, signature)
    assert scores.metrics["eval/loss"] == pytest.approx(-math.log(0.75 * 0.125) / 2)
    assert (scores.details["labels"], scores.details["confusion"]) == (
        ["cat", "dog"],
        [[1, 0], [1, 0]],
    )


def test_one_logit_is_a_binary_classifier(score):
    scores = score(nn.Identity(), [[math.log(3)], [-math.log(3)]], [1, 0])
    assert scores.metrics == {"eval/accuracy": 1, "eval/loss": pytest.approx(-math.log(0.75))}


def test_amp_runs_the_model_in_low_precision(score):
    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    score(model, np.eye(2), [0, 1], amp=True)
    score(model, np.eye(2), [0, 1], amp="float16")
    assert seen == [torch.bfloat16, torch.float16]


def test_images_of_different_sizes_are_scored(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        for index, side in enumerate((5, 5, 7)):
            file[f"{index}/image"], file[f"{index}/label"] = (
                ORANGE[:1, :1].repeat(side, 0).repeat(side, 1),
                index,
            )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1))
    scores = Classification(tmp_path / "data.h5")(model, CPU, Signature())
    assert scores.details["confusion"] == [[1, 0, 0]] * 3


@pytest.mark.parametrize(
    ("rows", "labels", "options", "message"),
    [
        (np.eye(2), [0, 2], {}, "Sample 1 .* label 2, but the model scores 2 classes"),
        (np.eye(2), [0, 0.5], {}, "Sample 1 .* label 0.5"),
        (np.eye(2), [0, 1], {"input": "x"}, "no field 'x'. Its fields are image, label"),
        ([[0, 1], [np.nan, 0]], [0, 0], {}, "NaN or infinite scores for sample 1"),
        (-np.eye(2), [0, 1], {"signature": Signature(logits=False)}, "logits=True"),
        (np.eye(2), [0, 1], {"signature": Signature(labels=["a", "b", "c"])}, "3 labels"),
    ],
)
def test_what_cannot_be_scored_is_named(score, rows, labels, options, message):
    with pytest.raises(InvalidInputError, match=message):
        score(nn.Identity(), rows, labels, **options)
