"""The files that MLflow downloads for a checkpoint. Making them needs neither torch nor MLflow.

The builder is only text here. `tensorkeep.pyfunc` is what imports it, when MLflow loads the folder.
"""

import json
import logging
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from tensorkeep import configs
from tensorkeep.errors import InvalidInputError, MismatchError
from tensorkeep.store import tree
from tensorkeep.weights.entries import Entry, find_weights, path_text, state_dicts, tensor_indices
from tensorkeep.weights.safetensors_file import SafetensorsFile
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

log = logging.getLogger("tensorkeep")

WEIGHTS = "model.safetensors"
SIGNATURE = "signature.json"
BUILDER_CONFIG = "builder_config.json"
"""The config with its tuples and paths, which `config.yaml` has as lists and text."""

Files = dict[str, Callable[[], Iterable[bytes | memoryview]]]
"""By name, what makes each file's bytes."""

_BUILDER = re.compile(r"(\./)?[\w-]+([./][\w-]+)*:\w+(\.\w+)*")


def check(stored: StoredCheckpoint, key: str | None, model: str | None) -> None:
    """Refuse a promotion whose version could never be loaded."""
    entry = find_weights(stored.manifest.tree, key, stored.checkpoint)
    if model is None:
        return
    if not _BUILDER.fullmatch(model):
        raise InvalidInputError(
            f"{model!r} does not name a function. Write pkg.mod:function, for a module that can be "
            "imported where the model is served."
        )
    if omitted := SafetensorsFile(stored, entry).omitted:
        raise InvalidInputError(
            f"MLflow cannot serve {stored.checkpoint}: safetensors cannot hold its "
            f"{', '.join(omitted)}. Promote it without a builder, and load it with `load_into`."
        )


def files(stored: StoredCheckpoint, key: str | None, model: str | None) -> Files:
    """The folder of a version with that key and builder. A logged model has neither."""
    label = stored.manifest.label
    config = configs.redacted(label.config)
    texts = {"config.yaml": configs.to_yaml(config)}
    if label.signature:
        texts[SIGNATURE] = json.dumps(label.signature, indent=2) + "\n"
    if model is not None:
        texts |= {"MLmodel": _mlmodel(model), BUILDER_CONFIG: json.dumps(tree.encode(config))}
    made: Files = {name: partial(list, [text.encode()]) for name, text in texts.items()}
    if key is None and model is None:
        return {**_each_model(stored), **made}
    return {WEIGHTS: lambda: _weights(stored, key), **made}


def _mlmodel(builder: str) -> str:
    # Downloaded folders name the loader, so that module must keep its name.
    flavor = {
        "loader_module": "tensorkeep.pyfunc",
        "python_version": platform.python_version(),
        "config": {"model": builder, "device": "auto"},
    }
    return configs.to_yaml({"flavors": {"python_function": flavor}})


def _weights(stored: StoredCheckpoint, key: str | Entry | None) -> Iterator[bytes | memoryview]:
    file = SafetensorsFile(stored, key)
    if file.omitted:
        names = ", ".join(file.omitted)
        log.warning("The download of %s lacks %s, which are no tensors.", stored.checkpoint, names)
    return file.chunks()


def _each_model(stored: StoredCheckpoint) -> Files:
    """The model that stands out, if one does, and the others under the names of their keys."""
    root, found = stored.manifest.tree, dict[str, Entry]()
    others = [each for each in state_dicts(root) if _is_model(stored, each)]
    with suppress(MismatchError):
        main = found[WEIGHTS] = find_weights(root, None, stored.checkpoint, quiet=True)
        others = [each for each in others if each.where[: len(main.where)] != main.where]
    for entry in others:
        try:
            SafetensorsFile(stored, entry)
        except (InvalidInputError, MismatchError) as error:
            log.debug("%r is not part of the download: %s", path_text(entry.where), error)
        else:
            found[_file_name(entry, found)] = entry
    # With no weights at all, the download fails and says why.
    chosen: Mapping[str, Entry | None] = found or {WEIGHTS: None}
    return {name: partial(_weights, stored, entry) for name, entry in chosen.items()}


def _is_model(stored: StoredCheckpoint, entry: Entry) -> bool:
    """A loss with class weights is none, and neither are the states of random generators."""
    dtypes = (stored.manifest.tensors[index].dtype for index in tensor_indices(entry.node))
    return "no_parameters" not in entry.node and any(
        "float" in dtype or "complex" in dtype for dtype in dtypes
    )


def _file_name(entry: Entry, taken: Iterable[str]) -> str:
    """A name that stays in the folder, and differs from the others on any file system."""
    parts = (re.sub(r"[^\w-]+", "_", str(part)) or "_" for part in entry.where)
    stem = ".".join(parts)[:50].rstrip(".")
    used, name, number = {each.casefold() for each in (WEIGHTS, *taken)}, stem, 1
    while f"{name}.safetensors".casefold() in used:
        name = f"{stem}-{(number := number + 1)}"
    return f"{name}.safetensors"
