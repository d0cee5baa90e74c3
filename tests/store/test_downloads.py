"""How much is fetched from S3, and how much of it at once."""

import threading

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.reads import open_stored
from tensorkeep.store import s3
from tensorkeep.store.packs import BLOCK
from tensorkeep.weights.load.crop import CroppedCheckpoint
from tensorkeep.weights.load.into_tensors import transfer
from tests.states import assert_same, fresh, saved


@pytest.fixture
def on_s3(tmp_path, s3_url, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "0.001")
    return tk.Registry(tmp_path / "registry", store=s3_url, mlflow=False)


def before_each_range(monkeypatch, action):
    read_into = s3._S3Download.read_into

    def observed(self, offset, into):
        action(len(into))
        read_into(self, offset, into)

    monkeypatch.setattr(s3._S3Download, "read_into", observed)


@pytest.mark.parametrize(("writable", "times"), [(True, 1), (False, 2)])
def test_restore_downloads_weights_once_though_the_cache_cannot_hold_them(
    on_s3, monkeypatch, tmp_path, writable, times
):
    def model():
        return torch.nn.Sequential(torch.nn.Linear(1100, 1100), torch.nn.Linear(50, 1100))

    trained, restored, sizes = model(), model(), []
    checkpoint = saved(on_s3, trained)
    if not writable:
        (tmp_path / "file").touch()
        monkeypatch.setenv("TENSORKEEP_CACHE", str(tmp_path / "file" / "cache"))
    before_each_range(monkeypatch, sizes.append)
    with on_s3.start_run("run", resume=True) as run:
        run.restore(restored)
    assert_same(restored.state_dict(), trained.state_dict())
    assert sum(sizes) == times * checkpoint.size


def test_a_load_that_broke_off_downloads_only_the_rest(on_s3, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "1")
    state, sizes = {"w": fresh(BLOCK // 2 + 5)}, []
    saved(on_s3, state)
    together = threading.Barrier(3, timeout=60)

    def break_the_last(size):
        together.wait()
        if size < BLOCK:
            raise tk.UnavailableError("the link broke")

    with monkeypatch.context() as patch, pytest.raises(tk.UnavailableError):
        before_each_range(patch, break_the_last)
        on_s3.weights("run")
    before_each_range(monkeypatch, sizes.append)
    assert_same(dict(on_s3.weights("run")), state)
    assert sizes == [20]


def test_the_path_to_a_gpu_has_sixteen_ranges_in_flight(on_s3, monkeypatch):
    """Another dtype goes through the same windows. Tensors of five blocks do not divide one."""
    state = {f"w{n}": fresh(blocks * BLOCK // 4) for n, blocks in enumerate([5, 5, 5, 5])}
    saved(on_s3, state)
    together, first = threading.Barrier(16, timeout=60), threading.Semaphore(16)
    before_each_range(monkeypatch, lambda _: first.acquire(blocking=False) and together.wait())
    loaded = on_s3.weights("run", dtype=torch.bfloat16)
    assert_same(dict(loaded), {name: each.bfloat16() for name, each in state.items()})


def test_a_shard_of_an_unsharded_tensor_is_checked_where_it_lies_and_downloaded_once(
    on_s3, monkeypatch
):
    whole, shard, sizes = fresh(BLOCK // 2), torch.empty(BLOCK // 4), []
    stored = CroppedCheckpoint.of(open_stored(backend_of(on_s3), saved(on_s3, {"w": whole})))
    second_half = stored.crop(0, [len(shard)], shard.shape)
    before_each_range(monkeypatch, sizes.append)
    stored.check([second_half])
    assert sizes == [BLOCK]
    transfer(stored, [(second_half, shard)])
    assert sizes == [BLOCK]
    assert torch.equal(shard, whole[len(shard) :])
