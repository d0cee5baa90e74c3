"""Looks into an HDF5 file of any size: a page of its tree, or a slice of a dataset, at a time."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import h5py
import numpy as np
from numpy.typing import NDArray

from tensorkeep.errors import InvalidInputError, NotFoundError, TensorkeepError
from tensorkeep.samples.layout import Layout, find_layout
from tensorkeep.samples.slices import Index, obstacle, spans, spread_blocks
from tensorkeep.samples.statistics import Statistics, summarize
from tensorkeep.samples.storage import check_filters, check_sources, filters
from tensorkeep.samples.tree import Tree, join, link_target, member_names, reading, segments
from tensorkeep.samples.values import plain, type_name

_EXACT_STATISTICS = 2**23
_BLOCKS, _BLOCK_VALUES = 32, 2**16


@dataclass(frozen=True)
class Node:
    """A member of the tree. A `link` node is one that leads nowhere, or back to an ancestor.

    `problem` says why it cannot be read, `warning` why its values should not be trusted.
    `shape` is None for all but datasets, and for a null dataset.
    """

    path: str
    kind: Literal["group", "dataset", "datatype", "link"]
    target: str | None = None
    members: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    numeric: bool = False
    chunks: tuple[int, ...] | None = None
    filters: tuple[str, ...] = ()
    fill: float | None = None
    labels: Mapping[int, str] = field(default_factory=dict)
    problem: str | None = None
    warning: str | None = None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2] or "/"


@dataclass(frozen=True)
class Sample:
    """Where a sample lies: for each field, its dataset and the sample's index into that."""

    name: str
    fields: Mapping[str, tuple[Node, tuple[int, ...]]]
    attributes: Mapping[str, Any]


class Inspector:
    """An HDF5 file, opened without a lock.

    External links, external storage and virtual sources are followed only into the `allowed`
    folders, by default the file's own.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        allowed: Iterable[str | os.PathLike[str]] | None = None,
    ) -> None:
        file = Path(path).expanduser().absolute()
        self._tree = Tree(file, [file.resolve().parent] if allowed is None else allowed)
        self._layouts: dict[str, Layout] = {}

    def close(self) -> None:
        self._tree.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def node(self, path: str = "/") -> Node:
        """Describes a member. One that cannot be reached or read has a `problem`."""
        parts = segments(path)
        node = Node("/" + "/".join(parts), "link")
        try:
            with reading(node.path):
                ancestors = ["/" + "/".join(parts[:depth]) for depth in range(len(parts))]
                above = {self._tree.find(ancestor): ancestor for ancestor in ancestors[::-1]}
                parent = self._tree.find(ancestors[-1]) if parts else None
                if isinstance(parent, h5py.Group):
                    node = replace(node, target=link_target(parent, parts[-1]))
                item = self._tree.find(node.path)
                if isinstance(item, h5py.Group):
                    if item in above:
                        cycle = f"{node.path} is a cycle: it leads back to {above[item]}."
                        return replace(node, target=above[item], problem=cycle)
                    return replace(node, kind="group", members=len(item))
                if isinstance(item, h5py.Datatype):
                    return replace(node, kind="datatype", dtype=type_name(item.dtype))
                node = replace(node, kind="dataset")
                node = _described(replace(node, warning=check_sources(self._tree, item)), item)
                check_filters(item)
                return node
        except TensorkeepError as error:
            return replace(node, problem=str(error))

    def children(self, path: str = "/", *, start: int = 0, limit: int = 100) -> list[Node]:
        """One page of a group's members, in natural order."""
        group = self._tree.find(path)
        if not isinstance(group, h5py.Group):
            raise InvalidInputError(f"{path} is not a group, so it has no members.")
        with reading(path):
            names = member_names(group)[start : start + limit]
        return [self.node(join(path, name)) for name in names]

    def attributes(self, path: str = "/") -> dict[str, Any]:
        """Attributes as Python values or arrays; one that cannot be read, as the reason."""
        item = self._tree.find(path)
        with reading(f"The attributes of {path}"):
            return {plain(name).item(): _attribute(item, name) for name in item.attrs}

    def read(self, path: str, index: Index = ()) -> NDArray[Any]:
        """A slice in native byte order, with text as `str`. One that costs too much is refused."""
        with reading(path):
            return _read(self._dataset(path), index)

    def statistics(self, path: str, index: Index = ()) -> Statistics:
        """Of a numeric dataset or slice, without NaN, infinities and the `_FillValue`."""
        with reading(path):
            dataset = self._dataset(path)
            if dataset.dtype.base.kind not in "biufc":
                raise InvalidInputError(f"{path} does not hold numbers, so it has no statistics.")
            taken = spans(dataset, index)
            size = math.prod(map(len, taken))
            if size <= _EXACT_STATISTICS and not obstacle(dataset, taken):
                return summarize(_read(dataset, index), _fill(dataset), partial=False)
            blocks = spread_blocks(taken, _BLOCKS, _BLOCK_VALUES)
            values = np.concatenate([_read(dataset, block).ravel() for block in blocks])
            return summarize(values, _fill(dataset), partial=True)

    def sample_count(self, group: str = "/") -> int:
        """How many samples `Samples` finds in a group."""
        return self._layout(group).length

    def sample(self, index: int, group: str = "/") -> Sample:
        """Describes the sample that `Samples` has at `index`, without reading its values."""
        layout = self._layout(group)
        if not 0 <= index < layout.length:
            raise NotFoundError(f"No sample {index}: {group} holds {layout.length:,}.")
        name = layout.name(index)
        fields = layout.fields(self._tree, index)
        own = None if layout.parallel else self.node(join(layout.group, name))
        return Sample(
            name,
            {key: (self.node(path), place) for key, (path, place) in fields.items()},
            self.attributes(own.path) if own and own.kind != "link" else {},
        )

    def _layout(self, group: str) -> Layout:
        if group not in self._layouts:
            self._layouts[group] = find_layout(self._tree, group)
        return self._layouts[group]

    def _dataset(self, path: str) -> h5py.Dataset:
        dataset = self._tree.find(path)
        if not isinstance(dataset, h5py.Dataset):
            raise InvalidInputError(f"{path} is not a dataset, so it has no values.")
        check_sources(self._tree, dataset)
        check_filters(dataset)
        return dataset


def _read(dataset: h5py.Dataset, index: Index) -> NDArray[Any]:
    if reason := obstacle(dataset, spans(dataset, index)):
        raise InvalidInputError(f"{dataset.name} is not read: {reason}")
    return plain(dataset[index])


def _described(node: Node, dataset: h5py.Dataset) -> Node:
    labels = h5py.check_enum_dtype(dataset.dtype) or {}
    return replace(
        node,
        shape=dataset.shape,
        dtype=type_name(dataset.dtype),
        numeric=dataset.dtype.kind in "biufc",
        chunks=dataset.chunks,
        filters=tuple(filters(dataset).values()),
        fill=_fill(dataset),
        labels={int(value): plain(name).item() for name, value in labels.items()},
    )


def _fill(dataset: h5py.Dataset) -> float | None:
    """The `_FillValue` as the dataset stores it: 1e20 is another number in float32."""
    if "_FillValue" not in dataset.attrs or dataset.dtype.kind not in "iuf":
        return None
    value = np.asarray(_attribute(dataset, "_FillValue"))
    if value.size != 1 or value.dtype.kind not in "iuf":
        return None
    with np.errstate(over="ignore"):
        fill: float = (value.astype(dataset.dtype) if dataset.dtype.kind == "f" else value).item()
    return fill


def _attribute(item: h5py.HLObject, name: str | bytes) -> Any:
    try:
        with reading("This attribute"):
            raw = item.attrs[name]
    except TensorkeepError as error:
        return str(error)
    if isinstance(raw, h5py.Empty):
        return None
    value = plain(raw)
    return value.item() if value.ndim == 0 else value
