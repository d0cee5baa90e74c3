"""The calls of `Registry` that describe checkpoints, and give them results and names."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkeep import configs, records
from tensorkeep.api.base import Calls, Ref, ref_of
from tensorkeep.backend.reads import reading, with_key
from tensorkeep.errors import InvalidInputError
from tensorkeep.metrics.values import as_floats
from tensorkeep.records import Checkpoint, RunInfo
from tensorkeep.refs import (
    parse_target,
)
from tensorkeep.tasks import detached
from tensorkeep.training.open_runs import await_saves

if TYPE_CHECKING:
    from tensorkeep.api.run import Run


class CheckpointCalls(Calls):
    def checkpoints(self, run: str | RunInfo | Run) -> list[Checkpoint]:
        """List a run's checkpoints, or a whole project's.

        Args:
            run: Its name, or a `RunInfo` or `Run`; or `"project/"`.

        Returns:
            Those outside the trash, run by run, in the order of saving.

        Raises:
            NotFoundError: There is no such run or project.
        """
        await_saves(target := parse_target(self._name(run)))
        return self._backend.checkpoints.find(target)

    def get(self, ref: Ref) -> Checkpoint:
        """Look up a checkpoint, without reading its tensors.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.

        Returns:
            The checkpoint that the reference names now.

        Raises:
            NotFoundError: None matches. If it was removed, the message says when and why.
            InvalidInputError: `@best` names no metric, and the run's policy has no `best` rule.
        """
        return self._backend.checkpoints.get(ref_of(ref))

    def children(self, ref: Ref) -> list[Checkpoint]:
        """List what came from a checkpoint: those that have it among their `parents`.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.

        Returns:
            Those outside the trash, run by run, in the order of saving.

        Raises:
            NotFoundError: No checkpoint matches.
        """
        return self._backend.checkpoints.children(ref_of(ref))

    @detached
    def config(self, ref: Ref) -> Any:
        """Read the config that a checkpoint was saved under.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.

        Returns:
            The config as a Munch, with its secrets as they were given.

        Raises:
            NotFoundError: No checkpoint matches.
            CorruptError: Its manifest is damaged.
        """
        config = reading(self._backend, ref_of(ref), lambda stored: stored.manifest.label.config)
        return configs.as_munch(config)

    @detached
    def tensors(self, ref: Ref) -> list[records.TensorInfo]:
        """List a checkpoint's tensors, without reading them.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.

        Returns:
            The name, dtype, shape and size of each, in the order of the saved state.

        Raises:
            NotFoundError: No checkpoint matches.
            CorruptError: Its manifest is damaged.
        """
        from tensorkeep.weights.inspection import list_tensors

        return reading(self._backend, ref_of(ref), list_tensors)

    @detached
    def tensor_summary(self, ref: Ref, name: str) -> records.TensorSummary:
        """Work out the statistics of one stored tensor, in bounded memory.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            name: The tensor's `name` or `normalized` name, as `tensors` lists them.

        Returns:
            Its range, mean, spread and histogram, and how many values are not finite.

        Raises:
            NotFoundError: There is no such checkpoint or tensor.
            CorruptError: The tensor is damaged.
        """
        from tensorkeep.weights.inspection import summarize

        return reading(self._backend, ref_of(ref), lambda stored: summarize(stored, name))

    @detached
    def nonfinite(self, ref: Ref) -> dict[str, int]:
        """Read a whole checkpoint, in bounded memory, and look for NaN and infinities.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.

        Returns:
            How many there are in each tensor that has any, by its `name` as `tensors` lists it.

        Raises:
            NotFoundError: No checkpoint matches.
            CorruptError: It is damaged.
        """
        from tensorkeep.weights.inspection import nonfinite

        return reading(self._backend, ref_of(ref), nonfinite)

    @detached
    def diff(self, a: Ref, b: Ref, *, key: str | None = None, whole: bool = False) -> records.Diff:
        """Compare two checkpoints, which may be of different runs.

        Args:
            a: The first, as a reference or a `Checkpoint`.
            b: The second.
            key: The entry of the states that holds the weights, such as `"ema"`.
            whole: Compare every model and every other tensor, except those of optimizers, and
                integers outside any model, such as a generator's state.

        Returns:
            How far each weight moved from `a` to `b`, and the config keys that differ.

        Raises:
            NotFoundError: A reference matches no checkpoint, or `key` no entry.
            CorruptError: One of them is damaged.
        """
        from tensorkeep.weights.difference import diff

        if whole and key is not None:
            raise InvalidInputError("Compare either one entry or the whole state, not both.")
        backend = self._backend
        (first, a_key), (second, b_key) = (with_key(backend, ref_of(ref), key) for ref in (a, b))
        keys = None if whole else (a_key, b_key)
        return reading(
            backend, first, lambda x: reading(backend, second, lambda y: diff(x, y, keys))
        )

    def attachments(self, target: str | RunInfo | Run | None = None) -> list[records.Attachment]:
        """List the files and samples that are stored with runs.

        Args:
            target: A run, or `"project/"`. By default the whole registry.

        Returns:
            The attachments, each of which `attachment_path` can fetch.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._listed(target, self._backend.checkpoints.attachments)

    @detached
    def attachment_path(self, attachment: records.Attachment) -> Path:
        """Fetch an attachment.

        Args:
            attachment: One that `attachments` listed.

        Returns:
            A checked copy in $TENSORKEEP_CACHE, which later fetches may evict. `tk.Samples` and
            `tk.Inspector` open samples.

        Raises:
            NotFoundError: This registry has no such attachment.
            CorruptError: It is damaged.
        """
        from tensorkeep.transfer.attachments import local_copy

        return reading(self._backend, attachment.ref, local_copy)

    def record(self, ref: Ref, metrics: Mapping[str, Any]) -> Checkpoint:
        """Add results to a checkpoint, where `@best` and policies see them.

        Args:
            ref: A reference such as `"detector@1200"`, or a `Checkpoint`.
            metrics: As for `Run.log`. Each replaces one of that name.

        Returns:
            The checkpoint, with the results among its `metrics`.

        Raises:
            NotFoundError: No checkpoint matches.
            InvalidInputError: A name or a value cannot be used.
        """
        values = as_floats(metrics)
        return self._backend.checkpoints.record(ref_of(ref), values, "record")

    def evaluations(self, ref: Ref) -> list[records.Evaluation]:
        """List what `record` and `tensorkeep eval` have noted of a checkpoint.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.

        Returns:
            Those that are done or failed, oldest first, and then those that are running.

        Raises:
            NotFoundError: No checkpoint matches.
        """
        return self._backend.checkpoints.evaluations(ref_of(ref))

    def promote(
        self,
        ref: Ref,
        name: str,
        *,
        alias: str | None = None,
        key: str | None = None,
        model: str | None = None,
    ) -> records.ModelVersion:
        """Make a checkpoint a version in MLflow's Model Registry, which also protects it.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            name: The registered model's name. It is created if it is new.
            alias: An alias to point at the version, such as `"champion"`.
            key: The entry of the state that holds the version's weights, such as `"ema"`.
            model: A function that builds the model, as `"pkg.mod:function"`. The version is then
                an MLflow pyfunc model. Only MLflow's load imports and calls the function.

        Returns:
            The version, which `"models:/name@alias"` and `"models:/name/number"` now refer to.

        Raises:
            NotFoundError: No checkpoint outside the trash matches, or `key` names no state dict.
            MismatchError: With `model`, the state holds no weights, or `key` must choose.
            ConflictError: It was named by its id, and is in the trash.
            InvalidInputError: The registry has no mirror, MLflow would refuse the name, or `model`
                cannot be used.
            UnavailableError: MLflow does not answer.

        Example:
            registry.promote("gan@best", "faces", alias="live", key="generator", model="nets:build")
            mlflow.pyfunc.load_model("models:/faces@live").predict(noise)
        """
        if not isinstance(model, str | None):
            raise InvalidInputError(
                f"`model` takes the name of a function that builds the model, such as "
                f"'nets:build'; got a {type(model).__name__}."
            )
        ref, key = with_key(self._backend, ref_of(ref), None if key is None else str(key))
        return self._backend.checkpoints.promote(ref, name, alias, key=key, model=model)

    def versions(
        self, target: str | RunInfo | Run | None = None, *, refresh: bool = False
    ) -> list[records.RegisteredVersion]:
        """List the versions in MLflow's Model Registry that serve this registry's checkpoints.

        This goes by what MLflow said last, at a `promote`, `sync` or pruning, and does not wait for
        it.

        Args:
            target: A run, or `"project/"`. By default the whole registry.
            refresh: Ask MLflow first.

        Returns:
            The versions, by name and then by number.

        Raises:
            NotFoundError: There is no such run.
            InvalidInputError: With `refresh`, the registry has no mirror.
            UnavailableError: With `refresh`, MLflow does not answer.
        """
        return self._listed(target, lambda each: self._backend.checkpoints.versions(each, refresh))

    def sync(self, *, forget: bool = False) -> records.SyncReport:
        """Send MLflow all that it has not heard yet. Runs do so by themselves while it is up.

        This also refreshes what `versions` and `explain` say is registered.

        Args:
            forget: First give up what MLflow has lost, which then protects no checkpoint.

        Returns:
            How many messages were sent, and how many are left.

        Raises:
            UnavailableError: MLflow does not answer. Nothing is lost.
        """
        return self._backend.upkeep.sync(forget)
