"""Makes a response wait for a client that reads slowly.

Serve's `send` never waits: it appends to a queue without a bound, which the proxy empties.
"""

import asyncio
from collections.abc import Iterator, Sized

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.ray_internals import queue_behind

_MOST_QUEUED_BYTES = 256 << 10
_LONGEST_PAUSE_SECONDS = 0.5


class Paced:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queued = 0

        async def paced_send(message: Message) -> None:
            nonlocal queued
            for part in _parts(message):
                await send(part)
                queued += len(part.get("body", b""))
                if queued >= _MOST_QUEUED_BYTES:
                    await _until_empty(queue_behind(send))
                    queued = 0

        await self._app(scope, receive, paced_send)


def _parts(message: Message) -> Iterator[Message]:
    """A large body goes in pieces, since gRPC takes no message above 4 MiB."""
    body = message.get("body", b"")
    last = max(0, len(body) - 1) // _MOST_QUEUED_BYTES * _MOST_QUEUED_BYTES
    for start in range(0, last, _MOST_QUEUED_BYTES):
        yield {**message, "body": body[start : start + _MOST_QUEUED_BYTES], "more_body": True}
    yield {**message, "body": body[last:]} if last else message


async def _until_empty(queue: Sized) -> None:
    pause = 0.001
    while len(queue):
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
