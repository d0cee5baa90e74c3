"""Loading a checkpoint into the objects of a live state."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, MutableMapping, MutableSequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from tensorkeep.errors import InvalidInputError, MismatchError
from tensorkeep.store import tree
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights import entries, live_state
from tensorkeep.weights.entries import Entry
from tensorkeep.weights.live_state import has_attributes, holds_live, is_writable, parts_of, setter
from tensorkeep.weights.load import from_parts
from tensorkeep.weights.load.in_place import FillTarget, clash, fill, targets_of
from tensorkeep.weights.load.into_module import ModuleLoad
from tensorkeep.weights.load.new_state import load_nodes
from tensorkeep.weights.load.retype import LoadStep, Retyper, mismatch
from tensorkeep.weights.load.tensor_sources import numbered_tensors
from tensorkeep.weights.load.undo import Snapshot, undone_on_error
from tensorkeep.weights.names.match import match
from tensorkeep.weights.names.prefixes import normalized_names
from tensorkeep.weights.save.capture import SHARDED
from tensorkeep.weights.stateful import stateful
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint
from tensorkeep.weights.tensor_subclasses import is_composite, is_dtensor
from tensorkeep.weights.type_notes import plain_key

Work = Callable[[], None]
Put = Callable[[Any], object]


class _Value(NamedTuple):
    """A part of the state that is read to memory, and loaded into `live` or put in its place."""

    live: Any
    node: Node
    where: Where
    put: Put | None


class SlimmedError(MismatchError):
    """The state asks for an optimizer that the checkpoint no longer has."""


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, OrderedDict) and hasattr(value, "_metadata")


def _refuse_sharded(tensors: Iterable[torch.Tensor], where: Where) -> None:
    if any(map(is_dtensor, tensors)):
        raise InvalidInputError(f"{tree.describe(where)} {SHARDED}.")


class Restore:
    """Loads a checkpoint into a live state, in three stages.

    The constructor plans the load and checks that the checkpoint fits. `read` checks the bytes.
    Neither changes the state: only `apply` does.
    """

    def __init__(self, stored: StoredCheckpoint, state: Any) -> None:
        self._stored = stored
        self._modules: list[ModuleLoad] = []
        self._tensors: list[FillTarget] = []
        self._values: list[_Value] = []
        self._loose: list[tuple[Node, Where]] = []
        """The tensors that are filled in place and belong to no module."""
        self._tuples: list[LoadStep] = []
        """The steps that rebuild tuples whose items were replaced, inner ones first."""
        self._retyper = Retyper(stored)
        self._claimed: dict[int, int | None] = dict.fromkeys(live_state.module_memory(state))
        """By address, the index of the saved tensor that fills that memory; None for a module's."""
        root, where = stored.manifest.tree, cast(Where, ())
        is_container = isinstance(state, MutableMapping | MutableSequence)
        wants_only_weights = _is_state_dict(state) and not entries.is_state_dict(root)
        if isinstance(state, nn.Module) or wants_only_weights:
            entry = entries.find_weights(root, None, stored.checkpoint)
            root, where = entry.node, entry.where
        elif not is_container and not holds_live(state, tensors=True):
            raise InvalidInputError(
                f"`restore` loads into a module or a dict, not a {type(state).__name__}."
            )
        self._plan(state, root, where, None)
        if len(self._modules) > 1:
            self._refuse_clash()
        if self._retyper.sources.moved:
            self._refuse_weights_by_position()

    def _mismatch(self, where: Where, problem: str) -> MismatchError:
        return mismatch(self._stored, where, problem)

    def _refuse_clash(self) -> None:
        """Refuse a tensor that two modules share if they saved different values for it."""
        named = [
            (tree.describe((*load.entry.where, key)), target, node)
            for load in self._modules
            for key, target, node in load.paired
        ]
        if names := clash(self._stored, named):
            raise self._mismatch((), f"{' and '.join(names)} are one tensor, and two were saved")

    def _refuse_weights_by_position(self) -> None:
        """Refuse per-parameter tensors kept by position, once layers have moved.

        Some weight averages keep such a list, and its items cannot be matched to the new order.
        """
        tensors, moved = self._stored.manifest.tensors, self._retyper.sources.moved - {()}
        found = [
            inner
            for node, where in [*self._loose, *((each.node, each.where) for each in self._values)]
            for inner, index in numbered_tensors(node, where)
            if (*tensors[index].shape,) in moved
        ]
        if len(found) > 1:
            problem = "the layers were saved in another order, and this goes by position"
            raise self._mismatch(found[0], problem)

    def _plan(self, value: Any, node: Node, where: Where, put: Put | None) -> None:
        """Decide how `value` takes `node`. `put` replaces it in its parent, if it can be."""
        if self._stored.checkpoint.slimmed:
            is_whole = stateful(value) or (where and not holds_live(value, tensors=False))
            nodes = [each for _, each in entries.walk(node)] if is_whole else [node]
            if any(map(entries.is_optimizer, nodes)):
                raise SlimmedError(f"it was slimmed, and has no {tree.describe(where)} any more")
        if isinstance(value, nn.Module):
            self._plan_module(value, node, where)
        elif owner := stateful(value):
            if owner.put is None:
                raise InvalidInputError(f"{tree.describe(where)} has no load_state_dict method.")
            if not isinstance(value, torch.optim.Optimizer):
                self._retyper.sources.add_by_path(value, node)
            self._values.append(_Value(value, node, where, None))
        elif _is_state_dict(value) and entries.is_state_dict(node):
            self._plan_state_dict(value, Entry(where, node))
        elif self._fits_in_place(value, node):
            self._retyper.sources.add([(tree.describe(where), value, node)])
            self._loose.append((node, where))
            self._load_in_place(value, node, where)
        elif put is None or holds_live(value, tensors=False) or self._same_parts(value, node):
            self._plan_parts(value, node, where, put)
        elif isinstance(value, nn.Parameter):
            raise self._mismatch(where, "the parameter has another shape or class there")
        else:
            self._retyper.sources.add_by_path(value, node)
            self._values.append(_Value(value, node, where, put))

    def _load_in_place(self, target: torch.Tensor, node: Node, where: Where) -> None:
        _refuse_sharded([target], where)
        if target.is_meta:
            raise InvalidInputError(
                f"{tree.describe(where)} is on the meta device and has no memory to load into. "
                "Make it on the device where it is to be."
            )
        if not (targets := targets_of(self._stored, node, target)):
            raise self._mismatch(where, "it was saved as another class of tensor")
        self._tensors += targets

    def _module_load(self, module: nn.Module, entry: Entry) -> ModuleLoad:
        _refuse_sharded(module.parameters(), entry.where)
        return ModuleLoad(self._stored, entry, module, strict=True)

    def _load_values(self, nodes: list[Node]) -> list[Any]:
        return load_nodes(self._stored, nodes)

    def _plan_module(self, module: nn.Module, node: Node, where: Where) -> None:
        if not tree.is_mapping(node) or not all(type(key) is str for key in node["keys"]):
            raise self._mismatch(where, "what was saved there is not a state dict")
        load = self._module_load(module, Entry(where, node))
        self._modules.append(load)
        self._retyper.sources.add(load.paired, node)

    def _plan_state_dict(self, state: Any, entry: Entry) -> None:
        """Match and fill a live state dict as a module is, since it shares that memory."""
        found, items = match(entry.names(), normalized_names(state.keys())), entry.items
        if odd := [*found.missing, *found.unexpected]:
            raise self._mismatch(entry.where, f"only one of them has {', '.join(odd)}")
        paired = [(key, state[key], items[found.pairs[key]]) for key in state if key in found.pairs]
        self._retyper.sources.add(paired, entry.node)
        for key, saved in found.pairs.items():
            part, node, where = state[key], items[saved], (*entry.where, key)
            if isinstance(part, torch.Tensor) and entries.is_subclass(node):
                self._load_in_place(part, node, where)
            elif not (isinstance(part, torch.Tensor) and entries.is_tensor(node)):
                self._plan(part, node, where, setter(state, key))
            elif [*part.shape] != (shape := self._stored.manifest.tensors[node["index"]].shape):
                raise self._mismatch(where, f"it was saved with the shape {tuple(shape)}")
            elif self._claim(part, node):
                self._load_in_place(part, node, where)
            else:
                self._plan(part, node, where, setter(state, key))

    def _claim(self, tensor: torch.Tensor, node: Node) -> bool:
        """Reserve the tensor's memory for the node. False if other values already go there."""
        if isinstance(tensor, nn.Parameter) or not (start := live_state.address(tensor)):
            return True
        return bool(self._claimed.setdefault(start, node["index"]) == node["index"])

    def _fits_in_place(self, value: Any, node: Node) -> bool:
        if is_composite(value) and not is_dtensor(value):
            return bool(targets_of(self._stored, node, value))
        if not (isinstance(value, torch.Tensor) and entries.is_tensor(node) and is_writable(value)):
            return False
        saved = self._stored.manifest.tensors[node["index"]]
        same_dtype = isinstance(value, nn.Parameter) or str(value.dtype) == f"torch.{saved.dtype}"
        fits = value.layout is torch.strided and same_dtype and [*value.shape] == saved.shape
        return fits and self._claim(value, node)

    @staticmethod
    def _same_parts(value: Any, node: Node) -> bool:
        """Whether a dataclass or container of tensors has the saved keys, and so is filled."""
        mutable = isinstance(value, MutableMapping | MutableSequence)
        if not (has_attributes(value) or (mutable and holds_live(value, tensors=True))):
            return False
        return {plain_key(key) for key, _ in parts_of(value)} == dict(tree.children(node)).keys()

    def _plan_parts(self, value: Any, node: Node, where: Where, put: Put | None) -> None:
        saved = dict(tree.children(node))
        if isinstance(value, torch.Tensor) or (not where and not saved and parts_of(value)):
            raise self._mismatch(where, "what was saved there has another form")
        if not where and isinstance(value, MutableMapping) and not value:
            self._values.append(_Value({}, node, where, partial(_refill, value)))
        if isinstance(value, tuple) and put:
            value = self._plan_tuple(value, where, put)
        # Where entries share memory, the first to claim it fills it, and that should be the model.
        model_first = sorted(parts_of(value), key=lambda item: item[0] not in entries.MODEL_KEYS)
        for key, part in model_first:
            inner = (*where, plain_key(key))
            if inner[-1] not in saved:
                names = ", ".join(map(repr, list(saved)[:12])) or "nothing"
                raise self._mismatch(inner, f"it was not saved (there is {names})")
            if (put := setter(value, key)) is None and not holds_live(part, tensors=True):
                raise InvalidInputError(
                    f"{tree.describe(inner)} cannot be replaced inside a "
                    f"{type(value).__name__}. Use a list or a dict."
                )
            self._plan(part, saved[inner[-1]], inner, put)

    def _plan_tuple(self, value: tuple[Any, ...], where: Where, put: Put) -> list[Any]:
        """Return a list to fill in the tuple's place, and plan a new tuple made from it."""
        items, kind = [*value], type(value)
        make = partial(from_parts.named_tuple, kind) if live_state.is_typed(kind) else kind

        def run() -> None:
            if any(new is not old for new, old in zip(items, value, strict=True)):
                put(make(items))

        keep = partial(Snapshot.keep_call, put=put, value=value)
        self._tuples.insert(0, LoadStep(where, run, keep))
        return items

    def read(self) -> list[Any]:
        """Check every byte that `apply` needs. Returns the changes that are not made in place."""
        steps = self._retyper.steps = []
        values = self._load_values([each.node for each in self._values])
        for (live, _, where, put), value in zip(self._values, values, strict=True):
            if put is None:
                self._retyper.load(value, live, where)
            else:
                new = self._retyper.like(value, live, where)
                keep = partial(Snapshot.keep_call, put=put, value=live)
                steps.append(LoadStep(where, partial(put, new), keep))
        self._stored.check(index for index, _ in self._targets())
        for load in self._modules:
            load.read()
        return [*steps, *self._tuples]

    def _targets(self) -> list[FillTarget]:
        return [*(each for load in self._modules for each in load.direct), *self._tensors]

    def apply(self, values: list[Any], together: Callable[[Work], object] = operator.call) -> None:
        """Load the state, given the result of `read`. If an object refuses, all are put back.

        Objects load first and the weights are filled in place last, so the weights need no copy to
        be put back from. `together` runs each of these two halves. With several ranks, it must
        raise on all of them if one fails.
        """
        later: list[LoadStep] = []

        def finish() -> None:
            fill(self._stored, self._targets())
            for step in later:
                self._retyper.run(step)

        with undone_on_error() as snapshots:
            together(lambda: later.extend(self._load_objects(values, snapshots)))
            together(finish)

    def _load_objects(self, steps: list[LoadStep], snapshots: list[Snapshot]) -> list[LoadStep]:
        """Run the steps, and return those that must run again after the weights are filled.

        Those are the first step whose code might read the weights, and all after it. They are run
        here only to see that they succeed, and are then undone.
        """
        memory = {live_state.address(tensor) for _, tensor in self._targets()} - {0}
        for load in self._modules:
            load.through_hooks(snapshots)
        tried: list[tuple[LoadStep, Snapshot]] = []
        for step in steps:
            snapshots.append(snapshot := Snapshot())
            step.keep(snapshot)
            if tried or (step.foreign and snapshot.reached & memory):
                tried.append((step, snapshot))
            self._retyper.run(step)
        for _, snapshot in reversed(tried):
            snapshot.put_back()
        return [step for step, _ in tried]


def _refill(mapping: MutableMapping[Any, Any], items: Any) -> None:
    mapping.clear()
    mapping.update(items)
