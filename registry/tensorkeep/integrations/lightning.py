"""A Lightning callback that sends metrics, hyperparameters and checkpoints to a registry."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, MLFlowLogger
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import Strategy

from tensorkeep import configs
from tensorkeep.api.registry import Registry
from tensorkeep.api.run import Run
from tensorkeep.errors import InvalidInputError, MismatchError
from tensorkeep.integrations.frameworks import WantedRun, from_every_rank, numbers_in
from tensorkeep.records import Checkpoint
from tensorkeep.refs import DEFAULT_PROJECT, parse_run
from tensorkeep.retention.policy import Keep
from tensorkeep.vault.sqlite_uris import anchored
from tensorkeep.weights.capture import capture
from tensorkeep.weights.signature import Signature
from tensorkeep.weights.stateful import RandomState

__all__ = ["RegistryCheckpoint"]

_OURS = "<tensorkeep>"
"""The path under which this callback's own saves reach its CheckpointIO."""
_RANDOM = "random_states"


class RegistryCheckpoint(ModelCheckpoint):
    """Takes the place of `ModelCheckpoint`, whose schedule it follows, and adds a logger.

    With `resume`, `fit` continues from the run's latest checkpoint. `ckpt_path` takes references.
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
        """On rank 0, while `fit` runs."""
        self._wanted = WantedRun(
            registry, parse_run(name, project), config, keep, resume, signature
        )
        self._saved: Future[Checkpoint] | None = None
        self._evaluated: Checkpoint | None = None
        self._random: dict[str, Any] | None = None
        self._redraw = False
        self._before_validation: dict[str, Any] = {}
        self._validation_metrics: set[str] = set()
        self._validated_at: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if any(
            getattr(type(strategy), name) is not getattr(Strategy, name)
            for name in ("save_checkpoint", "load_checkpoint")
        ):
            raise InvalidInputError(
                f"{type(strategy).__name__} writes checkpoints in its own way, past this callback. "
                "Use a single device or DDP; or keep ModelCheckpoint, and `tensorkeep import` its "
                "files."
            )
        files = strategy.checkpoint_io
        files = files.files if isinstance(files, _IO) else files
        strategy.checkpoint_io = _IO(files, self._store, partial(self._load, trainer))
        self._evaluated = self._random = None
        if stage == "fit" and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._start(trainer, pl_module)

    def _start(self, trainer: Trainer, module: LightningModule) -> None:
        others = [each for each in trainer.loggers if not isinstance(each, _Logger)]
        trainer.loggers = [*others, _Logger(self, trainer)]
        target = self._wanted.target
        if trainer.is_global_zero:
            config = {
                **getattr(getattr(trainer, "datamodule", None), "hparams", {}),
                **module.hparams,
            }
            self.run = self._wanted.start(config, _mlflow_run(others))
            target = replace(target, run=self.run.name)
        # A later `fit` continues this run, whatever name it got.
        self._wanted.target, self._wanted.resume = trainer.strategy.broadcast(target), True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path or trainer.global_step or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if latest := trainer.strategy.broadcast(self._wanted.latest()):
            # Lightning restores the loops and optimizers next, as for a `ckpt_path`.
            trainer._checkpoint_connector._restore_modules_and_callbacks(latest.ref)

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        raise InvalidInputError(
            'ckpt_path="last" looks for a file, and starts from scratch when there is none. Leave '
            "it out and give RegistryCheckpoint resume=True, or pass a reference such as "
            f"'{self._wanted.target}@latest'."
        )

    @property
    def best_model_path(self) -> str:
        """What ckpt_path="best" loads."""
        return f"{self._wanted.target}@best"

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """This is all that the parent of spawned ranks hears of the name that the run got."""
        if path.endswith("@best"):
            self._wanted.target, self._wanted.resume = parse_run(path.removesuffix("@best")), True

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def _load(self, trainer: Trainer, ref: str) -> dict[str, Any]:
        registry = self._wanted.registry
        with registry.lease(ref) as named:
            checkpoint = trainer.strategy.broadcast(named)
            if trainer.state.fn == "fit" and checkpoint.slimmed:
                raise MismatchError(
                    f"Cannot resume from {checkpoint}: it was slimmed, and has no optimizer state "
                    "any more. Resume from a later checkpoint, or `undelete` this one."
                )
            state = registry.load(checkpoint)
            trainer.strategy.barrier()
        if not (isinstance(state, dict) and "pytorch-lightning_version" in state):
            raise MismatchError(
                f"{checkpoint} was not saved by Lightning. `load_into` gives a module its weights."
            )
        ranks = dict(enumerate(state.pop(_RANDOM, [])))
        if trainer.state.fn == "fit":
            self._random = ranks.get(trainer.global_rank)
            self._last_global_step_saved = state["global_step"]
            if self.run:
                self.run._resumed_from(checkpoint)
        else:
            self._evaluated = checkpoint
        return state

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._redraw = self._random is not None
        if self._random is not None:
            RandomState().load_state_dict(self._random)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = trainer.fit_loop
        if self._redraw and loop._data_fetcher and (loop.is_resuming or loop.epoch_loop.restarting):
            # Lightning would keep the iterator that it made before the generators were restored
            # and the sampler was told the epoch.
            iter(loop._data_fetcher)
        self._redraw = False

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
            self._wanted.registry.record(to, numbers)

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        # The result of an earlier validation is not one of these weights.
        stale = set() if self._validated_at == trainer.global_step else self._validation_metrics
        metrics = {k: v for k, v in monitor_candidates.items() if k not in {*stale, "step"}}
        extras = numbers_in(metrics), from_every_rank(RandomState().state_dict())
        self._last_global_step_saved = trainer.global_step
        trainer.save_checkpoint(_OURS, weights_only=False, storage_options=extras)

    def _store(self, checkpoint: dict[str, Any], metrics: dict[str, float], random: Any) -> None:
        assert self.run is not None
        state = checkpoint | {_RANDOM: random}
        for key in state.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
            state[key] = {name: _storable(value) for name, value in state[key].items()}
            state.pop(key.replace("hyper_parameters", "hparams_type"), None)
        self._saved = self.run.save(state, step=state["global_step"], metrics=metrics)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(None)
        trainer.strategy.barrier()  # So that every rank finds the last checkpoint.

    def _close(self, error: BaseException | None) -> None:
        run, self.run, self._saved = self.run, None, None
        if run:
            run.__exit__(None, error, None)


def _storable(value: Any) -> Any:
    """A hyperparameter that needs pickle, such as a class, is kept as its name."""
    try:
        capture(value)
    except InvalidInputError:
        return configs.plain({"value": value})["value"]
    return value


def _mlflow_run(loggers: list[Logger]) -> tuple[str, str] | None:
    for logger in loggers:
        if isinstance(logger, MLFlowLogger) and logger._tracking_uri and logger.run_id:
            return anchored(logger._tracking_uri), logger.run_id
    return None


class _IO(CheckpointIO):
    """Files are left to the CheckpointIO that was there before."""

    def __init__(
        self, files: CheckpointIO, store: Callable[..., None], load: Callable[[str], dict[str, Any]]
    ) -> None:
        self.files, self._store, self._load = files, store, load

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if path == _OURS:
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
    def __init__(self, callback: RegistryCheckpoint, trainer: Trainer) -> None:
        super().__init__()
        self._callback, self._trainer = callback, trainer

    @property
    def name(self) -> str:
        return self._callback._wanted.target.run or ""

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
        """They became the config when the run started."""
