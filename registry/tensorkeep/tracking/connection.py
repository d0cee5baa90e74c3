"""Opening an MLflow, and making the embedded one."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tensorkeep.tracking import uris
from tensorkeep.vault import sqlite_uris

P = ParamSpec("P")
T = TypeVar("T")


def connect(uri: str, embedded: Path | None) -> MlflowClient:
    if embedded is None or sqlite_uris.sqlite_file(uri) != embedded:
        return MlflowClient(uri)
    if not embedded.exists():
        _create(embedded)
    return MlflowClient(uri, registry_uri=uri)


def _create(path: Path) -> None:
    """Build it under another name: MLflow cannot open a database whose making was cut short."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    draft = path.with_name(f"{path.name}.new")
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with draft.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                draft.unlink(missing_ok=True)
                Path(f"{draft}-journal").unlink(missing_ok=True)
                files = uris.of_files(str(path.parent / uris.EMBEDDED_ARTIFACTS), "", embedded=True)
                SqlAlchemyStore(sqlite_uris.of_sqlite(draft), files).engine.dispose()
                if path.exists():  # A plain MLflow client has made its own meanwhile.
                    draft.unlink()
                else:
                    draft.rename(path)
                    os.fsync(folder)
            Path(lock.name).unlink(missing_ok=True)
    finally:
        os.close(folder)


def model_tags(client: MlflowClient, model_id: str) -> dict[str, str]:
    """Those of a deleted logged model too, which the client hides: its versions live on."""
    store = client._tracking_client.store
    model = if_exists(store.get_logged_model, model_id, allow_deleted=True)
    return dict(model.tags) if model else {}


def if_exists(call: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T | None:
    """The call's result, or None if MLflow has no such thing."""
    try:
        return call(*arguments, **options)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
