"""The samples of an HDF5 file as a sequence, for training and evaluation."""

import logging
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, overload

import h5py

from tensorkeep.errors import InvalidInputError
from tensorkeep.samples.layout import find_layout
from tensorkeep.samples.storage import check_filters, check_sources
from tensorkeep.samples.tree import Tree, reading
from tensorkeep.samples.values import plain

logger = logging.getLogger(__name__)


class Samples(Sequence[dict[str, Any]]):
    """The samples of an HDF5 file, each a dict of NumPy arrays, in natural order.

    The file holds a group for each sample, or parallel arrays with the sample first; `group`
    says where, if it holds several sets. Other files are read only from the `allowed` folders,
    by default the file's own. It works as a torch Dataset, with workers too.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        group: str = "/",
        allowed: Iterable[str | os.PathLike[str]] | None = None,
    ) -> None:
        self._path = Path(path).expanduser().absolute()
        self._allowed = [self._path.resolve().parent] if allowed is None else list(allowed)
        self._tree: Tree | None = None
        self._arrays: dict[str, h5py.Dataset] = {}
        self._pid = os.getpid()
        try:
            self._layout = find_layout(self._open(), group)
        finally:
            self.close()
        if self._layout.left_out:
            logger.warning(
                "%s holds %d samples; these are not among their fields: %s",
                self._path.name,
                len(self),
                ", ".join(self._layout.left_out),
            )

    def __len__(self) -> int:
        return self._layout.length

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | list[dict[str, Any]]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"No sample {index}: {self._path.name} holds {len(self):,}.")
        fields = self._layout.fields(self._open(), operator.index(index) % len(self))
        return {name: self._read(path, place) for name, (path, place) in fields.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<Samples: {len(self):,} in {self._path}>"

    def close(self) -> None:
        """Releases the file. The next read opens it again."""
        if self._tree is not None:
            self._tree.close()
        self._tree, self._arrays = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_tree": None, "_arrays": {}}

    def _open(self) -> Tree:
        # HDF5 handles do not survive a fork, so each DataLoader worker opens its own.
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        if self._tree is None:
            self._tree = Tree(self._path, self._allowed)
        return self._tree

    def _read(self, path: str, place: tuple[int, ...]) -> Any:
        with reading(f"{path} in {self._path.name}"):
            dataset = self._arrays.get(path)
            if dataset is None:
                dataset = self._checked(path)
                if self._layout.parallel:
                    self._arrays[path] = dataset
            value = plain(dataset[place])
        # torch's default collate function takes a str, but no array of text.
        return value.item() if value.dtype == object and value.ndim == 0 else value

    def _checked(self, path: str) -> h5py.Dataset:
        dataset = self._open().find(path)
        if not isinstance(dataset, h5py.Dataset):
            raise InvalidInputError(f"{path} is no longer a dataset. Open the file again.")
        if warning := check_sources(self._open(), dataset):
            warnings.warn(warning, stacklevel=2)
        check_filters(dataset)
        return dataset
