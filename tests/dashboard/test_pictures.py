import base64
import io
import re

import h5py
import numpy as np
import pytest
from PIL import Image

import tensorkeep as tk
from tensorkeep_dashboard.views.samples.fields import Field
from tensorkeep_dashboard.views.samples.picture import Look, draw
from tensorkeep_dashboard.views.samples.plane import channel_choices

BLACK, WHITE, RED, BLUE = [0, 0, 0, 255], [255] * 4, [255, 0, 0, 255], [0, 0, 255, 255]


@pytest.fixture
def layers(tmp_path):
    """Draws the dataset `image`, and returns its layers as pixels or as SVG text."""

    def drawn(image, look=None, attributes=(), **others):
        with h5py.File(tmp_path / "f.h5", "w") as file:
            file.update(others, image=image)
            file["image"].attrs.update(attributes)
        with tk.Inspector(tmp_path / "f.h5") as file:
            fields = {node.name: Field(file, node.name, node) for node in file.children()}
            markup = draw(fields["image"], fields, look or Look(), height=1000, thumbnail=True)
        found = re.findall(r"data:image/(png|svg\+xml);base64,([^\"]+)", markup)
        return [decoded(kind, base64.b64decode(text)) for kind, text in found]

    return drawn


def decoded(kind, content):
    return np.array(Image.open(io.BytesIO(content))) if kind == "png" else content.decode()


def spot(low, high, dtype):
    """5×6, with one bright pixel in row 1, column 2."""
    image = np.full((5, 6), low, dtype)
    image[1, 2] = high
    return image


def red_spot(high=255, dtype="u1"):
    return np.dstack([spot(0, high, dtype), np.zeros((5, 6, 2), dtype)])


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 1), (1, 5, 6)])
@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 255, "u1"),
        (100, 60000, ">u2"),
        (-1, 1, "f2"),
        (1e-9, 2e-9, "f4"),
        (-1.7e308, 1.7e308, "f8"),
        (False, True, "?"),
    ],
)
def test_grayscale_of_any_type_and_range_is_three_equal_channels(layers, shape, low, high, dtype):
    (pixels,) = layers(spot(low, high, dtype).reshape(shape))
    assert pixels.shape == (5, 6, 4)
    assert (pixels[1, 2].tolist(), pixels[2, 1].tolist()) == (WHITE, BLACK)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(("high", "dtype"), [(255, "u1"), (4095, "u2"), (1, "f2"), (80.5, "f4")])
def test_colour_is_read_with_channels_first_or_last_as_rgb_or_bgr(layers, first, high, dtype):
    image = red_spot(high, dtype).transpose((2, 0, 1) if first else (0, 1, 2))
    assert layers(image)[0][1, 2].tolist() == RED
    assert layers(image, Look(bgr=True))[0][1, 2].tolist() == BLUE


def test_a_dim_photograph_stays_dim_until_the_window_is_narrowed(layers):
    assert layers(red_spot(51))[0][1, 2, 0] == 51
    assert layers(red_spot(51), Look(low=1, high=251))[0][1, 2, 0] == 51
    assert layers(red_spot(51), Look(high=153))[0][1, 2, 0] == 85


def test_alpha_is_kept(layers):
    (pixels,) = layers(np.dstack([red_spot(), spot(255, 128, "u1")]))
    assert (pixels[1, 2].tolist(), pixels[0, 0].tolist()) == ([255, 0, 0, 128], BLACK)


def test_a_colour_map_colours_grayscale(layers):
    (pixels,) = layers(spot(0, 1, "f4"), Look(colour_map="viridis"))
    assert (pixels[0, 0].tolist(), pixels[1, 2].tolist()) == ([68, 1, 84, 255], [253, 231, 37, 255])


def test_an_ambiguous_channel_axis_is_a_choice(layers):
    assert channel_choices((3, 9, 4)) == ["last", "first", "none"]
    image = np.zeros((3, 9, 4), "u1")
    assert layers(image, Look("last"))[0].shape[:2] == (3, 9)
    assert layers(image, Look("first"))[0].shape[:2] == (9, 4)


@pytest.mark.parametrize(
    ("across", "position", "size", "bright"),
    [(0, 2, (6, 7), (3, 4)), (1, 3, (5, 7), (2, 4)), (2, 4, (5, 6), (2, 3))],
)
def test_a_volume_and_its_mask_are_cut_along_any_axis(layers, across, position, size, bright):
    volume = np.zeros((5, 6, 7), "u2")
    volume[2, 3, 4] = 9
    look = Look(across=across, positions={across: position}, cover="mask")
    pixels, mask = layers(volume, look, mask=volume[None] > 0)
    assert pixels.shape[:2] == size
    assert np.argwhere(pixels[..., 0]).tolist() == np.argwhere(mask[..., 3]).tolist() == [[*bright]]


def test_a_batch_with_channels_first_is_cut_at_the_chosen_image(layers):
    batch = np.zeros((7, 3, 5, 6), "u1")
    batch[4] = red_spot().transpose(2, 0, 1)
    assert layers(batch, Look(across=0, positions={0: 4}))[0][1, 2].tolist() == RED


def test_missing_values_are_transparent_and_outside_the_colour_range(layers):
    image = spot(2, 4, "f4")
    image[0, :3] = np.nan, np.inf, 1e20
    (pixels,) = layers(image, attributes={"_FillValue": 1e20})
    assert pixels[0, :4, 3].tolist() == [0, 0, 0, 255]
    assert (pixels[1, 2].tolist(), pixels[4, 4].tolist()) == (WHITE, BLACK)


def test_each_label_of_a_mask_has_its_own_colour(layers):
    labels = np.arange(30).reshape(5, 6)
    mask = layers(red_spot(), Look(cover="labels"), labels=labels)[1].reshape(30, 4)
    assert mask[0, 3] == 0
    assert len(np.unique(mask, axis=0)) == 30


@pytest.mark.parametrize(("xy", "line"), [(False, "M2.5 1.5L0.5 4.5"), (True, "M1.5 2.5L4.5 0.5")])
def test_points_and_their_lines_lie_on_pixel_centres(layers, xy, line):
    points = [[1, 2], [3, 3], [4, 0], [np.nan, 1]]
    adjacency = np.zeros((4, 4))
    adjacency[2, 0] = adjacency[3, 0] = 1
    look = Look(points="points", lines="adjacency", xy=xy)
    svg = layers(red_spot(), look, points=points, adjacency=adjacency)[1]
    lines, dots, _ = re.findall(r' d="([^"]*)"', svg)
    assert 'viewBox="0 0 6 5"' in svg
    assert (lines, dots.count("M")) == (line, 3)


def test_of_a_huge_image_only_a_window_is_read(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("x", (130_000, 140_000), "f4")[70_000, 90_002] = 1
    with tk.Inspector(tmp_path / "f.h5") as file:
        image = Field(file, "x", file.node("x"))
        values = Look(positions={0: 70_000, 1: 90_000}).plane(image).read(image)
    assert values.shape == (1024, 1024, 1)
    assert np.argwhere(values).tolist() == [[0, 1, 0]]
