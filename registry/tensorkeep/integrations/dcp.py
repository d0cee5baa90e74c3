"""A registry as the storage of `torch.distributed.checkpoint`."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    SavePlan,
    SavePlanner,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from tensorkeep.api.registry import Registry, backend_of
from tensorkeep.api.run import Run, owned_run_of
from tensorkeep.backend.reads import reading
from tensorkeep.distributed.join import Joined, Share
from tensorkeep.distributed.shards import Shard, ShardCapturer
from tensorkeep.errors import ConflictError, InvalidInputError
from tensorkeep.records import Checkpoint
from tensorkeep.store import tree
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights import entries
from tensorkeep.weights.load.crop import CroppedCheckpoint
from tensorkeep.weights.load.into_tensors import dtype_named, transfer
from tensorkeep.weights.load.new_state import load_nodes
from tensorkeep.weights.save.capture import Captured
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

__all__ = ["RegistryReader", "RegistryWriter"]

T = TypeVar("T")


def _done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


class _WithoutCheckpointId:
    """DCP's `checkpoint_id` is a path, which means nothing to a registry."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise InvalidInputError(
                f"A registry has no place for checkpoint_id={checkpoint_id!r}. Leave it out: the "
                "writer takes a step, and the reader a reference."
            )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


class RegistryWriter(_WithoutCheckpointId, StorageWriter):
    """Makes one `dcp.save` or `dcp.async_save` write a checkpoint of a run.

    Every rank makes one. Give DCP no `checkpoint_id`. DCP wraps an error of the save in its own
    `CheckpointException`.

    Args:
        run: The run to save to. With several ranks, start it with `distributed=True`.
        step: The whole number that names the checkpoint, as in `"detector@1200"`.
        metrics: Numbers that `@best` and policies rank it by. They are logged too.

    Attributes:
        checkpoint: The `Checkpoint`, once the save has ended; None before.

    Example:
        with registry.start_run("detector") as run:
            writer = RegistryWriter(run, step=100, metrics={"val_loss": 0.4})
            dcp.save({"model": model.state_dict()}, storage_writer=writer)
    """

    def __init__(self, run: Run, *, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        self.checkpoint: Checkpoint | None = None
        self._run, self._step, self._metrics = owned_run_of(run), step, metrics

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if len(plans) != self._run.ranks.size:
            raise InvalidInputError(
                f"{len(plans)} ranks take part in this save, but the run has "
                f"{self._run.ranks.size}. Pass distributed=True to start_run on every rank, and "
                "save from all of them, with collectives."
            )
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # Commit here, since `finish` runs on one rank only and every rank must learn the outcome.
        capture = partial(_capture, plan, planner)
        self.checkpoint = self._run.save_captured(
            capture, _join, self._step, self._metrics, background=False
        ).result()
        return _done(
            [WriteResult(item.index, item.tensor_storage_size() or 0, None) for item in plan.items]
        )

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        pass


def _capture(plan: SavePlan, planner: SavePlanner) -> Captured:
    """Capture what this rank writes. Its tree is a pair: all its paths, and its written nodes."""
    paths: dict[str, Where] = plan.planner_data or {}
    optimizers = {
        path[: path.index("param_groups")] for path in paths.values() if "param_groups" in path
    }
    capturer, written = ShardCapturer(), []
    for item in plan.items:
        path = paths.get(item.index.fqn, (item.index.fqn,))
        value: Any = planner.resolve_data(item)
        if item.tensor_data:
            start, whole = item.tensor_data.chunk.offsets, item.tensor_data.size
            value = Shard(value.detach(), [*start], [*whole])
        else:
            # The planner has only just pickled it, in this process. It is stored as a plain value.
            value = torch.load(io.BytesIO(value.getvalue()), weights_only=False)
        capturer.in_optimizer = any(path[:n] in optimizers for n in range(1, len(path)))
        written.append((path, capturer.encode(value, path)))
    return capturer.captured((list(paths.values()), written))


@dataclass
class _Leaf:
    """Marks a node that is already encoded, to tell it from the dicts around it."""

    node: Node


class _NestedEncoder(tree.Encoder):
    """Encodes the nested dicts that `_join` builds from DCP's flat paths."""

    def encode(self, value: Any, where: Where = ()) -> Node:
        if isinstance(value, _Leaf):
            return value.node
        if type(next(iter(value), None)) is int:  # A list, from which DCP drops empty dicts.
            return [self.encode(value.get(i, {}), (*where, i)) for i in range(max(value) + 1)]
        node = self._mapping(value, where)
        return node | {"optimizer": True} if where and "param_groups" in value else node


def _join(shares: Sequence[Share]) -> Joined:
    """Merge the ranks' shares into one tree, nested as the state was before DCP flattened it."""
    joined = Joined()
    nodes: dict[Where, Node] = {}
    for share in shares:
        for path, node in share.tree[1]:
            if path not in nodes:
                nodes[path] = joined.take(share, node)
            elif entries.is_tensor(node):
                joined.add_pieces(nodes[path]["index"], share, node["index"])
    nested: dict[Any, Any] = {}
    for path in dict.fromkeys([*(path for share in shares for path in share.tree[0]), *nodes]):
        if path in nodes:
            parent = nested
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = _Leaf(nodes[path])
    joined.tree = _NestedEncoder().encode(nested)
    return joined


def _is_nested(node: Node) -> bool:
    """Whether DCP looks inside it, rather than take it as one value."""
    return tree.is_mapping(node) or (
        type(node) is list and any(entries.is_tensor(item) or _is_nested(item) for item in node)
    )


def _leaves(node: Node, where: Where, *, optimizers: bool) -> Iterator[tuple[Where, Node]]:
    if not _is_nested(node):
        yield where, node
    elif optimizers or not entries.is_optimizer(node):
        for key, child in tree.children(node):
            path = (*where, key if type(node) is list else str(key))
            yield from _leaves(child, path, optimizers=optimizers)


def _flattened(stored: StoredCheckpoint) -> dict[str, tuple[Where, Node]]:
    """Each value's path and node, by the dotted name that DCP knows it under."""
    leaves = _leaves(stored.manifest.tree, (), optimizers=not stored.checkpoint.slimmed)
    return {".".join(map(str, path)): (path, node) for path, node in leaves}


def _metadata(stored: StoredCheckpoint) -> Metadata:
    described: dict[str, TensorStorageMetadata | BytesStorageMetadata] = {}
    leaves = _flattened(stored)
    for name, (_, node) in leaves.items():
        described[name] = BytesStorageMetadata()
        if entries.is_tensor(node):
            saved = stored.manifest.tensors[node["index"]]
            size = torch.Size(saved.shape)
            whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            properties = TensorProperties(dtype_named(saved.dtype))
            described[name] = TensorStorageMetadata(properties, size, [whole])
    return Metadata(described, {name: path for name, (path, _) in leaves.items()})


def _read(plan: LoadPlan, planner: LoadPlanner, stored: StoredCheckpoint) -> None:
    cropped, leaves = CroppedCheckpoint.of(stored), _flattened(stored)
    tensors = [item for item in plan.items if item.type is LoadItemType.TENSOR]
    others = [item for item in plan.items if item.type is not LoadItemType.TENSOR]
    targets = [planner.resolve_tensor(item).detach() for item in tensors]
    boxes = [
        cropped.crop(leaves[item.storage_index.fqn][1]["index"], item.storage_offsets, item.lengths)
        for item in tensors
    ]
    transfer(cropped, zip(boxes, targets, strict=True))
    for item, target in zip(tensors, targets, strict=True):
        planner.commit_tensor(item, target)
    values = load_nodes(stored, [leaves[item.storage_index.fqn][1] for item in others])
    for item, value in zip(others, values, strict=True):
        buffer = io.BytesIO()
        torch.save(value, buffer)
        buffer.seek(0)
        planner.load_bytes(item, buffer)


class RegistryReader(_WithoutCheckpointId, StorageReader):
    """Makes `dcp.load` read a checkpoint from a registry, however it was saved.

    Every rank makes one. Give DCP no `checkpoint_id`. The load fails if the ranks would read
    different checkpoints, so name a step or an id while the run is still saving.

    Args:
        registry: The registry that holds the checkpoint.
        ref: A reference such as `"detector@1200"`, or a `Checkpoint`.

    Attributes:
        checkpoint: The `Checkpoint` that `ref` named when the reader was made.

    Raises:
        NotFoundError: No checkpoint matches.
        CorruptError: Its manifest is damaged.

    Example:
        state = {"model": model.state_dict()}
        dcp.load(state, storage_reader=RegistryReader(registry, "detector@100"))
    """

    def __init__(self, registry: Registry, ref: str | Checkpoint) -> None:
        self.checkpoint = registry.get(ref)
        self._backend = backend_of(registry)
        # Read here, because DCP turns what `read_metadata` raises into an AssertionError.
        self._metadata = reading(self._backend, self.checkpoint.ref, _metadata)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self.checkpoint.ref)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len(refs := {plan.storage_data for plan in plans}) > 1:
            raise ConflictError(
                f"The ranks would load different checkpoints: {', '.join(sorted(refs))}. Name a "
                "step or an id, which does not move while a run saves."
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        reading(self._backend, self.checkpoint.ref, partial(_read, plan, planner))
        return _done(None)
