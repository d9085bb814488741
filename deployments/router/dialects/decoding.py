"""Turns one choice's tokens into the events that every dialect is written from."""

from collections.abc import Sequence
from dataclasses import replace

from engine.protocol import Finish, Output
from engine.text.events import CallStart, Content, Event, ReplyParser
from engine.text.stream import TextRules, TextStream


class ChoiceDecoder:
    """Without a parser, all is content."""

    def __init__(self, rules: TextRules, parser: ReplyParser | None = None, may_think: bool = False) -> None:
        self._text = TextStream(rules)
        self._parser = parser
        self._thinker = parser if may_think else None

    def feed(self, output: Output) -> tuple[list[Event], int]:
        """What is now certain, and how many of the tokens were thinking, its marks included."""
        if self._thinker is None or not output.tokens:
            return _merged(self._events(output.tokens, output.finish)), 0
        events: list[Event] = []
        thinking = 0
        for count, token in enumerate(output.tokens, 1):  # one by one, or the count would depend on the drafts
            was_thinking = self._thinker.is_thinking
            events += self._events((token,), output.finish if count == len(output.tokens) else None)
            thinking += was_thinking or self._thinker.is_thinking
        return _merged(events), thinking

    def _events(self, tokens: Sequence[int], finish: Finish | None) -> list[Event]:
        text = self._text.feed(tokens, finish)
        if self._parser is None:
            return [Content(text)] if text else []
        # What the parser holds back may be the start of a tag, so a reply that is cut short ends before it.
        return self._parser.feed(text, last=finish is not None and finish.reason != "length")


def _merged(events: list[Event]) -> list[Event]:
    merged = events[:1]
    for event in events[1:]:
        last = merged[-1]
        if isinstance(event, CallStart) or isinstance(last, CallStart) or type(event) is not type(last):
            merged.append(event)
        else:
            merged[-1] = replace(last, text=last.text + event.text)
    return merged
