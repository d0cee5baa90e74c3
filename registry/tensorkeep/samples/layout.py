"""Finds the samples in a group: a group per sample, or parallel arrays with the sample first."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import h5py

from tensorkeep.errors import InvalidInputError, TensorkeepError
from tensorkeep.samples.storage import check_sources
from tensorkeep.samples.tree import Tree, join, member_names, reading, segments

MAX_FIELDS = 1000
_MAX_DEPTH = 8
_NUMBER = re.compile(r"[0-9]+")
_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev)([_-]?(set|data))?", re.I)


@dataclass(frozen=True)
class Layout:
    """`members` names the samples, or with `parallel` the arrays that are `length` long."""

    group: str
    members: Sequence[str]
    length: int
    parallel: bool
    left_out: Sequence[str] = ()

    def name(self, index: int) -> str:
        return str(index) if self.parallel else self.members[index]

    def fields(self, tree: Tree, index: int) -> dict[str, tuple[str, tuple[int, ...]]]:
        """For each field of a sample, its dataset's path and the sample's place in that."""
        if self.parallel:
            return {name: (join(self.group, name), (index,)) for name in self.members}
        path = join(self.group, self.members[index])
        sample = _try_find(tree, tree.root, path)
        if not isinstance(sample, h5py.Group):
            return {_stem(self.members[index]) or "data": (path, ())}
        fields: dict[str, tuple[str, tuple[int, ...]]] = {}
        with reading(path):
            for name in _leaves(tree, sample, {sample}):
                fields[name] = (join(path, name), ())
                if len(fields) > MAX_FIELDS:
                    raise InvalidInputError(
                        f"{path} has more than {MAX_FIELDS:,} datasets, too many for one sample."
                        " Choose the group that holds the samples."
                    )
        return fields


def find_layout(tree: Tree, group: str) -> Layout:
    path = "/" + "/".join(segments(group))
    with reading(path):
        for _ in range(_MAX_DEPTH):
            layout = _layout_of(tree, path)
            if not _is_wrapper(tree, layout):
                return layout
            path = join(path, layout.members[0])
    raise InvalidInputError(f"No samples within {_MAX_DEPTH} levels of {group}. Choose a group.")


def _layout_of(tree: Tree, path: str) -> Layout:
    group = tree.find(path)
    if not isinstance(group, h5py.Group):
        raise InvalidInputError(f"{path} is not a group. Choose the group that holds the samples.")
    names = member_names(group)
    numbered = [name for name in names if _NUMBER.search(name)]
    # Opening 100,000 members takes seconds; a few speak for the numbered rest.
    looked_at = names
    if len(names) > MAX_FIELDS:
        looked_at = (*numbered[:20], *[n for n in names if not _NUMBER.search(n)][:MAX_FIELDS])
    members = {name: _try_find(tree, group, name) for name in looked_at}
    groups = [name for name, item in members.items() if isinstance(item, h5py.Group)]
    arrays = {name: item for name, item in members.items() if _is_array(item)}

    if len(groups) > len(arrays) or (groups and all(map(_NUMBER.search, groups))):
        splits = [name for name in groups if _SPLIT.fullmatch(name)]
        if len(splits) > 1:
            raise InvalidInputError(
                f"{path} holds several sets of samples: {', '.join(splits)}."
                f" Choose one, as in group={join(path, splits[0])!r}."
            )
        extras = _extras(members, groups)
        samples = [name for name in names if name not in extras]
        return Layout(path, samples, len(samples), parallel=False)
    if _is_series(arrays):
        stem = _stem(next(iter(arrays)))
        samples = [name for name in numbered if _stem(name) == stem]
        return Layout(path, samples, len(samples), parallel=False)
    if not arrays:
        for name in names[:MAX_FIELDS]:
            if isinstance(item := tree.find(name, group), h5py.Dataset):
                check_sources(tree, item)
        raise InvalidInputError(
            f"{path} holds no samples. Write a group for each sample, or arrays of one length"
            " with the sample first."
        )
    # Class names or a mean image may lie beside the samples: the bulk of the data decides.
    bulk: Counter[int] = Counter()
    for array in arrays.values():
        bulk[len(array)] += array.size
    length = bulk.most_common(1)[0][0]
    fields = [name for name, array in arrays.items() if len(array) == length]
    left_out = [f"{name} ({len(a):,} long)" for name, a in arrays.items() if len(a) != length]
    left_out += [f"{name} (unreadable)" for name, item in members.items() if item is None]
    return Layout(path, fields, length, parallel=True, left_out=left_out)


def _extras(members: dict[str, Any], groups: list[str]) -> set[str]:
    """Members beside the samples' groups: datasets, and a group of metadata with other fields."""
    extras = {name for name, item in members.items() if item is not None and name not in groups}
    first = next((name for name in groups if _NUMBER.search(name)), None)
    if first is not None:
        fields = set(member_names(members[first]))
        unnumbered = (name for name in groups if not _NUMBER.search(name))
        extras |= {name for name in unnumbered if fields.isdisjoint(member_names(members[name]))}
    return extras


def _is_series(arrays: dict[str, Any]) -> bool:
    """Whether these are `img_0`, `img_1`, …: one dataset for each sample."""
    stems = {_stem(name) for name in arrays}
    return len(arrays) > 4 and len(stems) == 1 and all(a.ndim > 1 for a in arrays.values())


def _is_wrapper(tree: Tree, layout: Layout) -> bool:
    """Whether the only member is a group such as `/samples`, rather than a lone sample."""
    if layout.parallel or layout.length != 1 or _NUMBER.search(layout.members[0]):
        return False
    try:
        inner = _layout_of(tree, join(layout.group, layout.members[0]))
    except TensorkeepError:
        return False
    return not inner.left_out


def _leaves(tree: Tree, group: h5py.Group, seen: set[h5py.Group]) -> Iterator[str]:
    for name in member_names(group):
        item = _try_find(tree, group, name)
        if item is None or isinstance(item, h5py.Dataset):
            yield name
        elif isinstance(item, h5py.Group) and item not in seen and len(seen) < MAX_FIELDS:
            seen.add(item)
            yield from (f"{name}/{leaf}" for leaf in _leaves(tree, item, seen))


def _try_find(tree: Tree, group: h5py.Group, name: str) -> Any:
    """None for what cannot be reached; whoever reads that member gets the reason."""
    try:
        item = tree.find(name, group)
        if isinstance(item, h5py.Dataset):
            check_sources(tree, item)
    except TensorkeepError:
        return None
    return item


def _is_array(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and bool(item.shape)


def _stem(name: str) -> str:
    return _NUMBER.sub("", name).strip("_-. ")
