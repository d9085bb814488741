"""The life of one POST: its body is parsed off the event loop, and its work stops when the client leaves."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from deployments.router.http.body import Bodies
from deployments.router.http.parsing import parse_json
from deployments.router.http.validation import Validator

T = TypeVar("T")

_CLIENT_LEFT = 499


class JsonRoute(APIRoute):
    """For an endpoint that takes a pydantic model called `body`, then perhaps the `request`, and returns a `Response`.

    FastAPI still documents it, but no longer parses for it: it would do that on the event loop, without limits.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        hints = get_type_hints(self.endpoint)
        schema: type[BaseModel] = hints["body"]

        async def handle(request: Request) -> Response:
            validator: Validator = request.app.state.validator
            bodies: Bodies = request.app.state.bodies
            try:
                async with bodies.read(request) as raw:
                    body = await asyncio.to_thread(lambda: validator.validate(schema, parse_json(raw)))
                    arguments = (body, request) if "request" in hints else (body,)
                    response = await _while_connected(self.endpoint(*arguments), request.receive)
            except ClientDisconnect:
                return Response(status_code=_CLIENT_LEFT)
            return _WhileConnected(response)

        return handle


class _WhileConnected(Response):
    def __init__(self, response: Response) -> None:
        super().__init__()
        self._response = response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await _while_connected(self._response(scope, receive, send), receive)


async def _while_connected(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """A disconnect or a cancellation stops the work, and waits for its clean-up. Raises `ClientDisconnect`."""
    working = asyncio.create_task(work)
    watching = asyncio.create_task(_disconnect(receive))
    watching.add_done_callback(lambda _: working.cancel())
    try:
        return await working
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
