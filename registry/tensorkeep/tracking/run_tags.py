"""Telling MLflow how a run was tidied: its name, tags and note, and its removal."""

import hashlib
import json
from collections.abc import Callable, Iterator

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag, ViewType
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NOTE

from tensorkeep.annotations import NOTE, Annotations
from tensorkeep.catalog import outbox
from tensorkeep.catalog.outbox import MlflowRun
from tensorkeep.catalog.runs import RunRow
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.repository.repository import Repository
from tensorkeep.tracking import names, uris
from tensorkeep.tracking.mlflow_client import if_exists, or_refusal

_REMOVED = "tensorkeep.removed"


def identity(registry_id: str, run: RunRow) -> dict[str, str]:
    """The tags by which a rebuilt catalog finds the run in MLflow again.

    A rebuild keeps the id of a run that was ever tidied, and only the name of any other.
    """
    digest = hashlib.sha256(str(run.target).encode()).hexdigest()[:16]
    return {uris.RUN_TAG: f"{registry_id}-{digest}", uris.RUN_ID_TAG: run.key}


def candidates(
    client: MlflowClient, experiments: list[str], registry_id: str, run: RunRow
) -> Iterator[Run]:
    """The MLflow runs that may mirror it: by its id, and then by its name."""
    by_id = f"tags.`{uris.RUN_ID_TAG}` = '{run.key}'"
    for found in client.search_runs(experiments, by_id, ViewType.ALL):
        if found.data.tags.get(uris.RUN_TAG, "").startswith(registry_id):
            yield found
    by_name = f"tags.`{uris.RUN_TAG}` = '{identity(registry_id, run)[uris.RUN_TAG]}'"
    for found in client.search_runs(experiments, by_name, ViewType.ACTIVE_ONLY):
        if _REMOVED not in found.data.tags:
            yield found


def of_parents(checkpoint: Checkpoint) -> dict[str, str]:
    listed = json.dumps(checkpoint.parents, ensure_ascii=False)
    return {"tensorkeep.parents": names.value(listed)} if checkpoint.parents else {}


def describe(
    client: MlflowClient, run_id: str, name: Target, own: Annotations, identity: dict[str, str]
) -> None:
    """`identity` is empty for the caller's own MLflow run, which keeps the name that it has."""
    remote = client.get_run(run_id)
    wanted = {MLFLOW_RUN_NOTE if k == NOTE else names.key(k): text for k, (text, _) in own.items()}
    wanted |= {"tensorkeep.ref": str(name)} | identity
    texts = {key: names.value(text) for key, text in wanted.items() if text is not None}
    # Only a rename changes the name, so one that someone gave the run in MLflow stays until then.
    if identity and remote.data.tags.get(uris.RUN_TAG) != identity[uris.RUN_TAG]:
        client.update_run(run_id, name=name.run)
    if changed := texts.items() - remote.data.tags.items():
        client.log_batch(run_id, tags=[RunTag(*each) for each in changed])
    for key in (wanted.keys() - texts.keys()) & remote.data.tags.keys():
        client.delete_tag(run_id, key)


def set_removed(client: MlflowClient, run: MlflowRun, *, removed: bool) -> Run | None:
    """Delete the run in MLflow's own reversible way, or undo that. Returns it if it is active.

    A caller's own run is only tagged; so is one that the account may not delete.
    """
    if not run.id or (remote := if_exists(client.get_run, run.id)) is None:
        return None
    active = remote.info.lifecycle_stage == "active"
    if removed and active:
        client.set_tag(run.id, _REMOVED, "true")
        if not run.borrowed:
            or_refusal(client.delete_run, run.id)
    elif not removed and _REMOVED in remote.data.tags:
        if not active:
            client.restore_run(run.id)
        client.delete_tag(run.id, _REMOVED)
    remote = client.get_run(run.id)
    return remote if remote.info.lifecycle_stage == "active" else None


def send_farewell(
    repo: Repository, connect: Callable[[str], MlflowClient], main_uri: str, run_id: int
) -> int:
    """Send what a run that was freed has left in the outbox. Returns how many messages."""
    messages = repo.query(lambda tx: outbox.next_messages(tx, run_id, 100))
    for message in messages:
        run = MlflowRun(**message.payload["run"])
        client = connect(run.uri or main_uri)
        for model_id in filter(None, message.payload["models"]):
            or_refusal(client.delete_logged_model, model_id)
        set_removed(client, run, removed=True)
        with repo.database.write() as tx:
            outbox.drop(tx, message)
    return len(messages)
