"""Run a model for scoring: in eval mode, without gradients, and in the precision asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

Amp = bool | str
"""The name of the dtype for autocast. True and "auto" take the device's default one."""
_DTYPES: dict[Amp, torch.dtype] = {
    "float16": torch.float16,
    "fp16": torch.float16,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}


@contextmanager
def inference(model: torch.nn.Module, device: torch.device, amp: Amp) -> Iterator[None]:
    model.eval()
    with torch.no_grad(), torch.autocast(device.type, _DTYPES.get(amp), enabled=bool(amp)):
        yield


def predict(
    model: torch.nn.Module, inputs: Sequence[torch.Tensor], device: torch.device, amp: Amp
) -> Any:
    """The model's output for the inputs, which it gets as one batch in its own dtype."""
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    batch = torch.stack([*inputs]).to(device, next(floats, None))
    with inference(model, device, amp):
        return model(batch)
