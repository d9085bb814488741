"""The id that a request has in its reply, its headers and the log, and the trace that it belongs to."""

import re
import uuid
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ID_PATTERN = r"^[!-~]{1,200}$"
ANTHROPIC_ROUTES = "/v1/messages"

_PREFIXES = {
    "/v1/chat/completions": "chatcmpl-",
    "/v1/completions": "cmpl-",
    "/v1/responses": "resp_",
    ANTHROPIC_ROUTES: "msg_",
}
_LONGEST_TRACE_HEADER = 512  # as W3C's Trace Context allows
_KEY = "forerun.caller"


@dataclass
class Caller:
    request_id: str
    id_in_header: bool = False
    is_anthropic: bool = False
    trace_parent: str = ""
    trace_state: str = ""

    def name(self, request_id: str | None) -> None:
        """Take the body's id, unless a header has given one."""
        if request_id and not self.id_in_header:
            self.request_id = request_id

    @property
    def headers(self) -> dict[str, str]:
        return dict.fromkeys(["x-request-id"] + ["request-id"] * self.is_anthropic, self.request_id)


def route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


def caller_of(scope: Scope) -> Caller:
    """A header that cannot be an id is replaced and not refused, since a proxy may have added it."""
    if _KEY not in scope:
        headers, path = Headers(scope=scope), route_path(scope)
        given = re.fullmatch(ID_PATTERN, headers.get("x-request-id", ""))
        request_id = given[0] if given else _PREFIXES.get(path, "req_") + uuid.uuid4().hex
        trace = (headers.get(name, "")[:_LONGEST_TRACE_HEADER] for name in ("traceparent", "tracestate"))
        scope[_KEY] = Caller(request_id, bool(given), path.startswith(ANTHROPIC_ROUTES), *trace)
    return scope[_KEY]


class Identified:
    """Puts the request's id in the headers of every response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        caller = caller_of(scope)

        async def identifying_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(caller.headers)
            await send(message)

        return await self._app(scope, receive, identifying_send)
