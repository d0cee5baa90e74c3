"""Choosing a device, and saying why one cannot be used."""

import torch

from tensorkeep.errors import DeviceError


def pick_device(device: str | int | torch.device = "auto") -> torch.device:
    """Choose a device, or check that the one asked for can be used.

    Args:
        device: `"auto"` takes CUDA, else MPS, else the CPU. Otherwise `"cpu"`, `"cuda"`,
            `"cuda:N"`, `"mps"`, the index of a CUDA GPU, or a `torch.device`. Such a choice never
            falls back to another device.

    Returns:
        The device. A CUDA device always has an index: the current GPU's, if none was given.

    Raises:
        DeviceError: It is none of those, or this machine or this build of torch lacks it. The
            message says which, and what to do.

    Example:
        model.to(tk.pick_device())
    """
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
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if problem := cuda_problem(int(index or 0), torch.backends.cuda.is_built(), gpus):
            raise DeviceError(f"Cannot use {device}: {problem}")
        return torch.device("cuda", int(index) if index else torch.cuda.current_device())
    if kind == "mps" and not torch.backends.mps.is_available():
        raise DeviceError(
            "Cannot use mps: it needs a Mac with a Metal GPU and a torch built for it. "
            "Use cpu, or auto to take the best device there is."
        )
    return torch.device(kind)


def cuda_problem(index: int, built: bool, gpus: int) -> str | None:
    """Why that GPU cannot be used, or None if it can. `built` is whether torch has CUDA."""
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
