"""Reads bodies within their limit, and bounds the memory that all of a router's bodies take together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from fastapi import Request
from starlette.exceptions import HTTPException

MAX_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20
_SMALL_BYTES = 1 << 20  # below this a body is never refused for others, nor waits for them
_BYTES_A_VALUE = 16  # once parsed
_TURNS = 2  # so that one whose grammar is slow to compile does not stop the others


class Bodies:
    """Large bodies take turns at being parsed and tokenized, so that they leave threads and memory to the rest."""

    def __init__(self) -> None:
        self._held = 0
        self._turns = asyncio.Semaphore(_TURNS)

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The body, once it is its turn, which lasts for the block."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            _check_size(int(declared))
        body, held, marks = bytearray(), 0, 0
        try:
            async for part in request.stream():
                _check_size(size := len(body) + len(part))
                if size > _SMALL_BYTES:
                    self._hold(size - held)
                    held = size
                body += part
                marks += sum(map(part.count, b",[{"))
            async with self._turns if len(body) + marks * _BYTES_A_VALUE > _SMALL_BYTES else nullcontext():
                yield body
        finally:
            self._held -= held

    def _hold(self, more: int) -> None:
        if self._held + more > MAX_HELD_BYTES:
            message = f"Large bodies that wait have reached the limit of {MAX_HELD_BYTES >> 20} MiB. Try again later."
            raise HTTPException(429, message, {"retry-after": "1"})
        self._held += more


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(413, f"The body is larger than the limit of {MAX_BYTES >> 20} MiB.")
