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
from tensorkeep.samples.conversion import batchable, plain_array
from tensorkeep.samples.hdf5_file import FileVersion, version_of
from tensorkeep.samples.named_fields import field_names, layout_with
from tensorkeep.samples.sample_layout import find_layout
from tensorkeep.samples.storage import check_filters, check_sources
from tensorkeep.samples.walk import Tree, as_corrupt

logger = logging.getLogger(__name__)


class Samples(Sequence[dict[str, Any]]):
    """The samples of an HDF5 file as a sequence, which works as a torch Dataset, with workers too.

    The file holds a group or a dataset for each sample, taken in natural order; or parallel arrays
    whose first axis is the sample. Each sample is read when it is asked for, as a dict of NumPy
    arrays. Text comes as `str`, in lists if there are several, and a compound row as a dict.

    Args:
        path: The file.
        group: The group that holds the samples, such as `"/train"` if the file has several sets.
        allowed: The only folders that external links, external storage and virtual datasets may
            lead into. By default the file's own.
        fields: The names of the only fields to read. By default all.

    Raises:
        NotFoundError: There is no such file or group.
        InvalidInputError: It is not an HDF5 file, it holds no samples or several sets of them, or
            it lacks one of `fields`.
        CorruptError: It is damaged or cut off.
        UnavailableError: A writer holds it, or this user may not read it.

    Example:
        samples = tk.Samples("samples.h5", fields=["image", "label"])
        for batch in torch.utils.data.DataLoader(samples, batch_size=32):
            print(batch["image"].shape)
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        group: str = "/",
        allowed: Iterable[str | os.PathLike[str]] | None = None,
        fields: Iterable[str] | None = None,
    ) -> None:
        self._path = Path(path).expanduser().absolute()
        self._allowed = [self._path.resolve().parent] if allowed is None else list(allowed)
        self._tree: Tree | None = None
        self._arrays: dict[str, h5py.Dataset] = {}
        self._pid = os.getpid()
        self._version: FileVersion | None = None
        try:
            self._layout = (
                find_layout(self._open(), group)
                if fields is None
                else layout_with(self._open(), group, field_names(fields))
            )
        finally:
            self.close()
        if self._layout.left_out:
            logger.warning(
                "%s holds %d samples; these are left out: %s",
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
        tree = self._open()
        fields = self._layout.fields(tree, operator.index(index) % len(self))
        return {name: self._read(tree, path, place) for name, (path, place) in fields.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<Samples: {len(self):,} in {self._path}>"

    def close(self) -> None:
        """Release the file. The next read opens it again."""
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
        # An HDF5 handle neither survives a fork nor notices that its file was written again. So
        # each DataLoader worker opens its own, and a file that changed is opened again.
        version = version_of(self._path)
        if self._pid != os.getpid() or (self._version and self._version.was_overwritten(version)):
            self.close()
        if self._tree is None:
            self._pid, self._version = os.getpid(), version
            self._tree = Tree(self._path, self._allowed)
        return self._tree

    def _read(self, tree: Tree, path: str, place: tuple[int, ...]) -> Any:
        with as_corrupt(f"{path} in {self._path.name}"):
            dataset = self._arrays.get(path)
            if dataset is None:
                dataset = _checked(tree, path)
                if self._layout.parallel:
                    self._arrays[path] = dataset
            return batchable(plain_array(dataset[place]))


def _checked(tree: Tree, path: str) -> h5py.Dataset:
    dataset = tree.find(path)
    if not isinstance(dataset, h5py.Dataset):
        raise InvalidInputError(f"{path} is no longer a dataset. Open the file again.")
    if warning := check_sources(tree, dataset):
        warnings.warn(warning, stacklevel=2)
    check_filters(dataset)
    return dataset
