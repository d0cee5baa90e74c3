"""MLflow's Model Registry: which checkpoint a version points at, however it was registered."""

import math
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.tracking import uris
from tensorkeep.tracking.connection import if_exists, model_tags

_REFERENCE = re.compile(r"models:/(?P<name>[^/]+?)(?:@(?P<alias>[^/@]+)|/(?P<version>[^/]+))?/?")
_NEWEST_FIRST = ["last_updated_timestamp DESC", "name ASC", "version_number DESC"]
_PAGE = 200
# Versions do not commit in the order of their times, and a deletion shifts the pages of a listing.
_OVERLAP_MILLISECONDS = 300_000
_RELIST_SECONDS = 600


def reason(name: str, version: object) -> str:
    return f"registered in MLflow as {name}/{version}"


class Versions:
    """Remembers what each version points at, so a question costs one listing of the newest."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._targets: dict[tuple[str, str], str] = {}
        self._owners: dict[str, str | None] = {}
        self._newest = 0
        self._listed = -math.inf

    def registered(
        self, checkpoint_ids: Collection[str], models: Mapping[str, str]
    ) -> dict[str, str]:
        """`models` has the logged model of each checkpoint, as far as the catalog knows."""
        asked, found = set(checkpoint_ids), {}
        with self._lock:
            self._owners |= {model_id: owner for owner, model_id in models.items()}
            self._refresh()
            for key, target in list(self._targets.items()):
                if (owner := self._owner(target)) in asked and owner and owner not in found:
                    if if_exists(self._client.get_model_version, *key):
                        found[owner] = reason(*key)
                    else:
                        del self._targets[key]
        return found

    def resolve(self, reference: str, owner_of_model: Callable[[str], str | None]) -> str:
        parts = _REFERENCE.fullmatch(reference)
        if parts is None or not (
            parts.lastgroup != "name" or uris.MODEL_ID.fullmatch(parts["name"])
        ):
            raise InvalidInputError(
                f"{reference!r} is not a reference. Write models:/name@alias or models:/name/3."
            )
        target = (
            parts["name"]
            if parts.lastgroup == "name"
            else self._target(self._version(reference, **parts.groupdict()))
        )
        if target and (owner := owner_of_model(target) or self._owner(target)):
            return owner
        raise NotFoundError(
            f"{reference} is not a tensorkeep checkpoint. Load it with MLflow itself."
        )

    def _version(self, reference: str, name: str, alias: str | None, version: str) -> ModelVersion:
        model = if_exists(self._client.get_registered_model, name)
        if model is None:
            raise NotFoundError(
                f"MLflow has no model named {name!r}. `tensorkeep promote` registers one."
            )
        latest = {each.current_stage.lower(): each.version for each in model.latest_versions}
        newest = max(map(int, latest.values()), default=None)
        number: int | str | None
        if (alias or version).lower() == "latest":
            number = newest
        elif alias:
            number = model.aliases.get(alias)
        else:
            number = (
                version if re.fullmatch(r"[0-9]{1,9}", version) else latest.get(version.lower())
            )
        if number and (found := if_exists(self._client.get_model_version, name, str(number))):
            return found
        raise NotFoundError(
            f"MLflow has no {reference}. The newest version of {name} is {newest}; "
            f"its aliases: {', '.join(sorted(model.aliases)) or 'none'}."
        )

    def _refresh(self) -> None:
        whole = time.monotonic() > self._listed + _RELIST_SECONDS
        since, newest = 0 if whole else self._newest - _OVERLAP_MILLISECONDS, self._newest
        for version in self._all():
            if (changed := version.last_updated_timestamp or 0) < since:
                break
            newest = max(newest, changed)
            key = version.name, str(version.version)
            if target := self._target(version):
                self._targets[key] = target
            else:
                self._targets.pop(key, None)
        self._newest = newest
        if whole:
            self._listed = time.monotonic()

    def _all(self) -> Iterator[ModelVersion]:
        token = None
        while True:
            page = self._client.search_model_versions(None, _PAGE, _NEWEST_FIRST, token)
            yield from page
            if not (token := page.token):
                return

    def _target(self, version: ModelVersion) -> str | None:
        """The id of a checkpoint or of a logged model."""
        source = version.source or ""
        if source.startswith("models:/") and not uris.MODEL_ID.search(source):
            # A copy of another version, which may be gone by now.
            locate = self._client.get_model_version_download_uri
            source = if_exists(locate, version.name, version.version) or ""
        if pointer := uris.pointer(source):
            return pointer.id
        if model_id := uris.MODEL_ID.search(source):
            return model_id[0]
        if by_name := re.fullmatch(r"runs:/(\w+)/([\w-]+-step--?\d+)/?", source):
            return self._named(*by_name.groups())
        return None

    def _named(self, run_id: str, name: str) -> str | None:
        run = if_exists(self._client.get_run, run_id)
        if run is None:
            return None
        models = self._client.search_logged_models([run.info.experiment_id], f"name = '{name}'")
        return next((each.model_id for each in models if each.source_run_id == run_id), None)

    def _owner(self, target: str) -> str | None:
        if not uris.MODEL_ID.fullmatch(target):
            return target
        if target not in self._owners:
            try:
                tags = model_tags(self._client, target)
            except MlflowException as error:
                if error.error_code != "PERMISSION_DENIED":
                    raise
                tags = {}  # Another team's.
            self._owners[target] = tags.get(uris.CHECKPOINT_TAG)
        return self._owners[target]
