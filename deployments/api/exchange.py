"""The life of one POST: its body is parsed off the event loop, and its work stops when the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from deployments.api.body import parse_json, read_body
from deployments.api.validation import Validator

_CLIENT_LEFT = 499


class JsonRoute(APIRoute):
    """For an endpoint that takes one pydantic model called `body` and returns a `Response`.

    FastAPI still documents it, but no longer parses for it: it would do that on the event loop, without limits.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        schema = get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            try:
                raw = await read_body(request)
            except ClientDisconnect:
                return Response(status_code=_CLIENT_LEFT)
            validator: Validator = request.app.state.validator
            body = await asyncio.to_thread(lambda: validator.validate(schema, parse_json(raw)))
            return _WhileConnected(partial(self.endpoint, body))

        return handle


class _WhileConnected(Response):
    """Makes a response and sends it. A disconnect or a cancellation stops either, and waits for its clean-up."""

    def __init__(self, respond: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            response = await self._respond()
            await response(scope, receive, send)

        answering = asyncio.create_task(answer())
        watching = asyncio.create_task(_disconnect(receive))
        watching.add_done_callback(lambda _: answering.cancel())
        try:
            await answering
        except asyncio.CancelledError:
            if not watching.done():
                raise
        finally:
            watching.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
