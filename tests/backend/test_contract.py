"""What `Backend` promises, checked on the local one and on one that asks a real server."""

import inspect
import threading
from dataclasses import fields, replace

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.http.connection import Connection, not_offered
from tensorkeep.backend.interface import Backend, StartRequest
from tensorkeep.catalog import versions
from tensorkeep.catalog.database import Database
from tensorkeep.metrics.chunks import POINT, Chunk
from tensorkeep.refs import Target
from tensorkeep.retention.planner import fingerprint
from tensorkeep.settings import client_actor, this_actor
from tensorkeep.store.layout import new_id
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import Wanted
from tensorkeep.weights.save.capture import capture
from tensorkeep.weights.save.staging_buffer import streamed
from tests.faults.processes import Child, preceded
from tests.support import repo_of

TOPICS = {each.name: each.type for each in fields(Backend) if each.type is not str}
CALLS = [(topic, name) for topic, kind in TOPICS.items() for name in vars(kind) if name[0] != "_"]


@pytest.fixture(params=["local", "http"])
def backend(request, server):
    return backend_of(
        server.registry if request.param == "local" else server.client(scope="manage")
    )


@pytest.fixture
def target(project):
    return Target(project, "r")


def request_for(target, **options):
    usual = dict.fromkeys(["numbered", "config", "keep", "signature", "mlflow_run"])
    usual |= {"token": new_id(), "resume": False, "environment": {"host": "h"}}
    return StartRequest(target=target, **usual | options)


def draft(value):
    return streamed(capture({"w": torch.full([300], value, dtype=torch.uint8)}))


def trained(backend, target, steps, **options):
    run = backend.runs.start(request_for(target, **options))
    saved = [backend.bytes.save(run, draft(step), run.label(step, {}), None) for step in steps]
    backend.runs.end(run, "finished")
    return saved


def steps(backend, target):
    return [each.step for each in backend.checkpoints.find(target)]


def test_each_call_is_there_as_the_interface_spells_it_or_is_refused(backend):
    for topic, name in CALLS:
        call = getattr(getattr(backend, topic), name)
        if inspect.unwrap(call.__func__) is not_offered:
            assert not backend.admin.permissions().direct
            with pytest.raises(tk.InvalidInputError, match="connect directly"):
                call()
        else:
            promised = inspect.signature(getattr(TOPICS[topic], name)).parameters
            assert list(inspect.signature(call).parameters) == list(promised)[1:], (topic, name)


def test_no_topic_works_on_the_main_thread(backend, target, monkeypatch):
    (saved,), threads = trained(backend, target, [1]), []
    for owner, name in (Database, "_transaction"), (Connection, "_once"):
        noted = preceded(
            lambda _: threads.append(threading.current_thread()), name, vars(owner)[name]
        )
        monkeypatch.setattr(owner, name, noted)
    blob = backend.bytes.manifest(saved).blobs[0]
    backend.bytes.read(saved, [Wanted(blob.id, 0, memoryview(bytearray(blob.size)))])
    backend.runs.find(target)
    backend.checkpoints.get(saved.ref)
    backend.holds.renew("none")
    backend.retention.trash(target)
    backend.upkeep.status()
    assert len(threads) >= 6
    assert threading.main_thread() not in threads


def test_a_start_can_be_repeated_and_a_later_one_takes_the_run(backend, target):
    request = request_for(target, config={"lr": 0.1})
    first = backend.runs.start(request)
    assert backend.runs.start(request).id == first.id
    later = backend.runs.start(request_for(target, resume=True))
    assert [each.config for each in backend.runs.attempts(target)] == [{"lr": 0.1}] * 2
    assert backend.runs.knows(first)
    assert not backend.runs.knows(replace(first, token=new_id()))
    with pytest.raises(tk.ConflictError, match="resumed elsewhere"):
        backend.runs.check_owner(first)
    with pytest.raises(tk.ConflictError, match="resumed elsewhere"):
        backend.bytes.save(first, draft(1), first.label(1, {}), None)
    backend.runs.end(first, "failed")
    assert backend.runs.find(target)[0].status == "running"
    backend.runs.end(later, "finished")
    assert backend.runs.find(target)[0].status == "finished"


def test_a_numbered_name_avoids_those_that_the_caller_has_taken(backend, target):
    request = request_for(target, numbered=frozenset({"r_1", "r_3"}))
    names = [backend.runs.start(replace(request, token=new_id())).target.run for _ in range(2)]
    assert names == ["r_2", "r_4"]


def test_a_chunk_grows_and_a_new_segment_replaces_later_points(backend, target):
    def log(segment, *points):
        packed = b"".join(POINT.pack(step, value, 0) for step, value in points)
        backend.runs.log(run, [Chunk("loss", segment, 0, packed)], retry=False)

    run = backend.runs.start(request_for(target))
    log(run.segment, (1, 0.5))
    saved = backend.bytes.save(run, draft(1), run.label(1, {}), None)
    log(run.segment, (1, 0.5), (2, 0.4), (3, 0.3))
    log(backend.runs.begin_segment(run, saved), (2, 0.25))
    assert backend.runs.series(target, "loss", False).values.tolist() == [0.5, 0.25]
    assert backend.runs.series(target, "loss", True).values.tolist() == [0.4, 0.3]
    assert backend.runs.attempts(target)[0].restored_step == 1


def test_saved_bytes_are_read_back_and_the_policy_follows_a_save(backend, target):
    *_, saved = trained(backend, target, [1, 2, 3], keep=tk.Keep(last=1))
    assert steps(backend, target) == [3]
    (blob,), into = backend.bytes.manifest(saved).blobs, bytearray(300)
    backend.bytes.read(saved, [Wanted(blob.id, 0, memoryview(into))])
    assert into == b"\3" * 300
    assert [each.checkpoint.step for each in backend.retention.trash(target)][-1] == 2
    assert [e.action for e in backend.retention.audit(target, 9)] == ["policy", "remove", "remove"]


def test_a_share_counts_only_once_it_is_committed(backend, server, target):
    run = backend.runs.start(request_for(target))
    share = streamed(capture({"unlike any other": torch.tensor([*run.token.encode()])}))
    with (
        pytest.raises(ZeroDivisionError),
        backend.bytes.write_share(target.project, share.contents) as dropped,
    ):
        raise ZeroDivisionError
    assert [repo_of(server.registry).store.size(pack.name) for pack in dropped.packs] == [None]
    with backend.bytes.write_share(target.project, share.contents) as written:
        assert steps(backend, target) == []
        parts = share.tree, share.tensors, written.blobs
        backend.bytes.commit(run, Manifest(written.job, 1.0, run.label(7, {}), *parts), [written])
    assert steps(backend, target) == [7]


def test_an_import_has_its_run_alone_and_is_ordered_by_step(backend, target):
    hold = new_id()
    run = backend.runs.start_import(hold, target, {"lr": 1}, 1e9)
    with pytest.raises(tk.ConflictError, match="Another import"):
        backend.runs.start_import(new_id(), target, {}, 1e9)
    for step in (5, 2):
        label = replace(
            run.label(step, {}), origin={"path": f"{step}.pt", "group": "", "digests": []}
        )
        backend.bytes.save(run, draft(step), label, 1e9)
    backend.holds.release(hold)
    assert backend.runs.start_import(new_id(), target, {}, 1e9).config == {"lr": 1}
    assert (steps(backend, target), backend.runs.find(target)[0].status) == ([2, 5], "finished")
    origins = {c.step: origin["path"] for c, origin in backend.checkpoints.imported(target)["r"]}
    assert origins == {2: "2.pt", 5: "5.pt"}


def test_a_lease_protects_until_it_is_released(backend, target):
    (saved,), hold = trained(backend, target, [1]), new_id()
    assert backend.holds.lease(hold, str(target), "me") == saved
    assert backend.holds.renew(hold)
    with pytest.raises(tk.ConflictError, match="leased by me"):
        backend.retention.remove(saved.ref)
    backend.holds.release(hold)
    assert not backend.holds.renew(hold)
    assert backend.retention.remove(saved.ref).trashed
    assert not backend.retention.undelete(str(target)).trashed


def test_a_step_beyond_what_json_holds_exactly_comes_back(backend, target):
    run, step = backend.runs.start(request_for(target)), 2**62 + 1
    backend.bytes.save(run, draft(1), run.label(step, {}), None)
    assert (steps(backend, target), backend.runs.find(target)[0].last_step) == ([step], step)


def test_a_claim_that_is_given_up_prunes_nothing(backend, target):
    trained(backend, target, [1, 2])
    backend.retention.set_policy(target, tk.Keep(last=1))
    claimed, _ = backend.holds.claim(hold := new_id(), target, "eval")
    assert claimed.step == 1
    backend.holds.release(hold)
    assert steps(backend, target) == [1, 2]


def test_the_policy_follows_the_release_of_a_claim(backend, target):
    trained(backend, target, [1, 2, 3])
    backend.holds.watch(watcher := new_id(), target, "eval")
    backend.retention.set_policy(target, tk.Keep(last=1))
    claimed, finished = backend.holds.claim(hold := new_id(), target, "eval")
    assert (claimed.step, finished) == (1, False)
    assert backend.checkpoints.record(claimed.ref, {"acc": 0.5}, "eval").metrics == {"acc": 0.5}
    assert steps(backend, target) == [1, 2, 3]
    backend.holds.release(hold)
    assert steps(backend, target) == [2, 3]
    backend.holds.release(watcher)
    assert [each.checkpoint.step for each in backend.retention.explain(target).removed] == [2]


def test_the_audit_log_names_whoever_acts(backend, server, target):
    trained(backend, target, [1])
    direct = backend_of(server.registry)
    direct.acting_as(client_actor("robot")).retention.set_pinned(str(target), True)
    backend.retention.set_pinned(str(target), False)
    me = this_actor().name if backend is direct else f"token {direct.admin.tokens()[-1].name}"
    events = backend.retention.audit(target, 9)
    assert [(e.action, e.actor) for e in events] == [("pin", "robot"), ("unpin", me)]


def test_permissions_are_those_of_the_token(backend, server, project):
    direct = backend is backend_of(server.registry)
    assert backend.admin.permissions() == tk.Permissions("manage", None, direct)
    limited = server.client(scope="evaluate", project=project).permissions()
    assert limited == tk.Permissions("evaluate", project, direct=False)
    allowed = [limited.allows(scope) for scope in ("read", "evaluate", "train", "manage")]
    assert allowed == [True, True, False, False]


def test_a_policy_is_applied_only_as_previewed_and_that_can_be_repeated(backend, target):
    first, *_ = trained(backend, target, [1, 2, 3])
    retention, keep = backend.retention, tk.Keep(last=1)
    retention.set_pinned(first.ref, True)
    outdated = retention.preview_policy(target, keep)
    retention.set_pinned(first.ref, False)
    with pytest.raises(tk.PlanChangedError):
        retention.apply_policy(target, keep, fingerprint(outdated))
    assert (steps(backend, target), retention.policies(target)) == ([1, 2, 3], {})
    plan = retention.preview_policy(target, keep)
    assert retention.apply_policy(target, keep, fingerprint(plan)) == plan
    assert retention.apply_policy(target, keep, fingerprint(plan)).removed == []
    assert steps(backend, target) == [3]
    assert retention.policies(target) == {str(target): {"last": 1}}


def test_any_token_previews_a_policy_and_only_a_manager_applies_it(server, target):
    trained(backend_of(server.registry), target, [1, 2])
    project, keep = f"{target.project}/", tk.Keep(last=1)
    plan = server.client(scope="read", project=target.project).preview_policy(project, keep)
    assert [each.checkpoint.step for each in plan.removed] == [1]
    with pytest.raises(tk.InvalidInputError, match="--scope manage"):
        server.client(scope="train").apply_policy(str(target), keep, expected=plan)


def test_children_are_listed_as_far_as_the_token_reaches(backend, server, target):
    parent, childless = trained(backend, target, [1, 2])
    for project in (target.project, f"{target.project}-other"):
        run = backend.runs.start(request_for(Target(project, "child")))
        label = replace(run.label(5, {}), parents=(parent.ref,))
        kept, removed = (backend.bytes.save(run, draft(5), label, None) for _ in range(2))
        backend.retention.remove(removed.ref)
    near, far = backend.checkpoints.children(parent.ref)
    assert (str(near), far) == (f"{target.project}/child@5", kept)
    assert backend.checkpoints.children(childless.ref) == []
    assert server.client(project=target.project).children(parent) == [near]


def test_versions_are_listed_without_mlflow_which_a_refresh_needs(backend, server, target):
    (saved,), details = trained(backend, target, [1]), versions.Details(("live",), "ema", None, 9.0)
    with repo_of(server.registry).change() as tx:
        versions.confirm(tx, saved.id, {("net", "10"): details, ("net", "9"): versions.Details()})
    older, newer = backend.checkpoints.versions(target, False)
    assert (older.version, older.created) == (9, None)
    assert (newer.version, newer.aliases, newer.key, newer.checkpoint) == (
        10,
        ("live",),
        "ema",
        saved,
    )
    assert server.client(project="nobody").versions() == []
    with pytest.raises(tk.InvalidInputError, match="not mirrored"):
        backend.checkpoints.versions(target, True)


def lease_twice(registry, say):
    backend = backend_of(registry)
    backend.holds.lease("own", "default/r", "the process")
    backend.acting_as(client_actor("robot")).holds.lease("theirs", "default/r", "its client")


def test_a_clients_hold_outlives_the_process_that_took_it(registry):
    trained(backend_of(registry), Target("default", "r"), [1])
    with Child(registry, lease_twice) as child:
        child.wait()
    assert registry.explain("r").kept[0].reasons == ("no policy", "leased by its client")
