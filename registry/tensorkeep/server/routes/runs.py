"""The routes that find runs and tidy them: tags, notes, names and the trash."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from tensorkeep import annotations, records
from tensorkeep.backend.interface import Results
from tensorkeep.errors import NotFoundError
from tensorkeep.refs import Target
from tensorkeep.server.access import Access, Caller, Manager, Trainer
from tensorkeep.server.replies import as_json
from tensorkeep.server.routes.changes import Body
from tensorkeep.server.routes.listings import Run, Within

router = APIRouter(prefix="/v1", tags=["Runs"])

Key = Annotated[str, Field(pattern=r"^[0-9a-f]{20}$")]


class OfRun(Body):
    run: str


class Annotation(OfRun):
    tags: dict[str, str | None] = Field(default_factory=dict, description="null removes one.")
    note: str | None = Field(None, description="Empty text removes it.")


class Renaming(OfRun):
    name: str = Field(description="The new one, as `project/name`.")
    id: Key | None = Field(None, description="The run's. With it, the request is safe to repeat.")


class Removal(OfRun):
    dry_run: bool = False


def _named(caller: Access, key: str) -> Target:
    name = caller.backend.runs.name_of(key)
    if name is None or caller.token.project not in (None, name.project):
        raise NotFoundError(f"No run has the id {key}.")
    return name


def _scope(caller: Access, project: str | None) -> Target | None:
    return caller.target(None) if project is None else Target(caller.project(project))


@router.get("/runs/search")
@as_json
def search(
    caller: Caller,
    project: str | None = None,
    where: Annotated[str | None, Query(description="Such as `lr<0.01 status=finished`.")] = None,
    sort: Annotated[str | None, Query(description="Such as `val_loss:min`.")] = None,
) -> list[records.RunInfo]:
    """Filter and rank runs. An unknown project, key or metric is a 404 with the nearest names."""
    return caller.backend.runs.search(_scope(caller, project), where, sort)


@router.get("/runs/standings")
@as_json
def standings(
    caller: Caller, metric: str, project: str | None = None
) -> dict[str, records.Standing]:
    """By each run's id: the metric's last, least and greatest value."""
    return caller.backend.runs.standings(_scope(caller, project), metric)


@router.get("/results")
@as_json
def results(caller: Caller, run: Run) -> Results:
    """By metric: the step, value and time of what was recorded on the run's checkpoints."""
    return caller.backend.runs.results(caller.run(run))


@router.get("/project", status_code=204)
def check_project(caller: Caller, name: str) -> None:
    """404, with the nearest names, unless the project has a run."""
    caller.backend.runs.check_project(caller.project(name))


@router.get("/runs/name")
@as_json
def name_of(caller: Caller, key: Annotated[Key, Query(alias="id")]) -> str:
    """What the run with this id is called now."""
    return str(_named(caller, key))


@router.patch("/runs")
@as_json
def annotate(caller: Trainer, body: Annotation) -> records.RunInfo:
    """Set or remove tags, and the note."""
    changes = annotations.changes(body.tags, body.note)
    return caller.backend.runs.annotate(caller.run(body.run), changes)


@router.post("/runs/rename")
@as_json
def rename(caller: Manager, body: Renaming) -> records.RunInfo:
    """Give a run another name, or move it to another project."""
    run = _named(caller, body.id) if body.id else caller.run(body.run)
    return caller.backend.runs.rename(run, caller.run(body.name))


@router.get("/trash/runs")
@as_json
def trashed_runs(caller: Caller, target: Within = None) -> list[records.TrashedRun]:
    """The runs that can still be undeleted."""
    return caller.backend.retention.trashed_runs(caller.target(target))


@router.post("/trash/runs")
@as_json
def remove_run(caller: Caller, body: Removal) -> records.TrashedRun:
    """Move a run to the trash, which needs a `manage` token. Any token may ask for a dry run."""
    if not body.dry_run:
        caller.check("manage")
    return caller.backend.retention.remove_run(caller.run(body.run), body.dry_run)


@router.post("/undelete/runs")
@as_json
def undelete_run(caller: Manager, body: OfRun) -> records.RunInfo:
    """Take a run back from the trash. One that is not there is left as it is."""
    with suppress(NotFoundError):
        return caller.backend.retention.undelete_run(caller.run(body.run))
    caller.backend.repo.catch_up()
    return caller.backend.runs.find(caller.run(body.run))[0]
