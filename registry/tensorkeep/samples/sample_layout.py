"""Finds the samples in a group: a group per sample, or parallel arrays with the sample first."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import h5py

from tensorkeep.errors import InvalidInputError, TensorkeepError
from tensorkeep.samples.logged_fields import MAX_FIELDS
from tensorkeep.samples.storage import check_sources
from tensorkeep.samples.walk import NUMBER, Tree, as_corrupt, join, member_names, path_parts

PARALLEL_MARK = "tensorkeep_parallel"
"""The attribute of a group that is known to hold parallel arrays, whatever their names suggest."""
_MAX_DEPTH = 8
SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev)([_-]?(set|data))?", re.I)


class AmbiguousLayoutError(InvalidInputError):
    """A group holds data, but only the user can say which of it are the samples."""


@dataclass(frozen=True)
class Layout:
    """How the samples are arranged in a group.

    Attributes:
        members: The names of the samples; or with `parallel`, of the arrays.
        length: How many samples there are.
        parallel: Whether each field is one array, whose first axis is the sample.
        left_out: The members that are not used and that the user should hear of, each with why.
        chosen: The only fields to take from a sample's group. Empty for all.
    """

    group: str
    members: Sequence[str]
    length: int
    parallel: bool
    left_out: Sequence[str] = ()
    chosen: Sequence[str] = ()

    def name(self, index: int) -> str:
        return str(index) if self.parallel else self.members[index]

    def fields(self, tree: Tree, index: int) -> dict[str, tuple[str, tuple[int, ...]]]:
        """For each field of a sample, its dataset's path and the sample's place in that."""
        if self.parallel:
            return {name: (join(self.group, name), (index,)) for name in self.members}
        path = join(self.group, self.members[index])
        sample = try_find(tree, tree.root, path)
        if self.chosen and isinstance(sample, h5py.Group):
            for name in self.chosen:
                if not has_field(tree, sample, name):
                    raise no_field(path, name, replace(self, chosen=()).fields(tree, index))
            return {name: (join(path, name), ()) for name in self.chosen}
        if not isinstance(sample, h5py.Group):
            return {stem_of(self.members[index]) or "data": (path, ())}
        fields: dict[str, tuple[str, tuple[int, ...]]] = {}
        with as_corrupt(path):
            for name in leaves(tree, sample, {sample}):
                fields[name] = (join(path, name), ())
                if len(fields) > MAX_FIELDS:
                    raise InvalidInputError(
                        f"{path} has more than {MAX_FIELDS:,} datasets, too many for one sample."
                        " Choose the group that holds the samples."
                    )
        return fields


def find_layout(tree: Tree, group: str) -> Layout:
    """Find the samples in `group`, going down through wrappers such as a lone `/samples`."""
    path = "/" + "/".join(path_parts(group))
    with as_corrupt(path):
        for _ in range(_MAX_DEPTH):
            layout = _layout_of(tree, path)
            if not _is_wrapper(tree, layout):
                return layout
            path = join(path, layout.members[0])
    raise InvalidInputError(f"No samples within {_MAX_DEPTH} levels of {group}. Choose a group.")


def has_field(tree: Tree, sample: h5py.Group, name: str) -> bool:
    """Whether the field is there. An unreachable one counts, so that reading it says why."""
    parent, _, leaf = name.rpartition("/")
    holder = try_find(tree, sample, parent)
    if not isinstance(holder, h5py.Group):
        return False
    item = try_find(tree, holder, leaf)
    return leaf in member_names(holder) if item is None else isinstance(item, h5py.Dataset)


def no_field(path: str, name: str, fields: Iterable[str]) -> InvalidInputError:
    return InvalidInputError(f"{path} has no field {name!r}. Choose from: {listed([*fields])}.")


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (f" and {len(names) - 12:,} more" if names[12:] else "")


def _layout_of(tree: Tree, path: str) -> Layout:
    group = tree.find(path)
    if not isinstance(group, h5py.Group):
        raise InvalidInputError(f"{path} is not a group. Choose the group that holds the samples.")
    if marked := _marked(tree, path, group):
        return marked
    names = member_names(group)
    numbered = [name for name in names if NUMBER.search(name)]
    # Opening 100,000 members takes seconds, so only the first few numbered ones are looked at.
    looked_at = names
    if len(names) > MAX_FIELDS:
        looked_at = (*numbered[:20], *[n for n in names if not NUMBER.search(n)][:MAX_FIELDS])
    members = {name: try_find(tree, group, name) for name in looked_at}
    groups = [name for name, item in members.items() if isinstance(item, h5py.Group)]
    arrays = {name: item for name, item in members.items() if is_array(item)}

    if len(groups) > len(arrays) or (groups and all(map(NUMBER.search, groups))):
        splits = [name for name in groups if SPLIT.fullmatch(name)]
        if len(splits) > 1:
            raise AmbiguousLayoutError(
                f"{path} holds several sets of samples: {', '.join(splits)}."
                f" Choose one, as in group={join(path, splits[0])!r}."
            )
        strays = _strays(path, {name: members[name] for name in groups})
        extras = {name for name, item in members.items() if item is not None} - set(groups)
        extras.update(strays)
        samples = [name for name in names if name not in extras]
        # If the samples are not numbered, a stray group may be one of them, so the user is told.
        doubtful = [] if all(map(NUMBER.search, samples)) else strays
        left_out = [f"{name} (other fields)" for name in doubtful]
        return Layout(path, samples, len(samples), parallel=False, left_out=left_out)
    if _is_series(arrays):
        stem = stem_of(next(iter(arrays)))
        samples = [name for name in numbered if stem_of(name) == stem]
        return Layout(path, samples, len(samples), parallel=False)
    if not arrays:
        for name in names[:MAX_FIELDS]:
            if isinstance(item := tree.find(name, group), h5py.Dataset):
                check_sources(tree, item)
        raise InvalidInputError(
            f"{path} holds no samples. Write a group for each sample, or arrays of one length"
            " with the sample first."
        )
    # Class names or a mean image may lie beside the samples, so take the length with the most data.
    bulk: Counter[int] = Counter()
    for array in arrays.values():
        bulk[len(array)] += array.size
    length = bulk.most_common(1)[0][0]
    fields = [name for name, array in arrays.items() if len(array) == length]
    left_out = [f"{name} ({len(a):,} long)" for name, a in arrays.items() if len(a) != length]
    left_out += [f"{name} (unreadable)" for name, item in members.items() if item is None]
    return Layout(path, fields, length, parallel=True, left_out=left_out)


def _marked(tree: Tree, path: str, group: h5py.Group) -> Layout | None:
    """None if the group has no `PARALLEL_MARK`, or was changed so that it does not hold."""
    if PARALLEL_MARK in group.attrs:
        fields = [*islice(leaves(tree, group, set()), MAX_FIELDS + 1)]
        items = (try_find(tree, group, name) for name in fields)
        lengths = {len(item) if is_array(item) else -1 for item in items}
        if len(lengths) == 1 and -1 not in lengths and len(fields) <= MAX_FIELDS:
            return Layout(path, fields, lengths.pop(), parallel=True)
    return None


def _strays(path: str, groups: dict[str, h5py.Group]) -> list[str]:
    """Groups such as `meta` that share no field with the samples. Raises if most are such."""
    if len(groups) == 1:
        return []
    # AnnData's tables of cells and of genes share column names, so they would pass for samples.
    if {"obs", "var"} <= groups.keys():
        raise _unrelated(path, groups, "obs")
    fields = {
        name: {stem_of(member) for member in member_names(group)[:MAX_FIELDS]}
        for name, group in groups.items()
    }
    if not any(fields.values()) and all(map(NUMBER.search, groups)):
        return []
    if all(stems == {""} for stems in fields.values()) and not any(map(NUMBER.search, groups)):
        raise AmbiguousLayoutError(
            f"The groups in {path} each hold a numbered series, so they are not samples:"
            f" {listed([*groups])}. Choose one, as in group={join(path, next(iter(groups)))!r}."
        )
    order = sorted(groups, key=lambda name: not NUMBER.search(name))
    counts = Counter(field for name in order for field in sorted(fields[name]))
    usual = {field for field, _ in counts.most_common(1)}
    typical = next((fields[name] for name in order if fields[name] & usual), set())
    alike = [name for name in groups if fields[name] & typical]
    odd = [name for name in groups if not fields[name] & typical]
    if alike and all(map(NUMBER.search, alike)):
        # A numbered group stays even if its fields differ, so that later samples keep their index.
        strays = [name for name in odd if not NUMBER.search(name)]
        if len(alike) > len(odd) - len(strays) and (len(alike) > 1 or len(strays) == 1):
            return strays
    elif len(alike) > len(odd):
        return odd
    raise _unrelated(path, groups, max(order, key=lambda name: bool(fields[name])))


def _unrelated(path: str, groups: Iterable[str], example: str) -> AmbiguousLayoutError:
    return AmbiguousLayoutError(
        f"The groups in {path} do not hold the same fields, so they are not samples:"
        f" {listed([*groups])}. Choose one, as in group={join(path, example)!r}."
    )


def _is_series(arrays: dict[str, Any]) -> bool:
    """Whether these are `img_0`, `img_1`, …: one dataset for each sample."""
    stems = {stem_of(name) for name in arrays}
    return len(arrays) > 4 and len(stems) == 1 and all(a.ndim > 1 for a in arrays.values())


def _is_wrapper(tree: Tree, layout: Layout) -> bool:
    """Whether the only member is a group such as `/samples`, rather than a lone sample."""
    if layout.parallel or layout.length != 1 or NUMBER.search(layout.members[0]):
        return False
    try:
        inner = _layout_of(tree, join(layout.group, layout.members[0]))
    except AmbiguousLayoutError:
        raise
    except TensorkeepError:
        return False
    return not (inner.parallel and inner.left_out)


def leaves(tree: Tree, group: h5py.Group, seen: set[h5py.Group]) -> Iterator[str]:
    """The paths of the datasets and unreachable members below `group`, at any depth."""
    for name in member_names(group):
        item = try_find(tree, group, name)
        if item is None or isinstance(item, h5py.Dataset):
            yield name
        elif isinstance(item, h5py.Group) and item not in seen and len(seen) < MAX_FIELDS:
            seen.add(item)
            yield from (f"{name}/{leaf}" for leaf in leaves(tree, item, seen))


def try_find(tree: Tree, group: h5py.Group, name: str) -> Any:
    """Find a member, or give None if it cannot be reached. Reading it later raises the reason."""
    try:
        item = tree.find(name, group)
        if isinstance(item, h5py.Dataset):
            check_sources(tree, item)
    except TensorkeepError:
        return None
    return item


def is_array(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and bool(item.shape)


def stem_of(name: str) -> str:
    """A name without its numbers: `img` for `img_007`."""
    return NUMBER.sub("", name).strip("_-. ")
