"""Every failure, in OpenAI's shape."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from deployments.api.backend import Unavailable
from deployments.api.wire import json_response
from engine.errors import RequestError


class UnknownModel(RequestError):
    """The request names a model that is not served."""


class GenerationFailed(Exception):
    """The engine ended a choice with an error. The message says why."""


EXPECTED = (RequestError, Unavailable, GenerationFailed, HTTPException)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that tell a client of `error`."""
    match error:
        case UnknownModel():
            return _shaped(404, str(error), error.param, "model_not_found")
        case RequestError():
            return _shaped(400, str(error), error.param)
        case HTTPException():
            return _shaped(error.status_code, error.detail)
        case Unavailable():
            return _shaped(503, str(error), code="unavailable")
        case GenerationFailed():
            return _shaped(500, str(error), code="generation_failed")
        case _:
            return _shaped(500, "The server failed on this request; its log has the cause.")


def handle_errors(app: FastAPI) -> None:
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    status, body = describe(error)
    if not isinstance(error, EXPECTED):  # the web server logs it next and drops the connection, so none may reuse it
        return json_response(body, status, {"connection": "close"})
    return json_response(body, status, error.headers if isinstance(error, HTTPException) else None)


def _shaped(status: int, message: str, param: str | None = None, code: str | None = None) -> tuple[int, dict[str, Any]]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
