"""Run a model for scoring: in eval mode, without gradients, and in the precision asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

Amp = bool | str
"""The name of the dtype for autocast. True and "auto" take a safe one."""
_DTYPES: dict[Amp, torch.dtype] = {
    "float16": torch.float16,
    "fp16": torch.float16,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}


def _safe_dtype(model: torch.nn.Module, device: torch.device) -> torch.dtype | None:
    """On CUDA, torch's default is float16, in which a model trained in bfloat16 can overflow."""
    if device.type != "cuda":
        return None
    own = {parameter.dtype for parameter in model.parameters()}
    native = torch.float16 not in own and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native or torch.bfloat16 in own else torch.float16


@contextmanager
def inference(model: torch.nn.Module, device: torch.device, amp: Amp) -> Iterator[None]:
    model.eval()
    dtype = _DTYPES.get(amp) or (_safe_dtype(model, device) if amp else None)
    with torch.no_grad(), torch.autocast(device.type, dtype, enabled=bool(amp)):
        yield


def predict(
    model: torch.nn.Module, inputs: Sequence[torch.Tensor], device: torch.device, amp: Amp
) -> Any:
    """The model's output for the inputs, which it gets as one batch in its own dtype."""
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    batch = torch.stack([*inputs]).to(device, next(floats, None))
    with inference(model, device, amp):
        return model(batch)
