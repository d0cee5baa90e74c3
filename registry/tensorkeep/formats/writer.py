"""Write a checkpoint as a file that needs no tensorkeep to read."""

import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from munch import Munch

from tensorkeep.store.folder import explained, fsync, fsync_directory, make_directory


def write_bytes(chunks: Iterable[bytes | memoryview], path: Path) -> None:
    _atomically(path, lambda file: file.writelines(chunks))


def write_state(state: Any, path: Path) -> None:
    """Write a whole state with `torch.save`."""
    import torch

    _atomically(path, lambda file: torch.save(_without_munch(state), file))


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


def _atomically(path: Path, write: Callable[[BinaryIO], None]) -> None:
    draft = path.parent / f".tensorkeep-{secrets.token_hex(8)}.part"
    with explained("write", path):
        make_directory(path.parent)
        try:
            with draft.open("xb") as file:
                try:
                    write(file)
                except RuntimeError as error:  # How torch passes on a full disk.
                    raise error.__context__ or error from None
                file.flush()
                fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        fsync_directory(path.parent)
