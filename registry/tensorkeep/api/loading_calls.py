"""The calls of `Registry` that read a checkpoint's tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from tensorkeep import records
from tensorkeep.api.base import Calls, Ref, ref_of
from tensorkeep.backend.leases import leased
from tensorkeep.backend.reads import reading, with_key
from tensorkeep.records import Checkpoint
from tensorkeep.signals import Until, postponed

if TYPE_CHECKING:
    import torch


class LoadingCalls(Calls):
    @postponed()
    def load(self, ref: Ref, *, device: str | torch.device = "cpu") -> Any:
        """Read a checkpoint's whole state, as `torch.load` would. No stored code is run.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            device: Where the tensors go: `"cpu"`, `"cuda"`, `"cuda:1"`, `"mps"` or `"auto"`.

        Returns:
            The state with the types and names that it was saved with, in which a module or an
            optimizer is its state dict. A slimmed checkpoint lacks its optimizer's entry.

        Raises:
            NotFoundError: No checkpoint matches.
            CorruptError: It is damaged.
            DeviceError: The device cannot be used.
        """
        from tensorkeep.weights.devices import pick_device
        from tensorkeep.weights.load.new_state import load_state

        chosen = pick_device(device)
        return reading(self._backend, ref_of(ref), lambda s: load_state(s, chosen), Until.WAIT)

    @postponed()
    def weights(
        self,
        ref: Ref,
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype | str | None = None,
        key: str | None = None,
        strip: Iterable[str] = (),
    ) -> OrderedDict[str, Any]:
        """Read the model's weights, and nothing else of the checkpoint.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            device: Where the tensors go: `"cpu"`, `"cuda"`, `"cuda:1"`, `"mps"` or `"auto"`.
            dtype: What the floating-point tensors are converted to, such as `"bfloat16"`.
            key: The entry of the state that holds the weights, such as `"ema"` or
                `"nets/generator"`. By default it is found by its name, or as the only one.
            strip: More prefixes to take off the names, such as `"model."`.

        Returns:
            A state dict whose names are free of the prefixes of DDP, `torch.compile` and the like.

        Raises:
            NotFoundError: No checkpoint matches, or `key` names no state dict.
            MismatchError: The state holds no weights, or several and `key` must choose.
            CorruptError: It is damaged.
            DeviceError: The device cannot be used.

        Example:
            model.load_state_dict(registry.weights("detector@best", device="cuda"))
        """
        from tensorkeep.weights.devices import pick_device
        from tensorkeep.weights.load.new_state import floating_dtype, load_weights

        prefixes = [strip] if isinstance(strip, str) else list(strip)
        ref, key = with_key(self._backend, ref_of(ref), key)
        options = pick_device(device), floating_dtype(dtype), key, prefixes
        return reading(self._backend, ref, lambda s: load_weights(s, *options), Until.WAIT)

    @postponed(Until.CTRL_C)
    def load_into(
        self,
        model: torch.nn.Module,
        ref: Ref,
        *,
        strict: bool = True,
        key: str | None = None,
        skip: Iterable[str] = (),
    ) -> records.LoadReport:
        """Read a checkpoint's weights straight into a model, with no second copy in memory.

        Args:
            model: It may wear other wrappers than the saved one did. Its tensors keep their device
                and dtype.
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.
            strict: If False, names that only one side has are reported and not refused.
            key: The entry of the state that holds the weights, such as `"ema"`.
            skip: Layers or tensors to leave as they are, whatever their shapes.

        Returns:
            The names that were `missing` from the checkpoint, and those that were `unexpected`.

        Raises:
            NotFoundError: No checkpoint matches, or `key` names no state dict.
            MismatchError: Names or shapes differ, all of which are listed; or the state holds
                several models and `key` must choose. The model is unchanged.
            CorruptError: The checkpoint is damaged. The model may be partly loaded.

        Example:
            registry.load_into(model_with_a_new_head, "pretrain@best", skip=["head."])
        """
        from tensorkeep.weights.load.into_module import load_into
        from tensorkeep.weights.names.match import prefixes_to_skip

        ref, key = with_key(self._backend, ref_of(ref), key)
        options = model, key, strict, prefixes_to_skip(skip)
        return reading(self._backend, ref, lambda stored: load_into(stored, *options))

    def lease(self, ref: Ref) -> AbstractContextManager[Checkpoint]:
        """Keep a checkpoint from being removed or slimmed while a `with` block runs.

        Args:
            ref: A reference such as `"detector@latest"`, or a `Checkpoint`.

        Returns:
            A context manager that gives the `Checkpoint`. If the process dies, the lease lapses.

        Raises:
            NotFoundError: On entering the block, if no checkpoint matches.

        Example:
            with registry.lease("detector@latest") as checkpoint:
                registry.load_into(model, checkpoint)
                registry.record(checkpoint, {"accuracy": evaluate(model)})
        """
        return leased(self._backend.holds, ref_of(ref))
