import math
import tracemalloc

import h5py
import hdf5plugin
import numpy as np
import pytest

from tensorkeep.errors import CorruptError, InvalidInputError, NotFoundError
from tensorkeep.samples.inspector import Inspector
from tests.support import sample


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def inspect(path, **datasets):
    with h5py.File(path, "a") as file:
        file.update(datasets)
    return Inspector(path)


def walk(file, path="/"):
    for node in file.children(path, limit=1000):
        yield node
        if node.kind == "group":
            yield from walk(file, node.path)


@pytest.mark.parametrize(
    ("compression", "name"),
    [
        (hdf5plugin.Blosc(), "Blosc"),
        (hdf5plugin.Bitshuffle(), "bitshuffle"),
        (hdf5plugin.LZ4(), "LZ4"),
        (hdf5plugin.Zstd(), "Zstandard"),
        ("gzip", "gzip"),
    ],
)
def test_compressed_datasets_are_read(path, compression, name):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.arange(4096), chunks=(1024,), compression=compression)
    with Inspector(path) as file:
        assert (file.node("x").filters, file.node("x").chunks) == ((name,), (1024,))
        assert file.read("x", (slice(1022, 1026),)).tolist() == [1022, 1023, 1024, 1025]


def test_a_missing_filter_is_named_and_other_datasets_work(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("packed", (8,), "u1", compression=305, allow_unknown_filter=True)
    with inspect(path, plain=[1, 2]) as file:
        assert "LZO filter (id 305)" in file.node("packed").problem
        assert file.node("packed").shape == (8,)
        with pytest.raises(InvalidInputError, match="LZO"):
            file.read("packed")
        assert file.read("plain").tolist() == [1, 2]


def test_every_kind_of_value_is_read(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("enum", data=[1, 0], dtype=h5py.enum_dtype({"cat": 0, "dog": 1}))
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2, 3]
        file.create_dataset("reference", data=[file.ref], dtype=h5py.ref_dtype)
        file[b"latin\xe9"] = np.array([b"caf\xe9"])
    with inspect(
        path,
        text=["é", "<b>"],
        table=np.array([(1, b"ab", (2, 3))], [("n", ">i2"), ("s", "S2"), ("v", "f4", (2,))]),
        scalar=2.5,
        empty=np.zeros((0, 3)),
        null=h5py.Empty("f4"),
        big=np.array([1, 256], ">u2"),
    ) as file:
        assert {node.name: (node.dtype, node.shape) for node in file.children()} == {
            "big": ("uint16 big-endian", (2,)),
            "empty": ("float64", (0, 3)),
            "enum": ("enum uint8", (2,)),
            "latin\\xe9": ("string[4]", (1,)),
            "null": ("float32", None),
            "ragged": ("ragged int32", (2,)),
            "reference": ("reference", (1,)),
            "scalar": ("float64", ()),
            "table": ("{n: int16 big-endian, s: string[2], v: float32[2]}", (1,)),
            "text": ("string", (2,)),
        }
        assert file.read("text").tolist() == ["é", "<b>"]
        assert file.read("latin\\xe9").tolist() == ["caf\\xe9"]
        row = file.read("table")[0]
        assert (row["n"], row["s"], row["v"].tolist()) == (1, "ab", [2, 3])
        assert file.node("enum").labels == {0: "cat", 1: "dog"}
        assert file.read("ragged")[0].tolist() == [1, 2, 3]
        assert "reference" in file.read("reference")[0]
        assert file.read("scalar") == 2.5
        assert file.read("empty").size == file.read("null").size == 0
        assert file.statistics("empty").count == file.statistics("null").count == 0
        assert file.read("big").tobytes() == np.array([1, 256], "=u2").tobytes()


def test_attributes_are_plain_values(path):
    with h5py.File(path, "w") as file:
        file.attrs.update(title=np.bytes_("a"), n=3, size=[0.5, 2], nothing=h5py.Empty("f4"))
    attributes = Inspector(path).attributes()
    assert attributes.pop("size").tolist() == [0.5, 2]
    assert attributes == {"title": "a", "n": 3, "nothing": None}


def test_nan_infinity_and_the_fill_value_are_counted_apart(path):
    with h5py.File(path, "w") as file:
        file["x"] = np.array([1, 3, np.nan, np.inf, -np.inf, 1e20, 1e20, 1e20], "f4")
        file["x"].attrs["_FillValue"] = [1e20]
    stats = Inspector(path).statistics("x")
    assert (stats.count, stats.nan, stats.infinite, stats.fill) == (2, 1, 2, 3)
    assert (stats.min, stats.max, stats.mean, stats.std) == pytest.approx((1, 3, 2, 1))
    assert (sum(stats.histogram), stats.partial) == (2, False)


@pytest.mark.parametrize(
    ("values", "mean"),
    [
        (np.array([60000, 60000], "f2"), 60000),
        (np.array([-1.7e308, 1.7e308]), 0),
        (np.array([2**64 - 1, 2**64 - 2], "u8"), 2.0**64),
        (np.array([True, False]), 0.5),
        (np.array([3 + 4j, 5]), 5),
        (np.zeros(2), 0),
    ],
)
def test_statistics_hold_at_the_ends_of_every_type(path, values, mean):
    stats = inspect(path, x=values).statistics("x")
    assert (stats.mean, sum(stats.histogram)) == (mean, 2)
    assert math.isfinite(stats.std)


def test_a_large_group_is_paged_in_natural_order_and_seen_to_grow(path):
    with h5py.File(path, "w", libver="latest") as file:
        first = file.create_group("s0")
        for i in range(1, 100_000):
            file.id.links.create_hard(b"s%d" % i, first.id, b".")
    with Inspector(path) as file:
        assert file.node().members == file.sample_count() == 100_000
        assert [node.name for node in file.children(start=9999, limit=2)] == ["s9999", "s10000"]
    with inspect(path, a=1) as file:
        assert file.children(limit=1)[0].name == "a"


@pytest.mark.parametrize("chunks", [None, (1, 512, 512)])
def test_a_70_gb_dataset_is_sliced_and_never_read_whole(path, chunks):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (17_000, 1024, 1024), "f4", chunks=chunks)[-1, -1, -2:] = [4, 9]
    tracemalloc.start()
    with Inspector(path) as file:
        assert file.read("x", (16_999,))[-1, -3:].tolist() == [0, 4, 9]
        stats = file.statistics("x")
        assert (stats.partial, stats.max) == (True, 9)
        with pytest.raises(InvalidInputError, match="too many at once"):
            file.read("x")
        with pytest.raises(InvalidInputError, match="another axis"):
            file.read("x", (slice(None), slice(None), 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.parametrize("index", [(5,), (0, 0), (slice(None, None, -1),), ("a",)])
def test_a_wrong_index_names_the_shape(path, index):
    with pytest.raises(InvalidInputError, match=r"shape is \(2,\)"):
        inspect(path, x=[1, 2]).read("x", index)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<html>", "no HDF5 signature"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_other_files_are_named_for_what_they_are(path, content, cause):
    with pytest.raises(NotFoundError):
        Inspector(path)
    path.write_bytes(content)
    with pytest.raises(InvalidInputError, match=cause):
        Inspector(path)


def test_a_cut_off_file_and_a_damaged_chunk_are_reported(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.arange(4096), compression="gzip", chunks=(4096,))
        offset = file["x"].id.get_chunk_info(0).byte_offset
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    with pytest.raises(CorruptError, match="cut off"):
        Inspector(path)
    path.write_bytes(whole[:offset] + bytes(20) + whole[offset + 20 :])
    with pytest.raises(CorruptError, match="x cannot be read"):
        Inspector(path).read("x")


def test_every_public_file_opens_and_each_dataset_is_read_or_says_why_not():
    problems, maxima = {}, {}
    for path in sample("h5").iterdir():
        with Inspector(path) as file:
            for node in walk(file):
                key = f"{path.name}:{node.path}"
                if node.problem:
                    problems[key] = node.problem
                    continue
                file.attributes(node.path)
                if node.kind == "dataset":
                    assert file.read(node.path).shape == node.shape
                    maxima[key] = file.statistics(node.path).max if node.numeric else None
    assert maxima["blosc.h5:/dset"] == 999_999
    assert maxima["bitshuffle.h5:/entry/data/data"] == 2**32 - 1
    assert maxima["5_vds.h5:/vds_dset"] == 32
    assert maxima["lz4_datasets.hdf5:/int8_bs8"] == 19
    assert "LZO" in problems["Tables_lzo1.h5:/tuple0"]
    assert "broken link" in problems["h5web_classic.h5:/slink1"]
    assert "cycle" in problems["tloop.h5:/g1/g1.1/g2.1"]
    assert {key.partition(":")[0] for key in problems} == {
        "Tables_lzo1.h5",
        "h5web_classic.h5",
        "tloop.h5",
    }


def test_one_voxel_of_a_brain_scan_counts_in_its_statistics(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("label", (240, 240, 155), "u1", chunks=True)[3, 200, 7] = 4
    with Inspector(tmp_path / "scan.h5") as file:
        stats = file.statistics("label")
    assert (stats.max, stats.partial) == (4, False)
