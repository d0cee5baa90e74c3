"""What one token may reach. Every name that a request brings passes through here."""

from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from tensorkeep.api.direct import Direct
from tensorkeep.catalog import tokens
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import Status, Usage
from tensorkeep.refs import Target, is_model_uri, parse_reference, parse_run, parse_target


class ForbiddenError(InvalidInputError):
    """Says nothing of whether what was asked for exists."""


@dataclass(frozen=True)
class Access:
    direct: Direct
    token: tokens.Token

    def _own(self, target: Target) -> Target:
        project = self.token.project
        if project not in (None, target.project):
            raise ForbiddenError(
                f"The token {self.token.name!r} reaches only the project {project}, not {target}. "
                f"Name its runs as {project}/NAME, or use another token."
            )
        return target

    def run(self, text: str) -> Target:
        return self._own(parse_run(text))

    def target(self, text: str | None) -> Target | None:
        """With no text, all that the token reaches."""
        if text is not None:
            return self._own(parse_target(text))
        return None if self.token.project is None else Target(self.token.project)

    def ref(self, text: str) -> str:
        if self.token.project is None:
            return text
        if not is_model_uri(text):
            self._own(parse_reference(text).run)
            return text
        try:
            reference = self.direct.reference(text)
            # Its id, for the alias may move to another project before the next look.
            return f"{self._own(reference.run)}@id:{reference.id}"
        except (InvalidInputError, NotFoundError):
            # One answer for every cause: MLflow's names and aliases span all projects.
            raise NotFoundError(
                f"{text} names no checkpoint of the project {self.token.project}. "
                "Check the model's name and its alias or version in MLflow."
            ) from None

    def hold(self, chosen: str) -> str:
        return tokens.hold_id(self.token, chosen)

    def holder(self, given: str) -> str:
        return f"{given} with the token {self.token.name}"

    def check_evaluates(self) -> None:
        if self.token.scope != "evaluate":
            raise ForbiddenError(
                f"The token {self.token.name!r} may only read. For evaluation results, make one "
                "with `tensorkeep token create NAME --scope evaluate`."
            )

    def check_whole_registry(self) -> None:
        if self.token.project is not None:
            raise ForbiddenError(
                f"The token {self.token.name!r} reaches only the project {self.token.project}, "
                "and this concerns the whole registry. Use a token made without --project."
            )

    def usage(self) -> list[Usage]:
        rows = self.direct.usage()
        if self.token.project is None:
            return rows
        own = [row for row in rows if row.project == self.token.project]
        return [replace(own[0], project=None) if own else Usage(None, None, 0, 0, 0, 0, 0), *own]

    def status(self) -> Status:
        status = self.direct.status()
        if (project := self.token.project) is None:
            return status
        return Status(
            [run for run in status.retention_off if run.startswith(f"{project}/")], None, 0
        )


# The token was checked before routing. This only puts it in the OpenAPI description.
_BEARER = HTTPBearer(auto_error=False, description="What `tensorkeep token create` printed.")


async def _access(request: Request, _: Annotated[object, Depends(_BEARER)]) -> Access:
    access: Access = request.state.access
    return access


Caller = Annotated[Access, Depends(_access)]
