"""What MLflow last said of its model versions, so that listings need not wait for it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog import checkpoints, tables
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import within
from tensorkeep.records import RegisteredVersion, moment
from tensorkeep.refs import Target

VersionKey = tuple[str, str]
"""A model's name, and a version's number."""

_REGISTERED = "registered in MLflow as "
_c = tables.checkpoints.c


class Details(NamedTuple):
    """What is known of a version besides its checkpoint. The names of the fields are stored."""

    aliases: tuple[str, ...] = ()
    key: str | None = None
    model: str | None = None
    created: float | None = None


def reason(versions: Iterable[VersionKey]) -> str | None:
    """Why a checkpoint with these versions stays. The column `registered` has this text."""
    listed = ", ".join(f"{name}/{version}" for name, version in dict.fromkeys(versions))
    return _REGISTERED + listed if listed else None


def remembered(text: str | None) -> list[VersionKey]:
    """The versions that a `reason` names. No model's name holds a slash."""
    return re.findall(r"([^/]+)/(\d+)(?:, |$)", (text or "").removeprefix(_REGISTERED))


def _known(tx: Tx, target: Target | None) -> Iterator[tuple[str, dict[VersionKey, Details]]]:
    """The id of each registered checkpoint, and its versions. Pruning notes no details."""
    query = sa.select(_c.id, _c.registered, _c.versions).join(tables.runs)
    for each, text, stored in tx.rows(query.where(within(target), _c.registered.is_not(None))):
        yield each, {key: Details(**(stored or {}).get(key, {})) for key in remembered(text)}


def _stored(versions: Mapping[VersionKey, Details]) -> dict[VersionKey, Any] | None:
    return {key: details._asdict() for key, details in versions.items()} or None


def registered_ids(tx: Tx) -> set[str]:
    return set(tx.scalars(sa.select(_c.id).where(_c.registered.is_not(None))))


def find(tx: Tx, target: Target | None) -> list[RegisteredVersion]:
    """By name, and then by number."""
    known = dict(_known(tx, target))
    found = [
        RegisteredVersion(
            *(name, int(number), details.aliases, row.checkpoint),
            key=details.key,
            model=details.model,
            created=None if details.created is None else moment(details.created),
            confirmed=None if row.confirmed is None else moment(row.confirmed),
        )
        for each, row in checkpoints.by_ids(tx, known).items()
        for (name, number), details in known[each].items()
    ]
    return sorted(found, key=lambda each: (each.name, each.version))


def confirm(tx: Tx, checkpoint_id: str, versions: Mapping[VersionKey, Details]) -> None:
    """Note that MLflow has just said that these, and no others, are a checkpoint's versions."""
    said = {"registered": reason(versions), "versions": _stored(versions), "confirmed": tx.now}
    checkpoints.update(tx, [checkpoint_id], **said)


def describe(tx: Tx, checkpoint_id: str, key: VersionKey, details: Details) -> None:
    """Note the details of a version that was just made. Its aliases leave the model's others."""
    for each, before in list(_known(tx, None)):
        now = dict(before)
        for other, old in before.items():
            if other[0] == key[0]:
                left = tuple(alias for alias in old.aliases if alias not in details.aliases)
                mine = (each, other) == (checkpoint_id, key)
                now[other] = details if mine else old._replace(aliases=left)
        if each == checkpoint_id and now.keys() == {key}:
            confirm(tx, each, now)
        elif now != before:
            checkpoints.update(tx, [each], versions=_stored(now))
