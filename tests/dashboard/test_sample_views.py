"""The Samples view as Streamlit draws it, without a browser."""

import html
import re
from urllib.parse import parse_qs, urlsplit

import h5py
import numpy as np
import pytest
from streamlit.testing.v1 import AppTest

from tensorkeep_dashboard.context import Context
from tests.dashboard.test_pictures import layers_of, marked, scan, text_of
from tests.dashboard.test_public_files import samples_view


class View:
    def __init__(self, registry, folders, **params):
        self._context = Context(registry, folders, read_only=False)
        self.open(**params)

    def open(self, **params):
        self.app = AppTest.from_function(samples_view, args=(self._context,), default_timeout=60)
        self.app.query_params = params
        self.app.run()
        assert not self.app.exception
        self.markup = "".join(element.proto.body for element in self.app.get("html"))
        self.text = text_of(self.markup)
        assert "could not be drawn" not in self.text
        return self

    def address(self, text):
        links = re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', self.markup, re.S)
        href = next(href for href, inner in links if text_of(inner).startswith(text))
        return parse_qs(urlsplit(html.unescape(href)).query, keep_blank_values=True)

    def follow(self, text):
        return self.open(**self.address(text))

    def box(self, label):
        boxes = [*self.app.selectbox, *self.app.number_input, *self.app.multiselect]
        return next(box for box in boxes if box.label == label)

    @property
    def picture(self):
        """The layers of the chosen field, which is drawn last."""
        return layers_of(re.findall(r'<div class="picture".*?</div>', self.markup)[-1])


def write(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path.parent


@pytest.fixture
def viewed(registry, tmp_path):
    def view(arrays, **params):
        folder = write(tmp_path / "data" / "f.h5", arrays)
        return View(registry, (folder,), file="data0/f.h5", **params)

    return view


def test_a_link_keeps_its_file_when_folders_of_one_name_change_order(registry, tmp_path):
    a, b = (write(tmp_path / n / "data" / "f.h5", {f"only_{n}": 1}) for n in "ab")
    write(b / "own.h5", {"alone": 1})
    view = View(registry, (a, b), file="data0/f.h5")
    assert view.box("File").options == ["a/data/f.h5", "b/data/f.h5", "b/data/own.h5"]
    assert "Choose the file" in view.text
    address = view.address("b/data/f.h5")
    for folders in ((a, b), (b, a), (b,)):
        assert "only_b" in View(registry, folders, **address).text
        assert "alone" in View(registry, folders, file="data1/own.h5").text
    assert "only_a" not in View(registry, (a,), **address).text


def test_a_folder_with_more_files_than_are_offered_says_so(registry, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep_dashboard.views.samples.sources.MAX_FILES", 2)
    for folder, names in (("two", "ab"), ("three", "abc")):
        for name in names:
            write(tmp_path / folder / f"{name}.h5", {"x": 1})
    view = View(registry, (tmp_path / "two", tmp_path / "three"))
    assert "Not every file under three is offered" in view.text


def test_fields_stay_in_step_whichever_is_chosen(viewed):
    image, label = scan()
    view = viewed({"0/image": image, "0/truth/label": label[None]}, along="2", slice2="6")
    assert marked(view.picture[1]) == [[3, 5]]
    assert marked(layers_of(view.markup)[2]) == [[3, 5]]  # The label's card.
    assert marked(view.follow("truth/label").picture[1]) == [[3, 5]]
    view.follow("image").follow("Go to its fullest slice")
    assert (view.box("Slice, typed").value, len(marked(view.picture[1]))) == (1, 3)


def test_an_overlay_that_a_sample_lacks_is_named(viewed):
    view = viewed({"0/image": np.ones((6, 6)), "0/mask": np.eye(6)}, overlay="guess")
    assert "guess cannot be laid over this image." in view.text


def test_a_link_that_counts_the_arrays_own_axes_cuts_there(viewed):
    view = viewed({"x": scan()[1]}, view="tree", path="x", across="1", axis1="8")
    assert np.argwhere(view.picture[0][..., 0]).tolist() == [[3, 1]]


def test_the_tree_lays_a_label_of_another_group_over_a_scan(viewed):
    image, label = scan()
    arrays = {"images/ann": image, "labels/ann": label, "far/a/b/c/d": label * 2, "odd": np.eye(9)}
    view = viewed(arrays, view="tree", path="images/ann")
    assert view.box("Mask or heat map").value == "/labels/ann"
    assert marked(view.picture[1]) == [[5, 6], [8, 1]]
    there = {"file": "data0/f.h5", "view": "tree", "path": "images/ann"}
    assert view.open(**there, overlay="/far/a/b/c/d").picture[1][8, 1, :3].tolist() == [
        255,
        214,
        10,
    ]
    assert "/odd does not have the proportions" in view.open(**there, overlay="/odd").text
    assert "/gone does not exist" in view.open(**there, overlay="/gone").text


def test_each_scan_of_a_gallery_is_cut_in_its_own_middle(viewed):
    arrays = {}
    for i, depth in enumerate((5, 11)):
        mask = np.zeros((depth, 8, 8), "u1")
        mask[depth // 2, i, 0] = i + 1
        arrays |= {f"{i}/image": np.ones((2, depth, 8, 8)), f"{i}/mask": mask}
    view = viewed(arrays | {"2/image": np.ones((2, 5, 8, 8)), "3/mask": mask}, view="gallery")
    assert [marked(layer) for layer in layers_of(view.markup)[1:4:2]] == [[[0, 0]], [[1, 0]]]
    assert "No mask 2 No image 3 1 2" in view.text


def test_what_is_no_field_is_named_and_can_be_browsed(viewed):
    arrays = {"image": np.ones((100, 6, 6)), "label": range(100), "guess": np.ones((96, 6, 6))}
    view = viewed(arrays | {"truth/mask": np.ones((100, 6, 6), "u1"), "<b>/seed": 1})
    assert "Not part of these samples: /&lt;b&gt; (group), /guess (96×6×6)." in view.text
    assert view.box("Mask or heat map").value == "truth/mask"
    assert "samples in all 96" in view.follow("Browse the 96 rows").text
    assert "samples in all 100" in view.follow("Browse the 100 rows").text


def test_the_values_of_a_gallery_are_chosen(viewed):
    arrays = {name: np.arange(30) + 100 * i for i, name in enumerate("abcdef")}
    view = viewed(arrays, view="gallery", page="2")
    assert "29 a 29 b 129 c 229 d 329" in view.text
    assert "Not shown: e, f." in view.text
    assert view.box("Page").value == 2
    assert "0 f 500 1 f 501" in viewed(arrays, view="gallery", values=["f", "gone"]).text


@pytest.mark.parametrize(
    ("others", "lines"),
    [
        ({"belief": np.full((6, 6), 0.5)}, ""),
        ({"edges": np.eye(6)}, ""),
        ({"belief": np.full((6, 6), 0.5), "line_map": np.eye(6)}, "line_map"),
    ],
)
def test_a_map_that_is_n_by_n_by_chance_is_not_taken_for_lines(viewed, others, lines):
    arrays = {"image": np.ones((6, 6)), "points": np.ones((6, 2))} | others
    assert viewed(arrays, view="tree", path="image").box("Lines").value == lines


def test_names_lead_to_samples_in_either_set(viewed):
    names = [
        f"{split}/case_{i}" for split, count in (("train", 12), ("val", 3)) for i in range(count)
    ]
    view = viewed({f"{name}/{field}": name for name in names for field in "xy"})
    assert view.box("Set").options == ["/train", "/val"]
    assert "samples in all 12" in view.text
    assert "train/case_10" in view.open(file="data0/f.h5", name="case_10").text
    assert (
        "No sample in /val is named case_10"
        in view.open(file="data0/f.h5", group="/val", name="case_10").text
    )
    view.open(file="data0/f.h5", view="tree", path="val/case_2").follow("Open its sample")
    assert (view.box("Set").value, view.box("Sample, typed").value) == ("/val", 2)
    assert view.address("case_2")["path"] == ["/val/case_2"]


def test_a_table_starts_at_any_row_and_says_which_it_shows(viewed):
    view = viewed({"x": np.arange(1000)}, view="tree", path="x", start0="950", **{"as": "table"})
    assert view.box("First row, typed").value == 950
    assert "Rows 950 to 999 of 1,000." in view.text
