import h5py
import numpy as np
import pytest

import tensorkeep as tk


@pytest.fixture
def opened(tmp_path):
    """Opens a file of zeros in the given shapes."""
    files = []

    def inspector(shapes):
        path = tmp_path / f"{len(files)}.h5"
        with h5py.File(path, "w") as file:
            file.update({name: np.zeros(shape) for name, shape in shapes.items()})
        files.append(tk.Inspector(path))
        return files[-1]

    yield inspector
    for file in files:
        file.close()


def series(*patterns, count=6):
    return {pattern.format(i): (3, 3) for pattern in patterns for i in range(count)}


def related(sample):
    return {name: (node.path, place) for name, (node, place) in sample.related.items()}


def test_beside_parallel_arrays_everything_is_a_field_or_related_or_left_out(opened):
    shapes = {"image": (100, 4, 4), "label": (100,), "prediction": (96, 4, 4), "version": ()}
    file = opened(shapes | {"truth/mask": (100, 4, 4), "truth/names": (3,), "meta/seed": ()})
    sample = file.sample(7)
    assert [*sample.fields] == ["image", "label"]
    assert related(sample) == {"truth/mask": ("/truth/mask", (7,))}
    assert file.left_out() == ["/meta", "/prediction", "/truth/names", "/version"]


def test_other_arrays_can_be_the_samples(opened):
    file = opened({"x_train": (9, 2), "y_train": (9,), "x_test": (4, 2), "y_test": (4,)})
    fields = ["x_test", "y_test"]
    assert (file.sample_count(), file.sample_count(fields=fields)) == (9, 4)
    assert [*file.sample(3, fields=fields).fields] == fields
    assert file.left_out(fields=fields) == ["/x_train", "/y_train"]


def test_arrays_beside_groups_are_left_out(opened):
    file = opened({"image": (9, 4, 4), "step_1/guess": (9,), "step_2/guess": (9,)})
    assert (file.sample_count(), file.left_out()) == (2, ["/image"])


@pytest.mark.parametrize(
    ("shapes", "group", "expected"),
    [
        (series("images/c{}", "labels/c{}"), "images", {"/labels": ("/labels/c2", ())}),
        (series("scans/{}/t1", "truth/{}/seg"), "scans", {"/truth/seg": ("/truth/2/seg", ())}),
        (series("image_{}", "label_{}", count=501), "/", {"label": ("/label_2", ())}),
        ({"in/x": (5, 2), "out/y": (5,), "out/z": (4,)}, "in", {"/out/y": ("/out/y", (2,))}),
        ({"cats/x": (5, 2), "dogs/x": (5, 2)}, "cats", {}),
        (series("train/{}/x", "val/{}/y"), "train", {}),
        (series("fold_0/{}/x", "fold_1/{}/x"), "fold_0", {}),
    ],
)
def test_fields_in_other_groups_line_up_with_a_sample(opened, shapes, group, expected):
    file = opened(shapes)
    assert related(file.sample(2, group)) == expected
    assert file.left_out(group) == []


@pytest.mark.parametrize(
    ("shapes", "sets"),
    [
        ({"test/x": (2,), "train/x": (3,), "names": (2,), "mean": (2,)}, ["/train", "/test"]),
        ({"data/train/x": (2,), "data/val/x": (3,)}, ["/data/train", "/data/val"]),
        (series("images/case_{}", "labels/case_{}"), ["/images", "/labels"]),
        (series("{}/x"), []),
        ({"ann/ct": (2,), "bob/ct": (2,)}, []),
    ],
)
def test_the_sets_of_a_file(opened, shapes, sets):
    assert opened(shapes).sample_sets() == sets


def test_a_path_leads_to_its_sample(opened):
    file = opened(series("train/c{}/truth/mask", "val/v{}/x", count=12) | {"test/x": (5, 2)})
    assert file.locate("/train/c10") == file.locate("train/c10/truth/mask") == ("/train", 10)
    assert file.locate("/val/v2/x") == ("/val", 2)
    assert [file.locate(path) for path in ("/", "/train", "/train/c12", "/test/x")] == [None] * 4


@pytest.mark.parametrize(
    ("shapes", "path", "near"),
    [
        (series("{}/ct", "{}/truth/mask"), "/3/ct", ["/3/truth/mask"]),
        (series("{}/in/ct", "{}/out/mask"), "/3/in/ct", ["/3/out/mask"]),
        (series("images/{}", "labels/{}", count=200), "/images/150", ["/labels/150"]),
        (series("ct_{}", "mask_{}", count=200), "/ct_150", ["/mask_150"]),
        (dict.fromkeys(["train/x", "train/y", "val/y", "m"], (2,)), "/train/x", ["/train/y", "/m"]),
    ],
)
def test_the_datasets_near_one_are_not_of_other_samples(opened, shapes, path, near):
    assert [node.path for node in opened(shapes).near(path)] == near
