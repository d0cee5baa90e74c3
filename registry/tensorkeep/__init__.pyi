"""The public names. Type checkers read this file, and `__init__.py` makes `__all__` from it."""

from .api.registry import Registry as Registry
from .api.run import Run as Run
from .configs import flatten_config as flatten_config, load_config as load_config
from .errors import (
    ConflictError as ConflictError,
    CorruptError as CorruptError,
    DeviceError as DeviceError,
    InvalidInputError as InvalidInputError,
    MismatchError as MismatchError,
    NotFoundError as NotFoundError,
    PlanChangedError as PlanChangedError,
    TensorkeepError as TensorkeepError,
    UnavailableError as UnavailableError,
)
from .evaluate.fingerprint import was_scored as was_scored
from .metrics.series import Series as Series
from .metrics.stats import Stats as Stats
from .records import (
    Attachment as Attachment,
    Attempt as Attempt,
    Checkpoint as Checkpoint,
    CompactReport as CompactReport,
    CopyReport as CopyReport,
    Damage as Damage,
    Decision as Decision,
    Diff as Diff,
    Discard as Discard,
    Evaluation as Evaluation,
    Event as Event,
    GcReport as GcReport,
    LoadReport as LoadReport,
    ModelVersion as ModelVersion,
    Pass as Pass,
    Permissions as Permissions,
    Plan as Plan,
    Point as Point,
    RebuildReport as RebuildReport,
    RegisteredVersion as RegisteredVersion,
    RunInfo as RunInfo,
    Standing as Standing,
    Status as Status,
    Summary as Summary,
    SyncReport as SyncReport,
    TensorChange as TensorChange,
    TensorInfo as TensorInfo,
    TensorSummary as TensorSummary,
    Trashed as Trashed,
    TrashedRun as TrashedRun,
    Usage as Usage,
    VerifyReport as VerifyReport,
)
from .retention.policy import Keep as Keep
from .samples.inspector import Inspector as Inspector, Node as Node, Sample as Sample
from .samples.sequence import Samples as Samples
from .samples.statistics import Statistics as Statistics
from .settings import num_workers as num_workers
from .units import format_size as format_size
from .weights.devices import pick_device as pick_device
from .weights.names.prefixes import normalize as normalize
from .weights.signature import Signature as Signature
from .weights.stateful import RandomState as RandomState
