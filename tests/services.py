"""Real servers for the tests, on loopback: PostgreSQL, PgBouncer, and SeaweedFS as S3."""

import json
import os
import secrets
import shutil
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

import tensorkeep as tk
from tests.support import eventually, missing

BUCKET = "checkpoints"


def free_ports(count):
    with ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in bound]


def answers(url):
    """Whether a GET of a loopback URL succeeds."""
    with suppress(OSError):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).close()
        return True
    return False


@contextmanager
def spoiling(port, spoil):
    """A proxy's port. All that the server sends goes through `spoil`; None hangs up."""

    def pump(source, sink, change):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and (data := change(data)):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server:
                for each in (server, self.request):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(
                    target=pump, args=(self.request, server, bytes), daemon=True
                ).start()
                pump(server, self.request, spoil)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


class Postgres:
    def __init__(self, programs, folder, durable):
        self.programs, self.folder = programs, folder
        (self.port,) = free_ports(1)
        self._durable = durable
        # PostgreSQL refuses to run as root.
        self.user = "postgres" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(folder, self.user)
        initdb = [programs / "initdb", "-D", folder / "data", "-U", "keeper", "-A", "trust"]
        subprocess.run(
            [*initdb, "-E", "UTF8", "--no-locale", "--no-sync"],
            user=self.user,
            cwd=folder,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def url(self, database):
        return f"postgresql://keeper@127.0.0.1:{self.port}/{database}"

    def connect(self, database="postgres"):
        import psycopg

        return psycopg.connect(self.url(database), autocommit=True)

    def start(self):
        import psycopg

        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "on" if self._durable else "off",
            "max_connections": 200,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [self.programs / "postgres", "-D", self.folder / "data", *options],
                user=self.user,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )

        def ready():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            with suppress(psycopg.OperationalError), self.connect():
                return True
            return False

        eventually(ready)

    def stop(self):
        """Without a checkpoint or a goodbye, as in a crash."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def create_database(self):
        name = f"test_{secrets.token_hex(6)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return name


@contextmanager
def postgres_server(*, durable=False):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = shutil.which("initdb") or (debian and debian[-1])
    if not initdb:
        missing("PostgreSQL is not installed: no initdb on PATH or in /usr/lib/postgresql")
    # Not under pytest's own folder, which the postgres user may not enter.
    with tempfile.TemporaryDirectory(prefix="tensorkeep-postgres-") as folder:
        server = Postgres(Path(initdb).resolve().parent, Path(folder), durable)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def pgbouncer(postgres, url):
    """The URL of the same database through a pool of two connections, in transaction mode."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not program:
        missing("PgBouncer is not installed: no pgbouncer on PATH or in /usr/sbin")
    (port,) = free_ports(1)
    folder = postgres.folder
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=keeper\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
    )
    with (folder / "pgbouncer.log").open("w") as log:
        process = subprocess.Popen(
            [program, folder / "pgbouncer.ini"], user=postgres.user, cwd=folder, stderr=log
        )

    def ready():
        assert process.poll() is None, (folder / "pgbouncer.log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    try:
        eventually(ready)
        yield url.replace(f":{postgres.port}/", f":{port}/")
    finally:
        process.kill()
        process.wait()


def seaweed_ports(ports, folder):
    """The options that put everything SeaweedFS listens on at these eight ports, or in `folder`."""
    parts = ("master", "volume", "filer", "s3")
    options = [f"-{part}.{kind}" for part in parts for kind in ("port", "port.grpc")]
    return [f"{option}={port}" for option, port in zip(options, ports, strict=True)] + [
        f"-{part}.localSocket={folder / part}.sock" for part in ("filer", "s3")
    ]


class S3:
    """For its first 15 s, SeaweedFS holds back every upload after the first."""

    def __init__(self, weed, folder):
        self.weed, self.folder = weed, folder
        self._ports = free_ports(8)
        key, secret = secrets.token_hex(8), secrets.token_hex(16)
        self.endpoint = f"http://127.0.0.1:{self._ports[6]}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
        }
        identity = {
            "name": "tests",
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        command = [
            *(self.weed, "server", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-s3", f"-s3.config={self.folder / 's3.json'}", "-s3.port.iceberg=0"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=32", "-volume.minFreeSpace=0", "-volume.preStopSeconds=0"),
            *seaweed_ports(self._ports, self.folder),
        ]
        # One volume at a time, not seven.
        environment = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )

        def ready():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            return answers(f"{self.endpoint}/healthz")

        eventually(ready)

    def create_bucket(self):
        master = f"-master=127.0.0.1:{self._ports[0]}.{self._ports[1]}"
        filer = f"-filer=127.0.0.1:{self._ports[4]}.{self._ports[5]}"
        subprocess.run(
            [self.weed, "shell", master, filer],
            input=f"s3.bucket.create -name {BUCKET}\n".encode(),
            check=True,
            capture_output=True,
        )

    def stop(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def s3_server():
    weed = shutil.which("weed")
    if not weed:
        missing("SeaweedFS is not installed: no weed on PATH")
    with tempfile.TemporaryDirectory(prefix="tensorkeep-s3-") as folder:
        server = S3(weed, Path(folder))
        try:
            server.start()
            server.create_bucket()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it must start it again."""
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """A fresh, empty database."""
    name = postgres.create_database()
    yield postgres.url(name)
    with postgres.connect() as connection:
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def use_s3(s3, monkeypatch):
    """A fresh prefix. The environment gets all that the client needs, so it looks nowhere else."""
    for name in [name for name in os.environ if name.upper().startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{secrets.token_hex(6)}"


@pytest.fixture
def s3_url(s3, monkeypatch):
    return use_s3(s3, monkeypatch)


@pytest.fixture(params=["sqlite", "postgres"])
def any_registry(request, tmp_path):
    """Each catalog in turn, with a folder store at registry/store and no mirror."""
    if request.param == "sqlite":
        return tk.Registry(tmp_path / "registry", mlflow=False)
    url = request.getfixturevalue("postgres_url")
    return tk.Registry(url, store=str(tmp_path / "registry" / "store"), mlflow=False)


@pytest.fixture
def team_registry(postgres_url, s3_url):
    return tk.Registry(postgres_url, store=s3_url, mlflow=False)
