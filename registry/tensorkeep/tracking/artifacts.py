"""The artifact repository behind `tensorkeep://` URIs.

A checkpoint or its logged model is a folder whose files are made on demand: `model_folder` says
which. Every other file is an ordinary one, and is passed on to an ordinary repository.
"""

import os
import posixpath
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import mlflow
from mlflow.entities import FileInfo
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import RESOURCE_DOES_NOT_EXIST
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from tensorkeep.api.registry import Registry, backend_of
from tensorkeep.backend.reads import reading
from tensorkeep.errors import ConflictError, NotFoundError, TensorkeepError, UnavailableError
from tensorkeep.formats.writer import write_bytes
from tensorkeep.signals import Until
from tensorkeep.tracking import model_folder, names, sqlite_uris, uris
from tensorkeep.tracking.mlflow_client import if_exists, logged_model
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

T = TypeVar("T")

_MODEL_FOLDER = re.compile(rf".*/models/({uris.MODEL_ID.pattern})/artifacts")
# Set in an MLflow server's own processes: where it keeps what clients send to mlflow-artifacts:/.
_SERVED_FROM = "_MLFLOW_SERVER_ARTIFACT_DESTINATION"


def _write(name: str, path: Path, files: model_folder.Files) -> None:
    if name not in files:
        message = f"The checkpoint has no {name}. Its files are {', '.join(files)}."
        raise MlflowException(message, RESOURCE_DOES_NOT_EXIST)
    write_bytes(files[name](), path)


class CheckpointArtifacts(ArtifactRepository):
    """Serves weights from a tensorkeep registry, and other files from MLflow's usual store."""

    def list_artifacts(self, path: str | None = None) -> list[FileInfo]:
        listed = self._files.list_artifacts(path) if self._files else []
        if pointer := self._checkpoint_at(path or ""):
            try:
                made = self._reading(pointer, list)
            except MlflowException:
                if self._files is None:
                    raise
                # A logged model's ordinary files need no registry. The download gives the error.
                made = [model_folder.WEIGHTS]
            paths = (posixpath.join(path or "", name) for name in made)
            ordinary = {each.path for each in listed}
            listed += [FileInfo(each, False, None) for each in paths if each not in ordinary]
        return listed

    def _download_file(self, remote_file_path: str, local_path: str) -> None:
        folder, name = posixpath.split(remote_file_path)
        pointer = self._checkpoint_at(posixpath.join(remote_file_path, ".."))
        name = name or posixpath.basename(urlsplit(self.artifact_uri).path)
        if self._files and (pointer is None or self._is_ordinary(folder, name)):
            self._files._download_file(remote_file_path, local_path)
        elif pointer:
            self._reading(pointer, partial(_write, name, Path(local_path)))
        else:
            raise MlflowException(
                f"A checkpoint has no {remote_file_path}.", RESOURCE_DOES_NOT_EXIST
            )

    def _is_ordinary(self, folder: str, name: str) -> bool:
        """Whether someone logged that file to the logged model. The weights cannot be replaced."""
        listed = self._files.list_artifacts(folder) if self._files else []
        return name != model_folder.WEIGHTS and name in (Path(each.path).name for each in listed)

    def log_artifact(self, local_file: str, artifact_path: str | None = None) -> None:
        self._writable().log_artifact(local_file, artifact_path)

    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        self._writable().log_artifacts(local_dir, artifact_path)

    def delete_artifacts(self, artifact_path: str | None = None) -> None:
        """Delete only ordinary files: `mlflow gc` calls this even if a version needs weights."""
        if self._files:
            self._files.delete_artifacts(artifact_path)

    def _writable(self) -> ArtifactRepository:
        if self._files is None:
            raise MlflowException.invalid_parameter_value("A checkpoint cannot take more files.")
        return self._files

    @cached_property
    def _tracking(self) -> str:
        return self.tracking_uri or mlflow.get_tracking_uri()

    @cached_property
    def _folder(self) -> Path | None:
        """The folder of MLflow's SQLite file. The stored URIs are stale if it has been moved."""
        database = sqlite_uris.sqlite_file(self._tracking)
        return database.absolute().parent if database else None

    @cached_property
    def _files(self) -> ArtifactRepository | None:
        """The repository of the ordinary files; None for a URI that names only a checkpoint."""
        parts, root = urlsplit(self.artifact_uri), uris.field(self.artifact_uri, "at")
        if not root:
            return None
        if parts.netloc == "folder":
            folder = self._folder / uris.EMBEDDED_ARTIFACTS if self._folder else Path(root)
            root = folder.as_uri()
        elif root.startswith("mlflow-artifacts:") and (served := os.environ.get(_SERVED_FROM)):
            root = served.rstrip("/") + urlsplit(root).path
        path = posixpath.normpath("/" + parts.path.lstrip("/"))
        return get_artifact_repository(root.rstrip("/") + path, self._tracking, self.registry_uri)

    def _checkpoint_at(self, path: str) -> uris.Pointer | None:
        """The checkpoint whose folder `path` is."""
        parts = urlsplit(self.artifact_uri)
        whole = posixpath.normpath(posixpath.join("/", parts.path, path))
        if parts.netloc == "checkpoints":
            pointer = uris.pointer(parts._replace(path=whole).geturl())
            return pointer if pointer and pointer.folder == whole.lstrip("/") else None
        found = _MODEL_FOLDER.fullmatch(whole)
        if found is None:
            return None
        model = if_exists(logged_model, mlflow.MlflowClient(self._tracking), found[1])
        return uris.pointer(model.tags.get(uris.URI_TAG, "")) if model else None

    def _reading(self, pointer: uris.Pointer, work: Callable[[model_folder.Files], T]) -> T:
        """Find the checkpoint's registry, and do `work` on the files of its folder."""

        def on_files(stored: StoredCheckpoint) -> T:
            return work(model_folder.files(stored, pointer.key, pointer.model))

        # A server named by MLflow's data must not be sent this user's $TENSORKEEP_TOKEN.
        recorded = None if pointer.registry.startswith("http") else pointer.registry
        urls = [self._folder and str(self._folder), os.environ.get("TENSORKEEP_URL"), recorded]
        causes = []
        for url in dict.fromkeys(filter(None, urls)):
            try:
                registry = Registry(url, mlflow=False)
                checkpoint = registry.get(f"{pointer.run}@id:{pointer.id}")
            except (NotFoundError, UnavailableError, ConflictError) as error:
                causes.append(str(error))
                continue
            try:
                return reading(backend_of(registry), checkpoint.ref, on_files, Until.WAIT)
            except TensorkeepError as error:
                raise MlflowException(str(error)) from error
        raise MlflowException(
            f"The checkpoint {pointer.run}@id:{pointer.id} was not found; set $TENSORKEEP_URL to "
            f"its registry. {names.shown(' '.join(causes[-2:]))}",
            RESOURCE_DOES_NOT_EXIST,
        )
