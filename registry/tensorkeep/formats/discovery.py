"""Find the checkpoints under a path, and sort them into runs, from names alone."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from pathlib import Path

from tensorkeep.errors import NotFoundError
from tensorkeep.formats import reader
from tensorkeep.formats.file_kinds import looks_like_checkpoint
from tensorkeep.formats.filenames import SUFFIXES, Hints, hints, stem
from tensorkeep.formats.folder_layout import INDEX

# Unlike Path's, these answer False where access is denied.
_is_dir, _is_file = os.path.isdir, os.path.isfile
_ANONYMOUS = re.compile(r"(?:version|seed|fold|model)?[-_=]?\d+")


@dataclass(frozen=True)
class Candidate:
    """A file or folder that may be a checkpoint, and what its name says."""

    path: Path
    hints: Hints
    own: Path | None = None  # A folder beside it that bears its run's name and holds the config.


@dataclass(frozen=True)
class RunFiles:
    """The candidates of one run, and the YAML files that are its config."""

    name: str
    key: str  # The same for these files whichever path above them is imported.
    candidates: list[Candidate]
    configs: list[Path]


def discover(path: Path) -> list[RunFiles]:
    """The runs under a path, each with a name that is unique among them."""
    if not os.path.lexists(path):
        raise NotFoundError(f"Nothing to import: {path} does not exist.")
    root = Path(os.path.normpath(path.absolute()))
    config_folders = cache(_config_folders)
    homes: dict[Path, list[Candidate]] = defaultdict(list)
    for found in _walk(root, set()) if _is_dir(root) else [root]:
        home, candidate = _placed(found)
        beside = [*config_folders(found.parent), *config_folders(home)]
        homes[home].append(_claimed(candidate, beside))

    groups: dict[str, RunFiles] = {}
    for home, candidates in homes.items():
        families = _families(candidates)
        for family, members in families.items():
            # The only run in a folder is named for the folder. Several are named for their files.
            alone = len(families) == 1 and not members[0].own and home.is_relative_to(root)
            wanted = _run_name(root, home, "" if alone else family)
            choices = (f"{wanted}_{n}" if n else wanted for n in count())
            name = next(choice for choice in choices if choice not in groups)
            configs = _configs(members, home, rivals=families.keys() - {family})
            groups[name] = RunFiles(name, f"{home}:{family}", members, configs)
    return list(groups.values())


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files and folders that may be checkpoints. `seen` guards against loops of links."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path))
    except OSError:
        yield folder  # The import then fails to read the folder too, and reports it.
        return
    taken = reader.members(folder, {entry.name for entry in entries})
    if taken:
        yield folder
    indexes = [entry for entry in entries if entry.name.endswith(INDEX)]
    taken = taken.union(*map(reader.shards, indexes))
    for entry in entries:
        if entry.name in taken or entry.name.startswith("."):
            continue
        if _is_dir(entry):
            yield from _walk(entry, seen)
        elif entry.name.lower().removesuffix(INDEX).endswith(SUFFIXES) or (
            _is_file(entry) and looks_like_checkpoint(entry)
        ):
            yield entry


def _placed(path: Path) -> tuple[Path, Candidate]:
    """The folder of a path's run, and the path as a candidate.

    That folder is the nearest one above whose name is neither generic nor a step.
    """
    home = path.parent
    if not _is_dir(path) or path.suffix in SUFFIXES:
        found = hints(stem(path.name))
        if _names_a_step(home, numbered=found.position is not None):
            outer, home = hints(home.name), home.parent
            found = replace(
                outer if found.position is None else found,
                family=found.family or outer.family,
                metrics=outer.metrics | found.metrics,
            )
    elif (found := hints(path.name)).family and found.step is None and found.epoch is None:
        found, home = hints("final"), path  # The model that a training leaves when it ends.
    else:
        found = replace(found, last=found.position is None and "best" not in path.name)
    while home.name and not _is_distinctive(home.name):
        home = home.parent
    return home, Candidate(path, found)


def _names_a_step(folder: Path, *, numbered: bool) -> bool:
    """Whether a folder holds one step of a run. `numbered`: the file has its own number."""
    found = hints(folder.name)
    if found.step is not None or found.epoch is not None:
        return True
    if numbered or found.family or found.number is None:
        return False
    # `checkpoints/500/` is a step, where `sweep/5/` and `model_5/` are runs.
    above = folder.parent.name if folder.name.isdigit() else ""
    return bool(re.match("checkpoint|ckpt|snapshot", above or folder.name, re.I))


def _is_distinctive(folder_name: str) -> bool:
    """Whether a folder's name could identify a run, which "checkpoints" or "output" cannot."""
    return bool(hints(folder_name).family) or any(map(str.isdigit, folder_name))


def _config_folders(folder: Path) -> list[Path]:
    """The subfolders that hold YAML files and may be named for a run, longest name first."""
    holders = {path.parent for path in _yaml(folder, "*/")}
    named = (holder for holder in holders if hints(holder.name).family)
    return sorted(named, key=lambda holder: (-len(holder.name), holder))


def _claimed(candidate: Candidate, beside: list[Path]) -> Candidate:
    """Assign a candidate to a config folder beside it whose name is part of the file's.

    With a folder `tumor_1/` beside it, `network_tumor_1.pt` belongs to that run and is not step 1.
    """
    name = stem(candidate.path.name)
    for folder in beside:
        if folder.name in name and not candidate.path.is_relative_to(folder):
            rest, times = re.subn(rf"(?<![^-_.]){re.escape(folder.name)}(?![^-_.])", "\0", name)
            if times and not (found := hints(rest)).family:
                return Candidate(candidate.path, replace(found, family=folder.name), folder)
    return candidate


def _families(candidates: list[Candidate]) -> dict[str, list[Candidate]]:
    """Split one folder's candidates into runs, by what is left of their names."""
    families: dict[str, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        families[candidate.hints.family].append(candidate)
    if len(families) == 2 and "" in families:  # last.pt beside resnet_epoch3.pt
        (named,) = (members for family, members in families.items() if family)
        if all(candidate.hints.position is None for candidate in families[""]) and any(
            candidate.hints.position is not None or candidate.hints.metrics for candidate in named
        ):
            named.extend(families.pop(""))
    return families


def _run_name(root: Path, home: Path, family: str) -> str:
    below = home.relative_to(root).parts if home.is_relative_to(root) else ()
    parts = list(filter(_is_distinctive, below))
    if not family:
        # "version_0" alone identifies no run, so add folders above until one has a real name.
        for part in filter(_is_distinctive, reversed(home.parts[: len(home.parts) - len(below)])):
            if not all(map(_ANONYMOUS.fullmatch, parts)):
                break
            parts.insert(0, part)
    name = re.sub(r"[^\w.-]+", "_", "-".join(filter(None, [*parts, family])))
    return name[-100:].strip("_.-") or "imported"


def _configs(members: list[Candidate], home: Path, rivals: set[str]) -> list[Path]:
    """The YAML files of a run. `rivals` are the families of the other runs in its folder."""
    candidate = members[0]
    numbered = any(member.hints.position is not None for member in members)
    between = [folder for folder in candidate.path.parents if folder.is_relative_to(home)]
    names = (candidate.hints.family, stem(candidate.path.name), "config", "hparams")
    for folder in filter(None, [candidate.own, *(between or [home]), home / ".hydra"]):
        files = _yaml(folder)
        named = [path for name in names for path in files if path.stem == name]
        if rivals and folder != candidate.own:
            # A YAML file may be another run's. Take a lone one, if it is not named for another.
            sole = numbered and len(files) == 1
            files = [f for f in files if sole and not any(r and r in f.stem for r in rivals)]
        if found := named[:1] or files:
            return found
    return []


def _yaml(folder: Path, within: str = "") -> list[Path]:
    found = (folder.glob(f"{within}[!.]*.{suffix}") for suffix in ("yaml", "yml"))
    return sorted(path for paths in found for path in paths)
