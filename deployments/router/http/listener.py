"""The router's own HTTP server, for a private Ray.

With one router on one machine, Serve's proxy has nothing to choose, and would cost a hop for every token.
"""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import uvicorn
from starlette.types import ASGIApp

from deployments.logs import log_to_terminal
from deployments.settings.flags import Launch
from engine.errors import StartupError
from engine.saved import read_head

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


def tls_context(where: Launch) -> ssl.SSLContext | None:
    """Raises `StartupError`."""
    if where.ssl_certfile is None:
        return None
    key = where.ssl_keyfile or where.ssl_certfile
    for path in filter(None, (where.ssl_certfile, key, where.ssl_ca_certs)):
        read_head(Path(path))  # OpenSSL would not say which file it cannot read

    def no_password() -> NoReturn:
        raise StartupError(f"The key in {key} is encrypted; give --ssl-keyfile one that needs no password.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _or_else(f"--ssl-certfile {where.ssl_certfile} holds no certificate in PEM"):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(where.ssl_certfile)
    with _or_else(f"{key} holds no usable private key of that certificate in PEM; see --ssl-keyfile"):
        context.load_cert_chain(where.ssl_certfile, key, no_password)
    context.verify_mode = ssl.VerifyMode(where.ssl_cert_reqs)
    if where.ssl_ca_certs:
        with _or_else(f"--ssl-ca-certs {where.ssl_ca_certs} holds no certificate in PEM"):
            context.load_verify_locations(where.ssl_ca_certs)
    if where.ssl_ciphers:
        with _or_else(f"--ssl-ciphers {where.ssl_ciphers} selects no cipher"):
            context.set_ciphers(where.ssl_ciphers)
    return context


@contextmanager
def _or_else(complaint: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        reason = getattr(error, "reason", None)
        raise StartupError(f"{complaint} ({reason})." if reason else f"{complaint}.") from None


def serve_http(app: ASGIApp, where: Launch) -> asyncio.Task[None]:
    """Serve runs the application's lifespan. Raises `StartupError`."""
    log_to_terminal("uvicorn")
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=where.uvicorn_log_level or "error",
        access_log=not where.disable_uvicorn_access_log,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    config.load()
    config.ssl = tls_context(where)
    return asyncio.create_task(uvicorn.Server(config).serve([bind_port(where)]))
