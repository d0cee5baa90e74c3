"""Decides who gets in. It wraps every route, so it covers files and the WebSocket too."""

import asyncio
import hashlib
import hmac
import secrets
import time
from collections.abc import Collection
from urllib.parse import parse_qs

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorkeep_dashboard.theme import asset

SIGN_OUT = "/sign-out"
SESSION_SECONDS = 7 * 24 * 3600
SECONDS_PER_GUESS = 1.0
_MAX_FORM_BYTES = 4096
_HEALTH = "/_stcore/health"
_REFUSED = 1008
# This makes the browser refuse requests to other hosts, and other sites' frames around the page.
_CONTENT_POLICY = (
    "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'self'"
)


class AccessControl:
    """Admits signed-in requests that come from the dashboard's pages and name one of `hosts`.

    With no `password` everyone counts as signed in, and with no `hosts` any host will do.
    """

    def __init__(
        self, app: ASGIApp, *, password: str | None, hosts: Collection[str] | None
    ) -> None:
        self._app = app
        self._hosts = hosts
        self._password = _digest(password) if password else None
        self._sessions: dict[bytes, float] = {}  # When each ends, by the digest of its cookie.
        self._guessing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _CONTENT_POLICY
            await send(message)

        connection = HTTPConnection(scope)
        foreign = self._is_foreign(connection)
        handler: ASGIApp
        if not foreign and (scope.get("method"), scope["path"]) == ("POST", SIGN_OUT):
            handler = self._sign_out(connection)
        elif not foreign and (scope["path"] == _HEALTH or self._is_signed_in(connection)):
            handler, receive = self._app, self._while_signed_in(connection, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": _REFUSED})
            return
        elif foreign:
            handler = PlainTextResponse(
                "This request names another host or comes from another site. Open the address that"
                " `tensorkeep ui` printed; behind a proxy, pass --behind-proxy and forward Host.",
                403,
            )
        elif scope["method"] == "POST":
            handler = await self._sign_in(Request(scope, receive))
        else:
            handler = _form("")
        await handler(scope, receive, send_with_policy)

    def _is_foreign(self, connection: HTTPConnection) -> bool:
        if self._hosts is not None and connection.url.hostname not in self._hosts:
            return True
        # Streamlit's own check of the origin would ask an outside service for this host's address.
        origin = connection.headers.get("origin")
        return origin is not None and origin.partition("://")[2] != connection.headers.get("host")

    def _is_signed_in(self, connection: HTTPConnection) -> bool:
        return self._password is None or self._sessions.get(_ticket(connection), 0) > time.time()

    def _while_signed_in(self, connection: HTTPConnection, receive: Receive, send: Send) -> Receive:
        """Closes a WebSocket at its first message after the sign-in has ended."""

        async def checked() -> Message:
            message = await receive()
            if message["type"] != "websocket.receive" or self._is_signed_in(connection):
                return message
            await send({"type": "websocket.close", "code": _REFUSED})
            return {"type": "websocket.disconnect", "code": _REFUSED}

        return checked

    def _sign_out(self, connection: HTTPConnection) -> Response:
        self._sessions.pop(_ticket(connection), None)
        response = RedirectResponse("./", 303)
        response.delete_cookie(_cookie(connection))
        return response

    async def _sign_in(self, request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_FORM_BYTES:
                return _form("That is too long for a password.")
        guess = parse_qs(body.decode(errors="replace")).get("password", [""])[0]
        # All guesses share a lock, so guessing in parallel or from many addresses is no faster.
        async with self._guessing:
            if not hmac.compare_digest(_digest(guess), self._password or b""):
                await asyncio.sleep(SECONDS_PER_GUESS)
                return _form("That is not the password.")
        ticket, now = secrets.token_urlsafe(32), time.time()
        self._sessions = {key: end for key, end in self._sessions.items() if end > now}
        self._sessions[_digest(ticket)] = now + SESSION_SECONDS
        response = RedirectResponse(f"?{request.url.query}", 303)
        response.set_cookie(
            _cookie(request),
            ticket,
            max_age=SESSION_SECONDS,
            httponly=True,
            secure=request.headers.get("origin", "").startswith("https:"),
        )
        return response


def _cookie(connection: HTTPConnection) -> str:
    """The cookie's name. Browsers share cookies among a host's ports, so it differs for each.

    Behind a tunnel only the port in the Host header differs, and behind a proxy only the real one.
    """
    address = f"{connection.headers.get('host')} {(connection.scope.get('server') or ())[1:]}"
    return f"tensorkeep_session_{_digest(address).hex()[:8]}"


def _ticket(connection: HTTPConnection) -> bytes:
    return _digest(connection.cookies.get(_cookie(connection), ""))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _form(message: str) -> Response:
    page = asset("sign_in.html").replace("{logo}", asset("logo.svg"))
    return HTMLResponse(page.replace("{message}", message), 401, {"Cache-Control": "no-store"})
