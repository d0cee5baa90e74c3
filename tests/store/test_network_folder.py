"""What NFS and SMB mounts do. Tests cannot mount them, so the system calls give their errors."""

import errno
import os
import stat
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tensorkeep.store.folder import FolderStore


def failure(number):
    return OSError(number, os.strerror(number))


def test_a_read_follows_a_pack_that_another_host_has_rewritten(registry, monkeypatch):
    weights = torch.arange(1 << 18, dtype=torch.float32)
    with registry.start_run("a") as run:
        run.save({"w": weights, "x": torch.rand(1 << 20)}, step=1).result()
        run.save({"w": weights}, step=2)
    preadv, stale = os.preadv, []

    def on_nfs(descriptor, *arguments):
        if not os.fstat(descriptor).st_nlink:
            stale.append(descriptor)
            raise failure(errno.ESTALE)
        return preadv(descriptor, *arguments)

    def repack_first(*arguments):
        monkeypatch.setattr(os, "preadv", on_nfs)
        other = tk.Registry(registry.url, mlflow=False)
        other.remove("a@1")
        other.gc(empty_trash=True)
        return on_nfs(*arguments)

    monkeypatch.setattr(os, "preadv", repack_first)
    assert torch.equal(registry.load("a@2")["w"], weights)
    assert stale


def test_a_stale_handle_to_a_file_that_is_there_is_not_damage(registry, monkeypatch):
    with registry.start_run("a") as run:
        run.save({"w": torch.ones(1 << 16)}, step=1)
    preadv, failures = os.preadv, [errno.ESTALE]

    def on_nfs(*arguments):
        if failures:
            raise failure(failures.pop())
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", on_nfs)
    assert registry.load("a@1")["w"].sum() == 1 << 16
    failures += [errno.ESTALE] * 2
    with pytest.raises(tk.UnavailableError, match="Stale"):
        registry.load("a@1")


@pytest.mark.parametrize(
    ("owner", "name"), [(Path, "read_bytes"), (Path, "stat"), (Path, "unlink"), (os, "scandir")]
)
def test_a_stale_name_is_looked_up_again(tmp_path, monkeypatch, owner, name):
    store, real = FolderStore(tmp_path), getattr(owner, name)
    store.put("a", b"1")

    failures = [errno.ESTALE]

    def stale_once(*arguments, **options):
        if failures:
            raise failure(failures.pop())
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, stale_once)
    assert (store.get("a"), list(store.list(""))) == (b"1", [("a", 1)])
    store.delete("a")
    assert not failures and store.size("a") is None


def refuse_to_sync(monkeypatch, is_kind, number):
    fsync = os.fsync

    def refusing(descriptor):
        if is_kind(os.fstat(descriptor).st_mode):
            raise failure(number)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", refusing)
    monkeypatch.delattr("fcntl.F_FULLFSYNC", raising=False)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
def test_a_mount_that_cannot_sync_a_folder_saves_and_exports(tmp_path, monkeypatch, number):
    refuse_to_sync(monkeypatch, stat.S_ISDIR, number)
    registry = tk.Registry(tmp_path / "registry", mlflow=False)
    with registry.start_run("a") as run:
        run.save({"w": torch.ones(3)}, step=1)
    registry.export("a@1", tmp_path / "out" / "a.pt")
    assert torch.load(tmp_path / "out" / "a.pt")["w"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("is_kind", "number"),
    [(stat.S_ISDIR, errno.EIO), (stat.S_ISDIR, errno.ENOSPC), (stat.S_ISREG, errno.EINVAL)],
)
def test_a_sync_that_fails_fails_the_save(registry, monkeypatch, is_kind, number):
    with pytest.raises(tk.UnavailableError, match=os.strerror(number)):
        run = registry.start_run("a")
        refuse_to_sync(monkeypatch, is_kind, number)
        with run:
            run.save({"w": torch.ones(3)}, step=1).result()
    assert registry.checkpoints("a") == []
