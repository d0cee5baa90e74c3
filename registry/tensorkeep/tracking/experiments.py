"""Finding or creating the MLflow experiment of a project."""

import secrets
from urllib.parse import urlsplit, urlunsplit

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tensorkeep.errors import ConflictError
from tensorkeep.tracking import uris
from tensorkeep.tracking.mlflow_client import Refusal, has_logged_models, or_refusal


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
    """The artifact location for a new experiment; None leaves the choice to MLflow.

    A logged model's files always lie under its experiment's location, so the location must be a
    `tensorkeep://` URI. Ordinary files still go where MLflow would put them: beside those of its
    first experiment.
    """
    first = or_refusal(client.get_experiment, "0")
    if isinstance(first, Refusal) or not has_logged_models(client, "0"):
        return None
    parts = urlsplit(first.artifact_location)
    name = f"tk-{secrets.token_hex(4)}"
    if parts.scheme == "tensorkeep":
        return urlunsplit(parts._replace(path=f"/{name}"))
    return uris.of_files(first.artifact_location.removesuffix("0"), name)
