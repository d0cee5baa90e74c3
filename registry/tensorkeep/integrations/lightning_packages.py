"""`lightning.pytorch` and `pytorch_lightning` are two copies of one code, with distinct classes."""

from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch.torch_version import TorchVersion

OLDEST = "2.5.3"
"""With an earlier release the callback could save, but would fail when it came to resume."""


def _installed() -> list[ModuleType]:
    """The newest first, since the callback takes its inherited methods from that one."""
    packages, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            package = import_module(name)
            if TorchVersion(package.__version__) < OLDEST:
                raise ImportError(f"version {package.__version__} is older than {OLDEST}")
            packages.append(package)
        except Exception as error:  # An outdated copy of one must not stop the use of the other.
            errors.append(f"{name}: {error}")
    if not packages:
        raise ImportError(
            "RegistryCheckpoint needs `pip install -U lightning` or `pip install -U "
            f"pytorch-lightning`. Neither can be used ({'; '.join(errors)})."
        )
    return sorted(packages, key=lambda package: TorchVersion(package.__version__), reverse=True)


_PACKAGES = _installed()


def members(path: str) -> tuple[Any, ...]:
    """What each package has at a path such as `"loggers.MLFlowLogger"`."""
    return tuple(map(attrgetter(path), _PACKAGES))


if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.plugins.io import CheckpointIO
else:
    LightningModule, Trainer = members("LightningModule")[0], members("Trainer")[0]
    Logger, CheckpointIO = members("loggers.Logger")[0], members("plugins.CheckpointIO")[0]

    class ModelCheckpoint(*members("callbacks.ModelCheckpoint")):
        """A Trainer knows its checkpoint callback by its own package's class, so this is both."""


__all__ = [
    "OLDEST",
    "CheckpointIO",
    "LightningModule",
    "Logger",
    "ModelCheckpoint",
    "Trainer",
    "members",
]
