"""What the server and `--json` answer, a fact a line, from real calls on one small registry."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import torch
from prometheus_client.parser import text_string_to_metric_families

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import trash
from tensorkeep.tracking import worker_client
from tests.compatibility.fixture import optimizer
from tests.evaluate.thresholds import cut_at
from tests.server.serving import bearer
from tests.states import flip_a_bit, saved
from tests.support import repo_of

TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number"}
TYPES |= {bool: "boolean", type(None): "null"}
# The paths whose keys are the user's, which become `*`; and those whose whole content is.
USERS_KEYS = re.compile(
    r"(\.(metrics|results|tags|annotations|lowest|highest|versions|labels|digests)|diff .*config"
    r"|(bases|policies|standings|results|policy show) \S+ \$)$"
)
USERS_VALUES = re.compile(
    r"(\.(attributes|tree|label\.\w+|config\.\*\[])|^(?!.* diff ).*\.config)$"
    r"|copies/inventory .*\.(policy|signature|environment|details)$"
)
# Only a ranking gives a run a score, an imported checkpoint has no parents, and only the sender of
# a copy names a checkpoint's attempt.
NEVER_SET = re.compile(
    r"(GET /v1/runs|tensorkeep (annotate|rename)) .*\.score$|.* import .*parents$"
    r"|.*/inventory .*checkpoints\[]\.attempt$"
)
SIGNATURE = tk.Signature(shape=(1, 3, 2, 2), mean=[1, 2, 3], output="y", labels=["a"])
RULES = {"last": 1, "best": ["a:min", "b:max"], "top": 2, "every": 9, "within": "1d", "daily": 1}
RULES |= {"weekly": 1, "optimizer_last": 1, "idle": "9d", "max_bytes": "1GB"}
RULES |= {"best_runs": 9, "samples_last": 1}
# These give records whose every field is pinned by the route that reads them.
KNOWN_RECORDS = {
    f"POST /v1/{name}" for name in ("checkpoints", "trash", "undelete", "prune", "versions")
}
KNOWN_RECORDS |= {"POST /v1/policies/preview", "POST /v1/policies/apply"}
KNOWN_RECORDS |= {"PUT /v1/pins", "GET /v1/undelete", "GET /v1/imports", "POST /v1/imports"}
KNOWN_RECORDS |= {"PATCH /v1/runs", "POST /v1/runs/rename", "POST /v1/undelete/runs"}
CLIENTS_READS = ("GET /v1/registry", "GET /v1/undelete")
CLIENTS_READS += ("GET /v1/copies/terms", "GET /v1/copies/inventory")


class Unknown:
    """What an import reads as inert data."""


def build():
    return torch.nn.Linear(1, 2)


def fields(path, value):
    if NEVER_SET.match(path):
        yield f"{path} = {json.dumps(value)}"
        return
    yield f"{path}: {TYPES[type(value)]}"
    if USERS_VALUES.search(path):
        return
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key == "children":  # Each is a node like its parent.
                yield from (line for child in item for line in fields(path, child))
                yield f"{path}.children: {TYPES[type(item)]} of $"
            else:
                yield from fields(f"{path}.{'*' if USERS_KEYS.search(path) else key}", item)


def _parameter(name, schema, required):
    kinds = "|".join(each["type"] for each in schema.get("anyOf", [schema]))
    return f"{name}: {kinds}" + ("" if required else f" = {json.dumps(schema.get('default'))}")


def routes(document):
    """Each route of an OpenAPI document, with its parameters."""
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            found = [
                _parameter(f"{each['in']} {each['name']}", each["schema"], each["required"])
                for each in route.get("parameters", ())
            ]
            for content in route.get("requestBody", {}).get("content", {}).values():
                if not content:  # Bytes.
                    continue
                body = document["components"]["schemas"][content["schema"]["$ref"].split("/")[-1]]
                found += [
                    _parameter(f"body {name}", schema, name in body.get("required", ()))
                    for name, schema in body["properties"].items()
                ]
            yield f"{method.upper()} {path}", found


class Replies:
    """Makes calls in the current folder, and keeps their facts in `lines`."""

    def __init__(self, server, cli):
        self.server, self.registry, self.cli, self.lines = server, server.registry, cli, set()

    def ask(self, route, body=None, *, hold="", headers=None, **query):
        method, path = route.split()
        reply = self.server.http.request(
            method, path.format(hold=hold), params=query, json=body, headers=headers
        )
        return self.note(route, reply)

    def note(self, route, reply):
        reply.read()
        name = f"{route} {reply.status_code}"
        kind = (
            "empty"
            if reply.status_code in (204, 304)
            else reply.headers["Content-Type"].split(";")[0]
        )
        others = set(reply.headers) - {"content-type", "content-length", "date", "connection"}
        self.lines |= {f"{name} {kind}", *(f"{name} header {each}" for each in others)}
        if route in KNOWN_RECORDS and reply.is_success:
            self.lines.update(f"{name} has {key}" for key in reply.json())
        elif kind == "application/json" and route != "GET /openapi.json":
            self.lines.update(fields(f"{name} $", reply.json()))
            if reply.is_error:
                self.lines.add(f"{name} $.error = {reply.json()['error']}")
        return reply

    def run(self, command, *arguments):
        done = self.cli(self.registry, *command.split(), *arguments, "--json")
        assert done.out, done.err
        for line in done.out.splitlines():
            self.lines.update(fields(f"tensorkeep {command} --json $", json.loads(line)))

    def collect(self):
        self._populate()
        self._evaluate()
        self._tidy()
        self._look()
        self._download()
        self._refuse()
        self._train()
        self._copy()
        self._maintain()
        self._mirror()
        for family in text_string_to_metric_families(self.ask("GET /metrics").text):
            self.lines.update(
                f"metric {each.name}{{{','.join(sorted(each.labels))}}}: {family.type}"
                for each in family.samples
                if each.name.startswith("tensorkeep") and not each.name.endswith("_created")
            )
        for route, parameters in routes(self.ask("GET /openapi.json").json()):
            self.lines |= {route, *(f"{route} {each}" for each in parameters)}
        return self.lines

    def _populate(self):
        registry = self.registry
        assert self.cli(registry, "init", "--mlflow", "off").code == 0
        git = "git -c user.name=a -c user.email=a@example.com -c commit.gpgsign=false"
        for command in ("init", "commit --allow-empty --no-verify -m a"):
            subprocess.run(f"{git} {command}".split(), check=True, capture_output=True)
        with h5py.File("data.h5", "w") as file:
            file["image"], file["label"] = np.arange(10.0)[:, None], np.arange(10) >= 5
        with h5py.File("tree.h5", "w") as file:
            file.create_dataset("g/x", (4,), h5py.enum_dtype({"a": 0}), compression="gzip")
            file.create_dataset("g/y", (4,), "f4").attrs["_FillValue"] = 0.5
            file["link"] = h5py.SoftLink("/gone")
            layout = h5py.VirtualLayout((4,), "f4")
            layout[:] = h5py.VirtualSource("gone.h5", "x", (4,))
            file.create_virtual_dataset("virtual", layout)

        # What is restored from it has a parent, so that each reply shows one.
        base = saved(registry, cut_at(1), "base")
        metrics = {"loss": 0.5, "odd": math.nan}
        for steps in ([0, 1], [2, 3]):
            with registry.start_run(
                "r", config={"from": steps[0]}, signature=SIGNATURE, resume=True
            ) as run:
                if not run.restore({"model": build()}):
                    run.restore(build(), base)
                for step in steps:
                    state = {"model": cut_at(step + 1), "optimizer": optimizer(step)}
                    run.save(state, step=step, metrics=metrics)
                run.attach_samples("data.h5", step=steps[0] or None)
                for step in steps:
                    run.log_samples("val", {"label": [1]}, step=step)
        registry.remove("r@0")
        registry.remove_attachment(registry.attachments("r")[-1])
        registry.set_policy("r", tk.Keep(last=2, optimizer_last=1, samples_last=1))
        registry.start_run("empty").close()
        with registry.start_run("p/scored") as run:
            run.restore(build(), base)
            run.save(cut_at(5), step=0)
        saved(registry, {"bias": torch.ones(3), "more": torch.ones(1)}, "p/scored", step=1)
        registry.set_policy("p/", tk.Keep(**RULES))

        Path("old").mkdir()
        torch.save({"model": cut_at(1), "loss": 0.5, "other": Unknown()}, "old/step_1.pt")
        Path("old/step_2.pt").write_text("no checkpoint")
        self.run("import", "old", "--run", "imported")

    def _evaluate(self):
        self.run("eval", "p/scored", "--watch", "--model", f"{__name__}:build", "--data", "data.h5")
        self.ask("POST /v1/evaluations", {"ref": "r@3", "metrics": {"score": 1}})
        self.ask("PUT /v1/leases/{hold}", {"ref": "r@3"}, hold="a")
        self.ask("PUT /v1/watchers/{hold}", {"run": "p/scored", "name": "x"}, hold="b")
        self.ask("PUT /v1/claims/{hold}", {"run": "p/scored", "name": "x"}, hold="c")
        self.ask("PUT /v1/claims/{hold}", {"run": "p/scored", "name": "eval"}, hold="d")
        for hold in "abc":
            self.ask("PATCH /v1/holds/{hold}", hold=hold)
            self.ask("DELETE /v1/holds/{hold}", hold=hold)

    def _tidy(self):
        manager = bearer(self.server.token("manage"))
        self.run("average", "r@2", "r@3", "--run", "mean")
        self.ask("POST /v1/runs/rename", {"run": "mean", "name": "soup"}, headers=manager)
        for route in ("POST /v1/trash/runs", "POST /v1/undelete/runs", "POST /v1/trash/runs"):
            self.ask(route, {"run": "soup"}, headers=manager)
        self.ask("GET /v1/trash/runs")
        self.run("trash --run")
        annotation = {"run": "r", "tags": {"stage": "a"}, "note": "b"}
        self.ask("PATCH /v1/runs", annotation, headers=manager)
        self.ask("GET /v1/runs/name", id=self.registry.run("r").id)
        self.ask("GET /v1/project", name="p")
        self.ask("GET /v1/runs/standings", metric="loss")
        self.ask("GET /v1/results", run="r")
        self._describe_runs()

    def _describe_runs(self):
        for name in ("r", "empty"):
            self.run("annotate", name)
            self.run("rename", name, name)
        self.ask("GET /v1/runs/search", sort="loss:min")
        self.run("runs", "--sort", "loss:min")

    def _look(self):
        for name in ("runs", "attachments", "policies", "plan", "trash", "audit", "usage"):
            self.ask(f"GET /v1/{name}")
        for route in ("GET /v1/status", "GET /healthz", "GET /docs"):
            self.ask(route)
        for project in (None, "p"):
            self.ask("GET /v1/permissions", headers=bearer(self.server.token(project=project)))
        for route in ("GET /v1/attempts", "GET /v1/checkpoints"):
            self.ask(route, run="r")
        for metric in ("loss", "odd"):
            self.ask("GET /v1/series", run="r", metric=metric)
        binary = {"Accept": "application/octet-stream"}
        self.ask("GET /v1/series", run="r", metric="loss", headers=binary)
        for ref in ("r", "p/scored@0", "p/scored@1"):
            self.ask("GET /v1/checkpoint", ref=ref)
            self.ask("GET /v1/evaluations", ref=ref)
            self.run("show", ref)
            self.run("diff", "r@1", ref)
        self.ask("GET /v1/children", ref="base")
        self.cli(self.registry, "token", "create", "old", "--project", "p")
        self.cli(self.registry, "token", "revoke", "old")
        for command in ("runs", "attachments", "du", "policy show", "trash", "audit", "token list"):
            self.run(command)
        self.run("ls", "r")
        self.run("samples", "tree.h5")

    def _download(self):
        for ref in ("imported", f"r@id:{self.registry.attachments()[0].id}", "r"):
            blobs = self.ask("GET /v1/manifest", ref=ref).json()["manifest"]["blobs"]
        self.ask("POST /v1/blocks", {"ref": "r", "blocks": [[blobs[0][0], 0]]})
        self.ask("POST /v1/locations", {"ref": "r", "blobs": [blobs[0][0]]})
        self.ask("POST /v1/deltas", {"ref": "r", "blocks": [[blobs[0][0], 0, None, 4]]})
        self.ask("GET /v1/bases", ref="r", held=self.registry.get("r@1").id)
        tag = self.ask("HEAD /v1/weights", ref="r").headers["ETag"]
        ranges = [{"Range": "bytes=0-7"}, {"Range": "bytes=99999-"}]
        for headers in ({}, *ranges, {"If-None-Match": tag}, {"If-Match": '"other"'}):
            self.ask("GET /v1/weights", ref="r", headers=headers)

    def _client(self):
        """One whose writes, and what only a client asks, are noted as it makes them."""

        def note(reply):
            route = f"{reply.request.method} {reply.url.path}"
            if route in CLIENTS_READS or not route.startswith(
                ("GET", "PATCH", "DELETE", "PUT /v1/leases")
            ):
                self.note(route, reply)

        client = self.server.client(scope="manage")
        backend_of(client).runs.server._client.event_hooks = {"response": [note]}
        return client

    def _train(self):
        client = self._client()
        for resume in (False, True):
            keep = tk.Keep(last=1, max_bytes=1)
            with client.start_run(
                "far", config={"a": 1}, signature=SIGNATURE, keep=keep, resume=resume, tags={"a": 1}
            ) as run:
                run.restore({"model": build()})
                for step in (0, 1):
                    run.log({"loss": 0.5}, step=step)
                    state = {"model": cut_at(9), "optimizer": optimizer(9 + step)}
                    run.save(state, step=step, metrics={"loss": 0.5}).result()
                backend_of(client).runs.heartbeat(run._owned.handle)
        client.undelete("far@0")
        client.pin("far@0")
        client.remove("far@1")
        client.prune("r", keep=tk.Keep(last=1), dry_run=True)
        client.apply_policy("far", None, expected=client.preview_policy("far", None))
        client.set_policy("far", None)
        client.import_path("old", run="far-imported")
        self.ask("GET /v1/imports", target="imported")
        trainer, project = bearer(self.server.token("train")), {"project": "default"}
        job = self.ask("POST /v1/jobs", project, headers=trainer).json()
        self.ask("POST /v1/jobs/probe", project | {"job": job}, headers=trainer)
        for verb in ("renew", "withdraw"):
            self.ask(f"POST /v1/jobs/{verb}", project | {"jobs": [job]}, headers=trainer)
        self.ask("POST /v1/jobs/probe", project | {"job": job}, headers=trainer)

    def _copy(self):
        client, near = self._client(), tk.Registry("near", mlflow=False)
        for name in ("far", "p/scored"):
            client.copy(name, near)
        first = saved(near, cut_at(1), "q/copied")
        near.set_policy("q/", tk.Keep(last=1, max_bytes=1))
        near.copy("q/", client)
        second = saved(near, cut_at(2), "q/copied", step=1, metrics={"loss": 1})
        near.record(second, {"score": 1})
        near.copy("q/", client, watch=True)
        client.set_policy("q/copied", tk.Keep(last=2))
        client.remove(first)
        near.undelete(first)
        near.pin(second)
        with repo_of(self.registry).change() as tx:
            trash.free(tx, [first.id])
        near.copy("q/", client)
        assert self.cli(near, "init", "--mlflow", "off").code == 0
        self.run("copy", "r", "near")

    def _refuse(self):
        self.ask("GET /v1/checkpoint")
        self.ask("GET /v1/checkpoint", ref="r@99")
        for secret in ("unknown", self.server.token(project="p")):
            self.ask("GET /v1/checkpoint", ref="r", headers=bearer(secret))
        self.ask("PUT /v1/runs")
        self.ask("PATCH /v1/holds/{hold}", hold="a")
        self.ask("POST /v1/evaluations", {"ref": "r" * (16 << 20)})

    def _maintain(self):
        self.run("prune")
        self.run("compact")
        folder = Path(self.registry.url)
        for pack in folder.rglob("*.pack"):
            flip_a_bit(pack, 0)
        (folder / "store/packs/stray").touch()
        self.ask("GET /v1/weights", ref="imported")
        self.run("gc")
        self.run("verify")
        self.run("schedule", "--once")
        self.ask("GET /v1/status")
        flip_a_bit(next(folder.rglob(f"{self.registry.get('imported').id}.json")))
        self.run("rebuild")
        self.ask("GET /v1/status")
        self.registry = tk.Registry("rebuilt", mlflow=False)
        self.run("rebuild", "--store", shutil.copytree(folder / "store", "copy"))
        self.registry = self.server.registry

    def _mirror(self):
        # Held here, so that the commands share one worker.
        self._worker = worker_client.shared(self.registry.url)
        assert self.cli(self.registry, "init", "--mlflow", "sqlite:///mlflow.db").code == 0
        self.run("promote", "r", "model", "--alias", "champion")
        self.run("promote", "r", "model")
        self.run("promote", "r", "model", "--key", "model", "--model", "nets:build")
        self.run("sync")
        self.run("runs")
        self.ask("GET /v1/runs")
        self._describe_runs()
        self.server.kill()
        self.server.start()
        client = self._client()
        client.promote("r", "model")
        self.ask("GET /v1/versions", ref="models:/model/3")
        for route in ("POST /v1/models/refresh", "GET /v1/models"):
            self.ask(route)
        client.sync()
        with self.registry.lease(self.registry.trash("r")[0].checkpoint):
            self.run("gc", "--empty-trash")
        assert client.mlflow_uri
        start = {"run": "lent", "attempt": "a" * 20, "mlflow_run": ["sqlite:///other.db", "1"]}
        self.ask("POST /v1/runs", start, headers=bearer(self.server.token("train")))
