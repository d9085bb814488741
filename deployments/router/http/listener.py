"""The router's own HTTP server, for a private Ray.

With one router on one machine, Serve's proxy has nothing to choose, and would cost a hop for every token.
"""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp

from deployments.logs import log_to_terminal
from deployments.settings.flags import Launch
from engine.errors import StartupError

_KEEP_ALIVE_SECONDS = 90  # as with Serve's proxy; longer than a load balancer keeps a connection


def bind_port(where: Launch) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in where.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((where.host, where.port))
        listener.listen()
    except (OSError, TypeError) as error:
        listener.close()
        cause = getattr(error, "strerror", error)
        raise StartupError(f"Cannot listen on --host {where.host} --port {where.port}: {cause}.") from None
    return listener


def serve_http(app: ASGIApp, where: Launch) -> asyncio.Task[None]:
    """Serve runs the application's lifespan. Raises `StartupError`."""
    log_to_terminal("uvicorn")
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=where.uvicorn_log_level or "error",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return asyncio.create_task(uvicorn.Server(config).serve([bind_port(where)]))
