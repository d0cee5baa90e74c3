"""The server: its routes behind one guard, and the process that serves them."""

import logging
import socket
from collections.abc import Callable
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorkeep.api.direct import Direct
from tensorkeep.catalog import schema, tokens
from tensorkeep.errors import CorruptError, InvalidInputError, TensorkeepError, UnavailableError
from tensorkeep.remote import downloads, evaluating, listings, wire
from tensorkeep.remote.access import Access, Caller
from tensorkeep.remote.monitoring import Meters
from tensorkeep.remote.replies import failure
from tensorkeep.vault.vault import Vault

log = logging.getLogger("tensorkeep")

_ASSETS = "/docs/assets"
_OPEN = ("/healthz", "/docs", "/openapi.json")


def _guarded(app: ASGIApp, direct: Direct) -> ASGIApp:
    """Before routing and before any body is read, so that no route can forget to ask."""

    def look_up(secret: str) -> tokens.Token | None:
        with direct.vault.read() as tx:
            return tokens.find(tx, secret)

    async def refusal(request: Request) -> Response | None:
        kind, _, secret = request.headers.get("Authorization", "").partition(" ")
        given = secret.strip() if kind.lower() == "bearer" else ""
        try:
            token = await run_in_threadpool(look_up, given) if given else None
        except TensorkeepError as error:
            return _catalog_is_down(error)
        if token:
            request.state.access = Access(direct, token)
            return None
        cause = "The token is unknown or revoked." if given else "This server needs a token."
        remedy = (
            "`tensorkeep token create NAME` makes one; give it as $TENSORKEEP_TOKEN, as `token=`, "
            "or in the header `Authorization: Bearer TOKEN`."
        )
        return failure(InvalidInputError(f"{cause} {remedy}"), 401, {"WWW-Authenticate": "Bearer"})

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["path"] in _OPEN or scope["path"].startswith(f"{_ASSETS}/")
        refused = None if is_open else await refusal(Request(scope))
        await (refused or app)(scope, receive, send)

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


def application(vault: Vault) -> ASGIApp:
    direct, meters = Direct(vault, serving=True), Meters()
    app: FastAPI = FastAPIOffline(
        title="tensorkeep",
        version=version("tensorkeep"),
        description="Weights, listings and evaluation results of one registry.",
        redoc_url=None,
        static_url=_ASSETS,
        redirect_slashes=False,
        swagger_ui_parameters={"defaultModelsExpandDepth": -1, "validatorUrl": None},
        responses={"4XX": {"model": wire.Failure}, "5XX": {"model": wire.Failure}},
    )
    for kind in (TensorkeepError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explained)
    for module in (downloads, listings, evaluating):
        app.include_router(module.router)

    @app.get("/healthz", tags=["Operate"], summary="Health")
    def healthz() -> Response:
        """200 while the catalog answers. It needs no token."""
        try:
            with vault.read() as tx:
                schema.header(tx)
        except TensorkeepError as error:
            return _catalog_is_down(error)
        return Response(b'{"status":"ok"}', media_type="application/json")

    @app.get("/metrics", tags=["Operate"], response_class=Response)
    def metrics(caller: Caller) -> Response:
        """For Prometheus. It needs a token that is not limited to a project."""
        caller.check_whole_registry()
        return Response(meters.report(direct.status()), media_type=CONTENT_TYPE_LATEST)

    return meters.around(_guarded(RequestBodyLimitMiddleware(app, wire.MAX_BODY), direct))


def serve(vault: Vault, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serves until the process is interrupted or terminated."""
    vault.open()
    config = uvicorn.Config(
        application(vault),
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        # Longer than clients and proxies keep a connection, so that it is they who close it.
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
        uvicorn.Server(config).run([listener])
