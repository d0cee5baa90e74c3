"""A small CNN and its training loop, written as a user of tensorkeep would write them."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tensorkeep.api.run import Run
from tensorkeep.demo.data import Digits, Split, sample_fields
from tensorkeep.weights.stateful import RandomState


class InterruptionError(Exception):
    """Stands for the preemption of a machine in the middle of an epoch."""


class Net(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        first, second = config.model.channels
        self.backbone = nn.Sequential(
            *(nn.Conv2d(1, first, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(first, second, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(second * 16, config.model.hidden), nn.ReLU()),
        ).requires_grad_(not config.model.frozen)
        self.head = nn.Sequential(
            nn.Dropout(config.model.dropout), nn.Linear(config.model.hidden, 10)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.head(self.backbone(images))
        return scores


@torch.no_grad()
def predict(model: nn.Module, split: Split) -> torch.Tensor:
    scores: torch.Tensor = model.eval()(split.images)
    return scores.cpu()


def validation_metrics(scores: torch.Tensor, split: Split) -> dict[str, float]:
    return {
        "val_loss": functional.cross_entropy(scores, split.labels).item(),
        "val_accuracy": (scores.argmax(1) == split.labels).float().mean().item(),
    }


def _file_size(state: dict[str, Any]) -> int:
    file = io.BytesIO()
    torch.save({name: each.state_dict() for name, each in state.items()}, file)
    return file.tell()


def train(
    run: Run,
    data: Digits,
    on_epoch: Callable[[int, int], None],
    *,
    start_from: str | None = None,
    interrupt_at: int | None = None,
) -> None:
    """Train or resume. `on_epoch` gets each epoch's number and its size as a `torch.save` file."""
    config = run.config
    # A model this small is no faster with more threads, and on a busy machine it is much slower.
    torch.set_num_threads(1)
    torch.manual_seed(config.seed)
    model = nn.DataParallel(Net(config), device_ids=[0])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, **config.optimizer)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.training.epochs)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "random": RandomState(),
    }
    last = run.restore(state)
    if last is None and start_from:
        run.restore(model, start_from)

    images, labels = data.train.images, data.train.labels
    step = last.step if last else 0
    for epoch in range(scheduler.last_epoch + 1, config.training.epochs + 1):
        model.train()
        for batch in torch.randperm(len(labels)).split(config.training.batch_size):
            if step == interrupt_at:
                raise InterruptionError
            scores = model(images[batch]).cpu()
            loss = functional.cross_entropy(scores, labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            accuracy = (scores.argmax(1) == labels[batch]).float().mean()
            run.log({"loss": loss, "accuracy": accuracy}, step=step)
        run.log({"lr": scheduler.get_last_lr()[0]}, step=step)
        scheduler.step()
        scores, truth = predict(model, data.validation), data.validation.labels
        recall = truth[scores.argmax(1) == truth].bincount(minlength=10) / truth.bincount()
        run.log({"val_recall": recall}, step=step)
        run.log_samples("validation", sample_fields(data.validation, scores), step=step)
        run.save(state, step=step, metrics=validation_metrics(scores, data.validation))
        on_epoch(epoch, _file_size(state))
        run.stats.reset()
