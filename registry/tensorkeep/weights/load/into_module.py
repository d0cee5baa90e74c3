"""Loading a stored state dict into a live module."""

import logging
from collections import OrderedDict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tensorkeep.cycles import without_cycle_collection
from tensorkeep.errors import InvalidInputError, MismatchError, advice
from tensorkeep.records import LoadReport
from tensorkeep.store import tree
from tensorkeep.store.tree import Node
from tensorkeep.weights.entries import Entry, find_weights, is_subclass, is_tensor, tensor_indices
from tensorkeep.weights.load import in_place
from tensorkeep.weights.load.hooks import has_extra_state, may_look, may_rewrite, tensors_under
from tensorkeep.weights.load.in_place import FillTarget, same_values, targets_of
from tensorkeep.weights.load.new_state import load_nodes
from tensorkeep.weights.load.retype import Retyper
from tensorkeep.weights.load.undo import Snapshot, is_refusal, undone_on_error
from tensorkeep.weights.names.match import match, without
from tensorkeep.weights.names.prefixes import HIDDEN, join, normalized_names
from tensorkeep.weights.names.wrappers import all_modules, find_wrappers
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint
from tensorkeep.weights.tensor_subclasses import PLAIN, is_composite, is_dtensor

log = logging.getLogger("tensorkeep")


class ModuleLoad:
    """Loads one module. The constructor checks names and shapes, and `apply` loads.

    The bytes go straight into the module's tensors. Only what the module's own code may rewrite is
    read to the CPU for its `load_state_dict`, and only what that code may touch is copied, to be
    put back if it fails.
    """

    @without_cycle_collection()
    def __init__(
        self,
        stored: StoredCheckpoint,
        entry: Entry,
        model: nn.Module,
        *,
        strict: bool,
        skip: Collection[str] = (),
    ) -> None:
        self._stored, self.entry, self._model, self._strict = stored, entry, model, strict
        self._items = entry.items
        self._modules = all_modules(model)
        self._own = model.state_dict(keep_vars=True)
        self._saved_names = entry.names()
        self._own_names = normalized_names(self._own.keys(), find_wrappers(self._modules))
        self._match = match(self._saved_names, self._own_names)
        if skip:
            self._match = without(self._match, self._saved_names, self._own_names, skip)
        pairs = self._match.pairs
        self.paired: list[tuple[str, Any, Node]] = [
            (key, own, self._items[pairs[key]]) for key, own in self._own.items() if key in pairs
        ]
        """The model's entries that take a saved one, in its own order, each with that node."""
        self._refuse_meta()
        self._report = LoadReport(
            [self._own_names.keys[key] for key in self._truly_missing()],
            [self._saved_names.keys[key] for key in self._match.unexpected],
        )
        self._differences = self._reshaped() + (self._misnamed(self._report) if strict else [])
        renamed = any(self._report)
        self._rewriters = [m for _, m in self._modules if may_rewrite(m, renamed=renamed)]
        if self._differences and not self._rewriters:
            raise self._mismatch(self._differences)
        if names := in_place.clash(stored, self.paired):
            raise self._mismatch([f"{' and '.join(names)}: tied in the model, and saved unequal"])
        self._lookers = [module for _, module in self._modules if may_look(module)]
        self.direct: list[FillTarget] = []
        """What is filled once the module's own code has accepted the rest."""
        self._early: list[FillTarget] = []
        """What is filled before the module's own code runs, since that code may read it."""
        self._filled: set[str] = set()
        """The keys whose tensors are filled in place."""
        self._sort_targets()

    def _refuse_meta(self) -> None:
        meta = (key for key, target, _ in self.paired if getattr(target, "is_meta", False))
        if (key := next(meta, None)) is None:
            return
        remedy = "Call model.to_empty(device=…) first."
        unsaved = [
            self._own_names.path(join(path, name))
            for path, module in self._modules
            for name in sorted(module._non_persistent_buffers_set)
            if module._buffers.get(name) is not None
        ]
        if unsaved:
            more = f" and {len(unsaved) - 8} more" if len(unsaved) > 8 else ""
            remedy = (
                "Build the model on a real device. model.to_empty(device=…) would leave garbage in "
                "its non-persistent buffers, which no checkpoint holds and you would have to "
                f"compute again: {', '.join(unsaved[:8])}{more}."
            )
        raise InvalidInputError(
            f"The model's {key!r} is on the meta device and has no memory to load into. {remedy}"
        )

    def sharded_entries(self) -> list[tuple[str, Any, Node]]:
        """Those of `paired` that are DTensors, which the caller fills with this rank's shards."""
        # Load hooks cannot mend a difference here, since they would need whole tensors.
        if self._differences and any(map(is_dtensor, self._own.values())):
            raise self._mismatch(self._differences)
        return [each for each in self.paired if is_dtensor(each[1])]

    def _sort_targets(self) -> None:
        """Find the tensors to fill in place, and sort them into `_early` and `direct`."""
        modules = [module for _, module in self._modules]
        self._held = {
            id(t) for m in modules for t in (*m._parameters.values(), *m._buffers.values())
        }
        rewritten, seen = tensors_under(self._rewriters), tensors_under(self._lookers)
        done = set()
        for key, target, node in self.paired:
            if type(target) not in PLAIN and is_dtensor(target):
                self._filled.add(key)  # Each rank fills its own shards.
            elif (
                id(target) in self._held
                and id(target) not in rewritten
                and (type(target) in PLAIN or is_composite(target))
                and (targets := targets_of(self._stored, node, target))
            ):
                self._filled.add(key)
                if id(target) not in done:
                    done.add(id(target))
                    (self._early if id(target) in seen else self.direct).extend(targets)
        self._is_plain = len(self._filled) == len(self._match.pairs) and not (
            self._rewriters or self._lookers
        )

    def _truly_missing(self) -> list[str]:
        """The missing keys, without those tied to a tensor that is loaded anyway."""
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
        return int(self._metadata.get(parent, {}).get("version") or 1) < 2

    def _reshaped(self) -> list[str]:
        """A line for each tensor that was saved with another shape or class."""
        differences = []
        for key, saved in self._match.pairs.items():
            node, target = self._items[saved], self._own[key]
            if not isinstance(target, torch.Tensor) or key.endswith("_extra_state"):
                continue
            if is_tensor(node):
                shape = self._stored.manifest.tensors[node["index"]].shape
            elif is_subclass(node):
                description = dict(tree.children(node["items"][0]))
                shape, kind = description["shape"], description["class"]
                if kind != type(target).__name__:
                    name = self._own_names.keys.get(key, key)
                    differences.append(
                        f"{name}: a {kind} saved, a {type(target).__name__} in the model"
                    )
                    continue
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
            + advice(
                python="Build the model as it was saved. `load_into(..., skip=[names])` leaves "
                "layers out, whatever their shapes, and `weights` returns the tensors for you to "
                "adapt.",
                command="Make --model build the model as it was saved, or choose another entry of "
                "the state with --key.",
            )
        )

    def apply(self) -> LoadReport:
        if self._own and not self._match.pairs and not self._rewriters:
            log.warning(
                "No name in %s matches the model: nothing was loaded.", self._stored.checkpoint
            )
        if not self._is_plain:
            self._stored.check(index for index, _ in self.direct)
        with undone_on_error() as snapshots:
            report = self.through_hooks(snapshots)
            in_place.fill(self._stored, self.direct)
        return report

    @cached_property
    def _metadata(self) -> OrderedDict[str, Any]:
        """The saved `_metadata`, under the paths of the model's own modules."""
        saved = self._saved_names.metadata(self.entry.metadata or {})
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

    def read(self) -> None:
        """Check the bytes that `through_hooks` needs."""
        if not self._is_plain:
            nodes = [self._items[saved] for saved in self._keys_to_read().values()]
            self._stored.check([*tensor_indices(nodes), *(index for index, _ in self._early)])

    def _keys_to_read(self) -> dict[str, str]:
        keys = self._keys_for_hooks() if self._rewriters else self._match.pairs
        return {key: saved for key, saved in keys.items() if key not in self._filled}

    def through_hooks(self, snapshots: list[Snapshot]) -> LoadReport:
        """Load all but `direct` through the module's own `load_state_dict`.

        A snapshot is appended to `snapshots`, for the caller to put back after an error.
        """
        if self._is_plain:
            return self._report
        keys, retyper = self._keys_to_read(), Retyper(self._stored)
        values = load_nodes(self._stored, [self._items[saved] for saved in keys.values()])
        given = {
            key: self._typed(retyper, key, keys[key], value)
            for key, value in zip(keys, values, strict=True)
        }
        snapshots.append(snapshot := self._snapshot(given))
        for step in retyper.steps:
            step.keep(snapshot)
            retyper.run(step)
        in_place.fill(self._stored, self._early)
        # Filled tensors are passed as themselves, so no hook misses a key and nothing is copied.
        same = {
            key: self._own[key].detach() for key in self._filled if not is_composite(self._own[key])
        }
        state = OrderedDict(same | given)
        state._metadata = self._metadata  # type: ignore[attr-defined]
        try:
            result = self._model.load_state_dict(state, strict=False)
        except Exception as error:
            if not is_refusal(error):
                raise
            refusal = f"it refused them: {type(error).__name__}: {error}"
            raise self._mismatch(self._differences or [refusal]) from error
        ignored = self._ignored(result, given, snapshot)
        report = self._report if result is None else self._reported(result)
        if self._strict and (ignored or any(report)):
            raise self._mismatch(
                self._misnamed(report)
                + [f"{name}: its layer saves it, but does not load it" for name in ignored]
            )
        return LoadReport(report.missing, sorted({*report.unexpected, *ignored}))

    @cached_property
    def _by_path(self) -> dict[str, nn.Module]:
        return dict(self._modules)

    def _typed(self, retyper: Retyper, key: str, saved: str, value: Any) -> Any:
        """A saved value that is not a plain tensor, with the types of the model's own entry."""
        if isinstance(value, torch.Tensor) or key not in self._own:
            return value
        own = self._own[key]
        template = own.detach() if isinstance(own, nn.Parameter) else own
        holder = self._by_path.get(key.rpartition(".")[0], self._model)
        return retyper.like(value, template, (*self.entry.where, saved), holder)

    def _snapshot(self, given: Iterable[str]) -> Snapshot:
        snapshot = Snapshot()
        snapshot.keep_structure(self._model)
        touched = [*tensors_under([*self._rewriters, *self._lookers]).values()]
        snapshot.keep_values([tensor for tensor in touched if not is_dtensor(tensor)])
        snapshot.keep_values([self._own.get(key) for key in given])
        for module in filter(has_extra_state, self._lookers):
            snapshot.keep_state(module.get_extra_state(), module.set_extra_state)
        return snapshot

    def _ignored(self, result: Any, given: dict[str, Any], snapshot: Snapshot) -> list[str]:
        """The names of the model's entries that did not take their saved values.

        An entry that already had those values, as the frozen base of an adapter does, is not
        listed.
        """
        named = () if result is None else (*result.missing_keys, *result.unexpected_keys)
        refused = {self._own_names.path(key) for key in named}
        now: dict[str, Any] | None = None
        ignored = []
        for key in (key for key in given if key in self._match.pairs):
            is_refused = self._own_names.path(key) in refused
            own, is_extra = self._own[key], key.endswith("_extra_state")
            if is_refused or is_composite(own) or not (is_extra or id(own) in self._held):
                now = self._model.state_dict() if now is None else now
                if same_values(now.get(key), given[key]):
                    continue
                before = snapshot.before(own) if isinstance(own, torch.Tensor) else own
                flattened = is_composite(given[key])
                if is_refused or flattened or same_values(now.get(key), before):
                    ignored.append(self._own_names.keys.get(key, key))
        return ignored

    def _reported(self, result: Any) -> LoadReport:
        """The names that are still missing or unexpected after the hooks have run."""
        if not self._rewriters:
            return self._report
        keys, path = self._keys_for_hooks(), self._own_names.path
        missing = {path(key) for key in result.missing_keys}
        unexpected = {path(key) for key in result.unexpected_keys} - {*map(path, self._match.pairs)}
        known = {path(key): self._saved_names.keys.get(keys[key]) for key in keys}
        return LoadReport(
            [name for name in self._report.missing if name in missing],
            sorted(known.get(name) or name for name in unexpected),
        )


def load_into(
    stored: StoredCheckpoint,
    model: nn.Module,
    key: str | None,
    strict: bool,
    skip: Collection[str] = (),
) -> LoadReport:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(
            f"`load_into` takes a module and then a reference; got a {type(model).__name__} first."
        )
    # Several times faster than `parameters()`, which names each one.
    held = (each for module in model.modules() for each in module._parameters.values())
    if any(type(each) not in PLAIN and is_dtensor(each) for each in held):
        raise InvalidInputError(
            "The model is sharded across processes. Load it before it is sharded, or call "
            "run.restore(model, ref) on every rank of a run started with distributed=True."
        )
    entry = find_weights(stored.manifest.tree, key, stored.checkpoint)
    return ModuleLoad(stored, entry, model, strict=strict, skip=skip).apply()
