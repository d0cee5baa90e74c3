"""Making one checkpoint of the shares that the ranks wrote, and finding a rank's view in it.

The tree is rank 0's. Its root lists under `ranks`, for each further rank, the `[path, node]` pairs
in which that rank differs. A path is a list of positions in `items`.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorkeep.errors import InvalidInputError
from tensorkeep.store import tree
from tensorkeep.store.manifest import BlobRef, Piece, Tensor
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights import entries


class Share(NamedTuple):
    """What one rank wrote. Its tensors and blobs are numbered for that rank alone."""

    tree: Node
    tensors: list[Tensor]
    joint: set[int]
    """The tensors that all ranks have in common, sharded or replicated. The rest are its own."""
    blobs: list[BlobRef]


class Joined:
    """The tensors and blobs of a checkpoint, as they are taken from the shares."""

    def __init__(self) -> None:
        self.tree: Node = None
        self.tensors: list[Tensor] = []
        self._blobs: dict[BlobRef, int] = {}
        self._taken: dict[tuple[int, int], int] = {}
        self._starts: set[tuple[int, ...]] = set()

    @property
    def blobs(self) -> list[BlobRef]:
        return list(self._blobs)

    def take(self, share: Share, node: Node) -> Node:
        """A node of the share, with its tensors numbered as in the checkpoint."""
        if type(node) is list:
            return [self.take(share, item) for item in node]
        if type(node) is not dict:
            return node
        if "optimizers" in node.get("notes", ()):
            node = node | {"notes": node["notes"].copy()}
            node["items"], noted = self.take(share, node["items"]), node["notes"]["optimizers"]
            node["notes"]["optimizers"] = [
                [where, [kind, [self._number(share, each) for each in indices]]]
                for where, (kind, indices) in noted
            ]
            return node
        if "items" in node:
            return node | {"items": self.take(share, node["items"])}
        if "index" not in node:
            return node
        index = self._taken.setdefault((id(share), node["index"]), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(share.tensors[node["index"]]._replace(pieces=[]))
            self.add_pieces(index, share, node["index"])
        return node | {"index": index}

    def _number(self, share: Share, index: int | None) -> int | None:
        return None if index is None else self.take(share, {"index": index})["index"]

    def add_pieces(self, index: int, share: Share, theirs: int) -> None:
        """Add the pieces of the share's tensor `theirs` to tensor `index`, skipping duplicates."""
        for piece in share.tensors[theirs].pieces:
            place = (index, *(piece.start or [0] * len(self.tensors[index].shape)))
            if place not in self._starts:
                self._starts.add(place)
                blob = self._blobs.setdefault(share.blobs[piece.blob], len(self._blobs))
                self.tensors[index].pieces.append(piece._replace(blob=blob))


def _items(node: Node) -> list[Node]:
    items: list[Node] = node if type(node) is list else node["items"]
    return items


def _aligned(ours: Node, theirs: Node) -> list[Node] | None:
    """The children of `theirs` in the order of `ours`; None if the two differ in form."""
    if type(ours) is list and type(theirs) is list:
        return theirs if len(ours) == len(theirs) else None
    if not (tree.is_mapping(ours) and tree.is_mapping(theirs)):
        both = all(type(node) is dict and "items" in node for node in (ours, theirs))
        same = both and ours | {"items": 0} == theirs | {"items": 0}
        return _aligned(ours["items"], theirs["items"]) if same else None
    if ours["keys"] == theirs["keys"]:
        return _items(theirs)
    by_key = dict(zip(map(json.dumps, theirs["keys"]), theirs["items"], strict=True))
    keys = [*map(json.dumps, ours["keys"])]
    return [by_key[key] for key in keys] if by_key.keys() == set(keys) else None


class _Comparison:
    """Walks a further rank's tree beside rank 0's, adding its shards and noting what differs."""

    def __init__(self, joined: Joined, joint: set[int], share: Share, rank: int) -> None:
        self._joined, self._joint, self._share, self._rank = joined, joint, share, rank
        self._blobs = joined.blobs

    def differences(self, ours: Node, theirs: Node, path: list[int], where: Where) -> Iterator[Any]:
        """The `[path, node]` pairs in which the further rank differs from rank 0."""
        if (items := _aligned(ours, theirs)) is not None:
            for position, (key, child) in enumerate(tree.children(ours)):
                yield from self.differences(
                    child, items[position], [*path, position], (*where, key)
                )
        elif not self._is_same(ours, theirs):
            if (
                entries.tensor_indices(ours) & self._joint
                or entries.tensor_indices(theirs) & self._share.joint
            ):
                raise InvalidInputError(
                    f"{tree.describe(where)} has other names, shapes or dtypes on rank "
                    f"{self._rank} than on rank 0, so nothing was saved. Models and optimizers "
                    "must be replicated or made of DTensors. For pipeline stages, use dcp.save "
                    "with tensorkeep.integrations.dcp."
                )
            yield [path, self._joined.take(self._share, theirs)]

    def _is_same(self, ours: Node, theirs: Node) -> bool:
        """Whether two nodes agree. For a joint tensor this also adds the rank's shards."""
        if not all(type(node) is dict and "index" in node for node in (ours, theirs)):
            same = type(ours) is type(theirs) and ours == theirs
            return same and not entries.tensor_indices(ours)
        index, other = ours["index"], theirs["index"]
        a, b = self._joined.tensors[index], self._share.tensors[other]
        if ours | {"index": other} != theirs or (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        if index in self._joint and other in self._share.joint:
            self._joined.add_pieces(index, self._share, other)
            return True
        return _content(a.pieces, self._blobs) == _content(b.pieces, self._share.blobs)


def _content(pieces: list[Piece], blobs: list[BlobRef]) -> list[tuple[str, int]]:
    return [(blobs[piece.blob].id, piece.offset) for piece in pieces]


def _is_covered(tensor: Tensor) -> bool:
    """Whether its pieces, which all start at different places, make a grid with no gap."""
    if not tensor.sharded:
        return len(tensor.pieces) == min(tensor.size, 1)
    counts = []
    for axis, length in enumerate(tensor.shape):
        cuts = sorted(
            {(p.start[axis], p.shape[axis]) for p in tensor.pieces if p.start and p.shape}
        )
        if [*(start for start, _ in cuts), length] != [0, *map(sum, cuts)]:
            return False
        counts.append(len(cuts))
    return math.prod(counts) == len(tensor.pieces)


def join(shares: Sequence[Share]) -> Joined:
    """Make one checkpoint of the shares, which are in the order of their ranks."""
    joined, first = Joined(), shares[0]
    root = joined.take(first, first.tree)
    joint = entries.tensor_indices(
        joined.take(first, [{"index": index} for index in sorted(first.joint)])
    )
    ranks = [
        list(_Comparison(joined, joint, share, rank).differences(root, share.tree, [], ()))
        for rank, share in enumerate(shares[1:], start=1)
    ]
    if broken := {index for index in joint if not _is_covered(joined.tensors[index])}:
        where = next(where for where, index in entries.tensor_paths(root) if index in broken)
        raise InvalidInputError(
            f"The shards of {tree.describe(where)} overlap or leave gaps, so nothing was saved. "
            "Redistribute it to Shard or Replicate first."
        )
    if type(root) is not dict and any(ranks):
        raise InvalidInputError("A state that differs between ranks must be a dict.")
    joined.tree = root | {"ranks": ranks} if type(root) is dict and ranks else root
    return joined


def saved_ranks(root: Node) -> int:
    """How many ranks saved the checkpoint."""
    return 1 + len(root.get("ranks", ())) if type(root) is dict else 1


def view_of(root: Node, rank: int) -> Node:
    """The tree as that rank saved it. A rank that did not take part gets rank 0's."""
    for path, node in root["ranks"][rank - 1] if 0 < rank < saved_ranks(root) else ():
        root = _replaced(root, path, node)
    return root


def _replaced(parent: Node, path: list[int], node: Node) -> Node:
    if not path:
        return node
    items = _items(parent).copy()
    items[path[0]] = _replaced(items[path[0]], path[1:], node)
    return items if type(parent) is list else parent | {"items": items}
