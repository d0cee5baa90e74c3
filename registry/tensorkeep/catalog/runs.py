"""Runs: their names, their owners and their attempts."""

import itertools
import shlex
import socket
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.liveness import is_live, term
from tensorkeep.catalog.tables import attempts, events, registry, runs, tokens
from tensorkeep.errors import ConflictError, NotFoundError
from tensorkeep.records import Attempt, RunStatus, moment
from tensorkeep.refs import DEFAULT_PROJECT, Target, nearest


class RunRow(NamedTuple):
    id: int
    key: str
    project: str
    name: str
    status: RunStatus
    owner: str
    updated: float
    pruned_under: str | None
    retention: bool
    removed: float | None
    """When it went to the trash."""

    @property
    def target(self) -> Target:
        return Target(self.project, self.name)


class GoneError(ConflictError):
    def __init__(self) -> None:
        super().__init__("The run was removed for good. `tensorkeep audit` says by whom.")


_BRIEF = sa.select(*(runs.c[name] for name in RunRow._fields), runs.c.process, runs.c.expires)
_BY_NAME = _BRIEF.where(
    runs.c.project == sa.bindparam("project"), runs.c.name == sa.bindparam("name")
)
_BY_ID = _BRIEF.where(runs.c.id == sa.bindparam("id"))
_RUNNING_ELSEWHERE = _BRIEF.add_columns(runs.c.host).where(
    runs.c.status == "running", runs.c.host != sa.bindparam("host")
)
OUTSIDE_TRASH = runs.c.removed.is_(None)
_REBUILT = "rebuilt"
"""The owner of a run that is called finished only because a rebuild could not tell."""


def within(target: Target | None) -> sa.ColumnElement[bool]:
    if target is None:
        return sa.true()
    project = runs.c.project == target.project
    return project if target.run is None else sa.and_(project, runs.c.name == target.run)


def status_of(tx: Tx, row: Any) -> RunStatus:
    lost = row.status == "running" and not is_live(tx, row)
    return "lost" if lost else row.status


def _brief(tx: Tx, row: Any) -> RunRow:
    run = RunRow(*row[:-2])
    return run._replace(status=status_of(tx, row)) if run.status == "running" else run


def where(tx: Tx, *conditions: sa.ColumnElement[bool]) -> list[RunRow]:
    return [_brief(tx, row) for row in tx.rows(_BRIEF.where(*conditions).order_by(runs.c.id))]


def find(tx: Tx, target: Target | None, *, with_trash: bool = False) -> list[RunRow]:
    return where(tx, within(target), sa.true() if with_trash else OUTSIDE_TRASH)


def projects(tx: Tx) -> list[str]:
    return sorted(tx.scalars(sa.select(runs.c.project).where(OUTSIDE_TRASH).distinct()))


def check_project(tx: Tx, project: str) -> None:
    if tx.first(sa.select(runs.c.id).where(runs.c.project == project).limit(1)) is None:
        known = projects(tx) if _may_name_others(tx, project) else []
        hint = f"{nearest(project, known, 'projects')} " if known else ""
        raise NotFoundError(f"No project {project}. {hint}`tensorkeep runs` lists all.")


def exists(tx: Tx, run_id: int) -> bool:
    return tx.first(_BY_ID, id=run_id) is not None


def by_id(tx: Tx, run_id: int) -> RunRow:
    if (row := tx.first(_BY_ID, id=run_id)) is None:
        raise GoneError
    return _brief(tx, row)


def by_key(tx: Tx, key: str) -> RunRow | None:
    return next(iter(where(tx, runs.c.key == key)), None)


def named(tx: Tx, target: Target) -> RunRow | None:
    """It may be in the trash."""
    row = tx.first(_BY_NAME, project=target.project, name=target.run)
    return _brief(tx, row) if row else None


def get(tx: Tx, target: Target, *, with_trash: bool = False) -> RunRow:
    if (run := named(tx, target)) is None:
        raise NotFoundError(f"No run {target}. {_hint(tx, target)}`tensorkeep runs` lists all.")
    if run.removed is not None and not with_trash:
        raise NotFoundError(in_trash(run))
    return run


def in_trash(run: RunRow) -> str:
    """What to say of a run that is in the trash."""
    return (
        f"Run {run.target} is in the trash, since {moment(run.removed or 0):%Y-%m-%d at %H:%M} "
        f"UTC. `tensorkeep undelete --run {shlex.quote(run.target.short)}` brings it back."
    )


def check_writable(run: RunRow) -> RunRow:
    if run.removed is not None:
        raise ConflictError(f"{in_trash(run)} Until it is freed, its name stays taken.")
    return run


def _may_name_others(tx: Tx, project: str) -> bool:
    """A token that is bound to this project must not learn the names of other projects."""
    bound = sa.select(tokens.c.name).where(tokens.c.project == project, tokens.c.revoked.is_(None))
    return tx.first(bound.limit(1)) is None


def _hint(tx: Tx, target: Target) -> str:
    others = _may_name_others(tx, target.project)
    e = events.c
    ended = sa.select(events).where(e.target == str(target), e.action.in_(["rename", "remove run"]))
    if event := tx.first(ended.order_by(e.id.desc()).limit(1)):
        when = f"on {moment(event.time):%Y-%m-%d at %H:%M} UTC by {event.actor}"
        now = by_id(tx, event.run_id).target if exists(tx, event.run_id) else None
        if now is None:
            return f"It was {'renamed' if event.action == 'rename' else 'removed'} {when}. "
        if others or now.project == target.project:
            return f"It was renamed {when}, and is now {now.short}. "
    namesakes = sa.select(runs.c.project).where(runs.c.name == target.run, OUTSIDE_TRASH)
    found = tx.scalars(namesakes.order_by(runs.c.project).limit(5)) if others else []
    meant = [Target(project, target.run) for project in found]
    if not meant:
        names = sa.select(runs.c.name).where(runs.c.project == target.project, OUTSIDE_TRASH)
        close = get_close_matches(target.run or "", tx.scalars(names), n=1)
        meant = [Target(target.project, name) for name in close]
    if not meant and others and target.project == DEFAULT_PROJECT and target.run in projects(tx):
        meant = [Target(target.run or "")]
    return f"Did you mean {' or '.join(each.short for each in meant)}? " if meant else ""


def answers_to(tx: Tx, run_id: int, name: Target) -> bool:
    """Whether it has that name, or has had it."""
    row = tx.first(sa.select(runs.c.project, runs.c.name, runs.c.former).where(runs.c.id == run_id))
    return Target(row.project, row.name) == name or str(name) in (row.former or ())


def _names_starting(project: str, stem: str) -> sa.Select[Any]:
    like = runs.c.name.startswith(stem, autoescape=True)
    return sa.select(runs.c.name).where(runs.c.project == project, like)


def free_name(tx: Tx, target: Target, *, bare: bool, taken: Collection[str]) -> str:
    """The first free one of `name` (only if `bare`), `name_1`, `name_2`, …"""
    base = target.run or ""
    used = set(tx.scalars(_names_starting(target.project, base)))
    numbered = (f"{base}_{number}" for number in itertools.count(1))
    names = itertools.chain([base] if bare else [], numbered)
    return next(name for name in names if name not in used and name not in taken)


def last_numbered(tx: Tx, target: Target) -> str | None:
    """The newest run among `name_1`, `name_2`, …"""
    stem = f"{target.run}_"
    query = _names_starting(target.project, stem).where(OUTSIDE_TRASH)
    names = tx.scalars(query.order_by(runs.c.id.desc()))
    return next((n for n in names if n.startswith(stem) and n[len(stem) :].isdecimal()), None)


def create(tx: Tx, target: Target, config: dict[Any, Any], created: float | None = None) -> RunRow:
    """Add a run that is finished and has no owner. `take_over` starts it."""
    insert = runs.insert().values(
        project=target.project,
        name=target.run,
        status="finished",
        owner="",
        process="",
        expires=0,
        created=created or tx.now,
        updated=tx.now,
        config=config,
        retention=True,
    )
    if tx.sqlite:
        # A process may still hold the id of a run that is gone, and must not reach another by it.
        taken = sa.select(sa.func.coalesce(sa.func.max(runs.c.id), 0)).scalar_subquery()
        last = sa.select(sa.func.max(taken, registry.c.last_freed_run))
        insert = insert.values(id=tx.scalar(last) + 1)
    return by_id(tx, tx.scalar(insert.returning(runs.c.id)))


def update(tx: Tx, run_id: int, **values: Any) -> None:
    tx.execute(runs.update().where(runs.c.id == run_id).values(**values))


def set_retention(tx: Tx, target: Target | None, on: bool) -> int:
    """Turn retention on or off. Returns the number of runs that this changed."""
    differing = runs.update().where(within(target), runs.c.retention != on)
    return tx.execute(differing.values(retention=on, pruned_under=None))


def any_mirrored(tx: Tx) -> bool:
    return tx.first(sa.select(runs.c.id).where(runs.c.mlflow_run_id.is_not(None))) is not None


def config_and_signature(tx: Tx, run_id: int) -> tuple[dict[Any, Any], dict[str, Any] | None]:
    row = tx.first(sa.select(runs.c.config, runs.c.signature).where(runs.c.id == run_id))
    return (row.config, row.signature) if row else ({}, None)


def add_attempt(
    tx: Tx, run_id: int, token: str, config: dict[Any, Any], environment: dict[str, Any]
) -> None:
    row = {"token": token, "run_id": run_id, "config": config, "environment": environment}
    tx.execute(attempts.insert().values(**row, started=tx.now))


def _term(tx: Tx) -> dict[str, Any]:
    return term(tx) | {"host": socket.gethostname()}


def live_elsewhere(tx: Tx, host: str) -> tuple[str, Target] | None:
    """Another host than this, and a live run whose rows are written from there."""
    rows = tx.rows(_RUNNING_ELSEWHERE, host=host)
    return next(((r.host, Target(r.project, r.name)) for r in rows if is_live(tx, r)), None)


def take_over(tx: Tx, run_id: int, token: str, config: dict[Any, Any]) -> None:
    """Make the attempt with this `token` the run's owner."""
    update(tx, run_id, status="running", owner=token, config=config, updated=tx.now, **_term(tx))


def follow(tx: Tx, run_id: int) -> None:
    """Have the run count as running, with no owner, for as long as a copy repeats this."""
    update(tx, run_id, status="running", owner="", **_term(tx))


def doubt_status(tx: Tx, run_id: int) -> None:
    """The run has saved since the catalog last knew of it, so it may not have finished."""
    finished = runs.update().where(runs.c.id == run_id, runs.c.status == "finished")
    tx.execute(finished.values(owner=_REBUILT))


def in_doubt(tx: Tx, project: Target) -> list[RunRow]:
    """Those that nothing has resumed since `doubt_status`."""
    return where(tx, within(project), OUTSIDE_TRASH, runs.c.owner == _REBUILT)


def of_attempt(tx: Tx, token: str) -> int | None:
    run_id: int | None = tx.scalar(sa.select(attempts.c.run_id).where(attempts.c.token == token))
    return run_id


def note_restore(tx: Tx, token: str, step: int) -> None:
    first = sa.and_(attempts.c.token == token, attempts.c.restored_step.is_(None))
    tx.execute(attempts.update().where(first).values(restored_step=step))


def check_owner(tx: Tx, run_id: int, token: str) -> None:
    """With no `token`, as for an import, the run need only be outside the trash."""
    run = check_writable(by_id(tx, run_id))
    if token and run.owner != token:
        raise ConflictError(
            f"Run {run.target} was resumed elsewhere, and the newer process owns it now. "
            "Stop this one, or save under another name."
        )


def heartbeat(tx: Tx, run_id: int, token: str) -> None:
    owned = runs.update().where(runs.c.id == run_id, runs.c.owner == token, OUTSIDE_TRASH)
    tx.execute(owned.values(**_term(tx)))


def end(tx: Tx, run_id: int, token: str, status: RunStatus) -> bool:
    """Set the run's last status. Returns False if another process has taken the run over."""
    owned = runs.update().where(runs.c.id == run_id, runs.c.owner == token)
    return tx.execute(owned.values(status=status)) > 0


def list_attempts(tx: Tx, run_id: int) -> list[Attempt]:
    rows = tx.rows(sa.select(attempts).where(attempts.c.run_id == run_id).order_by(attempts.c.id))
    return [Attempt(moment(r.started), r.config, r.environment, r.restored_step) for r in rows]
