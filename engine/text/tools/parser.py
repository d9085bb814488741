"""Reads tool calls out of a reply as it streams. The reply has followed `tools_grammar`, but may be cut short."""

from collections.abc import Callable, Sequence

from engine.text.conversation import Tool
from engine.text.events import Arguments, CallStart, Content
from engine.text.tools.formats import ToolFormat

ToolEvent = Content | CallStart | Arguments


class ToolCallParser:
    """However the text is cut into pieces, the events join to the same content and calls.

    `has_answer` says that the grammar had an `answer`, inside which nothing is a call.
    """

    def __init__(self, format: ToolFormat, tools: Sequence[Tool], has_answer: bool = False) -> None:
        self._format = format
        self._names = {format.head(tool.name): tool.name for tool in tools}
        self._has_answer = has_answer
        self._held = ""
        self._events: list[ToolEvent] = []
        self._calls = 0
        self._arguments = _ObjectEnd()
        # Each reader takes what it can of `_held`, and returns True if it has handed over to another.
        self._read: Callable[[], bool] = self._read_text if format.opening and not has_answer else self._read_start

    def feed(self, text: str) -> list[ToolEvent]:
        self._held += text
        while self._read():
            pass
        events, self._events = self._events, []
        return events

    def finish(self) -> list[ToolEvent]:
        """What was held back in case it began a call. A call that was cut off before its arguments is dropped."""
        held, self._held = self._held, ""
        in_call = self._calls > 0 or (held.startswith(self._format.trigger) and not self._has_answer)
        return [Content(held)] if held and not in_call else []

    def _read_start(self) -> bool:
        """The reply is all calls or all content, and its start says which."""
        rest = self._held.removeprefix(self._format.lead)
        if any(rest.startswith(head) for head in self._names):
            self._held, self._read = rest, self._read_head
        elif self._format.lead.startswith(self._held) or any(head.startswith(rest) for head in self._names):
            return False
        else:
            self._read = self._read_content
        return True

    def _read_content(self) -> bool:
        self._pass_content(len(self._held))
        return False

    def _read_text(self) -> bool:
        """Content up to the first call, less the white space before it."""
        trigger = self._format.trigger
        text, found, rest = self._held.partition(trigger)
        if not found:
            overlap = next(size for size in reversed(range(len(trigger))) if text.endswith(trigger[:size]))
            text = text[: len(text) - overlap]
        self._pass_content(len(text.rstrip()))
        if found:
            self._held, self._read = found + rest, self._read_head
        return bool(found)

    def _read_head(self) -> bool:
        """Skips the tail of the call before, and the separator."""
        found = [(start, head) for head in self._names if (start := self._held.find(head)) >= 0]
        if not found:
            return False
        start, head = min(found)
        self._events.append(CallStart(self._calls, self._names[head]))
        self._calls += 1
        self._held, self._read = self._held[start + len(head) :], self._read_arguments
        return True

    def _read_arguments(self) -> bool:
        end = self._arguments.find(self._held)
        if text := self._held[:end]:
            self._events.append(Arguments(self._calls - 1, text))
        self._held = self._held[len(text) :]
        if end is not None:
            self._read = self._read_head
        return end is not None

    def _pass_content(self, size: int) -> None:
        if size:
            self._events.append(Content(self._held[:size]))
            self._held = self._held[size:]


class _ObjectEnd:
    """Finds where a JSON object ends, in text that comes in pieces. It is then ready for the next object."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find(self, piece: str) -> int | None:
        for offset, character in enumerate(piece):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return offset + 1
        return None
