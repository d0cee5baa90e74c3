"""Real processes to kill and freeze. They fork from a server that has imported everything."""

import itertools
import multiprocessing
import os
import signal
import threading
import traceback
from contextlib import contextmanager

import psutil

import tensorkeep as tk
from tensorkeep.catalog import database
from tensorkeep.catalog.database import Database
from tests.faults.disk import root
from tests.support import eventually

STRESS = int(os.environ.get("TENSORKEEP_STRESS") or 1)
"""Multiplies the rounds of the fault tests."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("torch", "pytest", "psycopg", "alembic.command", "tests.faults.processes"),
        *(f"sqlalchemy.dialects.{name}" for name in ("sqlite", "postgresql")),
        *(f"tensorkeep.api.{name}" for name in ("registry", "run")),
        *(f"tensorkeep.weights.{name}" for name in ("capture", "staging", "loading")),
        *(f"tensorkeep.maintenance.{name}" for name in ("rebuild", "schedule")),
        "tensorkeep.tracking.mirror",
    ]
)


def _main(work, url, store, environment, pipe, arguments):
    os.environ.clear()
    os.environ.update(environment)
    try:
        work(tk.Registry(url, store=store, mlflow=False), pipe.send, *arguments)
    except BaseException:
        pipe.send(ChildFailedError(traceback.format_exc()))


class ChildFailedError(Exception):
    pass


class Child:
    """Runs `work(registry, say, *arguments)`. What it says reaches `heard` even if it is killed."""

    def __init__(self, registry, work, *arguments):
        self.heard = []
        self._pipe, theirs = _context.Pipe(duplex=False)
        where = registry._url, str(root(registry)), dict(os.environ)
        self._process = _context.Process(target=_main, args=(work, *where, theirs, arguments))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def hear(self, patience=120):
        """The next thing that it says; EOFError if it has ended."""
        assert self._pipe.poll(patience), "the child has gone silent"
        message = self._pipe.recv()
        if isinstance(message, ChildFailedError):
            raise message
        self.heard.append(message)
        return message

    def wait(self):
        """Whether it was killed."""
        try:
            while True:
                self.hear()
        except EOFError:
            self._process.join()
        assert self._process.exitcode in (0, -signal.SIGKILL)
        return self._process.exitcode != 0

    def kill(self):
        self._process.kill()
        assert self.wait()

    def thaw(self):
        eventually(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        os.kill(self.pid, signal.SIGCONT)


def preceded(action, kind, function):
    def call(*arguments, **options):
        action(kind)
        return function(*arguments, **options)

    return call


def before_each_step(action):
    """Call `action(kind)` before each fsync, unlink and commit: the points where state lasts."""

    @contextmanager
    def transaction(self, mode, original=Database._transaction):
        with original(self, mode) as tx:
            yield tx
            if mode == "gate":
                action("commit")

    os.fsync = preceded(action, "fsync", os.fsync)
    os.unlink = preceded(action, "unlink", os.unlink)
    Database._transaction = transaction


def die_at(step):
    counter = itertools.count()
    before_each_step(lambda _: next(counter) == step and os.kill(os.getpid(), signal.SIGKILL))


def freeze(say):
    """SIGSTOP this process between transactions: on SQLite, one that is open blocks everyone."""
    with database._sqlite_lock:
        say("frozen")
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
