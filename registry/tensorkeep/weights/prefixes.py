"""Normalizing the names in a state dict. This needs no torch."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorkeep.errors import InvalidInputError, MismatchError

T = TypeVar("T")
Wrappers = Mapping[str, str]
"""By path, the type of each module that holds its model in a child named `module`."""

HIDDEN = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
"""These wrappers take their segment out of the keys themselves, and put it back on loading."""
AVERAGED = "AveragedModel"
COUNTER = "n_averaged"
_SEGMENTS = HIDDEN | {"_orig_mod"}


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def plain_path(path: str) -> str:
    """A module's path without the segments that are always a wrapper's."""
    return ".".join(segment for segment in path.split(".") if segment not in _SEGMENTS)


def _unwrap(path: str, wrappers: Wrappers) -> str:
    kept, walked = [], ""
    for segment in plain_path(path).split("."):
        if segment != "module" or walked not in wrappers:
            kept.append(segment)
        walked = join(walked, segment)
    return ".".join(kept)


def _guess_wrappers(keys: Iterable[str]) -> Wrappers:
    """From names alone, a leading `module.` is a wrapper's while every key has it."""
    rest = [plain_path(key) for key in keys]
    wrappers, path = {}, ""
    while (rest := [key for key in rest if key != COUNTER]) and all(
        key.startswith("module.") for key in rest
    ):
        wrappers[path] = AVERAGED
        rest, path = [key.removeprefix("module.") for key in rest], join(path, "module")
    return wrappers


@dataclass(frozen=True)
class Names:
    """What the keys of one state dict are called once normalized."""

    keys: dict[str, str]
    """Saved to normalized, in order."""
    counters: dict[str, str]
    """Likewise for the `n_averaged` of each AveragedModel, which is not one of the weights."""
    steps: tuple[Wrappers | str, ...]

    def path(self, path: str) -> str:
        """The normalized path of a module, as `_metadata` has them."""
        for step in self.steps:
            if not isinstance(step, str):
                path = _unwrap(path, step)
            elif f"{path}.".startswith(step):
                path = path[len(step) :].lstrip(".")
        return path

    def metadata(self, saved: Mapping[str, Any]) -> OrderedDict[str, Any]:
        # A wrapper and its model get one path. The model comes later, and so wins.
        return OrderedDict((self.path(path), entry) for path, entry in saved.items())


def normalized_names(
    keys: Collection[str], wrappers: Wrappers | None = None, strip: str | Iterable[str] = ()
) -> Names:
    """`wrappers` are those found in the live module; without them they are guessed."""
    names = {key: key for key in keys}
    counters: dict[str, str] = {}
    steps: list[Wrappers | str] = []

    def unwrap(found: Wrappers) -> None:
        steps.append(found)
        parents: dict[str, str] = {}
        for key, name in list(names.items()):
            if not found and "_mod" not in name:
                continue
            parent, _, leaf = name.rpartition(".")
            if parent not in parents:
                parents[parent] = _unwrap(parent, found)
            names[key] = f"{parents[parent]}.{leaf}" if parents[parent] else leaf
            if leaf == COUNTER and found.get(plain_path(parent)) == AVERAGED:
                counters[key] = names.pop(key)

    unwrap(_guess_wrappers(keys) if wrappers is None else wrappers)
    for prefix in [strip] if isinstance(strip, str) else strip:
        if not isinstance(prefix, str):
            raise InvalidInputError(f"`strip` takes prefixes such as 'model.'; got {prefix!r}.")
        if not any(name.startswith(prefix) for name in names.values()):
            # It may have been copied from the names as saved, wrappers and all.
            prefix = Names({}, {}, tuple(steps)).path(prefix)
        if prefix:
            steps.append(prefix)
            for key, name in names.items():
                if name.startswith(prefix):
                    names[key] = name[len(prefix) :].lstrip(".") or name
    if wrappers is None and len(steps) > 1:
        unwrap(_guess_wrappers(names.values()))
    _refuse_collisions(names)
    return Names(names, counters, tuple(steps))


def _refuse_collisions(names: Mapping[str, str]) -> None:
    first: dict[str, str] = {}
    for key, name in names.items():
        if first.setdefault(name, key) != key:
            raise MismatchError(
                f"{first[name]!r} and {key!r} would both be named {name!r}, and one would be lost. "
                "Strip another prefix, or take the state with its saved names from `load`."
            )


def normalize(state_dict: Mapping[str, T], strip: Iterable[str] = ()) -> OrderedDict[str, T]:
    """A state dict with the same values, and the names that the bare model has."""
    if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
        raise InvalidInputError("`normalize` takes a state dict, such as model.state_dict().")
    names = normalized_names(state_dict.keys(), None, strip)
    result = OrderedDict((name, state_dict[key]) for key, name in names.keys.items())
    if (metadata := getattr(state_dict, "_metadata", None)) is not None:
        result._metadata = names.metadata(metadata)  # type: ignore[attr-defined]
    return result
