"""Decide whether the checkpoint or the job is at fault when a watcher cannot score a checkpoint.

Once its evaluation is recorded as failed, a checkpoint may be pruned without a score. So it is
blamed only when there is evidence that the job itself works.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tensorkeep.errors import DeviceError, InvalidInputError
from tensorkeep.evaluate.evaluator import Evaluator
from tensorkeep.evaluate.watcher import UNSCORABLE, Scored, SetupError
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.tasks import Progress

# torch reports most faults of the machine as a plain RuntimeError, so the message has to tell.
_MACHINE_MESSAGES = re.compile(
    r"out of memory|allocate memory|not enough memory|bad_alloc|DataLoader (worker|timed out)"
    r"|\b(CUDA|HIP|XPU|cuDNN|NCCL)( \w+)? error|CU(BLAS|DNN|SOLVER)_STATUS|MPS backend",
    re.IGNORECASE,
)
_MACHINE_ERRORS = (MemoryError, OSError, DeviceError, torch.OutOfMemoryError)


def score_fairly(evaluator: Evaluator, ref: str, progress: Progress | None) -> Scored:
    """Call `evaluator(ref)`, but raise SetupError unless a failure is clearly the checkpoint's."""
    try:
        with _stop_on_machine_fault():
            return evaluator(ref, progress)
    except SetupError:
        raise
    except UNSCORABLE as error:
        # The traceback's frames hold the failed attempt's tensors, and so the device's memory.
        for cause in _causes(error):
            traceback.clear_frames(cause.__traceback__)
        if not _job_works(evaluator, evaluator.backend.checkpoints.get(ref), progress):
            raise SetupError(str(error)) from error
    # The job works. Try the checkpoint again, because the first failure may have been transient.
    with _stop_on_machine_fault():
        return evaluator(ref, progress)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _is_machine_fault(cause: BaseException) -> bool:
    # AcceleratorError is matched by name, because older releases of torch do not have it.
    if isinstance(cause, _MACHINE_ERRORS) or type(cause).__name__ == "AcceleratorError":
        return True
    return isinstance(cause, RuntimeError) and bool(_MACHINE_MESSAGES.search(str(cause)))


@contextmanager
def _stop_on_machine_fault() -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, DeviceError) as error:
        if any(map(_is_machine_fault, _causes(error))):
            raise SetupError(str(error)) from error
        raise


def _job_works(evaluator: Evaluator, checkpoint: Checkpoint, progress: Progress | None) -> bool:
    """Whether a new model can load some checkpoint, and can be scored with no weights loaded.

    It tries to load this checkpoint, then the run's first, then the run's last.
    """
    saved = evaluator.backend.checkpoints.find(Target(checkpoint.project, checkpoint.run))
    others = [each for each in saved if each.id != checkpoint.id]
    for each in (checkpoint, *others[:1], *others[1:][-1:]):
        evaluator.drop_model()
        try:
            evaluator.load(each)
        except UNSCORABLE:
            continue
        try:
            evaluator.rehearse(each, progress)
        except UNSCORABLE:
            return False
        return True
    return False
