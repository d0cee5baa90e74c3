"""Builders for test_serving.py, which copies this file. It notes who imports it."""

import os
from collections import namedtuple
from pathlib import Path

from torch import nn

with Path(__file__).with_suffix(".log").open("a") as log:
    log.write(f"{os.getpid()}\n")


def classifier(config):
    layers = [nn.Dropout(), nn.Flatten(), nn.Linear(config.channels * 4, 2)]
    return nn.Sequential(*layers)


def linear(config):
    model = nn.Linear(*(config.shape + ()))  # noqa: RUF005  Only a tuple can be added to.
    model.config = config
    return model


def score(model, device):
    return {"first_weight": model.weight[0, 0].item()}


Scores = namedtuple("Scores", "logits hidden")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(3, 2), nn.Linear(2, 3, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids, mask=None):
        hidden = self.table(ids) if mask is None else self.table(ids) * mask[..., None]
        return Scores(self.head(hidden), hidden)


def tied():
    return nn.DataParallel(Tied().bfloat16())


class TwoHeads(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        return {"scores": super().forward(x), "features": x}
