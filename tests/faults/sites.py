"""The places where a fault test runs: each catalog and store, directly and behind servers."""

import itertools
import signal
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import tables
from tensorkeep.server.app import serve
from tests.faults.processes import STRESS, Child, die_at
from tests.services import free_ports
from tests.support import repo_of

DIRECT = ["sqlite", "postgres", "s3"]
SERVED = ["server", "shared", "two-servers", "s3-server"]
"""One server over SQLite, with the bytes through it or in a shared store; then over PostgreSQL."""


def at(every, short):
    """Run a test at every one of these sites under stress, and else at those of the short round."""
    return pytest.mark.parametrize("site", every if STRESS > 1 else short, indirect=True)


def _serving(registry, say, port, death):
    if death:
        die_at(*death, say)
    serve(registry._url, "127.0.0.1", port, say)


class Server:
    """A server's process, which is started again on the same port whenever it dies."""

    def __init__(self, registry):
        self._registry, (self.port,) = registry, free_ports(1)
        self._turn, self._wanted = threading.Lock(), False
        self.restarts = 0

    def start(self, death=None):
        """`death` is what `die_at` takes. It holds for the first process only."""
        self._wanted = True
        self._spawn(death)
        self._first = self._child
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @property
    def struck(self):
        """Whether that death came. After SIGTERM, the work may end before the process does."""
        return "struck" in self._first.heard

    def _spawn(self, death):
        self._child = Child(self._registry, _serving, self.port, death)
        self._child.hear()

    def _watch(self):
        while True:
            self._child.wait(patience=None)
            with self._turn, self._child:
                if not self._wanted:
                    return
            self.restarts += 1
            with self._turn:
                if not self._wanted:
                    return
                self._spawn(None)

    def send(self, number):
        with self._turn:
            self._child.send(number)

    def stop(self, number=signal.SIGTERM):
        """With SIGTERM, it first completes the requests that it has."""
        with self._turn:
            self._wanted = False
            self._child.send(number)
            self._child.send(signal.SIGCONT)
        self._watcher.join()


@contextmanager
def gateway(ports, lose=lambda request: False):
    """The port of a proxy that gives each request to the next server, and may lose its reply."""
    turns = itertools.cycle(ports)

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            size = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(size)) < size:
                return
            url = f"http://127.0.0.1:{next(turns)}{self.path}"
            try:
                reply = http.request(self.command, url, headers=self.headers.items(), content=body)
            except httpx.RequestError:
                reply = httpx.Response(502)
            if not lose((self.command, self.path, body)):
                self.send_response_only(reply.status_code)
                for header in reply.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

        def handle(self):
            with suppress(ConnectionError):
                super().handle()

    http = httpx.Client(timeout=None, trust_env=False, verify=False)
    with http, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


class Site:
    """`registry` is connected directly. `client` is what trainers use, while it is `serving`."""

    def __init__(self, name, registry):
        self.name, self.registry, self.client = name, registry, registry
        count = 0 if name in DIRECT else 2 if name == "two-servers" else 1
        self.servers = [Server(registry) for _ in range(count)]

    @contextmanager
    def connected(self):
        with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
            monkeypatch.setenv("TENSORKEEP_SHARED_STORE", "on" if self.name == "shared" else "off")
            # A cache would hide the loss of a block.
            monkeypatch.setenv("TENSORKEEP_CACHE_GB", "0")
            if ports := [server.port for server in self.servers]:
                # Its servers go by the mirror that the registry remembers, or its lack of one.
                backend_of(self.registry).admin.initialize()
                token = backend_of(self.registry).admin.create_token("t", "manage", None, False)
                monkeypatch.setenv("TENSORKEEP_TOKEN", token)
                port = stack.enter_context(gateway(ports)) if len(ports) > 1 else ports[0]
                self.client = tk.Registry(f"http://127.0.0.1:{port}")
            yield self

    @contextmanager
    def serving(self, death=None):
        """Afterwards nothing runs, and clients' holds have expired. `death` strikes one server."""
        with ExitStack() as stack:
            for server in self.servers:
                server.start(death if server is self.servers[0] else None)
                stack.callback(server.stop)
            yield
        if self.servers:
            self.expire_holds()

    def expire_holds(self):
        """As if a lifetime had passed. A server cannot tell that its client has died."""
        with repo_of(self.registry).database.write() as tx:
            tx.execute(tables.holds.update().values(process="", expires=0))
