"""`Copies`, on a server."""

from collections.abc import Sequence
from typing import Any

from tensorkeep.backend.http import wire
from tensorkeep.backend.http.connection import HttpTopic
from tensorkeep.backend.http.uploads import commit_fields
from tensorkeep.portable import (
    ChunkName,
    Inventory,
    PortableCheckpoint,
    PortableChunk,
    PortableRun,
    Terms,
    Whereabouts,
)
from tensorkeep.refs import Target
from tensorkeep.store.draft import Written
from tensorkeep.store.manifest import Manifest


def _bringing(run: Target, copy: PortableRun | PortableCheckpoint) -> dict[str, Any]:
    return {"run": str(run), "record": wire.encode(copy)}


class HttpCopies(HttpTopic):
    def terms(self) -> Terms:
        return self.server.get("copies/terms", Terms)

    def locate(self, run: Target, ids: Sequence[str]) -> Whereabouts:
        body = {"run": str(run), "ids": list(ids)}
        return self.server.ask("POST", "copies/locate", Whereabouts, body=body)

    def inventory(self, run: Target) -> Inventory:
        return self.server.get("copies/inventory", Inventory, run=run)

    def chunks(self, run: Target, names: Sequence[ChunkName]) -> list[PortableChunk]:
        body = {"run": str(run), "names": [(n.metric, n.segment, n.number) for n in names]}
        return self.server.ask("POST", "copies/chunks", list[PortableChunk], body=body)

    def freed(self, ids: Sequence[str]) -> list[str]:
        return self.server.ask("POST", "copies/freed", list[str], body={"ids": list(ids)})

    def receive_run(self, run: Target, copy: PortableRun, source: str, related: bool) -> None:
        body = _bringing(run, copy) | {"source": ascii(source)[1:-1][:500], "related": related}
        self.server.tell("PUT", "copies/runs", body=body)

    def receive_chunks(self, run: Target, chunks: Sequence[PortableChunk]) -> None:
        body = {"run": str(run), "chunks": wire.encode(chunks, list[PortableChunk])}
        self.server.tell("PUT", "copies/chunks", body=body)

    def receive_checkpoint(
        self, run: Target, copy: PortableCheckpoint, manifest: Manifest, shares: Sequence[Written]
    ) -> bool:
        body = _bringing(run, copy) | commit_fields(manifest, shares)
        return self.server.ask("PUT", "copies/checkpoints", bool, body=body)

    def receive_results(self, run: Target, copy: PortableCheckpoint) -> None:
        self.server.tell("PUT", "copies/results", body=_bringing(run, copy))

    def receive_policy(self, project: str, rules: dict[str, Any]) -> None:
        body = {"project": project, "keep": wire.encode(rules, Any)}
        self.server.tell("PUT", "copies/policies", body=body)

    def apply_policy(self, run: Target, spared: Sequence[str]) -> list[str]:
        body = {"run": str(run), "spared": list(spared)}
        return self.server.ask("POST", "copies/prune", list[str], body=body)

    def end_run(self, run: Target, copy: PortableRun) -> None:
        self.server.tell("POST", "copies/end", body=_bringing(run, copy))
