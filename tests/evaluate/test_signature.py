import json

import numpy as np
import pytest

from tensorkeep.errors import InvalidInputError
from tensorkeep.weights.signature import Signature


def test_one_int_means_both_sides():
    assert Signature(size=224).size == (224, 224)


def test_a_declared_shape_gives_size_and_layout():
    signature = Signature(shape=[1, 1, 28, 32])
    assert (signature.layout, signature.size) == ("GRAYSCALE", (28, 32))


def test_survives_json():
    signature = Signature(
        layout="bgr", shape=(1, 3, 4, 6), mean=np.array([1, 2, 3]), labels=np.arange(3), output=0
    )
    assert Signature.from_dict(json.loads(json.dumps(signature.to_dict()))) == signature
    assert (signature.mean, signature.labels) == ((1.0, 2.0, 3.0), ("0", "1", "2"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"layout": "RGB", "shape": (3, 8, 8)}, "(1, 3, H, W)"),
        ({"layout": "BGR", "shape": (1, 1, 8, 8)}, "(1, 3, H, W)"),
        ({"layout": "RGB", "shape": (1, 8, 8, 3)}, "(1, 3, H, W)"),
        ({"layout": "RGB", "shape": (2, 3, 8, 8)}, "(1, 3, H, W)"),
        ({"layout": "GRAYSCALE", "shape": (1, 3, 8, 8)}, "(1, 1, H, W)"),
        ({"layout": "GRAYSCALE_FLOAT16", "shape": (1, 1, 8, 8), "size": 9}, "(1, 1, 9, 9)"),
    ],
)
def test_a_wrong_shape_names_the_input_and_both_shapes(given, expected):
    with pytest.raises(InvalidInputError) as caught:
        Signature(input="photo", **given)
    for part in ("'photo'", str(given["shape"]), expected):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    "given",
    [
        {"layout": "CMYK"},
        {"size": 0},
        {"size": (1, 2, 3)},
        {"size": "224"},
        {"shape": 3},
        {"scale": float("nan")},
        {"mean": (1, 2)},
        {"std": (1, 0, 1)},
        {"mean": (1, 2, 3), "layout": "GRAYSCALE"},
        {"labels": "cat"},
        {"labels": {0: "cat"}},
        {"logits": "no"},
        {"colour": "RGB"},
    ],
)
def test_a_bad_field_is_named(given):
    with pytest.raises(InvalidInputError, match=next(iter(given))):
        Signature.from_dict(given)
