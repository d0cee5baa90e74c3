"""What the calls of `Registry` share: the backend, and reading their arguments."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sized
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkeep.backend.interface import Backend
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import Checkpoint, RunInfo, TrashedRun
from tensorkeep.refs import Target, check_name, parse_run, parse_target, ref_text
from tensorkeep.training.open_runs import await_saves, await_saves_for

if TYPE_CHECKING:
    from tensorkeep.api.run import Run

log = logging.getLogger("tensorkeep")

Ref = str | Checkpoint
Listing = TypeVar("Listing", bound=Sized)


def id_of(run: object) -> str:
    """Empty for a name, and for a run of an older server."""
    if isinstance(run, RunInfo):
        return run.id
    return str(owned.handle.key) if (owned := getattr(run, "_owned", None)) else ""


def project_of(name: str | None) -> str | None:
    """`project/`, however it was given."""
    bare = name.removesuffix("/") if isinstance(name, str) else name
    return None if name is None else f"{check_name(bare, 'project')}/"


def ref_of(ref: Ref) -> str:
    text = ref_text(ref)
    await_saves_for(text)
    return text


class Calls:
    _backend: Backend

    def _name(self, run: str | RunInfo | Run | TrashedRun) -> Any:
        """An object stands for its run, whatever that is called by now, and not for its name."""
        if isinstance(run, str) or not hasattr(run, "project"):
            return run
        now = (key := id_of(run)) and self._backend.runs.name_of(key)
        return str(now or f"{run.project}/{run.name}")

    def _target(self, target: str | RunInfo | Run | None) -> Target | None:
        """This, `_run` and `ref_of` first wait for this process's saves, so a call sees them."""
        parsed = None if target is None else parse_target(self._name(target))
        await_saves(parsed)
        return parsed

    def _run(self, run: str | RunInfo | Run) -> Target:
        parsed = parse_run(self._name(run))
        await_saves(parsed)
        return parsed

    def _listed(
        self, target: str | RunInfo | Run | None, ask: Callable[[Target | None], Listing]
    ) -> Listing:
        """A listing. If it is empty because there is no such project, that is warned of."""
        found = ask(scope := self._target(target))
        if not len(found) and scope and not scope.run:
            try:
                self._backend.runs.check_project(scope.project)
            except NotFoundError as error:
                log.warning("%s", error)
            except InvalidInputError:
                pass  # An older server cannot be asked.
        return found
