"""Lists of tombstones, which take the place of a mark for each thing that was freed.

A list has an id on each line, and is named by its hash. One is deleted only after a longer one that
has all its ids is stored, so any number of processes may fold at once.
"""

from collections.abc import Iterable
from contextlib import suppress

from blake3 import blake3

from tensorkeep.errors import CorruptError
from tensorkeep.store import layout
from tensorkeep.store.base import MissingFileError, Store

_LINE = 21


def _name(data: bytes) -> str:
    return f"{layout.TOMBSTONES}{blake3(data).hexdigest(10)}.txt"


def lists(store: Store) -> dict[str, int]:
    """Their sizes, by name."""
    return {name: size for name, size in store.list(layout.TOMBSTONES) if is_list(name)}


def is_list(name: str) -> bool:
    return name.startswith(layout.TOMBSTONES) and name.endswith(".txt")


def is_unfinished(name: str) -> bool:
    return name.startswith(layout.TOMBSTONES) and name.endswith(".partial")


def _read(store: Store, name: str) -> list[str]:
    if _name(data := store.get(name)) != name:
        raise CorruptError(f"{name} fails its checksum")
    return data.decode().split()


def read_all(store: Store) -> tuple[set[str], list[str]]:
    """The ids in all lists, and what is wrong with those that cannot be read."""
    ids, problems, seen = set[str](), [], set[str]()
    while new := lists(store).keys() - seen:
        seen |= new
        for name in new:
            try:
                ids.update(_read(store, name))
            except MissingFileError:
                pass  # It was merged into another, which the next listing has.
            except CorruptError as error:
                problems.append(str(error))
    return ids, problems


def add(store: Store, new: Iterable[str]) -> None:
    """Store a list. It takes in those that are not much longer, so that there are few."""
    ids, merged = set(new), []
    for name, size in sorted(lists(store).items(), key=lambda each: each[1]):
        if size <= 2 * _LINE * len(ids):
            with suppress(CorruptError):
                ids.update(_read(store, name))
                merged.append(name)
    data = "".join(f"{each}\n" for each in sorted(ids)).encode()
    store.put(_name(data), data)
    for name in set(merged) - {_name(data)}:
        store.delete(name)
