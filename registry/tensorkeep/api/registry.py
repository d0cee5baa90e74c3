"""`Registry`: the way in to everything else. Heavy libraries load when a call needs them."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep import configs, records
from tensorkeep.backend.connect import connect
from tensorkeep.backend.interface import Backend
from tensorkeep.backend.leases import leased
from tensorkeep.backend.reads import reading
from tensorkeep.errors import InvalidInputError
from tensorkeep.metrics.values import as_floats
from tensorkeep.records import Checkpoint, RunInfo
from tensorkeep.refs import DEFAULT_PROJECT, Target, check_name, parse_run, parse_target, ref_text
from tensorkeep.retention.policy import Keep, check_keep, from_rules
from tensorkeep.settings import is_server, registry_url, without_secrets
from tensorkeep.signals import Until, postponed
from tensorkeep.store.urls import canonical
from tensorkeep.tasks import aside_with_progress, detached
from tensorkeep.training.open_runs import await_saves, await_saves_for, flush_metrics

if TYPE_CHECKING:
    import torch

    from tensorkeep.api.run import Run
    from tensorkeep.metrics.series import Series
    from tensorkeep.weights.signature import Signature

Ref = str | Checkpoint


def _name(run: str | RunInfo | Run) -> Any:
    return (
        run if isinstance(run, str) or not hasattr(run, "project") else f"{run.project}/{run.name}"
    )


def _target(target: str | RunInfo | Run | None) -> Target | None:
    """This, `_run` and `_ref` first wait for this process's own saves, so a call sees them."""
    parsed = None if target is None else parse_target(_name(target))
    await_saves(parsed)
    return parsed


def _run(run: str | RunInfo | Run) -> Target:
    parsed = parse_run(_name(run))
    await_saves(parsed)
    return parsed


def _ref(ref: Ref) -> str:
    text = ref_text(ref)
    await_saves_for(text)
    return text


class Registry:
    """A place that holds runs and their checkpoints.

    Making one touches nothing, and the first write creates it. Any thread may use it, and it can
    be pickled for another process.

    A run is named `"name"` or `"project/name"`, and a whole project `"project/"`. A checkpoint is
    named by a reference:

        "detector", "detector@latest"    the one saved last
        "detector@1200"                  that step
        "detector@best"                  the best by the run's policy
        "detector@best:val_loss:min"     the best by that metric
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

    # Training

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
    ) -> Run:
        """Start a run, or continue one.

        Args:
            name: `"name"` or `"project/name"`. A taken one becomes `name_1`, `name_2`, …, unless
                `resume` is set. By default the config's `run_id`, else `"run"`.
            project: The run's project, if `name` does not give one.
            config: A Munch, dict, Namespace or dataclass, stored with the run and with each of its
                checkpoints. When resuming, None keeps the last one.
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

        Returns:
            The `Run`, best used in a `with` block.

        Raises:
            InvalidInputError: An argument cannot be used, or `resume` has no name to go by.
            ConflictError: The registry is mirrored to another MLflow, or is read-only because its
                catalog and store disagree.

        Example:
            keep = tk.Keep(last=3, best="val_loss:min")
            with registry.start_run("detector", config=config, keep=keep) as run:
                run.save(model, step=100, metrics={"val_loss": 0.4})
        """
        from tensorkeep.api.run import Run
        from tensorkeep.training.start import start

        options = name, project, config, keep, resume, signature
        return Run(start(self._backend, *options, stop_on, distributed))

    # Looking

    def runs(self, project: str | None = None) -> list[RunInfo]:
        """List runs.

        Args:
            project: Only this project's. By default all.

        Returns:
            The runs, oldest first, with the secrets in their configs hidden.
        """
        scope = (
            None if project is None else Target(check_name(project.removesuffix("/"), "project"))
        )
        await_saves(scope)
        return self._backend.runs.find(scope)

    def run(self, run: str | RunInfo | Run) -> RunInfo:
        """Look up one run.

        Args:
            run: Its name, or a `RunInfo` or `Run`.

        Returns:
            The run as it stands now, with the secrets in its config hidden.

        Raises:
            NotFoundError: There is no such run. The message suggests the nearest name.
        """
        return self._backend.runs.find(_run(run))[0]

    def attempts(self, run: str | RunInfo | Run) -> list[records.Attempt]:
        """List each start and resumption of a run.

        Args:
            run: Its name, or a `RunInfo` or `Run`.

        Returns:
            The attempts, oldest first, each with its config and environment.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._backend.runs.attempts(parse_run(_name(run)))

    def checkpoints(self, run: str | RunInfo | Run) -> list[Checkpoint]:
        """List a run's checkpoints.

        Args:
            run: Its name, or a `RunInfo` or `Run`.

        Returns:
            Those outside the trash, in the order of saving.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._backend.checkpoints.find(_run(run))

    def history(
        self, run: str | RunInfo | Run, metric: str, *, abandoned: bool = False
    ) -> list[records.Point]:
        """Read what a run logged for one metric.

        Args:
            run: Its name, or a `RunInfo` or `Run`.
            metric: The name that it was logged under.
            abandoned: Return instead the points that later logging replaced, as after a resume
                from an earlier step.

        Returns:
            One `(step, value)` for each step; none if the metric was never logged.

        Raises:
            NotFoundError: There is no such run.
        """
        series = self.series(run, metric, abandoned=abandoned)
        return list(map(records.Point, series.steps.tolist(), series.values.tolist()))

    @detached
    def series(self, run: str | RunInfo | Run, metric: str, *, abandoned: bool = False) -> Series:
        """Read one metric as NumPy arrays, which suits long runs better than `history`.

        Args:
            run: Its name, or a `RunInfo` or `Run`.
            metric: The name that it was logged under.
            abandoned: Return instead the points that later logging replaced.

        Returns:
            The steps, values and times; empty if the metric was never logged.

        Raises:
            NotFoundError: There is no such run.
        """
        target = parse_run(_name(run))
        flush_metrics(target)
        return self._backend.runs.series(target, metric, abandoned)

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
        return self._backend.checkpoints.get(_ref(ref))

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
        config = reading(self._backend, _ref(ref), lambda stored: stored.manifest.label.config)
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

        return reading(self._backend, _ref(ref), list_tensors)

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

        return reading(self._backend, _ref(ref), lambda stored: summarize(stored, name))

    @detached
    def diff(self, a: Ref, b: Ref, *, key: str | None = None) -> records.Diff:
        """Compare two checkpoints, which may be of different runs.

        Args:
            a: The first, as a reference or a `Checkpoint`.
            b: The second.
            key: The entry of the states that holds the weights, such as `"ema"`.

        Returns:
            How far each weight moved from `a` to `b`, and the config keys that differ.

        Raises:
            NotFoundError: A reference matches no checkpoint, or `key` no entry.
            CorruptError: One of them is damaged.
        """
        from tensorkeep.weights.inspection import diff

        backend, refs = self._backend, (_ref(a), _ref(b))
        return reading(
            backend, refs[0], lambda x: reading(backend, refs[1], lambda y: diff(x, y, key))
        )

    def attachments(self, target: str | RunInfo | Run | None = None) -> list[records.Attachment]:
        """List the files that `Run.attach_samples` stored.

        Args:
            target: A run, or `"project/"`. By default the whole registry.

        Returns:
            The attachments, each of which `attachment_path` can fetch.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._backend.checkpoints.attachments(_target(target))

    @detached
    def attachment_path(self, attachment: records.Attachment) -> Path:
        """Fetch attached samples.

        Args:
            attachment: One that `attachments` listed.

        Returns:
            A checked copy in $TENSORKEEP_CACHE, for `tk.Samples` or `tk.Inspector` to open.

        Raises:
            NotFoundError: This registry has no such attachment.
            CorruptError: It is damaged.
        """
        from tensorkeep.transfer.attachments import local_copy

        ref = f"{attachment.project}/{attachment.run}@id:{attachment.id}"
        return reading(self._backend, ref, local_copy)

    # Loading

    @postponed()
    def load(self, ref: Ref, *, device: str | torch.device = "cpu") -> Any:
        """Read a checkpoint's whole state, as `torch.load` would. No stored code is run.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            device: Where the tensors go: `"cpu"`, `"cuda"`, `"cuda:1"`, `"mps"` or `"auto"`.

        Returns:
            The state with the types and names that it was saved with, in which a module or an
            optimizer is its state dict. A slimmed checkpoint lacks its optimizer's entry.

        Raises:
            NotFoundError: No checkpoint matches.
            CorruptError: It is damaged.
            DeviceError: The device cannot be used.
        """
        from tensorkeep.weights.devices import pick_device
        from tensorkeep.weights.load.new_state import load_state

        chosen = pick_device(device)
        return reading(self._backend, _ref(ref), lambda s: load_state(s, chosen), Until.WAIT)

    @postponed()
    def weights(
        self,
        ref: Ref,
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype | str | None = None,
        key: str | None = None,
        strip: Iterable[str] = (),
    ) -> OrderedDict[str, Any]:
        """Read the model's weights, and nothing else of the checkpoint.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            device: Where the tensors go: `"cpu"`, `"cuda"`, `"cuda:1"`, `"mps"` or `"auto"`.
            dtype: What the floating-point tensors are converted to, such as `"bfloat16"`.
            key: The entry of the state that holds the weights, such as `"ema"` or
                `"nets/generator"`. By default it is found by its name, or as the only one.
            strip: More prefixes to take off the names, such as `"model."`.

        Returns:
            A state dict whose names are free of the prefixes of DDP, `torch.compile` and the like.

        Raises:
            NotFoundError: No checkpoint matches, or `key` names no state dict.
            MismatchError: The state holds no weights, or several and `key` must choose.
            CorruptError: It is damaged.
            DeviceError: The device cannot be used.

        Example:
            model.load_state_dict(registry.weights("detector@best", device="cuda"))
        """
        from tensorkeep.weights.devices import pick_device
        from tensorkeep.weights.load.new_state import floating_dtype, load_weights

        prefixes = [strip] if isinstance(strip, str) else list(strip)
        options = pick_device(device), floating_dtype(dtype), key, prefixes
        return reading(self._backend, _ref(ref), lambda s: load_weights(s, *options), Until.WAIT)

    @postponed(Until.CTRL_C)
    def load_into(
        self,
        model: torch.nn.Module,
        ref: Ref,
        *,
        strict: bool = True,
        key: str | None = None,
        skip: Iterable[str] = (),
    ) -> records.LoadReport:
        """Read a checkpoint's weights straight into a model, with no second copy in memory.

        Args:
            model: It may wear other wrappers than the saved one did. Its tensors keep their device
                and dtype.
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            strict: If False, names that only one side has are reported and not refused.
            key: The entry of the state that holds the weights, such as `"ema"`.
            skip: Layers or tensors to leave as they are, whatever their shapes.

        Returns:
            The names that were `missing` from the checkpoint, and those that were `unexpected`.

        Raises:
            NotFoundError: No checkpoint matches, or `key` names no state dict.
            MismatchError: Names or shapes differ, all of which are listed; or the state holds
                several models and `key` must choose. The model is unchanged.
            CorruptError: The checkpoint is damaged. The model may be partly loaded.

        Example:
            registry.load_into(model_with_a_new_head, "pretrain@best", skip=["head."])
        """
        from tensorkeep.weights.load.into_module import load_into
        from tensorkeep.weights.names.match import prefixes_to_skip

        options = model, key, strict, prefixes_to_skip(skip)
        return reading(self._backend, _ref(ref), lambda stored: load_into(stored, *options))

    def lease(self, ref: Ref) -> AbstractContextManager[Checkpoint]:
        """Keep a checkpoint from being removed or slimmed while a `with` block runs.

        Args:
            ref: A reference such as `"detector@latest"`, or a `Checkpoint`.

        Returns:
            A context manager that gives the `Checkpoint`. If the process dies, the lease lapses.

        Raises:
            NotFoundError: On entering the block, if no checkpoint matches.

        Example:
            with registry.lease("detector@latest") as checkpoint:
                registry.load_into(model, checkpoint)
                registry.record(checkpoint, {"accuracy": evaluate(model)})
        """
        return leased(self._backend.holds, _ref(ref))

    # Evaluating and promoting

    def record(self, ref: Ref, metrics: Mapping[str, Any]) -> Checkpoint:
        """Add results to a checkpoint, where `@best` and policies see them.

        Args:
            ref: A reference such as `"detector@1200"`, or a `Checkpoint`.
            metrics: Numbers or one-element tensors, by name. Each replaces one of that name.

        Returns:
            The checkpoint, with the results among its `metrics`.

        Raises:
            NotFoundError: No checkpoint matches.
            InvalidInputError: A name or a value cannot be used.
        """
        values = as_floats(metrics)
        return self._backend.checkpoints.record(_ref(ref), values, "record")

    def evaluations(self, ref: Ref) -> list[records.Evaluation]:
        """List what `record` and `tensorkeep eval` have noted of a checkpoint.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.

        Returns:
            Those that are done or failed, oldest first, and then those that are running.

        Raises:
            NotFoundError: No checkpoint matches.
        """
        return self._backend.checkpoints.evaluations(_ref(ref))

    def promote(self, ref: Ref, name: str, *, alias: str | None = None) -> records.ModelVersion:
        """Make a checkpoint a version in MLflow's Model Registry, which also protects it.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            name: The registered model's name. It is created if it is new.
            alias: An alias to point at the version, such as `"champion"`.

        Returns:
            The version, which `"models:/name@alias"` and `"models:/name/number"` now refer to.

        Raises:
            NotFoundError: No checkpoint outside the trash matches.
            ConflictError: It was named by its id, and is in the trash.
            InvalidInputError: The registry has no mirror, or MLflow would refuse the name.
            UnavailableError: MLflow does not answer.
        """
        return self._backend.checkpoints.promote(_ref(ref), name, alias)

    def sync(self, *, forget: bool = False) -> records.SyncReport:
        """Send MLflow all that it has not heard yet. Runs do so by themselves while it is up.

        Args:
            forget: First give up what MLflow has lost, which then protects no checkpoint.

        Returns:
            How many messages were sent, and how many are left.

        Raises:
            UnavailableError: MLflow does not answer. Nothing is lost.
        """
        return self._backend.upkeep.sync(forget)

    # Retention

    def policies(self, target: str | RunInfo | Run | None = None) -> dict[str, Keep]:
        """Read the stored policies. A run follows its own, else its project's.

        Args:
            target: A run, or `"project/"`. By default the whole registry.

        Returns:
            Those that bear on the target, by `"project/run"` or `"project/"`.

        Raises:
            NotFoundError: There is no such run.
        """
        found = self._backend.retention.policies(_target(target))
        return {name: from_rules(rules) for name, rules in found.items()}

    def set_policy(self, target: str | RunInfo | Run, keep: Keep | None) -> None:
        """Store a policy. It removes nothing until the next save, `prune` or scheduled pass.

        Args:
            target: A run, or `"project/"` for each of its runs that has no policy of its own.
            keep: The policy, or None to clear it.

        Raises:
            NotFoundError: There is no such run.

        Example:
            registry.set_policy("vision/", tk.Keep(last=3, best="val_loss:min"))
        """
        check_keep(keep)
        self._backend.retention.set_policy(parse_target(_name(target)), keep)

    def explain(self, target: str | RunInfo | Run | None = None) -> records.Plan:
        """Say why each checkpoint is kept, and what the stored policies would remove.

        Unlike `prune(dry_run=True)`, this goes by what MLflow said last and never waits for it.

        Args:
            target: A run, or `"project/"`. By default the whole registry.

        Returns:
            The plan, with reasons for each checkpoint.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._backend.retention.explain(_target(target))

    def prune(
        self,
        target: str | RunInfo | Run | None = None,
        *,
        keep: Keep | None = None,
        dry_run: bool = False,
    ) -> records.Plan:
        """Move what the policies do not keep to the trash, where it stays for 24 hours.

        A checkpoint that is pinned, leased, registered in MLflow or awaited by a watcher stays.

        Args:
            target: A run, or `"project/"`. By default the whole registry.
            keep: A policy for this call only, in place of the stored ones.
            dry_run: Change nothing, and return what would be done.

        Returns:
            What was kept, removed and slimmed, with the reasons.

        Raises:
            NotFoundError: There is no such run.

        Example:
            for each in registry.prune("detector", keep=tk.Keep(last=2), dry_run=True).removed:
                print(each.checkpoint, each.reasons)
        """
        check_keep(keep)
        return self._backend.retention.prune(_target(target), keep, dry_run)

    def pin(self, ref: Ref) -> Checkpoint:
        """Keep a checkpoint until it is unpinned, whatever the policy says.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.

        Returns:
            The checkpoint, pinned.

        Raises:
            NotFoundError: No checkpoint outside the trash matches.
            ConflictError: It was named by its id, and is in the trash.
        """
        return self._backend.retention.set_pinned(_ref(ref), True)

    def unpin(self, ref: Ref) -> Checkpoint:
        """Leave a checkpoint to the policy again, whose next pruning may remove it.

        Args:
            ref: A reference such as `"detector@1200"`, or a `Checkpoint`.

        Returns:
            The checkpoint, no longer pinned.

        Raises:
            NotFoundError: No checkpoint matches.
        """
        return self._backend.retention.set_pinned(_ref(ref), False)

    def remove(self, ref: Ref) -> Checkpoint:
        """Move a checkpoint to the trash, from which `undelete` brings it back for 24 hours.

        Args:
            ref: A reference such as `"detector@1200"`, or a `Checkpoint`.

        Returns:
            The checkpoint, now `trashed`.

        Raises:
            NotFoundError: No checkpoint matches.
            ConflictError: It is pinned, leased, registered in MLflow or awaited by a watcher.
        """
        return self._backend.retention.remove(_ref(ref))

    def undelete(self, ref: Ref) -> Checkpoint:
        """Take a checkpoint, or its optimizer state, back from the trash.

        Pin it or change the policy too, or the next pruning may remove it again.

        Args:
            ref: A reference by step or id, or a `Checkpoint`. A run alone means what it lost last.

        Returns:
            The checkpoint, as it is now.

        Raises:
            NotFoundError: The trash holds nothing of it.
        """
        return self._backend.retention.undelete(_ref(ref))

    def trash(self, target: str | RunInfo | Run | None = None) -> list[records.Trashed]:
        """List what `undelete` can still bring back.

        Args:
            target: A run, or `"project/"`. By default the whole registry.

        Returns:
            Removed checkpoints and slimmed optimizer states, in the order of their removal.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._backend.retention.trash(_target(target))

    def audit(
        self, target: str | RunInfo | Run | None = None, *, limit: int = 1000
    ) -> list[records.Event]:
        """Read who removed, slimmed or pinned what, or changed a policy; and when, and why.

        Args:
            target: A run, or `"project/"`. By default the whole registry.
            limit: How many of the latest events to return.

        Returns:
            The events, oldest first.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._backend.retention.audit(_target(target), max(limit, 0))

    # Maintenance

    def usage(self) -> list[records.Usage]:
        """Measure the space that checkpoints take.

        Returns:
            A row for the whole registry first, then each project followed by its runs.
        """
        return self._backend.upkeep.usage()

    def status(self) -> records.Status:
        """See how the registry's upkeep stands.

        Returns:
            The last scheduled pass, MLflow's backlog, and the runs whose retention is off.
        """
        return self._backend.upkeep.status()

    def gc(self, *, empty_trash: bool = False) -> records.GcReport:
        """Free what has had its time in the trash, and what killed jobs left.

        It is safe beside running jobs.

        Args:
            empty_trash: Free all of the trash now. That cannot be undone.

        Returns:
            What was freed, and any files in the store that the catalog does not know.

        Raises:
            ConflictError: The catalog and the store disagree, so nothing was deleted.
        """
        return self._backend.upkeep.gc(empty_trash)

    def compact(self) -> records.CompactReport:
        """Store older checkpoints as lossless differences from later ones.

        They then take less space, and longer to load. It is safe beside running jobs.

        Returns:
            How many tensors were stored anew, and the bytes that this freed.

        Raises:
            ConflictError: The catalog and the store disagree, so nothing was changed.
        """
        return self._backend.upkeep.compact()

    @postponed()
    def verify(self, *, progress: Callable[[int, int], None] | None = None) -> records.VerifyReport:
        """Read every stored byte and check it.

        Args:
            progress: Called now and then with the bytes done and the bytes in all.

        Returns:
            A report, which is `ok` or names each damaged checkpoint. Damage is not raised.
        """
        return aside_with_progress(self._backend.upkeep.verify, progress)

    def rebuild(self) -> records.RebuildReport:
        """Recover from the store a catalog that was lost, or restored from an old backup.

        Retention is then off for each run until `set_policy` turns it on.

        Returns:
            What the catalog holds now, and the kinds of facts that only the lost one held.

        Raises:
            NotFoundError: There is no store to rebuild from.
            ConflictError: The store is another registry's, or it changed meanwhile.
        """
        return self._backend.upkeep.rebuild()

    # Moving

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

        return export(self._backend, _ref(ref), Path(path), key)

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
            ConflictError: The run is training, or waits to be resumed.
            CorruptError: One of them is damaged.

        Example:
            soup = registry.average(registry.checkpoints("detector")[-3:], run="detector-soup")
        """
        from tensorkeep.transfer.average import average

        listed = [refs] if isinstance(refs, str | Checkpoint) else refs
        return average(self._backend, [_ref(ref) for ref in listed], _run(run), weights, key)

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

        what: Any = target.ref if isinstance(target, Checkpoint) else target and _name(target)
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
