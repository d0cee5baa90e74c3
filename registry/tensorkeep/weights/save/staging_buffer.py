"""Taking the private copy of a state's bytes that is hashed and written."""

from collections.abc import Iterator
from functools import cache, partial

import torch

from tensorkeep.cuda_events import Arrival
from tensorkeep.store.base import PAGE
from tensorkeep.store.draft import ChangedError, Content, Draft
from tensorkeep.store.packs import BLOCK
from tensorkeep.weights.host_memory import allocate, bytes_of, shaped
from tensorkeep.weights.save.capture import BlobGroup, Captured


def _copy(group: BlobGroup, into: torch.Tensor, *, non_blocking: bool = False) -> None:
    first = group.tensors[0]
    if len(group.tensors) > 1:
        flat = [tensor.reshape(-1) for tensor in group.tensors]
        if first.is_cpu:
            torch.cat(flat, out=into.view(first.dtype))
            return
        first = torch.cat(flat)
    shaped(into, first.dtype, first.shape).copy_(first, non_blocking=non_blocking)


class StagingBuffer:
    """A buffer for one whole state, reused from save to save, and pinned if a GPU fills it."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._pinned = False
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def copy(self, captured: Captured) -> Draft:
        """Copy the state, which is then free to change. The draft lasts until the next call."""
        groups = captured.groups
        devices = {group.tensors[0].device for group in groups if group.tensors[0].is_cuda}
        starts = [0]
        for group in groups:
            starts.append(starts[-1] + group.size + -group.size % PAGE)
        buffer = self._reserve(starts.pop(), next(iter(devices), None))
        slots = [buffer[at : at + group.size] for at, group in zip(starts, groups, strict=True)]
        arrivals = [self._copy_from_gpu(device, groups, slots) for device in devices]
        for group, slot in zip(groups, slots, strict=True):
            if not group.tensors[0].is_cuda:
                _copy(group, slot)
        memory = bytes_of(buffer)

        @cache  # Once for the save, and not for each of thousands of blobs.
        def wait() -> None:
            for arrival in arrivals:
                arrival.wait()

        def blocks(start: int, size: int) -> Iterator[memoryview]:
            wait()
            for offset in range(start, start + size, BLOCK):
                yield memory[offset : min(offset + BLOCK, start + size)]

        contents = [
            Content(group.size, partial(blocks, start, group.size), group.optimizer)
            for start, group in zip(starts, groups, strict=True)
        ]
        return Draft(captured.tree, captured.tensors, contents)

    def _reserve(self, size: int, gpu: torch.device | None) -> torch.Tensor:
        pinned = gpu is not None
        if self._buffer is None or len(self._buffer) < size or pinned > self._pinned:
            for stream in self._streams.values():
                stream.synchronize()
            # A state that has grown once will again, as one that holds a log does at each save.
            spare = 0 if self._buffer is None else size // 64 + BLOCK
            self._buffer = None  # Freed first, so that the two never take memory together.
            self._buffer, self._pinned = allocate(size + spare, pinned_for=gpu), pinned
        return self._buffer

    def _copy_from_gpu(
        self, device: torch.device, groups: list[BlobGroup], slots: list[torch.Tensor]
    ) -> Arrival:
        """Queue the copies after the work that made the state, and before any that changes it."""
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        side, training = self._streams[device], torch.cuda.current_stream(device)
        side.wait_stream(training)
        # The device too: leaving only the stream would make a context on the current GPU.
        with torch.cuda.device(device), torch.cuda.stream(side):
            for group, slot in zip(groups, slots, strict=True):
                if group.tensors[0].device == device:
                    _copy(group, slot, non_blocking=True)
            arrival = side.record_event()
            training.wait_event(arrival)
        return Arrival(arrival, device)


def _versions(group: BlobGroup) -> list[int]:
    return [tensor._version for tensor in group.tensors if not tensor.is_inference()]


def _unchanged_blocks(group: BlobGroup, versions: list[int]) -> Iterator[memoryview]:
    """The group's blocks, or `ChangedError` if one of its tensors was written to."""
    for block in _copied_blocks(group):
        if _versions(group) != versions:
            raise ChangedError
        yield block


def _copied_blocks(group: BlobGroup) -> Iterator[memoryview]:
    buffer = allocate(min(group.size, BLOCK))
    if group.size <= BLOCK:
        _copy(group, buffer)
        yield bytes_of(buffer)
        return
    tensor = group.tensors[0]
    for part in tensor.reshape(-1).split(BLOCK // tensor.itemsize):
        block = buffer[: part.nbytes]
        block.view(tensor.dtype).copy_(part)
        yield bytes_of(block)


def streamed(captured: Captured) -> Draft:
    """A draft that copies one block at a time. The state must hold still until it is stored."""
    for device in {group.tensors[0].device for group in captured.groups}:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elif device.type != "cpu":
            # Other backends cannot be read from several threads.
            return StagingBuffer().copy(captured)
    contents = [
        Content(
            group.size,
            partial(_unchanged_blocks, group, _versions(group)),
            group.optimizer,
            steady=False,
        )
        for group in captured.groups
    ]
    return Draft(captured.tree, captured.tensors, contents)
