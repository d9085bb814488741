"""Every failure, in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from deployments.router.admission import QueueFull
from deployments.router.backend import Poisonous, Unavailable
from deployments.router.http.encoding import json_response
from engine.errors import RequestError


class UnknownModel(RequestError):
    """The request names a model that is not served."""


class Unauthorized(Exception):
    """The request lacks the API key."""


class GenerationFailed(Exception):
    """The engine ended a choice with an error. The message says why."""


EXPECTED = (RequestError, Unauthorized, QueueFull, Unavailable, Poisonous, GenerationFailed, HTTPException)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that tell a client of `error`."""
    match error:
        case UnknownModel():
            return _shaped(404, str(error), error.param, "model_not_found")
        case RequestError():
            return _shaped(400, str(error), error.param)
        case HTTPException():
            return _shaped(error.status_code, error.detail)
        case Unauthorized():
            return _shaped(401, str(error), code="invalid_api_key")
        case QueueFull():
            return _shaped(429, str(error), code="queue_full")
        case Poisonous():
            return _shaped(500, str(error), code="replica_lost")
        case Unavailable():
            return _shaped(503, str(error), code="unavailable")
        case GenerationFailed():
            return _shaped(500, str(error), code="generation_failed")
        case _:
            return _shaped(500, "The server failed on this request; its log has the cause.")


def handle_errors(app: FastAPI) -> None:
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, _respond)


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    return json_response(body, status, _headers(error))


async def _respond(request: Request, error: Exception) -> Response:
    return error_response(error)


def _headers(error: Exception) -> Mapping[str, str] | None:
    match error:
        case HTTPException():
            return error.headers
        case Unauthorized():
            return {"www-authenticate": "Bearer"}
        case QueueFull():
            return {"retry-after": "1"}
        case Poisonous():  # the `openai` package would otherwise send it twice more
            return {"x-should-retry": "false"}
    # The web server logs any other error next and drops the connection, so none may reuse it.
    return None if isinstance(error, EXPECTED) else {"connection": "close"}


def _shaped(status: int, message: str, param: str | None = None, code: str | None = None) -> tuple[int, dict[str, Any]]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
