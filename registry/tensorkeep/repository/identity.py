"""What a store says about itself: whose it is, and how far it has followed the catalog."""

import json
from pathlib import Path
from typing import NamedTuple

from tensorkeep.errors import CorruptError
from tensorkeep.settings import FORMAT
from tensorkeep.store import layout
from tensorkeep.store.base import MissingFileError, Store
from tensorkeep.store.manifest import newer_format


class Identity(NamedTuple):
    registry: str
    folder: Path | None = None
    """The folder registry that writes to it, if the store lies outside that folder."""
    format: int = FORMAT


def identity(store: Store) -> Identity | None:
    """Read the store's `tensorkeep.json`; None if it has none yet."""
    try:
        fields = json.loads(store.get(layout.IDENTITY))
        if fields["format"] > FORMAT:
            raise newer_format(f"The store {store.url}", fields["format"])
        folder = Path(fields["folder"]) if "folder" in fields else None
        return Identity(str(fields["registry"]), folder, fields["format"])
    except MissingFileError:
        return None
    except (KeyError, TypeError, ValueError):
        raise CorruptError(
            f"{layout.IDENTITY} in {store.url} is damaged. `tensorkeep rebuild` writes it again."
        ) from None


def claim(store: Store, owner: Identity) -> None:
    """Write the store's `tensorkeep.json`."""
    folder = {"folder": str(owner.folder)} if owner.folder else {}
    fields = {"format": FORMAT, "registry": owner.registry, **folder}
    store.put(layout.IDENTITY, json.dumps(fields).encode())


def heads(store: Store) -> list[int]:
    """The store's heads, in order. The last is the newest generation that the store has seen."""
    found = (layout.generation_of(name) for name, _ in store.list(layout.HEADS))
    return sorted(generation for generation in found if generation is not None)
