"""Communication among the ranks of a run: all report to rank 0, which answers.

The ranks have a gloo group of their own, so a save in the background never meets the training's
collectives. Messages go between two ranks at a time, so that rank 0 can still tell the others when
one has died. A busy rank sends a message at intervals, so the group's timeout limits how long a
rank may be silent, and not how long a save may take.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from tensorkeep import errors
from tensorkeep.errors import InvalidInputError, TensorkeepError, UnavailableError
from tensorkeep.periodic import PeriodicTask

T = TypeVar("T")
R = TypeVar("R")


class _Report(NamedTuple):
    doing: str
    value: Any = None
    error: TensorkeepError | None = None


_BUSY = _Report("busy")
"""To rank 0: the sender is still at work. From rank 0: some rank still is, so report again."""


def _portable(error: BaseException, rank: int) -> TensorkeepError:
    """The error as the other ranks raise it."""
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__ and issubclass(kind, TensorkeepError):
            return kind(f"On rank {rank}: {error}")
    return UnavailableError(f"Rank {rank} failed with {error!r}. Its own traceback tells more.")


def _lost(rank: int) -> UnavailableError:
    return UnavailableError(
        f"Rank {rank} has died, closed the run, or kept the others waiting past the process "
        "group's timeout. Every rank must call save and restore. If one died, start the job "
        "again: resume=True continues from the last whole checkpoint."
    )


class Ranks:
    """The ranks that share a run. With no arguments, this process alone.

    Each call takes `doing`, the name of the user's call, to detect ranks that make different ones.
    """

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None, timeout: float = 0) -> None:
        self.rank, self.size, self._group = rank, size, group
        self._interval = timeout / 4
        """The seconds between the signs of life that a busy rank gives."""
        self._missing: int | None = None
        """The first rank that was lost, or this one after `close`."""

    @staticmethod
    def of_process_group() -> "Ranks":
        """The ranks of the default process group, with its timeout. All must call this."""
        import torch.distributed as dist

        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
            return Ranks()
        world: Any = dist.group.WORLD
        options = getattr(world._get_backend(world._device_types[0]), "options", None)
        timeout = getattr(options, "_timeout", None) or dist.constants.default_pg_timeout
        group = dist.new_group(backend="gloo", timeout=timeout)
        return Ranks(dist.get_rank(), dist.get_world_size(), group, timeout.total_seconds())

    def all(self, doing: str, work: Callable[[], T]) -> T:
        """Do `work` on every rank and return this rank's result. If one fails, all raise."""
        results: list[T] = []
        self.decide(doing, lambda: results.append(work()), lambda _: None)
        return results.pop()

    def lead(self, doing: str, work: Callable[[], R]) -> R:
        """Do `work` on rank 0, and return its result on every rank."""
        return self.decide(doing, lambda: None, lambda _: work())

    def decide(self, doing: str, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Do `work` on every rank and `decide` on rank 0, whose result or failure all get."""
        if self.size == 1:
            return decide([work()])
        if self._missing is not None:
            raise _lost(self._missing)
        try:
            with PeriodicTask(self._say_working, self._interval):
                report = _Report(doing, work())
        except Exception as error:
            with suppress(TensorkeepError):
                self._exchange(_Report(doing, error=_portable(error, self.rank)), decide)
            raise
        return self._exchange(report, decide)

    def highest(self, value: int) -> int:
        """The highest of the ranks' values, in one collective. Not for a group that saves use."""
        if self.size == 1:
            return value
        import torch
        import torch.distributed as dist

        tensor = torch.tensor([value], device="cpu")
        if self._group is not None:
            with suppress(RuntimeError):
                self._group.allreduce([tensor], dist.ReduceOp.MAX).wait()
                return int(tensor)
        self.close()  # Whoever waits for this rank then fails at once.
        raise UnavailableError(
            "Another rank has died, closed the run, or kept this one waiting past the process "
            "group's timeout. Every rank must call should_stop, equally often. If one died, start "
            "the job again: resume=True continues from the last whole checkpoint."
        )

    def _say_working(self) -> None:
        if self.rank:
            self._send(0, _BUSY)
            self._receive(0)
        else:
            self._collect()
            self._ask_again()

    def _say_deciding(self) -> None:
        self._ask_again()
        self._collect()

    def _collect(self) -> list[_Report]:
        return [self._receive(rank) for rank in range(1, self.size)]

    def _ask_again(self) -> None:
        for rank in range(1, self.size):
            self._send(rank, _BUSY)

    def _exchange(self, report: _Report, decide: Callable[[list[Any]], R]) -> R:
        """Send this rank's report, and return or raise rank 0's answer once all have reported."""
        if self.rank:
            answer = _BUSY
            while answer.doing == _BUSY.doing:
                self._send(0, report)
                answer = self._receive(0)
            if answer.error:
                raise answer.error
            result: R = answer.value
            return result
        reports = [report, *self._collect()]
        while any(each.doing == _BUSY.doing for each in reports):
            self._ask_again()
            reports = [report, *self._collect()]
        try:
            failure = _first_failure(reports)
            if failure is None:
                with PeriodicTask(self._say_deciding, self._interval):
                    result = decide([each.value for each in reports])
        except Exception as error:
            self._answer(_Report(report.doing, error=_portable(error, 0)))
            raise
        self._answer(_Report(report.doing, None if failure else result, failure))
        if failure:
            raise failure
        return result

    def _answer(self, answer: _Report) -> None:
        for rank in range(1, self.size):
            self._send(rank, answer)
        if self._missing is not None:
            self.close()  # Whoever goes on to wait for rank 0 then fails at once.

    def _send(self, rank: int, report: _Report) -> None:
        import torch

        data = torch.frombuffer(bytearray(pickle.dumps(report)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            self._pass("send", tensor, rank)

    def _receive(self, rank: int) -> _Report:
        import torch

        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        if self._pass("recv", size, rank):
            data = bytearray(int(size))
            if self._pass("recv", torch.frombuffer(data, dtype=torch.uint8), rank):
                report: _Report = pickle.loads(data)
                return report
        return _Report("", error=_lost(rank))

    def _pass(self, way: str, tensor: Any, rank: int) -> bool:
        """Send or receive one tensor. False if the other rank is lost.

        It calls the group's own methods, since they still work after `destroy_process_group`.
        """
        if self._missing == rank:
            return False
        try:
            getattr(self._group, way)([tensor], rank, 0).wait()
        except RuntimeError:
            self._missing = rank if self._missing is None else self._missing
            return False
        return True

    def close(self) -> None:
        """Leave the group, without waiting for the other ranks."""
        group, self._group = self._group, None
        if group is not None:
            import torch.distributed as dist

            self._missing = self.rank if self._missing is None else self._missing
            if dist.is_initialized():
                with suppress(ValueError):  # It was destroyed with an earlier default group.
                    dist.destroy_process_group(group)


def _first_failure(reports: list[_Report]) -> TensorkeepError | None:
    for rank, report in enumerate(reports):
        if report.error:
            return report.error
        if report.doing != reports[0].doing:
            return InvalidInputError(
                f"Rank 0 called {reports[0].doing} while rank {rank} called {report.doing}. "
                "With distributed=True every rank makes the same calls, in the same order."
            )
    return None
