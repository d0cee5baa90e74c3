import base64
import io
import re
from contextlib import ExitStack

import h5py
import numpy as np
import pytest
from PIL import Image

import tensorkeep as tk
from tensorkeep_dashboard.components.pictures import Field, Look, Marks, Overlay, draw, legend
from tensorkeep_dashboard.components.pictures.axes import Axes, fit, readings

BLACK, WHITE, RED, BLUE = [0, 0, 0, 255], [255] * 4, [255, 0, 0, 255], [0, 0, 255, 255]


@pytest.fixture
def stored(tmp_path):
    """Writes datasets to a new file, and returns them as fields."""
    with ExitStack() as files:

        def written(attributes=(), **arrays):
            path = tmp_path / f"{len([*tmp_path.iterdir()])}.h5"
            with h5py.File(path, "w") as file:
                file.update(arrays)
                file[next(iter(arrays))].attrs.update(attributes)
            file = files.enter_context(tk.Inspector(path))
            return [Field(file, name, file.node(name)) for name in arrays]

        yield written


@pytest.fixture
def layers(stored):
    """Draws an image with other arrays over it, and returns the layers."""

    def drawn(image, look=None, attributes=(), **overlays):
        image, *others = stored(attributes, image=image, **overlays)
        look = look or Look.of(image, others)
        return layers_of(draw(image, look, *map(Overlay, others), height=1000).html)

    return drawn


def layers_of(markup):
    """As pixels, or as SVG text."""
    found = re.findall(r"data:image/(png|svg\+xml);base64,([^\"]+)", markup)
    return [decoded(kind, base64.b64decode(text)) for kind, text in found]


def text_of(markup):
    return " ".join(re.sub("<[^>]*>", " ", markup).split())


def marked(pixels):
    return np.argwhere(pixels[..., 3]).tolist()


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
    assert [str(axes) for axes in readings((3, 9, 4))][:2] == ["H×W×C", "C×H×W"]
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
    look = Look(along=across - 3, positions={across - 3: position})
    pixels, mask = layers(volume, look, mask=volume[None] > 0)
    assert pixels.shape[:2] == size
    assert np.argwhere(pixels[..., 0]).tolist() == np.argwhere(mask[..., 3]).tolist() == [[*bright]]


def test_a_batch_with_channels_first_is_cut_at_the_chosen_image(layers):
    batch = np.zeros((7, 3, 5, 6), "u1")
    batch[4] = red_spot().transpose(2, 0, 1)
    assert layers(batch, Look(positions={-3: 4}))[0][1, 2].tolist() == RED


def test_missing_values_are_transparent_and_outside_the_colour_range(layers):
    image = spot(2, 4, "f4")
    image[0, :3] = np.nan, np.inf, 1e20
    (pixels,) = layers(image, attributes={"_FillValue": 1e20})
    assert pixels[0, :4, 3].tolist() == [0, 0, 0, 255]
    assert (pixels[1, 2].tolist(), pixels[4, 4].tolist()) == (WHITE, BLACK)


def test_each_label_of_a_mask_has_its_own_colour(layers):
    labels = np.arange(30).reshape(5, 6)
    mask = layers(red_spot(), labels=labels)[1].reshape(30, 4)
    assert mask[0, 3] == 0
    assert len(np.unique(mask, axis=0)) == 30


@pytest.mark.parametrize(("xy", "line"), [(False, "M2.5 1.5L0.5 4.5"), (True, "M1.5 2.5L4.5 0.5")])
def test_points_and_their_lines_lie_on_pixel_centres(stored, xy, line):
    points = [[1, 2], [3, 3], [4, 0], [np.nan, 1]]
    adjacency = np.zeros((4, 4))
    adjacency[2, 0] = adjacency[3, 0] = 1
    image, points, adjacency = stored(image=red_spot(), points=points, adjacency=adjacency)
    svg = layers_of(draw(image, Look(), Marks(points, adjacency, xy), height=100).html)[1]
    lines, dots, _ = re.findall(r' d="([^"]*)"', svg)
    assert 'viewBox="0 0 6 5"' in svg
    assert (lines, dots.count("M")) == (line, 3)


def test_of_a_huge_image_only_a_window_is_read(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("x", (130_000, 140_000), "f4")[70_000, 90_002] = 1
    with tk.Inspector(tmp_path / "f.h5") as file:
        image = Field(file, "x", file.node("x"))
        picture = draw(image, Look(positions={-2: 70_000, -1: 90_000}), height=480)
    assert np.argwhere(layers_of(picture.html)[0][..., 0]).tolist() == [[0, 1]]
    assert "Thinned out from 2048×2048 to 1024×1024 pixels." in text_of(legend(picture.keys))


def scan():
    """Four modalities of 7×10×12. In slice 3, modality c is bright in row c, column 2."""
    modalities = np.zeros((4, 7, 10, 12), "f4")
    modalities[range(4), 3, range(4), 2] = 500
    label = np.zeros((7, 10, 12), "u1")
    label[3, 5, 6], label[3, 8, 1], label[6, :2, :2] = 1, 2, 1
    return modalities, label


LABEL_FORMS = {
    "D×H×W": lambda label: label,
    "1×D×H×W": lambda label: label[None].astype("f4"),
    "D×H×W×1": lambda label: label[..., None],
    "one-hot, first": lambda label: np.moveaxis(np.eye(3, dtype="u1")[label], -1, 0),
    "one-hot, last": lambda label: np.eye(6, dtype="?")[label],
    "softmax": lambda label: np.moveaxis(np.eye(3)[label] * 0.7 + 0.1, -1, 0),
    "regions": lambda label: np.stack([label > 0, label == 2]),
}


@pytest.mark.parametrize("form", LABEL_FORMS)
@pytest.mark.parametrize("channel_axis", [0, 3])
def test_a_scan_starts_in_the_middle_of_its_first_modality_under_its_label(
    layers, channel_axis, form
):
    modalities, label = scan()
    image, mask = layers(np.moveaxis(modalities, 0, channel_axis), label=LABEL_FORMS[form](label))
    assert image[..., 3].min() == 255
    assert (np.argwhere(image[..., 0]).tolist(), image[0, 2].tolist()) == ([[0, 2]], WHITE)
    assert marked(mask) == [[5, 6], [8, 1]]
    assert (mask[5, 6].tolist(), mask[8, 1].tolist()) == ([255, 69, 58, 255], [48, 209, 88, 255])


def test_the_fourth_modality_is_a_channel_like_the_others(layers):
    for image in (scan()[0], scan()[0][:, 3], scan()[0][:, 3].transpose(1, 2, 0)):
        assert np.argwhere(layers(image)[0][..., :3].any(-1)).tolist() == [[0, 2]]
        assert np.argwhere(layers(image, Look(channel=3))[0][..., 0]).tolist() == [[3, 2]]
        each = layers(image, Look(channel="each"))
        assert [np.argwhere(one[..., 0])[0, 0] for one in each] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("shape", "beside", "reading"),
    [
        ((4, 155, 240, 240), [], "C×D×H×W"),
        ((4, 240, 240, 155), [], "C×H×W×D"),
        ((240, 240, 155, 4), [], "H×W×D×C"),
        ((3, 270, 250, 24), [], "C×H×W×D"),
        ((1, 96, 96, 96), [], "1×D×H×W"),
        ((1, 4, 30, 64, 64), [], "1×C×D×H×W"),
        ((50, 4, 30, 64, 64), [], "N×C×D×H×W"),
        ((3, 1, 28, 28), [], "D×C×H×W"),
        ((2, 3, 64, 64), [(3, 64, 64)], "C×D×H×W"),
        ((13, 64, 64), [], "D×H×W"),
        ((13, 64, 64), [(64, 64)], "C×H×W"),
        ((13, 64, 64), [(64, 64), (13, 64, 64)], "D×H×W"),
        ((8, 20, 64, 64), [(5, 20, 64, 64)], "C×D×H×W"),
        ((20, 64, 64), [(4, 20, 64, 64)], "D×H×W"),
        ((3, 64, 64), [(3, 64, 64)], "C×H×W"),
    ],
)
def test_the_likeliest_reading_of_a_shape(shape, beside, reading):
    assert str(readings(shape, beside)[0]) == reading


@pytest.mark.parametrize(
    ("shape", "fits"),
    [((39, 60, 60), True), ((155, 120, 120), True), ((240, 240, 155), False), ((240, 240), False)],
)
def test_a_volume_fits_in_other_sizes_but_not_transposed(shape, fits):
    assert bool(fit(shape, Axes((4, 155, 240, 240), "volume"))) == fits


def test_other_fields_follow_the_slice_and_the_fullest_is_found(stored):
    modalities, label = scan()
    image, mask, half = stored(image=modalities, label=label, half=label[::2, ::2, ::2])
    look = Look.of(image).at_fullest(image, mask)
    assert look.positions == {-3: 6}
    (_, alone) = layers_of(draw(mask, look.following(image, mask), height=99).html)
    assert marked(alone) == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert look.following(image, half).positions[-3] == 3


def test_the_fullest_slice_of_a_large_volume_may_hold_one_voxel(stored):
    label = np.zeros((70, 128, 128), "u1")
    label[9, 51, 77] = 1
    (mask,) = stored(label=label)
    assert Look().at_fullest(mask, mask).positions == {-3: 9}


def test_a_slice_of_tiny_probabilities_does_not_glow(stored):
    chance = np.random.default_rng(0).random((5, 8, 8)) * 1e-4
    chance[0, 1, 1] = 0.5
    image, heat = stored(image=np.ones((5, 8, 8)), chance=chance)
    picture = draw(image, Look(), Overlay(heat), height=99)
    assert marked(layers_of(picture.html)[1]) == []
    assert f"chance 0 1 (here up to {chance[2].max():.4g})" in text_of(legend(picture.keys))
    for thumbnail in (False, True):
        assert not layers_of(draw(heat, Look(), height=99, thumbnail=thumbnail).html)[0][
            ..., 0
        ].any()
    assert marked(layers_of(draw(image, Look(), Overlay(heat, high=1e-4), height=99).html)[1])


def test_bytes_that_change_smoothly_are_a_heat_map_unless_chosen_otherwise(stored):
    ramp = np.tile(np.arange(0, 120, 2, dtype="u1"), (60, 1))
    cells = np.arange(36, dtype="u1").reshape(6, 6).repeat(10, 0).repeat(10, 1)
    image, ramp, cells = stored(image=np.ones((60, 60)), a=ramp, b=cells)

    def key(overlay):
        return text_of(legend(draw(image, Look(), overlay, height=99, thumbnail=True).keys))

    assert key(Overlay(ramp)) == "a 0 255 (here up to 118)"
    assert key(Overlay(ramp, "mask")).endswith("46 48 and 35 more labels")
    assert key(Overlay(cells)).startswith("1 2 3")


def test_a_smaller_map_is_resampled_and_one_that_does_not_fit_is_named(stored):
    small = np.zeros((2, 3))
    small[1, 2] = 0.9
    (image,) = stored(image=np.ones((20, 30)))
    quarter, odd = stored(quarter=np.kron(small, np.ones((3, 3))), odd=np.ones((30, 20)))
    picture = draw(image, Look(), Overlay(quarter), Overlay(odd), height=99)
    _, heat = layers_of(picture.html)
    assert marked(heat) == [[row, column] for row in range(10, 20) for column in range(20, 30)]
    assert "quarter is resampled from 6×9 to 20×30." in picture.keys
    assert "odd is not drawn: 30×20 does not fit 20×30." in picture.keys


def test_an_unscored_label_has_its_own_colour_and_names_stay_text(stored):
    labels = np.zeros((5, 6), "i1")
    labels[0, :2] = -1, 1
    image, truth = stored(image=red_spot(), truth=labels)
    picture = draw(image, Look(), Overlay(truth, names={1: "<b>"}), height=99)
    assert layers_of(picture.html)[1][0, :2, :3].tolist() == [[150, 156, 170], [255, 69, 58]]
    assert text_of(legend(picture.keys)).endswith("−1 &lt;b&gt;")


def test_an_outline_leaves_the_inside_clear(stored):
    image, mask = stored(image=np.ones((9, 9)), mask=np.pad(np.ones((3, 3), "u1"), 3))
    _, outline = layers_of(draw(image, Look(), Overlay(mask, outline=True), height=9).html)
    assert marked(outline) == [[r, c] for r in (3, 4, 5) for c in (3, 4, 5) if (r, c) != (4, 4)]
