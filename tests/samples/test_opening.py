import subprocess
import sys
from contextlib import contextmanager

import h5py
import pytest

from tensorkeep.errors import UnavailableError
from tensorkeep.samples.inspector import Inspector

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
