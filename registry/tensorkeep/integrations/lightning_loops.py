"""Reaching into Lightning's loops where it has no hook, and resuming them within an epoch."""

import warnings
from collections.abc import Callable
from typing import Any

from tensorkeep.integrations.lightning_packages import Trainer, members
from tensorkeep.weights.stateful import RandomState

_random = RandomState()


def wrap_once(owner: object, name: str, wrapper: Callable[..., None]) -> None:
    """Wrap the next call of a method. The wrapper gets the method, and then the arguments."""

    def call(*args: Any, **options: Any) -> None:
        delattr(owner, name)
        wrapper(getattr(owner, name), *args, **options)

    setattr(owner, name, call)


def unwrap(trainer: Trainer) -> None:
    """Remove the wrappers of `wrap_once` that were never called."""
    loop = trainer.fit_loop
    for owner, names in (
        (
            trainer._checkpoint_connector,
            ["_restore_modules_and_callbacks", "restore_training_state"],
        ),
        (trainer._signal_connector, ["register_signal_handlers"]),
        (loop, ["_load_combined_loader_states", "on_advance_end"]),
        (loop.epoch_loop, ["reset", "on_run_start", "advance"]),
    ):
        for name in names:
            vars(owner).pop(name, None)


class EpochReplay:
    """Lets a training resume within an epoch, with the batches that it had still to see.

    Lightning would start the loader again, and so repeat the epoch's first batches in place of its
    last. A loader takes its order and its workers' seeds from the global generators, when its
    iterator is made or at the first batch. With the generators of those two moments, it can be
    brought to where it was.
    """

    def __init__(self) -> None:
        self._iterator: dict[str, Any] = {}
        self._start: dict[str, Any] | None = None

    def state(self, trainer: Trainer) -> dict[str, Any] | None:
        """What a checkpoint of this moment needs for `resume`."""
        return None if trainer.is_last_batch else self._start

    def before_fit(self, trainer: Trainer) -> None:
        """The first epoch's iterator is made straight after this method, before any hook."""

        def note(load: Callable[[], None]) -> None:
            load()
            self.before_iter(new_workers=True)

        self._iterator, self._start = {}, None
        wrap_once(trainer.fit_loop, "_load_combined_loader_states", note)

    def before_iter(self, new_workers: bool = False) -> None:
        self._iterator = {"iter": _random.state_dict(), "new_workers": new_workers}

    def before_epoch(self, trainer: Trainer) -> None:
        if _can_replay(trainer):
            wrap_once(trainer.fit_loop.epoch_loop, "on_run_start", self._note)

    def _note(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        before, iterator = _random.state_dict(), fetcher.combined_loader._iterator
        begin(fetcher)
        if fetcher.combined_loader._iterator is not iterator:
            self._iterator = {"iter": before, "new_workers": False}
        self._start = self._iterator | {"first": _random.state_dict()}

    def resume(self, trainer: Trainer, start: dict[str, Any] | None, now: dict[str, Any]) -> None:
        """`start` is the checkpoint's result of `state`, and `now` its generators."""
        loop = trainer.fit_loop
        if not (start and loop.restarted_mid_epoch and _can_replay(trainer)):
            return

        def reset_quietly(reset: Callable[[], None]) -> None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
                reset()

        def replay(begin: Callable[[Any], None], fetcher: Any) -> None:
            done = loop.epoch_loop.batch_progress.current.ready
            if start["new_workers"]:
                fetcher.teardown()  # Persistent workers draw a seed only when they start.
            _random.load_state_dict(start["iter"])
            iter(fetcher)
            _random.load_state_dict(start["first"])
            for _ in range(done):
                next(fetcher, None)
            _random.load_state_dict(now)
            fetcher.fetched -= done  # Lightning adds them.
            begin(fetcher)
            if loop.epoch_loop.restarted_on_last:
                # Nothing is half done. Lightning would skip the epoch's step of plateau schedulers.
                loop._restarting = loop.epoch_loop.restarting = False

        self._start = start
        wrap_once(loop.epoch_loop, "reset", reset_quietly)
        wrap_once(loop.epoch_loop, "on_run_start", replay)


def _can_replay(trainer: Trainer) -> bool:
    """Not a loader that restores itself, nor a module that draws its own batches."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    return isinstance(fetcher, members("loops.fetchers._PrefetchDataFetcher")) and not any(
        hasattr(loader, "load_state_dict") for loader in fetcher.combined_loader.flattened
    )
