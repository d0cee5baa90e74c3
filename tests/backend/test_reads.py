"""A `Registry`'s reads, leases and results, run on a direct connection and over HTTP."""

import math
from dataclasses import asdict, make_dataclass
from datetime import date
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.evaluate.watcher import Scored, results, watching
from tensorkeep.refs import parse_run
from tests.states import assert_same, flip_a_bit, packs, saved

RUN = "vision é/net #1?&%2F+"
CONFIG = {
    "lr": math.inf,
    "size": (3, 4),
    "by_class": {1: "cat"},
    "$typed": {"t": "x"},
    "data": Path("/data"),
    "day": date(2024, 2, 29),
    "seed": 2**70,
    "api_key": "hunter2",
}
LOSSES = [0.9, math.nan, 0.2, math.inf, 0.4]


def spelled(value):
    """Every field, which a record's repr leaves out; as text, so that NaN equals NaN."""
    return repr(asdict(make_dataclass("Whole", ["value"])(value)))


def network(step):
    torch.manual_seed(step)
    return nn.Sequential(nn.Linear(1100, 1000), nn.BatchNorm1d(1000))


def state(step):
    return {"model": nn.DataParallel(network(step)).state_dict(), "epoch": (step, b"\xff")}


@pytest.fixture(scope="module")
def trained(server, tmp_path_factory):
    samples = tmp_path_factory.mktemp("samples") / "batch.h5"
    with h5py.File(samples, "w") as file:
        file["image"] = np.arange(12).reshape(3, 2, 2)
    keep = tk.Keep(last=2, best="loss:min")
    with server.registry.start_run(RUN, config=CONFIG) as run:
        for step, loss in enumerate(LOSSES):
            run.save(state(step), step=step, metrics={"loss": loss})
        run.attach_samples(samples, step=4)
    server.registry.set_policy(RUN, keep)
    server.registry.prune(RUN)
    return samples


@pytest.fixture(params=["direct", "http"])
def reader(request, server, trained):
    return server.registry if request.param == "direct" else server.client()


def test_runs_keep_their_configs_types_and_hide_secrets(reader):
    (run,) = reader.runs("vision é")
    assert (run.ref, run.status, run.checkpoints, run.lowest) == (RUN, "finished", 3, {"loss": 0.2})
    assert_same(run.config, CONFIG | {"api_key": "***"})
    assert_same(reader.attempts(RUN)[0].config, run.config)
    assert reader.config(RUN).size == (3, 4)


def test_references_resolve(reader):
    assert [c.step for c in reader.checkpoints(RUN)] == [2, 3, 4]
    assert [reader.get(f"{RUN}{end}").step for end in ("", "@best", "@3")] == [4, 2, 3]
    assert reader.get(f"{RUN}@3").metrics == {"loss": math.inf}
    assert math.isnan(reader.trash(RUN)[1].checkpoint.metrics["loss"])


def test_history_keeps_nan_and_infinity(reader):
    assert_same([point.value for point in reader.history(RUN, "loss")], LOSSES)
    assert reader.history(RUN, "loss", abandoned=True) == []


def test_the_state_and_the_weights_come_back_bit_for_bit(reader, tmp_path):
    assert_same(reader.load(f"{RUN}@3"), state(3))
    assert_same(reader.weights(f"{RUN}@best"), network(2).state_dict())
    half = reader.weights(RUN, dtype="bfloat16")["0.weight"]
    assert_same(half, network(4)[0].weight.detach().bfloat16())
    model = network(99)
    assert reader.load_into(model, RUN) == ([], [])
    assert_same(model.state_dict(), network(4).state_dict())
    exported = load_file(reader.export(RUN, tmp_path / "model.safetensors"))
    assert_same(exported["0.weight"], model[0].weight.detach())


def test_tensors_are_listed_summarized_and_compared(reader):
    before, after = network(3)[0].weight.detach(), network(4)[0].weight.detach()
    assert reader.tensors(RUN)[0].shape == (1000, 1100)
    assert reader.tensor_summary(RUN, "0.weight").max == after.max().item()
    moved = {each.name: each for each in reader.diff(f"{RUN}@3", RUN).tensors}
    assert moved["0.weight"].distance == pytest.approx((after - before).norm().item(), rel=1e-4)


def test_attached_samples_are_fetched(reader, trained):
    (attachment,) = reader.attachments(RUN)
    assert reader.attachment_path(attachment).read_bytes() == trained.read_bytes()


@pytest.mark.parametrize(
    "call",
    ["attempts", "checkpoints", "attachments", "policies", "explain", "trash", "audit", "run"],
)
def test_each_listing_equals_the_direct_one(server, trained, call):
    over_http = getattr(server.client(), call)(RUN)
    assert over_http
    assert repr(over_http) == repr(getattr(server.registry, call)(RUN))
    assert spelled(over_http) == spelled(getattr(server.registry, call)(RUN))


def test_usage_and_status_equal_the_direct_ones(server, trained):
    client, direct = server.client(), server.registry
    assert (client.usage(), client.status()) == (direct.usage(), direct.status())


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda r: r.get("vision é/net #2?&%2F+"), tk.NotFoundError, "Did you mean"),
        (lambda r: r.weights(f"{RUN}@7"), tk.NotFoundError, "The nearest is 4"),
        (lambda r: r.load(f"{RUN}@0"), tk.NotFoundError, "It is in the trash"),
        (lambda r: r.get(f"{RUN}@best:acc:max"), tk.NotFoundError, "Metrics seen: loss"),
        (lambda r: r.get(f"{RUN}@newest"), tk.InvalidInputError, "is not a reference"),
        (lambda r: r.get(""), tk.InvalidInputError, "needs a name"),
        (lambda r: r.get("a\0b"), tk.InvalidInputError, "cannot name a run"),
        (lambda r: r.checkpoints("nobody"), tk.NotFoundError, "No run default/nobody"),
        (lambda r: r.weights(RUN, key="ema"), tk.NotFoundError, "no state dict under"),
        (lambda r: r.load_into(nn.Linear(1, 1), RUN), tk.MismatchError, "0.weight"),
        (lambda r: r.record(RUN, {"": 1}), tk.InvalidInputError, "metric's name"),
    ],
)
def test_errors_are_the_same(server, trained, call, kind, words):
    with pytest.raises(kind, match=words) as directly:
        call(server.registry)
    with pytest.raises(kind) as over_http:
        call(server.client())
    assert str(over_http.value) == str(directly.value)


def test_damage_is_reported_as_damage(reader, direct, project):
    before = set(packs(direct))
    saved(direct, {"w": torch.randn(50_000, generator=seeded(project))}, f"{project}/r")
    (pack,) = set(packs(direct)) - before
    flip_a_bit(pack)
    with pytest.raises(tk.CorruptError, match=f"^{project}/r@0 is damaged: a block of packs/"):
        reader.weights(f"{project}/r")


def seeded(text):
    return torch.Generator().manual_seed(int(text[1:], 16))


def test_a_lease_keeps_a_checkpoint_only_while_it_lasts(reader, direct, project):
    run = f"{project}/r"
    saved(direct, {"w": torch.zeros(2)}, run, step=1)
    with reader.lease(run) as leased:
        saved(direct, {"w": torch.ones(2)}, run, step=2)
        assert direct.prune(run, keep=tk.Keep(last=1)).removed == []
    assert [d.checkpoint for d in direct.prune(run, keep=tk.Keep(last=1)).removed] == [leased]


def test_recorded_results_decide_the_best(reader, direct, project):
    run = f"{project}/r"
    first, second = (saved(direct, {"w": torch.zeros(2)}, run, step) for step in (1, 2))
    reader.record(first, {"mAP@0.5": torch.tensor(0.75)})
    assert_same(reader.record(second, {"mAP@0.5": math.nan}).metrics, {"mAP@0.5": math.nan})
    assert direct.get(f"{run}@best:mAP@0.5:max") == first
    assert [(e.name, e.metrics) for e in reader.evaluations(first)] == [
        ("record", {"mAP@0.5": 0.75})
    ]


def test_a_watcher_scores_each_checkpoint_and_the_policy_applies_after(reader, direct, project):
    run, backend = parse_run(f"{project}/r"), backend_of(reader)
    details = {"confusion": [[1, 0], [0, 1]], "worst": ({"loss": math.inf},)}

    def score(ref):
        metrics = {"twice": 2 * reader.weights(ref)["w"].item()}
        return Scored(backend.checkpoints.record(ref, metrics, "eval", details), metrics)

    training = direct.start_run(str(run), keep=tk.Keep(last=1))
    with watching(backend, run, "eval"):
        with training:
            for step in (1, 2, 3):
                training.save({"w": torch.tensor([step])}, step=step)
        scored = [each.metrics["twice"] for each in results(backend, run, "eval", score)]
    assert scored == [2, 4, 6]
    (last,) = direct.checkpoints(str(run))
    assert last.step == 3
    assert_same(reader.evaluations(last)[0].details, details)


@pytest.mark.parametrize("call", ["gc", "compact", "verify", "rebuild"])
def test_what_a_server_does_not_offer_says_to_connect_directly(server, call):
    with pytest.raises(tk.InvalidInputError, match="connect directly"):
        getattr(server.client(scope="manage"), call)()


def test_commands_print_the_same(server, trained, cli, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_TOKEN", f"{server.secret}\n")
    for command in (["runs"], ["ls", RUN], ["show", RUN], ["du"]):
        assert (
            cli(server.url, *command, "--json").json
            == cli(server.registry, *command, "--json").json
        )
