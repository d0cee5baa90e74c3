"""Each way of saving and loading a checkpoint, set up to do its best."""

import os
import shutil
import warnings
from pathlib import Path
from unittest.mock import patch

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tensorkeep as tk
from benchmarks.workloads import DEVICE

warnings.filterwarnings("ignore", message=".*torch.distributed is (disabled|unavailable).*")


def fsync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def files(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def evict(folder):
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Saver:
    """`save` returns when training may go on; `finish` when the save is as safe as it gets."""

    name = ""
    durable = True

    def __init__(self, workload, folder):
        self.workload, self.folder = workload, folder
        folder.mkdir(parents=True)

    def finish(self):
        pass

    def clean(self):
        shutil.rmtree(self.folder)
        self.folder.mkdir()

    def close(self):
        shutil.rmtree(self.folder)


class Tensorkeep(Saver):
    name = "tensorkeep"
    background, mlflow = True, None

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        self.registry = tk.Registry(folder, mlflow=self.mlflow)
        self.run = self.registry.start_run("bench")

    def save(self):
        self.future = self.run.save(self.workload.state(), step=0, background=self.background)

    def finish(self):
        self.future.result()

    def clean(self):
        self.registry.prune(keep=tk.Keep(last=1))
        self.registry.gc(empty_trash=True)
        self.registry.sync()  # So that the mirror does not work in a peer's time.

    def close(self):
        self.run.close()
        super().close()


class TensorkeepUnmirrored(Tensorkeep):
    mlflow = False


class TensorkeepStreaming(Tensorkeep):
    name = "tensorkeep, background=False"
    background = False


class TorchSave(Saver):
    name = "torch.save"
    durable = False

    def save(self):
        torch.save(self.workload.state(), self.folder / "state.pt")


class TorchSaveSynced(TorchSave):
    name = "torch.save, fsync"
    durable = True

    def save(self):
        super().save()
        fsync(self.folder / "state.pt")


class Safetensors(Saver):
    name = "safetensors"
    durable = False

    def save(self):
        safetensors.torch.save_file(self.workload.tensors(), self.folder / "state.safetensors")


class SafetensorsSynced(Safetensors):
    name = "safetensors, fsync"
    durable = True

    def save(self):
        super().save()
        fsync(self.folder / "state.safetensors")


class Dcp(Saver):
    name = "dcp.async_save, reused stager"

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        cuda = DEVICE.type == "cuda"
        self.stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=cuda,
                use_shared_memory=False,
                use_async_staging=False,
                use_non_blocking_copy=cuda,
            )
        )

    def save(self):
        writer = dcp.FileSystemWriter(self.folder / "state", thread_count=2)
        # torch 2.11 closes this part after each save, and then fails at the next.
        with patch.object(self.stager._state_dict_stager, "close", lambda: None):
            self.future = dcp.async_save(
                self.workload.state(), storage_writer=writer, async_stager=self.stager, no_dist=True
            )

    def finish(self):
        self.future.result()

    def close(self):
        self.stager.close()
        super().close()


class Mlflow(TorchSave):
    name = "torch.save, mlflow.log_artifact"

    def __init__(self, workload, folder):
        from mlflow import MlflowClient

        super().__init__(workload, folder)
        self.client = MlflowClient(f"sqlite:///{folder.parent / 'mlflow.db'}")
        experiment = self.client.create_experiment(workload.name, str(folder / "artifacts"))
        self.run_id = self.client.create_run(experiment).info.run_id

    def save(self):
        super().save()
        self.client.log_artifact(self.run_id, self.folder / "state.pt")


class PlainCopy(Saver):
    """The least that a save in the background can block for. On CUDA, the bare transfer."""

    name = "limit: copy into a reused buffer"
    durable = False

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        self.tensors = list(workload.tensors().values())
        pinned = DEVICE.type == "cuda"
        self.buffers = [
            torch.empty(t.shape, dtype=t.dtype, pin_memory=pinned) for t in self.tensors
        ]

    def save(self):
        for buffer, tensor in zip(self.buffers, self.tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)


class PlainWrite(Saver):
    name = "limit: plain write, fsync"

    def save(self):
        with (self.folder / "bytes").open("wb") as file:
            for tensor in self.workload.tensors().values():
                file.write(tensor.cpu().numpy())
        fsync(self.folder / "bytes")


def loaders(workload, folder):
    """By name: a folder with one whole checkpoint, and a call that loads its weights."""
    model = workload.model
    savers = [
        kind(workload, folder / kind.__name__) for kind in (TensorkeepStreaming, TorchSave, Dcp)
    ]
    for saver in savers:
        saver.save()
        saver.finish()
    ours, theirs, sharded = (saver.folder for saver in savers)
    savers[0].run.close()
    savers[2].stager.close()
    registry = tk.Registry(ours)
    # The weights alone, in a file of their own, is how safetensors is used and is fastest.
    (alone := folder / "weights").mkdir()
    weights = {k: v for k, v in workload.tensors().items() if not k.startswith("optimizer.")}
    safetensors.torch.save_file(weights, alone / "model.safetensors")
    torch.save(model.state_dict(), alone / "model.pt")

    def with_torch(path, key, mmap):
        state = torch.load(path, map_location="cpu", mmap=mmap)
        model.load_state_dict(state[key] if key else state)

    def with_safetensors():
        state = safetensors.torch.load_file(alone / "model.safetensors", device=str(DEVICE))
        model.load_state_dict(state, strict=False)

    def with_dcp():
        dcp.load({"model": model.state_dict()}, checkpoint_id=sharded / "state", no_dist=True)

    return {
        "tensorkeep": (ours, lambda: registry.load_into(model, "bench")),
        "safetensors": (alone, with_safetensors),
        "torch.load": (theirs, lambda: with_torch(theirs / "state.pt", "model", False)),
        "torch.load, weights-only file": (
            alone,
            lambda: with_torch(alone / "model.pt", None, False),
        ),
        "torch.load, mmap": (theirs, lambda: with_torch(theirs / "state.pt", "model", True)),
        "dcp.load": (sharded, with_dcp),
    }
