"""A checkpoint registry for PyTorch teams. Each name is imported when it is first used."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorkeep.api.registry import Registry
    from tensorkeep.api.run import Run
    from tensorkeep.configs import load_config
    from tensorkeep.errors import (
        ConflictError,
        CorruptError,
        DeviceError,
        InvalidInputError,
        MismatchError,
        NotFoundError,
        TensorkeepError,
        UnavailableError,
    )
    from tensorkeep.metrics.series import Series
    from tensorkeep.metrics.stats import Stats
    from tensorkeep.records import (
        Attachment,
        Attempt,
        Checkpoint,
        CompactReport,
        Damage,
        Decision,
        Diff,
        Evaluation,
        Event,
        GcReport,
        LoadReport,
        ModelVersion,
        Pass,
        Plan,
        Point,
        RebuildReport,
        RunInfo,
        Status,
        Summary,
        SyncReport,
        TensorChange,
        TensorInfo,
        TensorSummary,
        Trashed,
        Usage,
        VerifyReport,
    )
    from tensorkeep.retention.policy import Keep
    from tensorkeep.samples.inspector import Inspector, Node, Sample
    from tensorkeep.samples.sequence import Samples
    from tensorkeep.samples.statistics import Statistics
    from tensorkeep.settings import num_workers
    from tensorkeep.weights.devices import pick_device
    from tensorkeep.weights.prefixes import normalize
    from tensorkeep.weights.signature import Signature
    from tensorkeep.weights.stateful import RandomState

__all__ = [
    "Attachment",
    "Attempt",
    "Checkpoint",
    "CompactReport",
    "ConflictError",
    "CorruptError",
    "Damage",
    "Decision",
    "DeviceError",
    "Diff",
    "Evaluation",
    "Event",
    "GcReport",
    "Inspector",
    "InvalidInputError",
    "Keep",
    "LoadReport",
    "MismatchError",
    "ModelVersion",
    "Node",
    "NotFoundError",
    "Pass",
    "Plan",
    "Point",
    "RandomState",
    "RebuildReport",
    "Registry",
    "Run",
    "RunInfo",
    "Sample",
    "Samples",
    "Series",
    "Signature",
    "Statistics",
    "Stats",
    "Status",
    "Summary",
    "SyncReport",
    "TensorChange",
    "TensorInfo",
    "TensorSummary",
    "TensorkeepError",
    "Trashed",
    "UnavailableError",
    "Usage",
    "VerifyReport",
    "load_config",
    "normalize",
    "num_workers",
    "pick_device",
]

_HOMES = {
    "Registry": "api.registry",
    "Run": "api.run",
    "load_config": "configs",
    "Series": "metrics.series",
    "Stats": "metrics.stats",
    "Keep": "retention.policy",
    "Inspector": "samples.inspector",
    "Node": "samples.inspector",
    "Sample": "samples.inspector",
    "Samples": "samples.sequence",
    "Statistics": "samples.statistics",
    "num_workers": "settings",
    "pick_device": "weights.devices",
    "normalize": "weights.prefixes",
    "Signature": "weights.signature",
    "RandomState": "weights.stateful",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tensorkeep' has no attribute {name!r}")
        home = _HOMES.get(name, "errors" if name.endswith("Error") else "records")
        globals()[name] = getattr(_import_module(f"tensorkeep.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
