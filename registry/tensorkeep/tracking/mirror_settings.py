"""Which MLflow a registry is mirrored to: the one given, else remembered, else the default."""

import os
from pathlib import Path
from typing import Literal

from tensorkeep.catalog import runs, schema
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError, NotFoundError
from tensorkeep.repository.repository import Repository
from tensorkeep.settings import without_secrets
from tensorkeep.tracking import databricks
from tensorkeep.tracking.sqlite_uris import anchored, model_registry, of_sqlite, sqlite_file


def embedded_file(repo: Repository) -> Path | None:
    """Where a folder registry keeps its embedded MLflow's database; None for other registries."""
    return repo.location.folder and repo.location.folder / "mlflow.db"


class MirrorSettings:
    """Works out the tracking URI. `given` is the `mlflow=` argument of the `Registry`."""

    def __init__(self, repo: Repository, given: str | Literal[False] | None) -> None:
        databricks.refuse(given or None, "The tracking URI")
        self._repo, self._given = repo, given and anchored(given)
        self._embedded = embedded_file(repo)

    @property
    def uri(self) -> str | None:
        """Where runs are mirrored to; None for nowhere."""
        return None if self._given is False else self.known_uri

    @property
    def known_uri(self) -> str | None:
        """The MLflow that may know of checkpoints, even while mirroring is switched off."""
        try:
            return self._uri_from(self._repo.query(schema.header).mlflow)
        except NotFoundError:
            return self._uri_from(None)

    def _uri_from(self, remembered: str | None) -> str | None:
        setting = self._given or remembered or self._default()
        if setting == schema.MLFLOW_EMBEDDED and self._embedded:
            return of_sqlite(self._embedded)
        return None if setting == schema.MLFLOW_OFF else setting

    def _default(self) -> str | None:
        if self._given is False:
            return schema.MLFLOW_OFF
        embedded = schema.MLFLOW_EMBEDDED if self._embedded else None
        return anchored(os.environ.get("MLFLOW_TRACKING_URI", "")) or embedded

    def remember(self, tx: Tx, *, moved: bool = False, active_uri: str | None = None) -> None:
        """Store the tracking URI: retention must ask the MLflow that knows of the checkpoints.

        Another URI than the stored one is refused once a run is mirrored, unless the user says that
        MLflow has `moved`. `active_uri` is that of the caller's active MLflow run.
        """
        remembered = schema.header(tx).mlflow
        wanted = self._given or remembered or self._default()
        if self._embedded and sqlite_file(wanted) == self._embedded:
            wanted = schema.MLFLOW_EMBEDDED
        if moved and self._given is False:
            wanted = schema.MLFLOW_OFF
        if self._given is not False and wanted not in (None, schema.MLFLOW_OFF):
            source = "The registry's tracking URI" if remembered else "$MLFLOW_TRACKING_URI"
            databricks.refuse(wanted, source)
            databricks.refuse(active_uri, "The active MLflow run's tracking URI")
            # A registry that already uses its embedded MLflow ignores $MLFLOW_REGISTRY_URI.
            if not wanted == remembered == schema.MLFLOW_EMBEDDED:
                databricks.refuse(model_registry(), "$MLFLOW_REGISTRY_URI")
        if wanted == remembered:
            return
        if remembered and not moved and runs.any_mirrored(tx):
            raise ConflictError(
                f"The registry {self._repo.location.label} is mirrored to another MLflow "
                f"({without_secrets(remembered)}). Leave `mlflow` out; if that server has a new "
                "address, run `tensorkeep init --mlflow URI`."
            )
        schema.update(tx, mlflow=wanted)

    def may_be_mirrored(self, header: schema.Header) -> bool:
        """Whether MLflow must be asked about checkpoints that only a rebuild has found."""
        uri = self._uri_from(header.mlflow)
        if self._embedded and sqlite_file(uri) == self._embedded:
            with self._repo.database.read() as tx:
                return self._embedded.exists() or runs.any_mirrored(tx)
        return uri is not None
