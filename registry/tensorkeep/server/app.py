"""The server: its routes behind one guard, and the process that serves them."""

import logging
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import uvicorn
from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorkeep.backend.http import wire
from tensorkeep.backend.local.backend import LocalBackend, open_local
from tensorkeep.catalog import schema, tokens
from tensorkeep.errors import CorruptError, InvalidInputError, TensorkeepError, UnavailableError
from tensorkeep.installed import own_version
from tensorkeep.records import Token
from tensorkeep.server.access import Access, Caller
from tensorkeep.server.monitoring import Meters
from tensorkeep.server.replies import failure
from tensorkeep.server.routes import (
    blocks,
    changes,
    copies,
    downloads,
    listings,
    manage,
    runs,
    saves,
    store,
    training,
)
from tensorkeep.settings import client_actor

log = logging.getLogger("tensorkeep")

_THREADS = 200
"""Many requests only wait, for a pruning or for MLflow, and renewals must get past them."""
_ASSETS = "/docs/assets"
_OPEN = ("/healthz", "/docs", "/openapi.json")


def _guarded(app: ASGIApp, backend: LocalBackend) -> ASGIApp:
    """Check the token before routing and before any body is read, so that no route can forget."""

    acting_as = cache(lambda name: backend.acting_as(client_actor(f"token {name}")))

    def look_up(secret: str) -> Token | None:
        with backend.repo.read() as tx:
            return tokens.find(tx, secret)

    async def refusal(request: Request) -> Response | None:
        kind, _, secret = request.headers.get("Authorization", "").partition(" ")
        given = secret.strip() if kind.lower() == "bearer" else ""
        try:
            token = await run_in_threadpool(look_up, given) if given else None
        except TensorkeepError as error:
            return _catalog_is_down(error)
        if token:
            request.state.access = Access(acting_as(token.name), token)
            return None
        cause = "The token is unknown or revoked." if given else "This server needs a token."
        remedy = (
            "`tensorkeep token create NAME` makes one; give it as $TENSORKEEP_TOKEN, as `token=`, "
            "or in the header `Authorization: Bearer TOKEN`."
        )
        return failure(InvalidInputError(f"{cause} {remedy}"), 401, {"WWW-Authenticate": "Bearer"})

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        current_default_thread_limiter().total_tokens = _THREADS
        is_open = scope["path"] in _OPEN or scope["path"].startswith(f"{_ASSETS}/")
        refused = None if is_open else await refusal(Request(scope))
        trains = not (is_open or refused) and Request(scope).state.access.may("train")
        limit = wire.limit(scope["path"]) if trains else wire.MAX_BODY
        await (refused or RequestBodyLimitMiddleware(app, limit))(scope, receive, send)

    return guard


def _catalog_is_down(error: TensorkeepError) -> Response:
    """The caller may be a stranger, so the cause goes to the log alone."""
    log.warning("%s", error)
    told = UnavailableError("The server cannot reach its catalog; its log says why. Try again.")
    return failure(told, headers={"Retry-After": "1"})


def _explained(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        return failure(InvalidInputError(f"{'; '.join(faults)}. /docs describes each route."))
    if isinstance(error, HTTPException):
        told = InvalidInputError(f"{error.detail}. /docs describes each route.")
        return failure(told, error.status_code, error.headers)
    if isinstance(error, TensorkeepError):
        if isinstance(error, CorruptError | UnavailableError):
            log.warning("%s", error)
        return failure(error)
    return failure(TensorkeepError("The server failed; its log has the details."))


def application(backend: LocalBackend) -> ASGIApp:
    meters = Meters()
    app: FastAPI = FastAPIOffline(
        title="tensorkeep",
        version=own_version(),
        description="The runs and checkpoints of one registry.",
        redoc_url=None,
        static_url=_ASSETS,
        redirect_slashes=False,
        swagger_ui_parameters={"defaultModelsExpandDepth": -1, "validatorUrl": None},
        responses={"4XX": {"model": wire.Failure}, "5XX": {"model": wire.Failure}},
    )
    for kind in (TensorkeepError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explained)
    looking = downloads, blocks, store, listings, runs
    for module in (*looking, changes, training, saves, manage, copies):
        app.include_router(module.router)

    @app.get("/healthz", tags=["Operate"], summary="Health")
    def healthz() -> Response:
        """200 while the catalog answers. It needs no token."""
        try:
            with backend.repo.read() as tx:
                schema.header(tx)
        except TensorkeepError as error:
            return _catalog_is_down(error)
        return Response(b'{"status":"ok"}', media_type="application/json")

    @app.get("/metrics", tags=["Operate"], response_class=Response)
    def metrics(caller: Caller) -> Response:
        """For Prometheus. It needs a token that is not limited to a project."""
        caller.check_whole_registry()
        return Response(meters.report(backend.upkeep.status()), media_type=CONTENT_TYPE_LATEST)

    return meters.around(_guarded(app, backend))


def serve(
    url: str,
    host: str,
    port: int,
    announce: Callable[[str], None],
    beside: Callable[[LocalBackend], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Serves, inside the context of `beside`, until the process is interrupted or terminated."""
    backend = open_local(url)
    backend.repo.open()
    config = uvicorn.Config(
        application(backend),
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        # Longer than clients and proxies keep a connection, so it never closes under a request.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=8,
    )
    six = ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if six else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UnavailableError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another with --port or --host."
        ) from None
    with listener:
        # asyncio does this only for sockets of its own making; without it each reply waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        announce(f"http://{f'[{host}]' if six else host}:{listener.getsockname()[1]}")
        with beside(backend):
            uvicorn.Server(config).run([listener])
