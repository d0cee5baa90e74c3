"""Attached files and logged samples, on a folder and over HTTP, and their copies in the cache."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.run import owned_run_of
from tensorkeep.settings import cache_folder
from tensorkeep.store.packs import BLOCK
from tensorkeep.transfer.attachments import draft_of_any
from tests.distributed.launching import launch
from tests.support import repo_of


@pytest.fixture(params=["local", "http"])
def reg(request, server):
    return server.registry if request.param == "local" else server.client(scope="train")


@pytest.fixture
def run(reg, project):
    with reg.start_run("r", project=project) as run:
        yield run


def written(path, content):
    path.write_bytes(content)
    return path


def test_any_file_comes_back_under_its_name(reg, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [
        ("notes.txt", b"first"),
        ("notes.txt", b"again"),
        ("same bytes é\n.csv", b"first"),
        ("~$empty", b""),
        ("fake.h5", b"first"),
        ("x" * 251 + ".bin", os.urandom(BLOCK + 1)),
    ]
    for step, (name, content) in enumerate(files):
        run.attach(written(Path(name), content), step=step)
    attached = reg.attachments(run)
    assert [(a.name, a.size, a.samples) for a in attached] == [(n, len(c), False) for n, c in files]
    paths = [reg.attachment_path(each) for each in attached]
    assert [(path.name, path.read_bytes()) for path in paths] == files
    assert all(len([*path.parent.iterdir()]) == 1 for path in paths)


def test_a_name_that_is_not_utf8_is_escaped(reg, run, tmp_path):
    run.attach(written(tmp_path / os.fsdecode(b"caf\xe9.txt"), b"x"))
    assert [each.name for each in reg.attachments(run)] == ["caf\\xe9.txt"]


def test_another_clients_name_stays_in_the_cache(reg, run, tmp_path):
    draft, _ = draft_of_any(written(tmp_path / "x", b"x"))
    for name in ("../../../up.txt", f"{tmp_path}/root.txt", "..", "a/", "é" * 300 + ".txt"):
        owned_run_of(run).attach(draft, name, None, plain=True)
    paths = [reg.attachment_path(each) for each in reg.attachments(run)]
    assert [path.name for path in paths] == [
        "up.txt",
        "root.txt",
        "file",
        "file",
        "é" * 125 + ".txt",
    ]
    assert {path.resolve().parent.parent for path in paths} == {cache_folder() / "samples"}


def test_what_is_no_file_is_refused(registry, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with registry.start_run("r") as run:
        for path, message in [(tmp_path, "a folder"), (tmp_path / "pipe", "regular"), (3, "path")]:
            with pytest.raises(tk.InvalidInputError, match=message):
                run.attach(path)
        with pytest.raises(tk.NotFoundError, match="No file at"):
            run.attach(tmp_path / "absent")
    assert registry.attachments() == []


def test_a_log_that_grows_is_stored_as_it_was(registry, tmp_path):
    draft, _ = draft_of_any(written(tmp_path / "log", b"one\n"))
    written(tmp_path / "log", b"one\ntwo\n")
    with registry.start_run("r") as run:
        owned_run_of(run).attach(draft, "log", None, plain=True)
    assert registry.attachment_path(*registry.attachments()).read_bytes() == b"one\n"


def test_plain_and_empty_files_survive_a_copy_and_a_rebuild(registry, server, project, tmp_path):
    with registry.start_run("r", project=project) as run:
        run.attach(written(tmp_path / "empty", b""))
        run.attach(written(tmp_path / "full", b"x"))
    registry.gc()
    (repo_of(registry).location.folder / "catalog.db").unlink()
    assert registry.rebuild().problems == []
    assert registry.verify().ok
    registry.copy(f"{project}/r", other := server.client(scope="manage"))
    copies = [other.attachment_path(each) for each in other.attachments(f"{project}/r")]
    assert [(path.name, path.read_bytes()) for path in copies] == [("empty", b""), ("full", b"x")]


def test_logged_samples_are_read_back_one_by_one(reg, run, tmp_path):
    fields = {
        "image": torch.arange(8, dtype=torch.bfloat16).reshape(2, 4).requires_grad_(),
        "truth/mask": torch.tensor([[True, False], [False, False]]).T,
        "label": [3, 2**40],
        "boxes": [torch.tensor([1, 2]), np.array([3, 4])],
        "case": ["é", Path("a/b.nii")],
        "words": np.array([["a", ""], ["c", "d"]]),
    }
    run.log_samples("val/worst", fields, step=5)
    (logged,) = reg.attachments(run)
    assert (logged.name, logged.step, logged.samples) == ("val/worst", 5, True)
    path = reg.attachment_path(logged)
    first, second = ({k: np.asarray(v).tolist() for k, v in s.items()} for s in tk.Samples(path))
    assert [first[name] for name in fields] == [[0, 1, 2, 3], [1, 0], 3, [1, 2], "é", ["a", ""]]
    expected = [[4, 5, 6, 7], [0, 0], 2**40, [3, 4], "a/b.nii", ["c", "d"]]
    assert [second[name] for name in fields] == expected
    assert tk.Samples(path, fields=["truth/mask"])[0]["truth/mask"].dtype == bool
    run.attach(path)
    assert reg.attachments(run)[1].samples


@pytest.mark.parametrize(
    ("names", "shape"),
    [
        (["only"], (1,)),
        (["only"], (0, 3)),
        (["only"], (2, 0)),
        ([f"mask_{n}" for n in range(5)], (2, 3, 3)),
        (["data/x"], (1, 2)),
        (["train/x", "val/x"], (3, 2)),
        (["0/x", "1/x", "y"], (3, 2)),
    ],
)
def test_logged_samples_are_never_taken_for_another_layout(registry, names, shape):
    fields = {name: np.random.default_rng(n).random(shape) for n, name in enumerate(names)}
    with registry.start_run("r") as run:
        run.log_samples("s", fields, step=0)
    path = registry.attachment_path(*registry.attachments())
    with tk.Samples(path) as samples, tk.Inspector(path) as file:
        assert len(samples) == file.sample_count() == shape[0]
        for n, sample in enumerate(samples):
            seen = {k: file.read(node.path, at) for k, (node, at) in file.sample(n).fields.items()}
            np.testing.assert_equal([sample, seen], [{k: v[n] for k, v in fields.items()}] * 2)


def test_a_mask_is_compressed_in_chunks_within_one_sample(registry):
    masks = np.tri(600, 301, dtype=int).reshape(2, 300, 301)
    with registry.start_run("r") as run:
        run.log_samples("s", {"mask": masks}, step=0)
    (logged,) = registry.attachments()
    assert logged.size < masks.nbytes / 10
    with tk.Inspector(registry.attachment_path(logged)) as file:
        assert file.node("mask").chunks[0] == 1
        np.testing.assert_equal(file.read("mask"), masks)


def test_equal_samples_are_equal_bytes_a_second_later(registry):
    with registry.start_run("r") as run:
        run.log_samples("s", {"a/x": torch.eye(2), "y": ["p", "q"]}, step=0)
        time.sleep(1.05)
        run.log_samples("s", {"y": ("p", "q"), "a/x": np.eye(2, dtype="f4")}, step=1)
    assert len({registry.attachment_path(a).read_bytes() for a in registry.attachments()}) == 1


def test_fields_that_cannot_be_samples_are_refused(registry):
    wrong = [
        ({"a": [1, 2], "b": torch.ones(3)}, "'a' has 2 samples, but 'b' has 3"),
        ({"a": [np.ones(2), np.ones(3)]}, "differ in shape"),
        ({"a": ["x", 1]}, "mixes text and numbers"),
        ({"a": [None]}, "NoneType"),
        ({"a": {"b": [1]}}, "dict"),
        ({"a": ["\0"]}, "NUL"),
        ({"a": ["\udce9"]}, "surrogates"),
        ({"a": "text"}, "single value"),
        ({"a": torch.tensor(1)}, "single value"),
        ({"a": [1], "a/b": [1]}, "both a field and the group"),
        ({"/a": [1]}, "cannot name a field"),
        ({1: [1]}, "cannot name a field"),
        ({}, "dict of 1 to 1,000"),
        (torch.ones(2), "got a Tensor"),
    ]
    with registry.start_run("r") as run:
        for fields, message in wrong:
            with pytest.raises(tk.InvalidInputError, match=message):
                run.log_samples("s", fields, step=0)
        with pytest.raises(tk.InvalidInputError, match="named by printable text"):
            run.log_samples("", {"a": [1]}, step=0)
    assert registry.attachments() == []


def log_rank(folder):
    with tk.Registry(folder, mlflow=False).start_run("r", distributed=True) as run:
        run.log_samples("s", {"rank": [torch.distributed.get_rank()]}, step=0)


def test_only_rank_0s_samples_are_stored(registry, tmp_path):
    launch(2, log_rank, tmp_path / "registry")
    assert [*tk.Samples(registry.attachment_path(*registry.attachments()))] == [{"rank": 0}]


@pytest.mark.parametrize("gigabytes", ["20", "0.00001", "0"])
def test_a_copy_is_held_once_and_is_there_whatever_the_bound(
    reg, run, tmp_path, monkeypatch, gigabytes
):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", gigabytes)
    for name in "ab":
        run.attach(written(tmp_path / name, name.encode() * 100_000))
    for each in reg.attachments(run):
        for _ in range(2):
            assert reg.attachment_path(each).read_bytes() == each.name.encode() * 100_000
    held = sum(path.stat().st_size for path in cache_folder().rglob("*") if path.is_file())
    assert held // 1000 == (200 if gigabytes == "20" else 100)
