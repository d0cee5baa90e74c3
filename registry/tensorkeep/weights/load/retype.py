"""Giving saved values the types of the live ones in their places, at any depth."""

import copy
import dataclasses
import enum
import logging
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from tensorkeep.errors import InvalidInputError, MismatchError
from tensorkeep.store import tree
from tensorkeep.store.tree import Where
from tensorkeep.weights import omega_conf
from tensorkeep.weights.entries import SUBCLASS
from tensorkeep.weights.live_state import (
    CODE,
    SCALARS,
    code_attributes,
    code_parts,
    is_optimizer_state,
    is_typed,
    is_typed_key,
    optimizer_behind,
    parts_of,
)
from tensorkeep.weights.load import from_parts, optimizers
from tensorkeep.weights.load.parameter_order import ParameterOrder, UnfitError, flat
from tensorkeep.weights.load.tensor_sources import TensorSources
from tensorkeep.weights.load.undo import Snapshot, is_refusal
from tensorkeep.weights.stateful import stateful
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint
from tensorkeep.weights.tensor_subclasses import flattened, is_composite, is_flattened, unflattened
from tensorkeep.weights.type_notes import plain_key

log = logging.getLogger("tensorkeep")

_COLLECTIONS = (list, tuple, deque, set, frozenset)


@dataclass(frozen=True)
class LoadStep:
    """One change to a live object."""

    where: Where
    run: Callable[[], object]
    keep: Callable[[Snapshot], object]
    """Adds to a snapshot what `run` may change."""
    foreign: bool = False
    """Whether it runs code other than torch's, which may look at whatever the object refers to."""


@dataclass
class _OwnerScope:
    """The object whose state is being retyped. `owner` is None for a plain entry."""

    owner: Any
    where: Where
    template: Any
    after: list[Callable[[], object]] = field(default_factory=list)
    """What to call once the owner has loaded: a repair for each optimizer state in it."""
    classes: dict[str, type | None] = field(default_factory=dict)

    def live_class(self, name: str, suits: Callable[[type], bool]) -> Any:
        if name not in self.classes:
            self.classes[name] = from_parts.live_class(name, self.owner, self.template, suits)
        return self.classes[name]


def mismatch(stored: StoredCheckpoint, where: Where, problem: object) -> MismatchError:
    return MismatchError(
        f"Cannot restore {tree.describe(where)} from {stored.checkpoint}: {problem}. "
        "Pass a state that is built as the saved one was, or leave that entry out."
    )


def state_of(value: Any) -> Any:
    """What an object would save now."""
    owner = stateful(value)
    assert owner is not None
    # This optimizer's state_dict raises until the ranks have consolidated its state.
    if type(value).__name__ == "ZeroRedundancyOptimizer":
        return {"state": {}, "param_groups": value.param_groups}
    return owner.get()


class Retyper:
    """Gives saved values the types of live ones.

    Throughout, `new` is a saved value and `old` is the live one in its place. Retyping changes
    nothing live: the changes that are needed are listed in `steps`, inner objects first.
    """

    def __init__(self, stored: StoredCheckpoint) -> None:
        self.sources = TensorSources()
        self.steps: list[LoadStep] = []
        self._stored = stored
        self._notes = stored.notes
        self._after: list[LoadStep] = []
        self._plain: set[str] = set()
        """The classes that come back as plain values, and have been warned about."""

    def like(self, new: Any, old: Any, where: Where, owner: Any = None) -> Any:
        """The saved value `new`, with the types and devices of `old`, which `owner` gave."""
        scope = _OwnerScope(owner, where, old)
        result = self._like(new, old, where, scope)
        self._after += [LoadStep(where, finish, lambda _: None) for finish in scope.after]
        return result

    def run_all(self) -> None:
        """Run the steps. Call it before a framework loads the results of `like` by itself."""
        while self.steps:
            self.run(self.steps.pop(0))

    def finish(self) -> None:
        """Check and mend the optimizers, after such a framework has loaded them."""
        while self._after:
            self.run(self._after.pop(0))

    def load(self, new: Any, target: Any, where: Where) -> None:
        """Add the steps that give an object its saved state."""
        owner = stateful(target)
        if owner is None or (put := owner.put) is None:
            raise InvalidInputError(f"{tree.describe(where)} has no load_state_dict method.")
        name, kind = type(target).__name__, self._notes.objects.get(where)
        if isinstance(target, LRScheduler) and optimizers.is_another_class(
            kind, target, LRScheduler
        ):
            raise mismatch(self._stored, where, f"it is a {name}, and a {kind} was saved")
        scope = _OwnerScope(target, where, before := state_of(target))
        if isinstance(before, Mapping) and not isinstance(new, Mapping):
            raise mismatch(self._stored, where, f"what was saved there is not a {name}'s state")
        if is_optimizer_state(before) and not is_optimizer_state(new):
            raise mismatch(self._stored, where, "what was saved there is not an optimizer's state")
        state = self._like(new, before, where, scope)
        is_plain_optimizer = bool(scope.after) and optimizers.loads_as_torch_does(target)

        def run() -> None:
            put(state)
            for finish in scope.after:
                finish()

        def keep(snapshot: Snapshot) -> None:
            if is_plain_optimizer:
                snapshot.keep_structure(target, 1)
            else:
                snapshot.keep_state(before, put)
                snapshot.keep_structure(state, tree.MAX_DEPTH)
                snapshot.keep_structure(target)

        is_torchs = str(getattr(put, "__module__", "")).startswith("torch.")
        foreign = not (is_plain_optimizer if scope.after else is_torchs)
        self.steps.append(LoadStep(where, run, keep, foreign))

    def run(self, step: LoadStep) -> None:
        try:
            step.run()
        except Exception as error:
            self._reraise(error, step.where, "it refused what was saved")

    def _reraise(self, error: Exception, where: Where, problem: str) -> NoReturn:
        """Raise the error as a mismatch if it means that the saved value does not fit."""
        if isinstance(error, UnfitError):
            raise mismatch(self._stored, where, error) from None
        if not is_refusal(error):
            raise error
        cause = f"{type(error).__name__}: {error}"
        raise mismatch(self._stored, where, f"{problem} ({cause})") from error

    def order(self, saved: Mapping[str, Any], optimizer: Any, where: Where) -> list[int]:
        """For each of the optimizer's parameters, the position of the saved one."""
        kind, noted = self._notes.optimizers.get(where) or (None, [])
        tensors = self._stored.manifest.tensors
        try:
            optimizers.check_kind(saved, optimizer, kind)
            return ParameterOrder(saved, optimizer, self.sources, noted, tensors).order()
        except UnfitError as error:
            raise mismatch(self._stored, where, error) from None

    def _like(self, new: Any, old: Any, where: Where, scope: _OwnerScope) -> Any:
        noted = self._notes.values.get(where) if self._notes.values else None
        if type(old) in SCALARS and type(new) in SCALARS and not noted:
            return new
        try:
            return self._convert(new, old, where, scope, noted)
        except Exception as error:
            self._reraise(error, where, f"it cannot become a {type(old).__name__}")

    def _convert(
        self, new: Any, old: Any, where: Where, scope: _OwnerScope, noted: str | None
    ) -> Any:
        if isinstance(new, torch.Tensor) and (old is None or isinstance(old, torch.Tensor)):
            return self._tensor(new, old, where)
        is_own = where == scope.where and scope.owner is not None
        if new is None and noted is None:
            return None
        if stateful(old) and not (is_own and old is scope.owner):
            self.load(new, old, where)
            return old
        was_object = scope.owner is not None and not is_own and where in self._notes.objects
        # A state dict in place of the object will do: the owner then loads it by itself.
        if was_object and not isinstance(old, Mapping | torch.Tensor | tuple):
            name = self._notes.objects[where]
            raise UnfitError(f"a {name} was saved there, and there is none to load it into")
        if is_flattened(new):
            return self._composite(new, old, where, scope)
        if isinstance(new, Mapping) and CODE in new:
            return self._code(new, old, where, scope)
        if omega_conf.is_config(old) and isinstance(new, Mapping | list | tuple):
            if isinstance(new, Mapping) == isinstance(old, Mapping):
                return omega_conf.config_like(
                    self._like(new, omega_conf.contents(old), where, scope), old
                )
            old = None
        if kind := self._class(new, old, noted, where, scope):
            return self._typed(kind, new, old, where, scope)
        if isinstance(new, Mapping | Namespace):
            return self._mapping(new, old, where, scope)
        if type(new) in _COLLECTIONS:
            return self._collection(new, old, where, scope)
        return from_parts.scalar_like(new, old)

    def _tensor(self, new: torch.Tensor, old: Any, where: Where) -> torch.Tensor:
        if old is None or nn.parameter.is_lazy(old):
            return new
        if isinstance(old, nn.Parameter) and old.shape == new.shape:
            # A module or an optimizer refers to it too, and would not follow a replacement.
            keep = partial(Snapshot.keep_values, value=old)
            self.steps.append(LoadStep(where, lambda: old.data.copy_(new.detach()), keep))
            return old
        return new if new.device.type == old.device.type else new.to(old.device)

    def _composite(self, new: Mapping[str, Any], old: Any, where: Where, scope: _OwnerScope) -> Any:
        """Rebuild a tensor subclass from its saved inner tensors."""
        name = new[SUBCLASS]["class"]
        same = is_composite(old) and type(old).__name__ == name
        kind = type(old) if same else scope.live_class(name, _can_unflatten)
        if kind is None:
            if scope.owner is None and not isinstance(old, torch.Tensor):
                return new
            raise UnfitError(f"a {name} was saved there, and there is none to go by")
        parts = self._mapping(new, flattened(old) if same else None, where, scope)
        made = unflattened(kind, parts)
        return self._tensor(made, old, where) if isinstance(old, torch.Tensor) else made

    def _code(self, new: Mapping[str, Any], old: Any, where: Where, scope: _OwnerScope) -> Any:
        """Restore a callable: check its name, and give it the saved attributes or arguments."""
        if scope.owner is None and not callable(old):
            return new
        parts = code_parts(old) if callable(old) else {CODE: f"{old!r:.40}"}
        if parts[CODE] != new[CODE]:
            raise UnfitError(f"it is {parts[CODE]}, and the callable {new[CODE]} was saved")
        saved = self._mapping(new, parts, where, scope)
        del saved[CODE]
        if isinstance(old, partial):
            return partial(saved["func"], *saved["args"], **saved["keywords"])
        if saved:
            own = code_attributes(old)
            keep = partial(Snapshot.keep_structure, value=own, depth=0)
            self.steps.append(LoadStep(where, partial(own.update, saved), keep))
        return old

    def _class(
        self, new: Any, old: Any, noted: str | None, where: Where, scope: _OwnerScope
    ) -> Any:
        """The Enum, dataclass or namedtuple that the value is to be, if any."""
        own = type(old) if is_typed(type(old)) else None
        if noted is None or (own and own.__name__ == noted):
            return own
        if kind := scope.live_class(noted, is_typed) or own:
            return kind
        if type(old) is type(new) and old:  # The live code has a plain value there.
            return None
        if scope.owner is not None:
            raise UnfitError(
                f"a {noted} was saved there, and neither the module of "
                f"{type(scope.owner).__name__} nor the main script has a class of that name"
            )
        if noted not in self._plain:
            self._plain.add(noted)
            log.warning(
                "%s was saved as a %s and comes back as a plain %s. To keep its class, start with "
                "one in its place.",
                *(tree.describe(where), noted, type(new).__name__),
            )
        return None

    def _typed(self, kind: Any, new: Any, old: Any, where: Where, scope: _OwnerScope) -> Any:
        """Make an Enum member, dataclass or namedtuple of class `kind`."""
        if issubclass(kind, enum.Enum):
            return from_parts.member(kind, new)
        before = dict(parts_of(old)) if type(old) is kind else {}
        is_record = dataclasses.is_dataclass(kind)
        if not isinstance(new, Mapping | Namespace if is_record else tuple | list):
            raise UnfitError(f"it is a {kind.__name__}, and a {type(new).__name__} was saved")
        parts = {
            key: self._like(item, before.get(key), (*where, key), scope)
            for key, item in parts_of(new)
        }
        if is_record:
            return from_parts.record(kind, parts, old)
        return from_parts.named_tuple(kind, [*parts.values()])

    def _keys(
        self, new: list[Any], old: Iterable[Any], where: Where, scope: _OwnerScope
    ) -> list[Any]:
        """The saved keys, or members of a set, with their live types."""
        live = {plain_key(key): key for key in old if is_typed_key(key)}
        if not (live or self._notes.keys):
            return new
        # In a checkpoint without notes, the other keys show what a new one is.
        sibling = _sibling(live.values())

        def typed(key: Any) -> Any:
            noted = self._notes.keys.get((*where, key))
            if noted is None and isinstance(sibling, enum.Enum):
                return next((each for each in type(sibling) if each.value == key), key)
            kind = self._class(key, None, noted, where, scope)
            return self._typed(kind, key, None, (*where, key), scope) if kind else key

        return [live[key] if key in live else typed(key) for key in new]

    def _mapping(self, new: Any, old: Any, where: Where, scope: _OwnerScope) -> Any:
        optimizer = None
        if is_optimizer_state(new) and is_optimizer_state(old):
            if optimizer := optimizer_behind(scope.owner, old, where[len(scope.where) :]):
                new = optimizers.reordered(new, optimizer, self.order(new, optimizer, where))
            else:
                optimizers.check_unseen(new, old, self.sources.moved - {()})
        elif isinstance(new, Mapping) and isinstance(old, Mapping):
            _check_schedule(new, old)
        before = dict(parts_of(old)) if isinstance(old, Mapping | Namespace) else {}
        saved = dict(parts_of(new))
        parts = {
            own: self._like(saved[key], before.get(own), (*where, key), scope)
            for key, own in zip(saved, self._keys([*saved], before, where, scope), strict=True)
        }
        if isinstance(old, Namespace) or isinstance(new, Namespace):
            result = copy.copy(old if isinstance(old, Namespace) else new)
            result.__dict__ = parts
            return result
        result = from_parts.refill(copy.copy(new), parts.items())
        if optimizer:
            scope.after.append(
                optimizers.LoadRepair(result, optimizer, self._dtypes(optimizer)).finish
            )
        return from_parts.container_like(result, old) if isinstance(old, Mapping) else result

    def _dtypes(self, optimizer: Any) -> list[bool]:
        """For each parameter, whether it is known to have been saved with the dtype that it has."""
        tensors, parameters = self._stored.manifest.tensors, flat(optimizer.param_groups)
        return [
            source is not None and f"torch.{tensors[source.indices[0]].dtype}" == str(each.dtype)
            for each, source in zip(parameters, map(self.sources.of, parameters), strict=True)
        ]

    def _collection(self, new: Any, old: Any, where: Where, scope: _OwnerScope) -> Any:
        if isinstance(new, set | frozenset):
            is_set = isinstance(old, Set)
            members = type(new)(self._keys([*new], old if is_set else (), where, scope))
            return from_parts.container_like(members, old) if is_set else members
        is_sequence = isinstance(old, Sequence) and not isinstance(old, str | bytes | range)
        before = [*old] if is_sequence else []
        if len(new) > len(before):
            before += [_sibling(before)] * (len(new) - len(before))
        elif any(stateful(each) for each in before[len(new) :]):
            raise UnfitError(f"it holds {len(before)} objects, and {len(new)} were saved")
        items = [self._like(item, before[at], (*where, at), scope) for at, item in enumerate(new)]
        result = deque(items, new.maxlen) if isinstance(new, deque) else type(new)(items)
        return from_parts.container_like(result, old) if is_sequence else result


def _can_unflatten(kind: type) -> bool:
    return issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__")


def _sibling(values: Any) -> Any:
    """A template for further items, if all are of one class and none has to be loaded into."""
    first = next(iter(values), None)
    alike = all(type(each) is type(first) for each in values)
    return first if alike and not _holds_own(first) else None


def _holds_own(value: Any) -> bool:
    """Whether the value holds something to load into, which new items cannot share."""
    return any(
        callable(each) or stateful(each) or isinstance(each, nn.Parameter) or is_composite(each)
        for each in from_parts.held(value)
    )


def _check_schedule(new: Mapping[Any, Any], old: Mapping[Any, Any]) -> None:
    """Refuse the state of another kind of scheduler, which torch would load silently."""
    if isinstance(chain := old.get("_schedulers"), list | tuple):
        if len(chain) != (count := len(new.get("_schedulers", ()))):
            raise UnfitError(f"it has {len(chain)} schedulers, and {count} were saved")
    elif "last_epoch" in old and "_last_lr" in old:
        ours, theirs = (
            sorted(key for key in a.keys() - b.keys() - {"verbose"} if not str(key).startswith("_"))
            for a, b in ((old, new), (new, old))
        )
        # ExponentialLR's keys are a subset of those of the schedulers that have these keys.
        if (ours and theirs) or {*ours, *theirs} & {"step_size", "milestones", "max_lrs"}:
            odd = ", ".join(ours + theirs)
            raise UnfitError(f"another kind of scheduler was saved: they differ in {odd}")
