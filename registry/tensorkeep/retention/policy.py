"""`Keep`: a retention policy, checked when it is made."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from difflib import get_close_matches
from typing import Any

import durationpy

from tensorkeep.errors import InvalidInputError
from tensorkeep.refs import Ranking, Target, parse_ranking
from tensorkeep.units import parse_duration, parse_size

_KEEPING = ("last", "best", "every", "within", "daily", "weekly")
_COUNTS = ("last", "top", "every", "daily", "weekly", "optimizer_last", "best_runs", "samples_last")


@dataclass(frozen=True, kw_only=True, repr=False)
class Keep:
    """A retention policy: which checkpoints stay. The others go to the trash.

    A checkpoint stays if any of the rules, `last` to `weekly`, keeps it. So does a run's latest,
    except under `idle`. The limits `optimizer_last`, `idle`, `max_bytes` and `best_runs` then take
    from what the rules keep. Nothing is taken from a checkpoint that is pinned, leased, registered
    in MLflow or awaited by a watcher.

    Args:
        last: Keep this many, of those saved last.
        best: Keep the best by a metric, given as `"val_loss:min"` or `"accuracy:max"`, or by each
            of a list of those. Nothing is removed from a run until a checkpoint has the metric.
        top: How many to keep for each metric in `best`.
        every: Keep the first in each span of this many steps: for 1000, in 0–999, 1000–1999, ….
        within: Keep all that were saved within this time of the run's latest. It is a timedelta,
            or text such as `"90m"`, `"12h"`, `"2d"` or `"4w"`.
        daily: Keep the newest of each day (UTC), for the last this many days that have one.
        weekly: Keep the newest of each ISO week, for the last this many weeks that have one.
        optimizer_last: Keep the optimizer's state only in the last this many of those that the
            rules keep. The older ones keep their weights and the rest.
        idle: Once a run has not logged or saved for this long, keep only its best; or its latest,
            if it has no best. An interrupted run keeps both. It is written like `within`.
        max_bytes: Remove the oldest until the run or project fits in this size, but never a run's
            latest or best. It is a number of bytes, or text such as `"200GB"` or `"1.5TiB"`.
        best_runs: For a project: finished runs outside the best this many, by `best`, lose their
            checkpoints and keep their metrics. Other runs are not ranked, and lose nothing to it.
        samples_last: Keep the last this many attachments of each name, and those at the step of a
            checkpoint that stays. If this is the whole policy, every checkpoint stays.

    Raises:
        InvalidInputError: There is no rule, a count is below 1, or a value cannot be read.

    Example:
        keep = tk.Keep(last=3, best="val_loss:min", optimizer_last=2)
        registry.set_policy("detector", keep)
    """

    last: int | None = None
    best: str | Sequence[str] | None = None
    top: int = 1
    every: int | None = None
    within: str | timedelta | None = None
    daily: int | None = None
    weekly: int | None = None
    optimizer_last: int | None = None
    idle: str | timedelta | None = None
    max_bytes: str | int | None = None
    best_runs: int | None = None
    samples_last: int | None = None

    def __post_init__(self) -> None:
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None or name == "top":
                object.__setattr__(self, name, _count(name, value))
        if self.best is not None:
            listed = self.best if isinstance(self.best, list | tuple) else [self.best]
            best = tuple(dict.fromkeys(str(parse_ranking(each)) for each in listed))
            object.__setattr__(self, "best", best[0] if len(best) == 1 else best or None)
        for name in ("within", "idle"):
            if (value := getattr(self, name)) is not None:
                span = parse_duration(value, name)
                text = value if isinstance(value, str) else durationpy.to_str(span)
                object.__setattr__(self, name, text)
        if self.max_bytes is not None:
            size = parse_size(self.max_bytes)
            if not isinstance(self.max_bytes, str):
                object.__setattr__(self, "max_bytes", size)
        if self.top != 1 and not self.best:
            raise InvalidInputError("`top` counts the best by a metric. Add best='metric:min'.")
        if self.best_runs and not self.best:
            raise InvalidInputError("`best_runs` ranks runs by a metric. Add best='metric:min'.")
        if not (any(getattr(self, name) for name in _KEEPING) or only_samples(self)):
            raise InvalidInputError(
                f"This policy would keep nothing. Give at least one of {', '.join(_KEEPING)}."
            )

    def to_dict(self) -> dict[str, Any]:
        """Give the policy as plain values.

        Returns:
            The rules and limits that are set, as `Keep(**rules)` and a policy file take them.
        """
        return {
            f.name: list(value) if isinstance(value, tuple) else value
            for f in fields(self)
            if (value := getattr(self, f.name)) != f.default
        }

    def __repr__(self) -> str:
        return f"Keep({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


def _count(name: str, value: Any) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < 1:
        raise InvalidInputError(f"`{name}` must be a whole number of at least 1; got {value!r}.")
    return int(value)


def only_samples(keep: Keep) -> bool:
    """Whether it says nothing of checkpoints."""
    return keep.to_dict().keys() == {"samples_last"}


def rankings(keep: Keep) -> list[Ranking]:
    """The policy's `best` rules, parsed."""
    listed = [keep.best] if isinstance(keep.best, str) else keep.best or ()
    return [parse_ranking(each) for each in listed]


def from_rules(rules: Mapping[Any, Any]) -> Keep:
    """Make a policy from rules whose names may be spelled as in flags, such as `max-bytes`."""
    known = [f.name for f in fields(Keep)]
    named: dict[str, Any] = {}
    for key, value in dict(rules).items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"The rules are {', '.join(known)}."
            raise InvalidInputError(f"A policy has no rule `{key}`. {hint}")
        if name in named:
            raise InvalidInputError(f"The policy gives `{name}` twice. Keep one.")
        named[name] = value
    return Keep(**{name: value for name, value in named.items() if value is not None})


def check_keep(keep: object) -> None:
    if keep is not None and not isinstance(keep, Keep):
        raise InvalidInputError(f"A policy is a Keep, such as Keep(last=3); got {keep!r}.")


def check_fits(keep: Keep | None, target: Target | None) -> None:
    if keep and keep.best_runs and target and target.run:
        raise InvalidInputError(
            f"`best_runs` ranks the runs of a project, and {target} is one run. Give this policy "
            f"to {target.project}/, whose runs follow it unless they have one of their own."
        )
