"""Writes the reply of /v1/responses."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from deployments.router.dialects.parts import Part, PartWriter
from deployments.router.dialects.usage import Tally
from deployments.router.http import errors
from deployments.router.http.encoding import Json
from engine.text.conversation import TEXT_ARGUMENT


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    takes_text: bool


class _Kind(NamedTuple):
    item: str
    id_prefix: str
    events: str  # the name of its `.delta` and `.done` events
    field: str  # that holds its text


_THINKING = _Kind("reasoning", "rs_", "reasoning_text", "text")
_CONTENT = _Kind("message", "msg_", "output_text", "text")
_FUNCTION = _Kind("function_call", "fc_", "function_call_arguments", "arguments")
_CUSTOM = _Kind("custom_tool_call", "ctc_", "custom_tool_call_input", "input")


class ResponsesWriter(PartWriter):
    """`callees` go by the names that the model sees."""

    def __init__(self, stream: bool, shows_thinking: bool, head: Json, callees: Mapping[str, Callee]) -> None:
        super().__init__(stream, shows_thinking)
        self._head = {"object": "response", "created_at": int(time.time()), "store": False, **head}
        self._callees = callees
        self._numbers = itertools.count()

    def framed(self, *events: Json) -> bytes:
        return super().framed(*(event | {"sequence_number": next(self._numbers)} for event in events))

    def began(self, tally: Tally) -> Iterator[Json]:
        response = self._response("in_progress", tally)
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def opened(self, part: Part) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": part.index, "item": self._item(part, None)}
        if part.kind != "call":
            yield self._event(part, "content_part.added", part=_content(part, ""))

    def grew(self, part: Part, text: str) -> Iterator[Json]:
        if self._kind(part) is not _CUSTOM:  # whose text is still wrapped in JSON
            yield self._text_event(part, "delta", delta=text)

    def closed(self, part: Part) -> Iterator[Json]:
        kind, text = self._kind(part), self._text(part)
        if kind is _CUSTOM:
            yield self._text_event(part, "delta", delta=text)
        yield self._text_event(part, "done", **{kind.field: text})
        if part.kind != "call":
            yield self._event(part, "content_part.done", part=_content(part, text))
        yield {"type": "response.output_item.done", "output_index": part.index, "item": self._item(part, text)}

    def end(self, tally: Tally) -> bytes:
        response = self.whole(tally)
        return self.framed({"type": f"response.{response['status']}", "response": response})

    def fail(self, error: Exception, tally: Tally) -> bytes:
        """Some clients heed only the first event, and some only the second."""
        status, body = errors.describe(error)
        cause = {"code": "invalid_prompt" if status < 500 else "server_error", "message": body["error"]["message"]}
        failed = {"type": "response.failed", "response": self._response("failed", tally) | {"error": cause}}
        return self.framed({**body["error"], **body, "type": "error"}, failed)

    def whole(self, tally: Tally) -> Json:
        is_cut = self.finish is not None and self.finish.reason == "length"
        return self._response("incomplete" if is_cut else "completed", tally) | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(part, self._text(part)) for part in self.parts],
            "usage": {
                "input_tokens": tally.prompt_tokens,
                "input_tokens_details": {"cached_tokens": tally.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": tally.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": tally.thinking_tokens},
                "total_tokens": tally.prompt_tokens + tally.completion_tokens,
            },
            "metrics": tally.metrics(),
        }

    def _response(self, status: str, tally: Tally) -> Json:
        empty: Json = {"error": None, "incomplete_details": None, "output": [], "usage": None}
        return {**self._head, **tally.caveats(), "status": status, **empty}

    def _kind(self, part: Part) -> _Kind:
        if part.kind == "call":
            return _CUSTOM if self._callees[part.name].takes_text else _FUNCTION
        return _THINKING if part.kind == "thinking" else _CONTENT

    def _text(self, part: Part) -> str:
        return part.arguments("trailing-strings").get(TEXT_ARGUMENT, "") if self._kind(part) is _CUSTOM else part.text

    def _item(self, part: Part, text: str | None) -> Json:
        """`text` is None while the item is open."""
        kind = self._kind(part)
        status = "in_progress" if text is None else "incomplete" if part.is_cut else "completed"
        item: Json = {"type": kind.item, "id": kind.id_prefix + part.key, "status": status}
        if part.kind != "call":
            own: Json = {"summary": []} if kind is _THINKING else {"role": "assistant"}
            return item | own | {"content": [] if text is None else [_content(part, text)]}
        name, namespace, _ = self._callees[part.name]
        item |= {"call_id": f"call_{part.key}", "name": name, kind.field: text or ""}
        return item | {"namespace": namespace} if namespace else item

    def _text_event(self, part: Part, stage: str, **fields: str) -> Json:
        event = self._event(part, f"{self._kind(part).events}.{stage}", **fields)
        return event | {"logprobs": []} if part.kind == "content" else event

    def _event(self, part: Part, name: str, /, **fields: Any) -> Json:
        place = {"output_index": part.index} | ({} if part.kind == "call" else {"content_index": 0})
        return {"type": f"response.{name}", "item_id": self._kind(part).id_prefix + part.key, **place, **fields}


def _content(part: Part, text: str) -> Json:
    if part.kind == "thinking":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
