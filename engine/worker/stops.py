"""Stop strings, matched on the bytes that the client would see."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from engine.protocol import Finish, Stopping

if TYPE_CHECKING:
    from engine.grammar.matcher import Matcher


class StopStrings:
    def __init__(self, stopping: Stopping) -> None:
        self._too_long = sorted(stopping.strings, key=len, reverse=True)  # not copied until the text could hold them
        self._stops: tuple[bytes, ...] = ()  # the longest first
        self._include = stopping.include_stop
        self._text = bytearray()

    def append(self, data: bytes, armed: bool, matcher: Matcher | None) -> Finish | None:
        """Add a token's bytes. Of the stop strings that end in them the first wins, and then the longest.

        Under a grammar a stop string counts only where the text that it leaves is a finished document.
        """
        old = len(self._text)
        self._text += data
        if not armed or (matcher and not matcher.complete):
            return None
        for end, stop in self._ending_after(old):
            kept = end if self._include else end - len(stop)
            if matcher is None or matcher.was_complete(kept):
                return Finish("stop", cut=len(self._text) - kept, stop=stop.decode())
        return None

    def _ending_after(self, old: int) -> Iterator[tuple[int, bytes]]:
        text = self._text
        while self._too_long and len(self._too_long[-1]) <= len(text):
            self._stops = tuple(sorted((*self._stops, self._too_long.pop().encode()), key=len, reverse=True))
        for end in range(old + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                yield from ((end, stop) for stop in self._stops if text.endswith(stop, 0, end))
