"""What a token lets a copy do, and what a server takes from a copying client."""

from dataclasses import replace

import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.http import wire
from tensorkeep.catalog import runs
from tensorkeep.portable import ChunkName, PortableChunk, PortableResult
from tensorkeep.refs import Target
from tensorkeep.store.layout import new_id
from tensorkeep.store.manifest import Manifest
from tests.faults.states import noise, steps, train
from tests.server.serving import Server, bearer
from tests.states import saved
from tests.support import repo_of
from tests.transfer.copying import CONFIG


def test_a_train_token_copies_all_but_the_pins_and_says_so(registry, server, project):
    name = f"{project}/a"
    train(registry, name, [0, 1])
    registry.pin(f"{name}@0")
    with pytest.raises(tk.InvalidInputError, match="--scope train"):
        registry.copy(name, server.client(scope="read"))
    trainer = server.client(scope="train")
    for _ in range(2):
        with pytest.raises(tk.InvalidInputError, match=r"pins of .* were not copied"):
            registry.copy(name, trainer)
    assert [each.pinned for each in trainer.checkpoints(name)] == [False, False]
    pinned = backend_of(registry).copies.inventory(run := Target(project, "a")).checkpoints[0]
    with pytest.raises(tk.InvalidInputError, match="--scope manage"):
        backend_of(trainer).copies.receive_results(run, pinned)
    registry.copy(name, server.client(scope="manage"))
    assert trainer.get(f"{name}@0").pinned
    assert registry.copy(name, trainer).present == 2


def test_a_projects_token_copies_only_its_project(registry, other, server, project):
    for name in (f"{project}/a", f"{project}x/a"):
        train(registry, name, [0])
    bound = server.client(scope="manage", project=project)
    with pytest.raises(tk.InvalidInputError, match=f"reaches only the project {project}"):
        registry.copy(None, bound)
    assert server.registry.runs(f"{project}x") == []
    registry.copy(None, server.client(scope="train"))
    bound.copy(None, other)
    assert [run.project for run in other.runs()] == [project]

    copies, foreign = backend_of(bound).copies, Target(f"{project}x", "a")
    found = backend_of(registry).copies.inventory(foreign)
    manifest = backend_of(registry).bytes.manifest(registry.get(str(foreign)))
    with backend_of(bound).bytes.write_share(project, []) as nothing:
        for call, *arguments in [
            (copies.inventory, foreign),
            (copies.chunks, foreign, []),
            (copies.receive_chunks, foreign, []),
            (copies.receive_checkpoint, foreign, found.checkpoints[0], manifest, [nothing]),
            (copies.receive_results, foreign, found.checkpoints[0]),
            (copies.receive_policy, foreign.project, {"last": 1}),
            (copies.apply_policy, foreign, []),
            (copies.end_run, foreign, found.run),
        ]:
            with pytest.raises(tk.InvalidInputError, match="reaches only"):
                call(*arguments)


def test_secrets_reach_only_a_token_that_may_see_them(other, server, project):
    name = f"{project}/a"
    with server.registry.start_run(name, config=CONFIG):
        attempt = (
            repo_of(server.registry).query(lambda tx: runs.get(tx, Target(project, "a"))).owner
        )
        for hide in (False, True):
            headers = bearer(server.token("read", hide_secrets=hide))
            text = server.http.get(
                "/v1/copies/inventory", params={"run": name}, headers=headers
            ).text
            assert ("hunter2" in text, attempt in text, "0.1" in text) == (not hide, False, True)
    with pytest.raises(tk.InvalidInputError, match="hides the secrets"):
        server.client(scope="read", hide_secrets=True).copy(name, other)
    assert server.client(scope="read").copy(name, other).runs == 1
    assert other.copy(name, server.client(scope="train", hide_secrets=True)).runs == 1


def test_each_of_two_servers_gets_its_own_token(other, server, project, cli, tmp_path, monkeypatch):
    name = f"{project}/a"
    train(server.registry, name, [0])
    monkeypatch.setenv("TENSORKEEP_TOKEN", server.secret)
    with Server(other, tmp_path) as second:
        assert "$TENSORKEEP_TO_TOKEN" in cli(server.url, "copy", name, second.url).err
        monkeypatch.setenv("TENSORKEEP_TO_TOKEN", second.token("train"))
        assert cli(server.url, "copy", name, second.url, "--watch").code == 0
    assert steps(other, name) == [0]


@pytest.fixture
def copied(registry, server, project):
    """A client's backend, and the name, inventory and manifest of a run that it has copied."""
    run, client = Target(project, "a"), server.client(scope="train", project=project)
    checkpoint = saved(registry, {"w": noise(1)}, str(run))
    registry.copy(str(run), client)
    source = backend_of(registry)
    return backend_of(client), run, source.copies.inventory(run), source.bytes.manifest(checkpoint)


def test_malformed_records_are_refused_and_change_nothing(copied):
    backend, run, found, _ = copied
    copies, (checkpoint,), (attempt,) = backend.copies, found.checkpoints, found.run.attempts
    before, segment = copies.inventory(run), found.run.segments[0]
    for change in [
        {"status": "gone"},
        {"created": float("nan")},
        {"config": 3},
        {"attempts": []},
        {"attempts": [attempt, attempt]},
        {"attempts": [attempt, replace(attempt, key="\0")]},
        {"attempts": [replace(attempt, restored_step=2**70)]},
        {"segments": [replace(segment, rewound_to="x")]},
        {"policy": {"last": -1}},
    ]:
        with pytest.raises(tk.InvalidInputError):
            copies.receive_run(run, replace(found.run, **change), "here", False)
    result = PortableResult("r", 1.0, {"": 1.0}, {}, None)
    for change in [{"id": "../../x"}, {"rank": -1}, {"results": [result]}]:
        with pytest.raises(tk.InvalidInputError):
            copies.receive_results(run, replace(checkpoint, **change))
    for key, number, points in (segment.key, 0, 23), (segment.key, -1, 24), ("other", 0, 24):
        with pytest.raises(tk.InvalidInputError):
            copies.receive_chunks(run, [PortableChunk(ChunkName("m", key, number), bytes(points))])
    assert copies.inventory(run) == before


def test_a_copy_gets_no_blob_by_its_hash_and_no_id_that_is_taken(copied, server, project):
    backend, run, found, own = copied
    private = saved(server.registry, {"w": noise(2, 3, 4)}, f"{project}x/a")
    foreign = backend_of(server.registry).bytes.manifest(private)

    def commit(manifest: Manifest, **state):
        copy = replace(found.checkpoints[0], id=manifest.id, **state)
        with backend.bytes.write_share(project, []) as nothing:
            return backend.copies.receive_checkpoint(run, copy, manifest, [nothing])

    with pytest.raises(tk.InvalidInputError, match="neither sent nor pinned"):
        commit(replace(foreign, id=new_id()))
    empty = replace(own, tree=None, tensors=[], blobs=[])
    with backend.bytes.write_share(project, []) as unfinished:
        for taken in (private.id, unfinished.job):
            with pytest.raises(tk.ConflictError, match="names something else"):
                commit(replace(empty, id=taken))
    assert not commit(empty)
    assert backend.bytes.manifest(backend.checkpoints.get(str(run))) == own

    shed = [blob._replace(optimizer=True) for blob in foreign.blobs]
    forged = replace(foreign, id=new_id(), blobs=shed)
    assert commit(forged, slimmed=True)
    reply = server.http.get("/v1/weights", params={"ref": f"{run}@id:{forged.id}"})
    assert wire.decode(reply.json(), wire.Failure).error == "CorruptError"
    server.registry.remove(f"{run}@id:{forged.id}")
    assert server.registry.load(private)["w"].equal(noise(2, 3, 4))
