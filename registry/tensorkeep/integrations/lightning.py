"""A Lightning callback that sends metrics, hyperparameters and checkpoints to a registry."""

import signal
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from tensorkeep import configs
from tensorkeep.api.registry import Registry, backend_of
from tensorkeep.api.run import Run, owned_run_of
from tensorkeep.backend.reads import reading
from tensorkeep.errors import InvalidInputError, MismatchError
from tensorkeep.integrations.frameworks import RunOptions, Stopping, from_every_rank, numbers_in
from tensorkeep.integrations.lightning_loops import EpochReplay, unwrap, wrap_once
from tensorkeep.integrations.lightning_packages import (
    OLDEST,
    CheckpointIO,
    LightningModule,
    Logger,
    ModelCheckpoint,
    Trainer,
    members,
)
from tensorkeep.records import Checkpoint
from tensorkeep.refs import DEFAULT_PROJECT, parse_run
from tensorkeep.retention.policy import Keep
from tensorkeep.signals import Until
from tensorkeep.training.stop_request import StopOn
from tensorkeep.weights.load.new_state import load_state
from tensorkeep.weights.load.retype import Retyper, state_of
from tensorkeep.weights.save.capture import capture
from tensorkeep.weights.signature import Signature
from tensorkeep.weights.stateful import RandomState
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

__all__ = ["RegistryCheckpoint"]

_REGISTRY_PATH = "<tensorkeep>"
"""The path that the callback saves to, by which `_RegistryIO` tells its saves from files."""
_RANDOM = "random_states"
_EPOCH_START = "epoch_start_random_states"


class RegistryCheckpoint(ModelCheckpoint):
    """A Lightning callback that saves to a registry, in place of `ModelCheckpoint`.

    It saves in the background on `ModelCheckpoint`'s schedule, by default after each epoch, and
    records what `self.log` sends to loggers. `ckpt_path` in `fit`, `validate` and `test` then takes
    references such as `"detector@1200"`. It works on one device and with DDP, and with the Trainer
    of `lightning.pytorch` or of `pytorch_lightning`.

    Args:
        registry: The registry to save to.
        name: The run, as `"name"` or `"project/name"`. A taken one gets a number added, unless
            `resume` is set.
        project: The run's project, if `name` does not give one.
        config: The run's config. By default the hyperparameters of the module and the data module.
        keep: The run's retention policy, applied after each save.
        resume: Make `fit` continue from the run's latest checkpoint, if it has one.
        signature: How to feed the model and read its output, for `tensorkeep eval`.
        stop_on: The signals, such as `[signal.SIGTERM]`, on which to save at the end of the step
            and return from `fit`. The run is then `interrupted`.
        every_n_train_steps: Save each time this many training steps have passed.
        every_n_epochs: Save each time this many epochs have passed.
        train_time_interval: Save each time this much time has passed. Give at most one of these
            three.

    Attributes:
        run: The `Run`, on rank 0 while `fit` runs; otherwise None.
        interrupted: Whether the last `fit` was cut short by `stop_on`. All ranks agree.

    Raises:
        InvalidInputError: The name, `keep` or `stop_on` cannot be used. `fit` raises it too, for a
            strategy that writes checkpoints in its own way, such as FSDP or DeepSpeed.

    Example:
        keep = tk.Keep(last=3, best="val_loss:min")
        callback = RegistryCheckpoint(registry, "detector", keep=keep, resume=True)
        lightning.Trainer(max_epochs=2, callbacks=[callback]).fit(module)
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
        every_n_train_steps: int | None = None,
        every_n_epochs: int | None = None,
        train_time_interval: timedelta | None = None,
    ) -> None:
        super().__init__(
            every_n_train_steps=every_n_train_steps,
            every_n_epochs=every_n_epochs,
            train_time_interval=train_time_interval,
        )
        self.run: Run | None = None
        self.interrupted = False
        self._stopping = Stopping(stop_on)
        self._step_before_batch = 0
        self._options = RunOptions(
            registry, parse_run(name, project), config, keep, resume, signature
        )
        self._saved: Future[Checkpoint] | None = None
        self._evaluated: Checkpoint | None = None
        self._random: dict[str, Any] | None = None
        self._epoch_start: dict[str, Any] | None = None
        self._replay = EpochReplay()
        self._redraw = False  # Whether the first epoch's batches must be drawn again.
        self._before_validation: dict[str, Any] = {}
        self._validation_metrics: set[str] = set()
        self._validated_at: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if not isinstance(trainer, members("Trainer")):
            raise InvalidInputError(
                f"RegistryCheckpoint needs the Trainer of Lightning {OLDEST} or later. Upgrade the "
                "package that it is from, `lightning` or `pytorch-lightning`."
            )
        if any(
            getattr(type(strategy), name) not in members(f"strategies.Strategy.{name}")
            for name in ("save_checkpoint", "load_checkpoint")
        ):
            raise InvalidInputError(
                f"{type(strategy).__name__} writes checkpoints in its own way, past this callback. "
                "Use a single device or DDP; or keep ModelCheckpoint, and `tensorkeep import` its "
                "files."
            )
        files = strategy.checkpoint_io
        files = files.files if isinstance(files, _RegistryIO) else files
        strategy.checkpoint_io = _RegistryIO(files, self._store, partial(self._load, trainer))
        self._evaluated = self._random = None
        unwrap(trainer)
        if stage == "fit" and not trainer.fast_dev_run:
            self._start(trainer, pl_module)
            resume = partial(self._resume, trainer)
            wrap_once(trainer._checkpoint_connector, "_restore_modules_and_callbacks", resume)
            wrap_once(trainer._signal_connector, "register_signal_handlers", self._keep_handlers)
            self._replay.before_fit(trainer)

    def _start(self, trainer: Trainer, module: LightningModule) -> None:
        others = [each for each in trainer.loggers if not isinstance(each, _Logger)]
        trainer.loggers = [*others, _Logger(self, self._options, trainer)]
        target, self.interrupted = self._options.target, False
        self._stopping.begin()
        if trainer.is_global_zero:
            config = {
                **getattr(getattr(trainer, "datamodule", None), "hparams", {}),
                **module.hparams,
            }
            self.run = self._options.start(config, self._stopping, _mlflow_run(others))
            target = replace(target, run=self.run.name)
        # A later `fit` continues this run, whatever name it got.
        self._options.target, self._options.resume = trainer.strategy.broadcast(target), True

    def _resume(
        self, trainer: Trainer, restore: Callable[..., None], path: Any, *args: Any, **options: Any
    ) -> None:
        """Wraps Lightning's loading of `ckpt_path`, since `on_fit_start` is too late to set it."""
        if not path and not trainer.global_step:
            latest = trainer.strategy.broadcast(self._options.latest())
            path = latest.ref if latest else None
        restore(path, *args, **options)

    def _keep_handlers(self, register: Callable[[], None]) -> None:
        """Lightning's own handler of SIGTERM would end the training with no save."""
        ours = {number: signal.getsignal(number) for number in self._stopping.signals}
        register()
        for number, handler in ours.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        raise InvalidInputError(
            'ckpt_path="last" looks for a file, and starts from scratch when there is none. Leave '
            "it out and give RegistryCheckpoint resume=True, or pass a reference such as "
            f"'{self._options.target}@latest'."
        )

    @property
    def best_model_path(self) -> str:
        """The reference that `ckpt_path="best"` loads, such as `"default/detector@best"`."""
        return f"{self._options.target}@best"

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """Lightning passes this from spawned ranks to their parent, which so learns the name."""
        if path.endswith("@best"):
            self._options.target = parse_run(path.removesuffix("@best"))
            self._options.resume = True

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def _load(self, trainer: Trainer, ref: str) -> dict[str, Any]:
        registry = self._options.registry
        with registry.lease(ref) as named:
            checkpoint = trainer.strategy.broadcast(named)
            if trainer.state.fn == "fit" and checkpoint.slimmed:
                raise MismatchError(
                    f"Cannot resume from {checkpoint}: it was slimmed, and has no optimizer state "
                    "any more. Resume from a later checkpoint, or `undelete` this one."
                )
            stored, state = reading(
                backend_of(registry), checkpoint.ref, lambda s: (s, load_state(s)), Until.WAIT
            )
            trainer.strategy.barrier()
        if not (isinstance(state, dict) and "pytorch-lightning_version" in state):
            raise MismatchError(
                f"{checkpoint} was not saved by Lightning. `load_into` gives a module its weights."
            )
        ranks = dict(enumerate(state.pop(_RANDOM, [])))
        epoch_starts = dict(enumerate(state.pop(_EPOCH_START, [])))
        retyper = Retyper(stored)
        _retype_weights_and_callbacks(retyper, stored, state, trainer)
        if trainer.state.fn == "fit":
            wrap_once(
                trainer._checkpoint_connector,
                "restore_training_state",
                partial(_retype_optimizers, retyper, state, trainer),
            )
            self._random = ranks.get(trainer.global_rank)
            self._epoch_start = epoch_starts.get(trainer.global_rank)
            self._last_global_step_saved = state["global_step"]
            if self.run:
                owned_run_of(self.run).resumed_from(checkpoint)
        else:
            self._evaluated = checkpoint
        return state

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._redraw = self._random is not None and not trainer.fit_loop.restarted_mid_epoch
        if self._random is not None:
            RandomState().load_state_dict(self._random)
            self._replay.resume(trainer, self._epoch_start, self._random)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = trainer.fit_loop
        if self._redraw and loop._data_fetcher and (loop.is_resuming or loop.epoch_loop.restarting):
            # Lightning would keep the iterator that it made before the generators were restored
            # and the sampler was told the epoch.
            self._replay.before_iter()
            iter(loop._data_fetcher)
        self._redraw = False
        if self._stopping.signals:
            self._replay.before_epoch(trainer)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, *args, **kwargs)
        # Accumulated gradients are not saved, so only a batch that stepped will do.
        if trainer.global_step != self._step_before_batch and self._stopping.asked():
            wrap_once(trainer.fit_loop.epoch_loop, "advance", partial(self._stop, trainer))

    def _stop(self, trainer: Trainer, *_: Any) -> NoReturn:
        """Takes the place of the next batch, when the last one's hooks and validation are done.

        `trainer.should_stop` would not do: it yields to `min_epochs`, and first validates and ends
        the epoch as if that were whole.
        """

        def leave(*_: Any) -> NoReturn:
            raise StopIteration

        self._save_topk_checkpoint(trainer, self._monitor_candidates(trainer))
        self.interrupted = True
        wrap_once(trainer.fit_loop, "on_advance_end", leave)
        leave()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        before = self._before_validation
        new = {k: v for k, v in trainer.callback_metrics.items() if v is not before.get(k)}
        if trainer.state.fn != "fit":
            self._record(trainer, self._evaluated, new)
        elif not trainer.sanity_checking:
            self._validation_metrics |= new.keys()
            self._validated_at = trainer.global_step
            if self._saved and self._last_global_step_saved == trainer.global_step:
                self._record(trainer, self._saved.result(), new)
        super().on_validation_end(trainer, pl_module)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._record(trainer, self._evaluated, trainer.callback_metrics)

    def _record(self, trainer: Trainer, to: Checkpoint | None, metrics: Mapping[str, Any]) -> None:
        if to and trainer.is_global_zero and (numbers := numbers_in(metrics)):
            self._options.registry.record(to, numbers)

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        # Metrics from a validation at an earlier step describe other weights, so leave them out.
        stale = set() if self._validated_at == trainer.global_step else self._validation_metrics
        metrics = {k: v for k, v in monitor_candidates.items() if k not in {*stale, "step"}}
        random: dict[str, Any] = {_RANDOM: from_every_rank(RandomState().state_dict())}
        if self._stopping.signals:
            random[_EPOCH_START] = from_every_rank(self._replay.state(trainer))
        extras = numbers_in(metrics), random
        self._last_global_step_saved = trainer.global_step
        trainer.save_checkpoint(
            _REGISTRY_PATH, weights_only=False, storage_options=(*extras, trainer.optimizers)
        )

    def _store(
        self,
        checkpoint: dict[str, Any],
        metrics: dict[str, float],
        random: dict[str, Any],
        optimizers: list[Any],
    ) -> None:
        assert self.run is not None
        state = checkpoint | random
        if len(states := state.get("optimizer_states", ())) == len(optimizers):
            state["optimizer_states"] = [*map(_OptimizerState, optimizers, states)]
        for key in state.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
            state[key] = {name: _storable(value) for name, value in state[key].items()}
            state.pop(key.replace("hyper_parameters", "hparams_type"), None)
        self._saved = self.run.save(state, step=state["global_step"], metrics=metrics)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # Lightning raises this on a SIGTERM that is not in `stop_on`. It ends a run as Ctrl-C does.
        terminated = isinstance(exception, members("utilities.exceptions.SIGTERMException"))
        self._close(trainer, KeyboardInterrupt() if terminated else exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer, None)
        trainer.strategy.barrier()  # So that every rank finds the last checkpoint.

    def _close(self, trainer: Trainer, error: BaseException | None) -> None:
        unwrap(trainer)
        run, self.run, self._saved = self.run, None, None
        try:
            if run and error:
                run.__exit__(None, error, None)
            elif run:
                run.close("interrupted" if self.interrupted else "finished")
        finally:
            self._stopping.end()


@dataclass
class _OptimizerState:
    """An optimizer's state beside the optimizer, so that the save notes which weights it trains."""

    optimizer: Any
    state: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.state


def _retype_weights_and_callbacks(
    retyper: Retyper, stored: StoredCheckpoint, state: dict[str, Any], trainer: Trainer
) -> None:
    """Give the loaded plain values in `state` the types that the live objects use."""
    module, weights = trainer.lightning_module, state.get("state_dict", {})
    own = module.state_dict()
    retyper.sources.add_by_path({"state_dict": own}, stored.manifest.tree)
    for key, value in weights.items():
        if key in own and not isinstance(value, Tensor):
            weights[key] = retyper.like(value, own[key], ("state_dict", key), module)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if (key := callback.state_key) in (saved := state.get("callbacks", {})):
            saved[key] = retyper.like(
                saved[key], callback.state_dict(), ("callbacks", key), callback
            )
    retyper.run_all()


def _retype_optimizers(
    retyper: Retyper, state: dict[str, Any], trainer: Trainer, restore: Callable[[], None]
) -> None:
    """Retype the states of optimizers and schedulers, which Lightning makes after it loads."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    for key, owners in (("optimizer_states", trainer.optimizers), ("lr_schedulers", schedulers)):
        for at, (saved, owner) in enumerate(zip(state.get(key, ()), owners, strict=False)):
            state[key][at] = retyper.like(saved, state_of(owner), (key, at), owner)
    retyper.run_all()
    restore()
    retyper.finish()


def _storable(value: Any) -> Any:
    """A hyperparameter that needs pickle, such as a class, is kept as its name."""
    try:
        capture(value)
    except InvalidInputError:
        return configs.plain({"value": value})["value"]
    return value


def _mlflow_run(loggers: list[Any]) -> tuple[str, str] | None:
    """The tracking URI and run id of the user's `MLFlowLogger`, for the run to be mirrored to."""
    kinds = members("loggers.MLFlowLogger")
    for logger in loggers:
        if isinstance(logger, kinds) and logger._tracking_uri and logger.run_id:
            return logger._tracking_uri, logger.run_id
    return None


class _RegistryIO(CheckpointIO):
    """Sends the callback's saves and references to the registry, and file paths to `files`."""

    def __init__(
        self, files: CheckpointIO, store: Callable[..., None], load: Callable[[str], dict[str, Any]]
    ) -> None:
        self.files, self._store, self._load = files, store, load

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if path == _REGISTRY_PATH:
            self._store(checkpoint, *storage_options)
        else:
            self.files.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if isinstance(path, Checkpoint):
            return self._load(path.ref)
        if isinstance(path, str) and not (
            "://" in path or path.endswith(".ckpt") or Path(path).is_file()
        ):
            return self._load(path)
        return self.files.load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, path: str | Path) -> None:
        self.files.remove_checkpoint(path)

    def teardown(self) -> None:
        self.files.teardown()


class _Logger(Logger):
    """Passes what Lightning logs to the callback's run."""

    def __init__(self, callback: RegistryCheckpoint, options: RunOptions, trainer: Trainer) -> None:
        super().__init__()
        self._callback, self._options, self._trainer = callback, options, trainer

    @property
    def name(self) -> str:
        return self._options.target.run or ""

    @property
    def version(self) -> str:
        return ""  # The progress bar would show the last four letters of a name.

    @property
    def save_dir(self) -> str:
        return self._trainer.default_root_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        # Lightning's `step` is one behind `global_step`, by which checkpoints are numbered.
        if run := self._callback.run:
            run.log(numbers_in(metrics), step=self._trainer.global_step)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the hyperparameters became the config when the run started."""
