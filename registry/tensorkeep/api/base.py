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


def name_of(run: str | RunInfo | Run | TrashedRun) -> Any:
    return (
        run if isinstance(run, str) or not hasattr(run, "project") else f"{run.project}/{run.name}"
    )


def project_of(name: str | None) -> str | None:
    """`project/`, however it was given."""
    bare = name.removesuffix("/") if isinstance(name, str) else name
    return None if name is None else f"{check_name(bare, 'project')}/"


def target_of(target: str | RunInfo | Run | None) -> Target | None:
    """This, `run_of` and `ref_of` first wait for this process's own saves, so a call sees them."""
    parsed = None if target is None else parse_target(name_of(target))
    await_saves(parsed)
    return parsed


def run_of(run: str | RunInfo | Run) -> Target:
    parsed = parse_run(name_of(run))
    await_saves(parsed)
    return parsed


def ref_of(ref: Ref) -> str:
    text = ref_text(ref)
    await_saves_for(text)
    return text


class Calls:
    _backend: Backend

    def _listed(
        self, target: str | RunInfo | Run | None, ask: Callable[[Target | None], Listing]
    ) -> Listing:
        """A listing. If it is empty because there is no such project, that is warned of."""
        found = ask(scope := target_of(target))
        if not len(found) and scope and not scope.run:
            try:
                self._backend.runs.check_project(scope.project)
            except NotFoundError as error:
                log.warning("%s", error)
            except InvalidInputError:
                pass  # An older server cannot be asked.
        return found
