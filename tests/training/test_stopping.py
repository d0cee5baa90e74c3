import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGTERM, SIGUSR1, raise_signal

import pytest
import torch
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.training import environment
from tests.faults.processes import Child


@pytest.fixture
def heard():
    """What a handler of the user's, installed for SIGTERM and SIGUSR1, has been given."""
    numbers = []
    before = {n: signal.signal(n, lambda n, _: numbers.append(n)) for n in (SIGTERM, SIGUSR1)}
    yield numbers
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("stop_on", [SIGUSR1, "SIGUSR1", "usr1", [SIGTERM, int(SIGUSR1)]])
def test_a_signal_asks_the_run_to_stop_and_a_second_changes_nothing(registry, stop_on, caplog):
    with registry.start_run("r", stop_on=stop_on) as run:
        assert not run.should_stop()
        for _ in range(2):
            raise_signal(SIGUSR1)
            assert run.should_stop()
        run.save({"w": torch.ones(1)}, step=1)
    assert (registry.run("r").status, registry.get("r").step) == ("interrupted", 1)
    assert run.should_stop()
    assert signal.getsignal(SIGUSR1) is signal.SIG_DFL
    assert caplog.messages == ["SIGUSR1 asked the training to stop."]
    with registry.start_run("r", resume=True, stop_on=stop_on) as run:
        assert not run.should_stop()
    assert registry.run("r").status == "finished"


def test_no_signal_is_listened_for_by_default(registry, heard):
    with registry.start_run("r") as run:
        raise_signal(SIGTERM)
        assert (run.should_stop(), heard) == (False, [SIGTERM])
    assert registry.run("r").status == "finished"


@pytest.mark.parametrize(
    ("stop_on", "message"),
    [
        *((each, "takes signals") for each in ("SIGNOPE", "", 0, 999, True, 15.0, b"TERM", [[15]])),
        *((each, "cannot go on") for each in ([SIGTERM, signal.SIGKILL], "STOP", "SIGSEGV")),
    ],
)
def test_what_is_no_catchable_signal_is_refused_before_anything_changes(registry, stop_on, message):
    with pytest.raises(tk.InvalidInputError, match=message):
        registry.start_run("r", stop_on=stop_on)
    assert signal.getsignal(SIGTERM) is signal.SIG_DFL
    with pytest.raises(tk.NotFoundError):
        registry.runs()


def test_a_start_that_fails_leaves_no_handler(registry):
    with pytest.raises(tk.InvalidInputError):
        registry.start_run("a@b", stop_on=SIGTERM)
    assert signal.getsignal(SIGTERM) is signal.SIG_DFL


def test_a_status_can_be_given_and_a_wrong_one_leaves_the_run_open(registry):
    for status in ("finished", "failed", "interrupted"):
        with registry.start_run(status, stop_on=SIGTERM) as run:
            raise_signal(SIGTERM)
            for wrong in ("running", "lost", "", 0, ["failed"]):
                with pytest.raises(tk.InvalidInputError, match="interrupted"):
                    run.close(wrong)
            run.log({"loss": 1}, step=1)
            run.close(status)
        assert registry.run(status).status == status


@pytest.mark.parametrize(
    ("signalled", "error", "status"),
    [
        (False, KeyboardInterrupt(), "interrupted"),
        (False, SystemExit(0), "finished"),
        (False, SystemExit(75), "failed"),
        (True, SystemExit(75), "interrupted"),
        (True, ZeroDivisionError(), "failed"),
    ],
)
def test_the_status_after_an_exception(registry, signalled, error, status):
    with pytest.raises(type(error)), registry.start_run("r", stop_on=SIGTERM):
        if signalled:
            raise_signal(SIGTERM)
        raise error
    assert registry.run("r").status == status


def test_a_loop_that_was_never_told_to_stop_has_finished(registry):
    with registry.start_run("asks", stop_on=SIGTERM) as run:
        assert not run.should_stop()
        raise_signal(SIGTERM)
    assert run.should_stop()  # So that the program starts nothing new.
    with registry.start_run("never asks", stop_on=SIGTERM):
        raise_signal(SIGTERM)
    assert [each.status for each in registry.runs()] == ["finished", "interrupted"]


def test_two_runs_and_an_earlier_handler_all_hear_it_and_may_close_in_any_order(registry, heard):
    users = signal.getsignal(SIGTERM)
    first, second = (registry.start_run(name, stop_on=SIGTERM) for name in "ab")
    raise_signal(SIGTERM)
    assert (first.should_stop(), second.should_stop(), heard) == (True, True, [SIGTERM])
    first.close()
    raise_signal(SIGTERM)
    second.close()
    assert (signal.getsignal(SIGTERM), heard) == (users, [SIGTERM] * 2)


def test_an_earlier_handler_that_saves_still_waits_for_the_save(registry, heard):
    signal.signal(SIGTERM, lambda *_: heard.append(run.save(torch.ones(1 << 20), step=1).done()))
    with registry.start_run("r", stop_on=SIGTERM) as run:
        raise_signal(SIGTERM)
    assert heard == [True]


def test_a_later_handler_stays_and_what_it_puts_back_acts_as_if_gone(registry, heard):
    users = signal.getsignal(SIGTERM)
    with registry.start_run("r", stop_on=SIGTERM):
        ours = signal.signal(SIGTERM, signal.SIG_IGN)
    assert signal.signal(SIGTERM, ours) is signal.SIG_IGN
    raise_signal(SIGTERM)
    assert (signal.getsignal(SIGTERM), heard) == (users, [SIGTERM])


def test_a_handler_installed_from_c_is_put_back(registry, tmp_path, heard):
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(SIGUSR1, file)
        registry.start_run("r", stop_on=SIGUSR1).close()
        raise_signal(SIGUSR1)
        faulthandler.unregister(SIGUSR1)
    assert "test_stopping.py" in (tmp_path / "stacks").read_text()


def test_only_the_start_needs_the_main_thread(registry, heard):
    users = signal.getsignal(SIGTERM)
    with ThreadPoolExecutor() as pool:
        with pytest.raises(tk.InvalidInputError, match="main thread"):
            pool.submit(registry.start_run, "r", stop_on=SIGTERM).result()
        run = registry.start_run("r", stop_on=SIGTERM)
        raise_signal(SIGTERM)
        assert pool.submit(run.should_stop).result()
        pool.submit(run.close).result()
    raise_signal(SIGTERM)
    assert (signal.getsignal(SIGTERM), heard) == (users, [SIGTERM] * 2)
    assert registry.run("r").status == "interrupted"


def test_the_first_ctrl_c_can_ask_and_the_second_raises(registry):
    earlier = registry.start_run("earlier", stop_on=SIGINT)
    with registry.start_run("r", stop_on=SIGINT) as run:
        earlier.close()
        raise_signal(SIGINT)
        assert run.should_stop()
        with pytest.raises(KeyboardInterrupt):
            raise_signal(SIGINT)
    assert signal.getsignal(SIGINT) is signal.default_int_handler


def terminate():
    signal.pthread_kill(threading.main_thread().ident, SIGTERM)


class Terminating(torch.nn.Linear):
    def state_dict(self, *arguments, **options):
        terminate()
        return super().state_dict(*arguments, **options)


def signalled_in(registry, say, call):
    describe, model = environment.describe, Terminating(1, 1)
    if call == "start_run":
        environment.describe = lambda: terminate() or describe()
    run = registry.start_run("r", stop_on=SIGTERM, resume=True)
    if call == "restore":
        run.restore(model)
    run.save(model if call == "save" else torch.ones(1), step=2).result()
    if call == "close":
        runs = run._owned.backend.runs
        runs.end = lambda *arguments, end=runs.end: terminate() or end(*arguments)
        run.close()
    say(run.should_stop())


@pytest.mark.parametrize("call", ["start_run", "restore", "save", "close"])
def test_a_signal_during_a_call_is_noted_and_the_call_completes(registry, call):
    with registry.start_run("r") as run:
        run.save(torch.nn.Linear(1, 1), step=1)
    with Child(registry, signalled_in, call) as child:
        assert (child.wait(), child.heard) == (False, [True])
    assert registry.get("r").step == 2
    assert registry.run("r").status == ("finished" if call == "close" else "interrupted")


def left_open(registry, say):
    registry.start_run("r")
    sys.last_value = KeyboardInterrupt()  # As Python does before it exits on an exception.


def test_ctrl_c_with_no_block_is_seen_at_exit(registry):
    with Child(registry, left_open) as child:
        child.wait()
    assert registry.run("r").status == "interrupted"


def load_while_signalled(registry, say, go):
    os.setpgid(0, 0)
    with registry.start_run("r", stop_on=[SIGTERM, SIGUSR1]) as run:
        batches = iter(DataLoader(range(40), num_workers=2, multiprocessing_context="fork"))
        first = [int(next(batches)) for _ in range(2)]
        say("loading")
        go.recv()
        say((run.should_stop(), first + [int(next(batches)) for _ in range(30)]))
        other = multiprocessing.get_context("fork").Process(target=signal.pause)
        other.start()
        for process in (children := [*batches._workers, other]):
            process.terminate()
            process.join(60)
        say([process.exitcode for process in children])


def test_loader_workers_outlive_the_groups_signals_and_can_still_be_terminated(registry):
    go, send = multiprocessing.Pipe(duplex=False)
    with Child(registry, load_while_signalled, go) as child:
        child.hear()
        for number in (SIGUSR1, SIGTERM):
            os.killpg(child.pid, number)
        send.send(None)
        assert child.hear() == (True, list(range(32)))
        assert child.hear() == [0, 0, -SIGTERM]
