"""Opening an MLflow, making a folder's embedded one, and telling MLflow's errors apart."""

import fcntl
import math
import re
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, Metric
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList

from tensorkeep.store.folder import fsync_directory
from tensorkeep.tracking import databricks, sqlite_uris, uris

P = ParamSpec("P")
T = TypeVar("T")


class Refusal(Enum):
    """The errors by which MLflow declines to show a thing, with their codes."""

    MISSING = "RESOURCE_DOES_NOT_EXIST"
    FORBIDDEN = "PERMISSION_DENIED"


def connect(uri: str, embedded: Path | None, registry: str | None = None) -> MlflowClient:
    """A client. A missing SQLite database is made. `registry` is a separate Model Registry."""
    databricks.refuse(uri, "The tracking URI")
    databricks.refuse(registry, "$MLFLOW_REGISTRY_URI")
    for path in filter(None, map(sqlite_uris.sqlite_file, (uri, registry))):
        if path.exists():
            continue
        if path == embedded:
            _create(path)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()  # SQLite would use the mode 0644, even if the umask lets the group write.
    return MlflowClient(uri, registry_uri=registry or uri)


def _create(path: Path) -> None:
    """Make the database under another name first: MLflow cannot open a half-made one."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    draft = path.with_name(f"{path.name}.new")
    with draft.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            draft.unlink(missing_ok=True)
            Path(f"{draft}-journal").unlink(missing_ok=True)
            draft.touch()  # For its mode, as in `connect`.
            files = uris.of_files(str(path.parent / uris.EMBEDDED_ARTIFACTS), "", embedded=True)
            SqlAlchemyStore(sqlite_uris.of_sqlite(draft), files).engine.dispose()
            if path.exists():  # A plain MLflow client has made its own meanwhile.
                draft.unlink()
            else:
                draft.rename(path)
                fsync_directory(path.parent)
        Path(lock.name).unlink(missing_ok=True)


def logged_model(client: MlflowClient, model_id: str) -> LoggedModel:
    """Get a logged model even if it is deleted, since its versions live on. The client hides it."""
    model: LoggedModel = client._tracking_client.store.get_logged_model(
        model_id, allow_deleted=True
    )
    return model


def usable_model(client: MlflowClient, model_id: str | None) -> LoggedModel | None:
    """The logged model, or None if it is deleted. A server with accounts calls that forbidden."""
    model = or_refusal(client.get_logged_model, model_id) if model_id else None
    return None if isinstance(model, Refusal) else model


def has_logged_models(client: MlflowClient, experiment_id: str) -> bool:
    """Whether this MLflow supports logged models, which came with version 3."""
    try:
        client.search_logged_models([experiment_id], max_results=1)
    except MlflowException as error:
        if not lacks_endpoint(error):
            raise
        return False
    return True


def all_pages(search: Callable[..., PagedList[T]], *arguments: Any) -> Iterator[T]:
    """The results of one of the client's searches. Each page is fetched when it is needed."""
    token = None
    while True:
        page = search(*arguments, page_token=token)
        yield from page
        if not (token := page.token):
            return


def lacks_endpoint(error: MlflowException) -> bool:
    return bool(error.error_code == "ENDPOINT_NOT_FOUND")


def or_refusal(call: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T | Refusal:
    """The call's result, or a `Refusal` if the thing is missing or hidden from this account."""
    try:
        return call(*arguments, **options)
    except MlflowException as error:
        if error.error_code not in {each.value for each in Refusal}:
            raise
        return Refusal(error.error_code)


def if_exists(call: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T | None:
    """The call's result, or None if MLflow has no such thing."""
    try:
        return call(*arguments, **options)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def log_metrics(client: MlflowClient, run_id: str, metrics: list[Metric]) -> None:
    """Safe to repeat. An older MLflow passes over a point that it has, unless that is a NaN."""
    try:
        client.log_batch(run_id, metrics)
    except MlflowException as error:
        if not re.search("unique|duplicate", error.message, re.IGNORECASE):
            raise

        def place(metric: Metric) -> tuple[str, int, int] | None:
            return (metric.key, metric.step, metric.timestamp) if math.isnan(metric.value) else None

        keys = {metric.key for metric in metrics if place(metric)}
        sent = {place(each) for key in keys for each in client.get_metric_history(run_id, key)}
        sent.discard(None)
        client.log_batch(run_id, [metric for metric in metrics if place(metric) not in sent])
