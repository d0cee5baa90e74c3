"""An Accelerate tracker that logs to a registry, and saves and loads the state there."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker

from tensorkeep.api.registry import Registry, backend_of
from tensorkeep.api.run import Run, owned_run_of
from tensorkeep.backend.reads import reading
from tensorkeep.distributed.ranks import Ranks
from tensorkeep.errors import InvalidInputError
from tensorkeep.formats.kept_files import read_file
from tensorkeep.integrations.accelerate_hooks import has_save_hooks, run_load_hooks, run_save_hooks
from tensorkeep.integrations.accelerate_state import (
    PROCESSES,
    check_usable,
    load_own_state,
    own_state,
    read_own_state,
    shared_state,
)
from tensorkeep.integrations.frameworks import RunOptions, Stopping, numbers_in
from tensorkeep.records import Checkpoint
from tensorkeep.refs import DEFAULT_PROJECT, parse_run
from tensorkeep.retention.policy import Keep
from tensorkeep.signals import Until, postponed
from tensorkeep.training.restore import restore
from tensorkeep.training.stop_request import StopOn, StopRequest
from tensorkeep.weights.signature import Signature

__all__ = ["RegistryTracker"]

_OUT_OF_TURN = (
    "RegistryTracker works between `init_trackers` and `end_training` of an Accelerator that was "
    "made with `log_with=tracker`."
)


class RegistryTracker(GeneralTracker):  # type: ignore[misc]
    """An Accelerate tracker that also takes the place of `save_state` and `load_state`.

    Every process makes one, and gives it to `Accelerator(log_with=…)`. The main process holds the
    run, from `init_trackers` to `end_training`. It saves on one device and with DDP.

    Args:
        registry: The registry to save to.
        name: The run, as `"name"` or `"project/name"`. A taken one gets a number added, unless
            `resume` is set. Accelerate does not pass on the name that `init_trackers` gets.
        project: The run's project, if `name` does not give one.
        config: The run's config. By default the one that `init_trackers` gets.
        keep: The run's retention policy, applied after each save.
        resume: Continue the run of that name, or start it. `load_state` then loads its latest.
        signature: How to feed the model and read its output, for `tensorkeep eval`.
        stop_on: The signals, such as `[signal.SIGTERM]`, that make `should_stop` true. They are
            caught from now on.

    Attributes:
        run: The `Run`, on the main process from its first use until `end_training`; else None.
        interrupted: Whether `should_stop` has said True. All processes agree.

    Raises:
        InvalidInputError: The name, `keep` or `stop_on` cannot be used.

    Example:
        tracker = RegistryTracker(registry, "detector", keep=tk.Keep(last=3), resume=True)
        accelerator = Accelerator(log_with=tracker)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        accelerator.init_trackers("detector", config)
        last = tracker.load_state(accelerator)
        for epoch in range(last.step + 1 if last else 0, 10):
            accelerator.log({"loss": train_epoch()}, step=epoch)
            tracker.save_state(accelerator, step=epoch)
        accelerator.end_training()
    """

    name = "tensorkeep"
    requires_logging_directory = False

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
        super().__init__()
        self.run: Run | None = None
        self.interrupted = False
        target = parse_run(name, project)
        self._options = RunOptions(registry, target, config, keep, resume, signature)
        self._stopping = Stopping(stop_on)
        self._ended, self._last_step = False, -1
        self._listen()  # Here, since Accelerate calls `start` on the main process only.

    def _listen(self) -> None:
        if self._stopping.signals and not self._stopping.request:
            self._stopping.request = StopRequest(self._stopping.signals)

    @cached_property
    def _ranks(self) -> Ranks:
        """Made at the first call that every process makes, when the process group exists."""
        return Ranks.of_process_group()

    def _open(self, config: Any = None) -> Run:
        """The run. `start` is too early to begin it: the config, if there is one, comes later."""
        if self._ended:
            raise InvalidInputError(_OUT_OF_TURN)
        self.run = self.run or self._options.start(config, self._stopping)
        return self.run

    def _check(self, accelerator: Accelerator) -> None:
        check_usable(accelerator)
        if accelerator.is_main_process and self not in accelerator.trackers:
            raise InvalidInputError(_OUT_OF_TURN)

    @property
    def tracker(self) -> Run:
        """The run, which `accelerator.get_tracker("tensorkeep", unwrap=True)` gives."""
        return self._open()

    def start(self) -> None:
        """Accelerate calls this from `init_trackers`."""
        self._ended = False
        self._listen()

    def store_init_configuration(self, values: Any) -> None:
        self.start()  # Older releases of Accelerate never call it.
        self._open(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        step = self._last_step + 1 if step is None else step
        self._open().log(numbers_in(values), step=step)
        self._last_step = int(step)

    def finish(self) -> None:
        run, self.run, self._ended, self._last_step = self.run, None, True, -1
        try:
            if run:
                run.close()
        finally:
            self._stopping.end()

    def should_stop(self) -> bool:
        """Whether a signal in `stop_on` has reached any process. Every process calls this.

        Returns:
            True from the first signal on. Save then, leave the loop, and call `end_training`.
        """
        if request := self._stopping.request:
            self.interrupted = request.check(self._ranks)
        return self.interrupted

    @postponed()
    def save_state(
        self,
        accelerator: Accelerator,
        *,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        background: bool = True,
    ) -> Future[Checkpoint] | None:
        """Save all that `accelerator.save_state` would, as a checkpoint. Every process calls this.

        Hooks from `register_save_state_pre_hook` get a temporary folder, whose files are stored.

        Args:
            accelerator: The Accelerator, after `prepare` and `init_trackers`.
            step: The whole number that names the checkpoint, as in `"detector@1200"`.
            metrics: What `@best` and policies rank it by. The main process's count.
            background: If False, no copy is made, and this returns once it is durable.

        Returns:
            On the main process, the future that `Run.save` gives; on the others, None.

        Raises:
            InvalidInputError: The state holds something that cannot be stored, or is sharded.
            UnavailableError: The disk, the database or another process failed.
        """
        futures: list[Future[Checkpoint]] = []
        mains: set[str] = set()

        def write() -> dict[str, Path]:
            self._check(accelerator)
            return run_save_hooks(accelerator, stack)

        def take() -> tuple[dict[str, Any], dict[str, Any]]:
            names = paths.keys() - mains if self._ranks.rank else paths
            return own_state(accelerator), {name: read_file(paths[name]) for name in sorted(names)}

        def save(taken: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
            state = shared_state(accelerator)
            state[PROCESSES] = {rank: own for rank, (own, _) in enumerate(taken)}
            if files := {name: each[name] for _, each in taken for name in each}:
                state["files"] = files
            run = self._open()
            futures.append(run.save(state, step=step, metrics=metrics, background=background))

        with ExitStack() as stack:
            paths = self._ranks.all("save_state", write)
            if has_save_hooks(accelerator):  # The others send only what the main process lacks.
                mains |= self._ranks.lead("save_state", lambda: {*paths})
            self._ranks.decide("save_state", take, save)
        return futures[0] if futures else None

    @postponed()
    def load_state(
        self, accelerator: Accelerator, ref: str | Checkpoint | None = None
    ) -> Checkpoint | None:
        """Load all that `accelerator.load_state` would. Every process calls this.

        Hooks from `register_load_state_pre_hook` run first, on a temporary folder with the files
        that were stored. What is logged afterwards replaces what was logged past the checkpoint.

        Args:
            accelerator: The Accelerator, after `prepare` and `init_trackers`.
            ref: A reference, to any run, or a `Checkpoint`: one from `save_state`, or an imported
                folder of Accelerate's. By default this run's latest.

        Returns:
            The checkpoint that was loaded; None if no `ref` was given and the run has none.

        Raises:
            NotFoundError: No checkpoint matches `ref`.
            MismatchError: It is not an Accelerator's state, or does not fit this one.
            CorruptError: It is damaged.
            InvalidInputError: Nothing was prepared, or the state is sharded.
        """
        registry = self._options.registry

        def choose(_: object) -> Checkpoint | None:
            owned = owned_run_of(self._open())
            owned.let_save_end()
            owned.follow()
            own = replace(self._options, target=owned.target, resume=True)
            found = own.latest() if ref is None else ref
            return None if found is None else stack.enter_context(registry.lease(found))

        with ExitStack() as stack:
            checkpoint = self._ranks.decide("load_state", partial(self._check, accelerator), choose)
            if checkpoint:
                self._ranks.all("load_state", partial(self._load, accelerator, checkpoint))
                self._last_step = checkpoint.step
        return checkpoint

    def _load(self, accelerator: Accelerator, checkpoint: Checkpoint) -> None:
        backend = backend_of(self._options.registry)
        read = partial(read_own_state, accelerator, self._ranks.rank)
        own, files, imported = reading(backend, checkpoint.ref, read, Until.CTRL_C)
        left = run_load_hooks(accelerator, files)
        # Accelerate saves only the models that its hooks leave, where `save_state` saves all.
        state = shared_state(accelerator, left if imported else None)
        with postponed(Until.CTRL_C):
            if state and self.run:
                self.run.restore(state, checkpoint)
            elif state:
                restore(backend, self._options.target, state, checkpoint.ref)
            load_own_state(accelerator, own)
