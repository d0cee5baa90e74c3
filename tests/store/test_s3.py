"""S3 services that misbehave, and the ways to name an account."""

import json
import shlex
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import torch

import tensorkeep as tk
from tensorkeep.store.s3 import PART
from tensorkeep.store.urls import open_store
from tests.store.awkward_s3 import awkward_s3

URL = "s3://bucket/p"
KEYS = {"AWS_ACCESS_KEY_ID": "env-key", "AWS_SECRET_ACCESS_KEY": "made-up"}


@pytest.fixture
def service(aws_home, monkeypatch):
    with awkward_s3() as server:
        # Should a setting be ignored, Amazon and its metadata address are still not asked.
        monkeypatch.setenv("HTTPS_PROXY", server.endpoint)
        monkeypatch.setenv("HTTP_PROXY", server.endpoint)
        yield server


@pytest.fixture
def setenv(service, monkeypatch, aws_home):
    def setenv(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(here=service.endpoint, home=aws_home))

    return setenv


@pytest.fixture
def store(setenv):
    setenv(KEYS | {"AWS_ENDPOINT_URL": "{here}", "TENSORKEEP_S3_TIMEOUT_SECONDS": "0.3"})
    return open_store(URL)


@pytest.mark.parametrize(
    "stalled",
    [
        *("PUT", "GET", "body", "HEAD", "GET list-type", "DELETE"),
        *("POST uploads", "PUT uploadId", "POST uploadId"),
    ],
)
def test_a_request_that_stalls_is_sent_again(service, store, stalled):
    store.put("a", b"first")
    service.stalls.append(stalled)
    assert store.get("a") == b"first"
    store.put("b", b"second")
    assert store.size("b") == 6
    store.delete("a")
    assert list(store.list("")) == [("b", 6)]
    if "upload" in stalled:
        upload = store.create("big")
        upload.write(bytes(PART) + b"end")
        upload.finish()
        assert service.objects["p/big"] == bytes(PART) + b"end"
    assert service.stalls == []


def test_a_range_that_stalls_halfway_is_asked_for_again(service, store):
    store.put("a", b"0123456789")
    store.size("a")
    service.stalls.append("body")
    with closing(store.open("a")) as file:
        file.read_into(2, into := memoryview(bytearray(5)))
    assert (into, service.stalls) == (b"23456", [])


def test_a_listing_that_stalls_goes_on_where_it_was(service, store):
    names = [f"packs/{number:04}" for number in range(2500)]
    service.objects |= {f"p/{name}": b"" for name in names}
    listing = store.list("packs/")
    first = next(listing)
    service.stalls.append("body")
    assert [name for name, _ in (first, *listing)] == names
    assert service.stalls == []


@pytest.mark.parametrize("seconds", ["0", "soon", "-1"])
def test_a_bad_timeout_is_refused(store, setenv, seconds):
    setenv({"TENSORKEEP_S3_TIMEOUT_SECONDS": seconds})
    with pytest.raises(tk.InvalidInputError, match="TENSORKEEP_S3_TIMEOUT_SECONDS"):
        store.size("a")


def test_a_service_with_no_bulk_delete_saves_and_frees(service, setenv, tmp_path):
    setenv(KEYS | {"AWS_ENDPOINT_URL": "{here}"})
    registry = tk.Registry(tmp_path / "registry", store=URL, mlflow=False)
    with registry.start_run("a") as run:
        for step in (1, 2):
            run.save({"w": torch.full((3,), step)}, step=step).result()
    registry.remove("a@1")
    registry.gc(empty_trash=True)
    assert registry.load("a@2")["w"].tolist() == [2, 2, 2]
    assert sum("manifest" in name for name in service.objects) == 1


CONFIG = """
[default]
region = default-region
endpoint_url = {default}
[profile team]
region = team-region
endpoint_url = {here}
[profile sectioned]
services = mine
endpoint_url = {other}
[services mine]
s3 =
  endpoint_url = {here}
[profile elsewhere]
endpoint_url = {other}
[profile role]
role_arn = arn:aws:iam::123456789012:role/made-up
source_profile = team
endpoint_url = {here}
[profile program]
credential_process = echo {answer}
endpoint_url = {here}
[profile failing]
credential_process = sh -c "echo hunter2 >&2; exit 1"
[profile renewed]
credential_process = sh -c "echo hunter2 >&2; cat ~/.aws/answer"
[profile babbling]
credential_process = echo hunter2
[profile keyless]
region = team-region
[profile expired]
sso_start_url = {here}
sso_region = team-region
sso_account_id = 123456789012
sso_role_name = made-up
endpoint_url = {here}
"""


@pytest.fixture
def profiles(service, aws_home):
    answer = {"Version": 1, "AccessKeyId": "program-key", "SecretAccessKey": "made-up"}
    (aws_home / "credentials").write_text(
        "".join(
            f"[{name}]\naws_access_key_id = {name}-key\naws_secret_access_key = made-up\n"
            for name in ("default", "team", "sectioned", "elsewhere")
        )
    )
    (aws_home / "token").write_text("made-up")
    with awkward_s3() as other:
        places = {"here": service.endpoint, "default": service.endpoint, "other": other.endpoint}
        quoted = shlex.quote(json.dumps(answer))
        (aws_home / "config").write_text(CONFIG.format(answer=quoted, **places))
        yield
    assert not other.signers


HERE = {"AWS_ENDPOINT_URL": "{here}"}
CONTAINER = {
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": "{here}/role",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "{home}/token",
}


@pytest.mark.parametrize(
    ("variables", "signer"),
    [
        ({}, ("default-key", "default-region")),
        ({"AWS_PROFILE": "team"}, ("team-key", "team-region")),
        ({"AWS_PROFILE": "sectioned"}, ("sectioned-key", "us-east-1")),
        ({"AWS_PROFILE": "role", "AWS_REGION": "r"}, ("role-key", "r")),
        ({"AWS_PROFILE": "program"}, ("program-key", "us-east-1")),
        ({"AWS_PROFILE": "team", "AWS_REGION": "r"}, ("team-key", "r")),
        ({"AWS_PROFILE": "team", "AWS_DEFAULT_REGION": "r"}, ("team-key", "r")),
        ({"AWS_PROFILE": "elsewhere"} | HERE, ("elsewhere-key", "us-east-1")),
        ({"AWS_PROFILE": "elsewhere", "AWS_ENDPOINT": "{here}"}, ("elsewhere-key", "us-east-1")),
        ({"AWS_PROFILE": "team"} | KEYS, ("env-key", "team-region")),
        ({"AWS_PROFILE": "team"} | CONTAINER, ("team-key", "team-region")),
        (KEYS, ("env-key", "default-region")),
        (KEYS | HERE, ("env-key", "us-east-1")),
        (KEYS | HERE | {"AWS_PROFILE": "absent"}, ("env-key", "us-east-1")),
        (CONTAINER | HERE, ("role-key", "us-east-1")),
        ({"AWS_METADATA_ENDPOINT": "{here}"} | HERE, ("role-key", "us-east-1")),
        ({"AWS_SKIP_SIGNATURE": "true"} | HERE, None),
    ],
)
def test_the_environment_outranks_the_profile(service, profiles, setenv, variables, signer):
    setenv(variables)
    store = open_store(URL)
    upload = store.create("a")
    upload.write(b"1")
    upload.finish()
    assert (store.get("a"), service.signers) == (b"1", {signer})


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ("absent", r"profile \(absent\) could not be found"),
        ("keyless", "Unable to locate credentials"),
        ("failing", "credential_process failed"),
        ("babbling", "no valid JSON"),
        ("expired", "SSO"),
    ],
)
def test_a_profile_that_does_not_work_is_named_and_can_be_mended(profiles, setenv, profile, cause):
    setenv({"AWS_PROFILE": profile} | HERE)
    store = open_store(URL)
    with pytest.raises(
        tk.UnavailableError, match=f"sign in to {URL}: .*{cause}.*AWS_PRO"
    ) as raised:
        store.size("a")
    assert "hunter2" not in str(raised.value)
    setenv({"AWS_PROFILE": "team"})
    assert store.size("a") is None


def test_credentials_that_expire_are_renewed(service, profiles, setenv, aws_home, monkeypatch):
    def issue(key):
        soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        answer = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "x", "Expiration": soon}
        (aws_home / "answer").write_text(json.dumps(answer))

    monkeypatch.setattr("tensorkeep.store.aws._CREDENTIALS_LAST", timedelta(0))
    setenv({"AWS_PROFILE": "renewed"} | HERE)
    store = open_store(URL)
    issue("first")
    store.put("a", b"1")
    store.put("a", b"1")
    (aws_home / "answer").unlink()
    with pytest.raises(tk.UnavailableError, match="credential_process failed") as raised:
        store.get("a")
    assert "hunter2" not in str(raised.value)
    issue("second")
    assert store.get("a") == b"1"
    assert {key for key, _ in service.signers} == {"first", "second"}


def test_keys_in_the_environment_need_no_boto3(profiles, setenv, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    setenv({"AWS_PROFILE": "team"} | HERE)
    with pytest.raises(tk.UnavailableError, match="`s3` extra"):
        open_store(URL).size("a")
    setenv(KEYS)
    assert open_store(URL).size("a") is None


def test_a_profile_alone_reaches_a_real_server(s3, s3_url, aws_home, monkeypatch, tmp_path):
    settings = "".join(f"{name.lower()} = {value}\n" for name, value in s3.environment.items())
    settings = settings.replace("aws_region", "region").replace("aws_endpoint", "endpoint")
    (aws_home / "config").write_text(f"[profile team]\n{settings}")
    for name in s3.environment:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "team")
    registry = tk.Registry(tmp_path / "registry", store=s3_url, mlflow=False)
    weights = torch.arange(PART // 2, dtype=torch.int32)
    with registry.start_run("a") as run:
        run.save({"w": weights}, step=1)
    assert torch.equal(registry.load("a@1")["w"], weights)
