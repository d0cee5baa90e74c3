import h5py
import numpy as np
import pytest

from tests.support import sample


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        for i in range(11):
            file.create_dataset(f"s{i}/[b]x", (4, 6), "u2", chunks=(2, 6), compression="gzip")
        file["s0"].attrs.update(size=np.array([0.5, np.nan]), note="é")
        file["link"] = h5py.SoftLink("/gone")
    return tmp_path / "f.h5"


def test_the_tree_is_printed_up_to_the_limit(cli, path):
    lines = [
        " ".join(line.split()) for line in cli(None, "samples", path, "--limit", 2).out.splitlines()
    ]
    assert lines[1:] == [
        "f.h5",
        "├─ link /link is a broken link: nothing is named gone in /.",
        "├─ s0/",
        "│ └─ [b]x 4×6 uint16 2×6 gzip",
        "└─ … 10 more --limit lists more",
    ]


def test_json_holds_the_tree_with_its_attributes(cli, path):
    tree = cli(None, "samples", path, "--json").json
    assert [node["name"] for node in tree["children"]][-2:] == ["s9", "s10"]
    first = tree["children"][1]
    assert first["attributes"] == {"note": "é", "size": [0.5, "NaN"]}
    assert first["children"][0]["shape"] == [4, 6]


def test_a_missing_file_is_one_message(cli, tmp_path):
    done = cli(None, "samples", tmp_path / "gone.h5")
    assert (done.code, done.out, done.err.startswith("No file at")) == (1, "", True)


def test_every_public_file_is_printed_both_ways(cli):
    for path in sample("h5").iterdir():
        first = cli(None, "samples", path, "--json").json["children"][0]
        assert first["name"] in cli(None, "samples", path).out
