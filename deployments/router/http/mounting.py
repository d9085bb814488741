"""Where the application is reached from: a proxy's path, and pages of other origins."""

from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.config import Config

_SHOWN_TO_PAGES = ("x-request-id", "retry-after", "x-should-retry")


def mounted(app: ASGIApp, config: Config) -> ASGIApp:
    if config.allowed_origins:
        app = CORSMiddleware(
            ServerErrorMiddleware(app, _failure),  # the application's own lies further out, past the CORS headers
            allow_origins=config.allowed_origins,
            allow_methods=config.allowed_methods,
            allow_headers=config.allowed_headers,
            allow_credentials=config.allow_credentials,
            expose_headers=_SHOWN_TO_PAGES,
        )
    root = (config.root_path or "").rstrip("/")
    return _under(root, app) if root else app


async def _failure(request: Request, error: Exception) -> Response:
    return await request.app.exception_handlers[Exception](request, error)


def _under(prefix: str, app: ASGIApp) -> ASGIApp:
    """A proxy may strip its prefix or leave it. Further in, a path always begins with its root, as ASGI asks."""

    async def rooted(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            root, path = prefix + scope.get("root_path", ""), scope["path"]
            scope = {**scope, "root_path": root, "path": path if path.startswith(f"{root}/") else prefix + path}
        await app(scope, receive, send)

    return rooted
