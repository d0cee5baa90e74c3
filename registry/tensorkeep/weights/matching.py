"""Pairing a checkpoint's names with a model's, through wrappers and one common prefix."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate

from tensorkeep.weights.prefixes import Names


@dataclass(frozen=True)
class Match:
    pairs: dict[str, str]
    """The model's own key, and the saved key that it takes."""
    missing: list[str]
    """The model's own keys that take nothing."""
    unexpected: dict[str, str]
    """Saved keys that nothing takes, and the normalized name that each would have in the model."""
    dropped: str = ""
    added: str = ""
    """The prefix taken from, or put before, the checkpoint's normalized names."""


def _common_prefixes(names: Collection[str]) -> list[str]:
    prefixes = accumulate(f"{segment}." for segment in next(iter(names), "").split(".")[:-1])
    return [prefix for prefix in prefixes if all(name.startswith(prefix) for name in names)]


def match(saved: Names, own: Names) -> Match:
    by_name = {name: key for key, name in own.keys.items()}
    shifts = [("", "")]
    if not all(name in by_name for name in saved.keys.values()):
        shifts += [(prefix, "") for prefix in _common_prefixes(saved.keys.values())]
        shifts += [("", prefix) for prefix in _common_prefixes(by_name)]

    def shifted(names: dict[str, str], shift: tuple[str, str]) -> dict[str, str]:
        return {key: shift[1] + name.removeprefix(shift[0]) for key, name in names.items()}

    shift = max(shifts, key=lambda s: len(by_name.keys() & shifted(saved.keys, s).values()))
    names = shifted(saved.keys, shift)
    pairs = {by_name[name]: key for key, name in names.items() if name in by_name}
    missing = [key for key in own.keys if key not in pairs]
    unexpected = {key: name for key, name in names.items() if name not in by_name}
    # An AveragedModel's counter is restored into another one, and otherwise is no difference.
    counters = {name: key for key, name in shifted(saved.counters, shift).items()}
    pairs |= {key: counters[name] for key, name in own.counters.items() if name in counters}
    return Match(pairs, missing, unexpected, *shift)
