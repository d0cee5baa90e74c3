"""Ctrl-C and signal handlers at chosen moments. tests/faults/test_signals.py has random ones."""

import ctypes
import gc
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import weakref
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep import signals, tasks
from tensorkeep.catalog import blobs, holds
from tensorkeep.catalog.database import Database
from tensorkeep.store.folder import FolderStore, _FileDownload
from tensorkeep.weights.save import staging_buffer
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint
from tests.support import eventually, repo_of


@pytest.fixture(autouse=True)
def _handlers(monkeypatch):
    """A job that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(signals, "_NOTICE_SECONDS", 0)
    yield
    signal.signal(signal.SIGINT, before)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def send(number):
    signal.pthread_kill(threading.main_thread().ident, number)


def net(value):
    layers = (torch.full((20_000,), value + index / 8) for index in range(40))
    return nn.ParameterList(layers).requires_grad_(False)


def values(model):
    return {
        value - index / 8 for index, each in enumerate(model) for value in each.unique().tolist()
    }


def stored(registry, ref):
    registry.load_into(model := net(-1.0), ref)
    return values(model)


@pytest.fixture
def run(registry):
    with registry.start_run("r") as run:
        run.save(net(1.0), step=1).result()
        yield run


@contextmanager
def before(owner, name, action):
    """Run `action` once, before that function. Calls on other threads wait for it."""
    original, turn, todo = getattr(owner, name), threading.RLock(), [action]

    def preceded(*arguments, **options):
        with turn:
            if todo:
                todo.pop()()
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, preceded)
        yield
    assert not todo


def ctrl_c_until_told(caplog, *, again):
    send(signal.SIGINT)
    eventually(lambda: "Finishing this call first" in caplog.text, 10)
    if again:
        send(signal.SIGINT)
        eventually(lambda: tasks._current.get().abandoned, 10)


def test_ctrl_c_lets_a_load_into_a_model_finish(registry, run, caplog):
    model = net(0.0)
    with (
        before(_FileDownload, "read_into", lambda: ctrl_c_until_told(caplog, again=False)),
        pytest.raises(KeyboardInterrupt),
    ):
        registry.load_into(model, "r")
    assert values(model) == {1}
    assert "Press Ctrl-C again" in caplog.text


def test_a_second_ctrl_c_stops_the_load_and_all_its_threads(registry, run, caplog):
    model = net(0.0)
    with (
        before(_FileDownload, "read_into", lambda: ctrl_c_until_told(caplog, again=True)),
        pytest.raises(KeyboardInterrupt, match="half way"),
    ):
        registry.load_into(model, "r")
    assert values(model) == {0, 1}
    assert not [each for each in threading.enumerate() if each.name == "tensorkeep-io"]


@pytest.mark.parametrize("again", [False, True])
def test_a_streamed_save_is_whole_after_one_ctrl_c_and_absent_after_two(
    registry, run, caplog, again
):
    with (
        before(staging_buffer, "_copy", lambda: ctrl_c_until_told(caplog, again=again)),
        pytest.raises(KeyboardInterrupt),
    ):
        run.save(net(2.0), step=2, background=False)
    assert stored(registry, "r") == {1 if again else 2}
    run.save(net(3.0), step=3)
    assert stored(registry, "r") == {3}
    assert registry.verify().ok


@pytest.mark.parametrize("remote", [False, True])
def test_ctrl_c_stops_what_restore_reads_and_changes_nothing(run, monkeypatch, remote):
    def ctrl_c():
        send(signal.SIGINT)
        stopped.append(abandoned.wait(10))

    model, stopped, abandoned, check = net(0.0), [], threading.Event(), StoredCheckpoint.check
    monkeypatch.setattr(
        StoredCheckpoint, "check", lambda self, these: check(replace(self, remote=remote), these)
    )
    with (
        before(tasks.Task, "abandon", abandoned.set),
        before(_FileDownload, "read_into", ctrl_c),
        pytest.raises(KeyboardInterrupt),
    ):
        run.restore(model)
    assert (stopped, values(model)) == ([True], {0})


@pytest.mark.parametrize("call", ["restore", "load_into"])
def test_a_handler_saves_what_was_loaded_and_never_a_part_of_it(registry, run, call):
    model = net(0.0)
    signal.signal(signal.SIGTERM, lambda *_: run.save(model, step=2))
    with before(_FileDownload, "read_into", lambda: send(signal.SIGTERM)):
        run.restore(model) if call == "restore" else registry.load_into(model, "r")
    assert stored(registry, "r@2") == {1}


def test_a_handler_that_changes_the_state_waits_for_the_copy(registry, run):
    model = net(2.0)
    signal.signal(signal.SIGTERM, lambda *_: [each.add_(1) for each in model])
    with before(staging_buffer, "_copy", lambda: send(signal.SIGTERM)):
        run.save(model, step=2)
    assert (stored(registry, "r@2"), values(model)) == ({2}, {3})


def test_an_error_just_after_a_save_is_queued_leaves_it_its_buffer(registry, run):
    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ in ("put", "start_new_thread"):
            while frame and frame.f_code.co_name != "_store":
                frame = frame.f_back
            if frame:
                raise KeyboardInterrupt

    model, copied = net(2.0), threading.Event()
    with before(FolderStore, "list", lambda: copied.wait(10)):
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupt)
            run.save(model, step=2)
        run.save(net(3.0), step=3)
        copied.set()
        eventually(lambda: len(registry.checkpoints("r")) == 3)
    assert (stored(registry, "r@2"), stored(registry, "r@3")) == ({2}, {3})


def test_ctrl_c_is_answered_while_another_process_holds_the_catalog(registry, run):
    run.close()  # Or its pruning might be the one to meet the lock.
    with closing(sqlite3.connect(f"{registry.url}/catalog.db", timeout=30)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with (
            before(Database, "_begin", lambda: send(signal.SIGINT)),
            pytest.raises(KeyboardInterrupt),
        ):
            registry.checkpoints("r")
    assert [each.step for each in registry.checkpoints("r")] == [1]


def test_closing_goes_on_after_ctrl_c_and_can_be_waited_for_again(registry, run):
    interrupted = threading.Event()
    with before(FolderStore, "put", lambda: (send(signal.SIGINT), interrupted.wait(10))):
        with pytest.raises(KeyboardInterrupt):
            run.save(net(2.0), step=2)
            run.close()
        interrupted.set()
        run.close()
    assert (registry.run("r").status, stored(registry, "r")) == ("finished", {2})


def test_each_signal_that_was_put_off_is_handled_even_if_one_raises(run):
    heard = []

    def once(number, frame):
        heard.append(number)
        signal.signal(number, signal.SIG_IGN)

    signal.signal(signal.SIGTERM, once)
    with (
        before(staging_buffer, "_copy", lambda: (send(signal.SIGINT), send(signal.SIGTERM))),
        pytest.raises(KeyboardInterrupt),
    ):
        run.save(net(2.0), step=2)
    assert heard == [signal.SIGTERM]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_IGN
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_that_interrupts_logging_can_close_a_run_that_warns(registry, monkeypatch):
    class Interrupted(logging.Handler):
        def emit(self, record):
            heard.append(record.getMessage())
            if heard == ["training"]:
                send(signal.SIGTERM)

    heard, log = [], logging.getLogger("tensorkeep")
    monkeypatch.setattr(tasks, "_WIND_DOWN_SECONDS", 0.1)
    monkeypatch.setattr(log, "handlers", [Interrupted()])
    run = registry.start_run("r", keep=tk.Keep(best="absent:min"))
    signal.signal(signal.SIGTERM, lambda *_: (run.save(net(1.0), step=1), run.close()))
    log.warning("training")
    assert registry.run("r").status == "finished"
    eventually(lambda: "absent" in heard[-1])


def test_verify_tells_its_progress_on_the_callers_thread(registry, run):
    told = []
    registry.verify(progress=lambda *at: told.append((threading.get_ident(), at[0] == at[1])))
    assert told[-1] == (threading.get_ident(), True)


def test_a_handlers_save_is_durable_wherever_it_interrupts(registry):
    """In an import, in the first save, in a fork, and just before the process is killed."""
    code = """if True:
        import os, signal, sys, torch
        forking = False
        os.register_at_fork(before=lambda: forking and signal.raise_signal(signal.SIGTERM))
        import tensorkeep as tk
        steps = iter([1, 2, 3, 4])

        def preempted(number, frame):
            if (step := next(steps)) == 4:
                signal.signal(signal.SIGINT, lambda *_: None)
                signal.signal(number, signal.SIG_DFL)
            run.save({"w": torch.full((1_000_000,), step)}, step=step)
            if step == 4:
                signal.raise_signal(number)

        class Interrupting:
            def state_dict(self):
                signal.raise_signal(signal.SIGTERM)
                return {}

        run = tk.Registry(sys.argv[1], mlflow=False).start_run("r")
        signal.signal(signal.SIGTERM, preempted)
        modules = set(sys.modules)
        signal.raise_signal(signal.SIGTERM)
        assert set(sys.modules) == modules, set(sys.modules) - modules
        run.save({"w": torch.zeros(1), "other": Interrupting()}, step=0)
        forking = True
        if not os.fork():
            os._exit(0)
        while len(tk.Registry(sys.argv[1]).checkpoints("r")) < 4:
            pass
        signal.raise_signal(signal.SIGTERM)
    """
    command = [sys.executable, "-c", code, registry.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")
    assert [each.step for each in registry.checkpoints("r")] == [1, 0, 2, 3, 4]
    for step in range(5):
        assert registry.load(f"r@{step}")["w"].unique().tolist() == [step]


def test_a_process_forked_inside_a_call_has_its_own_handlers(run):
    class Forking:
        def state_dict(self):
            if not (pid := os.fork()):
                os._exit(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
            return {"restored": os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}

    state = {"loader": {}}
    run.save({"loader": Forking()}, step=2)
    run.restore(state)
    assert state == {"loader": {"restored": 1}}


def test_a_handler_that_raises_during_a_fork_is_heard(registry):
    code = """if True:
        import os, signal, time
        os.register_at_fork(before=lambda: signal.raise_signal(signal.SIGTERM))
        import tensorkeep.api.registry
        signal.signal(signal.SIGTERM, lambda *_: exit(7))
        if not os.fork():
            os._exit(0)
        for _ in range(1000):
            time.sleep(0.01)
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 7


def test_a_c_librarys_handler_stays_in_front_of_pythons(registry, run):
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append("python"))
    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))
    registry.get("r")
    send(signal.SIGTERM)
    assert heard == []


def test_a_handler_that_was_uninstalled_is_not_kept_alive(registry, run):
    class Trainer:
        def preempted(self, *_):
            pass

    trainer = weakref.ref(handler := Trainer())
    signal.signal(signal.SIGTERM, handler.preempted)
    registry.get("r")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    del handler
    assert trainer() is None


def test_a_restore_that_the_user_insists_on_stopping_is_not_saved(registry, run, caplog):
    class Slow:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            for _ in range(presses.pop()):
                signal.raise_signal(signal.SIGINT)

    state, presses = {"slow": Slow()}, [0, 3]
    run.save(state, step=2)
    with pytest.raises(KeyboardInterrupt, match="half way"):
        run.restore(state)
    with pytest.raises(tk.ConflictError, match="Call `restore` again"):
        run.save(state, step=3)
    presses += [0]
    run.restore(state)
    assert run.save(state, step=3).result().step == 3


def test_a_second_ctrl_c_ends_a_load_whose_catalog_is_silent(registry, run, caplog, monkeypatch):
    def silence():
        ctrl_c_until_told(caplog, again=True)
        assert stopped.wait(10)

    model, stopped = net(0.0), threading.Event()
    monkeypatch.setattr(tasks, "_WIND_DOWN_SECONDS", 0.1)
    with before(blobs, "locate", silence), pytest.raises(KeyboardInterrupt, match="half way"):
        registry.load_into(model, "r")
    stopped.set()
    registry.get("r")
    assert values(model) == {0}


@pytest.mark.parametrize("how", ["interrupted", "dropped"])
def test_a_lease_that_was_never_left_is_released(registry, run, monkeypatch, how):
    def leases():
        return repo_of(registry).query(lambda tx: holds.live(tx, "lease"))

    monkeypatch.setattr(tasks, "_WIND_DOWN_SECONDS", 0.1)
    lease, stopped = registry.lease("r"), threading.Event()
    if how == "dropped":
        lease.__enter__()
        assert len(leases()) == 1
        with repo_of(registry).database.gate():
            del lease
            gc.collect()
    else:
        with (
            before(holds, "add", lambda: (send(signal.SIGINT), stopped.wait(10))),
            pytest.raises(KeyboardInterrupt),
        ):
            lease.__enter__()
        stopped.set()
    eventually(lambda: not leases(), 10)


def test_the_callbacks_of_saves_run_in_turn(registry):
    heard, added = [], threading.Event()
    with registry.start_run("r") as run:
        for step, seconds in enumerate([0.5, 0]):
            added.clear()
            with before(FolderStore, "put", lambda: added.wait(10)):
                saving = run.save({}, step=step)
                saving.add_done_callback(
                    lambda done, seconds=seconds: time.sleep(seconds) or heard.append(done)
                )
                added.set()
                saving.result()
    assert heard
    eventually(lambda: len(heard) == 2)
    assert [each.result().step for each in heard] == [0, 1]
