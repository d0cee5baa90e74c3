import json
import math
import tracemalloc
from collections import OrderedDict

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import interpolate, one_hot

from tensorkeep.errors import InvalidInputError
from tensorkeep.evaluate import worst_cases
from tensorkeep.evaluate.evaluator import data_scorer
from tensorkeep.weights.signature import Signature
from tests.support import missing

CPU = torch.device("cpu")
TRUTH = np.array([[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]] * 2)
GUESS = np.array([[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 1]] * 2)
"""6 of its 10 pixels are among the 8 true ones."""
LOGITS = GUESS * 2.0 - 1
DICE, IOU = 2 * 6 / 18, 6 / 12


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def two_classes(x):
    return torch.cat([-x, x], 1)


@pytest.fixture
def monai():
    try:
        import monai
    except ImportError:
        missing("MONAI is not installed")
    return monai


@pytest.fixture
def score(tmp_path):
    def write_and_score(model, images, masks, signature=None, **options):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
                file[f"{index}/image"], file[f"{index}/label"] = image, mask
        model = model if isinstance(model, nn.Module) else Returning(model)
        return data_scorer(tmp_path / "data.h5", **options)(model, CPU, signature or Signature())

    return write_and_score


def by_monai(monai, predicted, truth):
    """Both are one-hot. Also gives each sample's Dice."""
    expected = {}
    for name, kind in (("iou", monai.metrics.MeanIoU), ("dice", monai.metrics.DiceMetric)):
        metric = kind(include_background=False)
        each = metric(predicted, truth)
        expected[f"eval/{name}"] = metric.aggregate().item()
        for number, value in enumerate(metric.aggregate("mean_batch").tolist(), start=1):
            absent = not truth[:, number].any()
            expected[f"eval/{name}/{number}"] = math.nan if absent else value
    return pytest.approx(expected, abs=1e-6, nan_ok=True), each.nanmean(1)


FORMS = {
    "numbers": lambda mask: mask.astype("u1"),
    "a channel first": lambda mask: mask[None].astype("f4"),
    "a channel last": lambda mask: mask[..., None].astype(">i2"),
    "one-hot": lambda mask: np.moveaxis(np.eye(5, dtype=bool)[mask], -1, 0),
    "one-hot last": lambda mask: np.eye(5)[mask],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("channels", "size"), [(3, (12, 16)), (2, (6, 12, 8))])
def test_the_figures_of_a_unet_are_monais(score, monai, form, channels, size):
    torch.manual_seed(0)
    model = monai.networks.nets.UNet(len(size), channels, 5, (4, 8), (2,), dropout=0.5)
    images = torch.randn(7, channels, *size)
    with torch.no_grad():
        predicted = model.eval()(images).argmax(1)
    masks = torch.where(torch.rand(7, *size) < 0.6, predicted, torch.randint(5, (7, *size)))
    masks[masks == 3] = 0  # A class that no sample has, one that some lack, and an empty mask.
    masks[:3][masks[:3] == 1] = 2
    masks[4] = 0
    scores = score(model.train(), images.numpy(), map(form, masks.numpy()), batch_size=3)

    expected, each = by_monai(monai, *(one_hot(x, 5).movedim(-1, 1) for x in (predicted, masks)))
    assert scores.metrics == expected
    details = json.loads(json.dumps(scores.details, allow_nan=False))
    assert (details["samples"], details["empty_samples"]) == ([0, 3, 6, 0, 6], 1)
    assert details["dice"][2:4] == [scores.metrics["eval/dice/2"], None]
    order = each.argsort()[:6].tolist()
    assert [case["index"] for case in details["worst_cases"]] == order
    assert scores.arrays["0/dice"] == pytest.approx(each[order[0]].item())
    for name, arrays in (("image", images), ("truth", masks), ("prediction", predicted)):
        assert np.array_equal(scores.arrays[f"0/{name}"], arrays[order[0]])


@pytest.mark.parametrize("logits", [True, False])
def test_one_channel_is_cut_where_monai_cuts_it(score, monai, logits):
    torch.manual_seed(0)
    images, masks = torch.randn(4, 1, 5, 6, 7).round(), torch.rand(4, 1, 5, 6, 7) < 0.4
    model = nn.Identity() if logits else nn.Sigmoid()
    scores = score(model, images.numpy(), masks.numpy(), Signature(logits=logits))
    predicted = monai.transforms.AsDiscrete(threshold=0.5)(images.sigmoid()).bool()
    expected, _ = by_monai(monai, *(torch.cat([~x, x], 1) for x in (predicted, masks)))
    assert scores.metrics == expected


@pytest.mark.parametrize("model", [nn.Identity(), two_classes, lambda x: x[:, 0]])
@pytest.mark.parametrize(
    "mask", [TRUTH > 0, TRUTH.astype("u1") * 255, TRUTH * 255.0, np.stack([1 - TRUTH, TRUTH])]
)
def test_each_way_to_write_a_binary_mask(score, model, mask):
    assert score(model, [LOGITS], [mask]).metrics == pytest.approx(
        {"eval/dice": DICE, "eval/iou": IOU, "eval/dice/1": DICE, "eval/iou/1": IOU}
    )


@pytest.mark.parametrize(("value", "dtype"), [(255, "u1"), (-1, "i1"), (-100, "i8")])
def test_unlabelled_pixels_count_neither_way(score, value, dtype):
    marked = TRUTH.astype(dtype)
    marked[1::2, 4:] = value
    # Alone, the first mask could be of 0 and 255 for two classes.
    scores = score(two_classes, [LOGITS] * 2, [marked * (TRUTH == 0), marked])
    assert scores.metrics["eval/dice"] == pytest.approx(2 * 6 / 14)
    assert (scores.details["ignored_pixels"], scores.details["empty_samples"]) == (8, 1)
    assert scores.arrays["0/truth"][1].tolist() == [0, 0, 0, 0, -1, -1]


def test_255_is_a_class_of_a_model_that_has_so_many(score):
    scores = score(
        lambda x: one_hot(x[:, 0].long(), 300).movedim(-1, 1).float(), *[[TRUTH * 255]] * 2
    )
    assert (scores.metrics["eval/dice/255"], scores.details["ignored_pixels"]) == (1, 0)


@pytest.mark.parametrize(
    ("image", "mask", "convolution", "given"),
    [
        ((8, 9), (8, 9), nn.Conv2d, (1, 8, 9)),
        ((8, 9, 13), (8, 9), nn.Conv2d, (13, 8, 9)),
        ((2, 8, 4), (8, 4), nn.Conv2d, (2, 8, 4)),
        ((1, 8, 9), (1, 8, 9), nn.Conv2d, (1, 8, 9)),
        ((8, 9, 1), (8, 9, 1), nn.Conv2d, (1, 8, 9)),
        ((1, 3, 8, 9), (1, 1, 8, 9), nn.Conv2d, (3, 8, 9)),
        ((3, 8, 9), (3, 8, 9), nn.Conv3d, (1, 3, 8, 9)),
        ((7, 8, 4), (1, 7, 8, 4), nn.Conv3d, (1, 7, 8, 4)),
        ((1, 3, 8, 9), (3, 8, 9), nn.Conv3d, (1, 3, 8, 9)),
        ((7, 8, 9, 4), (7, 8, 9), nn.Conv3d, (4, 7, 8, 9)),
    ],
)
def test_the_mask_tells_the_channels_from_the_pixels(score, image, mask, convolution, given):
    model, seen = convolution(given[0], 2, 1), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1:]))
    score(model, [np.ones(image, "i2")], [np.ones(mask)])
    assert seen == [given]


def test_a_picture_may_have_as_many_channels_as_its_one_hot_mask(score):
    model, mask = nn.Conv2d(3, 3, 1, bias=False), np.eye(3)[TRUTH * 2]
    model.weight.data = torch.eye(3)[..., None, None]
    assert score(model, [np.eye(3)[GUESS * 2]], [mask]).metrics["eval/dice"] == pytest.approx(DICE)


def test_a_volume_is_normalised_by_channel(score):
    volume = np.stack([np.stack([LOGITS] * 5) + mean for mean in (10, 20, 30)])
    signature = Signature(mean=(10, 20, 30))
    scores = score(lambda x: x[:, 1], [volume], [np.stack([TRUTH] * 5)], signature)
    assert scores.metrics["eval/dice"] == pytest.approx(DICE)


@pytest.mark.parametrize(
    ("wrap", "output"),
    [
        (lambda x: OrderedDict(out=x, aux=-x), None),
        (lambda x: {"loss": x.mean(), "logits": x, "hidden": -x}, None),
        (lambda x: [x, -x[..., ::2, ::2]], None),
        (lambda x: [-x[..., ::2, ::2], x], None),
        (lambda x: (x, x.mean((2, 3)), None), None),
        (lambda x: [-x, x], -1),
    ],
)
def test_the_masks_are_found_among_the_outputs(score, wrap, output):
    scores = score(lambda x: wrap(two_classes(x)), [LOGITS], [TRUTH], Signature(output=output))
    assert scores.metrics["eval/dice"] == pytest.approx(DICE)


def test_strided_logits_are_brought_to_the_masks_size(score):
    torch.manual_seed(0)
    model, images = nn.Conv2d(3, 3, 7, stride=4, padding=3), torch.randn(2, 3, 50, 61)
    masks = interpolate(model(images), (50, 61), mode="bilinear").argmax(1)
    assert len(masks.unique()) == 3
    assert score(model, images.movedim(1, -1).numpy(), masks.numpy()).metrics["eval/dice"] == 1


def test_a_resized_image_is_scored_at_its_masks_size(score):
    scores = score(nn.Identity(), [LOGITS], [TRUTH], Signature(size=(12, 24)))
    assert scores.metrics["eval/dice"] == pytest.approx(DICE)


def test_a_sigmoid_that_the_signature_does_not_declare_is_noticed(score, caplog):
    score(nn.Identity(), [LOGITS], [TRUTH])
    assert not caplog.text
    assert score(nn.Sigmoid(), [LOGITS], [TRUTH]).metrics["eval/dice"] == pytest.approx(DICE)
    assert "logits=False" in caplog.text


@pytest.mark.parametrize(
    ("model", "mask", "signature", "message"),
    [
        (two_classes, TRUTH * 2, {}, "Sample 0 .* value 2 .* scores 2 classes"),
        (two_classes, TRUTH / 2, {}, "value 0.5 .* nearest neighbour"),
        (two_classes, TRUTH * np.nan, {}, "value nan"),
        (two_classes, TRUTH.astype("S1"), {}, "not a mask"),
        (two_classes, TRUTH * 0, {}, "has any foreground"),
        (two_classes, TRUTH * 2 - 1, {}, "has any background. Pixels of 255, -1"),
        (lambda x: x.repeat(1, 3, 1, 1), TRUTH * 255, {}, "any foreground. Pixels of 255"),
        (two_classes, np.stack([TRUTH, GUESS]), {}, "overlap, so it is multi-label"),
        (two_classes, np.stack([TRUTH * 0, TRUTH]), {}, "in no channel"),
        (two_classes, np.stack([1 - TRUTH, TRUTH]) * 0.9, {}, "only 0 and 1"),
        (two_classes, np.dstack([TRUTH * 255] * 3), {}, "3 channels, .* colours"),
        (two_classes, TRUTH.T, {}, r"mask of shape \(6, 4\) .* size \(4, 6\)"),
        (lambda x: x[..., 1:, 1:], TRUTH, {}, r"size \(3, 5\)"),
        (lambda x: two_classes(x).movedim(1, -1), TRUTH, {}, "classes first"),
        (lambda x: x.mean((2, 3)), TRUTH, {}, r"labels are masks, .* shape \(1, 1\)"),
        (lambda x: two_classes(x).argmax(1), TRUTH, {}, "dtype torch.int64"),
        (lambda x: [x, -x], TRUTH, {}, r"Several .* tk.Signature\(output=0\)"),
        (lambda x: two_classes(x).sqrt(), TRUTH, {}, "NaN or infinite scores for sample 0"),
        (two_classes, TRUTH, {"logits": False}, "logits=True"),
        (two_classes, TRUTH, {"labels": ["lesion"]}, "1 labels"),
    ],
)
def test_what_cannot_be_scored_is_named(score, model, mask, signature, message):
    with pytest.raises(InvalidInputError, match=message):
        score(model, [LOGITS], [mask], Signature(**signature))


def test_a_volume_is_not_resized(score):
    with pytest.raises(InvalidInputError, match="layout and size out of the signature"):
        score(nn.Identity(), *[[np.ones((1, 3, 8, 9))]] * 2, Signature(size=8))


def test_a_batch_is_sized_by_the_stored_images_if_they_are_larger(score):
    seen, large = [], [np.ones((1024, 1024), "u1")] * 3
    score(lambda x: seen.append(len(x)) or -x, large, large, Signature(size=8))
    assert seen == [2, 1]


def test_large_samples_come_in_small_batches_and_few_are_held(score, monkeypatch):
    monkeypatch.setattr(worst_cases, "MAX_BYTES", 4 << 20)
    seen = []
    model = Returning(lambda x: seen.append(len(x)) or x - 0.5)
    mask = np.ones((1024, 1024), "u1")
    images = (np.tri(1024, k=-index, dtype="u1") for index in range(25))
    tracemalloc.start()
    try:
        scores = score(model, images, [mask] * 25)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert seen == [2] * 12 + [1]
    assert peak < 60 << 20  # The pictures of all would take 125 MiB.
    assert [int(v) for name, v in scores.arrays.items() if name.endswith("index")] == [24]
    assert len(scores.details["worst_cases"]) == 25
