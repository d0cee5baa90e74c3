"""`Registry`: the way in to everything else. Heavy libraries load when a call needs them."""

from __future__ import annotations

import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep import configs, records
from tensorkeep.api.direct import Direct
from tensorkeep.api.reading import leased, reading
from tensorkeep.api.resolving import in_trash
from tensorkeep.api.source import Source
from tensorkeep.errors import InvalidInputError
from tensorkeep.maintenance import by_hand
from tensorkeep.metrics.values import as_floats
from tensorkeep.records import Checkpoint, RunInfo
from tensorkeep.refs import DEFAULT_PROJECT, Target, check_name, parse_run, parse_target, ref_text
from tensorkeep.retention.policy import Keep, from_rules
from tensorkeep.settings import registry_url, without_secrets
from tensorkeep.store.opening import canonical
from tensorkeep.vault.vault import Vault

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
    return None if target is None else parse_target(_name(target))


class Registry:
    """A folder, `postgresql://…` or `http(s)://…`; by default $TENSORKEEP_URL or ./.tensorkeep.

    Making one touches nothing. The first write creates the registry.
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
        self._source: Source
        if self._url.startswith(("http://", "https://")):
            from tensorkeep.remote.client import connect

            self._source = connect(self._url, token)
        else:
            self._source = Direct(Vault(self._url, place, mlflow))

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a spawned process can be given one. It opens connections of its own."""
        return partial(Registry, self._url, **self._options), ()

    def __repr__(self) -> str:
        return f"Registry({self.url!r})"

    @property
    def url(self) -> str:
        """Without its password."""
        return without_secrets(self._url)

    @property
    def mlflow_uri(self) -> str | None:
        """The tracking URI that runs are mirrored to; None if there is no mirror."""
        return self._vault.mlflow_uri

    @property
    def _direct(self) -> Direct:
        if not isinstance(self._source, Direct):
            raise InvalidInputError(
                f"{self.url} is a server, which offers reads, leases and evaluation results. For "
                "this call connect directly, with the registry's folder or postgresql:// URL."
            )
        return self._source

    @property
    def _vault(self) -> Vault:
        return self._direct.vault

    def _ask(self, checkpoint_ids: Collection[str]) -> dict[str, str] | None:
        return self._direct.mirror.registered(checkpoint_ids)

    # Training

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
    ) -> Run:
        """A taken name becomes `name_1`, `name_2`, …, unless `resume` continues that run."""
        from tensorkeep.api.run import Run
        from tensorkeep.api.starting import Started, start

        def begin() -> Started:
            return start(self._vault, name, project, config, keep, resume, signature)

        if distributed:
            from tensorkeep.api.distributed import start_together

            return start_together(self._direct, begin)
        return Run(self._direct, begin())

    # Looking

    def runs(self, project: str | None = None) -> list[RunInfo]:
        """Oldest first. Secrets in their configs are hidden."""
        scope = (
            None if project is None else Target(check_name(project.removesuffix("/"), "project"))
        )
        return self._source.runs(scope)

    def run(self, run: str | RunInfo | Run) -> RunInfo:
        return self._source.runs(parse_run(_name(run)))[0]

    def attempts(self, run: str | RunInfo | Run) -> list[records.Attempt]:
        """Each start and resumption of the run, with its config and environment."""
        return self._source.attempts(parse_run(_name(run)))

    def checkpoints(self, run: str | RunInfo | Run) -> list[Checkpoint]:
        """Oldest first, without the trash."""
        return self._source.checkpoints(parse_run(_name(run)))

    def history(
        self, run: str | RunInfo | Run, metric: str, *, abandoned: bool = False
    ) -> list[records.Point]:
        """One value per step; or, if `abandoned`, the points that later logging replaced."""
        series = self.series(run, metric, abandoned=abandoned)
        return list(map(records.Point, series.steps.tolist(), series.values.tolist()))

    def series(self, run: str | RunInfo | Run, metric: str, *, abandoned: bool = False) -> Series:
        """`history` as arrays, with times."""
        target = parse_run(_name(run))
        if training := sys.modules.get("tensorkeep.api.run"):
            training.flush_own(target)
        return self._source.series(target, metric, abandoned)

    def get(self, ref: Ref) -> Checkpoint:
        return self._source.get(ref_text(ref))

    def config(self, ref: Ref) -> Any:
        """The config that the checkpoint was saved under, as a Munch."""
        config = reading(self._source, ref_text(ref), lambda stored: stored.manifest.label.config)
        return configs.as_munch(config)

    def tensors(self, ref: Ref) -> list[records.TensorInfo]:
        from tensorkeep.weights.inspection import list_tensors

        return reading(self._source, ref_text(ref), list_tensors)

    def tensor_summary(self, ref: Ref, name: str) -> records.TensorSummary:
        from tensorkeep.weights.inspection import summarize

        return reading(self._source, ref_text(ref), lambda stored: summarize(stored, name))

    def diff(self, a: Ref, b: Ref, *, key: str | None = None) -> records.Diff:
        """How each of the weights, and the config, differs from `a` to `b`."""
        from tensorkeep.weights.inspection import diff

        source, refs = self._source, (ref_text(a), ref_text(b))
        return reading(
            source, refs[0], lambda x: reading(source, refs[1], lambda y: diff(x, y, key))
        )

    def attachments(self, target: str | RunInfo | Run | None = None) -> list[records.Attachment]:
        return self._source.attachments(_target(target))

    def attachment_path(self, attachment: records.Attachment) -> Path:
        """A local copy of attached samples."""
        from tensorkeep.api.attachments import local_copy

        ref = f"{attachment.project}/{attachment.run}@id:{attachment.id}"
        return reading(self._source, ref, local_copy)

    # Loading

    def load(self, ref: Ref, *, device: str | torch.device = "cpu") -> Any:
        """The whole state, with the types and names that it was saved with."""
        from tensorkeep.weights.devices import pick_device
        from tensorkeep.weights.loading import load_state

        chosen = pick_device(device)
        return reading(self._source, ref_text(ref), lambda stored: load_state(stored, chosen))

    def weights(
        self,
        ref: Ref,
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype | str | None = None,
        key: str | None = None,
        strip: Iterable[str] = (),
    ) -> OrderedDict[str, Any]:
        """The model's state dict, with normalized names. `dtype` converts its floats."""
        from tensorkeep.weights.devices import pick_device
        from tensorkeep.weights.loading import floating_dtype, load_weights

        prefixes = [strip] if isinstance(strip, str) else list(strip)
        options = pick_device(device), floating_dtype(dtype), key, prefixes
        return reading(self._source, ref_text(ref), lambda stored: load_weights(stored, *options))

    def load_into(
        self, model: torch.nn.Module, ref: Ref, *, strict: bool = True, key: str | None = None
    ) -> records.LoadReport:
        """Read straight into the model's tensors. After a CorruptError they are partly loaded."""
        from tensorkeep.weights.into import load_into

        return reading(self._source, ref_text(ref), lambda s: load_into(s, model, key, strict))

    def lease(self, ref: Ref) -> AbstractContextManager[Checkpoint]:
        """Keep the checkpoint while the `with` block runs."""
        return leased(self._source, ref_text(ref))

    # Evaluating and promoting

    def record(self, ref: Ref, metrics: Mapping[str, Any]) -> Checkpoint:
        """Attach results to a checkpoint, where `@best` and policies see them."""
        checkpoint = self._source.record(ref_text(ref), as_floats(metrics), "record")
        if isinstance(self._source, Direct):
            self._source.mirror.wake()
        return checkpoint

    def evaluations(self, ref: Ref) -> list[records.Evaluation]:
        return self._source.evaluations(ref_text(ref))

    def promote(self, ref: Ref, name: str, *, alias: str | None = None) -> records.ModelVersion:
        """Make the checkpoint a version in MLflow's Model Registry, which also protects it."""
        direct = self._direct
        with self.lease(ref) as checkpoint:
            with direct.vault.change() as tx:
                by_hand.outside_trash(tx, checkpoint)
                direct.vault.remember_mlflow(tx)
            return direct.mirror.promote(checkpoint, name, alias)

    def sync(self) -> records.SyncReport:
        """Send MLflow all that it has not heard yet."""
        self._vault.changed(self._vault.remember_mlflow)
        return self._direct.mirror.sync()

    # Retention

    def policies(self, target: str | RunInfo | Run | None = None) -> dict[str, Keep]:
        """The stored policies that bear on the target, by `project/run` or `project/`."""
        found = self._source.policies(_target(target))
        return {name: from_rules(rules) for name, rules in found.items()}

    def set_policy(self, target: str | RunInfo | Run, keep: Keep | None) -> None:
        """Store the policy of a run or of `project/`; None clears it. This removes nothing."""
        by_hand.check_keep(keep)
        scope = parse_target(_name(target))
        self._vault.open(create=scope.run is None)
        by_hand.set_policy(self._vault, scope, keep)

    def explain(self, target: str | RunInfo | Run | None = None) -> records.Plan:
        """Why each checkpoint is kept. Unlike a dry run, it goes by what MLflow said last."""
        return self._source.explain(_target(target))

    def prune(
        self,
        target: str | RunInfo | Run | None = None,
        *,
        keep: Keep | None = None,
        dry_run: bool = False,
    ) -> records.Plan:
        """Apply the stored policies, or `keep` for this call only. Removals go to the trash."""
        from tensorkeep.maintenance.prune import explain, prune

        by_hand.check_keep(keep)
        return (explain if dry_run else prune)(self._vault, _target(target), keep, self._ask)

    def pin(self, ref: Ref) -> Checkpoint:
        return by_hand.set_pinned(self._vault, self.get(ref), True)

    def unpin(self, ref: Ref) -> Checkpoint:
        return by_hand.set_pinned(self._vault, self.get(ref), False)

    def remove(self, ref: Ref) -> Checkpoint:
        """Move a checkpoint to the trash. One that is protected is refused, with the reason."""
        return by_hand.remove(self._vault, self.get(ref), self._ask)

    def undelete(self, ref: Ref) -> Checkpoint:
        """Take a checkpoint, or its optimizer state, back from the trash."""
        reference = self._direct.reference(ref_text(ref))
        return by_hand.undelete(self._vault, self._vault.query(lambda tx: in_trash(tx, reference)))

    def trash(self, target: str | RunInfo | Run | None = None) -> list[records.Trashed]:
        return self._source.trash(_target(target))

    def audit(
        self, target: str | RunInfo | Run | None = None, *, limit: int = 1000
    ) -> list[records.Event]:
        """The last removals, slimmings, pins and policy changes, oldest first."""
        return self._source.audit(_target(target), max(limit, 0))

    # Maintenance

    def usage(self) -> list[records.Usage]:
        """The whole registry first, then each project followed by its runs."""
        return self._source.usage()

    def status(self) -> records.Status:
        return self._source.status()

    def gc(self, *, empty_trash: bool = False) -> records.GcReport:
        """Free what has had its time in the trash, and what dead jobs left."""
        from tensorkeep.maintenance.collect import gc

        return gc(self._vault, self._ask, empty_trash=empty_trash)

    def compact(self) -> records.CompactReport:
        """Store older checkpoints as lossless differences from later ones."""
        from tensorkeep.maintenance.compact import compact

        return compact(self._vault, self._ask)

    def verify(self, *, progress: Callable[[int, int], None] | None = None) -> records.VerifyReport:
        """Read and check everything. `progress` gets the bytes done and the bytes in all."""
        from tensorkeep.maintenance.verify import verify

        return verify(self._vault, progress=progress)

    def rebuild(self) -> records.RebuildReport:
        """Recover from the store a catalog that was lost, or restored from an old backup."""
        from tensorkeep.maintenance.rebuild import rebuild

        return rebuild(self._vault)

    # Moving

    def import_path(
        self,
        path: str | os.PathLike[str],
        *,
        run: str | None = None,
        project: str = DEFAULT_PROJECT,
    ) -> list[Checkpoint]:
        """Import a file, a folder or a tree of runs. Returns the checkpoints that it made."""
        from tensorkeep.api.importing import import_path

        return import_path(self._direct, Path(path), run, project)

    def export(self, ref: Ref, path: str | os.PathLike[str], *, key: str | None = None) -> Path:
        """Write normalized weights as .safetensors, or the whole state as .pt."""
        from tensorkeep.api.exporting import export

        return export(self._source, ref_text(ref), Path(path), key)
