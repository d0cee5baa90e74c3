"""A handler for Ignite's and MONAI's trainers that sends metrics and checkpoints to a registry."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from numbers import Integral, Real
from typing import Any, Literal

from ignite.engine import Engine, Events, State
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorkeep.api.registry import Registry
from tensorkeep.api.run import Run
from tensorkeep.errors import InvalidInputError
from tensorkeep.integrations.frameworks import numbers_in
from tensorkeep.integrations.ignite_progress import KEY, Progress
from tensorkeep.records import Checkpoint
from tensorkeep.refs import DEFAULT_PROJECT, parse_run
from tensorkeep.retention.policy import Keep, check_keep, only_samples
from tensorkeep.training.stop_request import StopOn, parse_signals
from tensorkeep.weights.signature import Signature

__all__ = ["RegistryHandler"]


class RegistryHandler:
    """Logs, saves and resumes the training of an Ignite `Engine`, or of one of MONAI's trainers.

    It saves in the background, by default after each epoch, and always after the last. It acts
    after the trainer's other handlers, in whatever order they were attached. Steps are the
    trainer's iterations. With a process group, every rank attaches one.

    Args:
        registry: The registry to save to.
        name: The run, as `"name"` or `"project/name"`; or None for the config's `run_id`. A taken
            one gets a number added, unless `resume` is set.
        state: A dict of what to save: the model, the optimizer, schedulers and the like. The
            engines' own state and the random generators are added to it.
        evaluator: The engine whose metrics are logged, and given to the checkpoints that it has
            scored. Or a dict of several, whose keys become prefixes, as in `val/dice`.
        project: The run's project, if `name` does not give one.
        config: The run's config.
        keep: The run's retention policy, applied after each save. If it has no `best`, it gets the
            key metric of a MONAI evaluator.
        resume: Make the trainer continue from the run's latest checkpoint, if it has one.
        restore_from: A reference, to any run, to continue from in place of the latest.
        signature: How to feed the model and read its output, for `tensorkeep eval`.
        stop_on: The signals, such as `[signal.SIGTERM]`, on which to save at the end of the
            iteration and end the trainer's `run`. The run is then `interrupted`.
        every_n_epochs: Save each time this many epochs have passed.
        every_n_iterations: Save each time this many iterations have passed.

    Attributes:
        run: The `Run`, on every rank while the trainer runs; otherwise None.
        name: The run's `"project/name"`, once the trainer has started; until then None.
        interrupted: Whether the last training was cut short by `stop_on`. All ranks agree.

    Raises:
        InvalidInputError: An argument cannot be used.
        MismatchError: The trainer's `run` raises this if the checkpoint to continue from does not
            fit `state` or the length of an epoch, or was not saved by this handler.

    Example:
        state = {"model": model, "optimizer": optimizer}
        handler = RegistryHandler(registry, "unet", state, evaluator=evaluator, resume=True)
        handler.attach(trainer)
        trainer.run(loader, max_epochs=10)
    """

    def __init__(
        self,
        registry: Registry,
        name: str | None,
        state: Mapping[str, Any],
        *,
        evaluator: Engine | Mapping[str, Engine] | None = None,
        project: str = DEFAULT_PROJECT,
        config: Any = None,
        keep: Keep | None = None,
        resume: bool = False,
        restore_from: str | Checkpoint | None = None,
        signature: Signature | None = None,
        stop_on: StopOn = None,
        every_n_epochs: int | None = None,
        every_n_iterations: int | None = None,
    ) -> None:
        if name is not None:
            parse_run(name, project)
        if not isinstance(state, Mapping) or KEY in state:
            raise InvalidInputError(
                '`state` is a dict such as {"model": model, "optimizer": optimizer}, without the '
                f"key {KEY!r}, which the handler uses itself."
            )
        self.run: Run | None = None
        self.name: str | None = None
        self.interrupted = False
        self._evaluators = _by_prefix(evaluator)
        self._start_run = partial(
            registry.start_run,
            project=project,
            config=config,
            keep=_keeping_best(keep, self._evaluators),
            signature=signature,
            stop_on=parse_signals(stop_on),
            distributed=True,
        )
        self._asked, self._state = (name, resume, restore_from), state
        self._iterations = _count("every_n_iterations", every_n_iterations)
        self._epochs = _count("every_n_epochs", every_n_epochs) or int(not self._iterations)
        self._trainer: Engine | None = None
        self._hooks = ExitStack()
        self._finished = self._started = self._due = False
        self._metrics: dict[str, Any] = {}
        """What is known of the weights as they are now."""

    def attach(self, engine: Engine) -> None:
        """Follow a trainer. MONAI calls this for each of its `train_handlers`.

        Args:
            engine: The engine that trains.

        Raises:
            InvalidInputError: It is an evaluator, or the handler has a trainer already.
        """
        kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(engine).__mro__}
        if engine in self._evaluators.values() or "monai.engines.evaluator.Evaluator" in kinds:
            raise InvalidInputError(
                "RegistryHandler is attached to the trainer, as in `train_handlers`. Give it the "
                "evaluator as `evaluator=`."
            )
        if self._trainer is not None:
            raise InvalidInputError("This RegistryHandler is attached already. Make another one.")
        self._trainer, self._progress = engine, Progress(engine, self._evaluators, self._state)
        # A handler of EXCEPTION_RAISED would not do: one before it may raise, or one after it may
        # let the training go on. These two are what `Engine.run` calls once its state is ready.
        for method in ("_internal_run", "_internal_run_legacy"):
            setattr(engine, method, partial(self._train, engine, getattr(engine, method)))

    def _train(self, trainer: Engine, train: Callable[[], State]) -> State:
        run = self.run or self._begin(trainer)
        try:
            result = train()
        except BaseException as error:
            trainer._internal_run_generator = None  # Or the next `run` would return at once.
            self._end()
            run.__exit__(None, error, None)
            raise
        if trainer.last_event_name != Events.INTERRUPT:  # That is a pause, until the next `run`.
            status: Literal["failed", "interrupted", "finished"] = "finished"
            if trainer.last_event_name == Events.EXCEPTION_RAISED:
                status = "failed"
            elif self.interrupted:
                status = "interrupted"
            self._end()
            run.close(status)
            self._finished = status == "finished"
        return result

    def _begin(self, trainer: Engine) -> Run:
        name, resume, ref = self._asked
        restore = resume
        if self.name and (trainer.state.iteration or not self._finished):
            # The same training goes on: as it stands, or from a checkpoint if it was cut short.
            name, resume, restore = self.name, True, not self._finished
            ref = None if self._started else ref
        run = self.run = self._start_run(name, resume=resume)
        self.name, self._metrics = f"{run.project}/{run.name}", {}
        self.interrupted = self._finished = self._started = self._due = False
        progress, hooks = self._progress, self._hooks
        # Added only now, so that they come after all others.
        events: list[tuple[Events, Callable[..., None], tuple[Any, ...]]] = [
            (Events.STARTED, self._resume, (run, restore, ref)),
            (Events.EPOCH_STARTED, progress.before_epoch, (run,)),
            (Events.GET_BATCH_STARTED, progress.batches.before_batch, ()),
            (Events.GET_BATCH_COMPLETED, progress.batches.after_batch, ()),
            (Events.ITERATION_STARTED, self._before_iteration, ()),
            (Events.ITERATION_COMPLETED, self._after_iteration, (run,)),
            (Events.EPOCH_COMPLETED, self._after_epoch, (run,)),
        ]
        for event, handler, arguments in events:
            hooks.enter_context(trainer.add_event_handler(event, handler, *arguments))
        for prefix, each in self._evaluators.items():
            scored = partial(self._after_evaluation, trainer, prefix, run)
            hooks.enter_context(each.add_event_handler(Events.COMPLETED, scored))
        hooks.enter_context(register_optimizer_step_post_hook(progress.after_step))
        return run

    def _end(self) -> None:
        self.run = None
        self._hooks.close()

    def _resume(self, trainer: Engine, run: Run, restore: bool, ref: Any) -> None:
        if not self._progress.begin(run, restore, ref):
            run.log(self._metrics, step=trainer.state.iteration)
        self._started = True

    def _before_iteration(self) -> None:
        self._metrics = {}
        self._progress.before_iteration()

    def _after_evaluation(self, trainer: Engine, prefix: str, run: Run, evaluator: Engine) -> None:
        metrics = _prefixed(prefix, numbers_in(evaluator.state.metrics))
        self._metrics |= metrics
        if self._started:  # Before that, it may have scored weights that a resume replaces.
            run.log(metrics, step=trainer.state.iteration)

    def _after_iteration(self, trainer: Engine, run: Run) -> None:
        state = trainer.state
        self._log(trainer, run, _losses(state.output))
        self._due |= bool(self._iterations) and state.iteration % self._iterations == 0
        ends_epoch = (
            self._progress.done == state.epoch_length or trainer.should_terminate_single_epoch
        )
        if trainer.should_terminate:  # Ignite then skips the handlers of the epoch's end.
            if ends_epoch:
                self._progress.done = 0
            if not _diverged(self._state, state.output):
                self._save_if_due(trainer, run, last=True)
        elif not ends_epoch:  # The last iteration waits for the epoch's validation and schedulers.
            limit = getattr(state, "max_iters", None)  # Older releases of Ignite have none.
            self._save_if_due(trainer, run, last=state.iteration == limit)

    def _after_epoch(self, trainer: Engine, run: Run) -> None:
        state, self._progress.done = trainer.state, 0
        self._log(trainer, run, numbers_in(state.metrics))
        self._due |= bool(self._epochs) and state.epoch % self._epochs == 0
        self._save_if_due(trainer, run, bool(trainer.should_terminate) or trainer._is_done(state))

    def _log(self, trainer: Engine, run: Run, metrics: Mapping[str, Any]) -> None:
        named = _prefixed("train", metrics)
        self._metrics |= named
        run.log(named, step=trainer.state.iteration)

    def _save_if_due(self, trainer: Engine, run: Run, last: bool) -> None:
        stop = not last and run.should_stop()
        if self._due or last or stop:
            self._due = False
            run.save(self._progress.state(), step=trainer.state.iteration, metrics=self._metrics)
        if stop:
            self.interrupted = True
            trainer.terminate()


def _count(name: str, value: int | None) -> int:
    if value is not None and (not isinstance(value, Integral) or value < 1):
        raise InvalidInputError(f"`{name}` must be a whole number of at least 1; got {value!r}.")
    return value or 0


def _by_prefix(evaluator: Any) -> dict[str, Engine]:
    if evaluator is None:
        return {}
    named = dict(evaluator) if isinstance(evaluator, Mapping) else {"": evaluator}
    if not all(isinstance(each, Engine) for each in named.values()):
        raise InvalidInputError(
            f"`evaluator` takes an Engine, or a dict of them by name; got {evaluator!r:.80}."
        )
    return named


def _prefixed(prefix: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}" if prefix else name: value for name, value in metrics.items()}


def _keeping_best(keep: Keep | None, evaluators: Mapping[str, Any]) -> Keep | None:
    """Add a rule for the first key metric, in the direction in which MONAI compares it."""
    check_keep(keep)
    if keep is None or keep.best or only_samples(keep):
        return keep
    for prefix, evaluator in evaluators.items():
        if key := getattr(evaluator.state, "key_metric_name", None):
            direction = "max" if evaluator.metric_cmp_fn(1.0, 0.0) else "min"
            name = f"{prefix}/{key}" if prefix else key
            return replace(keep, best=f"{name}:{direction}")
    return keep


def _diverged(state: Mapping[str, Any], output: Any) -> bool:
    """What TerminateOnNan leaves must not become the checkpoint that a resume starts from."""
    modules = [each for each in state.values() if isinstance(each, Module)]
    tensors = (each for module in modules for each in chain(module.parameters(), module.buffers()))
    losses = numbers_in(_losses(output)).values()
    return not all(map(math.isfinite, losses)) or any(each.isnan().any() for each in tensors)


def _losses(output: Any) -> dict[str, Any]:
    """The output if it is a number, or else its entries that are named as losses."""
    if isinstance(output, list) and output and isinstance(output[0], Mapping):
        output = output[0]  # MONAI makes a dict for each sample, and repeats the loss in each.
    entries = output if isinstance(output, Mapping) else {"loss": output}
    # MONAI's keys are Enums, whose `str` is their value.
    return {
        str(name): value
        for name, value in entries.items()
        if "loss" in str(name).lower()
        and (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1))
    }
