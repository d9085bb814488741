"""Writes the reply of Anthropic's /v1/messages."""

import base64
from collections.abc import Iterator

from deployments.router.dialects.parts import Part, PartWriter
from deployments.router.dialects.usage import Tally
from deployments.router.http import errors
from deployments.router.http.encoding import Json

_SIGNATURE = "forerun:"  # clients drop a thinking block that has none
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def thinking_in(signature: str) -> str:
    """What a signature of this server holds. Another server's holds nothing that can be read."""
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE)).decode() if signature.startswith(_SIGNATURE) else ""
    except ValueError:
        return ""


class MessagesWriter(PartWriter):
    """With `hides_thinking`, a block's text travels in its signature, so that the next turn still has it."""

    def __init__(
        self, stream: bool, shows_thinking: bool, head: Json, hides_thinking: bool, ends_with_context: bool
    ) -> None:
        super().__init__(stream, shows_thinking)
        self._head = {"type": "message", "role": "assistant", **head}
        self._hides_thinking = hides_thinking
        self._length_reason = "model_context_window_exceeded" if ends_with_context else "max_tokens"

    def began(self, tally: Tally) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(tally) | {"output_tokens": 0, "output_tokens_details": None}
        yield {"type": "message_start", "message": {**self._head, **tally.caveats(), **empty, "usage": usage}}

    def opened(self, part: Part) -> Iterator[Json]:
        empty = self._block(Part(part.kind, part.index, part.name, part.key))
        block = empty | {"signature": ""} if part.kind == "thinking" else empty
        yield {"type": "content_block_start", "index": part.index, "content_block": block}

    def grew(self, part: Part, text: str) -> Iterator[Json]:
        # Hidden thinking still sends deltas, since clients and proxies give up on a stream that is silent for long.
        yield _delta(part, *_DELTAS[part.kind], "" if part.kind == "thinking" and self._hides_thinking else text)

    def closed(self, part: Part) -> Iterator[Json]:
        if part.kind == "thinking":
            yield _delta(part, "signature_delta", "signature", self._block(part)["signature"])
        yield {"type": "content_block_stop", "index": part.index}

    def end(self, tally: Tally) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(), **_totals(tally), **tally.caveats(first=False)}
        return self.framed(last, {"type": "message_stop"})

    def fail(self, error: Exception, tally: Tally) -> bytes:
        return self.framed(errors.describe_as_anthropic(error, self._head["id"])[1])

    def whole(self, tally: Tally) -> Json:
        content = [self._block(part) for part in self.parts]
        return {**self._head, **tally.caveats(), "content": content, **self._stop(), **_totals(tally)}

    def _block(self, part: Part) -> Json:
        if part.kind == "call":
            return {"type": "tool_use", "id": f"toolu_{part.key}", "name": part.name, "input": part.arguments()}
        if part.kind == "content":
            return {"type": "text", "text": part.text}
        shown, hidden = ("", part.text) if self._hides_thinking else (part.text, "")
        signature = _SIGNATURE + base64.b64encode(hidden.encode()).decode()
        return {"type": "thinking", "thinking": shown, "signature": signature}

    def _stop(self) -> Json:
        finish, sequence = self.finish, None
        if finish and finish.reason == "length":
            reason = self._length_reason
        elif any(part.kind == "call" for part in self.parts):
            reason = "tool_use"
        elif finish and isinstance(finish.stop, str):
            reason, sequence = "stop_sequence", finish.stop
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _delta(part: Part, kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, field: text}}


def _totals(tally: Tally) -> Json:
    return {"usage": _usage(tally), "metrics": tally.metrics()}


def _usage(tally: Tally) -> Json:
    """Unlike OpenAI's, Anthropic's `input_tokens` leaves out those from the cache."""
    return {
        "input_tokens": tally.prompt_tokens - tally.cached_tokens,
        "cache_read_input_tokens": tally.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": tally.completion_tokens,
        "output_tokens_details": {"thinking_tokens": tally.thinking_tokens},
    }
