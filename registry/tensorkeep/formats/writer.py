"""Write a checkpoint as a file that needs no tensorkeep to read."""

import logging
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from munch import Munch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tensorkeep.errors import InvalidInputError, UnavailableError

log = logging.getLogger(__name__)


def write_weights(weights: Mapping[str, Any], path: Path, *, step: int) -> None:
    """Write a state dict as safetensors. Tied tensors are written under each of their names."""
    tensors: dict[str, torch.Tensor] = {}
    storages = set()
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            log.warning(
                "%s is not a tensor and is left out of %s; a .pt file keeps it.", name, path
            )
            continue
        if value.layout != torch.strided or value.dtype in (torch.complex32, torch.complex128):
            raise InvalidInputError(
                f"safetensors cannot hold {name!r}, a {value.layout} tensor of {value.dtype}."
                " Export to a .pt file."
            )
        tensor = value.contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    metadata = {"format": "pt", "step": str(step)}
    _atomically(path, lambda draft: save_file(tensors, draft, metadata))


def write_state(state: Any, path: Path) -> None:
    """Write a whole state with `torch.save`."""

    def write(draft: Path) -> None:
        # Given a file, torch names the archive "archive" and not after the draft.
        with draft.open("wb") as file:
            torch.save(_without_munch(state), file)

    _atomically(path, write)


def _without_munch(value: Any) -> Any:
    """Replace each Munch by a dict, in place: whoever loads the file may not have that library."""
    if isinstance(value, Munch):
        value = dict(dict.items(value))
    if isinstance(value, dict):
        for key in value:
            value[key] = _without_munch(value[key])
    elif type(value) in (list, tuple):
        return type(value)(map(_without_munch, value))
    return value


def _atomically(path: Path, write: Callable[[Path], None]) -> None:
    draft = path.parent / f".tensorkeep-{secrets.token_hex(8)}.part"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        try:
            mode = draft.stat().st_mode
            write(draft)
            draft.chmod(mode)  # safetensors makes its file private, whatever the umask.
            _fsync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _fsync(path.parent)
    except (OSError, RuntimeError, SafetensorError) as error:
        # torch reports a full disk as a RuntimeError, raised while handling the OSError.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UnavailableError(
            f"Cannot write {path}: {getattr(cause, 'strerror', None) or cause}."
            " Free some space or choose another place."
        ) from error


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
