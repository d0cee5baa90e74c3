"""The entry point that every MLflow process loads, while MLflow itself is half imported."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow.store.artifact.artifact_repo import ArtifactRepository


def repository(
    artifact_uri: str, tracking_uri: str | None = None, registry_uri: str | None = None
) -> "ArtifactRepository":
    """The artifact repository for a ``tensorkeep://`` URI."""
    from tensorkeep.tracking.artifacts import CheckpointArtifacts

    return CheckpointArtifacts(artifact_uri, tracking_uri, registry_uri)
