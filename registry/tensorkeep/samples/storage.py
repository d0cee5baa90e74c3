"""Where a dataset's bytes lie, and whether they may and can be read."""

from collections.abc import Iterator
from itertools import count
from os import fsdecode
from pathlib import Path

import h5py
from h5py import h5d, h5z

from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.samples.walk import Tree, folder_of

MAX_VIRTUAL_DEPTH = 8
# A file may give a filter any name, so the well-known ones are named by their id.
_FILTERS = {
    1: "gzip",
    305: "LZO",
    307: "bzip2",
    32000: "LZF",
    32001: "Blosc",
    32004: "LZ4",
    32008: "bitshuffle",
    32013: "ZFP",
    32015: "Zstandard",
    32026: "Blosc2",
}


def filters(dataset: h5py.Dataset) -> dict[int, str]:
    plist = dataset.id.get_create_plist()
    found = (plist.get_filter(i) for i in range(plist.get_nfilters()))
    return {
        code: _FILTERS.get(code) or name.decode(errors="replace") or "unnamed"
        for code, _, _, name in found
    }


def check_filters(dataset: h5py.Dataset) -> None:
    for code, name in filters(dataset).items():
        if not h5z.filter_avail(code):
            raise InvalidInputError(
                f"{dataset.name} needs the {name} filter (id {code}), which is not installed."
                " Run `pip install hdf5plugin`, which has the common ones, put its plugin in"
                " $HDF5_PLUGIN_PATH, or write the file with another compression."
            )


def check_sources(tree: Tree, dataset: h5py.Dataset) -> str | None:
    """Refuses bytes from outside the allowed folders; returns a warning if some are missing.

    Call it before asking for a shape: for that alone, HDF5 opens a virtual dataset's sources.
    """
    missing = list(dict.fromkeys(_missing_sources(tree, dataset, 0, set())))
    if not missing:
        return None
    names = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if missing[5:] else "")
    return (
        f"{dataset.name} is virtual, and these sources are missing: {names}."
        " Their part is absent or reads as the fill value, not as data."
    )


def _missing_sources(
    tree: Tree, dataset: h5py.Dataset, depth: int, checked: set[tuple[Path, str, str]]
) -> Iterator[str]:
    plist = dataset.id.get_create_plist()
    for i in range(plist.get_external_count()):
        name = fsdecode(plist.get_external(i)[0])
        path = folder_of(dataset) / name
        tree.permit(path, f"The external storage {name}")
        # In the source of a virtual dataset, HDF5 takes the name from the working directory.
        if depth:
            tree.permit(Path(name), f"The external storage {name}")
        if not path.is_file():
            raise NotFoundError(f"The external storage {name} is missing. Put it beside the file.")
    if plist.get_layout() != h5d.VIRTUAL:
        return
    if depth >= MAX_VIRTUAL_DEPTH:
        raise InvalidInputError(
            f"{dataset.name} is virtual, and its sources form a cycle or nest more than"
            f" {MAX_VIRTUAL_DEPTH} deep. Map it straight onto the real datasets."
        )
    for i in range(plist.get_virtual_count()):
        pattern = (plist.get_virtual_filename(i), plist.get_virtual_dsetname(i))
        key = (Path(dataset.file.filename), *pattern)
        if key in checked:
            continue
        numbered = any("%b" in part.replace("%%", "") for part in pattern)
        for number in count() if numbered else [0]:
            file, name = (_expand(part, number) for part in pattern)
            source = _source(tree, dataset, file, name)
            if source is None:
                if number == 0:
                    yield f"{file}:{name}"
                break
            check_filters(source)
            yield from _missing_sources(tree, source, depth + 1, checked)
        checked.add(key)


def _expand(pattern: str, number: int) -> str:
    """Fill in a virtual source's name, where `%b` is a block's number and `%%` is `%`."""
    return "%".join(part.replace("%b", str(number)) for part in pattern.split("%%"))


def _source(tree: Tree, dataset: h5py.Dataset, file: str, name: str) -> h5py.Dataset | None:
    holder = dataset.file
    if file != ".":
        # HDF5 opens the source itself, so search the places that it does, in the same order.
        given, parent = Path(file), Path(holder.filename)
        relative = Path(given.name) if given.is_absolute() else given
        places = [parent.parent / given, parent.parent / relative, relative]
        places.append(parent.resolve().parent / relative)
        path = next((place for place in places if place.exists()), None)
        if path is None:
            return None
        holder = tree.open(path, f"The virtual source {file}")
    try:
        source = tree.find(name, holder, external=False)
    except NotFoundError:
        return None
    return source if isinstance(source, h5py.Dataset) else None
