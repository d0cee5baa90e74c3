"""Real models in training, and the states that they save.

Each imports what it needs, since the GPU benchmark has only the light install.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn

import tensorkeep as tk

DEVICE = tk.pick_device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Workload:
    name: str
    model: nn.Module
    optimizer: torch.optim.Optimizer | None
    step: Callable[[], None]
    """One step of training, which changes every tensor that is not frozen."""

    def state(self):
        optimizer = {"optimizer": self.optimizer.state_dict()} if self.optimizer else {}
        return {"model": self.model.state_dict(), **optimizer}

    def tensors(self):
        """Flat, with tied weights once, as safetensors needs them."""
        named = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        flat = {name: named[name].detach() for name in self.model.state_dict() if name in named}
        for index, slots in self.state().get("optimizer", {}).get("state", {}).items():
            flat |= {f"optimizer.{index}.{name}": tensor for name, tensor in slots.items()}
        return flat

    @property
    def size(self):
        return sum(tensor.nbytes for tensor in self.tensors().values())


def _trained(name, model, loss):
    torch.manual_seed(0)
    model.to(DEVICE)
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=5e-5, fused=True)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    step()
    return Workload(name, model, optimizer, step)


def distilgpt2():
    """Fine-tuned on the Python language reference, one sequence of 64 tokens a step."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split())).input_ids)

    def loss():
        start = torch.randint(len(tokens) - 64, ()).item()
        batch = tokens[None, start : start + 64].to(DEVICE)
        return model(batch, labels=batch).loss

    return _trained("distilgpt2", model, loss)


def _resnet_loss(models):
    from sklearn.datasets import load_sample_images

    photographs = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255

    def loss():
        top, left = torch.randint(300, (2,)).tolist()
        crops = photographs[:, :, top : top + 64, left : left + 64].contiguous().to(DEVICE)
        labels = torch.randint(1000, (len(models), 2), device=DEVICE)
        return sum(model(crops, labels=y).loss for model, y in zip(models, labels, strict=True))

    return loss


def _pretrained_resnet():
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


def resnet50(copies=1):
    """Trained on crops of two photographs. Each copy gets other labels, and so other values."""
    models = nn.ModuleList(_pretrained_resnet().train() for _ in range(copies))
    name = "ResNet-50" if copies == 1 else f"{copies} × ResNet-50"
    return _trained(name, models, _resnet_loss(models))


def frozen_resnet50():
    model = _pretrained_resnet().eval()
    model.resnet.requires_grad_(False)
    return _trained("ResNet-50, frozen backbone", model, _resnet_loss([model]))


def _drifting(name, model):
    @torch.no_grad()
    def step():
        torch._foreach_add_(list(model.parameters()), 0.001)

    return Workload(name, model, None, step)


def small_tensors():
    model = nn.ParameterList(torch.randn(32, 32, device=DEVICE) for _ in range(10_000))
    return _drifting("10,000 tensors of 4 kB", model)


def linear_layers(count, device=DEVICE):
    model = nn.Sequential(*(nn.Linear(2048, 2048, device=device) for _ in range(count)))
    return _drifting(f"{count} linear layers of 2,048 by 2,048", model)
