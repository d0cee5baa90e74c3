"""Which files of a Transformers, PEFT or Accelerate folder are one checkpoint, by their names."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from tensorkeep.formats.filenames import hints

# Unlike Path's, these answer False where access is denied.
_is_dir, _is_file = os.path.isdir, os.path.isfile

INDEX = ".index.json"
CONFIG, WEIGHTS = "config.json", "model.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
_WEIGHTS = (
    *(WEIGHTS, f"{WEIGHTS}{INDEX}"),
    *("pytorch_model.bin", f"pytorch_model.bin{INDEX}"),
    *ADAPTER[1:],
)
_PARTS = {
    "optimizer": ("optimizer.pt", "optimizer.pth", "optimizer.bin"),
    "scheduler": ("scheduler.pt", "scheduler.bin"),
    "scaler": ("scaler.pt",),
    "rng_state": ("rng_state.pth",),
    "trainer_state": ("trainer_state.json",),
    "config": (CONFIG, ADAPTER_CONFIG),
}
_BY_RANK = {
    "rng_state": re.compile(r"rng_state_(\d+)\.pth"),
    "random_states": re.compile(r"random_states_(\d+)\.pkl"),
}
_FOR_PRETRAINED = re.compile(
    r"((generation|\w*processor|tokenizer)_)?config\.json|(tokenizer|\w*vocab\w*)\.(json|txt)"
    r"|(special_tokens_map|added_tokens|normalizer)\.json|chat_template\.(json|jinja)|merges\.txt"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|\w+\.(spm|tiktoken)"
    r"|(modeling|configuration|tokenization|\w*processing)_\w+\.py"
)
# Accelerate's names. `{suffix}` is empty for the first of a kind. Those with no dot are folders.
_ACCELERATE = {
    "model": (
        *("model{suffix}.safetensors", "pytorch_model{suffix}.bin"),
        *("pytorch_model_fsdp{suffix}.bin", "pytorch_model_fsdp_{number}"),
    ),
    "optimizer": ("optimizer{suffix}.bin", "optimizer_{number}"),
    "scheduler": ("scheduler{suffix}.bin",),
    "custom_checkpoint": ("custom_checkpoint_{number}.pkl",),
}
_OF_A_LOADER = re.compile(r"((?:sampler|dl_state_dict)(?:_\d+)?)\.bin")
_DEEPSPEED = re.compile(r"pytorch_model(_\d+)?")


@dataclass(frozen=True)
class Layout:
    """Paths within the folder.

    Attributes:
        parts: The file or folder behind each key of the state.
        by_rank: Likewise for the keys that have a file for each process.
        files: What is kept as files, under their own names.
        others: Files of the checkpoint that are not read.
    """

    parts: dict[str, str]
    by_rank: dict[str, dict[int, str]] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    others: set[str] = field(default_factory=set)

    def entries(self) -> set[str]:
        """The folder's own files and subfolders that belong to the checkpoint."""
        ranks = (name for names in self.by_rank.values() for name in names.values())
        paths = (*self.parts.values(), *ranks, *self.files, *self.others)
        return {path.partition("/")[0] for path in paths}


def numbered(kind: str, number: int) -> str:
    """The key of one of several: `model`, `model_1`, and so on."""
    return f"{kind}_{number}" if number else kind


def layout_of(folder: Path, names: set[str]) -> Layout | None:
    """None if the folder, which holds `names`, is not a checkpoint of these libraries."""
    by_rank = {key: ranks for key in _BY_RANK if (ranks := _ranks(key, names))}
    weights = _weights(names)
    is_trainers = "trainer_state.json" in names and _is_for_one_save(folder)
    adapters = adapter_files(folder, "*/") if is_trainers else []
    if not (weights or adapters or "random_states" in by_rank):
        return None

    parts = {"model": weights[0]} if weights else {}
    for key, choices in _PARTS.items():
        if present := [name for name in choices if name in names]:
            parts[key] = present[0]
    if parts.get("model") in ADAPTER and ADAPTER_CONFIG in names:
        parts["config"] = ADAPTER_CONFIG
    known = {name for choices in _PARTS.values() for name in choices}
    others = names & {*weights, *known, "training_args.bin"}
    files = {*filter(_FOR_PRETRAINED.fullmatch, names), *names.intersection(ADAPTER)}
    files -= {*parts.values()}
    files |= {*_files_in(folder, {path.partition("/")[0] for path in adapters})}
    if "random_states" in by_rank:
        own = dict(_accelerates(names))
        parts |= own
        rest = names - {*own.values(), *by_rank["random_states"].values(), "scaler.pt"}
        # With a config beside it, `save_pretrained` wrote this file, and a hook will ask for it.
        rest |= {*weights} if CONFIG in names else set()
        files |= {*_files_in(folder, rest if _is_for_one_save(folder) else rest & others)}
    return Layout(parts, by_rank, sorted(name for name in files if _is_file(folder / name)), others)


def adapter_files(folder: Path, within: str) -> list[str]:
    """The files of PEFT's adapters. It gives each a subfolder, except the one named `default`."""
    found = (path for name in ADAPTER for path in folder.glob(within + name))
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _ranks(key: str, names: set[str]) -> dict[int, str]:
    matches = filter(None, map(_BY_RANK[key].fullmatch, names))
    return dict(sorted((int(match[1]), match[0]) for match in matches))


def _weights(names: set[str]) -> list[str]:
    """The files in a folder that hold a model's weights, the preferred one first."""
    found = [name for name in _WEIGHTS if name in names]
    if not found and names.intersection(_PARTS["optimizer"]):
        return sorted(names & {"model.pt", "model.pth"})[:1]
    return found


def _is_for_one_save(folder: Path) -> bool:
    """Whether its name is that of one checkpoint, and not of an experiment with much else in it."""
    found = hints(folder.name)
    if found.step is not None or found.epoch is not None:
        return True
    return not found.family and (found.number is not None or found.last or "best" in folder.name)


def _accelerates(names: set[str]) -> Iterator[tuple[str, str]]:
    for kind, patterns in _ACCELERATE.items():
        for number in count():
            choices = (each.format(suffix=numbered("", number), number=number) for each in patterns)
            if (name := next((each for each in choices if each in names), None)) is None:
                break
            yield numbered(kind, number), name
    for match in filter(None, map(_OF_A_LOADER.fullmatch, sorted(names))):
        yield match[1], match[0]


def _files_in(folder: Path, names: set[str]) -> Iterator[str]:
    """The paths among and below `names`. A subfolder is taken whole, or left to be searched."""
    for name in names:
        if not (name.startswith(".") or _DEEPSPEED.fullmatch(name)):
            paths = [folder / name, *(folder / name).rglob("*")]
            if not any(map(_stands_apart, paths)):
                inner = (path.relative_to(folder).as_posix() for path in paths)
                yield from (path for path in inner if "/." not in path)


def _stands_apart(path: Path) -> bool:
    """Whether it marks another checkpoint, or links to a folder, which may be a data set."""
    is_another = _BY_RANK["random_states"].fullmatch(path.name)
    return bool(is_another) or (_is_dir(path) and path.is_symlink())
