"""The manifest: all that is needed to make one checkpoint from blobs, as checksummed JSON."""

import json
import math
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blake3 import blake3

from tensorkeep.cycles import without_cycle_collection
from tensorkeep.errors import ConflictError, CorruptError
from tensorkeep.settings import FORMAT
from tensorkeep.store import tree

_OPEN, _MIDDLE, _CLOSE = b'{"blake3":"', b'","manifest":', b"}\n"
_WRITTEN_AS = 1
"""The first format of the store that a manifest is valid in."""
_LATER = ("parents", "plain")
"""These fields of a label lie beside it, where the first release's HTTP client passes over them."""


class BlobRef(NamedTuple):
    id: str
    size: int
    optimizer: bool
    """Whether it goes when the checkpoint is slimmed."""


class Piece(NamedTuple):
    """Contiguous bytes in a blob: a whole tensor, or the box at `start` of a sharded one."""

    blob: int
    """An index into the manifest's blobs."""
    offset: int
    start: list[int] | None = None
    shape: list[int] | None = None


class Tensor(NamedTuple):
    dtype: str
    width: int
    """Bytes per element."""
    shape: list[int]
    memory_format: str | None
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.width

    @property
    def sharded(self) -> bool:
        return bool(self.pieces) and self.pieces[0].start is not None


@dataclass(frozen=True)
class Label:
    """What a manifest says of its origin. An attachment has a `file` name."""

    project: str
    run: str
    step: int | None
    metrics: dict[str, float] = field(default_factory=dict)
    config: dict[Any, Any] = field(default_factory=dict)
    signature: dict[str, Any] | None = None
    file: str | None = None
    origin: dict[str, Any] | None = None
    """Where an imported checkpoint came from."""
    parents: tuple[str, ...] = ()
    """The references of the checkpoints that it was made from."""
    plain: bool = False
    """Whether an attachment is any other file than samples in HDF5."""


@dataclass(frozen=True)
class Manifest:
    id: str
    created: float
    label: Label
    tree: tree.Node
    """Its tensor nodes are indices into `tensors`; tied tensors have one index."""
    tensors: list[Tensor]
    blobs: list[BlobRef]

    def held(self, slimmed: bool) -> list[BlobRef]:
        """The blobs that the checkpoint has in that state."""
        return [blob for blob in self.blobs if not (slimmed and blob.optimizer)]

    def to_bytes(self) -> bytes:
        label = vars(self.label)
        fields = {
            "format": _WRITTEN_AS,
            "id": self.id,
            "created": self.created,
            "label": {name: tree.encode(label[name]) for name in label if name not in _LATER},
            **{name: label[name] for name in _LATER if label[name]},
            "tree": self.tree,
            "tensors": self.tensors,
            "blobs": self.blobs,
        }
        body = json.dumps(
            fields, separators=(",", ":"), allow_nan=False, check_circular=False
        ).encode()
        return _seal(body)

    @staticmethod
    @without_cycle_collection()
    def from_bytes(data: bytes, expected_id: str) -> "Manifest":
        body = data[len(_OPEN) + 64 + len(_MIDDLE) : -len(_CLOSE)]
        if data != _seal(body):
            raise CorruptError("its manifest fails its checksum")
        try:
            fields = json.loads(body)
            if fields["format"] > FORMAT:
                raise newer_format(f"Checkpoint {expected_id}", fields["format"])
            if fields["id"] != expected_id:
                raise CorruptError("its manifest is that of another checkpoint")
            manifest = Manifest(
                fields["id"],
                fields["created"],
                Label(
                    **{name: tree.decode(node) for name, node in fields["label"].items()},
                    parents=tuple(map(str, fields.get("parents", ()))),
                    plain=bool(fields.get("plain")),
                ),
                fields["tree"],
                [
                    Tensor(dtype, width, shape, layout, [Piece(*piece) for piece in pieces])
                    for dtype, width, shape, layout, pieces in fields["tensors"]
                ],
                [BlobRef(*blob) for blob in fields["blobs"]],
            )
            _check_tensors(manifest)
            _check_tree(manifest)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise CorruptError(f"its manifest is malformed ({error!r})") from error
        return manifest


def _check_tensors(manifest: Manifest) -> None:
    for dtype, width, shape, _, pieces in manifest.tensors:
        left = math.prod(shape) * width
        if type(left) is not int or type(dtype) is not str or min([width, *shape]) < 0:
            raise ValueError("a tensor's shape is not made of counts")
        for blob, offset, _, box in pieces:
            size = math.prod(box or shape) * width
            room = manifest.blobs[blob].size - size
            if type(offset + room) is not int or not 0 <= offset <= room:
                raise ValueError("a tensor reaches past its blob")
            left -= size
        if left:
            raise ValueError("a tensor's pieces do not add up")


def _check_tree(manifest: Manifest) -> None:
    rest = [manifest.tree]
    while rest:
        node = rest.pop()
        if type(node) is list:
            rest += node
        elif type(node) is dict and node["t"] in ("tensor", "ndarray"):
            if not 0 <= operator.index(node["index"]) < len(manifest.tensors):
                raise ValueError("it names a tensor that it does not have")
        elif type(node) is dict:
            if tree.is_mapping(node) or "keys" in node:
                if len(node["keys"]) != len(node["items"]):
                    raise ValueError("a mapping's keys and values differ in number")
                rest += node["keys"]
            rest += node.get("items", ())


def _seal(body: bytes) -> bytes:
    """Wrap a manifest's JSON in an object that has its BLAKE3."""
    return b"".join((_OPEN, blake3(body).hexdigest().encode(), _MIDDLE, body, _CLOSE))


def newer_format(what: str, version: object) -> ConflictError:
    return ConflictError(
        f"{what} has format {version}, which is newer than this tensorkeep reads. "
        "Upgrade tensorkeep; nothing was changed."
    )
