"""A client that does not follow the protocol is refused, and harms nothing."""

import struct
from dataclasses import replace

import pytest
from blake3 import blake3

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.http import wire
from tensorkeep.store import layout
from tests.server.serving import bearer
from tests.states import assert_same, fresh, saved
from tests.support import repo_of


def frame(data, named_as=None):
    return struct.pack("<32sQ", blake3(named_as or data).digest(), len(data)) + data


class Client:
    """Speaks to the routes by hand, with an open run and an open job in a project of its own."""

    def __init__(self, server, project):
        self.server, self.project = server, project
        self.headers = bearer(server.token("train", project))
        self.run = {"run": f"{project}/r", "attempt": layout.new_id()}
        self.post("runs", self.run).raise_for_status()
        self.job = self.post("jobs", {"project": project}).json()

    def post(self, route, body):
        return self.server.http.post(f"/v1/{route}", json=body, headers=self.headers)

    def send(self, content):
        query = {"project": self.project}
        return self.server.http.post(
            "/v1/packs", params=query, content=content, headers=self.headers
        )

    def sift(self, verb, blob):
        body = {"project": self.project, "job": self.job, "blobs": [blob]}
        return self.post(f"jobs/{verb}", body).json()

    def commit(self, manifest, packs=(), jobs=()):
        text = replace(manifest, id=self.job).to_bytes().decode()
        body = {"jobs": [self.job, *jobs], "packs": list(packs), "manifest": text}
        return self.post("checkpoints", self.run | body)


class Theirs:
    """Another project's checkpoint, of one blob."""

    def __init__(self, direct, project):
        self.state = {"w": fresh()}
        self.checkpoint = saved(direct, self.state, f"{project}-theirs/r")
        self.manifest = backend_of(direct).bytes.manifest(self.checkpoint)
        self.blob, self.data = self.manifest.blobs[0].id, self.state["w"].numpy().tobytes()


@pytest.fixture
def client(server, project):
    return Client(server, project)


@pytest.fixture
def theirs(direct, project):
    other = Theirs(direct, project)
    yield other
    assert_same(direct.load(other.checkpoint), other.state)
    assert direct.checkpoints(f"{project}-theirs/r") == [other.checkpoint]


def assert_refused(reply, status, words):
    assert (reply.status_code, words in reply.json()["message"]) == (status, True), reply.text


def test_what_is_sent_in_full_is_committed_once_and_to_the_tokens_own_run(client, theirs, direct):
    pack = client.send(frame(theirs.data)).json()
    replies = [client.commit(theirs.manifest, [pack]).json() for _ in range(2)]
    (mine,) = direct.checkpoints(client.run["run"])
    assert [each["id"] for each in replies] == [mine.id] * 2
    assert_same(direct.load(mine), theirs.state)
    assert backend_of(direct).bytes.manifest(mine).label.project == client.project


def test_wrong_bytes_under_a_blobs_name_are_not_stored(client, theirs, direct):
    before = dict(repo_of(direct).store.list("packs/"))
    wrong = frame(bytes(len(theirs.data)), named_as=theirs.data)
    assert_refused(client.send(frame(b"fine") + wrong), 409, "do not have that hash")
    assert_refused(client.send(frame(theirs.data)[:-1]), 400, "ends in the middle")
    assert_refused(client.send(frame(b"twice") * 2), 400, "only once")
    assert_refused(client.send(struct.pack("<32sQ", b"", 2**64 - 1)), 400, "ends in the middle")
    assert dict(repo_of(direct).store.list("packs/")) == before


def test_knowing_another_projects_blob_pack_or_job_grants_nothing(client, theirs, server, direct):
    assert client.sift("stored", theirs.blob) == client.sift("pin", theirs.blob) == []
    assert_refused(client.commit(theirs.manifest), 400, "neither sent nor pinned")

    other = Client(server, theirs.checkpoint.project + "2")
    for pack in layout.pack(theirs.checkpoint.id, 0), other.send(frame(theirs.data)).json():
        assert client.commit(theirs.manifest, [pack]).status_code == wire.EXPIRED
    assert client.commit(theirs.manifest, jobs=[other.job]).status_code == wire.EXPIRED
    client.post("jobs/withdraw", {"project": client.project, "jobs": [layout.job_of(pack)]})
    assert other.commit(theirs.manifest, [pack]).is_success
    assert direct.checkpoints(client.run["run"]) == []


def test_a_commit_of_what_was_never_sent_is_refused(client, theirs, direct):
    manifest, sent = theirs.manifest, client.send(frame(b"something else")).json()
    assert_refused(client.commit(manifest, [sent]), 400, "neither sent nor pinned")
    assert_refused(client.commit(manifest, [layout.pack(client.job, 1)]), 409, "cannot find")
    assert_refused(client.commit(manifest, ["../catalog.db"]), 400, "Name each pack")
    posing = replace(
        manifest, blobs=[manifest.blobs[0]._replace(id=blake3(b"something else").hexdigest())]
    )
    assert_refused(client.commit(posing, [sent]), 400, "neither sent nor pinned")
    assert direct.checkpoints(client.run["run"]) == []


@pytest.mark.parametrize(
    "change",
    [
        {"step": 2**63},
        {"step": "1"},
        {"metrics": {"a": "b"}},
        {"config": [1]},
        {"origin": {"a": 1}},
        {"file": 3},
    ],
    ids=str,
)
def test_a_manifest_that_readers_could_not_use_is_refused(client, theirs, direct, change):
    manifest = replace(theirs.manifest, label=replace(theirs.manifest.label, **change))
    assert client.commit(manifest, [client.send(frame(theirs.data)).json()]).status_code == 400
    assert direct.checkpoints(client.run["run"]) == []


def test_an_attempt_writes_only_to_its_own_run(client, server, direct, project):
    other = Client(server, f"{project}-other")
    stolen = client.run | {"attempt": other.run["attempt"]}
    assert client.post("runs/end", stolen | {"status": "failed"}).status_code == 404
    assert client.post("runs", stolen).status_code == 404
    assert direct.run(other.run["run"]).status == "running"


def test_only_a_trainer_may_send_a_large_body(server, project):
    reply = server.http.post(
        "/v1/packs", params={"project": project}, content=bytes(wire.MAX_BODY + 1)
    )
    assert reply.status_code in (403, 413)
    with pytest.raises(tk.NotFoundError):
        server.registry.run(f"{project}/r")
