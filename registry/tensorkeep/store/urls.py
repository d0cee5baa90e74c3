"""From a store's URL to the store."""

from pathlib import Path

from tensorkeep.errors import InvalidInputError
from tensorkeep.installed import needed_for
from tensorkeep.store.base import Store
from tensorkeep.store.folder import FolderStore


def canonical(url: str) -> str:
    if url.startswith("s3://"):
        return url.rstrip("/")
    if "://" in url:
        raise InvalidInputError(
            f"A store is a folder or s3://bucket/prefix, not {url.split('://')[0]}://…."
        )
    return str(Path(url).expanduser().resolve())


def open_store(url: str) -> Store:
    if not url.startswith("s3://"):
        return FolderStore(Path(url))
    with needed_for("S3", "Install tensorkeep with its `s3` extra."):
        from tensorkeep.store.s3 import S3Store
    return S3Store(url)
