"""The parts of a reply, as they are read from its text. Every dialect is written from these."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class Arguments:
    """More of the latest call's arguments. Those of a whole call join to a JSON object, and nothing comes between."""

    index: int
    text: str


Event = Thinking | Content | CallStart | Arguments


class ReplyParser(Protocol):
    """However the text is cut into pieces, the events join to the same parts. No event's text is empty."""

    @property
    def is_thinking(self) -> bool:
        """Whether the text so far ends inside thinking."""

    def feed(self, text: str, last: bool) -> list[Event]:
        """`last` releases what was held back. A reply that is cut short has no last piece."""
