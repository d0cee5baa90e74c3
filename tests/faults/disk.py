"""Looking at a registry's files, damaging them, and backing up its catalog."""

import shutil
from functools import partial
from pathlib import Path

import sqlalchemy as sa

import tensorkeep as tk
from tensorkeep.catalog import blobs, tables
from tensorkeep.settings import is_server
from tensorkeep.store import layout
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import read_index
from tests.faults.states import assert_whole
from tests.support import repo_of


def root(registry):
    return Path(repo_of(registry).location.find_store(None).url)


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
    found = repo_of(registry).query(lambda tx: blobs.find(tx, ids))
    return {
        name: found.get(each) for name, each in zip(("frozen", "head", "moment"), ids, strict=True)
    }


def flip(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def damage(registry, blob):
    flip(root(registry) / blob.pack, blob.offset + blob.stored // 2)


def opener(registry):
    """A function that opens it again, in any process."""
    if is_server(registry._url):
        return partial(tk.Registry, registry._url)
    store = repo_of(registry).location.find_store(None).url
    return partial(tk.Registry, registry._url, store=store, mlflow=False)


def reopened(registry):
    """A handle that remembers nothing."""
    return opener(registry)()


def names(registry, folder=""):
    """The files of a store of either kind."""
    return sorted(name for name, _ in repo_of(registry).store.list(folder))


def everything(registry):
    return [each for run in registry.runs() for each in registry.checkpoints(run)]


def picture(registry):
    """By name, what a rebuild must keep of each run; of one in the trash, only its contents."""
    trash = [item.checkpoint for item in registry.trash()]

    def trashed(run):
        return sorted(c.id for c in trash if (c.project, c.run) == (run.project, run.name))

    found = {run.ref: ("removed", run.checkpoints, trashed(run)) for run in registry.trashed_runs()}
    for run in registry.runs():
        held = [each.id for each in (*registry.checkpoints(run), *registry.attachments(run))]
        found[run.ref] = run.tags, run.note, held, trashed(run)
    return found


def assert_all_whole(registry):
    found = everything(registry)
    for checkpoint in found:
        assert_whole(registry, checkpoint)
    return found


def assert_gc_leaves_no_debris(registry):
    """Afterwards the store has one copy of what the checkpoints need, and nothing else."""
    assert registry.gc(empty_trash=True).unknown == []
    found, store = everything(registry), repo_of(registry).store
    found += [registry.get(each.ref) for each in registry.attachments()]
    assert names(registry, "manifests/") == sorted(layout.manifest(each.id) for each in found)
    held = [blob for name in names(registry, "packs/") for blob in read_index(store, name).blobs]
    needed = {
        blob.id
        for each in found
        for blob in Manifest.from_bytes(store.get(layout.manifest(each.id)), each.id).blobs
        if not (blob.optimizer and each.slimmed)
    }
    needed |= {blob.base for blob in held if blob.base and blob.id in needed}
    assert sorted(blob.id for blob in held) == sorted(needed)
    assert marked(registry, lambda event: event not in ("freed", "run")) == {c.id for c in found}
    marks = [layout.parse_mark(name) for name in names(registry, "marks/")]
    records = sorted(mark.checkpoint for mark in marks if mark.event == "run")
    assert records == sorted({run.id for run in registry.runs()}.intersection(records))


def marked(registry, wanted=lambda event: event.startswith("saved")):
    """The ids of the checkpoints that have such a mark in the store."""
    marks = map(layout.parse_mark, names(registry, "marks/"))
    return {mark.checkpoint for mark in marks if wanted(mark.event)}


class Backup:
    """The catalog's rows as they are now; and the store's files, if given a folder for them."""

    def __init__(self, registry, folder=None):
        self._database, self._store = repo_of(registry).database, root(registry)
        store = repo_of(registry).location.find_store(None)
        self._s3 = store if store.remote else None
        if folder and self._s3:
            self._objects = {name: store.get(name) for name in names(registry)}
        elif folder:
            self._copy = shutil.copytree(self._store, folder)
        with self._database.read() as tx:
            self._rows = {
                table: [
                    dict(zip(table.c.keys(), row, strict=True)) for row in tx.rows(sa.select(table))
                ]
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
                if rows and not tx.sqlite and table.autoincrement_column is not None:
                    # A catalog that was made anew since the backup counts its ids from 1.
                    column = table.autoincrement_column
                    serial = sa.func.pg_get_serial_sequence(table.name, column.name)
                    tx.scalar(sa.select(sa.func.setval(serial, sa.func.max(column))))

    def restore_store(self):
        if self._s3:
            present = {name for name, _ in self._s3.list("")}
            for name in present - self._objects.keys():
                self._s3.delete(name)
            for name in self._objects.keys() - present:
                self._s3.put(name, self._objects[name])
        else:
            shutil.rmtree(self._store)
            shutil.copytree(self._copy, self._store)

    def restore(self):
        self.restore_catalog()
        self.restore_store()


def lose_catalog(registry):
    """Returns a new handle."""
    fresh, database = reopened(registry), repo_of(registry).database
    if database.path:
        database.path.unlink()
    else:
        with database.write() as tx:
            tables.metadata.drop_all(tx.connection)
            tx.execute(sa.text(f"DROP TABLE {tables.VERSION_TABLE}"))
    return fresh
