"""Stop strings, matched on the bytes that the client would see."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.protocol import Finish, Stopping

if TYPE_CHECKING:
    from engine.grammar.matcher import Matcher


class StopStrings:
    def __init__(self, stopping: Stopping) -> None:
        self._stops = [(stop, stop.encode()) for stop in stopping.strings]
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
        found = [
            (start + len(encoded), start, stop)
            for stop, encoded in self._stops
            if (start := self._text.find(encoded, max(0, old - len(encoded) + 1))) >= 0
        ]
        for end, start, stop in sorted(found):
            kept = end if self._include else start
            if matcher is None or matcher.accepts_whole(bytes(self._text[:kept])):
                return Finish("stop", cut=len(self._text) - kept, stop=stop)
        return None
