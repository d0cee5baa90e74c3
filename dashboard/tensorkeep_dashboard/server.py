"""Serves the dashboard in this process."""

import gc
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import streamlit as st
from starlette.middleware import Middleware

import tensorkeep as tk
from tensorkeep_dashboard import app
from tensorkeep_dashboard.access import AccessControl
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.theme import THEME

DEFAULT_PORT = 8501
MAX_UPLOAD_MB = 200


def serve(
    context: Context,
    *,
    host: str,
    port: int | None,
    password: str | None,
    behind_proxy: bool,
    announce: Callable[[str], None],
) -> None:
    """Blocks until interrupted. Without a `port`, takes the first free one from the default."""
    private = host == "localhost" or _is_loopback(host)
    if not (private or password or behind_proxy):
        raise tk.InvalidInputError(
            f"On {host}, anyone who reaches this machine could read and delete checkpoints. Set"
            " $TENSORKEEP_UI_PASSWORD, or pass --behind-proxy if a proxy signs people in."
        )
    port = _free_port(host, [port] if port else [*range(DEFAULT_PORT, DEFAULT_PORT + 20)])

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        yield

    # Without a password or a proxy, only the Host header tells this machine's user apart from a
    # web page whose domain was pointed at 127.0.0.1 (DNS rebinding).
    hosts = None if password or behind_proxy else {host, "localhost", "127.0.0.1", "::1"}
    access = Middleware(AccessControl, password=password, hosts=hosts)
    main = partial(app.main, context, sign_out=bool(password))
    server = st.App(main, middleware=[access], lifespan=lifespan)
    # Streamlit collects garbage after each draw. Freezing keeps the loaded libraries out of that.
    gc.freeze()
    with suppress(KeyboardInterrupt):
        server.run(
            config={
                "server.address": host,
                "server.port": port,
                "server.headless": True,
                "server.fileWatcherType": "none",
                "server.maxUploadSize": MAX_UPLOAD_MB,
                "browser.gatherUsageStats": False,
                "client.toolbarMode": "viewer",
                "client.showErrorDetails": "none",
                "client.showErrorLinks": False,
                "global.disableWidgetStateDuplicationWarning": True,
                "logger.hideWelcomeMessage": True,
                "logger.level": "warning",
                **THEME,
            }
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _free_port(host: str, ports: list[int]) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
        else:
            return port
    raise tk.UnavailableError(
        f"Cannot listen on {host}, port {ports[0]}: {cause}. Choose another --port or --host."
    )
