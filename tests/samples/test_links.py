import shutil

import h5py
import numpy as np
import pytest

from tensorkeep.errors import InvalidInputError
from tensorkeep.samples.inspector import Inspector
from tensorkeep.samples.sequence import Samples
from tests.support import sample

SECRET = [7, 8, 9]


@pytest.fixture
def folders(tmp_path):
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    inside.mkdir()
    outside.mkdir()
    with h5py.File(outside / "other.h5", "w") as file:
        file["x"] = np.array(SECRET, "u1")
    (outside / "raw.bin").write_bytes(bytes(SECRET))
    return inside, outside


def virtual(file, name, source_file, source="x"):
    layout = h5py.VirtualLayout((3,), "u1")
    layout[:] = h5py.VirtualSource(str(source_file), source, (3,))
    file.create_virtual_dataset(name, layout)


def test_broken_links_and_cycles_are_shown_as_such(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["g/x"] = [1]
        file["g/near"] = h5py.SoftLink("x")
        file["g/up"] = file["/"]
        file["soft"] = h5py.SoftLink("/gone")
        file["far"] = h5py.ExternalLink("gone.h5", "/x")
        file["a"], file["b"] = h5py.SoftLink("/b"), h5py.SoftLink("/a")
        file["self"] = h5py.ExternalLink("f.h5", "/self")
    with Inspector(tmp_path / "f.h5") as file:
        assert (file.node("g/near").target, file.read("g/near").tolist()) == ("x", [1])
        assert (file.node("soft").kind, file.node("soft").target) == ("link", "/gone")
        assert "broken link" in file.node("soft").problem
        assert file.node("far").target == "gone.h5:/x"
        assert "gone.h5 is missing" in file.node("far").problem
        for name in ("a", "self", "g/up"):
            assert "cycle" in file.node(name).problem


def absolute_link(file, inside, outside):
    file["d"] = h5py.ExternalLink(str(outside / "other.h5"), "x")


def relative_link(file, inside, outside):
    file["d"] = h5py.ExternalLink("../outside/other.h5", "x")


def soft_link_through_an_external_one(file, inside, outside):
    file["door"] = h5py.ExternalLink("../outside/other.h5", "/")
    file["d"] = h5py.SoftLink("/door/x")


def link_to_a_symlink(file, inside, outside):
    (inside / "near.h5").symlink_to(outside / "other.h5")
    file["d"] = h5py.ExternalLink("near.h5", "x")


def external_storage(file, inside, outside):
    file.create_dataset("d", (3,), "u1", external=[(outside / "raw.bin", 0, 3)])


def relative_external_storage(file, inside, outside):
    file.create_dataset("d", (3,), "u1", external=[("../outside/raw.bin", 0, 3)])


def virtual_source(file, inside, outside):
    virtual(file, "d", outside / "other.h5")


def virtual_source_in_the_working_directory(file, inside, outside):
    virtual(file, "d", "other.h5")


def virtual_source_that_is_virtual(file, inside, outside):
    with h5py.File(inside / "middle.h5", "w") as middle:
        virtual(middle, "x", outside / "other.h5")
    virtual(file, "d", "middle.h5")


@pytest.mark.parametrize(
    "write",
    [
        absolute_link,
        relative_link,
        soft_link_through_an_external_one,
        link_to_a_symlink,
        external_storage,
        relative_external_storage,
        virtual_source,
        virtual_source_in_the_working_directory,
        virtual_source_that_is_virtual,
    ],
)
def test_another_folder_is_read_only_when_allowed(folders, write, monkeypatch):
    inside, outside = folders
    monkeypatch.chdir(outside)
    with h5py.File(inside / "f.h5", "w") as file:
        write(file, inside, outside)
    with Inspector(inside / "f.h5") as file:
        assert "outside the allowed folders" in file.node("d").problem
        with pytest.raises(InvalidInputError, match="outside the allowed folders"):
            file.read("d")
    with pytest.raises(InvalidInputError, match="outside the allowed folders"):
        Samples(inside / "f.h5")
    with Inspector(inside / "f.h5", allowed=folders) as file:
        assert file.read("d").tolist() == SECRET


def test_external_storage_is_found_beside_the_file_not_in_the_working_directory(
    folders, monkeypatch
):
    inside, outside = folders
    monkeypatch.chdir(outside)
    (inside / "raw.bin").write_bytes(bytes([1, 2, 3]))
    with h5py.File(inside / "f.h5", "w") as file:
        file.create_dataset("d", (3,), "u1", external=[("raw.bin", 0, 3)])
    assert Inspector(inside / "f.h5").read("d").tolist() == [1, 2, 3]


def test_a_virtual_source_behind_an_external_link_or_in_a_cycle_is_refused(folders):
    inside, outside = folders
    with h5py.File(inside / "f.h5", "w") as file:
        file["door"] = h5py.ExternalLink(str(outside / "other.h5"), "x")
        virtual(file, "d", ".", "door")
        virtual(file, "loop", ".", "loop")
    with Inspector(inside / "f.h5") as file:
        assert "not followed" in file.node("d").problem
        assert "cycle" in file.node("loop").problem


def test_a_missing_virtual_source_gives_a_warning(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        virtual(file, "d", "gone.h5")
    assert "sources are missing: gone.h5:x" in Inspector(tmp_path / "f.h5").node("d").warning
    with pytest.warns(UserWarning, match="gone.h5"):
        Samples(tmp_path / "f.h5")[0]


def test_a_public_virtual_dataset_names_each_missing_source(tmp_path):
    assert Inspector(sample("h5/5_vds.h5")).node("vds_dset").warning is None
    for name in ("5_vds.h5", "5_a.h5"):
        shutil.copy(sample(f"h5/{name}"), tmp_path)
    warning = Inspector(tmp_path / "5_vds.h5").node("vds_dset").warning
    assert "missing: 5_b.h5:/source_dset, 5_c.h5:/source_dset." in warning
