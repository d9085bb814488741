"""Reads bodies within their limits of size and time, and bounds the memory that all of them take together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

from fastapi import Request
from starlette.exceptions import HTTPException

MAX_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20
SILENT_SECONDS = 20.0  # without a byte
UPLOAD_SECONDS = 60.0  # for a whole body, and a second more for each `_BYTES_A_SECOND` that have come
PROMPT_SECONDS = 2.0  # an upload that has taken longer gives way when memory is short
_BYTES_A_SECOND = 64 << 10
_SMALL_BYTES = 1 << 20  # below this a body is never refused for others, nor waits for them
_BYTES_A_VALUE = 16  # once parsed
_TURNS = 2  # so that one whose grammar is slow to compile does not stop the others


@dataclass(eq=False)
class _Upload:
    began: float
    deadline: asyncio.Timeout
    held: int = 0
    evicted: bool = False


class Bodies:
    """Large bodies take turns at being parsed and tokenized, so that they leave threads and memory to the rest."""

    def __init__(self) -> None:
        self._held = 0
        self._arriving: dict[_Upload, None] = {}  # oldest first
        self._turns = asyncio.Semaphore(_TURNS)

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The body, once it is its turn, which lasts for the block."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            _check_size(int(declared))
        upload = _Upload(_now(), asyncio.timeout(SILENT_SECONDS))
        try:
            body, marks = await self._receive(request, upload)
            async with self._turns if len(body) + marks * _BYTES_A_VALUE > _SMALL_BYTES else nullcontext():
                yield body
        finally:
            self._held -= upload.held

    async def _receive(self, request: Request, upload: _Upload) -> tuple[bytearray, int]:
        body, marks = bytearray(), 0
        self._arriving[upload] = None
        try:
            async with upload.deadline:
                async for part in request.stream():
                    if upload.evicted or upload.deadline.expired():
                        raise TimeoutError
                    _check_size(len(body) + len(part))
                    self._hold(upload, len(part))
                    body += part
                    marks += sum(map(part.count, b",[{"))
                    allowed = upload.began + UPLOAD_SECONDS + len(body) / _BYTES_A_SECOND
                    upload.deadline.reschedule(min(_now() + SILENT_SECONDS, allowed))
        except TimeoutError:
            why = ", and others needed its memory" if upload.evicted else ""
            message = f"The body came too slowly: {len(body)} bytes in {_now() - upload.began:.0f} s{why}."
            raise HTTPException(408, message, {"connection": "close"}) from None
        finally:
            self._arriving.pop(upload, None)
        return body, marks

    def _hold(self, upload: _Upload, more: int) -> None:
        while self._held + more > MAX_HELD_BYTES and (slow := self._slowest(upload)):
            del self._arriving[slow]
            self._held, slow.held, slow.evicted = self._held - slow.held, 0, True
            if not slow.deadline.expired():
                slow.deadline.reschedule(_now())
        if self._held + more > MAX_HELD_BYTES and upload.held + more > _SMALL_BYTES:
            message = f"Large bodies that wait have reached the limit of {MAX_HELD_BYTES >> 20} MiB. Try again later."
            raise HTTPException(429, message, {"retry-after": "1"})
        self._held += more
        upload.held += more

    def _slowest(self, beside: _Upload) -> _Upload | None:
        latest = min(beside.began, _now() - PROMPT_SECONDS)
        return next((each for each in self._arriving if each.held and each.began < latest), None)


def _now() -> float:
    return asyncio.get_running_loop().time()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(413, f"The body is larger than the limit of {MAX_BYTES >> 20} MiB.")
