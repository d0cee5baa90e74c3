"""Whether checkpoints are registered, from all that the catalog and MLflow remember of them.

A listing that shows no version proves nothing if MLflow's database is a new one, or hides models
from the account. So a checkpoint counts as unregistered only if its logged model is there, and
MLflow reports each version that it was known to have as gone.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from mlflow import MlflowClient
from mlflow.utils.mlflow_tags import MLFLOW_MODEL_VERSIONS

from tensorkeep.catalog.database import batches
from tensorkeep.catalog.outbox import MlflowCheckpoint
from tensorkeep.catalog.versions import Details, VersionKey, reason, remembered
from tensorkeep.maintenance.protection import no_answer
from tensorkeep.tracking import uris
from tensorkeep.tracking.mlflow_client import Refusal, all_pages, logged_model, or_refusal
from tensorkeep.tracking.versions import Absence, VersionIndex

IF_GONE = "if it is gone for good, run `tensorkeep sync --forget`"

Tags = Mapping[str, str]


def recorded(tags: Tags) -> list[VersionKey]:
    """The versions that were ever made of a logged model, as MLflow notes them on it."""
    with suppress(KeyError, TypeError, ValueError):
        listed = json.loads(tags[MLFLOW_MODEL_VERSIONS])
        return [(str(each["name"]), str(int(each["version"]))) for each in listed]
    return []


class Registration(NamedTuple):
    """What the MLflows say of one checkpoint and of the versions that point at it."""

    model: Tags | Refusal | None
    """The tags of its logged model; None if it never had one."""
    versions: dict[VersionKey, Details]
    hidden: list[VersionKey]
    lost: list[VersionKey]
    """Known versions that are missing, with no sign that this is the MLflow that had them."""

    def answer(self, absent: str | None) -> str | None:
        """Why the checkpoint must stay, or None. `absent` names a database that is missing."""
        if absent:
            return no_answer(f"{absent}. Put it back; {IF_GONE}")
        if self.versions:
            return reason([*self.versions, *self.hidden])
        if self.hidden:
            name, version = self.hidden[0]
            return no_answer(f"this account may not see whether {name}/{version} still exists")
        if self.model is Refusal.FORBIDDEN:
            return no_answer("this account may not see the logged models")
        if self.model is Refusal.MISSING:
            return no_answer(f"it has lost what it knew. Restore its database; {IF_GONE}")
        if self.lost:
            name, version = self.lost[0]
            return no_answer(
                f"{name}/{version} is not there, and its database may have been replaced; {IF_GONE}"
            )
        return None


def assess(
    notes: Mapping[str, MlflowCheckpoint],
    trackers: Sequence[MlflowClient],
    registries: Sequence[VersionIndex],
    *,
    callers: Collection[VersionIndex],
    embedded: bool,
) -> dict[str, Registration]:
    """The registration of checkpoints, by id.

    Their logged models lie in `trackers`, and their versions in `registries`. `callers` are those
    of the `registries` that belong to the MLflow of a caller's active run. `embedded` says that the
    only tracker is the folder's embedded MLflow.
    """
    models = {each: noted.model_id for each, noted in notes.items() if noted.model_id}
    tags = _tags(trackers, models.values())
    listed = [registry.registered(notes, models) for registry in registries]
    found = {}
    for each, noted in notes.items():
        model = tags.get(noted.model_id or "")
        own = model if isinstance(model, Mapping) else {}
        known = remembered(noted.registered)
        # A logged model that is still there proves that its database was not replaced. That says
        # nothing of other Model Registries, which the first release did not note.
        vouched = bool(own) and not noted.run.elsewhere and (embedded or uris.NOTED_TAG in own)
        status = Registration(model, {}, [], [])
        for versions in listed:
            status.versions.update(versions.get(each, {}))
        for key in dict.fromkeys([*known, *recorded(own)]):
            if key in status.versions:
                continue
            states = {registry: registry.state(key, each) for registry in registries}
            # `promote` never uses a caller's MLflow, so a model there may only share the name.
            deleted = any(
                state is Absence.DELETED and (registry not in callers or key in recorded(own))
                for registry, state in states.items()
            )
            if there := [state for state in states.values() if isinstance(state, Details)]:
                status.versions[key] = there[0]
            elif Absence.HIDDEN in states.values():
                status.hidden.append(key)
            elif key in known and not vouched and not deleted:
                status.lost.append(key)
        found[each] = status
    return found


def _tags(trackers: Sequence[MlflowClient], model_ids: Iterable[str]) -> dict[str, Tags | Refusal]:
    """The tags of each logged model, from the first MLflow that shows it."""
    found: dict[str, Tags | Refusal] = dict.fromkeys(model_ids, Refusal.MISSING)
    for client in trackers:
        for batch in batches(each for each, tags in found.items() if isinstance(tags, Refusal)):
            searched = set()
            for model_id in batch:
                if not isinstance(found[model_id], Refusal):
                    continue
                model = or_refusal(logged_model, client, model_id)
                if isinstance(model, Refusal):
                    if model is Refusal.FORBIDDEN:
                        found[model_id] = model
                    continue
                found[model_id] = model.tags
                # The others are mostly in the same experiment, where one search finds them all.
                if len(batch) > 2 and model.experiment_id not in searched:
                    searched.add(model.experiment_id)
                    among = f"model_id IN ({', '.join(map(repr, batch))})"
                    others = all_pages(client.search_logged_models, [model.experiment_id], among)
                    found |= {other.model_id: other.tags for other in others}
    return found
