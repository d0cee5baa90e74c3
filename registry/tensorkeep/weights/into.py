"""Loading a stored state dict into a live module."""

import copy
import logging
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from tensorkeep.errors import InvalidInputError, MismatchError
from tensorkeep.records import LoadReport
from tensorkeep.weights.entries import Entry, find_weights, is_tensor
from tensorkeep.weights.loading import load_nodes
from tensorkeep.weights.matching import match
from tensorkeep.weights.prefixes import HIDDEN, join, normalized_names
from tensorkeep.weights.shards import is_dtensor
from tensorkeep.weights.stored import Stored
from tensorkeep.weights.transfer import transfer
from tensorkeep.weights.wrappers import all_modules, find_wrappers

log = logging.getLogger("tensorkeep")

_PLAIN_LOADERS = {
    nn.Module._load_from_state_dict,
    nn.modules.batchnorm._NormBase._load_from_state_dict,
    nn.modules.instancenorm._InstanceNorm._load_from_state_dict,
}


def _may_rewrite(module: nn.Module) -> bool:
    """Whether the module's own code sees a state dict first, and may rename or reshape in it."""
    kind = type(module)
    return (
        bool(module._load_state_dict_pre_hooks)
        or kind._load_from_state_dict not in _PLAIN_LOADERS
        or kind.load_state_dict is not nn.Module.load_state_dict
    )


class ModuleLoad:
    """Making one checks names and shapes and changes nothing; `apply` then loads.

    The bytes go straight into the module's tensors, unless it has load hooks or extra state. Then
    they are read to the CPU and given to its `load_state_dict`.
    """

    def __init__(self, stored: Stored, entry: Entry, model: nn.Module, *, strict: bool) -> None:
        self._stored, self._entry, self._model, self._strict = stored, entry, model, strict
        self._items = entry.items
        self._modules = all_modules(model)
        self._own = model.state_dict(keep_vars=True)
        self._saved_names = entry.names()
        self._own_names = normalized_names(self._own.keys(), find_wrappers(self._modules))
        self._match = match(self._saved_names, self._own_names)
        self._rewrites = any(_may_rewrite(module) for _, module in self._modules)
        self._refuse_unfit_targets()
        self._report = LoadReport(
            [self._own_names.keys[key] for key in self._truly_missing()],
            [self._saved_names.keys[key] for key in self._match.unexpected],
        )
        self._differences = self._reshaped() + (self._misnamed(self._report) if strict else [])
        if self._differences and not self._rewrites:
            raise self._mismatch(self._differences)

    def _refuse_unfit_targets(self) -> None:
        for key, target in self._own.items():
            if getattr(target, "is_meta", False) and key in self._match.pairs:
                raise InvalidInputError(
                    f"The model's {key!r} is on the meta device and has no memory to load into. "
                    "Call model.to_empty(device=…) first."
                )

    def _truly_missing(self) -> list[str]:
        if not self._match.missing:
            return []
        filled = {id(self._own[key]) for key in self._match.pairs}
        return [
            key
            for key in self._match.missing
            if not (isinstance(self._own[key], torch.Tensor) and id(self._own[key]) in filled)
            and not self._predates_batch_counter(key)
        ]

    def _predates_batch_counter(self, key: str) -> bool:
        """As in torch, a batch norm saved before it had `num_batches_tracked` may lack it."""
        parent, _, leaf = key.rpartition(".")
        if leaf != "num_batches_tracked":
            return False
        if not hasattr(self, "_versions"):
            self._versions = self._metadata()
        return int(self._versions.get(parent, {}).get("version") or 1) < 2

    def _reshaped(self) -> list[str]:
        differences = []
        for key, saved in self._match.pairs.items():
            node, target = self._items[saved], self._own[key]
            if not isinstance(target, torch.Tensor) or key.endswith("_extra_state"):
                continue
            if is_tensor(node):
                shape = self._stored.manifest.tensors[node["index"]].shape
            else:
                shape = node.get("shape") if isinstance(node, dict) else None
            if nn.parameter.is_lazy(target):
                continue
            # As in torch, a vector of one element from before scalars existed fits a scalar.
            if shape != [*target.shape] and not (shape == [1] and target.dim() == 0):
                found = "not a tensor" if shape is None else str(tuple(shape))
                name = self._own_names.keys.get(key, key)
                differences.append(f"{name}: {found} saved, {tuple(target.shape)} in the model")
        return differences

    @staticmethod
    def _misnamed(report: LoadReport) -> list[str]:
        return [f"{name}: missing from the checkpoint" for name in report.missing] + [
            f"{name}: not in the model" for name in report.unexpected
        ]

    def _mismatch(self, differences: list[str]) -> MismatchError:
        return MismatchError(
            f"{self._stored.checkpoint} does not fit the model, which is unchanged:\n"
            + "".join(f"  {line}\n" for line in differences)
            + "Build the model as it was saved. `load_into(..., strict=False)` allows other "
            "names, and `weights` returns the tensors for you to adapt."
        )

    @property
    def certain(self) -> bool:
        """False if only the module's hooks can tell whether it fits."""
        return not self._differences

    def apply(self) -> LoadReport:
        if self._own and not self._match.pairs and not self._rewrites:
            log.warning(
                "No name in %s matches the model: nothing was loaded.", self._stored.checkpoint
            )
        if not self._is_plain():
            return self._apply_through_hooks()
        # Of several names for one tensor the last wins, as in torch.
        targets = {
            id(target): (self._items[self._match.pairs[key]]["index"], target)
            for key, target in self._own.items()
            if key in self._match.pairs
        }
        torch.autograd.graph.increment_version([target for _, target in targets.values()])
        transfer(self._stored, targets.values())
        return self._report

    def _is_plain(self) -> bool:
        modules = [module for _, module in self._modules]
        if self._rewrites or any(module._load_state_dict_post_hooks for module in modules):
            return False
        held = {id(t) for m in modules for t in (*m._parameters.values(), *m._buffers.values())}
        return all(
            type(target := self._own[key]) in (torch.Tensor, nn.Parameter)
            and id(target) in held
            and target.layout is torch.strided
            and is_tensor(self._items[saved])
            and not key.endswith("_extra_state")
            for key, saved in self._match.pairs.items()
        )

    def _metadata(self) -> OrderedDict[str, Any]:
        """The saved `_metadata`, under the paths of the model's own modules."""
        saved = self._saved_names.metadata(self._entry.metadata or {})
        dropped, added = self._match.dropped, self._match.added
        shifted = {
            join(added[:-1], path[len(dropped) :]): entry
            for path, entry in saved.items()
            if f"{path}.".startswith(dropped)
        }
        paths = ((path, self._own_names.path(path)) for path, _ in self._modules)
        return OrderedDict((path, shifted[name]) for path, name in paths if name in shifted)

    def _keys_for_hooks(self) -> dict[str, str]:
        """Saved keys by the key that the model would know them under, the unexpected too."""
        prefixes = {
            self._own_names.path(path): join(*(s for s in path.split(".") if s not in HIDDEN))
            for path, _ in self._modules
        }
        keys = dict(self._match.pairs)
        for saved, name in self._match.unexpected.items():
            parent = name.rpartition(".")[0]
            while parent not in prefixes:
                parent = parent.rpartition(".")[0]
            keys[join(prefixes[parent], name[len(parent) :].lstrip("."))] = saved
        return keys

    def _apply_through_hooks(self) -> LoadReport:
        keys = self._keys_for_hooks()
        values = load_nodes(self._stored, [self._items[saved] for saved in keys.values()])
        state = OrderedDict(zip(keys, values, strict=True))
        state._metadata = self._metadata()  # type: ignore[attr-defined]
        undo = None if self.certain else self._snapshot()
        try:
            result = self._model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            if undo is None:
                raise MismatchError(
                    f"The model refused {self._stored.checkpoint}: {error}"
                ) from error
            self._roll_back(undo)
            raise self._mismatch(self._differences) from error
        report = self._report if result is None else self._reported(result, keys)
        if undo is not None and self._strict and any(report):
            self._roll_back(undo)
            raise self._mismatch(self._misnamed(report))
        return report

    def _reported(self, result: Any, keys: dict[str, str]) -> LoadReport:
        """What is still amiss once the hooks have had their say."""
        missing = {self._own_names.path(key) for key in result.missing_keys}
        unexpected = {self._own_names.path(key) for key in result.unexpected_keys}
        known = {self._own_names.path(key): self._saved_names.keys.get(keys[key]) for key in keys}
        return LoadReport(
            [name for name in self._report.missing if name in missing],
            sorted(known.get(name) or name for name in unexpected),
        )

    def _snapshot(self) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], dict[nn.Module, Any]]:
        tensors = (*self._model.parameters(), *self._model.buffers())
        return (
            [(t, t.detach().to("cpu", copy=True)) for t in tensors if not nn.parameter.is_lazy(t)],
            {
                module: copy.deepcopy(module.get_extra_state())
                for _, module in self._modules
                if type(module).get_extra_state is not nn.Module.get_extra_state
            },
        )

    @staticmethod
    def _roll_back(
        undo: tuple[list[tuple[torch.Tensor, torch.Tensor]], dict[nn.Module, Any]],
    ) -> None:
        for tensor, before in undo[0]:
            tensor.detach().copy_(before)
        for module, extra in undo[1].items():
            module.set_extra_state(extra)


def load_into(stored: Stored, model: nn.Module, key: str | None, strict: bool) -> LoadReport:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(
            f"`load_into` takes a module and then a reference; got a {type(model).__name__} first."
        )
    if any(map(is_dtensor, model.parameters())):
        raise InvalidInputError(
            "The model is sharded across processes. Load it before it is sharded, or call "
            "run.restore(model, ref) on every rank of a run started with distributed=True."
        )
    entry = find_weights(stored.manifest.tree, key, stored.checkpoint)
    return ModuleLoad(stored, entry, model, strict=strict).apply()
