"""The layout of a file whose fields the user has named."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import h5py

from tensorkeep.errors import InvalidInputError
from tensorkeep.samples.sample_layout import (
    Layout,
    find_layout,
    has_field,
    is_array,
    leaves,
    listed,
    no_field,
    try_find,
)
from tensorkeep.samples.storage import check_sources
from tensorkeep.samples.walk import Tree, as_corrupt, join, path_parts


def field_names(fields: Iterable[str]) -> list[str]:
    names = (
        list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    )
    if not names or not all(isinstance(name, str) and path_parts(name) for name in names):
        raise InvalidInputError(
            f"fields={names!r} does not name fields. Write fields=['image', 'label'], or leave it"
            " out to read them all."
        )
    return list(dict.fromkeys(names))


def layout_with(tree: Tree, group: str, fields: Sequence[str]) -> Layout:
    """The samples in `group` with only these fields, or else the arrays that have these paths."""
    path = "/" + "/".join(path_parts(group))
    with as_corrupt(path):
        try:
            return _narrowed(tree, find_layout(tree, group), fields)
        except InvalidInputError:
            starts = (join(path, path_parts(name)[0]) for name in fields)
            if all(try_find(tree, tree.root, start) is None for start in starts):
                raise
        return _parallel(tree, path, fields)


def _narrowed(tree: Tree, layout: Layout, fields: Sequence[str]) -> Layout:
    if layout.parallel:
        return _parallel(tree, layout.group, fields)
    narrowed = replace(layout, chosen=fields)
    first = narrowed.fields(tree, 0)
    for name in fields:
        if name not in first:
            raise no_field(join(layout.group, layout.name(0)), name, first)
    return narrowed


def _parallel(tree: Tree, path: str, fields: Sequence[str]) -> Layout:
    group = tree.find(path)
    lengths = {name: len(_array(tree, group, name)) for name in fields}
    if len(set(lengths.values())) > 1:
        sizes = listed([f"{name} is {length:,} long" for name, length in lengths.items()])
        raise InvalidInputError(f"In {path}, {sizes}. Choose fields of one length.")
    return Layout(path, fields, lengths[fields[0]], parallel=True)


def _array(tree: Tree, group: h5py.Group, name: str) -> h5py.Dataset:
    if has_field(tree, group, name):
        item = tree.find(name, group)
        check_sources(tree, item)
        if is_array(item):
            return item
    # The name may be a group's, as a categorical column and a sparse matrix of AnnData are.
    places = (name, name.rpartition("/")[0], "")
    near = next(each for each in places if isinstance(try_find(tree, group, each), h5py.Group))
    inside = (join(near, leaf).lstrip("/") for leaf in leaves(tree, tree.find(near, group), set()))
    raise no_field(group.name, name, (other for other in inside if other != name))
