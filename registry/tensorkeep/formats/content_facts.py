"""What a checkpoint's contents say: its step, its metrics and the config it was trained with."""

import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import torch
from blake3 import blake3

from tensorkeep.formats.filenames import MEASURES, hints, stem
from tensorkeep.formats.reader import Contents, tensors_in

_STEPS = (
    *("global_step", "global_steps", "step", "steps", "iter_num", "iteration", "iter"),
    *("num_updates", "total_steps", "current_step"),
)
_EPOCHS = ("epoch", "current_epoch", "epochs_done")
_SECTIONS = ("trainer_state", "meta", "train_state", "training_state", "extra_state")
_CONFIGS = ("hyper_parameters", "hparams", "config", "cfg", "args", "train_args")
_MEASURE = re.compile(rf"(?<![a-z])(?:{MEASURES})(?![a-z])", re.I)
_SETTING = re.compile(r"(?:scale|scaler|weight|coef|lambda)$", re.I)
_NOT_A_SCORE = re.compile(r"^(step|epoch|learning_rate|grad_norm)$|runtime$|per_second$")


@dataclass(frozen=True)
class Facts:
    step: int | None
    epoch: int | None
    metrics: dict[str, float]


def facts(contents: Contents, file_name: str) -> Facts:
    state = _dict(contents.state)
    sections = [state, *(_dict(state.get(name)) for name in _SECTIONS), contents.header]
    step = _first_count(sections, _STEPS)
    found = [*_own_metrics(state), *_monitored(state, file_name, step), *_logged(state, step)]
    metrics = {k: n for k, v in found if isinstance(k, str) and k and (n := _number(v)) is not None}
    return Facts(step, _first_count(sections, _EPOCHS), metrics)


def embedded_config(state: dict[Any, Any]) -> dict[Any, Any] | None:
    return next(filter(None, (_dict(dict.get(state, name)) for name in _CONFIGS)), None)


def digests(state: dict[Any, Any]) -> list[str]:
    """A hash of the tensors under each top-level key, which does not depend on that key.

    With these, weights that were saved alone are recognized in a checkpoint that has an optimizer
    too.
    """
    entries = _dict(state)
    entries.pop("callbacks", None)  # Lightning's differ between last.ckpt and its twin.
    loose = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
    parts = [loose, *(value for key, value in entries.items() if key not in loose)]
    return sorted({_digest(found) for part in parts if (found := list(tensors_in(part)))})


def _digest(tensors: list[tuple[str, torch.Tensor]]) -> str:
    hasher = blake3(max_threads=blake3.AUTO)
    for path, tensor in sorted(tensors, key=lambda each: each[0]):
        hasher.update(ascii((path, tensor.dtype, tuple(tensor.shape))).encode())
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse().coalesce()
            hasher.update(_bytes(sparse.indices()))
            tensor = sparse.values()
        hasher.update(_bytes(tensor))
    return hasher.hexdigest(16)


def _bytes(tensor: torch.Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def _dict(value: Any) -> dict[Any, Any]:
    if isinstance(value, Namespace):
        return vars(value)
    return dict(dict.items(value)) if isinstance(value, dict) else {}


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor | np.ndarray):
        if not set(value.shape) <= {1} or getattr(value, "is_meta", False):
            return None
        try:
            value = value.item()
        except RuntimeError:  # A packed or sparse type.
            return None
    if isinstance(value, bool) or not isinstance(value, Real):
        return None
    return None if isinstance(value, int) and value.bit_length() > 63 else float(value)


def _first_count(sections: list[dict[Any, Any]], keys: tuple[str, ...]) -> int | None:
    """The first whole number that a section has under one of the keys, tried in order."""
    for value in (section.get(key) for key in keys for section in sections):
        if isinstance(value, str) and re.fullmatch(r"\d{1,15}", value):
            return int(value)
        number = _number(value)
        if number is not None and 0 <= number < 2**53 and number.is_integer():
            return int(number)
    return None


def _own_metrics(state: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """The top-level entries that are named like metrics, and those under `metrics`."""
    for key, value in state.items():
        # A dot marks the name of a weight, such as "loss.weight" in a bare state dict.
        is_name = isinstance(key, str) and "." not in key
        if is_name and _MEASURE.search(key) and not _SETTING.search(key):
            yield key, value
    for name in ("train_metrics", "metrics"):
        yield from _dict(state.get(name)).items()


def _monitored(
    state: dict[Any, Any], file_name: str, step: int | None
) -> Iterator[tuple[Any, Any]]:
    """Lightning's score for this very file. Its `current_score` may be of an earlier one."""
    for callback in map(_dict, _dict(state.get("callbacks")).values()):
        scores = {
            PureWindowsPath(path[-255:]).name: score
            for path, score in _dict(callback.get("best_k_models")).items()
            if isinstance(path, str)
        }
        if file_name in scores:
            yield callback.get("monitor"), scores[file_name]
        elif not hints(stem(file_name)).last:  # The file may have been renamed.
            for name, score in scores.items():
                named = hints(stem(name))
                here = step if named.step is not None else _number(state.get("epoch"))
                if here is not None and named.position == here:
                    yield callback.get("monitor"), score


def _logged(state: dict[Any, Any], step: int | None) -> Iterator[tuple[Any, Any]]:
    """What the Transformers `Trainer` logged at this step."""
    history = _dict(state.get("trainer_state")).get("log_history")
    for entry in map(_dict, history if isinstance(history, list) else []):
        if _number(entry.get("step")) == step:
            for key, value in entry.items():
                if not _NOT_A_SCORE.search(str(key)):
                    yield key, value
