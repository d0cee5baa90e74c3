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
