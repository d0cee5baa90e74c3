"""Read one checkpoint, whether it is a file, a set of shards or a folder."""

import json
import re
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tensorkeep.formats import dcp_folder, kept_files, torch_save
from tensorkeep.formats.budget import UnreadableError, part, reading
from tensorkeep.formats.file_kinds import kind_of, looks_like_checkpoint
from tensorkeep.formats.folder_layout import INDEX, layout_of

_SHARD = re.compile(r".*-\d{5}-of-\d{5,6}\.(safetensors|bin)")


@dataclass
class Contents:
    """A checkpoint's state, its unknown classes, and the text in a safetensors header."""

    state: Any = None
    inert: set[str] = field(default_factory=set)
    header: dict[str, str] = field(default_factory=dict)


def read(path: Path, *, skim: bool = False) -> Contents:
    """Raises `UnreadableError` for what is not a whole checkpoint. See `torch_save` for `skim`."""
    contents = Contents()
    with reading():
        if not (path.is_file() or path.is_dir()):
            raise UnreadableError("is not a file; if it is a link, its target is gone")
        if _SHARD.fullmatch(path.name):
            raise UnreadableError(f"is one shard of several; import it through its *{INDEX} file")
        state = (_folder if path.is_dir() else _file)(path, contents, skim)
    contents.state = _checked(state)
    return contents


def members(folder: Path, names: set[str]) -> set[str]:
    """Those of the folder's files that together are one checkpoint; none if it is not one."""
    if dcp_folder.METADATA in names or any(name.endswith(".distcp") for name in names):
        return {n for n in names if n.endswith(".distcp") or n in (dcp_folder.METADATA, "meta.pt")}
    if not (layout := layout_of(folder, names)):
        return set()
    owned = layout.entries()
    return owned.union(*(shards(folder / name) for name in owned if name.endswith(INDEX)))


def shards(index: Path) -> set[str]:
    """The files that an index names, as far as it can be read."""
    try:
        with reading():
            return set(_weight_map(index).values())
    except UnreadableError:  # Reported when the checkpoint itself is read.
        return set()


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor within a value, with its path."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | Namespace):
        # Not `value.items()`: a Munch may have a key of that name.
        for key, inner in dict.items(value if isinstance(value, dict) else vars(value)):
            yield from tensors_in(inner, f"{path}/{key if isinstance(key, str) else ''}")
    elif isinstance(value, list | tuple | deque):
        for position, inner in enumerate(value):
            yield from tensors_in(inner, f"{path}/{position}")


def _checked(state: Any) -> Any:
    """The state as a dict, or `UnreadableError` if it is not a checkpoint."""
    if isinstance(state, torch.Tensor):
        raise UnreadableError(
            f"holds a bare tensor of shape {tuple(state.shape)}, not a checkpoint"
        )
    if next(tensors_in(state), None) is None:
        raise UnreadableError("holds no tensors, so it is not a checkpoint")
    if isinstance(state, Namespace):
        return vars(state)
    if not isinstance(state, dict):
        if not any(isinstance(entry, dict) for entry in state):
            raise UnreadableError("holds a list of unnamed tensors, not a checkpoint")
        return {str(position): entry for position, entry in enumerate(state)}
    if "param_groups" in state and "state" in state:
        raise UnreadableError("holds an optimizer's state and no weights")
    return state


def _file(path: Path, contents: Contents, skim: bool) -> Any:
    if path.name.endswith(INDEX):
        return _sharded(path, contents, skim)
    if kind_of(path) == "safetensors":
        return _safetensors(path, contents)
    with path.open("rb") as file:
        return torch_save.load(file, contents.inert, skim=skim)


def _safetensors(path: Path, contents: Contents) -> dict[str, torch.Tensor]:
    weights, header = kept_files.read_safetensors(path)
    contents.header.update(header)
    # `save_model` writes a tied tensor once, and its other names in the header.
    ties = {k: weights[v] for k, v in header.items() if v in weights and k not in weights}
    ties.pop("format", None)
    return weights | ties


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = dict(json.loads(index.read_bytes())["weight_map"])
    if any(Path(shard).name != shard for shard in weight_map.values()):
        raise UnreadableError("refers to a file outside its folder")
    return weight_map


def _sharded(index: Path, contents: Contents, skim: bool) -> dict[str, Any]:
    weight_map = _weight_map(index)
    weights: dict[str, Any] = {}
    for shard in dict.fromkeys(weight_map.values()):
        with part(index.parent / shard):
            if shard.endswith(INDEX):
                raise UnreadableError("is an index, not a shard")
            weights.update(dict.items(_file(index.parent / shard, contents, skim)))
    for name, shard in weight_map.items():
        if name not in weights:
            raise UnreadableError(f"is incomplete: {shard} lacks the tensor {name!r}")
    return weights


def _folder(folder: Path, contents: Contents, skim: bool) -> dict[str, Any]:
    def entry(name: str) -> Any:
        if (folder / name).is_dir():  # Accelerate's for FSDP, with one key, such as "model".
            (value,) = dcp_folder.load(folder / name, contents.inert, skim=skim).values()
            return value
        with part(folder / name):
            if name.endswith(".json") and not name.endswith(INDEX):
                return json.loads((folder / name).read_bytes())
            value = _file(folder / name, contents, skim)
            if name.startswith("sampler"):  # It was pickled whole, with its data set.
                return {key: value[key] for key in ("initial_seed", "epoch")}
            return value

    names = {path.name for path in folder.iterdir()}
    if dcp_folder.METADATA in names or not (layout := layout_of(folder, names)):
        state = dcp_folder.load(folder, contents.inert, skim=skim)
        # Lightning keeps all that is not sharded in this file.
        return dict(entry("meta.pt")) | state if "meta.pt" in names else state

    state = {key: entry(name) for key, name in layout.parts.items()}
    for key, ranks in layout.by_rank.items():
        state[key] = {rank: entry(name) for rank, name in ranks.items()}
    if files := {name: _kept(folder / name, contents, skim) for name in layout.files}:
        state["files"] = files
    if "model" not in state and next(tensors_in(files), None) is None:
        raise UnreadableError("holds a part of a training's state, but no model's weights")
    return state


def _kept(path: Path, contents: Contents, skim: bool) -> Any:
    with part(path):
        if looks_like_checkpoint(path) and kind_of(path) == "torch":
            return {kept_files.PLAIN: _file(path, contents, skim)}
        return None if skim and path.suffix != ".safetensors" else kept_files.read_file(path)
