import pickle

import h5py
import numpy as np
import pytest

from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.samples.sequence import Samples

FIELDS = ["heatmap", "image", "junc_points", "line_map", "valid_mask"]


def write_groups(group, count=12, name="sample_{}"):
    for i in range(count):
        sample = group.create_group(name.format(i))
        sample["image"] = np.full((6, 8), i, np.uint8)
        sample["heatmap"] = np.zeros((6, 8), np.float32)
        sample["valid_mask"] = np.ones((6, 8), bool)
        sample["junc_points"] = np.zeros((3, 2))
        sample["line_map"] = np.eye(3, dtype=np.int32)


def write_arrays(group, count=12):
    group["image"] = np.arange(count, dtype=">f4")[:, None, None] * np.ones((6, 8), ">f4")
    group["label"] = np.arange(count, dtype=">i8")
    group["file"] = [f"é{i}.png" for i in range(count)]


def corners(samples):
    return [int(sample["image"][0, 0]) for sample in samples]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


@pytest.mark.parametrize("name", ["sample_{}", "{}", "{:04d}", "img{}.jpg"])
def test_a_group_per_sample_comes_in_natural_order(path, name):
    with h5py.File(path, "w") as file:
        write_groups(file, name=name)
    samples = Samples(path)
    assert corners(samples) == list(range(12))
    assert sorted(samples[0]) == FIELDS


def test_parallel_arrays_are_samples_in_native_order_with_text_as_str(path):
    with h5py.File(path, "w") as file:
        write_arrays(file)
    samples = Samples(path)
    assert len(samples) == 12
    last = samples[-1]
    assert (last["label"], last["file"], last["image"].shape) == (11, "é11.png", (6, 8))
    assert last["label"].dtype.isnative
    assert corners(samples[2:8:3]) == [2, 5]
    assert samples[np.int64(4)]["label"] == 4
    with pytest.raises(IndexError, match="holds 12"):
        samples[12]


def test_arrays_of_another_length_are_named_and_left_out(path, caplog):
    with h5py.File(path, "w") as file:
        write_arrays(file)
        file["mean"], file["std"], file["bias"], file["names"] = np.zeros((4, 3))
        file["version"] = 2
        file.create_group("meta")
    assert sorted(Samples(path)[0]) == ["file", "image", "label"]
    assert "mean (3 long)" in caplog.text


@pytest.mark.parametrize("count", [1, 12, 1100])
def test_metadata_beside_the_groups_is_no_sample(path, count):
    with h5py.File(path, "w") as file:
        for i in range(count):
            file[f"{i}/image"] = np.full((2, 2), i)
        file["class_names"] = ["a", "b"]
        file["meta/version"] = 1
    samples = Samples(path)
    assert (len(samples), corners(samples[-1:])) == (count, [count - 1])


@pytest.mark.parametrize("write", [write_groups, write_arrays])
def test_samples_inside_a_single_group_are_found(path, write):
    with h5py.File(path, "w") as file:
        write(file.create_group("entry/data"))
    assert corners(Samples(path)) == list(range(12))


def test_splits_need_a_choice(path):
    with h5py.File(path, "w") as file:
        write_arrays(file.create_group("train"), 9)
        write_arrays(file.create_group("val"), 4)
    with pytest.raises(InvalidInputError, match="several sets of samples: train, val"):
        Samples(path)
    assert len(Samples(path, group="val")) == 4


def test_numbered_datasets_are_one_sample_each(path):
    with h5py.File(path, "w") as file:
        for i in range(11):
            file[f"image_{i}"] = np.full((4, 4), i)
    assert corners(Samples(path)) == list(range(11))


def test_nested_fields_are_flattened_and_a_cycle_ends(path):
    with h5py.File(path, "w") as file:
        file["0/image"] = np.zeros((2, 2))
        file["0/truth/boxes"] = np.ones((1, 4))
        file["0/truth/back"] = file["0"]
    assert list(Samples(path)[0]) == ["image", "truth/boxes"]


def test_a_broken_field_is_an_error_and_not_a_gap(path):
    with h5py.File(path, "w") as file:
        write_groups(file, 2)
        file["sample_1/depth"] = h5py.SoftLink("/gone")
    with pytest.raises(NotFoundError, match="/sample_1/depth is a broken link"):
        Samples(path)[1]


def test_a_file_with_no_samples_says_what_it_should_hold(path):
    with h5py.File(path, "w") as file:
        file["version"] = 1
    with pytest.raises(InvalidInputError, match="holds no samples"):
        Samples(path)


def test_samples_can_be_pickled_after_a_read(path):
    with h5py.File(path, "w") as file:
        write_arrays(file)
    samples = Samples(path)
    samples[0]
    assert pickle.loads(pickle.dumps(samples))[7]["label"] == 7


@pytest.mark.parametrize("write", [write_groups, write_arrays])
def test_a_dataloader_with_workers_gets_every_sample(path, write):
    from torch.utils.data import DataLoader

    with h5py.File(path, "w") as file:
        write(file)
    samples = Samples(path)
    samples[0]
    batches = DataLoader(samples, batch_size=5, num_workers=2)
    assert [int(v) for batch in batches for v in batch["image"][:, 0, 0]] == list(range(12))


ANNDATA = {
    "X/data": np.ones(9),
    "X/indptr": np.arange(7),
    "obs/_index": np.arange(6),
    "obs/label": np.arange(6) % 2,
    "obsm/pca": np.arange(12.0).reshape(6, 2),
    "var/_index": np.arange(4),
}


def written(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        (list(ANNDATA), "X, obs, obsm, var"),
        (["X", "obs/_index", "obs/label", "var/_index"], "obs, var"),
        (["X", "obs/index", "obs/n_counts", "uns/a", "var/index"], "obs, uns, var"),
        ([f"entry/{name}" for name in ANNDATA], "X, obs, obsm, var"),
        (["images/ct", "labels/liver"], "images, labels"),
        (["conv_1/kernel", "norm_1/gamma"], "conv_1, norm_1"),
        (["layer1/kernel", "obs/label", "var/gene"], "layer1, obs, var"),
    ],
)
def test_groups_with_unrelated_fields_are_refused_by_name(path, names, groups):
    with pytest.raises(InvalidInputError, match=f"not samples: {groups}. Choose one"):
        Samples(written(path, dict.fromkeys(names, np.zeros(3))))


def test_splits_inside_a_single_group_need_a_choice_too(path):
    with pytest.raises(InvalidInputError, match="group='/data/train'"):
        Samples(written(path, {"data/train/x": [1, 2], "data/val/x": [3]}))


@pytest.mark.parametrize(
    ("names", "count", "left_out"),
    [
        (["ann/ct", "ann/mask", "bob/ct"], 2, ""),
        (["ann/ct", "bob/ct", "meta_v2/version"], 2, "meta_v2 (other fields)"),
        (["0/ct_0", "1/ct_1", "a/x", "b/y", "c/z"], 2, ""),
        (["0/ct", "1/error", "2/ct"], 3, ""),
    ],
)
def test_groups_that_mostly_share_a_field_are_samples(path, caplog, names, count, left_out):
    assert len(Samples(written(path, dict.fromkeys(names, np.zeros(3))))) == count
    assert caplog.text.partition("left out: ")[2].strip() == left_out


@pytest.mark.parametrize("write", [write_groups, write_arrays])
@pytest.mark.parametrize("inside", ["/", "data"])
def test_only_the_chosen_fields_are_read(path, write, inside, caplog):
    with h5py.File(path, "w") as file:
        write(group := file.require_group(inside))
        group["sample_3/bad" if write is write_groups else "bad"] = h5py.SoftLink("/gone")
    samples = pickle.loads(pickle.dumps(Samples(path, group=inside, fields=iter(["image"]))))
    assert [list(sample) for sample in samples] == [["image"]] * 12
    assert corners(samples) == corners(Samples(path, group=inside, fields="image")) == [*range(12)]
    assert not caplog.text
    with pytest.raises(InvalidInputError, match=r"no field 'imgae'\. Choose from: .*image"):
        Samples(path, group=inside, fields=["image", "imgae"])


def test_fields_choose_among_arrays_of_any_group_and_length(path):
    samples = Samples(written(path, ANNDATA), fields=["obsm/pca", "obs/label"])
    assert (len(samples), list(samples[3])) == (6, ["obsm/pca", "obs/label"])
    assert (samples[3]["obsm/pca"].tolist(), samples[3]["obs/label"]) == ([6, 7], 1)
    with pytest.raises(InvalidInputError, match="obs/label is 6 long, var/_index is 4 long"):
        Samples(path, fields=["obs/label", "var/_index"])
    with pytest.raises(InvalidInputError, match="no field 'obs/lable'"):
        Samples(path, fields=["obsm/pca", "obs/lable"])
    with pytest.raises(InvalidInputError, match=r"no field 'X'\. Choose from: X/data, X/indptr\."):
        Samples(path, fields=["X"])
    with pytest.raises(InvalidInputError, match="Choose from: X/data, X/indptr, obs/_index, "):
        Samples(path, fields=["obsm/pca", "label"])
    written(path, {"image": np.zeros((5, 9)), "names": ["a", "b"]})
    assert list(Samples(path, fields=["names"])) == [{"names": "a"}, {"names": "b"}]


def test_a_chosen_field_that_one_sample_lacks_is_an_error_there(path):
    written(path, {"0/ct": 1, "0/truth/box": 2, "1/ct": 3, "ct": [9, 9, 9]})
    assert list(Samples(path, fields=["ct"])) == [{"ct": 1}, {"ct": 3}]
    samples = Samples(path, fields=["truth/box"])
    assert samples[0] == {"truth/box": 2}
    with pytest.raises(InvalidInputError, match=r"/1 has no field 'truth/box'\. Choose from: ct"):
        samples[1]


@pytest.mark.parametrize("fields", [[], [""], [1], 5])
def test_fields_must_be_names(path, fields):
    with pytest.raises(InvalidInputError, match="does not name fields"):
        Samples(written(path, {"x": [1]}), fields=fields)


@pytest.mark.parametrize("parallel", [True, False])
def test_every_kind_of_field_comes_in_batches(path, parallel):
    from torch.utils.data import DataLoader

    columns = [("flag", "?"), ("x", ">f4", 2), ("name", "S2"), ("inner", [("y", "u2")])]
    arrays = {
        "captions": np.array([["a", "é"], ["c", "d"]], h5py.string_dtype()),
        "codes": np.array([[b"p"], [b"q"]]),
        "row": np.array([(True, [1, 2], b"ab", (5,)), (False, [3, 4], b"cd", (6,))], columns),
        "boxes": np.array([[(1, 0.5)] * 2, [(2, 1.5)] * 2], [("kind", "i1"), ("size", "f8")]),
        "day": np.array(["2020-01-01", "2020-01-02"], h5py.opaque_dtype(np.dtype("M8[D]"))),
        "raw": np.array([b"\0\1", b"\2\3"], "V2"),
    }
    if not parallel:
        arrays = {f"{i}/{name}": array[i, ...] for name, array in arrays.items() for i in (0, 1)}
    (batch,) = DataLoader(Samples(written(path, arrays)), batch_size=2)

    def listed(value):
        if isinstance(value, dict):
            return {name: listed(item) for name, item in value.items()}
        return value.tolist() if hasattr(value, "tolist") else list(value)

    assert listed(batch) == {
        "captions": [("a", "c"), ("é", "d")],
        "codes": [("p", "q")],
        "row": {
            "flag": [True, False],
            "x": [[1, 2], [3, 4]],
            "name": ["ab", "cd"],
            "inner": {"y": [5, 6]},
        },
        "boxes": {"kind": [[1, 1], [2, 2]], "size": [[0.5, 0.5], [1.5, 1.5]]},
        "day": ["2020-01-01", "2020-01-02"],
        "raw": [b"\0\1", b"\2\3"],
    }


def test_a_group_for_each_field_is_not_taken_for_two_samples(tmp_path):
    with h5py.File(path := tmp_path / "pairs.h5", "w") as file:
        for number in range(6):
            file[f"images/{number}"] = np.full((4, 4), number)
            file[f"masks/{number}"] = np.zeros((4, 4))
    with pytest.raises(InvalidInputError, match=r"numbered series.*images, masks"):
        Samples(path)
    assert [each["data"][0, 0] for each in Samples(path, group="images")] == [*range(6)]
