"""Writes one choice of /v1/chat/completions."""

import secrets
from collections.abc import Sequence

from deployments.router.dialects.logprobs import chat_logprobs
from deployments.router.dialects.pieces import common_piece, join_common
from deployments.router.http.encoding import Json
from engine.protocol import Output, Request
from engine.text.stream import TextRules, TextStream
from engine.text.thinking import ThinkingParser
from engine.text.tools import Arguments, CallStart, Content, ToolCallParser


class ChatWriter:
    def __init__(
        self,
        index: int,
        request: Request,
        rules: TextRules,
        token_ids: bool,
        thinking: ThinkingParser | None,
        parser: ToolCallParser | None,
    ) -> None:
        self._index = index
        self._wants_logprobs = request.logprobs is not None
        self._vocabulary = rules.vocabulary
        self._token_ids = token_ids
        self._thinking = thinking
        self._parser = parser
        self._text = TextStream(rules)
        self._called = False

    def openings(self) -> list[Json]:
        piece = common_piece(self._index, (), None, None, self._token_ids)
        return [piece | {"delta": {"role": "assistant", "content": None if self._parser else ""}}]

    def piece(self, output: Output) -> Json | None:
        # What the parsers hold back may be the start of a tag, so a reply that is cut short ends before it.
        whole = output.finish is not None and output.finish.reason != "length"
        delta = self._delta(self._text.feed(output.tokens, output.finish), last=whole)
        if not (delta or output.finish or (output.tokens and (self._wants_logprobs or self._token_ids))):
            return None
        logprobs = chat_logprobs(self._vocabulary, output.tokens, output.logprobs) if self._wants_logprobs else None
        piece = common_piece(self._index, output.tokens, output.finish, logprobs, self._token_ids) | {"delta": delta}
        if self._called and piece["finish_reason"] == "stop":
            piece["finish_reason"] = "tool_calls"
        return piece

    def join(self, pieces: Sequence[Json]) -> Json:
        deltas = [piece["delta"] for piece in pieces]
        content = "".join(delta.get("content") or "" for delta in deltas)
        message: Json = {"role": "assistant", "content": content}
        if self._thinking:
            message["reasoning_content"] = "".join(delta.get("reasoning_content", "") for delta in deltas) or None
        if calls := _join_calls([call for delta in deltas for call in delta.get("tool_calls", ())]):
            message.update(content=content or None, tool_calls=calls)
        return join_common(pieces) | {"message": message}

    def _delta(self, text: str, last: bool) -> Json:
        thought, answer = self._thinking.feed(text, last) if self._thinking else ("", text)
        return ({"reasoning_content": thought} if thought else {}) | self._answer_delta(answer, last)

    def _answer_delta(self, text: str, last: bool) -> Json:
        if self._parser is None:
            return {"content": text} if text else {}
        delta: Json = {}
        calls: dict[int, Json] = {}  # clients expect one entry for each call in a chunk
        for event in self._parser.feed(text) + (self._parser.finish() if last else []):
            match event:
                case Content(content):
                    delta["content"] = delta.get("content", "") + content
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
