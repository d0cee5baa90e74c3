"""`Registry`: the way in to everything else. Heavy libraries load when a call needs them.

This module has the calls that make or move checkpoints. The others are by topic in `*_calls.py`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep import records
from tensorkeep.api.base import Ref, ref_of
from tensorkeep.api.checkpoint_calls import CheckpointCalls
from tensorkeep.api.loading_calls import LoadingCalls
from tensorkeep.api.retention_calls import RetentionCalls
from tensorkeep.api.run_calls import RunCalls
from tensorkeep.api.upkeep_calls import UpkeepCalls
from tensorkeep.backend.connect import connect
from tensorkeep.backend.interface import Backend
from tensorkeep.errors import InvalidInputError
from tensorkeep.records import Checkpoint, RunInfo
from tensorkeep.refs import (
    DEFAULT_PROJECT,
)
from tensorkeep.retention.policy import Keep
from tensorkeep.settings import is_server, registry_url, without_secrets
from tensorkeep.signals import postponed
from tensorkeep.store.urls import canonical
from tensorkeep.tasks import aside_with_progress, detached

if TYPE_CHECKING:
    from tensorkeep.api.run import Run
    from tensorkeep.weights.signature import Signature


class Registry(RunCalls, CheckpointCalls, LoadingCalls, RetentionCalls, UpkeepCalls):
    """A place that holds runs and their checkpoints.

    Making one touches nothing, and the first write creates it. Any thread may use it, and it can
    be pickled for another process.

    A run is named `"name"` or `"project/name"`, and a whole project `"project/"`. A checkpoint is
    named by a reference:

        "detector", "detector@latest"    the one saved last
        "detector@1200"                  that step
        "detector@best"                  the best by the run's policy
        "detector@best:val_loss:min"     the best by that metric
        "vision/@best:val_loss:min"      the best of a whole project
        "detector@id:…"                  exactly one, as `Checkpoint.ref` gives it
        "models:/name@alias"             through MLflow's Model Registry

    Besides the errors that it lists, any call may raise `InvalidInputError` for a malformed name,
    `NotFoundError` if there is no registry yet, and `UnavailableError` if a disk, database or
    server fails. A server refuses with `InvalidInputError` what the token's scope does not allow,
    and `gc`, `compact`, `verify` and `rebuild`, which need a direct connection.

    Args:
        url: A folder, `postgresql://…` or `http(s)://…`. By default $TENSORKEEP_URL, else
            `./.tensorkeep`.
        store: Where the bytes go: a folder or `s3://bucket/prefix`. A registry remembers it, so it
            is needed only at creation, and for a folder registry not even then.
        mlflow: The tracking URI to mirror runs to, or False for no mirror. By default the one that
            the registry remembers, else $MLFLOW_TRACKING_URI, else a database in the folder.
        token: For a server. By default $TENSORKEEP_TOKEN.

    Example:
        registry = tk.Registry("checkpoints")
        registry.load_into(model, "detector@best")
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        store: str | os.PathLike[str] | None = None,
        mlflow: str | Literal[False] | None = None,
        token: str | None = None,
    ) -> None:
        if not (mlflow is None or mlflow is False or isinstance(mlflow, str)):
            raise InvalidInputError(f"`mlflow` is a tracking URI or False; got {mlflow!r}.")
        self._url = registry_url(url)
        place = canonical(os.fspath(store)) if store else None
        self._options: dict[str, Any] = {"store": place, "mlflow": mlflow, "token": token}
        self._backend = connect(self._url, **self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a spawned process can be given one. It opens connections of its own."""
        return partial(Registry, self._url, **self._options), ()

    def __repr__(self) -> str:
        return f"Registry({self.url!r})"

    @property
    def url(self) -> str:
        """Its absolute folder or its URL, with any password hidden."""
        return without_secrets(self._url)

    @property
    def mlflow_uri(self) -> str | None:
        """The tracking URI that runs are mirrored to; None if there is no mirror."""
        return self._backend.admin.mlflow_uri()

    @postponed()
    def start_run(
        self,
        name: str | None = None,
        *,
        project: str = DEFAULT_PROJECT,
        config: Any = None,
        keep: Keep | None = None,
        resume: bool = False,
        signature: Signature | None = None,
        distributed: bool = False,
        stop_on: Iterable[int | str] | int | str | None = None,
        tags: Mapping[str, str | float | None] | None = None,
    ) -> Run:
        """Start a run, or continue one.

        Args:
            name: `"name"` or `"project/name"`. A taken one becomes `name_1`, `name_2`, …, unless
                `resume` is set. By default the config's `run_id`, else `"run"`.
            project: The run's project, if `name` does not give one.
            config: A Munch, dict, Namespace, dataclass or pydantic model, stored with the run and
                each checkpoint. When resuming, None keeps the last one.
            keep: The run's retention policy, applied after each save. None leaves the policy as it
                is; with none at all, every checkpoint stays.
            resume: Continue the run of that name, or start it. This process then owns the run, and
                an older one can no longer save to it. Call `Run.restore` to load its state.
            signature: How to feed the model and read its output, for `tensorkeep eval`.
            distributed: Share the run among all ranks of the default process group, each of which
                must make this call. Each then saves and restores only its own shards.
            stop_on: The signals that ask the run to stop, such as `[signal.SIGTERM, "SIGUSR1"]`.
                Until it is closed they do not end the process, but make `Run.should_stop` true.
                It needs the main thread.
            tags: Text by name, to find the run by. When resuming, they are added to those it has.

        Returns:
            The `Run`, best used in a `with` block.

        Raises:
            InvalidInputError: An argument cannot be used, or `resume` has no name to go by.
            ConflictError: The run to resume is in the trash; or the registry is mirrored to another
                MLflow, or is read-only because its catalog and store disagree.

        Example:
            keep = tk.Keep(last=3, best="val_loss:min")
            with registry.start_run("detector", config=config, keep=keep) as run:
                run.save(model, step=100, metrics={"val_loss": 0.4})
        """
        from tensorkeep.api.run import Run
        from tensorkeep.training.start import start

        options = name, project, config, keep, resume, signature
        return Run(start(self._backend, *options, stop_on, distributed, tags=tags))

    @detached
    def import_path(
        self,
        path: str | os.PathLike[str],
        *,
        run: str | None = None,
        project: str = DEFAULT_PROJECT,
    ) -> list[Checkpoint]:
        """Bring in existing checkpoints, without running any code in them.

        Steps and metrics are taken from names and contents. It may be repeated: what was imported
        before is left out. A file that cannot be read is skipped with a warning.

        Args:
            path: A `torch.save` or safetensors file, a Transformers or DCP folder, or a tree of
                runs that holds such.
            run: Put everything into this run. By default runs are named after files and folders.
            project: The project of the runs.

        Returns:
            The checkpoints that this call made, by run and step.

        Raises:
            NotFoundError: There are no checkpoints at `path`.
            InvalidInputError: None of them can be read.
            ConflictError: Another import into one of the runs is under way.
        """
        from tensorkeep.transfer.importer import import_path

        return import_path(self._backend, Path(path), run, project)

    @detached
    def export(self, ref: Ref, path: str | os.PathLike[str], *, key: str | None = None) -> Path:
        """Write a checkpoint as a file that needs no tensorkeep to read.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            path: A name that ends in `.safetensors`, for the weights with normalized names; or in
                `.pt`, `.pth` or `.ckpt`, for the whole state. A file that is there is replaced.
            key: For `.safetensors`, the entry of the state that holds the weights.

        Returns:
            The path of the file.

        Raises:
            NotFoundError: No checkpoint matches, or `key` names no state dict.
            MismatchError: The state holds no weights, or several and `key` must choose.
            InvalidInputError: The path has another suffix.
            CorruptError: The checkpoint is damaged.
        """
        from tensorkeep.transfer.exporter import export

        return export(self._backend, ref_of(ref), Path(path), key)

    @detached
    def average(
        self,
        refs: Iterable[Ref],
        *,
        run: str | RunInfo | Run,
        weights: Iterable[float] | None = None,
        key: str | None = None,
    ) -> Checkpoint:
        """Store the mean of several checkpoints' weights: of a run's last few, or a model soup.

        It is summed in float64, a tensor at a time. What is not floating-point comes from the last.

        Args:
            refs: References or `Checkpoint`s, which may be of different runs.
            run: The run that gets the result. It is created if it is new.
            weights: How much each counts, in any proportion. By default all count alike.
            key: The entry of the states that holds the weights, such as `"ema"`.

        Returns:
            The new checkpoint, whose `parents` are those that were averaged.

        Raises:
            NotFoundError: A reference matches no checkpoint, or `key` no entry.
            MismatchError: Their names or shapes differ, or `key` must choose among several models.
            InvalidInputError: There are no references, or `weights` does not fit them.
            ConflictError: The run exists and is not finished, so it may be resumed.
            CorruptError: One of them is damaged.

        Example:
            soup = registry.average(registry.checkpoints("detector")[-3:], run="detector-soup")
        """
        from tensorkeep.transfer.average import average

        listed = [refs] if isinstance(refs, str | Checkpoint) else refs
        return average(self._backend, [ref_of(ref) for ref in listed], self._run(run), weights, key)

    @postponed()
    def copy(
        self,
        target: str | RunInfo | Run | Checkpoint | None,
        to: Registry | str | os.PathLike[str],
        *,
        watch: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> records.CopyReport:
        """Copy runs to another registry, with their checkpoints, metrics, results and policies.

        Only what is missing there moves, so it may be killed and repeated. What was removed there
        does not come back. If a run or a checkpoint cannot be copied, the others are copied first.

        Args:
            target: A run, `"project/"`, one checkpoint such as `"detector@best"`, or None for all.
            to: A `Registry`, or its folder or URL. A folder is created if need be. The token for a
                URL is $TENSORKEEP_TO_TOKEN; or $TENSORKEEP_TOKEN, if this registry is no server.
            watch: Follow the training until it ends, and apply the policy there as a save would.
            progress: Called now and then with the bytes done and the bytes in all.

        Returns:
            What was copied, and how much was left out.

        Raises:
            NotFoundError: Nothing matches `target`.
            ConflictError: An unrelated run has the name there, or the run was resumed in both.
            CorruptError: A checkpoint is damaged, and so was not copied.
            InvalidInputError: The two are one registry, or a token does not allow the whole copy.

        Example:
            tk.Registry("scratch").copy("detector", "https://tensorkeep.example.com")
        """
        from tensorkeep.transfer.copy import copy
        from tensorkeep.transfer.tally import Tally

        what: Any = target.ref if isinstance(target, Checkpoint) else target and self._name(target)
        ends = self._backend, what, backend_of(destination(self, to))

        def work(report: Callable[[int, int], None] | None) -> records.CopyReport:
            copy(*ends, tally := Tally(report), watch=watch)
            tally.raise_failures()
            return tally.report()

        return aside_with_progress(work, progress)


def destination(source: Registry, to: Registry | str | os.PathLike[str]) -> Registry:
    """The registry that a copy goes to. It is not public."""
    if isinstance(to, Registry):
        return to
    if not (to and isinstance(to, str | os.PathLike)):
        raise InvalidInputError(f"A copy goes to a Registry, a folder or a URL; got {to!r:.80}.")
    token = os.environ.get("TENSORKEEP_TO_TOKEN")
    # Else one server would be sent the other's token.
    if is_server(source.url) and is_server(os.fspath(to)) and not token:
        raise InvalidInputError(
            f"Both registries are servers. Give the token for {without_secrets(os.fspath(to))} "
            "as $TENSORKEEP_TO_TOKEN."
        )
    return Registry(to, token=token)


def backend_of(registry: Registry) -> Backend:
    """For the commands, evaluation and the integrations. It is not public."""
    return registry._backend  # noqa: SLF001
