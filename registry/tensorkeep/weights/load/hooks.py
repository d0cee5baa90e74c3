"""Finding the modules that run code of their own during `load_state_dict`."""

from collections.abc import Iterable

import torch
from torch import nn

_PLAIN_LOADERS = {
    nn.Module._load_from_state_dict,
    nn.modules.batchnorm._NormBase._load_from_state_dict,
    nn.modules.instancenorm._InstanceNorm._load_from_state_dict,
}
_RENAMING = {
    "torch.nn.utils.parametrizations",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
}
"""The hooks from these modules only rename, which is not needed where the names match."""


def may_rewrite(module: nn.Module, *, renamed: bool) -> bool:
    """Whether the module sees its part of a state dict first, and may rename or reshape."""
    kind, hooks = type(module), module._load_state_dict_pre_hooks
    return (
        kind._load_from_state_dict not in _PLAIN_LOADERS
        or kind.load_state_dict is not nn.Module.load_state_dict
        or (bool(hooks) and (renamed or not {h.__module__ for h in hooks.values()} <= _RENAMING))
    )


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def may_look(module: nn.Module) -> bool:
    """Whether the module runs code after its tensors are loaded, and so may read them."""
    return bool(module._load_state_dict_post_hooks) or has_extra_state(module)


def tensors_under(modules: Iterable[nn.Module]) -> dict[int, torch.Tensor]:
    """The parameters and buffers of the modules and their descendants, by `id`."""
    return {id(t): t for module in modules for t in (*module.parameters(), *module.buffers())}
