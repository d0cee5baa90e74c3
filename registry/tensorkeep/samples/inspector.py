"""Looks into an HDF5 file of any size: a page of its tree, or a slice of a dataset, at a time."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

import h5py
import numpy as np
from numpy.typing import NDArray

from tensorkeep.errors import InvalidInputError, NotFoundError, TensorkeepError
from tensorkeep.records import record
from tensorkeep.samples.conversion import plain_array, type_name
from tensorkeep.samples.named_fields import field_names, layout_with
from tensorkeep.samples.sample_layout import Layout, find_layout
from tensorkeep.samples.slices import Index, spans, spread_blocks, why_too_costly
from tensorkeep.samples.statistics import Statistics, summarize
from tensorkeep.samples.storage import check_filters, check_sources, filters
from tensorkeep.samples.surroundings import Surroundings, datasets_near, sets_in, surroundings
from tensorkeep.samples.walk import Tree, as_corrupt, join, link_target, member_names, path_parts

# Enough for a 240×240×155 scan, in whose label evenly spaced blocks could miss a lesion.
_EXACT_STATISTICS = 10_000_000
_BLOCKS, _BLOCK_VALUES = 32, 2**16


@record("path", "kind", "target", "members", "shape", "dtype", "problem", "warning")
class Node:
    """A group, dataset, named type or link in an HDF5 file, as `Inspector.node` describes it.

    Attributes:
        path: Its path in the file, from `/`.
        kind: `group`, `dataset` or `datatype`; or `link` for a link that cannot be followed or that
            leads back to an ancestor.
        target: Where it points, if it is reached by a soft or external link or closes a cycle.
        members: How many members it has, if it is a group.
        shape: A dataset's length along each axis; None for a null dataset and for other kinds.
        dtype: Its type in words, such as `float32` or `string`.
        numeric: Whether it holds numbers or booleans.
        chunks: The shape of a chunk; None if it is not chunked.
        filters: The names of its compression and other filters.
        fill: Its `_FillValue`, which stands for no data.
        labels: The names of an enum's values.
        problem: Why it cannot be read; None if it can.
        warning: Why its values should not be trusted, if there is a reason.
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
        """The last part of its path; `/` for the root."""
        return self.path.rpartition("/")[2] or "/"


@record()
class Sample:
    """Where one sample lies in an HDF5 file, as `Inspector.sample` describes it.

    Attributes:
        name: The name of its group or dataset; among parallel arrays, its index.
        fields: For each field, the `Node` of its dataset and the sample's index into that.
            `Inspector.read(node.path, index)` gives the values.
        attributes: The HDF5 attributes of its own group or dataset; empty among parallel arrays.
        related: In the same form as `fields`, what `Samples` does not read but lines up with the
            sample: its row of an array in another group, `/labels/7` for `/images/7`, or `label_7`
            for `image_7`.
    """

    name: str
    fields: Mapping[str, tuple[Node, tuple[int, ...]]]
    attributes: Mapping[str, Any]
    related: Mapping[str, tuple[Node, tuple[int, ...]]] = field(default_factory=dict)


class Inspector:
    """Looks into an HDF5 file of any size, reading only what is asked for.

    It takes no lock on the file. Use it in a `with` block, or call `close`. Besides the errors that
    it lists, any method but `node` may raise `CorruptError` if the file is damaged, and
    `InvalidInputError` if a link leads outside the allowed folders.

    Args:
        path: The file.
        allowed: The only folders that external links, external storage and virtual datasets may
            lead into. By default the file's own.

    Raises:
        NotFoundError: There is no such file.
        InvalidInputError: It is not an HDF5 file.
        CorruptError: It is damaged or cut off.
        UnavailableError: A writer holds it, or this user may not read it.

    Example:
        with tk.Inspector("samples.h5") as file:
            for node in file.children("/"):
                print(node.path, node.shape, node.dtype)
            corner = file.read("/image", (0, slice(0, 8), slice(0, 8)))
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        allowed: Iterable[str | os.PathLike[str]] | None = None,
    ) -> None:
        self._path = file = Path(path).expanduser().absolute()
        self._tree = Tree(file, [file.resolve().parent] if allowed is None else allowed)
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._surroundings: dict[tuple[str, ...], Surroundings] = {}

    @property
    def path(self) -> Path:
        """The file's absolute path."""
        return self._path

    def close(self) -> None:
        """Close the file, and any others that its links led to."""
        self._tree.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def node(self, path: str = "/") -> Node:
        """Describe a group, dataset or link, without reading its values.

        Args:
            path: The member's path in the file, such as `"/train/images"`.

        Returns:
            Its description. If it is missing or cannot be read, `problem` says why, and nothing
            is raised.
        """
        parts = path_parts(path)
        node = Node("/" + "/".join(parts), "link")
        try:
            with as_corrupt(node.path):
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
        """List one page of a group's members.

        Args:
            path: The group's path in the file.
            start: How many members to skip.
            limit: The most to return.

        Returns:
            The members in natural order, where `sample_2` comes before `sample_10`.

        Raises:
            NotFoundError: Nothing is at `path`.
            InvalidInputError: It is not a group.
        """
        group = self._tree.find(path)
        if not isinstance(group, h5py.Group):
            raise InvalidInputError(f"{path} is not a group, so it has no members.")
        with as_corrupt(path):
            names = member_names(group)[start : start + limit]
        return [self.node(join(path, name)) for name in names]

    def attributes(self, path: str = "/") -> dict[str, Any]:
        """Read the HDF5 attributes of a group or dataset.

        Args:
            path: The member's path in the file, such as `"/train/images"`.

        Returns:
            Python values or arrays, by name. The value of one that cannot be read is the reason.

        Raises:
            NotFoundError: Nothing is at `path`.
        """
        item = self._tree.find(path)
        with as_corrupt(f"The attributes of {path}"):
            return {plain_array(name).item(): _attribute(item, name) for name in item.attrs}

    def read(self, path: str, index: Index = ()) -> NDArray[Any]:
        """Read a dataset, or a slice of it.

        Args:
            path: The dataset's path in the file.
            index: A tuple of integers and forward slices. Axes that it leaves out are read whole.

        Returns:
            An array in native byte order, with text as `str`.

        Raises:
            NotFoundError: Nothing is at `path`.
            InvalidInputError: It is not a dataset, its filter is not installed, `index` does not
                fit it, or the slice is over 128 MiB or scattered over too many chunks.
        """
        with as_corrupt(path):
            return _read(self._dataset(path), index)

    def statistics(self, path: str, index: Index = ()) -> Statistics:
        """Work out the statistics of a numeric dataset, or of a slice of it.

        Args:
            path: The dataset's path in the file.
            index: A tuple of integers and forward slices, as for `read`.

        Returns:
            The range, mean, spread and histogram, without NaN, infinities and the `_FillValue`.
            Above 10 million values they come from evenly spaced blocks, and are `partial`.

        Raises:
            NotFoundError: Nothing is at `path`.
            InvalidInputError: It is not a dataset of numbers, or `index` does not fit it.
        """
        with as_corrupt(path):
            dataset = self._dataset(path)
            if dataset.dtype.base.kind not in "biufc":
                raise InvalidInputError(f"{path} does not hold numbers, so it has no statistics.")
            taken = spans(dataset, index)
            size = math.prod(map(len, taken))
            if size <= _EXACT_STATISTICS and not why_too_costly(dataset, taken):
                return summarize(_read(dataset, index), _fill(dataset), partial=False)
            blocks = spread_blocks(taken, _BLOCKS, _BLOCK_VALUES)
            values = np.concatenate([_read(dataset, block).ravel() for block in blocks])
            return summarize(values, _fill(dataset), partial=True)

    def sample_count(self, group: str = "/", *, fields: Iterable[str] | None = None) -> int:
        """Count the samples in a group.

        Args:
            group: The path of the group that holds them.
            fields: The names of the only fields to take, as for `Samples`.

        Returns:
            How many `Samples` finds there.

        Raises:
            NotFoundError: There is no such group.
            InvalidInputError: It holds no samples, or several sets of them.
        """
        return self._layout(group, _named(fields)).length

    def sample(
        self, index: int, group: str = "/", *, fields: Iterable[str] | None = None
    ) -> Sample:
        """Describe one sample, without reading its values.

        Args:
            index: Its position in `Samples`, from 0.
            group: The path of the group that holds the samples.
            fields: The names of the only fields to take, as for `Samples`.

        Returns:
            Its name and attributes, and where each of its fields lies.

        Raises:
            NotFoundError: There is no such group or sample.
            InvalidInputError: The group holds no samples, or several sets of them.
        """
        names = _named(fields)
        layout = self._layout(group, names)
        if not 0 <= index < layout.length:
            raise NotFoundError(f"No sample {index}: {group} holds {layout.length:,}.")
        name = layout.name(index)
        places = layout.fields(self._tree, index)
        related = {} if names else self._around(group, names).fields(self._tree, index)
        own = None if layout.parallel else self.node(join(layout.group, name))
        return Sample(
            name,
            {key: (self.node(path), place) for key, (path, place) in places.items()},
            self.attributes(own.path) if own and own.kind != "link" else {},
            {key: (self.node(path), place) for key, (path, place) in related.items()},
        )

    def left_out(self, group: str = "/", *, fields: Iterable[str] | None = None) -> list[str]:
        """List what lies beside the samples and is part of none, not even as `Sample.related`.

        Args:
            group: The path of the group that holds the samples.
            fields: The names of the only fields to take, as for `Samples`.

        Returns:
            The paths, such as that of an array of another length.

        Raises:
            NotFoundError: There is no such group.
            InvalidInputError: It holds no samples, or several sets of them.
        """
        around = self._around(group, names := _named(fields))
        return [*around.left_out, *(around.arrays.values() if names else ())]

    def sample_sets(self, group: str = "/") -> list[str]:
        """List the sets of samples that a group holds side by side.

        Args:
            group: Its path in the file.

        Returns:
            Paths to give as `group`: of splits such as `/train` and `/val`, or of a few numbered
            series such as `/images` and `/labels`. Empty unless there are several.

        Raises:
            NotFoundError: There is no such group.
        """
        with as_corrupt(group):
            return sets_in(self._tree, "/" + "/".join(path_parts(group)))

    def locate(self, path: str) -> tuple[str, int] | None:
        """Find the sample that a group or dataset is, or is part of.

        Args:
            path: The member's path in the file, such as `"/val/case_17/image"`.

        Returns:
            The `group` and `index` to give to `sample`. None if it belongs to no one sample.
        """
        parts = path_parts(path)
        for depth, name in enumerate(parts):
            group = "/" + "/".join(parts[:depth])
            with suppress(InvalidInputError, NotFoundError, ValueError):
                layout = self._layout(group, ())
                if layout.group == group and not layout.parallel and not self.sample_sets(group):
                    return group, layout.members.index(name)
        return None

    def near(self, path: str, *, limit: int = 100) -> list[Node]:
        """List the datasets that may describe the same thing as one, such as an image's masks.

        Args:
            path: The dataset's path in the file.
            limit: The most to return.

        Returns:
            Those in its group and then in the groups around it, but not in other samples or splits.

        Raises:
            NotFoundError: Nothing is at `path`.
        """
        self._tree.find(path)
        with as_corrupt(path):
            paths = datasets_near(self._tree, "/" + "/".join(path_parts(path)))
            return [self.node(other) for other in islice(paths, limit)]

    def _layout(self, group: str, fields: Sequence[str]) -> Layout:
        if (key := (group, *fields)) not in self._layouts:
            tree = self._tree
            found = layout_with(tree, group, fields) if fields else find_layout(tree, group)
            self._layouts[key] = found
        return self._layouts[key]

    def _around(self, group: str, fields: Sequence[str]) -> Surroundings:
        if (key := (group, *fields)) not in self._surroundings:
            with as_corrupt(group):
                self._surroundings[key] = surroundings(self._tree, self._layout(group, fields))
        return self._surroundings[key]

    def _dataset(self, path: str) -> h5py.Dataset:
        dataset = self._tree.find(path)
        if not isinstance(dataset, h5py.Dataset):
            raise InvalidInputError(f"{path} is not a dataset, so it has no values.")
        check_sources(self._tree, dataset)
        check_filters(dataset)
        return dataset


def _named(fields: Iterable[str] | None) -> list[str]:
    return [] if fields is None else field_names(fields)


def _read(dataset: h5py.Dataset, index: Index) -> NDArray[Any]:
    if reason := why_too_costly(dataset, spans(dataset, index)):
        raise InvalidInputError(f"{dataset.name} is not read: {reason}")
    return plain_array(dataset[index])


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
        labels={int(value): plain_array(name).item() for name, value in labels.items()},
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
        with as_corrupt("This attribute"):
            raw = item.attrs[name]
    except TensorkeepError as error:
        return str(error)
    if isinstance(raw, h5py.Empty):
        return None
    value = plain_array(raw)
    return value.item() if value.ndim == 0 else value
