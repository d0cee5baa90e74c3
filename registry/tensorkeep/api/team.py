"""The ranks of a run, and the one way in which they talk: all report to rank 0, which answers.

They have a gloo group of their own, so a save in the background never meets the training's
collectives. Messages go between two ranks at a time, so that rank 0 can still tell the living
when one has died.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from tensorkeep import errors
from tensorkeep.errors import InvalidInputError, TensorkeepError, UnavailableError

T = TypeVar("T")
R = TypeVar("R")


class _Report(NamedTuple):
    doing: str
    value: Any = None
    error: TensorkeepError | None = None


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


class Team:
    """By default, this process alone."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group
        self._missing: int | None = None

    @staticmethod
    def of_all_ranks() -> "Team":
        """Every rank must call this. It waits for the others as long as the default group does."""
        import torch.distributed as dist

        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
            return Team()
        world: Any = dist.group.WORLD
        options = getattr(world._get_backend(world._device_types[0]), "options", None)
        group = dist.new_group(backend="gloo", timeout=getattr(options, "_timeout", None))
        return Team(dist.get_rank(), dist.get_world_size(), group)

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
            report = _Report(doing, work())
        except Exception as error:
            with suppress(TensorkeepError):
                self._exchange(_Report(doing, error=_portable(error, self.rank)), decide)
            raise
        return self._exchange(report, decide)

    def _exchange(self, report: _Report, decide: Callable[[list[Any]], R]) -> R:
        if self.rank:
            self._send(0, report)
            answer = self._receive(0)
            if answer.error:
                raise answer.error
            result: R = answer.value
            return result
        reports = [report, *map(self._receive, range(1, self.size))]
        try:
            failure = _first_failure(reports)
            if failure is None:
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
        """Through the group's own methods, which outlast `destroy_process_group`."""
        if self._missing == rank:
            return False
        try:
            getattr(self._group, way)([tensor], rank, 0).wait()
        except RuntimeError:
            self._missing = rank if self._missing is None else self._missing
            return False
        return True

    def close(self) -> None:
        """Hang up, without waiting for anyone."""
        group, self._group = self._group, None
        if group is not None:
            import torch.distributed as dist

            self._missing = self.rank if self._missing is None else self._missing
            if dist.is_initialized():
                with suppress(ValueError):  # It went with an earlier default group.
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
