"""The files that `from_pretrained` needs, from a checkpoint that was saved or imported."""

import json
from pathlib import PurePosixPath
from typing import Any

from tensorkeep.errors import MismatchError
from tensorkeep.formats.folder_layout import (
    ADAPTER,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    WEIGHTS,
)
from tensorkeep.store import tree
from tensorkeep.weights.load.new_state import load_nodes
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

TRAINER_STATE = "trainer_state.json"
_REMEDY = "`load_into` gives a model its weights; the model's save_pretrained then writes a folder."


def pretrained_files(stored: StoredCheckpoint) -> tuple[dict[str, Any], str | None]:
    """The files by name, and the name of one more to write the state's `model` to, if any."""
    saved = dict(tree.children(stored.manifest.tree))
    nodes = [saved[key] if tree.is_mapping(saved.get(key)) else None for key in ("files", "config")]
    files, config = (value or {} for value in load_nodes(stored, nodes))
    files.pop(TRAINER_STATE, None)
    names = [str(name) for name, _ in tree.children(saved.get("model"))]
    is_peft = bool(names) and all(name.startswith("base_model.model.") for name in names)
    homes = {path.parent for path in map(PurePosixPath, files) if path.name in ADAPTER[1:]}

    if "peft_type" in config:
        weights = None if files.keys() & ADAPTER[1:] else ADAPTER_WEIGHTS
        return {ADAPTER_CONFIG: _as_file(config)} | files, weights
    if "model_type" in config and not is_peft:
        files = {CONFIG: _as_file(config)} | files
    elif homes:
        return _at_the_top(files) if len(homes) == 1 else files, None
    elif is_peft or ADAPTER_CONFIG in files:
        raise MismatchError(
            f"{stored.checkpoint} holds a PEFT model, but not its adapter's own files. {_REMEDY}"
        )
    is_trainers = "trainer_state" in saved or saved.keys() >= {"values", "files"}
    if not (names and (is_trainers or CONFIG in files)):
        raise MismatchError(
            f"{stored.checkpoint} was not saved by RegistryCallback, or imported from a folder of "
            f"Transformers or PEFT. {_REMEDY}"
        )
    return files, None if files.keys() & {WEIGHTS, WEIGHTS + INDEX} else WEIGHTS


def _as_file(config: dict[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode()


def _at_the_top(files: dict[str, Any]) -> dict[str, Any]:
    """Move the only adapter out of its subfolder, where `from_pretrained` would not look."""
    paths = {PurePosixPath(name): content for name, content in files.items()}
    return {path.name if path.name in ADAPTER else str(path): paths[path] for path in paths}
