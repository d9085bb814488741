"""What a request passes before its body is read: the API key, and a place in the queue."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence

from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.router.admission import Admission, QueueFull
from deployments.router.backend import Backend, Unavailable
from deployments.router.http.errors import Unauthorized, error_response
from deployments.settings.api_keys import is_allowed
from deployments.wire.messages import Refusal

_OPEN_PATHS = ("/health", "/metrics")
_REASONS: Mapping[int, Refusal] = {
    400: "invalid",
    401: "unauthorized",
    404: "invalid",
    413: "too_large",
    429: "queue_full",
    503: "unavailable",
}


class Gate:
    """It also counts every POST that is refused, here or further in."""

    def __init__(self, app: ASGIApp, backend: Backend, key_digests: Sequence[str]) -> None:
        self._app = app
        self._backend = backend
        self._key_digests = key_digests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counting_send(message: Message) -> None:
            if scope["method"] == "POST" and (reason := _REASONS.get(message.get("status", 0))):
                self._backend.refused(reason)
            await send(message)

        answer: ASGIApp = self._app
        with contextlib.ExitStack() as stack:
            try:
                self._admit(scope, stack)
            except (Unauthorized, Unavailable, QueueFull) as error:
                answer = error_response(error)
            return await answer(scope, receive, counting_send)

    def _admit(self, scope: Scope, stack: contextlib.ExitStack) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        guarded = self._key_digests and path not in _OPEN_PATHS
        if guarded and not is_allowed(dict(scope["headers"]).get(b"authorization", b""), self._key_digests):
            raise Unauthorized("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        if scope["method"] == "POST":
            if self._backend.admission.closed:
                raise Unavailable("The server is shutting down.")
            stack.enter_context(self._backend.admission.holding(1))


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
