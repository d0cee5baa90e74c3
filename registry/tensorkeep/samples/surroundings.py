"""What lies around the samples: more fields in other groups, other sets, and what is left out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import h5py

from tensorkeep.samples.sample_layout import SPLIT, Layout, is_array, leaves, stem_of, try_find
from tensorkeep.samples.walk import NUMBER, Tree, join, member_names, path_parts

_LOOKED_AT = 100
_MAX_DEPTH = 8
_FEW = 4

Places = dict[str, tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Surroundings:
    """What a layout does not use.

    Attributes:
        arrays: The paths of arrays in other groups that have a row for each sample, by field name.
        groups: The paths of groups with members of the samples' names, as `/labels` for `/images`.
        stems: The other series in the group, as `label` beside `image_0`, `image_1`, ….
        left_out: The paths of everything else in the group.
    """

    layout: Layout
    arrays: Mapping[str, str]
    groups: Sequence[str]
    stems: Sequence[str]
    left_out: Sequence[str]

    def fields(self, tree: Tree, index: int) -> Places:
        """The fields that line up with a sample, in the form of `Layout.fields`."""
        fields: Places = {name: (path, (index,)) for name, path in self.arrays.items()}
        name = self.layout.name(index)
        for group in self.groups:
            item = try_find(tree, tree.root, join(group, name))
            if isinstance(item, h5py.Dataset):
                fields[group] = (join(group, name), ())
            elif item is not None:
                inner = replace(self.layout, group=group).fields(tree, index)
                fields |= {join(group, key): place for key, place in inner.items()}
        for stem in self.stems:
            path = join(self.layout.group, name.replace(stem_of(name), stem, 1))
            if try_find(tree, tree.root, path) is not None:
                fields[stem] = (path, ())
        return fields


def surroundings(tree: Tree, layout: Layout) -> Surroundings:
    used = {name.partition("/")[0] for name in layout.members}
    others = [name for name in member_names(tree.find(layout.group)) if name not in used]
    if layout.parallel:
        return _around_arrays(tree, layout, others)
    first = layout.name(0) if layout.length else ""
    groups = [
        path
        for path in _neighbours(tree, layout.group)
        if first and try_find(tree, tree.root, join(path, first)) is not None
    ]
    own, stems, rest = stem_of(first), set(), []
    for name in others:
        stem = stem_of(name)
        if own and stem and NUMBER.search(name) and name.replace(stem, own, 1) in used:
            stems.add(stem)
        else:
            rest.append(join(layout.group, name))
    return Surroundings(layout, {}, groups, sorted(stems), rest)


def sets_in(tree: Tree, path: str) -> list[str]:
    """The groups to choose from: splits, or a few numbered series such as images and labels."""
    for _ in range(_MAX_DEPTH):
        groups = _subgroups(tree, path)
        if len(groups) != 1:
            break
        path = next(iter(groups))
    splits = [group for group in groups if _is_split(group)]
    if len(splits) > 1:
        return sorted(splits, key=lambda group: not _name(group).lower().startswith("train"))
    named = not any(NUMBER.search(_name(group)) for group in groups)
    series = all(_is_series(member_names(group)) for group in groups.values())
    return [*groups] if named and series and 1 < len(groups) <= _FEW else []


def datasets_near(tree: Tree, path: str) -> Iterator[str]:
    """The datasets that may describe the same thing as the one at `path`, the nearest first."""
    group, name = _parent(path), _name(path)
    yield from (other for other in _akin(tree, group, name, 0) if other != path)
    while group != "/":
        for neighbour in _neighbours(tree, group):
            yield from _akin(tree, neighbour, name, 1)
        group = _parent(group)
        names = member_names(tree.find(group))[:_LOOKED_AT]
        paths = (join(group, other) for other in names)
        yield from (other for other in paths if is_array(try_find(tree, tree.root, other)))


def _akin(tree: Tree, path: str, name: str, depth: int) -> Iterator[str]:
    """The datasets below a group. Of a numbered series, only those with the number in `name`."""
    group = tree.find(path)
    names: Sequence[str] = member_names(group)
    if depth and name in names:
        names = [name]
    elif (number := NUMBER.findall(name)) and _is_series(names[: _FEW + 1]):
        names = [other for other in names if number[0] in other and NUMBER.findall(other) == number]
    for other in names[:_LOOKED_AT]:
        item = try_find(tree, group, other)
        if is_array(item):
            yield join(path, other)
        elif isinstance(item, h5py.Group) and depth < 2:
            yield from _akin(tree, join(path, other), name, depth + 1)


def _around_arrays(tree: Tree, layout: Layout, others: Sequence[str]) -> Surroundings:
    def rows(path: str) -> dict[str, bool]:
        """Whether each dataset below a group has a row for each sample."""
        group = try_find(tree, tree.root, path)
        if not isinstance(group, h5py.Group) or _is_split(path):
            return {}
        names = [*islice(leaves(tree, group, {group}), _LOOKED_AT + 1)]
        items = {name: try_find(tree, group, name) for name in names if len(names) <= _LOOKED_AT}
        return {name: is_array(item) and len(item) == layout.length for name, item in items.items()}

    arrays: dict[str, str] = {}
    left_out = []
    for number, name in enumerate(others):
        path = join(layout.group, name)
        inner = rows(path) if number < _LOOKED_AT else {}
        arrays |= {f"{name}/{leaf}": join(path, leaf) for leaf, fits in inner.items() if fits}
        misfits = [join(path, leaf) for leaf, fits in inner.items() if not fits]
        left_out += misfits if any(inner.values()) else [path]
    for path in _neighbours(tree, layout.group):
        inner = rows(path)
        # With the same fields it is another set, which is as long by chance.
        if inner.keys().isdisjoint(layout.members):
            arrays |= {join(path, leaf): join(path, leaf) for leaf, fits in inner.items() if fits}
    return Surroundings(layout, arrays, (), (), left_out)


def _neighbours(tree: Tree, path: str) -> list[str]:
    """The groups beside one, but for those of its own sort: other samples, folds or splits."""
    if path == "/" or _is_split(path):
        return []
    groups = (group for group in _subgroups(tree, _parent(path)) if not _is_split(group))
    return [group for group in groups if stem_of(_name(group)) != stem_of(_name(path))]


def _subgroups(tree: Tree, path: str) -> dict[str, h5py.Group]:
    """The groups in a group; none if it has very many members, since those are samples."""
    group = tree.find(path)
    if not isinstance(group, h5py.Group) or len(group) > _LOOKED_AT:
        return {}
    items = {join(path, name): try_find(tree, group, name) for name in member_names(group)}
    return {name: item for name, item in items.items() if isinstance(item, h5py.Group)}


def _is_series(names: Sequence[str]) -> bool:
    some = names[:_LOOKED_AT]
    return len(some) > _FEW and all(map(NUMBER.search, some)) and len({*map(stem_of, some)}) == 1


def _is_split(path: str) -> bool:
    return bool(SPLIT.fullmatch(_name(path)))


def _parent(path: str) -> str:
    return "/" + "/".join(path_parts(path)[:-1])


def _name(path: str) -> str:
    return path.rpartition("/")[2]
