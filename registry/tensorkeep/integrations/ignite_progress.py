"""What a checkpoint holds beside the user's state, so that an Ignite engine goes on exactly."""

from collections.abc import Iterator, Mapping
from typing import Any

from ignite.engine import Engine
from torch import Tensor
from torch.optim import Optimizer

from tensorkeep.api.run import Run
from tensorkeep.errors import MismatchError
from tensorkeep.integrations import generators
from tensorkeep.integrations.frameworks import numbers_in
from tensorkeep.integrations.ignite_batches import Pass
from tensorkeep.records import Checkpoint
from tensorkeep.weights.stateful import RandomState

KEY = "ignite"
"""The checkpoint's entry for all of this."""


class Progress:
    """Follows a trainer, gives the whole state to save, and restores it in two parts."""

    def __init__(self, trainer: Engine, evaluators: Mapping[str, Engine], state: Any) -> None:
        self.batches = Pass(trainer)
        self.done = 0
        """The iterations that this epoch has had; 0 once it has ended."""
        self._trainer, self._evaluators, self._state = trainer, evaluators, state
        self._stepped: set[int] = set()
        self._resuming: tuple[Checkpoint, dict[str, Any]] | None = None

    def before_iteration(self) -> None:
        self.done += 1
        self._stepped.clear()

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepped.add(id(optimizer.param_groups))  # Which a wrapper of it shares.

    def state(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        restores_itself = any(each is state.dataloader for each in self._state.values())
        position = None if restores_itself else self.batches.position()
        scaler = getattr(trainer, "scaler", None)
        own = {
            "iteration": state.iteration,
            "epoch": state.epoch - bool(self.done),
            "epoch_length": state.epoch_length,
            "done": self.done,
            "position": position,
            "trainer": _attributes(trainer),
            "evaluators": {name: _attributes(each) for name, each in self._evaluators.items()},
            "scaler": scaler.state_dict() if scaler else {},
            "gradients": {key: self._gradients(each) for key, each in self._optimizers()},
            "generators": generators.held_states(self._loaders()),
            "random": RandomState(),
        }
        return self._given() | {KEY: own}

    def begin(self, run: Run, resume: bool, ref: str | Checkpoint | None) -> Checkpoint | None:
        """Restore the counters. The rest too, unless the handlers of an epoch's start are due."""
        self._resuming = None
        found: dict[str, Any] = {KEY: None}
        try:
            checkpoint = run.restore(found, ref) if resume or ref else None
        except MismatchError as error:
            raise MismatchError(
                f"{ref or run.name} was not saved by RegistryHandler, so the engine cannot go on "
                "from it. `load_into` gives a model its weights, for a run of another name."
            ) from error
        if checkpoint is None:
            return None
        saved, state = found[KEY], self._trainer.state
        length = saved["epoch_length"]
        if length and state.epoch_length and length != state.epoch_length:
            raise MismatchError(
                f"An epoch had {length} iterations when {checkpoint} was saved, and has "
                f"{state.epoch_length} now. Resume with the same data, batch size and number of "
                "ranks; or give a model its weights with `load_into`, for a run of another name."
            )
        state.iteration, state.epoch = saved["iteration"], saved["epoch"]
        state.epoch_length = state.epoch_length or length
        self._resuming = checkpoint, saved
        if not saved["done"]:
            self._restore(run, checkpoint, saved)
        elif self._trainer._is_done(state):  # As with `max_iters`: its epoch will not start again.
            state.epoch += 1
            self._restore(run, checkpoint, saved)
        return checkpoint

    def before_epoch(self, run: Run) -> None:
        """Ignite starts a half-done epoch again, so a scheduler there has just stepped twice."""
        trainer, state = self._trainer, self._trainer.state
        resuming, self._resuming = self._resuming, None
        if resuming:
            checkpoint, saved = resuming
            if saved["done"]:
                self._restore(run, checkpoint, saved)
            if saved["position"] and trainer._dataloader_iter is None:
                self.batches.replay(saved["position"])
            trainer._init_iter = saved["done"]
        if trainer._init_iter is None and trainer._dataloader_iter is None and state.epoch_length:
            self.done = state.iteration % state.epoch_length  # Where Ignite itself will begin.
        else:
            self.done = trainer._init_iter or 0

    def _restore(self, run: Run, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        given = self._given()
        whole = given | {KEY: {"random": RandomState()}}
        run.restore(whole, checkpoint)
        for key, before in given.items():
            if whole[key] is not before:
                self._state[key] = whole[key]
        vars(self._trainer.state).update(saved["trainer"])
        for name, evaluator in self._evaluators.items():
            vars(evaluator.state).update(saved["evaluators"].get(name, {}))
        if saved["scaler"] and (scaler := getattr(self._trainer, "scaler", None)):
            scaler.load_state_dict(saved["scaler"])
        for key, optimizer in self._optimizers():
            gradients = saved["gradients"].get(key, ())
            for parameter, gradient in zip(_parameters(optimizer), gradients, strict=False):
                parameter.grad = None if gradient is None else gradient.to(parameter)
        generators.load_held(self._loaders(), saved["generators"])

    def _given(self) -> dict[str, Any]:
        """Without the engines, whose `load_state_dict` would bring back the old `max_epochs`."""
        engines = {*map(id, (self._trainer, *self._evaluators.values()))}
        return {key: each for key, each in self._state.items() if id(each) not in engines}

    def _loaders(self) -> list[Any]:
        """Only MONAI's evaluators know their loaders before they run."""
        others = [getattr(each, "data_loader", None) for each in self._evaluators.values()]
        return [self._trainer.state.dataloader, *others]

    def _optimizers(self) -> Iterator[tuple[str, Optimizer]]:
        return ((key, each) for key, each in self._state.items() if isinstance(each, Optimizer))

    def _gradients(self, optimizer: Optimizer) -> list[Tensor | None]:
        """Those that are still being accumulated."""
        if id(optimizer.param_groups) in self._stepped:
            return []
        return [parameter.grad for parameter in _parameters(optimizer)]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _attributes(engine: Engine) -> dict[str, Any]:
    """The part of `engine.state` that handlers carry from one epoch to the next."""
    state = vars(engine.state)
    numbers = numbers_in(state["metrics"])
    kept = {key: state.get(key) for key in (*engine.state_dict_user_keys, "seed")}
    if "best_metric_epoch" in state:  # MONAI's engines.
        kept["best_metric_epoch"] = state["best_metric_epoch"]
        kept["best_metric"] = float(state["best_metric"])
    return kept | {"metrics": {name: numbers[name] for name in state["metrics"] if name in numbers}}
