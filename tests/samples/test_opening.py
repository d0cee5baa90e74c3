import subprocess
import sys
from contextlib import contextmanager

import h5py
import pytest

from tensorkeep.errors import UnavailableError
from tensorkeep.samples.inspector import Inspector
from tensorkeep.samples.sequence import Samples

WRITER = """
import sys, h5py
path, libver, swmr = sys.argv[1:]
with h5py.File(path, "a", libver=libver) as file:
    file["x"] = [1, 2, 3]
    if swmr == "True":
        file.swmr_mode = True
    file.flush()
    print("open", flush=True)
    sys.stdin.read()
"""


@contextmanager
def writer(path, libver="earliest", swmr=False):
    command = [sys.executable, "-c", WRITER, path, libver, str(swmr)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"open\n"
        yield


@pytest.mark.parametrize(("libver", "swmr"), [("earliest", False), ("latest", True)])
def test_a_file_that_a_writer_holds_is_read(tmp_path, libver, swmr):
    with writer(tmp_path / "f.h5", libver, swmr), Inspector(tmp_path / "f.h5") as file:
        assert file.read("x").tolist() == [1, 2, 3]


def test_a_writer_is_named_when_hdf5_cannot_read_past_it(tmp_path):
    with writer(tmp_path / "f.h5", "latest"), pytest.raises(UnavailableError, match="a writer"):
        Inspector(tmp_path / "f.h5")


def test_looking_at_a_file_does_not_lock_its_writer_out(tmp_path):
    h5py.File(tmp_path / "f.h5", "w").close()
    with Inspector(tmp_path / "f.h5"), writer(tmp_path / "f.h5"):
        pass
    assert Inspector(tmp_path / "f.h5").node().members == 1


def test_a_file_that_this_process_has_open_is_read_and_left_open(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as own:
        own["x"] = [4]
        with Inspector(tmp_path / "f.h5") as file:
            assert file.read("x").tolist() == [4]
        assert own["x"][0] == 4


@pytest.mark.parametrize("flags", [{}, {"locking": False}, {"locking": True}, {"swmr": True}])
@pytest.mark.parametrize("h5py_first", [False, True])
def test_samples_and_h5py_read_one_file_side_by_side(tmp_path, flags, h5py_first):
    with h5py.File(tmp_path / "source.h5", "w", libver="latest") as file:
        file["x"] = [4, 5]
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource("source.h5", "x", (2,))
    with h5py.File(tmp_path / "f.h5", "w", libver="latest") as file:
        file.create_virtual_dataset("virtual", layout)
        file["linked"] = h5py.ExternalLink("source.h5", "x")

    def own():
        return [h5py.File(tmp_path / name, "r", **flags) for name in ("f.h5", "source.h5")]

    files = own() if h5py_first else []
    with Samples(tmp_path / "f.h5") as samples, Inspector(tmp_path / "f.h5") as inspector:
        assert samples[0] == {"virtual": 4, "linked": 4}
        files = files or own()
        assert (files[0]["virtual"][1], files[1]["x"][1]) == (5, 5)
        assert samples[1] == {"virtual": 5, "linked": 5}
        assert inspector.read("virtual").tolist() == [4, 5]
    assert files[1]["x"][0] == 4


def test_a_file_that_was_written_again_is_not_read_as_it_was(tmp_path):
    def write(**arrays):
        with h5py.File(tmp_path / "f.h5", "w") as file:
            file.update(arrays)

    write(x=[1, 2])
    old = Samples(tmp_path / "f.h5")
    assert old[0] == {"x": 1}
    write(a=[0.5] * 3, x=[7, 8, 9])
    assert list(Samples(tmp_path / "f.h5"))[2] == {"a": 0.5, "x": 9}
    assert old[0] == {"x": 7}
    (tmp_path / "f.h5").unlink()
    assert old[1] == {"x": 8}
