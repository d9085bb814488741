"""How replies are written: JSON bodies and server-sent events."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

Json = dict[str, Any]

END_OF_STREAM = b"data: [DONE]\n\n"

# ASCII only: some clients split a stream at U+2028 and U+0085 too.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def event(body: Json) -> bytes:
    return f"data: {_ENCODER.encode(body)}\n\n".encode()


def named_event(body: Json) -> bytes:
    return f"event: {body['type']}\n".encode() + event(body)


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_ENCODER.encode(body), status, headers, "application/json")


async def large_json_response(body: Json) -> Response:
    """Slower, but it lets other requests run meanwhile, whereas the fast encoder never releases the GIL."""
    return Response(await asyncio.to_thread("".join, _ENCODER.iterencode(body)), media_type="application/json")
