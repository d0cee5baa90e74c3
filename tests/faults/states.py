"""Small training states that follow from their step alone, so that any process can check them."""

import random

import numpy as np
import torch

TENSOR = 32 << 10
"""The bytes of each of a state's three tensors: frozen, trained, and the optimizer's."""


def noise(*seed, size=TENSOR):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(size // 4, np.float32))


def state(step, size=TENSOR):
    """Compaction pays for the head, which moves little, and not for the optimizer's random bits."""
    head = noise(1, size=size) + 1e-5 * noise(2, step, size=size)
    moment = torch.frombuffer(bytearray(random.Random(step).randbytes(size)), dtype=torch.int32)
    return {
        "model": {"frozen": noise(0, size=size), "head": head},
        "optimizer": {"state": {0: {"exp_avg": moment}}, "param_groups": []},
        "step": step,
    }


def bits(value):
    if isinstance(value, dict):
        return {key: bits(each) for key, each in value.items()}
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numpy().tobytes()
    return value


def assert_whole(registry, checkpoint, size=TENSOR):
    expected = state(checkpoint.step, size)
    if checkpoint.slimmed:
        del expected["optimizer"]
    whole = bits(registry.load(checkpoint)) == bits(expected)
    assert whole, f"{checkpoint} came back with other values"


def train(registry, name, steps, *, keep=None, size=TENSOR, losses=None, project="default"):
    """Save these steps, and return their checkpoints."""
    with registry.start_run(name, project=project, keep=keep, resume=True) as run:
        return [
            run.save(
                state(step, size), step=step, metrics={"loss": losses[step]} if losses else None
            ).result()
            for step in steps
        ]


def steps(registry, name):
    return [checkpoint.step for checkpoint in registry.checkpoints(name)]


def decided(decisions):
    return [decision.checkpoint.step for decision in decisions]
