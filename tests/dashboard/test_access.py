import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from tensorkeep_dashboard import access


async def greet(websocket):
    await websocket.accept()
    await websocket.send_text("inside")
    async for text in websocket.iter_text():
        await websocket.send_text(text)


def client(password=None, hosts=None, port=None):
    page = Route("/{path:path}", lambda request: PlainTextResponse("inside"))
    app = Starlette(routes=[page, WebSocketRoute("/stream", greet)])
    address = f"http://testserver:{port}" if port else "http://testserver"
    return TestClient(access.AccessControl(app, password=password, hosts=hosts), address)


def streams(client, **headers):
    try:
        with client.websocket_connect("/stream", headers=headers) as stream:
            return stream.receive_text() == "inside"
    except WebSocketDisconnect:
        return False


def test_all_but_the_health_check_needs_the_password():
    guarded = client("secret")
    assert guarded.get("/_stcore/health").text == "inside"
    assert (guarded.get("/media/metrics.csv").status_code, streams(guarded)) == (401, False)
    assert guarded.post("/", data={"password": "secret"}).text == "inside"
    assert (guarded.get("/media/metrics.csv").text, streams(guarded)) == ("inside", True)


def test_an_altered_or_expired_cookie_does_not_sign_in(monkeypatch):
    guarded = client("secret")
    guarded.post("/", data={"password": "secret"})
    ((name, ticket),) = guarded.cookies.items()
    guarded.cookies.clear()
    assert guarded.get("/", headers={"cookie": f"{name}=9{ticket}"}).status_code == 401
    monkeypatch.setattr(access, "SESSION_SECONDS", -1)
    expired = guarded.post("/", data={"password": "secret"}, follow_redirects=False)
    cookie = expired.headers["set-cookie"].partition(";")[0]
    assert guarded.get("/", headers={"cookie": cookie}).status_code == 401


def test_signing_out_ends_the_cookie_and_its_open_stream_but_no_other_sign_in():
    mine = client("secret")
    theirs = TestClient(mine.app)
    for each in (mine, theirs):
        each.post("/", data={"password": "secret"})
    ((name, ticket),) = mine.cookies.items()
    assert mine.post("/sign-out", headers={"origin": "http://other.example"}).status_code == 403
    with mine.websocket_connect("/stream") as stream:
        stream.send_text("before")
        assert [stream.receive_text(), stream.receive_text()] == ["inside", "before"]
        assert "Sign in" in mine.post("/sign-out").text
        stream.send_text("after")
        with pytest.raises(WebSocketDisconnect):
            stream.receive_text()
    assert not mine.cookies
    assert mine.get("/", headers={"cookie": f"{name}={ticket}"}).status_code == 401
    assert theirs.get("/").text == "inside"


def test_two_dashboards_on_one_host_do_not_sign_each_other_out():
    first, second = (client("secret", port=port) for port in (8501, 8502))
    second.cookies.jar = first.cookies.jar
    for each in (first, second):
        each.post("/", data={"password": "secret"})
    assert [first.get("/").text, second.get("/").text] == ["inside", "inside"]


def test_wrong_guesses_wait_in_one_line(monkeypatch):
    monkeypatch.setattr(access, "SECONDS_PER_GUESS", 0.1)
    guard = access.AccessControl(None, password="secret", hosts=None)
    answers = []

    async def receive():
        return {"type": "http.request", "body": b"password=wrong"}

    async def send(message):
        answers.append((message.get("status"), asyncio.get_running_loop().time()))

    async def guess_at_once():
        scope = {"type": "http", "method": "POST", "path": "/", "headers": []}
        await asyncio.gather(*(guard(scope, receive, send) for _ in range(4)))

    with ThreadPoolExecutor() as pool:  # The browser's event loop may be running on this thread.
        pool.submit(asyncio.run, guess_at_once()).result()
    refusals = [time for status, time in answers if status == 401]
    assert len(refusals) == 4
    assert refusals[-1] - refusals[0] > 0.29


def test_another_sites_page_and_another_host_name_are_refused():
    local = client(hosts={"testserver"})
    assert streams(local, origin="http://testserver")
    assert not streams(local, origin="http://other.example")
    assert local.get("/", headers={"host": "other.example"}).status_code == 403
    assert "default-src 'self'" in local.get("/").headers["content-security-policy"]


@pytest.mark.parametrize("password", [None, ""])
def test_an_open_address_needs_a_password_or_a_proxy(cli, registry, monkeypatch, password):
    monkeypatch.delenv("TENSORKEEP_UI_PASSWORD", raising=False)
    if password is not None:
        monkeypatch.setenv("TENSORKEEP_UI_PASSWORD", password)
    done = cli(registry, "ui", "--host", "0.0.0.0")
    assert done.code == 1
    assert "$TENSORKEEP_UI_PASSWORD, or pass --behind-proxy" in done.err


def test_a_taken_port_and_a_missing_folder_are_named(cli, registry, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in cli(registry, "ui", "--port", port).err
    assert "gone is not a folder" in cli(registry, "ui", "--data", tmp_path / "gone").err
