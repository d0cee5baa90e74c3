"""A Transformers callback that sends a Trainer's logs and checkpoints to a registry."""

import json
import os
import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tensorkeep.api.registry import Registry, backend_of
from tensorkeep.api.run import Run, owned_run_of
from tensorkeep.backend.reads import reading
from tensorkeep.errors import ConflictError, InvalidInputError, MismatchError, NotFoundError
from tensorkeep.formats.folder_layout import ADAPTER_WEIGHTS, WEIGHTS, adapter_files
from tensorkeep.formats.kept_files import inside, read_file, write_files
from tensorkeep.integrations.frameworks import RunOptions, Stopping, from_every_rank, numbers_in
from tensorkeep.integrations.pretrained import TRAINER_STATE, pretrained_files
from tensorkeep.records import Checkpoint
from tensorkeep.refs import DEFAULT_PROJECT, parse_run
from tensorkeep.retention.policy import Keep, rankings
from tensorkeep.store import tree
from tensorkeep.store.folder import explained
from tensorkeep.training.stop_request import StopOn
from tensorkeep.weights.entries import is_subclass, walk
from tensorkeep.weights.load.into_state import Restore
from tensorkeep.weights.load.new_state import load_nodes
from tensorkeep.weights.signature import Signature
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint
from tensorkeep.weights.tensor_subclasses import is_dtensor

__all__ = ["RegistryCallback", "export_pretrained"]

_OPTIMIZER = "optimizer.pt"
_RESTORED = "tensorkeep-restored"
_NOT_COPIED = (".safetensors", ".index.json", ".bin", ".pt", ".pth")


class RegistryCallback(TrainerCallback):
    """A Transformers callback that records what a `Trainer` logs and saves in a registry.

    Each time the Trainer saves, it stores the weights, the optimizer, the scheduler, the random
    generators, the config and tokenizer files, and any PEFT adapters. The Trainer still writes its
    own folders: set `save_total_limit=1` to keep them few. It works on one device and with DDP.

    Args:
        registry: The registry to save to.
        name: The run, as `"name"` or `"project/name"`. A taken one gets a number added, unless
            `resume` is set.
        project: The run's project, if `name` does not give one.
        config: The run's config. By default the Trainer's arguments, with the model's config
            under `model`.
        keep: The run's retention policy, applied after each save. With `load_best_model_at_end`,
            it gains a `best` rule for that metric.
        resume: Continue the run of that name, or start it. Pass the result of `restore` to `train`,
            which raises `ConflictError` if it would start again from step 0.
        signature: How to feed the model and read its output, for `tensorkeep eval`.
        stop_on: The signals, such as `[signal.SIGTERM]`, on which to save at the end of the step
            and return from `train`. The run is then `interrupted`.

    Attributes:
        run: The `Run`, on rank 0 while `train` runs; otherwise None.
        interrupted: Whether the last `train` was cut short by `stop_on`. All ranks agree.

    Raises:
        InvalidInputError: The name, `keep` or `stop_on` cannot be used. `train` raises it too,
            under FSDP, DeepSpeed or tensor parallelism.

    Example:
        callback = RegistryCallback(registry, "gpt", keep=tk.Keep(last=3), resume=True)
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback])
        trainer.train(resume_from_checkpoint=callback.restore(trainer))
    """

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
        stop_on: StopOn = None,
    ) -> None:
        self.run: Run | None = None
        self.interrupted = False
        self._stopping = Stopping(stop_on)
        self._saved_step: int | None = None
        self._options = RunOptions(
            registry, parse_run(name, project), config, keep, resume, signature
        )
        self._restored: Checkpoint | None = None

    def restore(self, trainer: Trainer, ref: str | Checkpoint | None = None) -> str | None:
        """Write a checkpoint as a folder that the Trainer can resume from. Every rank calls this.

        Args:
            trainer: The Trainer that will resume. Its model gets the checkpoint's weights.
            ref: A reference, to any run, or a `Checkpoint`. By default this run's latest, if the
                callback was given `resume=True`.

        Returns:
            The value for `train(resume_from_checkpoint=…)`: a folder under
            `output_dir/tensorkeep-restored`, or None if there is nothing to resume.

        Raises:
            NotFoundError: No checkpoint matches `ref`, or the one that `load_best_model_at_end`
                needs was removed.
            MismatchError: The checkpoint does not fit the model, has no optimizer state, or was
                not saved by this callback.
            InvalidInputError: The Trainer uses FSDP, DeepSpeed or tensor parallelism.
        """
        registry, args = self._options.registry, trainer.args
        _refuse_sharding(args, trainer.model)
        found = self._options.latest() if ref is None else registry.get(ref)
        self._restored = checkpoint = from_every_rank(found)[0]
        if checkpoint is None:
            return None
        folder = _restored_folder(args, checkpoint.step)
        with registry.lease(checkpoint):
            # The Trainer skips weights whose names do not match, so load here to check them all.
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
        model, options = kwargs["model"], self._options
        _refuse_sharding(args, model)
        if signal.SIGTERM in self._stopping.signals and vars(args).get("enable_jit_checkpoint"):
            raise InvalidInputError(
                "With enable_jit_checkpoint the Trainer answers SIGTERM itself, and what it saves "
                "then never reaches the registry. Turn that off: `stop_on` takes its place."
            )
        if self.run:  # The last `train` raised, and the Trainer has no hook for that.
            owned_run_of(self.run).close("failed")
        if not state.global_step and (latest := options.latest()):
            raise ConflictError(
                f"The Trainer is about to start from step 0, but {latest} is there to resume. Call "
                "trainer.train(resume_from_checkpoint=callback.restore(trainer))."
            )
        if self._restored and self._restored.step == state.global_step:
            again = partial(_reload_subclasses, kwargs["optimizer"])
            reading(backend_of(options.registry), self._restored.ref, again)
        self.interrupted, self._saved_step = False, None
        self._stopping.begin()
        if not state.is_world_process_zero:
            return
        config = args.to_dict()
        if hasattr(getattr(model, "config", None), "to_dict"):
            config["model"] = model.config.to_dict()
        options = replace(options, keep=_keeping_best(options.keep, args))
        self.run = options.start(config, self._stopping)
        if self._restored and self._restored.step == state.global_step:
            owned_run_of(self.run).resumed_from(self._restored)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.run:
            self.run.log(numbers_in(kwargs["logs"]), step=state.global_step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        ending = control.should_training_stop or state.global_step >= state.max_steps
        if not ending and self._stopping.asked():
            self.interrupted = control.should_training_stop = True
            # An epoch's own save is better, since it has the metrics of the epoch's evaluation.
            if not (args.save_strategy == "epoch" and _at_epoch_end(state)):
                control.should_save = True

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """The Trainer also ends an epoch that was cut short, and would evaluate and save again."""
        if self.interrupted:
            control.should_evaluate = control.should_evaluate and _at_epoch_end(state)
            # With save_strategy="best", an evaluation may have called off the step's save.
            control.should_save = self._saved_step != state.global_step

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        step = self._saved_step = state.global_step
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
            "files": {name: read_file(folder / name) for name in _kept_names(folder)},
        }
        logged = (entry for entry in state.log_history if entry.get("step") == step)
        metrics = {name: entry[name] for entry in logged for name in entry if name != "step"}
        self.run.save(saved, step=step, metrics=numbers_in(metrics))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        run, self.run = self.run, None
        try:
            if run:
                run.close("interrupted" if self.interrupted else "finished")
        finally:
            self._stopping.end()
        from_every_rank(None)  # So that every rank finds the last checkpoint.
        if self._restored and args.should_save:
            folder = _restored_folder(args, self._restored.step)
            if str(folder) != state.best_model_checkpoint:
                shutil.rmtree(folder, ignore_errors=True)
        self._restored = None


def _at_epoch_end(state: TrainerState) -> bool:
    return float(state.epoch or 0).is_integer()


def _reload_subclasses(optimizer: Any, stored: StoredCheckpoint) -> None:
    """Load optimizer state that holds tensor subclasses, such as torchao's, a second time.

    `restore` ran before the optimizer existed, so its file has only the parts of such tensors.
    """
    node = dict(tree.children(stored.manifest.tree))["optimizer"]
    if any(is_subclass(each) for _, each in walk(node)):
        plan = Restore(stored, {"optimizer": optimizer})
        plan.apply(plan.read())


def _refuse_sharding(args: TrainingArguments, model: Any) -> None:
    if args.fsdp or args.deepspeed or any(map(is_dtensor, model.parameters() if model else ())):
        raise InvalidInputError(
            "RegistryCallback supports a single device and DDP, not FSDP, DeepSpeed or tensor "
            "parallelism. Leave it out, and `tensorkeep import` the Trainer's folders."
        )


def _keeping_best(keep: Keep | None, args: TrainingArguments) -> Keep | None:
    """Add a rule that keeps what `load_best_model_at_end` loads, for resuming on another host."""
    if keep is None or not args.load_best_model_at_end:
        return keep
    metric = f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"
    direction = "max" if args.greater_is_better else "min"
    return replace(keep, best=[*map(str, rankings(keep)), f"{metric}:{direction}"])


def _unpickled(folder: Path, *names: str) -> dict[str, Any]:
    key = np.zeros(1, np.uint32)  # The state of NumPy's generator holds such an array.
    allowed: list[Any] = [key.__reduce__()[0], np.ndarray, np.dtype, type(key.dtype)]
    with torch.serialization.safe_globals(allowed):
        return {
            name: torch.load(folder / name, map_location="cpu", weights_only=True)
            for name in names
            if (folder / name).is_file()
        }


def _kept_names(folder: Path) -> list[str]:
    """The config and tokenizer files, and PEFT's adapters, which only PEFT can tell from a base."""
    own = (path.name for path in folder.iterdir() if path.is_file())
    small = (name for name in own if not name.endswith(_NOT_COPIED))
    return sorted({*small, *adapter_files(folder, ""), *adapter_files(folder, "*/")})


def _restored_folder(args: TrainingArguments, step: int) -> Path:
    return Path(args.output_dir or "", _RESTORED, f"checkpoint-{step}")


def _entries(registry: Registry, checkpoint: Checkpoint, *keys: str) -> list[Any]:
    """Load these top-level entries of a checkpoint that `RegistryCallback` saved."""

    def load(stored: StoredCheckpoint) -> list[Any]:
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

    return reading(backend_of(registry), checkpoint.ref, load)


def _write_for_resuming(
    registry: Registry, checkpoint: Checkpoint, args: TrainingArguments
) -> None:
    files, values, optimizer = _entries(registry, checkpoint, "files", "values", "optimizer")
    folder = _restored_folder(args, checkpoint.step)
    state = json.loads(bytes(files[TRAINER_STATE]))
    if args.load_best_model_at_end and (step := _best_step(state)):
        best = _restored_folder(args, step)
        state["best_model_checkpoint"] = str(best)
        if best != folder:
            _write_best(registry, _best_before(registry, checkpoint, step), best)
    write_files(files | {TRAINER_STATE: json.dumps(state).encode()}, folder)
    # Beside an adapter too: the Trainer prefers this file, and an adapter may lack trained weights.
    registry.export(checkpoint, folder / WEIGHTS, key="model")
    with explained("write", folder):
        for name, value in (values | {_OPTIMIZER: optimizer}).items():
            torch.save(value, inside(folder, name))


def _best_step(state: dict[str, Any]) -> int | None:
    """Older releases of Transformers note only the best checkpoint's folder."""
    number = str(state.get("best_model_checkpoint")).rpartition("-")[2]
    return state.get("best_global_step") or (int(number) if number.isdecimal() else None)


def _write_best(registry: Registry, checkpoint: Checkpoint, folder: Path) -> None:
    """`load_best_model_at_end` loads only the adapter of a PEFT model."""
    (files,) = _entries(registry, checkpoint, "files")
    write_files(files, folder)
    if ADAPTER_WEIGHTS not in files:
        registry.export(checkpoint, folder / WEIGHTS, key="model")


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
    """Write a checkpoint's weights, config and tokenizer as a folder for `from_pretrained`.

    It takes what `RegistryCallback` saved, and imported folders of the Trainer or of
    `save_pretrained`. Of a PEFT model it writes the adapter, without the base. If there are
    several, each but `default` gets a subfolder of its name.

    Args:
        registry: The registry that holds the checkpoint.
        ref: A reference such as `"gpt@best"`, or a `Checkpoint`.
        folder: Where to write. It is created if need be, and files of the same names are replaced.

    Returns:
        The folder.

    Raises:
        NotFoundError: No checkpoint matches.
        MismatchError: It has no Transformers config or adapter to write.
        CorruptError: It is damaged.

    Example:
        folder = export_pretrained(registry, "gpt@latest", "exported")
        model = AutoModelForCausalLM.from_pretrained(folder)
    """
    with registry.lease(ref) as checkpoint:
        files, weights = reading(backend_of(registry), checkpoint.ref, pretrained_files)
        write_files(files, Path(folder))
        if weights:
            registry.export(checkpoint, Path(folder, weights), key="model")
    return Path(folder)
