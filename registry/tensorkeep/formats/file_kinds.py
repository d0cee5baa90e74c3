"""Tell what a file is from its first bytes, whatever its suffix."""

import re
import zipfile
from pathlib import Path
from typing import Literal

from tensorkeep.formats.budget import UnreadableError
from tensorkeep.formats.torch_save import LEGACY_MAGIC, ZIP_MAGIC, pickle_entry

_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    b"/annex/objects": "is a git-annex pointer; fetch the file with `git annex get`",
    b"<": "is an HTML or XML page, probably from a failed download; download it again",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"\x89HDF": "is an HDF5 file, not a PyTorch checkpoint",
    b"\x93NUMPY": "is a NumPy array, not a checkpoint",
    b"\x80": "is a plain pickle, not a torch.save file",
}


def kind_of(path: Path) -> Literal["torch", "safetensors"]:
    """The file's format. For any other file, the error says what it is."""
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise UnreadableError("is empty (0 bytes); its writer was probably interrupted")
    magic = (LEGACY_MAGIC.to_bytes(10, "little"), str(LEGACY_MAGIC).encode())
    if head.startswith(ZIP_MAGIC) or any(form in head[:32] for form in magic):
        return "torch"
    if re.match(rb'\0{4}\{\s*["}]', head[4:]):
        return "safetensors"
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for prefix, reason in _IMPOSTORS.items():
        if start.startswith(prefix):
            raise UnreadableError(reason)
    if head[257:262] == b"ustar":
        raise UnreadableError("is a tar archive; unpack it first")
    raise UnreadableError("is neither a torch.save file nor a safetensors file")


def looks_like_checkpoint(path: Path) -> bool:
    """Whether a file whose suffix says nothing begins as a checkpoint does."""
    try:
        kind_of(path)
        with path.open("rb") as file:
            head = file.read(512)
        if not head.startswith(ZIP_MAGIC) or b"/data.pkl" in head:
            return True
        with zipfile.ZipFile(path) as archive:
            return pickle_entry(archive) is not None
    except (UnreadableError, OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False
