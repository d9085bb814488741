"""Reads a request's body as JSON, within limits and whatever its Content-Type says."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from fastapi import Request
from starlette.exceptions import HTTPException

from engine.errors import RequestError

MAX_BYTES = 32 << 20
MAX_DEPTH = 128
MAX_VALUES = 1 << 21
_LONGEST_PARAM = 200
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')


async def read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        _check_size(int(declared))
    body = bytearray()
    async for part in request.stream():
        body += part
        _check_size(len(body))
    return bytes(body)


def parse_json(body: bytes) -> dict[str, Any]:
    """An object whose numbers are all finite and whose texts are all Unicode. Raises `RequestError`."""
    _check_structure(body)
    try:
        data = json.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise RequestError(f"The body is not JSON in UTF-8: {error}") from error
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object.")
    _check_values(data, [])
    return data


def spell_path(path: Sequence[str | int]) -> str:
    """As in `messages[0].content`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")[:_LONGEST_PARAM]


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(413, f"The body is larger than the limit of {MAX_BYTES >> 20} MiB.")


def _check_structure(body: bytes) -> None:
    """Bound the parser's work before it starts, since it holds the GIL to its end."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    if len(marks) > MAX_VALUES:
        raise RequestError(f"The body has more than the limit of {MAX_VALUES} JSON commas and brackets.")
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    if np.cumsum(opens.astype(np.int8) - closes).max(initial=0) > MAX_DEPTH:
        raise RequestError(f"The body is nested deeper than the limit of {MAX_DEPTH} levels.")


def _check_values(value: Any, path: list[str | int]) -> None:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str):
                _check_values(key, path)
            if not isinstance(item, int):
                _check_values(item, [*path, key])
    elif isinstance(value, float) and not math.isfinite(value):
        raise _fault(path, "is not a finite number")
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise _fault(path, "holds a lone surrogate, which is not text") from error


def _fault(path: Sequence[str | int], what: str) -> RequestError:
    param = spell_path(path) or None
    return RequestError(f"{param or 'The body'} {what}.", param)
