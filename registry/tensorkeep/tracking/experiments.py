"""Projects as experiments."""

import secrets
from urllib.parse import urlsplit, urlunsplit

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tensorkeep.errors import ConflictError
from tensorkeep.tracking import uris
from tensorkeep.tracking.connection import if_exists


def experiment_id(client: MlflowClient, project: str) -> str:
    experiment = client.get_experiment_by_name(project)
    if experiment is None:
        try:
            return client.create_experiment(project, _location(client))
        except MlflowException:
            if (experiment := client.get_experiment_by_name(project)) is None:
                raise
    if experiment.lifecycle_stage != "active":
        raise ConflictError(
            f"MLflow's experiment {project!r} is deleted, and its name stays taken. Bring it back "
            f"with `mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return str(experiment.experiment_id)


def _location(client: MlflowClient) -> str | None:
    """A logged model's files always lie under its experiment's location, so that must be ours.

    Ordinary files still go where MLflow would put them: beside those of its first experiment.
    """
    first = if_exists(client.get_experiment, "0")
    if first is None:
        return None
    parts = urlsplit(first.artifact_location)
    name = f"tk-{secrets.token_hex(4)}"
    if parts.scheme == "tensorkeep":
        return urlunsplit(parts._replace(path=f"/{name}"))
    return uris.of_files(first.artifact_location.removesuffix("0"), name)
