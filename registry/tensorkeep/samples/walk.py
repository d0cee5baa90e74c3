"""Walks an HDF5 file one link at a time, so that no link leads outside the allowed folders."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from os import PathLike, fsdecode, fsencode
from pathlib import Path
from typing import Any

import h5py
from h5py import h5d, h5l, h5o, h5p

from tensorkeep.errors import CorruptError, InvalidInputError, NotFoundError
from tensorkeep.samples.hdf5_file import open_file

MAX_LINKS = 32
_CACHED_FROM = 1000
NUMBER = re.compile(r"[0-9]+")


@contextmanager
def as_corrupt(what: str) -> Iterator[None]:
    """Turns the many exceptions that h5py raises on damaged or exotic content into one."""
    try:
        yield
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        raise CorruptError(f"{what} cannot be read: {error}. The file may be damaged.") from error


def join(group: str, name: str) -> str:
    return f"{group.rstrip('/')}/{name}"


def path_parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def member_names(group: h5py.Group) -> tuple[str, ...]:
    """A group's members in natural order: `sample_2` before `sample_10`."""
    count = len(group)
    if count < _CACHED_FROM:
        return _list_names(group)
    file = group.file.filename
    version = (file, Path(file).stat().st_mtime_ns, group.name, count)
    return _cached_names(_Listing(version, group))


@dataclass(frozen=True)
class _Listing:
    """A cache key that carries the group to list, but is compared by `version` alone."""

    version: tuple[str, int, str, int]
    group: h5py.Group = field(compare=False)


@lru_cache(maxsize=8)
def _cached_names(listing: _Listing) -> tuple[str, ...]:
    return _list_names(listing.group)


def _list_names(group: h5py.Group) -> tuple[str, ...]:
    return tuple(sorted(map(_decode, _raw_names(group)), key=_natural))


def _raw_names(group: h5py.Group) -> list[bytes]:
    names: list[bytes] = []
    group.id.links.iterate(names.append, order=h5py.h5.ITER_NATIVE)
    return names


def _natural(name: str) -> str:
    return NUMBER.sub(lambda digits: digits[0].zfill(24), name) + "\0" + name


def _decode(raw: bytes) -> str:
    return raw.decode("utf-8", "backslashreplace")


def _encode(group: h5py.Group, name: str) -> bytes | None:
    """The bytes of a member's name as the file has them; None if there is no such member."""
    raw = name.encode("utf-8", "replace")
    if group.id.links.exists(raw):
        return raw
    if "\\x" in name:
        return next((other for other in _raw_names(group) if _decode(other) == name), None)
    return None


def link_target(group: h5py.Group, name: str) -> str | None:
    """Where a soft or external link points; None for an ordinary member."""
    raw = _encode(group, name)
    if raw is None or group.id.links.get_info(raw).type == h5l.TYPE_HARD:
        return None
    target = group.id.links.get_val(raw)
    return ":".join(map(_decode, target)) if isinstance(target, tuple) else _decode(target)


def folder_of(item: h5py.HLObject) -> Path:
    return Path(item.file.filename).parent


class Tree:
    """An open file, and the files that its links and virtual datasets lead to."""

    def __init__(self, path: Path, allowed: Iterable[str | PathLike[str]]) -> None:
        self._allowed = [Path(folder).expanduser().resolve() for folder in allowed]
        self.root = open_file(path)
        self._files = {path.resolve(): self.root}

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def permit(self, path: Path, named: str) -> None:
        """Refuse a path outside the allowed folders. `named` is what the error calls it."""
        real = path.resolve()
        if real not in self._files and not any(map(real.is_relative_to, self._allowed)):
            raise InvalidInputError(
                f"{named} lies outside the allowed folders, so it is not followed."
                " Allow its folder to read it."
            )

    def open(self, path: Path, named: str) -> h5py.File:
        self.permit(path, named)
        if not path.exists():
            raise NotFoundError(f"The file {named} is missing. Put it beside this one.")
        real = path.resolve()
        if real not in self._files:
            self._files[real] = open_file(path)
        return self._files[real]

    def find(self, path: str, start: h5py.Group | None = None, *, external: bool = True) -> Any:
        """Find the group, dataset or named type at `path`. `external` permits external links."""
        here = self.root if start is None else start
        pending = path_parts(path)[::-1]
        hops = 0
        with as_corrupt(path):
            while pending:
                name = pending.pop()
                raw = _encode(here, name) if isinstance(here, h5py.Group) else None
                if raw is None:
                    cause = "is a broken link: nothing is" if hops else "does not exist: nothing is"
                    raise NotFoundError(f"{path} {cause} named {name} in {here.name}.")
                kind = here.id.links.get_info(raw).type
                if kind == h5l.TYPE_HARD:
                    here = _open_member(here, raw)
                    continue
                hops += 1
                if hops > MAX_LINKS:
                    raise InvalidInputError(f"{path} is a cycle of links that leads to no data.")
                target = here.id.links.get_val(raw)
                if kind == h5l.TYPE_EXTERNAL:
                    if not external:
                        # HDF5 would follow the link itself, without checking the allowed folders.
                        raise InvalidInputError(
                            f"The virtual source {path} lies behind an external link, so it is"
                            " not followed. Map the virtual dataset straight onto its file."
                        )
                    file, target = target
                    here = self._linked_file(folder_of(here), fsdecode(file))
                elif target.startswith(b"/"):
                    here = here.file
                pending += path_parts(_decode(target))[::-1]
        return here

    def _linked_file(self, folder: Path, name: str) -> h5py.File:
        # Files that were moved together keep absolute links to where they once were.
        path = folder / name
        beside = folder / path.name
        return self.open(beside if beside.exists() and not path.exists() else path, name)


def _open_member(group: h5py.Group, raw: bytes) -> Any:
    opened = h5o.open(group.id, raw)
    if isinstance(opened, h5py.h5g.GroupID):
        return h5py.Group(opened)
    if isinstance(opened, h5py.h5t.TypeID):
        return h5py.Datatype(opened)
    if opened.get_create_plist().get_external_count():
        # HDF5 would look for external storage in the working directory.
        opened.close()
        access = h5p.create(h5p.DATASET_ACCESS)
        access.set_efile_prefix(fsencode(folder_of(group)))
        opened = h5d.open(group.id, raw, access)
    return h5py.Dataset(opened, readonly=True)
