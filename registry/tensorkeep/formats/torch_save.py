"""Read what `torch.save` wrote, in the zip format or the legacy one."""

import io
import zipfile
from typing import IO, Any

import torch

from tensorkeep.formats.budget import MAX_GROWTH, SKIM_BYTES, Budget, UnreadableError
from tensorkeep.formats.pickle_parser import Name, parse
from tensorkeep.formats.pickled_tensors import PickledTensors, storage_dtype
from tensorkeep.formats.unpickle import to_plain

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CHUNK = 1 << 20


def load(file: IO[bytes], inert: set[str], *, skim: bool = False) -> Any:
    """The saved value as plain data. `skim` leaves all but tiny tensors unread, as meta tensors."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    is_zip = file.read(4) == ZIP_MAGIC
    file.seek(0)
    return (_load_zip if is_zip else _load_legacy)(file, size, inert, skim)


def pickle_entry(archive: zipfile.ZipFile) -> str | None:
    """The name of the archive's main pickle, or None if torch.save did not write it."""
    return next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)


def _load_zip(file: IO[bytes], size: int, inert: set[str], skim: bool) -> Any:
    archive = zipfile.ZipFile(file)
    entry = pickle_entry(archive)
    if entry is None:
        raise UnreadableError("is a zip archive, but not one from torch.save; unpack it first")
    folder, names = entry.removesuffix("data.pkl"), set(archive.namelist())
    if f"{folder}constants.pkl" in names:
        raise UnreadableError("is a TorchScript program; save its state_dict() and import that")
    budget = Budget(size, "contents")

    def opened(name: str, limit: int) -> IO[bytes]:
        info = archive.getinfo(folder + name)
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed in a way that torch does not read")
        stored = info.compress_type == zipfile.ZIP_STORED
        if info.file_size > (min(limit, size) if stored else limit):
            raise ValueError(f"{name} claims {info.file_size:,} bytes")
        budget.spend(info.file_size)
        if getattr(info, "CRC", None) == 0:
            del info.CRC  # torch can be told to write no checksums; zipfile then skips its test.
        return archive.open(info)

    def read(key: str, nbytes: int) -> torch.Tensor:
        if archive.getinfo(f"{folder}data/{key}").file_size != nbytes:
            raise ValueError(f"storage {key} does not hold the {nbytes:,} bytes claimed")
        with opened(f"data/{key}", nbytes) as source:
            return _read_storage(source, nbytes, skim)

    if f"{folder}byteorder" in names and opened("byteorder", 16).read(16) == b"big":
        raise UnreadableError("was saved on a big-endian machine; load and save it again here")
    limit = MAX_GROWTH * size
    data = opened("data.pkl", limit).read(limit)
    return to_plain(parse(io.BytesIO(data), len(data)), inert, PickledTensors(read, size))


def _load_legacy(file: IO[bytes], size: int, inert: set[str], skim: bool) -> Any:
    # Five pickles: magic number, version, system, the value, and the keys of the storages that
    # follow them, each after its length.
    if parse(file, size).root != LEGACY_MAGIC:
        raise ValueError("it does not begin as a torch.save file does")
    _, _, pickle, keys = (parse(file, size) for _ in range(4))
    widths = {}
    for reference in pickle.persistent:
        match reference.id:
            case ("storage", Name(kind), str(key) | int(key), *_):
                widths[str(key)] = storage_dtype(kind).itemsize

    extents = {}
    for key in keys.root:
        if not isinstance(key, str | int):
            raise TypeError("a storage has no proper name")
        header = file.read(8)
        nbytes = int.from_bytes(header, "little") * widths[str(key)]
        if len(header) < 8 or file.tell() + nbytes > size:
            raise EOFError("the file ends inside a tensor")
        extents[str(key)] = (file.tell(), nbytes)
        file.seek(nbytes, io.SEEK_CUR)

    def read(key: str, nbytes: int) -> torch.Tensor:
        offset, held = extents[key]
        if held != nbytes:
            raise ValueError(f"storage {key} does not hold the {nbytes:,} bytes claimed")
        file.seek(offset)
        return _read_storage(file, nbytes, skim)

    return to_plain(pickle, inert, PickledTensors(read, size))


def _read_storage(source: IO[bytes], nbytes: int, skim: bool) -> torch.Tensor:
    """The next bytes; when skimming, a placeholder on the meta device unless they are few."""
    if skim and nbytes > SKIM_BYTES:
        return torch.empty(nbytes, dtype=torch.uint8, device="meta")
    target = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    view = target.numpy().data
    for start in range(0, len(view), _CHUNK):
        wanted = min(_CHUNK, len(view) - start)
        chunk = source.read(wanted)
        if len(chunk) != wanted:
            raise EOFError("the file ends inside a tensor")
        view[start : start + wanted] = chunk
    return target
