"""A resumed training equals one that never stopped; or `restore` raises and has changed nothing."""

import copy
import dataclasses
import enum
from collections import UserDict, deque, namedtuple
from functools import cached_property, partial
from types import MappingProxyType

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import tensorkeep as tk
from tests.api.trainings import SET_UPS, WIDTH, Curve, Net, Phase, Point, chain, train, usual
from tests.states import assert_same
from tests.support import has, needs, uncompiled

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    registry = tk.Registry(tmp_path_factory.mktemp("resuming"), mlflow=False)
    with registry.start_run("run") as run:
        yield registry, run


@pytest.fixture
def carry(shared):
    """Saves one state, and restores it into another."""

    def carry(source, target):
        shared[1].restore(target, shared[1].save(source, step=0).result())
        return target

    return carry


@pytest.fixture(params=["noted", "as the first release saved"])
def any_release(request, monkeypatch):
    if request.param != "noted":
        monkeypatch.setattr("tensorkeep.weights.type_notes.Notes.attach", lambda *_: None)
    return request.param


@pytest.fixture
def eager():
    with uncompiled():
        yield


def weights(state):
    models = {key: state[key] for key in ("model", "critic", "ema") if key in state}
    found = {
        (key, name): tensor.dequantize() if "torchao" in type(tensor).__module__ else tensor.clone()
        for key, model in models.items()
        for name, tensor in tk.normalize(model.state_dict()).items()
    }
    return dict(sorted(found.items()))


@pytest.mark.parametrize("name", SET_UPS)
@pytest.mark.usefixtures("eager")
def test_a_resumed_training_equals_one_that_never_stopped(carry, name):
    if name == "reordered, with names":
        needs("torch", "2.6")
    if name == "bitsandbytes' AdamW8bit":
        needs("bitsandbytes", "0.50")  # To run on the CPU.
    torch.manual_seed(0)
    straight = SET_UPS[name](False) | {"random": tk.RandomState()}
    train(straight, 3)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        resumed = SET_UPS[name](True) | {"random": tk.RandomState()}
    carry(straight, resumed)
    with torch.random.fork_rng():
        losses = train(resumed, 4)
    assert losses == train(straight, 4)
    assert len(set(losses)) == len(losses)
    assert_same(weights(resumed), weights(straight))


def trained(build, steps=2):
    state = build(False)
    train(state, steps)
    return state


def contents(state):
    return copy.deepcopy(
        {
            key: each.state_dict() if hasattr(each, "state_dict") else each
            for key, each in state.items()
        }
    )


def assert_refused(carry, source, target, words):
    before = contents(target)
    with pytest.raises(tk.MismatchError, match=words):
        carry(source, target)
    assert_same(contents(target), before)


@pytest.mark.parametrize(
    "names",
    [
        "Adam SGD",
        "SGD Adam",
        "Adam AdamW",
        "AdamW Adam",
        "NAdam Adam",
        "RAdam Adam",
        "Adamax RAdam",
    ],
)
def test_the_state_of_another_optimizer_is_refused(carry, any_release, names):
    if any_release != "noted" and "AdamW" in names:
        needs("torch", "2.7")  # Before, their states look alike.
    source, target = (trained(usual(getattr(optim, name))) for name in names.split())
    assert_refused(carry, source, target, rf"state\['optimizer'\].*it is {names.split()[1]}")


def test_an_unrelated_class_with_the_same_keys_is_refused(carry):
    kinds = schedulers.LambdaLR, schedulers.MultiplicativeLR
    states = (trained(usual(scheduler=partial(each, lr_lambda=lambda _: 0.5))) for each in kinds)
    assert_refused(carry, *states, "a LambdaLR was saved")
    states = ({"optimizer": each(Net().parameters())} for each in (optim.RAdam, optim.Adamax))
    assert_refused(carry, *states, "state of RAdam")


def halving(kind=schedulers.StepLR):
    return partial(kind, step_size=2, gamma=0.5)


def test_a_subclass_a_former_name_and_a_wrapper_are_no_other_class(carry):
    def derived(name, base):
        return type(name, (base,), {})

    def wrapped(optimizer):
        from accelerate.scheduler import AcceleratedScheduler

        return AcceleratedScheduler(halving()(optimizer), optimizer, step_with_optimizer=False)

    plain = usual(scheduler=halving())
    one, two = (
        usual(derived(name, optim.Adam), halving(derived(name, schedulers.StepLR))) for name in "AB"
    )
    decoupled = usual(partial(optim.Adam, weight_decay=0.01, decoupled_weight_decay=True))
    pairs = [(plain, one), (one, plain), (one, two), (usual(scheduler=wrapped), plain)]
    pairs += [(decoupled, usual(optim.AdamW))] if has("torch", "2.7") else []
    for first, second in pairs:
        source = trained(first)
        assert_same(contents(carry(source, second(True))), contents(source))


def test_a_renamed_scheduler_resumes(shared):
    class Former(schedulers.LRScheduler):
        def get_lr(self):
            return self.base_lrs

    checkpoint = shared[1].save(trained(usual(scheduler=Former)), step=0).result()
    Former.__name__ = "Present"
    shared[1].restore(state := usual(scheduler=Former)(True), checkpoint)
    assert state["scheduler"].last_epoch == 2


def test_the_state_of_another_scheduler_is_refused(carry, any_release):
    kinds = partial(schedulers.StepLR, step_size=2), partial(schedulers.CosineAnnealingLR, T_max=5)
    assert_refused(carry, *(trained(usual(scheduler=kind)) for kind in kinds), "'scheduler'")
    alike = kinds[0], partial(schedulers.ExponentialLR, gamma=0.5)
    for pair in (alike, alike[::-1]):
        assert_refused(carry, *(trained(usual(scheduler=kind)) for kind in pair), "'scheduler'")
    short = usual(scheduler=lambda each: schedulers.ChainedScheduler([kinds[0](each)]))
    longer = usual(scheduler=chain(schedulers.ChainedScheduler))
    assert_refused(carry, trained(short), trained(longer), "has 2 schedulers, and 1 were")


def layers(order, sizes=None, parameters=nn.Module.parameters, kind=optim.Adam):
    model = nn.ModuleDict({name: nn.Linear(2, (sizes or {}).get(name, 2)) for name in order})
    optimizer = kind(parameters(model))

    def closure():
        loss = sum(layer(torch.randn(2)).sum() for layer in model.values())
        loss.backward()
        return loss

    optimizer.step(closure)
    return {"model": model, "optimizer": optimizer}


def moments(state):
    named = sorted(state["model"].named_parameters())
    return {name: state["optimizer"].state[each]["exp_avg"] for name, each in named}


@pytest.mark.parametrize(
    "options", [{"sizes": {"b": 3}}, {"parameters": nn.Module.named_parameters}]
)
def test_shapes_or_names_place_the_moments_of_a_plain_state_dict(carry, options):
    if "parameters" in options:
        needs("torch", "2.6")
    source = layers("ab", **options)
    assert_same(moments(carry(contents(source), layers("ba", **options))), moments(source))


def test_an_optimizer_alone_goes_by_its_names_and_else_must_fit_by_position(carry, any_release):
    needs("torch", "2.6")
    source, target = (layers(each, parameters=nn.Module.named_parameters) for each in ("ab", "ba"))
    carry(source["optimizer"], target["optimizer"])
    assert_same(moments(target), moments(source))
    source, target = ({"optimizer": layers(each, {"b": 3})["optimizer"]} for each in ("ab", "ba"))
    assert_refused(carry, source, target, "parameter 0 has another shape")


def test_moments_that_cannot_be_placed_are_refused(carry):
    def in_groups(model):
        return [{"params": layer.parameters()} for layer in model.values()]

    for form, options, words in [
        (contents, {}, "saved in the other order"),
        (contents, {"parameters": in_groups}, "saved in the other order"),
        (dict, {"parameters": in_groups}, "'b.weight' is in group 0, and was saved in group 1"),
        (dict, {"kind": partial(optim.LBFGS, max_iter=1)}, "not kept for each one apart"),
    ]:
        assert_refused(carry, form(layers("ab", **options)), layers("ba", **options), words)


class Several(list):
    def state_dict(self):
        return {"all": [each.state_dict() for each in self]}

    def load_state_dict(self, state):
        for each, saved in zip(self, state["all"], strict=True):
            each.load_state_dict(saved)


def test_an_optimizer_that_its_holder_hides_is_checked_by_its_state(carry):
    def build(order, **options):
        state = layers(order, **options)
        return state | {"optimizer": Several([state["optimizer"]])}

    source = build("ab")
    assert_same(contents(carry(source, build("ab"))), contents(source))
    assert_refused(carry, source, build("ba"), "saved in another order")
    assert_refused(carry, source, build("ab", kind=optim.SGD), "another optimizer")


@pytest.mark.parametrize("holder", [list, lambda tensors: Holder(tensors)])
def test_a_list_of_weights_cannot_follow_reordered_layers(carry, holder):
    def build(order):
        model = Net(order)
        return {"model": model, "ema": holder([each.detach() + 1 for each in model.parameters()])}

    assert_refused(carry, build("abc"), build("cab"), r"state\['ema'\].*goes by position")


def test_weights_whose_names_were_sorted_say_nothing_of_the_order(carry):
    source = layers("ba")
    state = contents(source) | {"model": dict(sorted(source["model"].state_dict().items()))}
    assert_same(moments(carry(state, layers("ba"))), moments(source))


def test_the_optimizers_of_two_models_are_not_swapped(carry):
    def build(first, second):
        nets = {"g": nn.Linear(2, 2), "d": nn.Linear(2, 2)}
        return nets | {
            "one": optim.Adam(nets[first].parameters()),
            "two": optim.Adam(nets[second].parameters()),
        }

    assert_refused(carry, build("g", "d"), build("d", "g"), "not one of the saved optimizer's")


class Average:
    """Loads in place, and may fail half-way."""

    def __init__(self, fails=False):
        self.total, self.history, self.fails = torch.randn(3), [torch.rand(()).item()], fails

    def state_dict(self):
        return {"total": self.total, "history": self.history}

    def load_state_dict(self, state):
        self.total.copy_(state["total"])
        self.history.extend(state["history"])
        if self.fails:
            raise OSError("no")


def refuse(*_):
    raise AssertionError("no")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state.update(average=Average(fails=True)),
        lambda state: state["optimizer"].register_load_state_dict_post_hook(refuse),
        lambda state: state["critic"].c.register_load_state_dict_pre_hook(refuse),
        lambda state: state["critic"].register_load_state_dict_post_hook(refuse),
    ],
)
def test_when_one_object_refuses_all_are_put_back(carry, spoil):
    def build(steps):
        state = {"epoch": steps, "random": tk.RandomState(), "counts": torch.randn(2)}
        state |= trained(usual(scheduler=partial(schedulers.ExponentialLR, gamma=0.5)), steps)
        state["model"].a.register_load_state_dict_pre_hook(lambda *_: None)
        return state | {"critic": Net(), "average": Average(), "pair": (Average(), steps)}

    def seen(state):
        return contents(state | {"pair": state["pair"][0], "second": state["pair"][1]})

    source, target = seen(build(3)), build(1)
    source["pair"] = source["pair"], source.pop("second")
    spoil(target)
    before = seen(target)
    with pytest.raises(tk.MismatchError, match=r"refused.*no"):
        carry(source, target)
    assert_same(seen(target), before)


class Options(dict):
    __getattr__ = dict.__getitem__


class Name(str):
    __slots__ = ()


@dataclasses.dataclass(frozen=True)
class Schedule:
    curves: tuple


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


Access = enum.Flag("Access", "READ WRITE")
TYPED = [
    (Phase.FALL, Phase.RISE),
    (Access.READ | Access.WRITE, Access.READ),
    (Point(1, Phase.FALL), Point(0, Phase.RISE)),
    (Schedule((Curve(2.0, Phase.FALL), Curve(3.0))), Schedule((Curve(1.0),))),
    ({Phase.RISE: 1, Phase.FALL: 2}, {Phase.RISE: 0}),
    ({Phase.RISE, Phase.FALL}, {Phase.RISE}),
    ([Point(1, 2), Point(3, 4)], [Point(0, 0)]),
    (Options(a=Options(b=1)), Options(a=Options(b=0))),
    (UserDict(a=Name("x")), UserDict(a=Name("y"))),
    (MappingProxyType({"a": 1}), MappingProxyType({"a": 0})),
    (OmegaConf.create({"a": {"b": [1, 2]}, "c": 1}), OmegaConf.create({"a": {"b": [], "d": 0}})),
    (OmegaConf.create([1, {"a": 2}]), OmegaConf.create([0])),
    (None, Phase.RISE),
    ({torch.float16}, {torch.float32}),
]


@pytest.mark.parametrize(("value", "start"), TYPED, ids=lambda each: type(each).__name__)
def test_values_take_the_live_types_at_any_depth(carry, any_release, value, start):
    plain = copy.copy(start) if dataclasses.is_dataclass(start) else start
    target = {"object": Holder([start]), "plain": plain}
    carry({"object": Holder([value]), "plain": value}, target)
    for got in (target["object"].value[0], target["plain"]):
        assert_same(got, value)
        assert isinstance(got, set) or repr(got) == repr(value)


def test_a_value_that_cannot_have_its_type_is_refused(carry):
    hidden = enum.Enum("Hidden", "A")
    for value, start, words in [
        ("flat", Phase.RISE, "'flat' was saved, which is no Phase"),
        ((1, 2, 3), Point(0, 0), "3 values were saved for Point"),
        ({"factor": 1.0}, Curve(1.0), "'phase' of Curve was not saved"),
        (hidden.A, None, "a Hidden was saved there"),
        (Holder(1), None, "a Holder was saved there"),
        ([1, 2, 3], deque(maxlen=2), "holds 2 of the 3 saved items"),
        ([min, min], [min], "the callable min was saved"),
        (min, max, "it is max, and the callable min was saved"),
    ]:
        assert_refused(carry, {"a": Holder(value)}, {"a": Holder(start)}, words)


def test_what_a_dataclass_derives_from_its_fields_is_never_stale(carry):
    @dataclasses.dataclass
    class Span:
        steps: int
        half = cached_property(lambda self: self.steps // 2)

    class Eager(Span):
        def __init__(self, steps):
            self.steps, self.third = steps, steps // 3

    target = Holder(Span(2))
    assert target.value.half == 1
    assert carry(Holder(Span(8)), target).value.half == 4
    assert carry(Holder(Eager(9)), Holder(Eager(9))).value.third == 3
    assert_refused(carry, {"a": Holder(Eager(9))}, {"a": Holder(Eager(3))}, "third was not saved")


def test_a_class_of_the_main_script_is_found_for_an_empty_container(carry, monkeypatch):
    move = namedtuple("Move", "action reward")
    monkeypatch.setattr("__main__.Move", move, raising=False)
    assert carry(Holder(deque([move(1, 2)])), Holder(deque())).value[0].reward == 2


def test_an_object_that_was_dropped_and_a_type_that_is_plain_now(carry, caplog):
    gone = enum.Enum("Gone", {"A": "a"})
    target = {"dropped": Holder(Holder(1)), "held": Holder("b"), "plain": "b"}
    carry({"dropped": Holder(None), "held": Holder(gone.A), "plain": gone.A}, target)
    assert (target["dropped"].value, target["held"].value, target["plain"]) == (None, "a", "a")
    assert not caplog.text


def test_a_plain_entry_with_no_type_to_go_by_says_so(carry, caplog):
    assert carry({"phase": Phase.FALL}, {"phase": None}) == {"phase": "fall"}
    assert "state['phase'] was saved as a Phase and comes back as a plain str" in caplog.text


def test_a_config_keeps_its_flags_and_takes_saved_text_as_text(carry):
    values = {"a": "${oc.env:HOME}", "b": ["\\${oc.env:HOME}"]}
    config = OmegaConf.create({"a": "", "b": []}, flags={"readonly": True, "struct": True})
    got = carry({"config": values}, {"config": config})["config"]
    assert (OmegaConf.is_readonly(got), OmegaConf.is_struct(got)) == (True, True)
    for each in (got, carry(values, OmegaConf.create({"a": "", "b": []}))):
        assert OmegaConf.to_container(each, resolve=True) == values


def test_text_in_a_dataclass_stays_text_in_a_config_too(carry):
    target = {"held": Holder(OmegaConf.create({"a": None}))}
    carry({"held": Holder({"a": Schedule(("${oc.env:HOME}",))})}, target)
    assert target["held"].value.a.curves[0] == "${oc.env:HOME}"


def test_live_objects_stay_the_same_objects(carry):
    def build():
        layer = nn.Linear(2, 2)
        return {Phase.RISE: Point(layer, torch.rand(()).item()), "held": Holder(nn.PReLU().weight)}

    source, target = build(), build()
    source["held"].value.data.fill_(7)
    layer, parameter = target[Phase.RISE].epoch, target["held"].value
    carry(source, target)
    assert target[Phase.RISE] == Point(layer, source[Phase.RISE].rate)
    assert_same(layer.state_dict(), source[Phase.RISE].epoch.state_dict())
    assert (target["held"].value is parameter, parameter.item()) == (True, 7)


def test_a_tensor_class_that_the_live_code_does_not_use_is_never_made(shared, carry):
    from torchao.optim.subclass_8bit import OptimState8bit

    source = {"held": Holder(OptimState8bit.zeros((WIDTH, WIDTH)))}
    assert_refused(carry, source, {"held": Holder(None)}, "OptimState8bit was saved there")
    parts = shared[0].load("run")["held"]["value"]
    assert list(parts) == ["__tensor_subclass__", "codes", "scale", "qmap"]


def test_a_key_that_could_not_be_read_again_is_refused_at_the_save(shared):
    for value in ({Curve(1.0): 1}, {Curve(1.0)}):
        with pytest.raises(tk.InvalidInputError, match="has a Curve as a key or a member"):
            shared[1].save({"seen": value}, step=0)
