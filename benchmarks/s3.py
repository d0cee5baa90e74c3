"""Saving to and loading from a local S3 server, near and far: `python -m benchmarks.s3`.

Each way saves a training's whole state, loads its weights, and restores all of it. Nothing is
cached on the client's side, and each result is compared with what was saved.
"""

import argparse
import io
import os
import socket
import socketserver
import tempfile
import threading
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

import boto3
import torch
import torch.distributed.checkpoint as dcp
from s3torchconnector import S3ClientConfig
from s3torchconnector._s3client import S3Client
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

import tensorkeep as tk
from benchmarks import workloads
from benchmarks.measuring import Targets, Timings, interleaved, now, settle, table
from tests.services import BUCKET, s3_server

warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")

ACTIONS = {"save": "until durable", "load": "cold load of the weights", "restore": "restore"}


@contextmanager
def delayed(endpoint, seconds):
    """The endpoint of a proxy, in a process of its own, that holds back the start of each reply."""

    def pump(source, sink, before):
        out, into = os.pipe()
        with suppress(OSError):
            while count := os.splice(source.fileno(), into, 1 << 20):
                before()
                while count:
                    count -= os.splice(out, sink.fileno(), count)
            sink.shutdown(socket.SHUT_WR)
        os.close(out)
        os.close(into)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            def wait():
                if asked.is_set():
                    asked.clear()
                    time.sleep(seconds)

            asked = threading.Event()
            with socket.create_connection(("127.0.0.1", int(endpoint.split(":")[2]))) as server:
                for each in (server, self.request):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=(self.request, server, asked.set)).start()
                pump(server, self.request, wait)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.socket.listen(1024)
        process = get_context("fork").Process(target=proxy.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}"
        finally:
            process.kill()


class Tensorkeep:
    name = "tensorkeep"

    def __init__(self, work, folder, stack):
        self.state = {"model": work.model, "optimizer": work.optimizer}
        self.registry = tk.Registry(folder / "registry", store=f"s3://{BUCKET}/tensorkeep")
        self.run, self.folder = stack.enter_context(self.registry.start_run("r")), folder

    def save(self):
        self.run.save(self.state, step=0).result()

    def load(self):
        self.registry.load_into(self.state["model"], "r")

    def restore(self):
        self.run.restore(self.state)


class TorchSave:
    """Through memory, which is faster than a file, with boto3's parallel transfers."""

    name = "torch.save and boto3"

    def __init__(self, work, *_):
        self.work, self.client = work, boto3.client("s3")

    def save(self):
        torch.save(self.work.state(), file := io.BytesIO())
        file.seek(0)
        self.client.upload_fileobj(file, BUCKET, "state.pt")

    def load(self):
        self.client.download_fileobj(BUCKET, "state.pt", file := io.BytesIO())
        file.seek(0)
        self.work.model.load_state_dict((state := torch.load(file))["model"])
        return state

    def restore(self):
        self.work.optimizer.load_state_dict(self.load()["optimizer"])


class Dcp:
    name = "DCP on s3torchconnector"

    def __init__(self, work, *_):
        self.work, region = work, os.environ["AWS_REGION"]
        self.place = region, f"s3://{BUCKET}/dcp"
        config = S3ClientConfig(force_path_style=True)
        self.client = S3Client(
            region, endpoint=os.environ["AWS_ENDPOINT_URL"], s3client_config=config
        )

    def local(self, storage):
        storage.fs._client = self.client  # Its constructor takes no endpoint.
        return storage

    def save(self):
        writer = self.local(S3StorageWriter(*self.place, thread_count=2))
        dcp.save(self.work.state(), storage_writer=writer, no_dist=True)

    def load(self, state=None):
        reader = self.local(S3StorageReader(*self.place))
        dcp.load(state or {"model": self.work.model}, storage_reader=reader, no_dist=True)

    def restore(self):
        self.load(self.work.state())


def compare(work, folder, rounds, stack):
    ways = {kind.name: kind(work, folder, stack) for kind in (Tensorkeep, TorchSave, Dcp)}
    timings = {action: Timings() for action in ACTIONS}
    for number, name in interleaved(ways, rounds):
        work.step()
        expected = {key: tensor.clone() for key, tensor in work.tensors().items()}
        for action in ACTIONS:
            # Those that the action must bring back.
            keys = [k for k in expected if action == "restore" or not k.startswith("optimizer.")]
            if action != "save":
                torch._foreach_zero_([*map(work.tensors().get, keys)])
            with tempfile.TemporaryDirectory(dir=folder) as os.environ["TENSORKEEP_CACHE"]:
                settle()
                start = now()
                getattr(ways[name], action)()
                if number >= 0:
                    timings[action][name].append(now() - start)
            found = work.tensors()
            assert all(torch.equal(found[key], expected[key]) for key in keys), (name, action)
    return timings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--latency", type=int, nargs="+", default=[0, 50], help="in ms")
    options, work, targets = parser.parse_args(), workloads.distilgpt2(), Targets()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    for latency in options.latency:
        with s3_server() as s3, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            os.environ |= s3.environment
            if latency:
                far = stack.enter_context(delayed(s3.endpoint, latency / 1000))
                os.environ["AWS_ENDPOINT_URL"] = far
            timings = compare(work, Path(folder), options.rounds, stack)
        ours, *peers = names = Tensorkeep.name, TorchSave.name, Dcp.name
        rows = [[name, *(each.cell(name) for each in timings.values())] for name in names]
        title = f"{work.name} with AdamW, {work.size / 1e6:.0f} MB, with {latency} ms added"
        table(title, ["seconds", *ACTIONS.values()], rows)
        for action, each in timings.items():
            ratio = each.median(ours) / min(map(each.median, peers))
            targets.add(f"{latency} ms: {ACTIONS[action]}, against the faster peer", ratio, 1)
    table("Targets", ["", "measured", "target", ""], targets)


if __name__ == "__main__":
    main()
