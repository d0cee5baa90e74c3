"""Matching an optimizer's saved parameters to its live ones, which torch does only by position."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tensorkeep.store.manifest import Tensor
from tensorkeep.weights import entries
from tensorkeep.weights.load.tensor_sources import TensorSource, TensorSources
from tensorkeep.weights.names.prefixes import plain_path
from tensorkeep.weights.tensor_subclasses import is_composite, is_dtensor, is_flattened

_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev", "state1")
"""Entries of a parameter's state that have its shape, in torch's optimizers and most others."""


class UnfitError(Exception):
    """Says why a saved value does not suit the live one. The caller adds which and where."""


def flat(groups: Iterable[Mapping[str, Any]], key: str = "params") -> list[Any]:
    """One list of what all parameter groups have under `key`."""
    return [each for group in groups for each in group.get(key, ())]


def _bare(names: list[Any]) -> list[str]:
    """Parameter names without any segment that a wrapper may have added."""
    return [
        ".".join(part for part in plain_path(str(name)).split(".") if part != "module")
        for name in names
    ]


class ParameterOrder:
    """Pairs parameters by the weights saved with them, then by name, then by position."""

    def __init__(
        self,
        saved: Mapping[str, Any],
        optimizer: Any,
        sources: TensorSources,
        noted: Sequence[int | None],
        tensors: Sequence[Tensor],
    ) -> None:
        """`noted` has each saved parameter's index in `tensors`, where the save knew it."""
        self._saved, self._optimizer = saved, optimizer
        live_sizes = [len(group["params"]) for group in optimizer.param_groups]
        sizes = [len(group.get("params", ())) for group in saved["param_groups"]]
        if sizes != live_sizes:
            raise UnfitError(f"its groups have {live_sizes} parameters, and {sizes} were saved")
        self._live, self._keys = flat(optimizer.param_groups), flat(saved["param_groups"])
        self._groups = [number for number, size in enumerate(sizes) for _ in range(size)]
        self._sources = [sources.of(parameter) for parameter in self._live]
        self._noted = [*noted] if len(noted) == len(self._live) else [None] * len(self._live)
        self._tensors = tensors
        self._shapes = [
            None if torch.nn.parameter.is_lazy(each) else (*each.shape,) for each in self._live
        ]
        self._taken: dict[int, int] = {}

    def order(self) -> list[int]:
        """For each live parameter, the position of the saved one. Both count across the groups."""
        self._pair(self._noted, [source.indices if source else () for source in self._sources])
        if len(self._taken) < len(self._live):
            self._pair_by_names()
            self._pair_the_rest()
        return [self._taken[position] for position in range(len(self._live))]

    def _name(self, position: int) -> str:
        source = self._sources[position]
        return f"the parameter {source.name!r}" if source else f"its parameter {position}"

    def _pair(self, saved: Sequence[Hashable], live: Sequence[Iterable[Hashable]]) -> None:
        """Pair each unpaired live parameter with a saved one that has one of its marks."""
        free, used = defaultdict(list), set(self._taken.values())
        for position, mark in enumerate(saved):
            if mark is not None and position not in used:
                free[mark].append(position)
        for position, marks in enumerate(live):
            found = next((free[mark] for mark in marks if free.get(mark)), None)
            if found and position not in self._taken:
                other = self._taken[position] = found.pop(0)
                if self._groups[other] != self._groups[position]:
                    raise UnfitError(
                        f"{self._name(position)} is in group {self._groups[position]}, and was "
                        f"saved in group {self._groups[other]}"
                    )

    def _pair_by_names(self) -> None:
        """Pair by name. An optimizer has names from `named_parameters()` or from DCP."""
        saved = _bare(
            flat(self._saved["param_groups"], "param_names")
            or [key for key in self._keys if isinstance(key, str)]
        )
        live = _bare(
            flat(self._optimizer.param_groups, "param_names")
            or [source.name for source in self._sources if source]
        )
        # Two models under one optimizer may repeat a name, which then tells nothing.
        if len(set(saved)) == len(set(live)) == len(self._live):
            self._pair(saved, [[name] for name in live])

    def _pair_the_rest(self) -> None:
        """Pair by position, unless shapes show that the layers were in another order."""
        live = [each for each in range(len(self._live)) if each not in self._taken]
        saved = sorted({*range(len(self._live))} - {*self._taken.values()})
        pairs = dict(zip(live, saved, strict=True))
        for position, other in pairs.items():
            if self._sources[position] and self._noted[other] is not None:
                raise UnfitError(f"{self._name(position)} was not one of the saved optimizer's")
        if (misfit := self._misfit(pairs)) is None:
            self._refuse_swapped_twins(live)
        else:
            pairs = self._as_the_weights_stood(pairs)
            if self._misfit(pairs) is not None:
                raise UnfitError(f"the state saved for {self._name(misfit)} has another shape")
        self._taken |= pairs

    def _misfit(self, pairs: dict[int, int]) -> int | None:
        """The first live parameter whose shape differs from that of its saved partner."""
        return next((live for live, saved in pairs.items() if not self._fits(live, saved)), None)

    def _fits(self, live: int, saved: int) -> bool:
        shape, parameter = self._shapes[live], self._live[live]
        if shape is None:
            return True
        index = self._noted[saved]
        if index is not None and (is_dtensor(parameter) or not is_composite(parameter)):
            return shape == (*self._tensors[index].shape,)
        state = self._saved["state"].get(self._keys[saved])
        found = [state[key] for key in _MOMENTS if key in state] if type(state) is dict else []
        moment: Any = found[0] if found else None
        if is_flattened(moment):
            return shape == (*moment[entries.SUBCLASS]["shape"],)
        if not hasattr(moment, "shape") or shape == (*moment.shape,):
            return True
        # Other libraries may keep a moment in a smaller shape, but hardly in another parameter's.
        is_torchs = type(self._optimizer).__module__.startswith("torch.optim")
        return not is_torchs and (*moment.shape,) not in self._shapes

    def _with_sources(self, live: Iterable[int]) -> list[tuple[int, TensorSource]]:
        return [(each, source) for each in live if (source := self._sources[each])]

    def _as_the_weights_stood(self, pairs: dict[int, int]) -> dict[int, int]:
        """The pairs if each group had its parameters in the order of the saved module."""
        runs = defaultdict(list)
        for position, source in self._with_sources(pairs):
            runs[self._groups[position], source.entry].append((source.saved_position, position))
        result = dict(pairs)
        for run in runs.values():
            for (_, place), (_, position) in zip(run, sorted(run), strict=True):
                result[position] = pairs[place]
        return result

    def _refuse_swapped_twins(self, live: list[int]) -> None:
        """Refuse layers of equal shape that have changed places since the save.

        Shapes cannot show whether the optimizer's order changed along with that of the layers.
        """
        forms: dict[int, list[Any]] = defaultdict(list)
        for group, shape in zip(self._groups, self._shapes, strict=True):
            forms[group].append(shape)
        alike = {group: hash(tuple(shapes)) for group, shapes in forms.items()}
        last: dict[Any, TensorSource] = {}
        for position, source in sorted(
            self._with_sources(live), key=lambda each: each[1].live_position
        ):
            kind = source.entry, alike[self._groups[position]], self._shapes[position]
            if (
                source.in_declared_order
                and kind in last
                and last[kind].saved_position > source.saved_position
            ):
                raise UnfitError(
                    f"{last[kind].name!r} and {source.name!r} were saved in the other order, and "
                    "the optimizer's state does not say which is whose"
                )
            last[kind] = source
