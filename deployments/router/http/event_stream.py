"""Sends a reply as server-sent events."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from deployments.router.http import errors
from deployments.router.http.caller import caller_of

logger = logging.getLogger("forerun.api")


class EventStream(Response):
    """Sends its headers only with the first event, so that a failure before it gets a status of its own."""

    def __init__(self, events: AsyncGenerator[bytes, None], on_failure: Callable[[Exception], bytes]) -> None:
        self._events = events
        self._on_failure = on_failure
        self.status_code = 200
        self.media_type = "text/event-stream"
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = b""
        async with aclosing(self._events) as events:
            event: bytes | None = await anext(events)
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while event is not None:
                await send({"type": "http.response.body", "body": event, "more_body": True})
                try:
                    event = await anext(events, None)
                except Exception as error:
                    if not isinstance(error, errors.EXPECTED):
                        logger.exception("The stream of %s failed", caller_of(scope).request_id)
                    event, ending = None, self._on_failure(error)
        await send({"type": "http.response.body", "body": ending})
