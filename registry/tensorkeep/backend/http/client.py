"""The smaller topics of the HTTP backend, and the backend put together."""

from collections.abc import Mapping
from typing import Any

from tensorkeep import records
from tensorkeep.backend.http import wire
from tensorkeep.backend.http.bytes import HttpBytes
from tensorkeep.backend.http.connection import Connection, HttpTopic, not_offered
from tensorkeep.backend.http.copies import HttpCopies
from tensorkeep.backend.http.runs import HttpRuns
from tensorkeep.backend.interface import Backend
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.retention.policy import Keep
from tensorkeep.store.layout import new_id


def _by_id(server: Connection, ref: str, route: str = "checkpoint") -> dict[str, Any]:
    """Resolve a reference first. Repeated, a change to `@latest` could strike a second one."""
    return {"ref": server.get(route, Checkpoint, ref=ref).ref}


def _policy(target: Target, keep: Keep | None) -> dict[str, Any]:
    return {"target": str(target), "keep": wire.encode(keep and keep.to_dict(), Any)}


class HttpCheckpoints(HttpTopic):
    def find(self, run: Target) -> list[Checkpoint]:
        return self.server.get("checkpoints", list[Checkpoint], run=run)

    def get(self, ref: str) -> Checkpoint:
        return self.server.get("checkpoint", Checkpoint, ref=ref)

    def attachments(self, target: Target | None) -> list[records.Attachment]:
        return self.server.get("attachments", list[records.Attachment], target=target)

    def imported(self, target: Target) -> dict[str, list[tuple[Checkpoint, dict[str, Any]]]]:
        return self.server.get("imports", wire.Imported, target=target)

    def evaluations(self, ref: str) -> list[records.Evaluation]:
        return self.server.get("evaluations", list[records.Evaluation], ref=ref)

    def record(
        self,
        ref: str,
        metrics: Mapping[str, float],
        name: str,
        details: Mapping[str, Any] | None = None,
        error: str | None = None,
    ) -> Checkpoint:
        body = {
            "ref": ref,
            "name": name,
            "metrics": wire.encode(metrics, dict[str, float]),
            "details": wire.encode(dict(details or {}), Any),
            "error": error,
        }
        return self.server.ask("POST", "evaluations", Checkpoint, body=body)

    def promote(
        self,
        ref: str,
        name: str,
        alias: str | None,
        once: str | None = None,
        key: str | None = None,
        model: str | None = None,
    ) -> records.ModelVersion:
        body = _by_id(self.server, ref) | {"name": name, "alias": alias, "once": once or new_id()}
        # An older server refuses fields that it does not know, even if they are null.
        body |= {name: text for name, text in (("key", key), ("model", model)) if text is not None}
        return self.server.ask("POST", "versions", records.ModelVersion, body=body)

    def version(self, uri: str) -> tuple[str, str | None]:
        try:
            found = self.server.get("versions", wire.Version, ref=uri)
        except InvalidInputError:  # An older server lacks the route. Any other cause shows again.
            return self.get(uri).ref, None
        return found.ref, found.key

    def versions(self, target: Target | None, refresh: bool) -> list[records.RegisteredVersion]:
        method, route = ("POST", "models/refresh") if refresh else ("GET", "models")
        query = {"target": target}
        return self.server.ask(method, route, list[records.RegisteredVersion], query=query)

    def children(self, ref: str) -> list[Checkpoint]:
        return self.server.get("children", list[Checkpoint], ref=ref)


class HttpHolds(HttpTopic):
    def lease(self, hold: str, ref: str, holder: str) -> Checkpoint:
        body = {"ref": ref, "holder": holder}
        return self.server.ask("PUT", f"leases/{hold}", Checkpoint, body=body)

    def watch(self, hold: str, run: Target, name: str) -> None:
        body = {"run": str(run), "name": name}
        self.server.tell("PUT", f"watchers/{hold}", body=body)

    def claim(self, hold: str, run: Target, name: str) -> tuple[Checkpoint | None, bool]:
        body = {"run": str(run), "name": name}
        claim = self.server.ask("PUT", f"claims/{hold}", wire.Claim, body=body)
        return claim.checkpoint, claim.finished

    def renew(self, hold: str) -> bool:
        try:
            self.server.tell("PATCH", f"holds/{hold}", retry=False)
        except NotFoundError:
            return False
        return True

    def release(self, hold: str) -> None:
        self.server.tell("DELETE", f"holds/{hold}", retry=False)


class HttpRetention(HttpTopic):
    def policies(self, target: Target | None) -> dict[str, dict[str, Any]]:
        return self.server.get("policies", dict[str, dict[str, Any]], target=target)

    def set_policy(self, target: Target, keep: Keep | None) -> None:
        self.server.tell("PUT", "policies", body=_policy(target, keep))

    def preview_policy(self, target: Target, keep: Keep | None) -> records.Plan:
        return self.server.ask("POST", "policies/preview", records.Plan, body=_policy(target, keep))

    def apply_policy(self, target: Target, keep: Keep | None, expected: str | None) -> records.Plan:
        body = _policy(target, keep) | {"expected": expected}
        return self.server.ask("POST", "policies/apply", records.Plan, body=body)

    def explain(self, target: Target | None) -> records.Plan:
        return self.server.get("plan", records.Plan, target=target)

    def prune(self, target: Target | None, keep: Keep | None, dry_run: bool) -> records.Plan:
        rules = wire.encode(keep and keep.to_dict(), Any)
        body = {"target": target and str(target), "keep": rules, "dry_run": bool(dry_run)}
        return self.server.ask("POST", "prune", records.Plan, body=body)

    def set_pinned(self, ref: str, pinned: bool) -> Checkpoint:
        body = _by_id(self.server, ref) | {"pinned": pinned}
        return self.server.ask("PUT", "pins", Checkpoint, body=body)

    def remove(self, ref: str) -> Checkpoint:
        return self.server.ask("POST", "trash", Checkpoint, body=_by_id(self.server, ref))

    def undelete(self, ref: str) -> Checkpoint:
        body = _by_id(self.server, ref, "undelete")
        return self.server.ask("POST", "undelete", Checkpoint, body=body)

    def trash(self, target: Target | None) -> list[records.Trashed]:
        return self.server.get("trash", list[records.Trashed], target=target)

    def remove_run(self, run: Target, dry_run: bool) -> records.TrashedRun:
        body = {"run": str(run), "dry_run": bool(dry_run)}
        return self.server.ask("POST", "trash/runs", records.TrashedRun, body=body)

    def undelete_run(self, run: Target) -> records.RunInfo:
        if not self.trashed_runs(run):  # The route does not say so, since it may be repeated.
            raise NotFoundError(f"Run {run} is not in the trash.")
        return self.server.ask("POST", "undelete/runs", records.RunInfo, body={"run": str(run)})

    def trashed_runs(self, target: Target | None) -> list[records.TrashedRun]:
        return self.server.get("trash/runs", list[records.TrashedRun], target=target)

    def audit(self, target: Target | None, limit: int) -> list[records.Event]:
        return self.server.get("audit", list[records.Event], target=target, limit=limit)


class HttpUpkeep(HttpTopic):
    gc = compact = verify = rebuild = run_pass = not_offered

    def usage(self) -> list[records.Usage]:
        return self.server.get("usage", list[records.Usage])

    def status(self) -> records.Status:
        return self.server.get("status", records.Status)

    def sync(self, forget: bool) -> records.SyncReport:
        return self.server.ask("POST", "sync", records.SyncReport, body={"forget": bool(forget)})


class HttpAdmin(HttpTopic):
    initialize = migrate = store_url = tokens = create_token = revoke_token = not_offered

    def mlflow_uri(self) -> str | None:
        return self.server.get("registry", wire.About).mlflow

    def permissions(self) -> records.Permissions:
        return self.server.get("permissions", records.Permissions)


def open_http(url: str, token: str | None) -> Backend:
    server, saved = Connection(url, token), set[str]()
    return Backend(
        server.label,
        HttpRuns(server, saved),
        HttpCheckpoints(server),
        HttpBytes(server, saved),
        HttpHolds(server),
        HttpRetention(server),
        HttpCopies(server),
        HttpUpkeep(server),
        HttpAdmin(server),
    )
