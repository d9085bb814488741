"""A reply as a list of parts that open, grow and close in turn: Responses' items, and Messages' blocks."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json, to_json

from deployments.router.dialects.usage import Tally
from deployments.router.http import encoding
from deployments.router.http.encoding import Json
from engine.protocol import Finish, Output
from engine.text.events import Arguments, CallStart, Content, Event, Thinking


@dataclass
class Part:
    kind: Literal["thinking", "content", "call"]
    index: int
    name: str = ""  # of the called tool
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # the reply's limit came in its middle

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self, partial: Literal["on", "trailing-strings"] = "on") -> dict[str, Any]:
        """Of a call that was cut short, those that are there. A number that no float holds becomes `"Infinity"`."""
        try:
            return from_json(to_json(from_json(self.text, allow_partial=partial), inf_nan_mode="strings"))
        except ValueError:
            return {}


class PartWriter(ABC):
    """A `Writer` of one choice. A subclass gives the events of each change."""

    def __init__(self, stream: bool, shows_thinking: bool) -> None:
        self.parts: list[Part] = []
        self.finish: Finish | None = None
        self._stream = stream
        self._shows_thinking = shows_thinking
        self._begun = False

    def add(self, output: Output, events: Sequence[Event], tally: Tally) -> bytes:
        said = [] if self._begun else [*self.began(tally)]
        self._begun = True
        for event in events:
            if self._shows_thinking or not isinstance(event, Thinking):
                said += self._take(event)
        self.finish = output.finish
        if output.finish and self.parts:
            self.parts[-1].is_cut = output.finish.reason == "length"
            said += self.closed(self.parts[-1])
        return self.framed(*said) if self._stream else b""

    def framed(self, *events: Json) -> bytes:
        return b"".join(map(encoding.named_event, events))

    @abstractmethod
    def began(self, tally: Tally) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, part: Part, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, part: Part) -> Iterator[Json]: ...

    def _take(self, event: Event) -> Iterator[Json]:
        last = self.parts[-1].kind if self.parts else None
        match event:
            case CallStart(name=name):
                yield from self._open(Part("call", len(self.parts), name))
            case Thinking() if last != "thinking":
                yield from self._open(Part("thinking", len(self.parts)))
            case Content() if last != "content":
                yield from self._open(Part("content", len(self.parts)))
        if isinstance(event, Thinking | Content | Arguments):
            self.parts[-1].pieces.append(event.text)
            yield from self.grew(self.parts[-1], event.text)

    def _open(self, part: Part) -> Iterator[Json]:
        if self.parts:
            yield from self.closed(self.parts[-1])
        self.parts.append(part)
        yield from self.opened(part)
