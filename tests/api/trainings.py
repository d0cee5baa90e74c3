"""Training set-ups. Each builds a state; `later` is true for the process that resumes."""

import copy
import dataclasses
import enum
from collections import Counter, defaultdict, namedtuple
from functools import partial

import torch
from omegaconf import OmegaConf
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers, swa_utils

WIDTH = 64


class Net(nn.Module):
    """Its layers have one shape, so that shapes cannot tell their moments apart."""

    def __init__(self, order="abc", wrap=lambda layer: layer):
        super().__init__()
        for name in order:
            self.add_module(name, wrap(nn.Linear(WIDTH, WIDTH)))

    def forward(self, x):
        return self.c(nn.functional.dropout(self.b(self.a(x).tanh()), 0.2, self.training))


def order(later):
    return "cab" if later else "abc"


def usual(optimizer=optim.Adam, scheduler=None, model=Net):
    def build(later):
        net = model()
        state = {"model": net, "optimizer": optimizer(net.parameters())}
        return state | ({"scheduler": scheduler(state["optimizer"])} if scheduler else {})

    return build


class Phase(enum.Enum):
    RISE = "rise"
    FALL = "fall"


@dataclasses.dataclass(frozen=True)
class Curve:
    factor: float
    phase: Phase = Phase.RISE


Point = namedtuple("Point", "epoch rate")


class Phased(schedulers.LRScheduler):
    """Holds much that is stored as plain values, some of it only once it has run."""

    def __init__(self, optimizer):
        self.curve, self.turned, self.points = Curve(1.1), None, []
        self.counts, self.sums = Counter(), defaultdict(lambda: 1.0)
        self.config = OmegaConf.create({"floor": 1e-5, "factors": [0.9, 0.8], "unset": "???"})
        self.scale, self.clip = torch.ones(()), partial(min, 0.01)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch == 2:
            self.config.factors[0] = 0.7
            self.curve, self.turned = Curve(self.config.factors[0], Phase.FALL), Phase.FALL
        self.counts[self.curve.phase] += 1
        self.sums[self.last_epoch // 2] += 0.01
        self.scale = self.scale * 0.99
        rate = (self.points[-1].rate if self.points else 0.001) * self.curve.factor
        rate *= self.scale.item() * self.sums[self.last_epoch // 2]
        rate /= 1 + self.counts[Phase.FALL] * (self.turned is Phase.FALL)
        self.points.append(Point(self.last_epoch, self.clip(rate) + self.config.floor))
        return [self.points[-1].rate]


class WarmUp(schedulers.LRScheduler):
    def __init__(self, optimizer, then=lambda each: schedulers.CosineAnnealingLR(each, 9)):
        self.then = then(optimizer)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]

    def step(self):
        self.then.step() if self.last_epoch >= 1 else super().step()


class Decay:
    def __init__(self):
        self.phase, self.calls = Phase.RISE, 0

    def __call__(self, epoch):
        self.calls += 1
        self.phase = Phase.FALL if epoch == 2 else self.phase
        return 0.9**self.calls if self.phase is Phase.FALL else 1.0


class Calling(schedulers.LRScheduler):
    """Its state lies behind a method, in a partial's function, and in that one's arguments."""

    def __init__(self, optimizer):
        self.method, self.bound, self.cap = Decay().__call__, partial(Decay()), partial(min, 1.0)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch == 1:
            self.cap = partial(min, 0.3)
        return [0.01 * self.cap(1.0) * self.method(self.last_epoch) * self.bound(self.last_epoch)]


class Shadowed:
    """An optimizer's wrapper, whose slow weights start from the model's when it is loaded."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters)
        self.slow = self._weights()

    def _weights(self):
        return [each.detach().clone() for each in self.inner.param_groups[0]["params"]]

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure):
        self.inner.step(closure)
        for slow, fast in zip(self.slow, self.inner.param_groups[0]["params"], strict=True):
            fast.data.lerp_(slow, 0.5)
        self.slow = self._weights()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state.pop("inner"))
        self.slow = self._weights()


def chain(kind, **options):
    def build(optimizer):
        parts = [schedulers.LinearLR(optimizer, 0.1), schedulers.ExponentialLR(optimizer, 0.8)]
        return kind(optimizer=optimizer, schedulers=parts, **options)

    return build


def reordered(optimizer=lambda net: optim.Adam(net.parameters()), wrap=lambda net: net):
    def build(later):
        net = Net(order(later))
        return {"optimizer": optimizer(net), "model": wrap(net) if later else net}

    return build


def in_groups(net):
    kinds = [[each for each in net.parameters() if each.dim() == dim] for dim in (1, 2)]
    return optim.AdamW([{"params": kinds[0], "lr": 0.01}, {"params": kinds[1]}])


def averaged(later):
    state = usual()(later)
    average = swa_utils.get_ema_multi_avg_fn(0.8)
    return state | {"ema": swa_utils.AveragedModel(state["model"], multi_avg_fn=average)}


def two_models(later):
    nets = [Net(order(later)), Net(order(not later))]
    optimizers = [optim.Adam(nets[0].parameters()), optim.RMSprop(nets[1].parameters())]
    return {"model": nets[0], "critic": nets[1], "optimizer": optimizers[0], "more": optimizers[1]}


def tied(later):
    net = Net(order(later))
    net.c.weight = net.a.weight
    return {"model": net, "optimizer": optim.Adam(net.parameters())}


def torchao(name):
    def build(later):
        import torchao.optim

        return reordered(lambda net: getattr(torchao.optim, name)(net.parameters()))(later)

    return build


def on_frozen_base(base):
    def build(later):
        net = Net()
        net.a = base(later).requires_grad_(False)
        trained = [each for each in net.parameters() if each.requires_grad]
        return {"model": net, "optimizer": optim.Adam(trained)}

    return build


def int8_layer(later=None):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    quantize_(layer, Int8WeightOnlyConfig())
    return layer


def four_bit_layer(seed):
    from bitsandbytes.nn import Linear4bit

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return Linear4bit(WIDTH, WIDTH, quant_type="nf4", compute_dtype=torch.float32).to("cpu")


def bitsandbytes_adam(parameters):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters)


def copied_weights(later):
    state = usual()(later)
    return state | {"best": copy.deepcopy(state["model"].state_dict())}


SET_UPS = {
    **{
        name: usual(getattr(optim, name))
        for name in (
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adamax",
            "ASGD",
            "NAdam",
            "RAdam",
            "Rprop",
        )
    },
    "SGD": usual(partial(optim.SGD, momentum=0.9, nesterov=True)),
    "RMSprop": usual(partial(optim.RMSprop, lr=1e-3, momentum=0.5, centered=True)),
    "fused AdamW": usual(partial(optim.AdamW, amsgrad=True, fused=True)),
    "LBFGS": usual(partial(optim.LBFGS, lr=0.01, max_iter=2)),
    "NAdam in bfloat16": usual(optim.NAdam, model=lambda: Net().bfloat16()),
    "a tensor as the rate": usual(
        lambda each: optim.Adam(each, torch.tensor(0.01)), partial(schedulers.StepLR, step_size=2)
    ),
    "OneCycleLR": usual(scheduler=partial(schedulers.OneCycleLR, max_lr=0.01, total_steps=9)),
    "CyclicLR": usual(scheduler=lambda each: schedulers.CyclicLR(each, 1e-4, 0.01, 2)),
    "MultiStepLR": usual(scheduler=partial(schedulers.MultiStepLR, milestones=[2, 5])),
    "warm restarts": usual(scheduler=partial(schedulers.CosineAnnealingWarmRestarts, T_0=2)),
    "plateau": usual(scheduler=partial(schedulers.ReduceLROnPlateau, mode="max", patience=1)),
    "SequentialLR": usual(scheduler=chain(schedulers.SequentialLR, milestones=[4])),
    "ChainedScheduler": usual(scheduler=chain(schedulers.ChainedScheduler)),
    "SWALR": usual(scheduler=partial(swa_utils.SWALR, swa_lr=0.01, anneal_epochs=5)),
    "LambdaLR of an object": usual(scheduler=lambda each: schedulers.LambdaLR(each, Decay())),
    "a custom scheduler": usual(scheduler=Phased),
    "a scheduler's callables": usual(scheduler=Calling),
    "a nested scheduler": usual(scheduler=WarmUp),
    "a nested custom scheduler": usual(scheduler=partial(WarmUp, then=Phased)),
    "EMA": averaged,
    "a copy of the best weights": copied_weights,
    "weight norm": usual(model=partial(Net, wrap=nn.utils.parametrizations.weight_norm)),
    "spectral norm": usual(model=partial(Net, wrap=nn.utils.spectral_norm)),
    "reordered layers": reordered(),
    "reordered, with names": reordered(lambda net: optim.Adam(net.named_parameters())),
    "reordered, in groups": reordered(in_groups),
    "reordered, under DataParallel": reordered(wrap=nn.DataParallel),
    "reordered, compiled": reordered(wrap=partial(torch.compile, backend="eager")),
    "reordered, in an optimizer's wrapper": reordered(lambda net: Shadowed(net.parameters())),
    "reordered and tied": tied,
    "two models": two_models,
    **{f"torchao's {name}": torchao(name) for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8")},
    "torchao's int8 weights": on_frozen_base(int8_layer),
    "bitsandbytes' AdamW8bit": usual(bitsandbytes_adam),
    "bitsandbytes' 4-bit base": on_frozen_base(lambda later: four_bit_layer(0)),
}


def train(state, steps):
    """Returns the losses."""
    pairs = [("model", "optimizer"), ("critic", "more")]
    losses = []

    def closure(model, optimizer, batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        losses.append(loss.item())
        return loss

    for _ in range(steps):
        for model, optimizer in [(state[a], state[b]) for a, b in pairs if a in state]:
            batch = torch.randn(4, WIDTH).to([*model.parameters()][-1].dtype)
            optimizer.step(partial(closure, model, optimizer, batch))
        if isinstance(scheduler := state.get("scheduler"), schedulers.ReduceLROnPlateau):
            scheduler.step(losses[-1])
        elif scheduler:
            scheduler.step()
        if "ema" in state:
            state["ema"].update_parameters(state["model"])
    return losses
