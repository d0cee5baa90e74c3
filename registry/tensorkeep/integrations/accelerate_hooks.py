"""An Accelerator's hooks for saving and loading, which work on a folder."""

# Accelerate has no public way to its hooks.
# ruff: noqa: SLF001

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from accelerate import Accelerator

from tensorkeep.formats.kept_files import write_files


def has_save_hooks(accelerator: Accelerator) -> bool:
    return bool(accelerator._save_model_state_pre_hook)


def run_save_hooks(accelerator: Accelerator, stack: ExitStack) -> dict[str, Path]:
    """The files that the hooks wrote, by name. They last until the stack is closed."""
    if not has_save_hooks(accelerator):
        return {}
    folder = stack.enter_context(TemporaryDirectory(prefix="tensorkeep-"))
    models = [*accelerator._models]
    weights = [model.state_dict() for model in models]
    for hook in accelerator._save_model_state_pre_hook.values():
        hook(models, weights, folder)
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def run_load_hooks(accelerator: Accelerator, files: dict[str, Any]) -> list[Any]:
    """The models that the hooks left to be loaded."""
    models = [*accelerator._models]
    if hooks := accelerator._load_model_state_pre_hook:
        with TemporaryDirectory(prefix="tensorkeep-") as folder:
            write_files(files, Path(folder))
            for hook in hooks.values():
                hook(models, folder)
    return models
