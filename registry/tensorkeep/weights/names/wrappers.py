"""Finding the wrappers in a live module, by their types."""

from collections.abc import Iterable

from torch import nn
from torch.optim.swa_utils import AveragedModel

from tensorkeep.weights.names.prefixes import plain_path

_HOLDERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel)


def all_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each module with its path. One that is used in several places is listed for each."""
    return list(model.named_modules(remove_duplicate=False))


def find_wrappers(modules: Iterable[tuple[str, nn.Module]]) -> dict[str, str]:
    """By path, the class of each wrapper that holds its model in a child named `module`.

    Other wrappers need no record, since their segments can be recognized by name.
    """
    return {
        plain_path(path): next(kind.__name__ for kind in _HOLDERS if isinstance(module, kind))
        for path, module in modules
        if isinstance(module, _HOLDERS)
    }
