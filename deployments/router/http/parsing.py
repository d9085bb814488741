"""Parses a body as JSON, within limits and whatever its Content-Type says."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.errors import RequestError

MAX_DEPTH = 128
MAX_VALUES = 1 << 21
MAX_CONTAINERS = 1 << 18
_LONGEST_PARAM = 200
_SHOWN_CHARACTERS = 20
_PIECE = 1 << 18  # of a body, scanned in one call. A call holds the GIL, and so stops every stream.
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_json(body: bytes | bytearray) -> dict[str, Any]:
    """An object whose numbers are all finite and whose texts are all Unicode. Raises `RequestError`."""
    encoding = json.detect_encoding(body)
    _check_structure(body if encoding.startswith("utf-8") else _decode(body, encoding).encode())
    text = _decode(body, encoding)
    needs_check = any(_SURROGATE.search(text, start, start + _PIECE + 3) for start in range(0, len(text), _PIECE))

    def read_float(spelling: str) -> float:
        nonlocal needs_check
        number = float(spelling)
        needs_check |= not math.isfinite(number)
        return number

    try:
        # The parser holds the GIL too, except while it calls a function written in Python.
        data = json.loads(
            text,
            parse_float=read_float,
            parse_constant=read_float,
            parse_int=lambda digits: int(digits),
            object_hook=lambda members: members,
        )
    except json.JSONDecodeError as error:
        there = ascii(text[error.pos : error.pos + _SHOWN_CHARACTERS]) if error.pos < len(text) else "its end"
        raise RequestError(f"The body is not JSON. {error}, at {there}.") from None
    except ValueError:
        raise RequestError("The body has a number with too many digits.") from None
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object.")
    if needs_check:
        _check_values(data, [])
    return data


def spell_path(path: Sequence[str | int]) -> str:
    """As in `messages[0].content`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")[:_LONGEST_PARAM]


def _decode(body: bytes | bytearray, encoding: str) -> str:
    try:
        return body.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        wrong = error.object[error.start : error.end].hex()
        raise RequestError(f"The body is not {error.encoding.upper()}: line {line} has the bytes 0x{wrong}.") from None


def _check_structure(body: bytes | bytearray) -> None:
    """Bound the parser's work before it starts."""
    structure, escaping = bytearray(), False
    for start in range(0, len(body), _PIECE):
        piece = (b"\\" * escaping + body[start : start + _PIECE]).replace(b"\\\\", b"")
        escaping = piece.endswith(b"\\")
        structure += piece.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(structure, np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    if len(marks) > MAX_VALUES:
        raise RequestError(f"The body has more than the limit of {MAX_VALUES} JSON commas and brackets.")
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    if np.cumsum(opens.astype(np.int8) - closes).max(initial=0) > MAX_DEPTH:
        raise RequestError(f"The body is nested deeper than the limit of {MAX_DEPTH} levels.")
    if np.count_nonzero(opens) > MAX_CONTAINERS:
        raise RequestError(f"The body has more than the limit of {MAX_CONTAINERS} JSON objects and arrays.")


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
