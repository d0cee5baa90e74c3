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

COOKIE = "tensorkeep_session"
SESSION_SECONDS = 7 * 24 * 3600
SECONDS_PER_GUESS = 1.0
_MAX_FORM_BYTES = 4096
_HEALTH = "/_stcore/health"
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
        self._key = secrets.token_bytes(32)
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
        if not foreign and (scope["path"] == _HEALTH or self._is_signed_in(connection)):
            handler = self._app
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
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
        if self._password is None:
            return True
        cookie = connection.cookies.get(COOKIE, "")
        until = cookie.partition(".")[0]
        genuine = hmac.compare_digest(_digest(cookie), _digest(self._ticket(until)))
        return genuine and int(until) > time.time()

    def _ticket(self, until: str) -> str:
        """A session cookie's value: when it expires, and a signature of that."""
        return f"{until}.{hmac.new(self._key, _digest(until), 'sha256').hexdigest()}"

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
        response = RedirectResponse(f"?{request.url.query}", 303)
        response.set_cookie(
            COOKIE,
            self._ticket(str(int(time.time()) + SESSION_SECONDS)),
            max_age=SESSION_SECONDS,
            httponly=True,
            secure=request.headers.get("origin", "").startswith("https:"),
        )
        return response


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _form(message: str) -> Response:
    page = asset("sign_in.html").replace("{logo}", asset("logo.svg"))
    return HTMLResponse(page.replace("{message}", message), 401, {"Cache-Control": "no-store"})
