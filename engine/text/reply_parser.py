"""Reads a reply's thinking, content and calls as it streams. With tools it has followed its grammar, up to any cut."""

from collections.abc import Callable, Sequence

from engine.text.events import Arguments, CallStart, Content, Event, Thinking
from engine.text.holding import TagFilter, any_of, before_partial
from engine.text.reply import Reply
from engine.text.thinking import Stage
from engine.text.tools.arguments import ArgumentReader, new_reader

_Reader = Callable[[], bool]


class Parser:
    """A `ReplyParser`. Each reader takes what it can of `_held`, and returns True if it has handed over to another."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._head = reply.head  # slow to compile for many tools, so not left to `feed` on the event loop
        self._held = ""
        self._last = False
        self._events: list[Event] = []
        self._filter = TagFilter(reply.strays)
        self._calls = 0
        self._gap = 0  # line feeds that may still be dropped
        self._arguments: ArgumentReader
        self._read: _Reader = self._read_thinking if reply.stage is Stage.THINKING else self._read_header

    @property
    def is_thinking(self) -> bool:
        return self._read == self._read_thinking

    def feed(self, text: str, last: bool) -> list[Event]:
        self._held, self._last = self._held + text, last
        while self._read():
            pass
        events, self._events = self._events, []
        return events

    def _read_header(self) -> bool:
        """Before the first part, and in Harmony before each."""
        reply, thinking = self._reply, self._reply.thinking
        headers: dict[str, _Reader] = {}
        if thinking and (reply.stage is Stage.BEFORE or thinking.answer_headers):
            headers[thinking.opening] = self._read_thinking
        if thinking and thinking.answer_headers:
            headers |= dict.fromkeys(thinking.answer_headers, self._read_content)
            headers[thinking.aside_header] = self._read_aside
        for header, reader in headers.items():
            if self._held.startswith(header):
                return self._go(reader, len(header))
        return not self._may_become(list(headers)) and self._go(self._read_start)

    def _read_thinking(self) -> bool:
        return self._read_part(Thinking)

    def _read_aside(self) -> bool:
        return self._read_part(Content)

    def _read_part(self, kind: type[Thinking | Content]) -> bool:
        thinking = self._reply.thinking
        assert thinking
        text, closed, _ = self._held.partition(thinking.closing)
        if not closed:
            self._pass(kind, len(text if self._last else before_partial(text, [thinking.closing])), self._last)
            return False
        self._pass(kind, len(text), True)
        self._gap = len(thinking.gap)
        after = self._read_head if self._calls else self._read_header if thinking.answer_headers else self._read_gap
        return self._go(after, len(thinking.closing))

    def _read_gap(self) -> bool:
        while self._gap and self._held.startswith("\n"):
            self._gap, self._held = self._gap - 1, self._held[1:]
        return bool(self._held) and self._go(self._read_start)

    def _read_start(self) -> bool:
        """Unless calls may follow text, the start says whether the rest is all calls or all content."""
        reply = self._reply
        if reply.tools and reply.calls.after_text and reply.answer is None:
            return self._go(self._read_text)
        if self._held.startswith(reply.call_starts):
            return self._go(self._read_head)
        return not self._may_become(reply.call_starts) and self._go(self._read_content)

    def _read_content(self) -> bool:
        self._pass(Content, len(self._held), self._last)
        return False

    def _read_text(self) -> bool:
        """Content up to the first call, less the white space before it."""
        triggers = self._reply.calls.triggers
        if found := any_of(triggers).search(self._held):
            self._pass(Content, len(self._held[: found.start()].rstrip()), True)
            return self._go(self._read_head)
        self._pass(
            Content, len(self._held if self._last else before_partial(self._held, triggers).rstrip()), self._last
        )
        return False

    def _read_head(self) -> bool:
        """Skips all that stands before the next call or thinking. A call that is cut off in its head is dropped."""
        reply, head = self._reply, self._head.search(self._held)
        if reply.thinking and self._calls:
            before, opened, _ = self._held[: head.start() if head else None].partition(reply.thinking.opening)
            if opened:
                return self._go(self._read_thinking, len(before + opened))
        if head is None:
            return False
        name = reply.names[head[head.lastindex or 0]]
        self._events.append(CallStart(self._calls, name))
        self._calls += 1
        self._arguments = new_reader(reply.calls.layout, reply.arguments[name]["types"])
        return self._go(self._read_arguments, head.end())

    def _read_arguments(self) -> bool:
        text, self._held = self._arguments.read(self._held)
        if text:
            self._events.append(Arguments(self._calls - 1, text))
        return self._arguments.done and self._go(self._read_head)

    def _may_become(self, texts: Sequence[str]) -> bool:
        return not self._last and any(text.startswith(self._held) for text in texts)

    def _go(self, reader: _Reader, skipped: int = 0) -> bool:
        self._read, self._held = reader, self._held[skipped:]
        return True

    def _pass(self, kind: type[Thinking | Content], size: int, ends: bool) -> None:
        text, self._held = self._filter.feed(self._held[:size], ends), self._held[size:]
        if text:
            self._events.append(kind(text))
