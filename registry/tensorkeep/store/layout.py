"""The names of the store's files.

A job's files start with its id, so the catalog knows whose they are before they exist.
"""

import re
import secrets
from typing import NamedTuple

IDENTITY = "tensorkeep.json"
HEADS = "heads/"
MARKS = "marks/"
PACKS = "packs/"
MANIFESTS = "manifests/"
TOMBSTONES = "tombstones/"


class Mark(NamedTuple):
    """A file whose name records one change to a checkpoint or a run, for `rebuild`."""

    checkpoint: str
    generation: int
    event: str

    @property
    def name(self) -> str:
        return f"{MARKS}{self.checkpoint[0]}/{self.checkpoint}.{self.generation}.{self.event}"


def new_id() -> str:
    return secrets.token_hex(10)


def pack(job: str, number: int) -> str:
    return f"{PACKS}{job[0]}/{job}-{number}.pack"


def is_pack(name: str) -> bool:
    return bool(re.fullmatch(r"packs/(.)/(?=\1)[0-9a-f]{20}-[0-9]+\.pack", name))


def manifest(job: str) -> str:
    return f"{MANIFESTS}{job[0]}/{job}.json"


def folders_of(job: str) -> tuple[str, str]:
    return f"{PACKS}{job[0]}/", f"{MANIFESTS}{job[0]}/"


def job_of(name: str) -> str | None:
    found = re.match(r"(?:packs|manifests)/./([0-9a-f]{20})[-.]", name)
    return found[1] if found else None


def head(generation: int) -> str:
    return f"{HEADS}{generation}"


def generation_of(name: str) -> int | None:
    found = re.fullmatch(r"heads/(\d+)", name)
    return int(found[1]) if found else None


def parse_mark(name: str) -> Mark | None:
    found = re.fullmatch(r"marks/./([0-9a-f]{20})\.(\d+)\.([a-z]+(?:-\d+)?)", name)
    return Mark(found[1], int(found[2]), found[3]) if found else None
