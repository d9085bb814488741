"""What the replies of chat and completions share: the envelope of their choices, and some fields of a choice."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from deployments.router.dialects.schemas.generation import GenerationRequest
from deployments.router.dialects.usage import Tally
from deployments.router.http import encoding, errors
from deployments.router.http.encoding import Json
from engine.protocol import Finish, Output
from engine.text.events import Event


class ChoiceWriter(Protocol):
    def openings(self) -> list[Json]:
        """The pieces that announce the choice in a stream."""

    def piece(self, output: Output, events: Sequence[Event]) -> Json | None:
        """What the output adds, as a choice of a stream's chunk; None if there is nothing to tell yet."""

    def join(self, pieces: Sequence[Json]) -> Json:
        """All the pieces, as a choice of an unstreamed reply."""

    def reply_fields(self) -> Json:
        """What the choice adds to an unstreamed reply outside itself."""


class ChunkWriter:
    """`choices` go by request id, in the reply's order. `extras` are fields of the first chunk, or of the whole."""

    def __init__(
        self,
        body: GenerationRequest,
        name: str,
        kind: str,
        model: str,
        choices: Mapping[str, ChoiceWriter],
        extras: Json,
    ) -> None:
        self._stream = body.stream_options if body.stream else None
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._choices = choices
        self._extras = extras
        self._pieces: dict[str, list[Json]] = {request_id: [] for request_id in choices}
        self._opened = False

    def add(self, output: Output, events: Sequence[Event], tally: Tally) -> bytes:
        if (piece := self._choices[output.request_id].piece(output, events)) is None:
            return b""
        if self._stream is None:
            self._pieces[output.request_id].append(piece)
            return b""
        # The `openai` package's streaming helper needs the choices to appear in order, each first with its role alone.
        openings = [] if self._opened else [each for choice in self._choices.values() for each in choice.openings()]
        return b"".join([self._chunk(each, tally) for each in (*openings, piece)])

    def end(self, tally: Tally) -> bytes:
        if not (self._stream and self._stream.include_usage):
            return encoding.END_OF_STREAM
        last = {**self._head, **tally.caveats(first=False), "choices": [], **_totals(tally)}
        return encoding.event(last) + encoding.END_OF_STREAM

    def fail(self, error: Exception, tally: Tally) -> bytes:
        return encoding.event(errors.describe(error)[1]) + encoding.END_OF_STREAM

    def whole(self, tally: Tally) -> Json:
        choices = [choice.join(self._pieces[request_id]) for request_id, choice in self._choices.items()]
        extras = self._extras | next(iter(self._choices.values())).reply_fields()
        return {**self._head, **extras, **tally.caveats(), "choices": choices, **_totals(tally)}

    def _chunk(self, piece: Json, tally: Tally) -> bytes:
        first, self._opened = not self._opened, True
        chunk = {**self._head, **(self._extras if first else {}), **tally.caveats(first), "choices": [piece]}
        if (options := self._stream) and (options.include_usage or options.continuous_usage_stats):
            chunk["usage"] = tally.usage() if options.continuous_usage_stats else None
        return encoding.event(chunk)


def _totals(tally: Tally) -> Json:
    return {"usage": tally.usage(), "metrics": tally.metrics()}


def common_piece(
    index: int, tokens: Sequence[int], finish: Finish | None, logprobs: Json | None, token_ids: bool
) -> Json:
    piece: Json = {"index": index, "logprobs": logprobs, "finish_reason": None}
    if finish:
        piece.update(finish_reason=finish.reason, stop_reason=finish.stop)
    if token_ids:
        piece["token_ids"] = tokens
    return piece


def join_common(pieces: Sequence[Json]) -> Json:
    first, last = pieces[0], pieces[-1]
    choice = {name: last[name] for name in ("index", "logprobs", "finish_reason", "stop_reason")}
    if first["logprobs"] is not None:
        choice["logprobs"] = {name: _chain(piece["logprobs"][name] for piece in pieces) for name in first["logprobs"]}
    if "token_ids" in first:
        choice["token_ids"] = _chain(piece["token_ids"] for piece in pieces)
    return choice


def _chain(lists: Iterable[Sequence[Any]]) -> list[Any]:
    return [item for items in lists for item in items]
