"""Choosing a device, and saying why one cannot be used."""

import torch

from tensorkeep.errors import DeviceError


def pick_device(device: str | int | torch.device = "auto") -> torch.device:
    """`auto` is CUDA, else MPS, else the CPU. Any other choice is honoured or refused."""
    if isinstance(device, str):
        device = device.strip().lower()
    if device == "auto":
        if torch.cuda.is_available():
            return pick_device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    # torch wraps an index into eight bits, so that cuda:256 would become cuda:0.
    kind, colon, index = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not index.isdecimal()):
        raise DeviceError(f"{device!r} is not a device. Use auto, cpu, cuda, cuda:N or mps.")
    if kind == "cuda":
        problem = cuda_problem(int(index or 0), torch.backends.cuda.is_built(), _gpus())
        if problem:
            raise DeviceError(f"Cannot use {device}: {problem}")
        return torch.device("cuda", int(index) if index else torch.cuda.current_device())
    if kind == "mps" and not torch.backends.mps.is_available():
        raise DeviceError(
            "Cannot use mps: it needs a Mac with a Metal GPU and a torch built for it. "
            "Use cpu, or auto to take the best device there is."
        )
    return torch.device(kind)


def _gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def cuda_problem(index: int, built: bool, gpus: int) -> str | None:
    if not built:
        return (
            f"torch {torch.__version__} is a CPU build, without CUDA. "
            "Install a CUDA build of torch, or use cpu."
        )
    if not gpus:
        return (
            "torch has CUDA but sees no GPU. Check the driver with nvidia-smi, "
            "$CUDA_VISIBLE_DEVICES and a container's --gpus, or use cpu."
        )
    if index >= gpus:
        return f"there is no GPU with index {index}. The indices here are 0 to {gpus - 1}."
    return None
