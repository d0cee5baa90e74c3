"""What `Accelerator.save_state` covers, as a state. Its keys are those of an imported folder."""

# Accelerate has no public way to what it has prepared.
# ruff: noqa: SLF001

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate import DistributedType
from accelerate.data_loader import SeedableRandomSampler

from tensorkeep.errors import InvalidInputError, MismatchError
from tensorkeep.formats.folder_layout import numbered
from tensorkeep.store import tree
from tensorkeep.weights.load.new_state import load_nodes
from tensorkeep.weights.stateful import RandomState
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint
from tensorkeep.weights.tensor_subclasses import is_dtensor

PROCESSES = "processes"
"""The key of what each process has of its own, by rank."""
_SHARDED = (
    *(DistributedType.FSDP, DistributedType.DEEPSPEED),
    *(DistributedType.MEGATRON_LM, DistributedType.XLA),
)


def check_usable(accelerator: Any) -> None:
    if not (models := getattr(accelerator, "_models", None)):
        raise InvalidInputError(
            "Pass the Accelerator, once `accelerator.prepare` has been given the model."
        )
    parameters = (each for model in models for each in model.parameters())
    if accelerator.distributed_type in _SHARDED or any(map(is_dtensor, parameters)):
        raise InvalidInputError(
            "RegistryTracker saves and loads on a single device and with DDP, not with FSDP, "
            "DeepSpeed, Megatron, XLA or tensor parallelism. Use `accelerator.save_state`, and "
            "`tensorkeep import` its folders."
        )


def shared_state(accelerator: Any, models: list[Any] | None = None) -> dict[str, Any]:
    """The live objects whose state is rank 0's on every process. By default with all models."""
    kinds = {
        "model": accelerator._models if models is None else models,
        "optimizer": [each.optimizer for each in accelerator._optimizers],
        "scheduler": [each.scheduler for each in accelerator._schedulers],
        "scaler": [] if accelerator.scaler is None else [accelerator.scaler],
        "custom_checkpoint": accelerator._custom_objects,
    }
    return {numbered(kind, n): each for kind in kinds for n, each in enumerate(kinds[kind])}


def own_state(accelerator: Any) -> dict[str, Any]:
    """What this process has of its own."""
    loaders = [dict(_loader_state(loader)) for loader in accelerator._dataloaders]
    return {"step": accelerator.step, "loaders": loaders, "random": RandomState().state_dict()}


def load_own_state(accelerator: Any, state: Mapping[str, Any]) -> None:
    accelerator.step = state["step"]
    for loader, saved in zip(accelerator._dataloaders, state["loaders"], strict=False):
        _load_loader(loader, saved)
    if "random" in state:
        RandomState().load_state_dict(state["random"])


def read_own_state(
    accelerator: Any, rank: int, stored: StoredCheckpoint
) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """This process's own state, the files for the hooks, and whether it was imported."""
    saved = dict(tree.children(stored.manifest.tree))
    imported = PROCESSES not in saved
    if not (ranks := dict(tree.children(saved.get("random_states" if imported else PROCESSES)))):
        raise MismatchError(
            f"{stored.checkpoint} was not saved by RegistryTracker, or imported from a folder of "
            "Accelerate's. `load_into` gives a model its weights."
        )
    objects = sum(str(key).startswith("custom_checkpoint") for key in saved)
    if objects != len(accelerator._custom_objects):
        raise MismatchError(
            f"The objects given to `register_for_checkpointing` differ in number: {objects} in "
            f"{stored.checkpoint}, {len(accelerator._custom_objects)} here. Register the same "
            "ones, in the same order."
        )
    loaders = [key for key in saved if str(key).startswith(("sampler", "dl_state_dict"))]
    wanted = saved.get("files") if accelerator._load_model_state_pre_hook else None
    nodes = [ranks.get(rank, next(iter(ranks.values()))), wanted, *map(saved.get, loaders)]
    own, files, *values = load_nodes(stored, nodes)
    if imported:
        own = _own_state_from_files(accelerator, own, dict(zip(loaders, values, strict=True)))
    if rank not in ranks:  # With rank 0's generators, it would repeat its dropout.
        del own["random"]
    return own, files or {}, imported


def _own_state_from_files(
    accelerator: Any, generators: Mapping[str, Any], loaders: Mapping[str, Any]
) -> dict[str, Any]:
    """The same as `own_state`, from an imported `random_states_N.pkl` and the loaders' files."""
    version, words, gauss = generators["random_state"]
    kind, key, *position = generators["numpy_random_seed"]
    random = {
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": (kind, torch.from_numpy(key.astype(np.int64)), *position),
        "torch": generators["torch_manual_seed"],
    }
    for device in ("cuda", "mps"):
        if (name := f"torch_{device}_manual_seed") in generators:
            random[device] = generators[name]
    states = [
        loaders.get(numbered("sampler", n), {})
        | {"state": loaders.get(numbered("dl_state_dict", n))}
        for n in range(len(accelerator._dataloaders))
    ]
    return {"step": generators.get("step", 0), "loaders": states, "random": random}


def _generators(loader: Any) -> dict[str, torch.Generator]:
    """Those that shuffle. With several processes, Accelerate gives each loader one."""
    found = {
        "generator": loader.generator,
        "sampler_generator": getattr(loader.get_sampler(), "generator", None),
        "synchronized_generator": getattr(loader, "synchronized_generator", None),
    }
    return {name: each for name, each in found.items() if isinstance(each, torch.Generator)}


def _loader_state(loader: Any) -> Iterator[tuple[str, Any]]:
    # A loader counts an epoch only when it is asked for the batch after the last.
    at_last_batch = loader.end_of_dataloader and loader.gradient_state.active_dataloader is loader
    yield "epoch", loader.iteration + at_last_batch
    yield from ((name, each.get_state()) for name, each in _generators(loader).items())
    if isinstance(sampler := loader.get_sampler(), SeedableRandomSampler):
        yield "initial_seed", sampler.initial_seed
    if loader.use_stateful_dataloader:
        yield "state", loader.state_dict()


def _load_loader(loader: Any, saved: Mapping[str, Any]) -> None:
    loader.iteration = saved.get("epoch", loader.iteration)
    for name, generator in _generators(loader).items():
        if name in saved:
            generator.set_state(saved[name])
    if isinstance(sampler := loader.get_sampler(), SeedableRandomSampler):
        sampler.initial_seed = saved.get("initial_seed", sampler.initial_seed)
        sampler.set_epoch(loader.iteration)  # With DDP, an older loader does not pass it on.
    if loader.use_stateful_dataloader and saved.get("state"):
        loader.load_state_dict(saved["state"])
