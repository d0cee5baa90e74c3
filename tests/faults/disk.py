"""Looking at a registry's files, damaging them, and backing up its catalog."""

import shutil
from pathlib import Path

import sqlalchemy as sa

import tensorkeep as tk
from tensorkeep.catalog import blobs, tables
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import read_index
from tests.faults.states import assert_whole


def root(registry):
    return Path(registry._vault.find_store(None).url)


def files(registry, folder=""):
    return sorted(path for path in (root(registry) / folder).rglob("*") if path.is_file())


def stored(registry, folder="packs"):
    return sum(path.stat().st_size for path in files(registry, folder))


def manifest_file(registry, checkpoint):
    return next(root(registry).glob(f"manifests/*/{checkpoint.id}.json"))


def blobs_of(registry, checkpoint):
    """Where the frozen tensor, the head and the optimizer's tensor of a test state lie."""
    manifest = Manifest.from_bytes(manifest_file(registry, checkpoint).read_bytes(), checkpoint.id)
    ids = [manifest.blobs[tensor.pieces[0].blob].id for tensor in manifest.tensors]
    found = registry._vault.query(lambda tx: blobs.find(tx, ids))
    return {
        name: found.get(each) for name, each in zip(("frozen", "head", "moment"), ids, strict=True)
    }


def flip(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def damage(registry, blob):
    flip(root(registry) / blob.pack, blob.offset + blob.stored // 2)


def reopened(registry):
    """A handle that remembers nothing."""
    return tk.Registry(registry._url, store=root(registry), mlflow=False)


def everything(registry):
    return [each for run in registry.runs() for each in registry.checkpoints(run)]


def assert_all_whole(registry):
    found = everything(registry)
    for checkpoint in found:
        assert_whole(registry, checkpoint)
    return found


def assert_gc_leaves_no_debris(registry):
    """Afterwards the store has one copy of what the checkpoints need, and nothing else."""
    assert registry.gc(empty_trash=True).unknown == []
    found = everything(registry)
    manifests = sorted(manifest_file(registry, each) for each in found)
    assert files(registry, "manifests") == manifests
    held = [
        blob
        for path in files(registry, "packs")
        for blob in read_index(registry._vault.store, str(path.relative_to(root(registry)))).blobs
    ]
    needed = {
        blob.id
        for checkpoint, path in zip(sorted(found, key=lambda c: c.id), manifests, strict=True)
        for blob in Manifest.from_bytes(path.read_bytes(), checkpoint.id).blobs
        if not (blob.optimizer and checkpoint.slimmed)
    }
    needed |= {blob.base for blob in held if blob.base and blob.id in needed}
    assert sorted(blob.id for blob in held) == sorted(needed)
    marked = {path.name[:20] for path in files(registry, "marks") if path.suffix != ".freed"}
    assert marked == {each.id for each in found}


class Backup:
    """The catalog's rows as they are now; and the store's files, if given a folder for them."""

    def __init__(self, registry, folder=None):
        self._database, self._store = registry._vault.database, root(registry)
        self._copy = folder and shutil.copytree(self._store, folder)
        with self._database.read() as tx:
            self._rows = {
                table: [row._asdict() for row in tx.rows(sa.select(table))]
                for table in tables.metadata.sorted_tables
            }
        self._rows[tables.blobs].sort(key=lambda row: row["base"] is not None)

    def restore_catalog(self):
        with self._database.write() as tx:
            tx.execute(tables.blobs.update().values(base=None))
            for table in reversed(self._rows):
                tx.execute(table.delete())
            for table, rows in self._rows.items():
                tx.many(table.insert(), rows)

    def restore_store(self):
        shutil.rmtree(self._store)
        shutil.copytree(self._copy, self._store)

    def restore(self):
        self.restore_catalog()
        self.restore_store()


def lose_catalog(registry):
    """Returns a new handle."""
    fresh, database = reopened(registry), registry._vault.database
    if database.path:
        database.path.unlink()
    else:
        with database.write() as tx:
            tables.metadata.drop_all(tx.connection)
            tx.execute(sa.text(f"DROP TABLE {tables.VERSION_TABLE}"))
    return fresh
