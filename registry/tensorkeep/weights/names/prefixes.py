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
    """A module's path without the segment of any wrapper, including their `module` children."""
    kept, walked = [], ""
    for segment in plain_path(path).split("."):
        if segment != "module" or walked not in wrappers:
            kept.append(segment)
        walked = join(walked, segment)
    return ".".join(kept)


def _guess_wrappers(keys: Iterable[str]) -> Wrappers:
    """Guess the wrappers from names alone: a leading `module.` that every key has is one."""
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
    """The normalized name of each key, in the order of the state dict."""
    counters: dict[str, str]
    """Likewise for the `n_averaged` of each AveragedModel, which is not one of the weights."""
    steps: tuple[Wrappers | str, ...]
    """What was removed from the keys, in order: wrappers, or a stripped prefix."""

    def path(self, path: str) -> str:
        """The normalized path of a module, as `_metadata` has them."""
        for step in self.steps:
            if not isinstance(step, str):
                path = _unwrap(path, step)
            elif f"{path}.".startswith(step):
                path = path[len(step) :].lstrip(".")
        return path

    def metadata(self, saved: Mapping[str, Any]) -> OrderedDict[str, Any]:
        # A wrapper and its model get the same path. The model's entry comes later and is kept.
        return OrderedDict((self.path(path), entry) for path, entry in saved.items())


def normalized_names(
    keys: Collection[str], wrappers: Wrappers | None = None, strip: str | Iterable[str] = ()
) -> Names:
    """Work out the normalized name of each key.

    `wrappers` are those that were found in the live module. If None, they are guessed from the
    keys.
    """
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
            # The user may have copied the prefix from the saved keys, with their wrappers.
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
    """Rename the keys of a state dict to those of the model without its wrappers.

    It removes the segments that `torch.compile`, FSDP and activation checkpointing add, at any
    depth. A leading `module.`, as `DataParallel`, `DistributedDataParallel` and `AveragedModel`
    add, is removed if every key has it, and an `AveragedModel`'s `n_averaged` is then left out.

    Args:
        state_dict: Values by name, such as `model.state_dict()`. It is not changed.
        strip: Further prefixes to remove, such as `["model."]`. Each in turn is removed from the
            names that begin with it.

    Returns:
        A new `OrderedDict` with the same values, not copies, in the same order. The paths in its
        `_metadata` are renamed too.

    Raises:
        InvalidInputError: `state_dict` is not a mapping with text keys, or a prefix is not text.
        MismatchError: Two keys would get the same name.

    Example:
        tk.normalize({"module._orig_mod.fc.bias": bias})  # {"fc.bias": bias}
        tk.normalize({"model.fc.bias": bias}, strip=["model."])  # {"fc.bias": bias}
    """
    if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
        raise InvalidInputError("`normalize` takes a state dict, such as model.state_dict().")
    names = normalized_names(state_dict.keys(), None, strip)
    result = OrderedDict((name, state_dict[key]) for key, name in names.keys.items())
    if (metadata := getattr(state_dict, "_metadata", None)) is not None:
        result._metadata = names.metadata(metadata)  # type: ignore[attr-defined]
    return result
