"""Importing files: which run each belongs to, whether it is new, and its commit."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

from tensorkeep.backend.interface import Backend, RunHandle
from tensorkeep.backend.leases import holding
from tensorkeep.errors import InvalidInputError, NotFoundError, TensorkeepError
from tensorkeep.formats import foreign_checkpoint
from tensorkeep.formats.budget import UnreadableError
from tensorkeep.formats.discovery import Candidate, RunFiles, discover
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target, check_name, parse_run
from tensorkeep.store.layout import new_id
from tensorkeep.training.recorder import Recorder
from tensorkeep.weights.save.capture import capture
from tensorkeep.weights.save.staging_buffer import streamed

log = logging.getLogger("tensorkeep")
_MIRROR_SECONDS = 30
"""How long an import goes on waiting for MLflow. What is left stays in the outbox."""


@dataclass(frozen=True)
class Outcome:
    """What became of one file or folder. In a dry run `checkpoint` is None for a new one."""

    path: Path
    status: Literal["new", "known", "skipped"]
    run: str | None = None
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    inert: list[str] = field(default_factory=list)
    note: str = ""
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class _Imported:
    """A checkpoint that a run has from an import, this one or an earlier one."""

    origin: dict[str, Any]
    step: int
    checkpoint: Checkpoint | None


def import_path(backend: Backend, path: Path, run: str | None, project: str) -> list[Checkpoint]:
    """What is skipped is logged; it is an error only if everything is."""
    outcomes = list(import_each(backend, path, run, project))
    skipped = [f"{each.path} {each.note}." for each in outcomes if each.status == "skipped"]
    if len(skipped) == len(outcomes):
        raise InvalidInputError(" ".join(["Nothing was imported.", *skipped[:10]]))
    for reason in skipped:
        log.warning("Skipped: %s", reason)
    if inert := sorted({name for each in outcomes if each.status == "new" for name in each.inert}):
        log.warning("Imported as inert data, with no code run: %s", ", ".join(inert))
    made = [each.checkpoint for each in outcomes if each.status == "new" and each.checkpoint]
    return sorted(made, key=lambda checkpoint: (checkpoint.run, checkpoint.step))


def import_each(
    backend: Backend,
    path: Path,
    run: str | None,
    project: str,
    *,
    dry_run: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Iterator[Outcome]:
    chosen = None if run is None else parse_run(run, project)
    scope = Target(check_name(project, "project"))
    groups = discover(path.expanduser())
    if not groups:
        raise NotFoundError(
            f"No checkpoints in {path}. Import reads torch.save and safetensors files, and the "
            "folders of Transformers, Accelerate and torch.distributed.checkpoint."
        )
    earlier = {} if chosen else _earlier(backend, scope)
    done, total = 0, sum(len(group.candidates) for group in groups)
    written: list[RunHandle | None] = []
    refused: list[list[Path]] = []
    for together in [groups] if chosen else [[group] for group in groups]:
        target = chosen or replace(scope, run=_run_for(together[0], earlier))
        earlier.setdefault(target.run or "", [])
        members: dict[Path, tuple[str, dict[Any, Any]]] = {}
        for group in together:
            config = {}
            try:
                config = foreign_checkpoint.config_of(group.configs)
            except TensorkeepError as error:
                note = f"is not taken as the config: {str(error).rstrip('.')}"
                if group.configs not in refused:
                    yield Outcome(group.configs[0], "skipped", note=note)
                refused.append(group.configs)
            members |= {candidate.path: (group.key, config) for candidate in group.candidates}
        with _RunImport(backend, target, dry_run) as into:
            for candidate in foreign_checkpoint.in_order(
                c for group in together for c in group.candidates
            ):
                yield into.add(candidate, *members[candidate.path])
                progress(done := done + 1, total)
        written.append(into.run)
    deadline = time.monotonic() + _MIRROR_SECONDS
    for handle in filter(None, written):
        if time.monotonic() < deadline:
            backend.runs.end(handle, "finished")


def _earlier(backend: Backend, target: Target) -> dict[str, list[_Imported]]:
    """Every run of the target, with what was imported into it."""
    try:
        found = backend.checkpoints.imported(target)
    except NotFoundError:
        return {}
    return {run: [_Imported(origin, c.step, c) for c, origin in found[run]] for run in found}


def _run_for(group: RunFiles, earlier: dict[str, list[_Imported]]) -> str:
    """The run that these files went to before, else a new one, even if a run has their name."""
    paths = {str(candidate.path) for candidate in group.candidates}
    namesakes = [name for name in earlier if re.fullmatch(rf"{re.escape(group.name)}(_\d+)?", name)]
    for name in [*namesakes, *earlier]:
        if any(e.origin["group"] == group.key or e.origin["path"] in paths for e in earlier[name]):
            return name
    # The folder may have been moved or copied since.
    if owners := {(*e.origin["digests"],): name for name in namesakes for e in earlier[name]}:
        for candidate in group.candidates:
            with suppress(UnreadableError):
                if owner := owners.get(tuple(foreign_checkpoint.load(candidate).digests)):
                    return owner
    names = (f"{group.name}_{number}" if number else group.name for number in count())
    return next(name for name in names if name not in earlier)


class _RunImport(ExitStack):
    """Adds to one run. Nothing is created until there is a checkpoint to put into it."""

    def __init__(self, backend: Backend, target: Target, dry_run: bool) -> None:
        super().__init__()
        self.run: RunHandle | None = None
        self._backend, self._target, self._dry_run = backend, target, dry_run
        self._recorder: Recorder | None = None
        self._look()

    def _look(self) -> None:
        self._imported = _earlier(self._backend, self._target).get(self._target.run or "", [])
        self._highest, self._training = -1, False
        with suppress(NotFoundError):
            (run,) = self._backend.runs.find(self._target)
            steps = [each.step for each in self._backend.checkpoints.find(self._target)]
            self._highest = max([-1, *steps, *filter(None, [run.last_step])])
            self._training = run.status == "running"

    def add(self, candidate: Candidate, group: str, config: dict[Any, Any]) -> Outcome:
        try:
            found = foreign_checkpoint.load(candidate)
            captured = capture(found.state)
        except InvalidInputError as error:
            plain = isinstance(error, UnreadableError)
            note = str(error) if plain else f"cannot be stored: {str(error).rstrip('.')}"
            return Outcome(candidate.path, "skipped", note=note)
        outcome = Outcome(
            candidate.path, "new", str(self._target), None, found.metrics, found.inert
        )
        if not (self._dry_run or self.run or self._twin(found)):
            self._open(config or found.config, found.created)
        if twin := self._twin(found):
            return self._known(outcome, twin)

        step = found.step
        if step is None:
            step = self._highest + 1 if candidate.hints.last else 0
            outcome = replace(outcome, note="has no step of its own")
        origin = {"digests": found.digests, "path": str(candidate.path), "group": group}
        checkpoint = None
        if run := self.run:
            config = config or found.config or run.config
            label = replace(run.label(step, found.metrics), config=config, origin=origin)
            checkpoint = self._backend.bytes.save(run, streamed(captured), label, found.created)
            self._chart(run, step, found.metrics)
        self._imported.append(_Imported(origin, step, checkpoint))
        self._highest = max(self._highest, step)
        return replace(outcome, step=step, checkpoint=checkpoint)

    def _twin(self, found: foreign_checkpoint.ForeignCheckpoint) -> _Imported | None:
        """A checkpoint at that step that holds all of these tensors."""
        wanted = set(found.digests)
        at_step = (each for each in self._imported if found.step in (None, each.step))
        return next((each for each in at_step if wanted <= set(each.origin["digests"])), None)

    def _known(self, outcome: Outcome, twin: _Imported) -> Outcome:
        checkpoint, first = twin.checkpoint, Path(twin.origin["path"])
        note = "was imported before" if first.name == outcome.path.name else f"equals {first.name}"
        if checkpoint and checkpoint.trashed:
            note += ", and is in the trash"
        elif checkpoint and not self._dry_run:
            # The name of a copy, such as best_acc=0.9.pt, may hold a metric that the first lacked.
            extra = {k: v for k, v in outcome.metrics.items() if k not in checkpoint.metrics}
            if extra:
                checkpoint = self._backend.checkpoints.record(checkpoint.ref, extra, "import")
        return replace(outcome, status="known", step=twin.step, note=note, checkpoint=checkpoint)

    def _open(self, config: dict[Any, Any], created: float) -> None:
        hold = new_id()
        # First, since `start_import` may fail after it has taken the hold.
        self.enter_context(holding(self._backend.holds, hold))
        self.run = self._backend.runs.start_import(hold, self._target, config, created)
        self._look()

    def _chart(self, run: RunHandle, step: int, metrics: dict[str, float]) -> None:
        # An older step would count as a rewind, and hide what the run logged after it.
        if metrics and step > self._highest and not self._training:
            if self._recorder is None:
                self._recorder = Recorder(self._backend.runs, run)
                self._recorder.begin_segment(None)
            self._recorder.add(dict(metrics), step)
            self._recorder.flush()
