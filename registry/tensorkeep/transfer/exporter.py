"""Writing a checkpoint out as a file."""

import logging
from pathlib import Path

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.reads import reading, with_key
from tensorkeep.errors import InvalidInputError
from tensorkeep.formats import writer
from tensorkeep.weights.safetensors_file import SafetensorsFile
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

log = logging.getLogger("tensorkeep")
_TORCH = (".pt", ".pth", ".ckpt")


def export(backend: Backend, ref: str, path: Path, key: str | None) -> Path:
    path = path.expanduser()
    suffix = path.suffix.lower()
    if path.is_dir() or suffix not in (".safetensors", *_TORCH):
        raise InvalidInputError(
            f"Cannot export to {path}. Name a file that ends in .safetensors, for the weights, or "
            "in .pt, for the whole state."
        )
    if key is not None and suffix in _TORCH:
        raise InvalidInputError(
            f"{path} would hold the whole state, so there is no key to choose. Export to a "
            ".safetensors file, or leave the key out."
        )
    ref, key = with_key(backend, ref, key)

    def weights(stored: StoredCheckpoint) -> None:
        file = SafetensorsFile(stored, key)
        writer.write_bytes(file.chunks(), path)
        if file.omitted:
            names = ", ".join(file.omitted)
            log.warning("%s lacks %s, which safetensors cannot hold. A .pt file can.", path, names)

    def state(stored: StoredCheckpoint) -> None:
        from tensorkeep.formats.kept_files import as_bytes
        from tensorkeep.weights.load.new_state import load_state

        loaded = load_state(stored)
        if stored.manifest.label.origin and "files" in loaded:
            loaded["files"] = as_bytes(loaded["files"])
        writer.write_state(loaded, path)

    reading(backend, ref, state if suffix in _TORCH else weights)
    return path
