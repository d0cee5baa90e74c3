"""Whether a saved state is this optimizer's, and mending what torch does to it on loading."""

from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch
from torch.optim import Adamax, Optimizer, RAdam

from tensorkeep.weights.live_state import parts_of
from tensorkeep.weights.load.parameter_order import UnfitError, flat

_TELLING = {"alpha", "amsgrad", "betas", "centered", "dampening", "etas", "history_size"}
_TELLING |= {"lambd", "lr_decay", "momentum", "momentum_decay", "nesterov", "rho"}
"""Settings that tell torch's optimizers apart, and that no release of one has added or dropped."""


def is_another_class(name: str | None, live: Any, base: type) -> bool:
    """Whether `name` is a subclass of `base` that is unrelated to the class of `live`.

    False if no such class has that name here, since it may be an old name or a wrapper's.
    """
    own = type(live)
    if name in (None, own.__name__):
        return False
    family = {each for each in own.__mro__ if each.__module__.startswith("torch.optim")}
    family -= {each for each in family if each.__name__.lstrip("_") == base.__name__}
    named = [each for each in _subclasses(base) if each.__name__ == name]
    return bool(named) and not any(
        issubclass(own, each) or {own, *family} & {*each.__mro__} for each in named
    )


def _subclasses(kind: type[Any]) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def check_kind(saved: Mapping[str, Any], optimizer: Any, kind: str | None) -> None:
    """Refuse the state of another kind of optimizer. `kind` is the saved class, if known."""
    name = type(optimizer).__name__
    if kind == name:
        return
    if is_another_class(kind, optimizer, Optimizer):
        raise UnfitError(f"it is {name}, and the state of {kind} was saved")
    if odd := _odd_settings(saved, optimizer.param_groups):
        raise UnfitError(
            f"it is {name}, and {kind or 'another optimizer'} was saved: they differ in {odd}"
        )
    # Adamax and RAdam have the same settings.
    states = [state for state in saved["state"].values() if isinstance(state, Mapping) and state]
    is_either = isinstance(optimizer, Adamax | RAdam)
    if is_either and states and ("exp_inf" in states[0]) != isinstance(optimizer, Adamax):
        raise UnfitError(f"it is {name}, and another optimizer was saved")


def _odd_settings(saved: Mapping[str, Any], groups: list[dict[str, Any]]) -> str:
    """The names of the settings which show that another optimizer was saved, as text."""
    odd = set()
    for theirs, ours in zip(saved["param_groups"], groups, strict=False):
        odd |= (theirs.keys() ^ ours.keys()) & _TELLING
        # Only this setting tells Adam from AdamW.
        flag = "decoupled_weight_decay"
        if flag in theirs and flag in ours and theirs[flag] != ours[flag]:
            odd.add(flag)
    return ", ".join(sorted(odd))


def check_unseen(
    saved: Mapping[str, Any], live: Mapping[str, Any], moved: Set[tuple[int, ...]]
) -> None:
    """Check a saved optimizer state against a live state dict whose optimizer is unknown.

    `moved` has the shapes of the weights that have changed places since the save.
    """
    if odd := _odd_settings(saved, live["param_groups"]):
        raise UnfitError(f"another optimizer was saved: they differ in {odd}")
    if any(
        isinstance(value, torch.Tensor) and (*value.shape,) in moved
        for key, state in saved["state"].items()
        if type(key) is int
        for _, value in parts_of(state)
    ):
        raise UnfitError(
            "the layers were saved in another order, and its moments can follow them only if the "
            "optimizer itself is an entry of the state"
        )


def reordered(saved: Mapping[str, Any], optimizer: Any, order: list[int]) -> dict[str, Any]:
    """The state as if it had been saved with the parameters in the live order."""
    keys, names = flat(saved["param_groups"]), flat(saved["param_groups"], "param_names")
    moved = order != sorted(order)
    if moved and (
        isinstance(optimizer, torch.optim.LBFGS)
        or saved.keys() != {"state", "param_groups"}
        or not saved["state"].keys() <= set(keys)
    ):
        raise UnfitError(
            "its parameters were saved in another order, and its state is not kept for each one "
            "apart"
        )
    groups, start = [], 0
    for theirs, ours in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        places = range(start, start := start + len(ours["params"]))
        group = dict(theirs) | ({"params": [*places]} if moved else {})
        if "param_names" in ours:
            group["param_names"] = [*ours["param_names"]]
        elif moved and names:
            group["param_names"] = [names[order[place]] for place in places]
        groups.append(group)
    state = saved["state"]
    if moved:
        state = {place: state[keys[at]] for place, at in enumerate(order) if keys[at] in state}
    return {**saved, "state": state, "param_groups": groups}


def loads_as_torch_does(optimizer: Any) -> bool:
    """Whether loading only replaces tensors, and runs no code other than torch's."""
    return (
        type(optimizer).load_state_dict is Optimizer.load_state_dict
        and not getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
        and not getattr(optimizer, "_optimizer_load_state_dict_post_hooks", None)
    )


class LoadRepair:
    """Checks and mends an optimizer's load. Make it before the load, and `finish` it after."""

    def __init__(self, saved: Mapping[str, Any], optimizer: Any, same_dtype: list[bool]) -> None:
        """`same_dtype` says of each parameter whether it is known to have the dtype it had."""
        self._optimizer = optimizer
        self._settings = [
            getattr(optimizer, "defaults", {}).keys() & group for group in optimizer.param_groups
        ]
        self._exact = [*self._cast_by_torch(saved, same_dtype)]

    def _cast_by_torch(
        self, saved: Mapping[str, Any], same_dtype: list[bool]
    ) -> Iterator[tuple[torch.Tensor, str, Any]]:
        """The entries that torch spoils: it casts tensors to the parameter's dtype.

        It also garbles text, which it takes for a sequence.
        """
        if not loads_as_torch_does(self._optimizer):
            return
        keys, parameters = flat(saved["param_groups"]), flat(self._optimizer.param_groups)
        for key, parameter, same in zip(keys, parameters, same_dtype, strict=True):
            for name, value in saved["state"].get(key, {}).items():
                if isinstance(value, str) or (
                    type(value) is torch.Tensor
                    and name != "step"
                    and value.dtype != parameter.dtype
                    and (same or not value.is_floating_point())
                ):
                    yield parameter, name, value

    def finish(self) -> None:
        for settings, group in zip(self._settings, self._optimizer.param_groups, strict=False):
            if lost := sorted(settings - group.keys()):
                raise UnfitError(f"it needs {', '.join(lost)}, which the saved optimizer lacked")
        for parameter, name, value in self._exact:
            state = self._optimizer.state[parameter]
            if isinstance(state.get(name), type(value)):
                state[name] = value if isinstance(value, str) else value.to(state[name].device)
