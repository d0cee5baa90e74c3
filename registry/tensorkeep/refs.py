"""Names of runs, and references to checkpoints."""

import operator
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

from tensorkeep.errors import InvalidInputError
from tensorkeep.records import Checkpoint

DEFAULT_PROJECT = "default"
MAX_NAME = 200
MAX_METRIC_NAME = 500
_FORMS = (
    "run, run@latest, run@1200, run@best, run@best:val_loss:min, project/@best, run@id:… or "
    "models:/name@alias"
)


@dataclass(frozen=True)
class Target:
    """A run, or a whole project if `run` is None."""

    project: str
    run: str | None = None

    def __str__(self) -> str:
        return f"{self.project}/{self.run or ''}"

    @property
    def short(self) -> str:
        """The name as a user would type it, without the default project."""
        return self.run if self.run and self.project == DEFAULT_PROJECT else str(self)


@dataclass(frozen=True)
class Ranking:
    """A metric, and whether its lowest or its highest value is the best."""

    metric: str
    direction: Literal["min", "max"]

    def __str__(self) -> str:
        return f"{self.metric}:{self.direction}"


@dataclass(frozen=True)
class Reference:
    """A parsed reference. With no `step`, `id` or `best`, it names the run's latest checkpoint.

    Only with `best` may `run` be a whole project.
    """

    run: Target
    step: int | None = None
    id: str | None = None
    best: bool = False
    ranking: Ranking | None = None


def check_name(name: object, kind: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InvalidInputError(f"A {kind} needs a name that is text and not empty; got {name!r}.")
    if len(name) > MAX_NAME:
        raise InvalidInputError(f"A {kind}'s name has at most {MAX_NAME} characters; shorten it.")
    if "/" in name or "@" in name or not name.isprintable() or name == "models:":
        raise InvalidInputError(
            f"{name!r} cannot name a {kind}: references use '/', '@' and 'models:', and control "
            "characters cannot be shown. Choose another name."
        )
    return name


def check_metric_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_METRIC_NAME or not name.isprintable():
        raise InvalidInputError(
            f"A metric's name is printable text of 1 to {MAX_METRIC_NAME} characters; "
            f"got {name!r:.80}."
        )
    return name


def check_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        # Arithmetic such as `epoch * len(data) / batch` gives a float, or a tensor of one.
        value = step.item() if getattr(step, "shape", None) == () else step
        if not (isinstance(value, float) and value.is_integer()):
            raise InvalidInputError(f"A step is a whole number; got {step!r}.") from None
        number = int(value)
    if not -(2**63) <= number < 2**63 - 1:
        raise InvalidInputError(f"Step {number} does not fit in 64 bits.")
    return number


def parse_target(text: str, project: str = DEFAULT_PROJECT) -> Target:
    """Read `name`, `project/name` or `project/`. A bare name is a run in `project`."""
    if not isinstance(text, str):
        raise InvalidInputError(f"A run is named by text, as [project/]name; got {text!r}.")
    if "/" in text:
        project, text = text.split("/", 1)
        if not text:
            return Target(check_name(project, "project"))
    return Target(check_name(project, "project"), check_name(text, "run"))


def parse_run(text: str, project: str = DEFAULT_PROJECT) -> Target:
    """Like `parse_target`, but a whole project is refused."""
    target = parse_target(text, project)
    if target.run is None:
        raise InvalidInputError(f"{text!r} is a project. Name one of its runs, as {text}NAME.")
    return target


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A question with the `known` names that a mistyped one may stand for; empty with none."""
    names = {each.casefold(): each for each in sorted(known)}
    # `lr` is far from `optimizer.lr` by its letters, so the ends of names are compared too.
    ends = {re.split("[./]", folded)[-1]: each for folded, each in names.items()} | names
    close = [ends[each] for each in get_close_matches(name.casefold(), ends)]
    close += [each for folded, each in names.items() if name.casefold() in folded]
    return f"Did you mean {' or '.join([*dict.fromkeys(close)][:3])}?" if close else ""


def nearest(name: str, known: Collection[str], kind: str) -> str:
    """`did_you_mean`; or if no name is near, a sentence with the first few."""
    more = f" and {len(known) - 8:,} more" if len(known) > 8 else ""
    return did_you_mean(name, known) or f"The {kind} are {', '.join(sorted(known)[:8])}{more}."


def parse_ranking(text: object) -> Ranking:
    """Read `metric:min` or `metric:max`."""
    metric, _, direction = str(text).rpartition(":")
    metric, direction = metric.strip(), direction.strip().lower()
    if not isinstance(text, str) or not metric or direction not in ("min", "max"):
        raise InvalidInputError(
            f"{text!r} does not say whether lower or higher is better. "
            f"Write '{metric or text}:min' or '{metric or text}:max'."
        )
    return Ranking(metric, "min" if direction == "min" else "max")


def ref_text(ref: str | Checkpoint) -> str:
    if isinstance(ref, Checkpoint):
        return ref.ref
    if not isinstance(ref, str):
        raise InvalidInputError(f"{ref!r:.80} is not a reference. The forms are {_FORMS}.")
    return ref


def is_model_uri(ref: str) -> bool:
    return ref.startswith("models:/")


def parse_reference(text: str) -> Reference:
    name, at, selector = text.partition("@")
    run = parse_target(name) if selector.partition(":")[0] == "best" else parse_run(name)
    if not at or selector == "latest":
        return Reference(run)
    if selector == "best":
        return Reference(run, best=True)
    if selector.startswith("best:"):
        return Reference(run, best=True, ranking=parse_ranking(selector.removeprefix("best:")))
    if re.fullmatch(r"id:[0-9a-zA-Z]+", selector):
        return Reference(run, id=selector.removeprefix("id:"))
    if re.fullmatch(r"-?[0-9]{1,19}", selector):
        return Reference(run, step=check_step(int(selector)))
    raise InvalidInputError(f"{text!r} is not a reference. The forms are {_FORMS}.")
