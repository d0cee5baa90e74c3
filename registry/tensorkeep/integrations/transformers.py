"""A Transformers callback that sends a Trainer's logs and checkpoints to a registry."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import safe_globals

from tensorkeep.api.reading import reading
from tensorkeep.api.registry import Registry
from tensorkeep.api.run import Run
from tensorkeep.errors import ConflictError, InvalidInputError, MismatchError, NotFoundError
from tensorkeep.integrations.frameworks import WantedRun, from_every_rank, numbers_in
from tensorkeep.records import Checkpoint
from tensorkeep.refs import DEFAULT_PROJECT, parse_run
from tensorkeep.retention.policy import Keep
from tensorkeep.store import tree
from tensorkeep.store.folder import explained
from tensorkeep.weights.loading import load_nodes
from tensorkeep.weights.shards import is_dtensor
from tensorkeep.weights.signature import Signature
from tensorkeep.weights.stored import Stored

__all__ = ["RegistryCallback", "export_pretrained"]

_STATE, _WEIGHTS, _OPTIMIZER = "trainer_state.json", "model.safetensors", "optimizer.pt"
_RESTORED = "tensorkeep-restored"
_NOT_COPIED = (".safetensors", ".index.json", ".bin", ".pt", ".pth")


class RegistryCallback(TrainerCallback):
    """Records what the Trainer logs and saves. Its own folders are left to `save_total_limit`."""

    def __init__(
        self,
        registry: Registry,
        name: str,
        *,
        project: str = DEFAULT_PROJECT,
        config: Any = None,
        keep: Keep | None = None,
        resume: bool = False,
        signature: Signature | None = None,
    ) -> None:
        self.run: Run | None = None
        """On rank 0, while `train` runs."""
        self._wanted = WantedRun(
            registry, parse_run(name, project), config, keep, resume, signature
        )
        self._restored: Checkpoint | None = None

    def restore(self, trainer: Trainer, ref: str | Checkpoint | None = None) -> str | None:
        """The value for `train(resume_from_checkpoint=…)`: a folder made from the checkpoint.

        Without `ref`, it is the run's latest if `resume` was given; None if there is none.
        """
        registry, args = self._wanted.registry, trainer.args
        _refuse_sharding(args, trainer.model)
        found = self._wanted.latest() if ref is None else registry.get(ref)
        self._restored = checkpoint = from_every_rank(found)[0]
        if checkpoint is None:
            return None
        folder = _restored(args, checkpoint.step)
        with registry.lease(checkpoint):
            # The Trainer loads whichever names happen to match. This checks them all.
            if trainer.model is not None:
                registry.load_into(trainer.model, checkpoint, key="model")
            if args.should_save:
                shutil.rmtree(folder.parent, ignore_errors=True)
                _write_for_resuming(registry, checkpoint, args)
        from_every_rank(None)
        return str(folder)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model, wanted = kwargs["model"], self._wanted
        _refuse_sharding(args, model)
        if self.run:  # The last `train` raised, of which a callback is not told.
            self.run._close("failed")
        if not state.global_step and (latest := wanted.latest()):
            raise ConflictError(
                f"The Trainer is about to start from step 0, but {latest} is there to resume. Call "
                "trainer.train(resume_from_checkpoint=callback.restore(trainer))."
            )
        if not state.is_world_process_zero:
            return
        config = args.to_dict()
        if hasattr(getattr(model, "config", None), "to_dict"):
            config["model"] = model.config.to_dict()
        self.run = replace(wanted, keep=_keeping_best(wanted.keep, args)).start(config)
        if self._restored and self._restored.step == state.global_step:
            self.run._resumed_from(self._restored)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.run:
            self.run.log(numbers_in(kwargs["logs"]), step=state.global_step)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        step = state.global_step
        folder = Path(args.output_dir or "", f"checkpoint-{step}")
        own = "rng_state.pth" if args.world_size <= 1 else f"rng_state_{args.process_index}.pth"
        generators = from_every_rank(_unpickled(folder, own))
        if not self.run:
            return
        values = _unpickled(folder, "scheduler.pt", "scaler.pt")
        saved = {
            "model": kwargs["model"],
            **({} if args.save_only_model else {"optimizer": kwargs["optimizer"]}),
            "values": values | {name: each[name] for each in generators for name in each},
            "files": {
                path.name: np.fromfile(path, np.uint8)
                for path in sorted(folder.iterdir())
                if path.is_file() and not path.name.endswith(_NOT_COPIED)
            },
        }
        logged = (entry for entry in state.log_history if entry.get("step") == step)
        metrics = {name: entry[name] for entry in logged for name in entry if name != "step"}
        self.run.save(saved, step=step, metrics=numbers_in(metrics))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        run, self.run = self.run, None
        if run:
            run.close()
        from_every_rank(None)  # So that every rank finds the last checkpoint.
        if self._restored and args.should_save:
            folder = _restored(args, self._restored.step)
            if str(folder) != state.best_model_checkpoint:
                shutil.rmtree(folder, ignore_errors=True)
        self._restored = None


def _refuse_sharding(args: TrainingArguments, model: Any) -> None:
    if args.fsdp or args.deepspeed or any(map(is_dtensor, model.parameters() if model else ())):
        raise InvalidInputError(
            "RegistryCallback supports a single device and DDP, not FSDP, DeepSpeed or tensor "
            "parallelism. Leave it out, and `tensorkeep import` the Trainer's folders."
        )


def _keeping_best(keep: Keep | None, args: TrainingArguments) -> Keep | None:
    """What `load_best_model_at_end` loads must still be there after a resumption elsewhere."""
    if keep is None or not args.load_best_model_at_end:
        return keep
    metric = f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"
    rules = [keep.best] if isinstance(keep.best, str) else [*(keep.best or ())]
    return replace(keep, best=[*rules, f"{metric}:{'max' if args.greater_is_better else 'min'}"])


def _unpickled(folder: Path, *names: str) -> dict[str, Any]:
    with safe_globals():
        return {
            name: torch.load(folder / name, map_location="cpu", weights_only=True)
            for name in names
            if (folder / name).is_file()
        }


def _restored(args: TrainingArguments, step: int) -> Path:
    return Path(args.output_dir or "", _RESTORED, f"checkpoint-{step}")


def _entries(registry: Registry, checkpoint: Checkpoint, *keys: str) -> list[Any]:
    def load(stored: Stored) -> list[Any]:
        saved = dict(tree.children(stored.manifest.tree))
        if not saved.keys() >= {"model", "values", "files"}:
            raise MismatchError(
                f"{checkpoint} was not saved by RegistryCallback. `load_into` gives a model its "
                "weights; the model's save_pretrained then writes a folder."
            )
        if "optimizer" in keys and (stored.checkpoint.slimmed or "optimizer" not in saved):
            raise MismatchError(
                f"Cannot resume from {checkpoint}: it was slimmed or saved with save_only_model, "
                "and has no optimizer state. Resume from another, or use `load_into` to start "
                "afresh from its weights."
            )
        return load_nodes(stored, [saved[key] for key in keys])

    return reading(registry._source, checkpoint.ref, load)


def _inside(folder: Path, name: str) -> Path:
    if Path(name).name != name:
        raise MismatchError(f"The checkpoint names a file outside its folder: {name!r}.")
    return folder / name


def _write_model(
    registry: Registry, checkpoint: Checkpoint, folder: Path, files: Mapping[str, Any]
) -> None:
    with explained("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            _inside(folder, name).write_bytes(content)
    registry.export(checkpoint, folder / _WEIGHTS, key="model")


def _write_for_resuming(
    registry: Registry, checkpoint: Checkpoint, args: TrainingArguments
) -> None:
    files, values, optimizer = _entries(registry, checkpoint, "files", "values", "optimizer")
    folder, state = _restored(args, checkpoint.step), json.loads(bytes(files[_STATE]))
    if args.load_best_model_at_end and (step := state.get("best_global_step")):
        best = _restored(args, step)
        state["best_model_checkpoint"] = str(best)
        if best != folder:
            _write_model(registry, _best_before(registry, checkpoint, step), best, {})
    _write_model(registry, checkpoint, folder, files | {_STATE: json.dumps(state).encode()})
    with explained("write", folder):
        for name, value in (values | {_OPTIMIZER: optimizer}).items():
            torch.save(value, _inside(folder, name))


def _best_before(registry: Registry, checkpoint: Checkpoint, step: int) -> Checkpoint:
    for other in reversed(registry.checkpoints(f"{checkpoint.project}/{checkpoint.run}")):
        if other.step == step and other.created <= checkpoint.created:
            return other
    raise NotFoundError(
        f"load_best_model_at_end needs step {step}, the best before {checkpoint}, which is not in "
        "the run any more. `undelete` it, or resume without load_best_model_at_end."
    )


def export_pretrained(
    registry: Registry, ref: str | Checkpoint, folder: str | os.PathLike[str]
) -> Path:
    """Write the weights, config and tokenizer of a checkpoint, for `from_pretrained`."""
    with registry.lease(ref) as checkpoint:
        (files,) = _entries(registry, checkpoint, "files")
        files.pop(_STATE, None)
        _write_model(registry, checkpoint, Path(folder), files)
    return Path(folder)
