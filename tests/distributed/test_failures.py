import os
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import tensorkeep as tk
from tensorkeep.repository import commits
from tests.distributed.launching import launch
from tests.distributed.training import pack_bytes, sharded, start, state_of, train
from tests.support import eventually


def fail_in_the_second_save(folder, victim, how):
    state = state_of(sharded(0))
    train(state)
    run = start(folder)
    run.save(state, step=1).result()
    size = pack_bytes(folder)
    train(state)
    write = commits.write_blobs

    def write_and_fail(job, contents):
        write(job, contents)
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise tk.UnavailableError("The disk is full.")

    if dist.get_rank() == victim:
        commits.write_blobs = write_and_fail
    run.save(state, step=2)
    with pytest.raises(tk.UnavailableError) as raised:
        run.close()
    return size, str(raised.value)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_killed_in_mid_save_leaves_no_checkpoint_and_gc_cleans_up(tmp_path, victim):
    # The timeout is longer than `launch` waits, so the others must notice the death itself.
    results = launch(
        3, fail_in_the_second_save, tmp_path, victim, "killed", timeout=900, may_die=True
    )
    assert results.pop(victim) is None
    for _, message in results:
        assert f"Rank {victim} has died" in message
    registry = tk.Registry(tmp_path)
    assert [checkpoint.step for checkpoint in registry.checkpoints("run")] == [1]
    assert pack_bytes(tmp_path) > results[0][0]
    registry.gc()
    assert pack_bytes(tmp_path) <= results[0][0]
    assert registry.verify().ok


def test_a_write_that_fails_on_one_rank_fails_on_all_and_leaves_nothing(tmp_path):
    (size, first), (_, second) = launch(2, fail_in_the_second_save, tmp_path, 1, "full")
    assert (first, second) == ("On rank 1: The disk is full.", "The disk is full.")
    assert pack_bytes(tmp_path) == size
    assert tk.Registry(tmp_path).run("run").status == "failed"


def save_on_rank_0_only(folder):
    with start(folder) as run:
        if dist.get_rank() == 0:
            with pytest.raises(tk.UnavailableError, match="Every rank must call save"):
                run.save({}, step=0)
    dist.barrier()


def test_a_rank_that_closes_the_run_frees_those_that_wait_for_it(tmp_path):
    launch(2, save_on_rank_0_only, tmp_path, timeout=900)


def stall(folder):
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5))
    with start(folder) as run:
        if dist.get_rank():
            eventually((folder / "gave up").exists)
        with pytest.raises(tk.UnavailableError, match="timeout"):
            run.save({}, step=0)
        (folder / "gave up").touch()


def test_a_stalled_rank_is_given_up_after_the_process_groups_timeout(tmp_path):
    start(tmp_path).close()
    launch(2, stall, tmp_path)
    assert tk.Registry(tmp_path).checkpoints("run") == []


def save_slowly(folder):
    def slow(function):
        return lambda *arguments: time.sleep(4) or function(*arguments)

    state, write, commit = state_of(sharded(0)), commits.write_blobs, commits.commit
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    with start(folder) as run:
        for step in range(2):
            commits.write_blobs = slow(write) if dist.get_rank() == step else write
            commits.commit = slow(commit) if step else commit
            run.save(state, step=step).result()


def test_a_save_may_outlast_the_process_groups_timeout(tmp_path):
    start(tmp_path).close()
    launch(3, save_slowly, tmp_path)
    assert [each.step for each in tk.Registry(tmp_path).checkpoints("run")] == [0, 1]


def restore_damaged(folder):
    with start(folder) as run:
        states = [state_of(sharded(seed)) for seed in (0, 1)]
        run.save(states[0]["model"], step=0).result()
        dist.barrier()
        old = set(folder.rglob("*.pack"))
        jobs, write = [], commits.write_blobs
        commits.write_blobs = lambda job, contents: (jobs.append(job.id), write(job, contents))[1]
        run.save(states[1]["model"], step=1).result()
        if dist.get_rank() == 1:
            for pack in set(folder.rglob(f"{jobs[0]}*.pack")) - old:
                pack.write_bytes(bytes(pack.stat().st_size))
        dist.barrier()
        before = states[0]["model"][0].weight.to_local().clone()
        with pytest.raises(tk.CorruptError, match="newest usable one is default/run@0"):
            run.restore(states[0]["model"])
        assert states[0]["model"][0].weight.to_local().equal(before)


def test_damage_to_one_ranks_shards_stops_every_rank_before_any_changes(tmp_path):
    launch(2, restore_damaged, tmp_path)


class Picky:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if dist.get_rank() == 1:
            raise ValueError("not this")


def restore_refused(folder):
    with start(folder) as run:
        run.save({"model": sharded(0), "step": 1, "picky": Picky()}, step=1)
        state = {"model": sharded(1), "step": 0, "picky": Picky()}
        before = state["model"][0].weight.to_local().clone()
        with pytest.raises(tk.MismatchError, match="not this"):
            run.restore(state)
        return state["step"], state["model"][0].weight.to_local().equal(before)


def test_a_state_that_one_rank_refuses_changes_no_rank(tmp_path):
    assert launch(2, restore_refused, tmp_path) == [(0, True)] * 2
