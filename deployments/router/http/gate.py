"""The API key and a place in the queue, which a request takes only once its body has arrived."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence

from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.router.admission import Admission, QueueFull
from deployments.router.backend import Backend, Unavailable
from deployments.router.http.caller import caller_of, route_path
from deployments.router.http.errors import Unauthorized, error_response
from deployments.router.http.refusals import RefusalLog
from deployments.settings.api_keys import is_allowed
from deployments.wire.messages import Refusal

logger = logging.getLogger("forerun.api")

STALLED_SECONDS = 10.0  # a client that reads nothing for this long loses its place, if others may need it

_OPEN_PATHS = ("/health", "/ping", "/metrics")
_REASONS: Mapping[int, Refusal] = {
    400: "invalid",
    401: "unauthorized",
    404: "invalid",
    408: "invalid",
    413: "too_large",
    429: "queue_full",
    503: "unavailable",
}


class Gate:
    """It also logs every request that is refused, here or further in, and counts those that are POSTs."""

    def __init__(self, app: ASGIApp, backend: Backend, key_digests: Sequence[str]) -> None:
        self._app = app
        self._backend = backend
        self._key_digests = key_digests
        self._log = RefusalLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        send = self._recording(scope, send)
        try:
            self._check(scope)
        except (Unauthorized, Unavailable, QueueFull) as error:
            return await error_response(error, caller_of(scope))(scope, receive, send)
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)

        async def admitting_receive() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                self._check_open()
                place.enter_context(self._backend.admission.holding(1))
            return message

        with contextlib.ExitStack() as place:
            async with _while_reading(send, self._backend.admission) as watched_send:
                await self._app(scope, admitting_receive, watched_send)
        return None

    def _check(self, scope: Scope) -> None:
        """What can be told before the body is read."""
        if self._key_digests and not any(is_allowed(each, self._key_digests) for each in _credentials(scope)):
            raise Unauthorized(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
            )
        if scope["method"] == "POST":
            self._check_open()
            self._backend.admission.check(1)

    def _check_open(self) -> None:
        if self._backend.admission.closed:
            raise Unavailable("The server is shutting down.")

    def _recording(self, scope: Scope, send: Send) -> Send:
        status = 0

        async def recording_send(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
            elif status in _REASONS:
                self._log.add(scope, status, message["body"])
                if scope["method"] == "POST":
                    self._backend.refused(_REASONS[status])
            await send(message)

        return recording_send


def _credentials(scope: Scope) -> tuple[bytes, bytes]:
    headers = dict(scope["headers"])
    return headers.get(b"authorization", b""), b"Bearer " + headers.get(b"x-api-key", b"")


@contextlib.asynccontextmanager
async def _while_reading(send: Send, admission: Admission) -> AsyncIterator[Send]:
    """Cuts the block short when its client has stopped reading and its place is needed."""
    loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)
    sending_since = math.inf
    timer: asyncio.TimerHandle

    async def watched_send(message: Message) -> None:
        nonlocal sending_since
        sending_since = loop.time()
        await send(message)
        sending_since = math.inf

    def look() -> None:
        nonlocal timer
        if loop.time() - sending_since >= STALLED_SECONDS and admission.pressed:
            logger.warning("Dropping a client that has read nothing for %g s, as its place is needed.", STALLED_SECONDS)
            limit.reschedule(loop.time())
        else:
            timer = loop.call_later(STALLED_SECONDS / 4, look)

    timer = loop.call_later(STALLED_SECONDS, look)
    try:
        async with limit:
            yield watched_send
    except TimeoutError:
        if not limit.expired():
            raise
    finally:
        timer.cancel()


class Admitted(Response):
    """Makes and sends a response while holding places for all its choices, of which the gate holds the first.

    It is made only when it is sent, since a request's body is held until its endpoint returns.
    """

    def __init__(self, admission: Admission, choices: int, respond: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._holding = admission.holding(choices - 1, beside=1)
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._holding:
            response = await self._respond()
            await response(scope, receive, send)
