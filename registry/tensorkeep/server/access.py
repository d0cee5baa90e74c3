"""What one token may reach. Every name that a request brings passes through here."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from tensorkeep.backend.interface import RunHandle
from tensorkeep.backend.local import references
from tensorkeep.backend.local.backend import LocalBackend
from tensorkeep.backend.reads import with_key
from tensorkeep.catalog import audit, checkpoints, runs, tokens
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import Permissions, Status, Token, TokenScope, Usage
from tensorkeep.refs import (
    Target,
    check_name,
    is_model_uri,
    parse_reference,
    parse_run,
    parse_target,
)
from tensorkeep.tracking import names

_NEEDED_FOR = {
    "evaluate": "evaluation results",
    "train": "writing to runs",
    "manage": "pins, removals, renames, promotions, pruning and a project's policy",
}


class ForbiddenError(InvalidInputError):
    """The token may not do this. The message must not reveal whether the thing exists."""


@dataclass(frozen=True)
class Access:
    backend: LocalBackend
    token: Token

    def own(self, target: Target) -> Target:
        project = self.token.project
        if project not in (None, target.project):
            raise ForbiddenError(
                f"The token {self.token.name!r} reaches only the project {project}, not {target}. "
                f"Name its runs as {project}/NAME, or use another token."
            )
        return target

    def run(self, text: str) -> Target:
        return self.own(parse_run(text))

    def project(self, name: str) -> str:
        return self.own(Target(check_name(name, "project"))).project

    def writing(self, run: str, attempt: str) -> RunHandle:
        """The run that the attempt started, whatever it is called by now; else the one named."""
        named = self.run(run)

        def find(tx: Tx) -> RunRow:
            if not attempt:
                return runs.get(tx, named)
            run_id = runs.of_attempt(tx, attempt)
            row = None if run_id is None else runs.by_id(tx, run_id)
            if row is None or self.token.project not in (None, row.project):
                raise NotFoundError(
                    f"The server does not know this start of {named}; the run was removed for "
                    "good, or the catalog replaced. Start the run again, with resume=True."
                )
            return row

        row = self.backend.repo.query(find)
        return RunHandle(row.id, row.target, attempt, {}, None)

    def target(self, text: str | None) -> Target | None:
        """With no text, all that the token reaches."""
        if text is not None:
            return self.own(parse_target(text))
        return None if self.token.project is None else Target(self.token.project)

    def ref(self, text: str) -> str:
        if self.token.project is None:
            return text
        if not is_model_uri(text):
            reference = parse_reference(text)
            if reference.id is not None:
                return self._by_id(reference.run, reference.id)
            self.own(reference.run)
            return text
        try:
            reference = references.parse(self.backend.repo, self.backend.mirror, text)
            # Pass on the id, since the alias may move to another project after this check.
            return f"{self.own(reference.run)}@id:{reference.id}"
        except (InvalidInputError, NotFoundError):
            # One answer for every cause: MLflow's names and aliases span all projects.
            raise NotFoundError(
                f"{text} names no checkpoint of the project {self.token.project}. "
                "Check the model's name and its alias or version in MLflow."
            ) from None

    def with_key(self, text: str, key: str | None) -> tuple[str, str | None]:
        """Like `ref`, for a read of weights: a model version brings its own key."""
        self.ref(text)
        found, key = with_key(self.backend, text, key)
        return self.ref(found), key  # Checked again, since an alias may have moved meanwhile.

    def _by_id(self, named: Target, checkpoint_id: str) -> str:
        """What counts is the project that the checkpoint is in now, not the one that is named."""

        def look(tx: Tx) -> tuple[Target, bool]:
            if row := checkpoints.by_id(tx, checkpoint_id):
                home = Target(row.checkpoint.project, row.checkpoint.run)
                return home, runs.answers_to(tx, row.run_id, named)
            event = audit.removal(tx, checkpoint_id)
            return parse_run(event.target) if event else named, False

        home, answers = self.backend.repo.query(look)
        if home.project != self.token.project:
            raise references.no_such_id(self.own(named), checkpoint_id)
        return f"{home if answers else self.own(named)}@id:{checkpoint_id}"

    def hold(self, chosen: str) -> str:
        return tokens.hold_id(self.token, chosen)

    def holder(self, given: str) -> str:
        return f"{given} with the token {self.token.name}"

    @property
    def permissions(self) -> Permissions:
        return Permissions(self.token.scope, self.token.project, direct=False)

    def may(self, scope: TokenScope) -> bool:
        return self.permissions.allows(scope)

    def check(self, scope: TokenScope) -> None:
        if not self.may(scope):
            has = (
                "may only read"
                if self.token.scope == "read"
                else f"has the scope {self.token.scope}"
            )
            raise ForbiddenError(
                f"The token {self.token.name!r} {has}. For {_NEEDED_FOR[scope]}, make one "
                f"with `tensorkeep token create NAME --scope {scope}`."
            )

    def check_model(self, name: str, alias: str | None) -> None:
        """MLflow's names span all projects, so a project's token may add only to its own models."""
        if self.token.project is None:
            return
        names.check_promotion(name, alias)
        for uri in [f"models:/{name}/latest", *([f"models:/{name}@{alias}"] if alias else [])]:
            if not self._is_free_or_own(uri):
                raise ForbiddenError(
                    f"The token {self.token.name!r} reaches only the project {self.token.project}, "
                    f"and the model {name!r} is not that project's. Choose another name."
                )

    def _is_free_or_own(self, uri: str) -> bool:
        if self.backend.mirror.settings.uri is None:
            return True
        try:
            checkpoint_id, _ = self.backend.mirror.resolve(uri)
        except NotFoundError:
            return True
        except InvalidInputError:  # A version that is no checkpoint.
            return False
        row = self.backend.repo.query(lambda tx: checkpoints.by_id(tx, checkpoint_id))
        return row is not None and row.checkpoint.project == self.token.project

    def check_whole_registry(self) -> None:
        if self.token.project is not None:
            raise ForbiddenError(
                f"The token {self.token.name!r} reaches only the project {self.token.project}, "
                "and this concerns the whole registry. Use a token made without --project."
            )

    def usage(self) -> list[Usage]:
        rows = self.backend.upkeep.usage()
        if self.token.project is None:
            return rows
        own = [row for row in rows if row.project == self.token.project]
        return [replace(own[0], project=None) if own else Usage(None, None, 0, 0, 0, 0, 0), *own]

    def status(self) -> Status:
        status = self.backend.upkeep.status()
        if (project := self.token.project) is None:
            return status
        return Status(
            [run for run in status.retention_off if run.startswith(f"{project}/")], None, 0
        )


# The token was checked before routing. This only puts it in the OpenAPI description.
_BEARER = HTTPBearer(auto_error=False, description="What `tensorkeep token create` printed.")


def _needing(scope: TokenScope) -> Any:
    async def checked(request: Request, _: Annotated[object, Depends(_BEARER)]) -> Access:
        access: Access = request.state.access
        access.check(scope)
        return access

    return Depends(checked)


Caller = Annotated[Access, _needing("read")]
Evaluator = Annotated[Access, _needing("evaluate")]
Trainer = Annotated[Access, _needing("train")]
Manager = Annotated[Access, _needing("manage")]
