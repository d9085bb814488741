"""Writes one choice of /v1/chat/completions."""

import secrets
from collections.abc import Sequence

from deployments.router.dialects.chunks import common_piece, join_common
from deployments.router.dialects.logprobs import PromptLogprobs, chat_logprobs
from deployments.router.http.encoding import Json
from engine.protocol import Output, Request
from engine.text.events import Arguments, CallStart, Content, Event, Thinking
from engine.vocabulary import Vocabulary

_THINKING_FIELDS = ("reasoning", "reasoning_content")  # clients read one or the other


class ChatWriter:
    def __init__(
        self, index: int, request: Request, vocabulary: Vocabulary, token_ids: bool, thinking: bool, may_call: bool
    ) -> None:
        self._index = index
        self._request = request
        self._vocabulary = vocabulary
        self._token_ids = token_ids
        self._thinking_fields = _THINKING_FIELDS if thinking else ()
        self._may_call = may_call
        self._called = False
        self._prompt_logprobs = PromptLogprobs(vocabulary, request.prompt, None if index else request.prompt_logprobs)

    def openings(self) -> list[Json]:
        piece = common_piece(self._index, (), None, None, self._token_ids)
        return [piece | {"delta": {"role": "assistant", "content": None if self._may_call else ""}}]

    def piece(self, output: Output, events: Sequence[Event]) -> Json | None:
        self._prompt_logprobs.add(output.prompt_logprobs)
        delta, wants_logprobs = self._delta(events), self._request.logprobs is not None
        if not (delta or output.finish or (output.tokens and (wants_logprobs or self._token_ids))):
            return None
        logprobs = chat_logprobs(self._vocabulary, output.tokens, output.logprobs) if wants_logprobs else None
        piece = common_piece(self._index, output.tokens, output.finish, logprobs, self._token_ids) | {"delta": delta}
        if self._called and piece["finish_reason"] == "stop":
            piece["finish_reason"] = "tool_calls"
        return piece

    def join(self, pieces: Sequence[Json]) -> Json:
        deltas = [piece["delta"] for piece in pieces]
        content = "".join(delta.get("content") or "" for delta in deltas)
        message: Json = {"role": "assistant", "content": content}
        for name in self._thinking_fields:
            message[name] = "".join(delta.get(name, "") for delta in deltas) or None
        if calls := _join_calls([call for delta in deltas for call in delta.get("tool_calls", ())]):
            message.update(content=content or None, tool_calls=calls)
        return join_common(pieces) | {"message": message}

    def reply_fields(self) -> Json:
        return self._prompt_logprobs.fields()

    def _delta(self, events: Sequence[Event]) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}  # clients expect one entry for each call in a chunk
        for event in events:
            match event:
                case Content(text):
                    delta["content"] = delta.get("content", "") + text
                case Thinking(text):
                    delta |= {name: delta.get(name, "") + text for name in self._thinking_fields}
                case CallStart(index, name):
                    call_id, function = f"call_{secrets.token_hex(12)}", {"name": name, "arguments": ""}
                    calls[index] = {"index": index, "id": call_id, "type": "function", "function": function}
                case Arguments(index, arguments):
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += arguments
        if calls:
            self._called = True
            delta["tool_calls"] = list(calls.values())
        return delta


def _join_calls(parts: Sequence[Json]) -> list[Json]:
    by_call: dict[int, list[Json]] = {}
    for part in parts:
        by_call.setdefault(part["index"], []).append(part)
    calls = []
    for own in by_call.values():
        arguments = "".join(part["function"]["arguments"] for part in own)
        calls.append(
            {"id": own[0]["id"], "type": "function", "function": own[0]["function"] | {"arguments": arguments}}
        )
    return calls
