"""Where the application is reached from: a proxy's path, and pages of other origins."""

from starlette.types import ASGIApp

from engine.config import Config


def mounted(app: ASGIApp, config: Config) -> ASGIApp:
    return app
