"""Every failure, in OpenAI's shape or in Anthropic's."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from deployments.router.admission import QueueFull
from deployments.router.backend import Poisonous, Unavailable
from deployments.router.http.caller import Caller, caller_of
from deployments.router.http.encoding import json_response
from engine.errors import RequestError, TooLong


class UnknownModel(RequestError):
    """The request names a model that is not served."""


class Unauthorized(Exception):
    """The request lacks the API key."""


class GenerationFailed(Exception):
    """The engine ended a choice with an error. The message says why."""


EXPECTED = (RequestError, Unauthorized, QueueFull, Unavailable, Poisonous, GenerationFailed, HTTPException)
_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that tell a client of `error`."""
    match error:
        case UnknownModel():
            return _shaped(404, str(error), error.param, "model_not_found")
        case TooLong():
            return _shaped(400, str(error), error.param, "context_length_exceeded")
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


def describe_as_anthropic(error: Exception, request_id: str) -> tuple[int, dict[str, Any]]:
    status, body = describe(error)
    details = body["error"]
    details["type"] = "api_error" if status >= 500 else _ANTHROPIC_TYPES.get(status, details["type"])
    if isinstance(error, TooLong):  # Claude Code compacts its history when it reads these words
        details["message"] = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {error}"
    return status, {"type": "error", "error": details, "request_id": request_id}


def handle_errors(app: FastAPI) -> None:
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, _respond)


def error_response(error: Exception, caller: Caller) -> Response:
    status, body = describe_as_anthropic(error, caller.request_id) if caller.is_anthropic else describe(error)
    return json_response(body, status, {**(_headers(error) or {}), **caller.headers})


async def _respond(request: Request, error: Exception) -> Response:
    return error_response(error, caller_of(request.scope))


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
