"""Pairing a checkpoint's names with a model's, through wrappers and one common prefix."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate

from tensorkeep.errors import InvalidInputError
from tensorkeep.weights.names.prefixes import Names


@dataclass(frozen=True)
class NameMatch:
    """How the keys of a saved state dict pair up with those of a model."""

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


def match(saved: Names, own: Names) -> NameMatch:
    """Pair the keys by normalized name, adding or dropping a prefix if that pairs more."""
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
    # An AveragedModel's counter is loaded if both sides have it, and else is not reported.
    counters = {name: key for key, name in shifted(saved.counters, shift).items()}
    pairs |= {key: counters[name] for key, name in own.counters.items() if name in counters}
    return NameMatch(pairs, missing, unexpected, *shift)


def prefixes_to_skip(skip: object) -> list[str]:
    """Check the `skip` argument of `load_into`, which is one name or several."""
    prefixes = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(prefix, str) and prefix.strip(".") for prefix in prefixes):
        raise InvalidInputError(f"`skip` takes names such as 'head.'; got {skip!r}.")
    return [*map(str, prefixes)]


def without(found: NameMatch, saved: Names, own: Names, skip: Iterable[str]) -> NameMatch:
    """Leave out what lies under each prefix, whether in the model's names or the checkpoint's."""
    own_keys: set[str] = set()
    saved_keys: set[str] = set()
    for prefix in skip:
        here = _under(prefix, own.keys)
        there = _under(prefix, saved.keys) | _under(prefix, found.unexpected)
        if not here and not there:
            layers = dict.fromkeys(name.partition(".")[0] for name in own.keys.values())
            raise InvalidInputError(
                f"`skip` has {prefix!r}, which names nothing in the model or in the checkpoint. "
                f"The model's names begin with {', '.join(layers)}."
            )
        own_keys |= here
        saved_keys |= there
    return replace(
        found,
        pairs={k: s for k, s in found.pairs.items() if k not in own_keys and s not in saved_keys},
        missing=[key for key in found.missing if key not in own_keys],
        unexpected={key: name for key, name in found.unexpected.items() if key not in saved_keys},
    )


def _under(prefix: str, names: dict[str, str]) -> set[str]:
    """The keys under a prefix. Whole segments are compared, so `fc1` does not cover `fc10`."""
    start = f"{prefix.rstrip('.')}."
    return {
        key
        for key, name in names.items()
        if f"{name}.".startswith(start) or f"{key}.".startswith(start)
    }
