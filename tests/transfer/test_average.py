import enum
import math
import signal
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.local.bytes import LocalBytes
from tensorkeep.refs import Target
from tensorkeep.settings import cache_folder
from tensorkeep.store.draft import Content, Draft
from tensorkeep.store.manifest import Piece, Tensor
from tests.faults.processes import Child, die_at
from tests.states import assert_same, bits, flip_a_bit, fresh, packs
from tests.support import has

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
FLOATS += [torch.float8_e5m2, torch.complex64, torch.complex128]


def save_all(registry, states, name="r", **options):
    with registry.start_run(name, **options) as run:
        return [run.save(state, step=10 * n).result() for n, state in enumerate(states, start=1)]


def reference(tensors, weights):
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    total = sum(w * t.to(wide) for w, t in zip(weights, tensors, strict=True))
    return (total / sum(weights)).to(tensors[0].dtype)


def run_names(registry):
    return [run.name for run in registry.runs()]


def filled(value, **others):
    return {"w": torch.full([3], float(value)), **others}


@pytest.fixture
def read_bytes(monkeypatch):
    """The bytes that are read, by the checkpoint's id."""
    counts, read = Counter(), LocalBytes.read

    def counting(self, checkpoint, wanted):
        for each in wanted:
            counts[checkpoint.id] += len(each.into)
        read(self, checkpoint, wanted)

    monkeypatch.setattr(LocalBytes, "read", counting)
    return counts


@pytest.mark.parametrize("weights", [None, [0.1, 3, 0.7]])
def test_it_equals_the_float64_reference_bit_for_bit(registry, weights):
    def state():
        shapes = [(), (0, 3), (7,), (151, 149)]
        tensors = {
            f"{dtype}{shape}": torch.randn(
                shape, dtype=torch.complex128 if dtype.is_complex else torch.float64
            ).to(dtype)
            for dtype in FLOATS
            for shape in shapes
        }
        last = torch.randn(4, 5, 6, 7).contiguous(memory_format=torch.channels_last)
        return tensors | {"conv": last, "several batches": torch.randn(4_200_001).bfloat16()}

    torch.manual_seed(0)
    states = [state() for _ in range(3)]
    result = registry.weights(
        registry.average(save_all(registry, states), run="mean", weights=weights)
    )
    assert list(result) == list(states[0])
    for name, tensor in result.items():
        expected = reference([each[name] for each in states], weights or [1] * 3)
        if tensor.is_complex() and not has("torch", "2.6"):  # Its kernels round in two ways.
            torch.testing.assert_close(tensor, expected)
        else:
            assert_same(tensor, expected, name)
    assert result["conv"].is_contiguous(memory_format=torch.channels_last)


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


class Net(nn.Module):
    def __init__(self, value=0, phase=Phase.WARM):
        super().__init__()
        self.embed, self.head, self.norm = nn.Embedding(5, 4), nn.Linear(4, 5), nn.BatchNorm1d(4)
        self.head.weight = self.embed.weight
        self.module = nn.Linear(2, 2)
        self.register_buffer("mask", torch.zeros(2, dtype=torch.bool))
        self.extra = {"phase": phase, "seen": torch.full([value], float(value))}
        for name, tensor in self.state_dict().items():
            if name != "_extra_state":
                tensor.fill_(value)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_wrapped_models_average_with_bare_ones_and_the_rest_comes_from_the_last(registry, tmp_path):
    models = [Net(0).state_dict(), nn.DataParallel(Net(2)), nn.DataParallel(Net(7, Phase.COLD))]
    mean = registry.average(
        save_all(registry, [{"model": each, "epoch": 1} for each in models]), run="mean"
    )
    weights = registry.weights(mean)
    assert weights["head.weight"] is weights["embed.weight"]
    assert weights._metadata == Net().state_dict()._metadata
    loaded, restored, nested = Net(), Net(), Net()
    registry.load_into(loaded, mean)
    with registry.start_run("next") as run:
        run.restore(restored, mean)
        run.restore({"model": nested}, mean)
    for model in (loaded, restored, nested):
        assert model.head.weight.unique().tolist() == model.module.bias.unique().tolist() == [3]
        assert (model.norm.num_batches_tracked, model.mask.tolist()) == (7, [True, True])
        assert (model.extra["phase"], model.extra["seen"].tolist()) == (Phase.COLD, [7] * 7)
    exported = torch.load(registry.export(mean, tmp_path / "mean.pt"))
    assert list(exported) == ["model"]


def test_weights_that_only_some_inputs_tie_are_averaged_apart(registry):
    tied = torch.full([3], 2.0)
    states = [{"a": torch.zeros(3), "b": torch.full([3], 4.0)}, {"a": tied, "b": tied}]
    result = registry.weights(registry.average(save_all(registry, states), run="mean"))
    assert (result["a"].tolist(), result["b"].tolist()) == ([1] * 3, [3] * 3)


@pytest.mark.parametrize("key", ["ema", "nets/1"])
def test_the_result_loads_with_the_key_and_without(registry, key):
    states = [{"model": filled(0), "ema": filled(n), "nets": [0, filled(n)]} for n in (1, 2)]
    mean = registry.average(save_all(registry, states), run="mean", key=key)
    for again in (key, None):
        assert registry.weights(mean, key=again)["w"].tolist() == [1.5] * 3


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ((torch.float32, torch.bfloat16), torch.float32),
        ((torch.float16, torch.bfloat16), torch.float32),
        ((torch.float64, torch.float8_e5m2), torch.float64),
    ],
)
def test_mixed_precisions_give_a_dtype_that_holds_each(registry, dtypes, expected):
    states = [{"w": torch.full([9000], 1.0 + n).to(dtype)} for n, dtype in enumerate(dtypes)]
    mean = registry.average(save_all(registry, states), run="mean")
    assert_same(registry.weights(mean)["w"], torch.full([9000], 1.5, dtype=expected))


def test_an_input_of_weight_zero_is_not_read(registry, read_bytes):
    inputs = save_all(registry, [filled(1), filled(2), filled(-math.inf)])
    mean = registry.average(
        inputs, run="mean", weights=torch.tensor([1e308, 1e308, 0], dtype=float)
    )
    assert inputs[2].id not in read_bytes
    assert registry.weights(mean)["w"].tolist() == [1.5] * 3


def test_frozen_tensors_keep_their_bits_and_each_other_byte_is_read_once(registry, read_bytes):
    small = torch.tensor([-0.0, 0.1, 0.7, math.nan, -math.inf], dtype=torch.float64)
    frozen = {"large": fresh(500_000).double(), "small": small}
    states = [frozen | {"bias": fresh(5).double(), "w": fresh(2_500_000)} for _ in range(3)]
    inputs = save_all(registry, states)
    before = sum(path.stat().st_size for path in packs(registry))
    mean = registry.average(inputs, run="mean")
    assert all(0 <= read_bytes[each.id] - 10_000_000 < 200 for each in inputs)
    assert 0 < sum(path.stat().st_size for path in packs(registry)) - before - 10_000_000 < 10_000
    result = registry.weights(mean)
    assert all(bits(result[name]) == bits(tensor) for name, tensor in frozen.items())


def test_sparse_weights_pass_only_if_they_are_frozen(registry):
    edges = [(scale * torch.eye(3)).to_sparse() for scale in (1, 1, 2)]
    inputs = save_all(registry, [filled(n, edges=each) for n, each in enumerate(edges)])
    with pytest.raises(tk.MismatchError, match=r"not the same .*: edges \(part 1\)\."):
        registry.average(inputs, run="mean")
    result = registry.weights(registry.average(inputs[:2], run="mean"))
    assert_same(dict(result), filled(0.5, edges=edges[0]))


def save_in_shards(registry, tensor, axis):
    """What two ranks would store."""
    halves = [half.contiguous() for half in tensor.chunk(2, axis)]
    starts = [[0, 0], [halves[0].shape[axis] if axis == each else 0 for each in (0, 1)]]
    pieces = [Piece(n, 0, starts[n], [*half.shape]) for n, half in enumerate(halves)]
    draft = Draft(
        {"t": "dict", "keys": ["w"], "items": [{"t": "tensor", "index": 0}]},
        [Tensor("float32", 4, [*tensor.shape], None, pieces)],
        [Content(half.nbytes, lambda half=half: [memoryview(bits(half))]) for half in halves],
    )
    backend = backend_of(registry)
    run = backend.runs.start_import("hold", Target("default", "shards"), {}, 0)
    return backend.bytes.save(run, draft, run.label(axis, {}), None)


def test_sharded_compacted_and_slimmed_inputs(registry):
    model = nn.ParameterDict({"w": torch.randn(301, 200)})
    optimizer, tensors = torch.optim.Adam(model.parameters(), 1e-6), []
    with registry.start_run("r", keep=tk.Keep(last=3, optimizer_last=1)) as run:
        for step in range(3):
            model["w"].sum().backward()
            optimizer.step()
            tensors.append(model["w"].detach().clone())
            run.save({"model": model, "optimizer": optimizer}, step=step)
    inputs, before = registry.checkpoints("r"), packs(registry)
    registry.compact()
    assert inputs[0].slimmed
    assert packs(registry) != before
    for axis in (0, 1):
        tensors.append(torch.randn(301, 200))
        inputs.append(save_in_shards(registry, tensors[-1], axis))
    mean = registry.average(inputs, run="mean")
    assert_same(registry.weights(mean)["w"], reference(tensors, [1] * 5))


def test_the_result_has_the_lasts_config_its_parents_and_is_the_latest(registry):
    signature = tk.Signature(scale=0.5)
    (a,) = save_all(registry, [filled(1)], "a", config={"lr": 1})
    b = save_all(registry, [filled(2), filled(3)], "b", config={"lr": 2}, signature=signature)
    registry.record(b[0], {"loss": 0.5})
    first = registry.average(["b", "a", "b@10"], run="soups/mean")
    assert (first.step, first.metrics, first.parents) == (20, {}, (b[1].ref, a.ref, b[0].ref))
    label = backend_of(registry).bytes.manifest(first).label
    assert (label.config, label.signature) == ({"lr": 2}, signature.to_dict())
    second = registry.average("a", run="soups/mean")
    assert (second.step, registry.config(second)) == (21, {"lr": 1})
    assert registry.get("soups/mean@latest") == second
    assert [(run.status, run.config) for run in registry.runs("soups")] == [("finished", {"lr": 2})]


def test_differences_are_listed_and_nothing_is_created(registry):
    ones = torch.ones(2)
    states = [
        {"fine": ones, "wide": torch.ones(2, 3), "old": ones, "count": ones.long()},
        {"fine": ones.half(), "wide": torch.ones(2, 4), "new": ones, "count": ones},
    ]
    with pytest.raises(tk.MismatchError) as error:
        registry.average(save_all(registry, states), run="mean")
    assert str(error.value).splitlines()[:-1] == [
        "default/r@10 and default/r@20 cannot be averaged:",
        "  wide: float [2, 3] in the first, float [2, 4] in the second",
        "  new: missing in the first, float [2] in the second",
        "  count: integer [2] in the first, float [2] in the second",
        "  old: float [2] in the first, missing in the second",
    ]
    assert run_names(registry) == ["r"]


def test_refused_arguments_create_nothing(registry, tmp_path, monkeypatch):
    inputs = save_all(registry, [filled(1), filled(2)])
    for weights, message in [
        ([1], "as many numbers as there are checkpoints, 2, and got 1"),
        *((each, "finite") for each in ([1, -1], [1, math.nan], [1, math.inf], [0, 0])),
        *((each, "a number for each") for each in ("12", ["1", "2"], 2, [1, None], {0: 1, 1: 1})),
    ]:
        with pytest.raises(tk.InvalidInputError, match=message):
            registry.average(inputs, run="mean", weights=weights)
    with pytest.raises(tk.InvalidInputError, match="nothing to average"):
        registry.average([], run="mean")
    with pytest.raises(tk.InvalidInputError, match="cannot name a run"):
        registry.average(inputs, run="mean@1")
    with pytest.raises(tk.NotFoundError, match="step 30"):
        registry.average(["r@10", "r@30"], run="mean")
    with pytest.raises(tk.NotFoundError, match="'ema'"):
        registry.average(inputs, run="mean", key="ema")
    with monkeypatch.context() as patch, pytest.raises(tk.UnavailableError, match="KEEP_CACHE"):
        patch.setenv("TENSORKEEP_CACHE", str(packs(registry)[0] / "cache"))
        registry.average(inputs, run="mean")
    for pack in packs(registry):
        flip_a_bit(pack, 3)
    with pytest.raises(tk.CorruptError, match="default/r@10 is damaged"):
        registry.average(inputs, run="mean")
    assert run_names(registry) == ["r"]
    registry.remove(inputs[0])  # Its lease is gone.


def test_a_run_that_may_be_resumed_is_refused(registry):
    with registry.start_run("r") as run:
        run.save(filled(1), step=1)
        with pytest.raises(tk.ConflictError, match="default/r has the status running"):
            registry.average(["r"], run=run)
        run.close("interrupted")
    with pytest.raises(tk.ConflictError, match="default/r has the status interrupted"):
        registry.average(["r"], run="r")
    assert len(registry.checkpoints("r")) == 1


def test_inputs_stay_while_they_are_read(registry, monkeypatch):
    inputs, read = save_all(registry, [filled(1), filled(2), filled(6)]), LocalBytes.read

    def pruned_first(*arguments):
        registry.prune("r", keep=tk.Keep(last=1))
        registry.gc(empty_trash=True)
        read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LocalBytes, "read", pruned_first)
        mean = registry.average(inputs, run="mean")
    assert registry.weights(mean)["w"].tolist() == [3] * 3
    registry.prune("r", keep=tk.Keep(last=1))
    assert registry.checkpoints("r") == inputs[-1:]


def _average_until(registry, say, step, number):
    die_at(step, number)
    try:
        registry.average(["r@10", "r@20"], run=f"mean{step}")
    except KeyboardInterrupt:
        say("interrupted")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stop_at_any_step_leaves_the_whole_average_or_none(registry, number):
    save_all(registry, [filled(1), filled(2)])
    for step in range(1, 16, 2):
        with Child(registry, _average_until, step, number) as child:
            child.wait()
    made = [each for name in run_names(registry)[1:] for each in registry.checkpoints(name)]
    assert 0 < len(made) < 8 or number == signal.SIGINT
    assert all(registry.weights(each)["w"].tolist() == [1.5] * 3 for each in made)
    assert registry.verify().ok
    assert not any(cache_folder().iterdir())


def test_over_http_with_a_train_token(server, project):
    client, frozen = server.client(scope="train", project=project), fresh()
    states = [{"w": fresh(), "frozen": frozen} for _ in range(3)]
    inputs = save_all(client, states, f"{project}/r")
    mean = client.average(inputs, run=f"{project}/mean")
    expected = {"w": reference([each["w"] for each in states], [1] * 3), "frozen": frozen}
    assert_same(dict(server.registry.weights(mean)), expected)
    assert mean.parents == tuple(each.ref for each in inputs)


_MEASURED = """
import re, sys, tensorkeep as tk, tensorkeep.transfer.average
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
registry = tk.Registry(sys.argv[1])
registry.average(["tiny@10", "tiny@20"], run="warm")
before = peak()
registry.average(["r@10", "r@20"] * 2, run="mean")
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_model(registry):
    save_all(registry, [filled(1), filled(2)], "tiny")
    # 240 MB each, of which this process and the store hold next to nothing.
    states = [
        {f"w{n}": torch.tensor(value).expand(2_000_000) for n in range(30)} for value in (1.0, 2.0)
    ]
    save_all(registry, states)
    command = [sys.executable, "-c", _MEASURED, registry.url]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < 100e6


def test_the_command(cli, registry):
    inputs = save_all(registry, [{"ema": filled(1), "model": filled(0)}, {"ema": filled(5)}])
    given = ["average", "r@10", "r@20", "--run", "mean", "--key", "ema"]
    assert cli(registry, *given).out == "Averaged 2 checkpoints into mean@20 (12 B).\n"
    shown = cli(registry, *given, "--weight", 3, "--weight", 1, "--json").json
    assert shown["parents"] == [each.ref for each in inputs]
    assert registry.weights("mean")["w"].tolist() == [2] * 3
    refused = cli(registry, *given, "--weight", 3)
    assert (refused.code, refused.err.split()[0]) == (1, "--weight")
