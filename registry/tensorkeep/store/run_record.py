"""What the store keeps of a run besides its checkpoints, once there is anything to keep."""

import json
from dataclasses import asdict, dataclass

from blake3 import blake3

from tensorkeep.annotations import Annotations
from tensorkeep.errors import CorruptError


@dataclass(frozen=True)
class RunRecord:
    project: str
    name: str
    former: list[str]
    """The names that it had, as `project/name`."""
    checkpoints: list[str]
    """The ids of those whose manifests may have a former name. Later ones have the present one."""
    annotations: Annotations
    removed_in: int | None
    """The generation in which it went to the trash."""

    def to_bytes(self) -> bytes:
        body = json.dumps(asdict(self), separators=(",", ":")).encode()
        return b"%s\n%s\n" % (body, blake3(body).hexdigest().encode())

    @staticmethod
    def from_bytes(data: bytes) -> "RunRecord":
        body, _, digest = data.strip().partition(b"\n")
        if blake3(body).hexdigest().encode() != digest:
            raise CorruptError("it fails its checksum")
        fields = json.loads(body)
        annotations = {name: tuple(each) for name, each in fields["annotations"].items()}
        return RunRecord(**fields | {"annotations": annotations})
