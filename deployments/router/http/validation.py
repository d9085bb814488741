"""Checks a parsed body against its schema, and names the field at fault."""

import logging
import math
import threading
import time
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from deployments.router.http.parsing import spell_path
from engine.errors import RequestError

logger = logging.getLogger("forerun.api")

Schema = TypeVar("Schema", bound=BaseModel)

_LOG_INTERVAL = 10.0
_LOGGED_NAMES = 8
_LOGGED_CHARACTERS = 64


class Validator:
    """Thread-safe. Unknown fields are ignored, and named in at most one log line every ten seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._quiet_until = -math.inf
        self._lock = threading.Lock()

    def validate(self, schema: type[Schema], data: dict[str, Any]) -> Schema:
        unknown: set[str] = set()
        try:
            request = schema.model_validate(data, context=unknown)
        except ValidationError as error:
            raise _blame(error.errors(include_url=False), data) from None
        if unknown:
            self._log(unknown)
        return request

    def _log(self, unknown: set[str]) -> None:
        with self._lock:
            if self._clock() < self._quiet_until:
                return
            self._quiet_until = self._clock() + _LOG_INTERVAL
        names = sorted(ascii(name[:_LOGGED_CHARACTERS]) for name in islice(unknown, _LOGGED_NAMES))
        logger.warning("Ignoring unknown request fields: %s", ", ".join(names))


def _blame(errors: list[ErrorDetails], data: dict[str, Any]) -> RequestError:
    """A union fails once for each alternative; the one that got furthest is the one the client meant."""

    def progress(error: ErrorDetails) -> tuple[int, bool]:
        return len(_path(error, data)), not error["type"].endswith("_type")

    field = _path(errors[0], data)[:1]
    error = max((error for error in errors if _path(error, data)[:1] == field), key=progress)
    param = spell_path(_path(error, data))
    message = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    return RequestError(f"{param}: {message}.", param)


def _path(error: ErrorDetails, data: Any) -> list[str | int]:
    """The error's place in the body, without the labels that pydantic adds for a union's alternatives."""
    path = []
    for step in error["loc"]:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and isinstance(step, int)):
            data = data[step]  # type: ignore[index]
            path.append(step)
    if error["type"] == "missing" and path[-1:] != [error["loc"][-1]]:
        path.append(error["loc"][-1])
    if error["type"] == "refused":
        path.append(error["ctx"]["field"])
    return path
