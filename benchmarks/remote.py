"""Saving through a server, beside a local save and MLflow; and many trainers on one server.

python -m benchmarks.remote
"""

import argparse
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch

import tensorkeep as tk
from benchmarks import peers, speed, workloads
from benchmarks.deployment import many_trainers, mlflow_server
from benchmarks.measuring import Targets, table
from tests.server.serving import Server


class Served(peers.Tensorkeep):
    name = "through the server"
    shared = "off"

    def __init__(self, workload, folder):
        peers.Saver.__init__(self, workload, folder)
        self.registry = tk.Registry(folder / "registry", mlflow=False)
        self.server = Server(self.registry, folder).__enter__()
        self.run = self.server.client(scope="train").start_run("bench")

    def save(self):
        os.environ["TENSORKEEP_SHARED_STORE"] = self.shared
        super().save()

    def close(self):
        self.run.close()
        assert (self.server.received("/v1/packs") > 0) == (self.shared == "off")
        self.server.__exit__()
        shutil.rmtree(self.folder)


class Shared(Served):
    name = "through the server, on a shared store"
    shared = "on"


class MlflowServer(peers.TorchSave):
    """Nothing is synced, on either side."""

    name = "torch.save, log_artifact to `mlflow server`"
    durable = True

    def __init__(self, workload, folder):
        from mlflow import MlflowClient

        super().__init__(workload, folder)
        self.server = mlflow_server(folder)
        os.environ["MLFLOW_TRACKING_URI"] = uri = self.server.__enter__()
        self.client = MlflowClient(uri)
        self.run_id = self.client.create_run("0").info.run_id

    def save(self):
        super().save()
        self.client.log_artifact(self.run_id, str(self.folder / "state.pt"))

    def clean(self):
        for path in self.folder.rglob("state.pt"):
            path.unlink()

    def close(self):
        self.server.__exit__(None, None, None)
        super().close()


def saving(folder, rounds):
    kinds = peers.Tensorkeep, Served, Shared, MlflowServer, peers.PlainWrite
    waits, durable = speed.saves(workloads.distilgpt2(), folder, kinds, rounds)
    targets = Targets()
    for what, times, ours, peer, limit in [
        ("training waits, against a local save", waits, Served, peers.Tensorkeep, 1.1),
        ("durable, against MLflow", durable, Served, MlflowServer, 0.7),
        ("durable on a shared store, against a local save", durable, Shared, peers.Tensorkeep, 1.1),
    ]:
        targets.add(what, times.median(ours.name) / times.median(peer.name), limit)
    table("Targets", ["", "measured", "target", ""], targets)


def crowd(folder, trainers, saves):
    os.environ["TENSORKEEP_SHARED_STORE"] = "off"
    with Server(tk.Registry(folder / "crowd", mlflow=False), folder) as server:
        connect = partial(tk.Registry, server.url, token=server.token("train"))
        rows = many_trainers(
            server.registry, connect, "through one server on SQLite", trainers, saves
        )
        table("Many trainers", ["", "result", "target"], list(rows))
        print(server.log.read_text(), end="")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="0 leaves the large saves out")
    parser.add_argument("--trainers", type=int, default=32)
    parser.add_argument("--saves", type=int, default=20)
    options = parser.parse_args()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as name:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        crowd(Path(name), options.trainers, options.saves)
        torch.set_num_threads(threads)
        if options.rounds:
            saving(Path(name), options.rounds)


if __name__ == "__main__":
    main()
