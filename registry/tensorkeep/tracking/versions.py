"""MLflow's Model Registry: which checkpoint a version points at, however it was registered."""

import math
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from tensorkeep.catalog.versions import Details, VersionKey
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.tracking import uris
from tensorkeep.tracking.mlflow_client import (
    Refusal,
    all_pages,
    if_exists,
    logged_model,
    or_refusal,
)

_REFERENCE = re.compile(r"models:/(?P<name>[^/]+?)(?:@(?P<alias>[^/@]+)|/(?P<version>[^/]+))?/?")
_NEWEST_FIRST = ["last_updated_timestamp DESC", "name ASC", "version_number DESC"]
_PAGE = 200
# A refresh looks this far back past the last one: versions do not commit in the order of their
# timestamps, and a deletion shifts the pages of a listing.
_OVERLAP_MILLISECONDS = 300_000
_RELIST_SECONDS = 600

Resolved = tuple[str, str | None]
"""The id of a checkpoint, and the key that its version was promoted with."""


class Absence(Enum):
    """Why a Model Registry does not show a version that once pointed at a checkpoint."""

    HIDDEN = auto()
    DELETED = auto()
    """The registered model exists, but this version of it does not."""
    UNKNOWN = auto()
    """The whole model is missing, or the version points at something else."""


class NoModelError(NotFoundError):
    """The Model Registry has no model of that name, though another may."""


class VersionIndex:
    """Caches what the versions of one Model Registry point at, and lists only what has changed."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._targets: dict[VersionKey, str] = {}
        self._owners: dict[str, str | None] = {}
        self._newest: tuple[int, VersionKey] | None = None
        self._listed = -math.inf

    def registered(
        self, checkpoint_ids: Collection[str], models: Mapping[str, str]
    ) -> dict[str, dict[VersionKey, Details]]:
        """The versions of each checkpoint. `models` has their logged models, where known."""
        asked = set(checkpoint_ids)
        found: dict[str, dict[VersionKey, Details]] = {}
        with self._lock:
            self._owners |= {model_id: owner for owner, model_id in models.items()}
            self._refresh()
            for key, target in sorted(self._targets.items()):
                if (owner := self._owner(target)) and owner in asked:
                    if isinstance(state := self.state(key, owner), Details):
                        found.setdefault(owner, {})[key] = state
                    else:
                        del self._targets[key]
        return found

    def checkpoint_ids(self) -> set[str]:
        """What its versions point at, or did: checkpoints of any registry."""
        with self._lock:
            self._refresh()
            return set(filter(None, map(self._owner, self._targets.values())))

    def state(self, key: VersionKey, checkpoint_id: str) -> Details | Absence:
        version = or_refusal(self._client.get_model_version, *key)
        if version is Refusal.MISSING:
            model = if_exists(self._client.get_registered_model, key[0])
            return Absence.DELETED if model else Absence.UNKNOWN
        # A server blanks the source of a version whose run the account may not see.
        if version is Refusal.FORBIDDEN or not version.source:
            return Absence.HIDDEN
        target = self._target(version)
        if not target or self._owner(target) != checkpoint_id:
            return Absence.UNKNOWN
        pointer = uris.pointer(self._source(version))
        chosen = (pointer.key, pointer.model) if pointer else (None, None)
        return Details(tuple(sorted(version.aliases)), *chosen, version.creation_timestamp / 1000)

    def resolve(self, reference: str, owner_of_model: Callable[[str], str | None]) -> Resolved:
        """What a `models:/` reference to a version or model id names."""
        parts, pointer = _REFERENCE.fullmatch(reference), None
        if parts and parts.lastgroup != "name":
            version = self._version(reference, **parts.groupdict())
            pointer = uris.pointer(self._source(version))
            target = pointer.id if pointer else self._target(version)
        elif parts and uris.MODEL_ID.fullmatch(parts["name"]):
            target = parts["name"]
        else:
            raise InvalidInputError(
                f"{reference!r} is not a reference. Write models:/name@alias or models:/name/3."
            )
        if target and (owner := owner_of_model(target) or self._owner(target)):
            return owner, pointer.key if pointer else None
        raise NotFoundError(
            f"{reference} is not a tensorkeep checkpoint. Load it with MLflow itself."
        )

    def _version(self, reference: str, name: str, alias: str | None, version: str) -> ModelVersion:
        model = if_exists(self._client.get_registered_model, name)
        if model is None:
            raise NoModelError(
                f"MLflow has no model named {name!r}. `tensorkeep promote` registers one."
            )
        latest = {each.current_stage.lower(): each.version for each in model.latest_versions}
        newest = max(map(int, latest.values()), default=None)
        number: int | str | None
        if (alias or version).lower() == "latest":
            number = newest
        elif alias:
            number = model.aliases.get(alias)
        elif re.fullmatch(r"[0-9]{1,9}", version):
            number = version
        else:
            number = latest.get(version.lower())
        if number and (found := if_exists(self._client.get_model_version, name, str(number))):
            return found
        raise NotFoundError(
            f"MLflow has no {reference}. The newest version of {name} is {newest}; "
            f"its aliases: {', '.join(sorted(model.aliases)) or 'none'}."
        )

    def _refresh(self) -> None:
        """List the versions that have changed since the last call; now and then, all of them."""
        known = None if time.monotonic() > self._listed + _RELIST_SECONDS else self._newest
        newest, since = None, 0
        for version in all_pages(self._client.search_model_versions, None, _PAGE, _NEWEST_FIRST):
            key = version.name, str(version.version)
            if (changed := version.last_updated_timestamp or 0) < since:
                break
            newest = newest or (changed, key)
            # Stop early only after meeting the last listing's newest version. Without it, this may
            # be another database.
            if (changed, key) == known:
                since = changed - _OVERLAP_MILLISECONDS
            if target := self._target(version):
                self._targets[key] = target
            else:
                self._targets.pop(key, None)
        else:
            self._listed = time.monotonic()
        self._newest = newest

    def _source(self, version: ModelVersion) -> str:
        source = version.source or ""
        if source.startswith("models:/") and not uris.MODEL_ID.search(source):
            # A copy of another version, which may be gone by now.
            locate = self._client.get_model_version_download_uri
            source = if_exists(locate, version.name, version.version) or ""
        return source

    def _target(self, version: ModelVersion) -> str | None:
        """What a version points at: the id of a checkpoint or of a logged model."""
        source = self._source(version)
        if pointer := uris.pointer(source):
            return pointer.id
        if model_id := uris.MODEL_ID.search(source):
            return model_id[0]
        if by_name := re.fullmatch(r"runs:/(\w+)/([\w-]+-step--?\d+)/?", source):
            return self._model_named(*by_name.groups())
        return None

    def _model_named(self, run_id: str, name: str) -> str | None:
        run = or_refusal(self._client.get_run, run_id)
        if isinstance(run, Refusal):
            return None
        models = self._client.search_logged_models([run.info.experiment_id], f"name = '{name}'")
        return next((each.model_id for each in models if each.source_run_id == run_id), None)

    def _owner(self, target: str) -> str | None:
        """The id of the checkpoint behind a `_target`."""
        if not uris.MODEL_ID.fullmatch(target):
            return target
        if target not in self._owners:
            model = or_refusal(logged_model, self._client, target)
            # A logged model that this account may not see is taken to be another team's.
            tags = {} if isinstance(model, Refusal) else model.tags
            self._owners[target] = tags.get(uris.CHECKPOINT_TAG)
        return self._owners[target]
