"""Loading a checkpoint into the objects of a live state."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, MutableMapping, MutableSequence
from typing import Any

import torch
from torch import nn

from tensorkeep.errors import InvalidInputError, MismatchError
from tensorkeep.store import tree
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights import entries
from tensorkeep.weights.capture import SHARDED
from tensorkeep.weights.entries import Entry
from tensorkeep.weights.into import ModuleLoad
from tensorkeep.weights.live import (
    address,
    has_attributes,
    holds_live,
    module_memory,
    parts_of,
    placed_like,
    setter,
)
from tensorkeep.weights.loading import load_nodes
from tensorkeep.weights.matching import match
from tensorkeep.weights.prefixes import normalized_names
from tensorkeep.weights.shards import is_dtensor
from tensorkeep.weights.stateful import stateful
from tensorkeep.weights.stored import Stored
from tensorkeep.weights.transfer import transfer


class SlimmedError(MismatchError):
    """The state asks for an optimizer that the checkpoint no longer has."""


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, OrderedDict) and hasattr(value, "_metadata")


def _refuse_sharded(tensors: Iterable[torch.Tensor], where: Where) -> None:
    if any(map(is_dtensor, tensors)):
        raise InvalidInputError(f"{tree.describe(where)} {SHARDED}.")


class Restore:
    """Making one checks that the checkpoint fits the state and changes nothing."""

    def __init__(self, stored: Stored, state: Any) -> None:
        self._stored = stored
        self._modules: list[ModuleLoad] = []
        self._tensors: list[tuple[int, torch.Tensor]] = []
        self._values: list[tuple[Node, Callable[[Any], object], Where]] = []
        self._in_place: list[Node] = []
        self._claimed: dict[int, int | None] = dict.fromkeys(module_memory(state))
        """By address, the memory that a module fills, or the tensor of that index does."""
        root = stored.manifest.tree
        if isinstance(state, nn.Module) or (
            _is_state_dict(state) and not entries.is_state_dict(root)
        ):
            root = entries.find_weights(root, None, stored.checkpoint).node
        elif not isinstance(state, MutableMapping | MutableSequence) and not holds_live(
            state, tensors=True
        ):
            raise InvalidInputError(
                f"`restore` loads into a module or a dict, not a {type(state).__name__}."
            )
        self._plan(state, root, (), None)

    def _mismatch(self, where: Where, problem: str) -> MismatchError:
        return MismatchError(
            f"Cannot restore {tree.describe(where)} from {self._stored.checkpoint}: {problem}. "
            "Pass a state that is built as the saved one was, or leave that entry out."
        )

    def _plan(
        self, value: Any, node: Node, where: Where, put: Callable[[Any], object] | None
    ) -> None:
        if self._stored.checkpoint.slimmed and where and not holds_live(value, tensors=False):
            wants_optimizer = any(entries.is_optimizer(each) for _, each in entries.walk(node))
        else:
            wants_optimizer = entries.is_optimizer(node)
        if wants_optimizer and self._stored.checkpoint.slimmed:
            raise SlimmedError(f"it was slimmed, and has no {tree.describe(where)} any more")
        if isinstance(value, nn.Module):
            self._plan_module(value, node, where)
        elif owner := stateful(value):
            if owner.put is None:
                raise InvalidInputError(f"{tree.describe(where)} has no load_state_dict method.")
            if isinstance(value, torch.optim.Optimizer):
                self._check_optimizer(value, node, where)
                self._replace(value, node, where, owner.put)
            else:
                load = owner.put
                self._replace(value, node, where, lambda new: load(placed_like(new, owner.get())))
        elif _is_state_dict(value) and entries.is_state_dict(node):
            self._plan_state_dict(value, Entry(where, node))
        elif self._fits_in_place(value, node):
            self._load_in_place(value, node, where)
        elif put is None or holds_live(value, tensors=False) or self._same_parts(value, node):
            self._plan_parts(value, node, where)
        elif isinstance(value, nn.Parameter):
            raise self._mismatch(where, "the parameter has another shape there")
        elif isinstance(value, torch.Tensor) and entries.is_tensor(node):
            self._replace(value, node, where, lambda new: put(new.to(value.device)))
        else:
            self._replace(value, node, where, put)

    def _load_in_place(self, target: torch.Tensor, node: Node, where: Where) -> None:
        _refuse_sharded([target], where)
        self._tensors.append((node["index"], target))

    def _replace(self, value: Any, node: Node, where: Where, put: Callable[[Any], object]) -> None:
        self._values.append((node, put, where))

    def _load_module(self, module: nn.Module, entry: Entry) -> None:
        _refuse_sharded(module.parameters(), entry.where)
        self._modules.append(ModuleLoad(self._stored, entry, module, strict=True))
        self._in_place.append(entry.node)

    def _load_values(self, nodes: list[Node]) -> list[Any]:
        return load_nodes(self._stored, nodes)

    def _plan_module(self, module: nn.Module, node: Node, where: Where) -> None:
        if not tree.is_mapping(node) or not all(type(key) is str for key in node["keys"]):
            raise self._mismatch(where, "what was saved there is not a state dict")
        self._load_module(module, Entry(where, node))

    def _plan_state_dict(self, state: Any, entry: Entry) -> None:
        """Its tensors are a module's own, so it is matched and filled as that module would be."""
        found, items = match(entry.names(), normalized_names(state.keys())), entry.items
        if odd := [*found.missing, *found.unexpected]:
            raise self._mismatch(entry.where, f"only one of them has {', '.join(odd)}")
        for key, saved in found.pairs.items():
            part, node, where = state[key], items[saved], (*entry.where, key)
            if not (isinstance(part, torch.Tensor) and entries.is_tensor(node)):
                self._plan(part, node, where, setter(state, key))
            elif [*part.shape] != (shape := self._stored.manifest.tensors[node["index"]].shape):
                raise self._mismatch(where, f"it was saved with the shape {tuple(shape)}")
            elif self._claim(part, node):
                self._load_in_place(part, node, where)
            else:
                self._plan(part, node, where, setter(state, key))

    def _claim(self, tensor: torch.Tensor, node: Node) -> bool:
        """False if other values go to the same memory, so that this entry has to be replaced."""
        if isinstance(tensor, nn.Parameter) or not (start := address(tensor)):
            return True
        return bool(self._claimed.setdefault(start, node["index"]) == node["index"])

    def _fits_in_place(self, value: Any, node: Node) -> bool:
        if not (isinstance(value, torch.Tensor) and entries.is_tensor(node)):
            return False
        saved = self._stored.manifest.tensors[node["index"]]
        same_dtype = isinstance(value, nn.Parameter) or str(value.dtype) == f"torch.{saved.dtype}"
        fits = value.layout is torch.strided and same_dtype and [*value.shape] == saved.shape
        return fits and self._claim(value, node)

    @staticmethod
    def _same_parts(value: Any, node: Node) -> bool:
        """A dataclass, or a container of tensors, is filled and not replaced."""
        mutable = isinstance(value, MutableMapping | MutableSequence)
        fillable = has_attributes(value) or (mutable and holds_live(value, tensors=True))
        return fillable and dict(parts_of(value)).keys() == dict(tree.children(node)).keys()

    def _plan_parts(self, value: Any, node: Node, where: Where) -> None:
        saved = dict(tree.children(node))
        if isinstance(value, torch.Tensor) or (not where and not saved and parts_of(value)):
            raise self._mismatch(where, "what was saved there has another form")
        if not where and isinstance(value, MutableMapping) and not value:
            self._values.append((node, value.update, where))
        # Where entries share memory, the first to claim it fills it, and that should be the model.
        for key, part in sorted(parts_of(value), key=lambda item: item[0] not in entries.USUAL):
            if key not in saved:
                names = ", ".join(map(repr, list(saved)[:12])) or "nothing"
                raise self._mismatch((*where, key), f"it was not saved (there is {names})")
            if (put := setter(value, key)) is None and not holds_live(part, tensors=True):
                raise InvalidInputError(
                    f"{tree.describe((*where, key))} cannot be replaced inside a "
                    f"{type(value).__name__}. Use a list or a dict."
                )
            self._plan(part, saved[key], (*where, key), put)

    def _check_optimizer(self, optimizer: torch.optim.Optimizer, node: Node, where: Where) -> None:
        parts = dict(tree.children(node))
        if "param_groups" not in parts:
            raise self._mismatch(where, "what was saved there is not an optimizer's state")
        groups = [dict(tree.children(group)) for _, group in tree.children(parts["param_groups"])]
        saved = [len(tree.children(group.get("params"))) for group in groups]
        own = [len(group["params"]) for group in optimizer.param_groups]
        if saved != own:
            raise self._mismatch(where, f"its groups have {own} parameters, and {saved} were saved")

    def read(self) -> list[Any]:
        """Check every byte that `apply` needs. Returns the values that are not loaded in place."""
        tensors = self._stored.manifest.tensors
        indices = sorted(entries.tensor_indices(self._in_place) | {i for i, _ in self._tensors})
        for _ in self._stored.stream((index, 0, tensors[index].size) for index in indices):
            pass
        return self._load_values([node for node, _, _ in self._values])

    def apply(self, values: list[Any]) -> None:
        """It takes the result of `read`, so all is checked before the first object changes."""
        for load in sorted(self._modules, key=lambda load: load.certain):
            load.apply()
        torch.autograd.graph.increment_version([tensor for _, tensor in self._tensors])
        transfer(self._stored, self._tensors)
        for (_, put, where), value in zip(self._values, values, strict=True):
            try:
                put(value)
            except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
                raise self._mismatch(where, f"it refused what was saved ({error!r})") from error
