"""Real processes to kill and freeze. They fork from a server that has imported everything."""

import gc
import itertools
import os
import signal
import socket
import threading
import traceback
from contextlib import contextmanager, suppress

import httpx
import psutil

from tensorkeep.catalog import database
from tensorkeep.catalog.database import Database
from tensorkeep.store.s3 import S3Store, _S3Upload
from tests.faults.disk import opener
from tests.forking import context
from tests.support import eventually

STRESS = int(os.environ.get("TENSORKEEP_STRESS") or 1)
"""Multiplies the rounds of the fault tests."""
_PART = 24 << 10
"""The most that is sent at once, so that some steps lie in the middle of a tensor."""
_reaping = threading.Lock()
"""An exit code can be read once, and a second thread gets 255. `start` polls every child too."""


def _main(work, open_registry, environment, pipe, arguments):
    gc.freeze()  # A full collection would copy every page that came with the fork.
    os.environ.clear()
    os.environ.update(environment)
    try:
        work(open_registry(), pipe.send, *arguments)
    except BaseException:
        pipe.send(ChildFailedError(traceback.format_exc()))


class ChildFailedError(Exception):
    pass


class Child:
    """Runs `work(registry, say, *arguments)`. What it says reaches `heard` even if it is killed."""

    def __init__(self, registry, work, *arguments):
        self.heard = []
        self._pipe, theirs = context.Pipe(duplex=False)
        where = opener(registry), dict(os.environ)
        self._process = context.Process(target=_main, args=(work, *where, theirs, arguments))
        with _reaping:
            self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with _reaping:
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

    def wait(self, patience=120):
        """Whether it was killed."""
        try:
            while True:
                self.hear(patience)
        except EOFError:
            with _reaping:
                self._process.join()
        assert self._process.exitcode in (0, -signal.SIGKILL, -signal.SIGTERM)
        return self._process.exitcode != 0

    def kill(self):
        self._process.kill()
        assert self.wait()

    def send(self, number):
        with _reaping, suppress(ProcessLookupError):
            if self._process.exitcode is None:
                os.kill(self.pid, number)

    def thaw(self):
        eventually(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        os.kill(self.pid, signal.SIGCONT)


def preceded(action, kind, function):
    def call(*arguments, **options):
        action(kind)
        return function(*arguments, **options)

    return call


def before_each_step(action):
    """Call `action(kind)` at each point where state lasts, or where another process learns of it.

    That is before each fsync, unlink, commit and change to S3; before each part of a request or a
    reply is sent; and when a reply has come.
    """

    def send(self, data, original=socket.socket.send):
        if self.family != socket.AF_INET:
            return original(self, data)
        action("send")
        return original(self, data[:_PART])

    def request(*arguments, original=httpx.Client.send, **options):
        reply = original(*arguments, **options)
        action("reply")
        return reply

    @contextmanager
    def transaction(self, mode, original=Database._transaction):
        with original(self, mode) as tx:
            yield tx
            if mode == "gate" or tx.advanced:
                action("commit")

    os.fsync = preceded(action, "fsync", os.fsync)
    os.unlink = preceded(action, "unlink", os.unlink)
    for owner, name in [(S3Store, "put"), (S3Store, "delete"), (_S3Upload, "finish")]:
        setattr(owner, name, preceded(action, name, getattr(owner, name)))
    Database._transaction, socket.socket.send, httpx.Client.send = transaction, send, request


def die_at(step, number=signal.SIGKILL, say=lambda _: None):
    def count(_):
        if next(counter) == step:
            say("struck")
            os.kill(os.getpid(), number)

    counter = itertools.count()
    before_each_step(count)


def freeze(say):
    """SIGSTOP this process between transactions: on SQLite, one that is open blocks everyone."""
    with database._sqlite_lock:
        say("frozen")
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
