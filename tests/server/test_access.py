"""Tokens, their scopes and their projects."""

import json
import re
from types import SimpleNamespace

import httpx
import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.http import wire
from tensorkeep.catalog import holds
from tests.server.serving import bearer
from tests.states import saved
from tests.support import repo_of


def operations(server):
    """Every route that the server describes, so that one added later is tested too."""
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        for method, described in methods.items():
            yield method.upper(), path.replace("{hold}", "h"), described


@pytest.fixture(scope="module")
def teams(server):
    direct = server.registry
    for seed, project in enumerate(["red", "red-secret"]):
        direct.set_policy(f"{project}/", tk.Keep(last=5))
        for step in (1, 2):
            weights = {"w": torch.full([5000 * (1 + seed)], 100.0 * seed + step)}
            saved(direct, weights, f"{project}/net", step, metrics={"loss": 1})
        direct.remove(f"{project}/net@1")
    theirs = direct.get("red-secret/net")
    return SimpleNamespace(
        red=bearer(server.token("manage", "red")),
        theirs=theirs,
        blob=backend_of(direct).bytes.manifest(theirs).blobs[0].id,
    )


def test_every_route_but_health_and_the_api_page_needs_a_token(server):
    routes = {(method, path) for method, path, _ in operations(server)} - {("GET", "/healthz")}
    assert len(routes) > 20
    others = {("HEAD", "/v1/weights"), ("GET", "/"), ("GET", "/healthz/")}
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for headers in ({}, bearer("tk_wrong"), {"Authorization": f"Basic {server.secret}"}):
            for method, path in routes | others:
                reply = stranger.request(method, path, headers=headers)
                assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert stranger.get("/healthz").json() == {"status": "ok"}
        links = re.findall(r'(?:src|href)="([^"]*)"', stranger.get("/docs").text)
        assert len(links) == 3
        assert all(re.match(r"/\w", link) and stranger.get(link).is_success for link in links)


def test_a_token_is_printed_alone_stored_hashed_and_revoked_at_once(server, direct, cli):
    made = cli(direct, "token", "create", "ci", "--scope", "evaluate", "--project", "red")
    assert re.fullmatch(r"tk_[0-9a-f]{64}\n", made.out)
    secret = made.out.strip()
    assert secret[3:].encode() not in (repo_of(direct).location.folder / "catalog.db").read_bytes()
    assert secret[3:] not in cli(direct, "token", "list").out
    assert "already" in cli(direct, "token", "create", "ci").err

    client = tk.Registry(server.url, token=secret)
    client.runs()
    assert cli(direct, "token", "revoke", "ci").code == 0
    with pytest.raises(tk.InvalidInputError, match="unknown or revoked") as raised:
        client.runs()
    assert secret not in str(raised.value) + server.log.read_text()
    (listed,) = [
        each for each in cli(direct, "token", "list", "--json").json if each["name"] == "ci"
    ]
    assert (listed["scope"], listed["project"], bool(listed["revoked"])) == (
        "evaluate",
        "red",
        True,
    )

    assert cli(direct, "token", "create", "ci").code == 0
    with pytest.raises(tk.InvalidInputError, match="unknown or revoked"):
        client.runs()
    assert "No token named 'cj'" in cli(direct, "token", "revoke", "cj").err


def test_tokens_are_not_made_through_the_server(server, cli, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_TOKEN", server.secret)
    assert "connect directly" in cli(server.url, "token", "create", "more").err


def test_a_read_token_loads_and_leases_but_records_nothing(server, direct, teams):
    reader = server.client(scope="read")
    with reader.lease("red/net") as checkpoint:
        assert reader.weights(checkpoint)["w"][0] == 2
    with pytest.raises(tk.InvalidInputError, match="--scope evaluate"):
        reader.record(checkpoint, {"loss": 0})
    headers = bearer(server.token(scope="read"))
    for route in ("watchers", "claims"):
        body = {"run": "red/net", "name": "eval"}
        assert server.http.put(f"/v1/{route}/h", json=body, headers=headers).status_code == 403
    assert direct.evaluations(checkpoint) == []


def ask(server, method, path, described, headers, name, blob):
    """The request that the route takes, about the run `name`."""
    values = {"ref": name, "run": name, "target": name, "metric": "loss", "name": "eval"}
    values |= {"project": name.partition("/")[0], "blocks": [[blob, 0]], "blobs": [blob]}
    values |= {"job": "0" * 20, "jobs": ["0" * 20], "attempt": "a" * 20, "hold": "h" * 20}
    values |= {"keep": None, "created": 1, "chunks": [], "status": "failed"}
    values |= {"packs": [], "manifest": "", "held": "0" * 20}
    values |= {"names": [], "spared": [], "record": {}, "source": "elsewhere", "ids": []}
    if path == "/v1/copies/freed":  # It takes random ids, and tells only that they are gone.
        return None
    if path == "/v1/copies/policies":
        values["keep"] = {}
    if path == "/v1/deltas":
        values["blocks"] = [[blob, 0, blob, 4]]
    fields = [each["name"] for each in described.get("parameters", []) if each["in"] == "query"]
    query, body = {field: values[field] for field in fields if field in values}, None
    if content := described.get("requestBody", {}).get("content", {}).get("application/json"):
        schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
        schema = schemas[content["schema"]["$ref"].split("/")[-1]]
        fields = schema.get("required") or {"target"}.intersection(schema["properties"])
        body = {field: values[field] for field in fields}
    if not (query or body):
        return None
    return server.http.request(method, path, params=query, json=body, headers=headers)


def test_every_route_refuses_another_project_whether_or_not_its_run_exists(server, direct, teams):
    refused = 0
    for route in operations(server):
        real = ask(server, *route, teams.red, "red-secret/net", teams.blob)
        if real is None:
            continue
        absent = ask(server, *route, teams.red, "red-secret/ne", teams.blob)
        assert (real.status_code, absent.status_code) == (403, 403), route[:2]
        assert real.text.replace("/net", "/ne") == absent.text
        refused += 1
    assert refused >= 51
    assert direct.evaluations(teams.theirs) == []


def test_listings_show_only_the_tokens_project(server, teams):
    for route in ("runs", "policies", "plan", "trash", "audit", "usage"):
        assert "red-secret" in server.http.get(f"/v1/{route}").text
        text = server.http.get(f"/v1/{route}", headers=teams.red).text
        assert "red" in text
        assert "red-secret" not in text
    total = server.client(project="red").usage()[0]
    assert (total.project, total.checkpoints, total.logical) == (None, 1, 20_000)
    assert server.client(project="nobody").usage() == [tk.Usage(None, None, 0, 0, 0, 0, 0)]
    assert server.http.get("/metrics", headers=teams.red).status_code == 403


def test_ids_do_not_reach_another_project(server, teams):
    def blocks(blob):
        body = {"ref": "red/net", "blocks": [[blob, 0]]}
        reply = server.http.post("/v1/blocks", json=body, headers=teams.red)
        return reply.status_code, reply.text

    assert blocks(teams.blob) == blocks("0" * 64)
    assert blocks(teams.blob)[0] == 404
    for route in ("checkpoint", "manifest", "weights", "evaluations"):
        query = {"ref": f"red/net@id:{teams.theirs.id}"}
        reply = server.http.get(f"/v1/{route}", params=query, headers=teams.red)
        assert (reply.status_code, "secret" in reply.text) == (404, False)


def test_a_token_cannot_touch_anothers_hold(server, direct, teams):
    def leases():
        return repo_of(direct).query(lambda tx: holds.live(tx, "lease", teams.theirs.id))

    server.http.put("/v1/leases/mine", json={"ref": teams.theirs.ref}).raise_for_status()
    for name in ("mine", leases()[0].id):
        assert server.http.patch(f"/v1/holds/{name}", headers=teams.red).status_code == 404
        server.http.put(f"/v1/leases/{name}", json={"ref": "red/net"}, headers=teams.red)
        server.http.delete(f"/v1/holds/{name}", headers=teams.red)
        assert len(leases()) == 1
    assert server.http.patch("/v1/holds/mine").status_code == 204
    assert server.http.delete("/v1/holds/mine").status_code == 204
    assert leases() == []


def test_a_body_past_the_limit_is_refused_declared_or_not(server, teams):
    body = json.dumps({"ref": "red/net", "error": "x" * wire.MAX_BODY}).encode()
    for content in (body, iter([body])):
        headers = {"Content-Type": "application/json"}
        assert (
            server.http.post("/v1/evaluations", content=content, headers=headers).status_code == 413
        )


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("evaluations", '{"ref": ', "JSON decode error"),
        ("evaluations", '{"ref": "red/net", "metric": {}}', "body.metric: Extra inputs"),
        ("evaluations", '{"ref": "red/net", "metrics": {"a": "b"}}', "body.metrics.a"),
        ("evaluations", '{"ref": "red/net", "name": "\\ud800"}', "body.name"),
        ("evaluations", '{"ref": "red/net", "details": {"$typed": {"t": "x"}}}', "plain JSON"),
        (
            "evaluations",
            f'{{"ref": "red/net", "details": {{"a": {"[" * 200}{"]" * 200}}}}}',
            "deep",
        ),
        ("evaluations", "[" * 100_000, "parsing the body"),
        ("blocks", '{"ref": "red/net", "blocks": [["a", -1]]}', "greater than or equal to 0"),
        ("blocks", json.dumps({"ref": "red/net", "blocks": [["a", 0]] * 257}), "at most 256"),
    ],
    ids=range(9),
)
def test_a_bad_body_is_explained(server, teams, route, body, words):
    headers = {"Content-Type": "application/json"}
    reply = server.http.post(f"/v1/{route}", content=body, headers=headers)
    assert (reply.status_code, reply.json()["error"]) == (400, "InvalidInputError")
    assert words in reply.json()["message"]


def test_replies_are_strict_json_that_reads_plainly(server, direct, project):
    with direct.start_run(f"{project}/r", config={"lr": 0.1, "layers": [1, 2]}) as run:
        run.log({"loss": float("nan")}, step=3)
    (run,) = server.http.get("/v1/runs", params={"target": f"{project}/"}).json()
    assert (run["config"], run["metrics"]) == ({"lr": 0.1, "layers": [1, 2]}, {"loss": "NaN"})
    series = server.http.get("/v1/series", params={"run": run["ref"], "metric": "loss"}).json()
    assert (series["steps"], series["values"]) == ([3], ["NaN"])


def test_prometheus_counts_requests_by_route_not_by_path(server):
    def count():
        pattern = r'tensorkeep_requests_total{route="/v1/holds/{hold}",status="404"} (\S+)'
        found = re.search(pattern, server.http.get("/metrics").text)
        return float(found[1]) if found else 0

    before = count()
    for name in ("a", "b"):
        server.http.patch(f"/v1/holds/{name}")
    assert count() == before + 2
